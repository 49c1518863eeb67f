import platform
from datetime import date

import pytest

from remit import Agent, DefinitionError, System, Toolset, ask_human
from remit.testing import FunctionModel, ToolCall


async def show_system(request):
    return f"[{request.system}]"


async def rendered(agent):
    async with System(agent, model=FunctionModel(show_system, name="m")) as system:
        outcome = await system.run("hi")
    return outcome.output[1:-1] if outcome.ok else outcome.error


class Guide(Toolset):
    def __init__(self, **sections):
        self.sections, self.asked = sections, 0

    async def instructions(self, ctx):
        self.asked += 1
        return self.sections


async def test_built_in_and_given_placeholders():
    text = "{{agentName}} {{modelName}} {{ pythonVer }} {{agentCardDir}}|{{agentSkills}}|{{currentDate}}\n{{agents}}"
    agent = Agent("a", text, placeholders={"agentCardDir": "/cards"}, agents=[Agent("b", description="Adds\nup.")])
    today = f"{date.today().day} {date.today():%B %Y}"
    assert await rendered(agent) == f"a m {platform.python_version()} /cards||{today}\n- b: Adds up."


async def test_what_is_unknown_stays_as_written():
    text = '{{nope}} {{nope:x}} {{file}} {{"a": {{}} {{agentName:x}}'
    assert await rendered(Agent("a", text)) == text


async def test_inserted_text_is_never_expanded(tmp_path):
    (tmp_path / "a.md").write_bytes(b"\xef\xbb\xbf{{file:b.md}}\r\n{{agentName}} \\1")
    (tmp_path / "b.md").write_text("secret")
    agent = Agent(
        "a",
        "{{file:a.md}}|{{file_silent:none.md}}|{{x}}|{{agentSkills}}",
        include_root=tmp_path,
        placeholders={"x": "{{file:b.md}}"},
        tools=[Guide(agentSkills="{{file:b.md}}")],
    )
    assert await rendered(agent) == "{{file:b.md}}\n{{agentName}} \\1||{{file:b.md}}|{{file:b.md}}"


async def test_a_toolsets_text_arrives_with_or_without_its_placeholder():
    tools = [Guide(agentSkills="S"), Guide(serverInstructions="one"), Guide(serverInstructions="two")]
    assert await rendered(Agent("a", "Help.", tools=tools)) == "Help.\n\nS\n\none\n\ntwo"
    assert await rendered(Agent("a", "{{serverInstructions}}!", tools=tools)) == "one\n\ntwo!\n\nS"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{{url:https://example.com}}", "url:...}} is not supported"),
        ("{{internal:smart_prompt}}", "internal:...}} is not supported"),
        ("{{file:../x}}", "outside include_root"),
        ("{{file_silent:link}}", "outside include_root"),
    ],
)
def test_refused_at_definition(tmp_path, text, said):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to(tmp_path / "x")
    with pytest.raises(DefinitionError, match=said):
        Agent("a", text, include_root=tmp_path / "root")


async def test_a_missing_file_or_a_later_link_fails_the_run(tmp_path):
    (tmp_path / "root").mkdir()
    agent = Agent("a", "{{file:a.md}}", include_root=tmp_path / "root")
    assert "a.md: cannot be read" in await rendered(agent)
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "root/a.md").symlink_to(tmp_path / "secret")
    assert "outside include_root" in await rendered(agent)


async def test_rendered_once_a_conversation_until_it_is_reworded(tmp_path):
    guide = Guide()

    async def say(text, conversation, content):
        (tmp_path / "a.md").write_text(content)
        agent = Agent("a", text, include_root=tmp_path, tools=[guide])
        async with System(agent, model=FunctionModel(show_system), journal=tmp_path / "j.db") as system:
            return (await system.run("hi", conversation=conversation)).output

    assert await say("{{file:a.md}}", "c", "one") == "[one]"
    assert await say("{{file:a.md}}", "c", "two") == "[one]"
    assert guide.asked == 2
    assert await say("{{file:a.md}}", "d", "two") == "[two]"
    assert await say("Now {{file:a.md}}", "c", "three") == "[Now three]"


async def test_a_resumed_run_has_the_text_that_it_began_with(tmp_path):
    async def reply(request):
        return request.system if request.length > 1 else ToolCall("ask_human", {"question": "Go on?"})

    (tmp_path / "a.md").write_text("one")
    agent = Agent("a", "{{file:a.md}}", include_root=tmp_path, tools=[ask_human])
    async with System(agent, model=FunctionModel(reply)) as system:
        [question] = (await system.run("hi")).waiting
        (tmp_path / "a.md").unlink()
        assert (await system.answer(question.id, text="yes")).output == "one"
