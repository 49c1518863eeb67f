import asyncio
import json
import subprocess
import sys

import pytest

from remit import System, Worker
from remit.cli import COMMANDS, main
from remit.testing import ApiStandIn
from tests.cli.shell import CLERK, TEAM, Terminal, remit
from tests.web import shop


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command in this process: gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REMIT_JOURNAL", str(tmp_path / "journal.db"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *args: (main(args), *capsys.readouterr())


def effects(folder):
    return (folder / "effects.txt").read_text().splitlines() if (folder / "effects.txt").exists() else []


def listed(cli, *options):
    return json.loads(cli("runs", "--json", *options)[1])


def test_help_lists_every_command_and_imports_nothing_heavy():
    code = "import sys; from remit.cli import main; main([]); print({'pydantic', 'rich', 'asyncio'} & {*sys.modules})"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.endswith("set()\n")
    assert all(f"\n  {name} " in printed for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_explains_itself(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: remit {name}")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["rnu"], "Did you mean 'run'?"),
        (["demo", "dsk"], "Did you mean 'desk'?"),
        (["run", f"{TEAM}:clark", "hi"], "Did you mean 'clerk'?"),
        (["run", f"{TEAM}:not_an_actor", "hi"], "not an Agent"),
        (["run", TEAM, "hi"], "Choose one with --to: clerk, ruler, plain"),
        (["run", TEAM, "hi", "--to", "rular"], "Did you mean 'ruler'?"),
        (["run", "brokn.py:x", "hi"], "Did you mean 'broken.py'?"),
        (["run", "broken.py:x", "hi"], "broken.py:2: ZeroDivisionError"),
        (["run", "no.such:x", "hi"], "there is no module"),
        (["run", CLERK, " "], "the goal is empty"),
        (["run", CLERK, "hi", "--model", "sonet"], "Did you mean 'sonnet'?"),
        (["run", CLERK, "hi", "--attach", "gone.png"], "no file 'gone.png'"),
        (["runs", "--journal", "typo.db"], "there is no journal at typo.db"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(cli, tmp_path, args, message):
    (tmp_path / "broken.py").write_text("x = 1\n1 / 0\n")
    status, out, err = cli(*args)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_stdout_holds_the_answer_alone(cli):
    status, out, err = cli("run", f"{TEAM}:ruler", "four")
    assert (status, out) == (0, '{"characters":4}\n')
    assert "a stray print" in err and "completed" in err
    assert cli("run", CLERK, "hi", "--quiet") == (0, "Heard 'hi'\n", "")


def test_json_is_the_whole_outcome(cli):
    status, out, _ = cli("run", TEAM, "four", "--to", "ruler", "--json", "--run-id", "r1")
    outcome = json.loads(out)
    assert (status, outcome["output"], outcome["run_id"]) == (0, {"characters": 4}, "r1")
    status, out, _ = cli("run", CLERK, "refuse", "--json")
    assert (status, json.loads(out)["status"]) == (1, "failed")


def test_a_failure_is_not_printed_as_an_answer(cli):
    status, out, err = cli("run", f"{TEAM}:plain", "hi", "--quiet")
    assert (status, out) == (1, "")
    assert "ANTHROPIC_API_KEY" in err


def test_model_overrides_an_agents_own_and_attachments_arrive(cli, monkeypatch, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfone\r\n```\r\n")
    (tmp_path / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n0000")
    with ApiStandIn(["Seen."]) as api:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        result = cli("run", f"{TEAM}:plain", "look", "--model", "opus", "--attach", "notes.txt", "--attach", "dot.png")
    (request,) = api.requests
    assert result[:2] == (0, "Seen.\n") and "opus" in request.body["model"]
    assert request.messages[0]["content"][0]["source"]["media_type"] == "image/png"
    assert request.last_text == "look\n\nAttached file 'notes.txt':\n````\none\n```\n````"


def test_the_message_can_be_piped_and_control_codes_stay_text(tmp_path):
    done = remit(tmp_path, "run", CLERK, "-", typed="\ufeffhostile")
    assert done.stdout.startswith(r"Result: a\x1b[2Jb")
    assert "\x1b" not in done.stdout + done.stderr and "[bold red]c[/]" in done.stderr


def test_the_journal_is_kept_in_the_state_folder_unless_refused(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("REMIT_JOURNAL")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    cli("run", CLERK, "forgotten", "--no-journal")
    assert cli("runs")[:2] == (0, "No runs.\n")
    cli("run", CLERK, "kept", "--conversation", "c")
    assert len(list(tmp_path.glob("state/remit/folders/*/journal.db"))) == 1
    assert cli("run", CLERK, "recall", "--conversation", "c")[1] == "You said: kept | recall\n"
    assert [run["title"] for run in listed(cli)] == ["recall", "kept"]


def test_a_waiting_run_is_listed_and_answered_once(cli, tmp_path):
    status, _, err = cli("run", CLERK, "pay")
    (question,) = listed(cli, "--status", "waiting")[0]["waiting"]
    assert status == 1 and f"remit answer {CLERK} {question['id']} --approve" in err
    assert question["id"] in cli("runs")[1] and effects(tmp_path) == []
    status, _, err = cli("answer", CLERK, question["id"])
    assert status == 2 and "needs --approve or --deny" in err
    assert cli("answer", CLERK, question["id"], "--approve")[:2] == (0, "Result: paid 250\n")
    assert cli("answer", CLERK, question["id"], "--approve")[0] == 1
    assert effects(tmp_path) == ["paid 250"]


def test_a_denial_tells_the_model_why(cli, tmp_path):
    id = json.loads(cli("run", CLERK, "pay", "--json")[1])["waiting"][0]["id"]
    assert "too much" in cli("answer", CLERK, id, "--deny", "--text", "too much")[1]
    assert effects(tmp_path) == []


def test_a_killed_run_is_resumed_without_repeating_its_effect(cli, tmp_path):
    assert remit(tmp_path, "run", CLERK, "die", "--run-id", "r1").returncode == -9
    assert listed(cli)[0]["status"] == "interrupted"
    assert "remit resume" in cli("runs", "--status", "interrupted")[1]
    assert cli("runs", "--status", "running")[1] == "No runs.\n"
    (question,) = json.loads(cli("resume", CLERK, "r1", "--json")[1])["waiting"]
    assert cli("answer", CLERK, question["id"], "--text", "it had worked")[:2] == (0, "Result: it had worked\n")
    assert effects(tmp_path) == ["tried"]
    assert cli("resume", CLERK, "r2")[0] == 2


def test_retry(cli):
    assert cli("run", CLERK, "refuse", "--run-id", "r")[0] == 1
    outcome = json.loads(cli("retry", CLERK, "r", "--json")[1])
    assert (outcome["status"], outcome["usage"]["model_calls"]) == ("failed", 2)
    assert cli("show", "r")[0] == 0 and cli("retry", CLERK, "none")[0] == 2


def test_cancel_prune_and_delete(cli):
    for id, message in {"done": "hi", "waits": "pay", "asks": "ask"}.items():
        cli("run", CLERK, message, "--run-id", id, "--conversation", f"c-{id}")
    assert cli("cancel", CLERK, "done")[:2] == (1, "Run done had ended as completed.\n")
    assert cli("prune", "--older-than", "1h")[1] == "Deleted 0 runs.\n"
    assert cli("prune", "--older-than", "0s")[1] == "Deleted 1 run.\n"
    assert cli("cancel", CLERK, "waits")[0] == 0
    assert {run["id"]: run["status"] for run in listed(cli)} == {"waits": "cancelled", "asks": "waiting"}
    assert cli("delete", "waits")[0] == cli("delete", "--conversation", "c-asks")[0] == 0
    assert listed(cli) == [] and cli("delete", "waits")[0] == 2


@pytest.mark.parametrize(
    "ids", [("one", "typo", "two"), ("--conversation", "c", "one"), ("--turn-of", "c", "one", "x")]
)
def test_delete_with_an_unknown_id_deletes_nothing(cli, ids):
    for id in ("one", "two"):
        cli("run", CLERK, "hi", "--run-id", id, "--conversation", "c")
    assert cli("delete", *ids)[:2] == (2, "") and len(listed(cli)) == 2


def test_delete_reaches_the_turn_of_a_pruned_run(cli):
    for id in ("one", "two"):
        cli("run", CLERK, "hi", "--run-id", id, "--conversation", "c")
    cli("prune", "--older-than", "0s")
    assert cli("delete", "--turn-of", "c", "one")[:2] == (0, "Deleted run one.\n")
    assert [cli("delete", "--turn-of", "c", id)[0] for id in ("one", "two")] == [2, 0]


def test_on_a_terminal_questions_are_asked_and_ctrl_c_cancels(cli, tmp_path):
    with Terminal(tmp_path, "run", CLERK, "ask") as terminal:
        terminal.enter("Your answer: ", "green", then="Result: green")
        assert terminal.exit_status() == 0
    with Terminal(tmp_path, "run", CLERK, "stream") as terminal:
        terminal.see("The first half,")
        terminal.send("\x03")
        assert terminal.exit_status() == 1 and "cancelled" in terminal.text
    assert [run["status"] for run in listed(cli)] == ["cancelled", "completed"]


async def test_a_run_that_a_live_process_holds_is_listed_as_running(tmp_path):
    def look(contract):
        return json.loads(remit(tmp_path, "runs", "--json").stdout)[0]["status"]

    async with System(Worker("look", look), journal=tmp_path / "journal.db") as system:
        assert (await system.run("Go")).output == "running"


def test_questions_shows_all_that_must_be_checked(cli, tmp_path):
    asyncio.run(shop.cut_off_payment(tmp_path / "journal.db", claim := "C" * 300 + "-17"))
    assert f'payout(claim="{claim}")' in cli("questions")[1]
