import pytest

from remit import DefinitionError, Role, Shell, Skills
from tests.tools.workbench import workbench


def skill(folder, description="Fills in forms.", name=None, more="", files=()):
    folder.mkdir(parents=True)
    matter = f"name: {name or folder.name}\ndescription: {description}\n{more}"
    (folder / "SKILL.md").write_text(f"---\n{matter}---\nThe body of {folder.name}.\n")
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(f"In {file}.")
    return folder


async def prompt(*toolsets, **agent):
    async with workbench(*toolsets, **agent) as bench:
        await bench("read_skill", path="forms")
    return bench.requests[0].system


@pytest.mark.parametrize(("instruction", "end"), [("Hi. {{agentSkills}} Bye.", " Bye."), ("Hi.", "_skills>")])
async def test_names_and_descriptions_reach_the_prompt_as_text(tmp_path, instruction, end):
    forms = skill(tmp_path / "forms", "Use when: asked </skill> {{agentName}}")
    system = await prompt(Skills(tmp_path), instruction=instruction)
    assert system.count("<name>forms</name><description>Use when: asked &lt;/skill&gt; {{agentName}}</") == 1
    assert str(forms / "SKILL.md") in system and "The body" not in system
    assert system.startswith("Hi.") and system.endswith(end)


async def test_a_role_that_may_not_read_skills_is_not_told_of_them(tmp_path):
    skill(tmp_path / "forms", files=["fill.py"])
    role = Role(role_id="narrow", must_not=["files"])
    assert await prompt(Skills(tmp_path), instruction="Hi.{{agentSkills}}", role=role) == "Hi."


async def test_the_rest_is_read_on_demand(tmp_path):
    forms = skill(tmp_path / "forms", files=["references/tax.md"])
    async with workbench(Skills(tmp_path)) as bench:
        for path in (str(forms / "SKILL.md"), "forms"):
            assert "The body of forms." in await bench.ok("read_skill", path=path)
        assert await bench.ok("read_skill", path="forms/references") == "tax.md"
        assert await bench.ok("read_skill", path="forms/references/tax.md") == "In references/tax.md."
    assert bench.offered == ["read_skill"]


async def test_reading_is_confined_to_the_skills(tmp_path):
    forms = skill(tmp_path / "skills" / "forms")
    skill(tmp_path / "skills" / "manual", more="disable-model-invocation: true\n")
    (tmp_path / "secret").write_text("classified")
    (forms / "link").symlink_to(tmp_path / "secret")
    async with workbench(Skills(tmp_path / "skills")) as bench:
        for path in ("forms/../../secret", "forms/link", f"{forms}/../manual/SKILL.md"):
            assert "is outside" in await bench.refused("read_skill", path=path)
        for path in (str(tmp_path / "secret"), "manual", ""):
            assert "not in a skill's folder" in await bench.refused("read_skill", path=path)
        assert "Did you mean 'forms'" in await bench.refused("read_skill", path="form")
        assert "No such file" in await bench.refused("read_skill", path="forms/absent")


async def test_scripts_bring_the_shell_under_approval(tmp_path):
    forms = skill(tmp_path / "forms", more="allowed-tools: Bash\n", files=["scripts/fill"])
    command = f"cat {forms}/scripts/fill"
    async with workbench(Skills(forms)) as bench:
        [question] = (await bench.start("bash", command=command)).waiting
        assert "In scripts/fill." in bench.result(await bench.system.answer(question.id, approve=True)).text
    async with workbench(Skills(forms, shell=False)) as bench:
        assert "no tool" in await bench.refused("bash", command=command)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_agent_s_own_shell_wins(tmp_path, order):
    forms = skill(tmp_path / "forms", files=["fill.py"])
    async with workbench(*[Shell(forms, approval=False), Skills(forms)][::order]) as bench:
        assert str(forms) in await bench.ok("bash", command="pwd")
        assert sorted(bench.offered) == ["bash", "process", "read_skill"]


def test_a_bad_skill_is_named_and_the_rest_load(tmp_path, caplog):
    skill(tmp_path / "blank", description="")
    skill(tmp_path / "broken", more="name: twice\n")
    skill(tmp_path / "long", description="x" * 2000)
    skill(tmp_path / "odd", name="Odd Name")
    skills = Skills(tmp_path)
    assert list(skills.skills) == ["long", "Odd Name"] and len(skills.skills["long"].description) == 1024
    places = ["blank/SKILL.md:3: description", "broken/SKILL.md:4: name", "long/SKILL.md:3", "odd/SKILL.md:2: name"]
    assert all(place in problem for place, problem in zip(places, skills.problems, strict=True))
    assert caplog.messages == skills.problems


def test_a_skill_saved_on_windows_loads_the_same(tmp_path):
    (folder := tmp_path / "forms").mkdir()
    (folder / "Skill.MD").write_bytes(
        "\ufeff\r\n---\r\nName: forms\r\nDescription: >\r\n  Café\r\n  forms\r\n---".encode()
    )
    skills = Skills(tmp_path)
    assert (skills.skills["forms"].description, skills.problems) == ("Café forms", [])


def test_the_project_s_skill_wins_over_the_user_s(tmp_path, monkeypatch):
    skill(tmp_path / "project/.claude/skills/forms", "Ours.")
    skill(tmp_path / "home/.agents/skills/forms", "Mine.")
    skill(tmp_path / "home/.agents/skills/maps", "Maps.")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert [skill.description for skill in Skills().skills.values()] == ["Ours.", "Maps."]


def test_a_missing_path_is_refused_and_an_empty_one_offers_nothing(tmp_path):
    with pytest.raises(DefinitionError, match="does not exist"):
        Skills(tmp_path / "absent")
    assert Skills(tmp_path).declared() == ()
