"""The default journals, ids that are cut short, and the input history."""

import io
import json
import sys

import pytest

from remit.cli import main
from remit.console import typed
from remit.console.prefixes import completed
from remit.protocol.errors import DefinitionError
from tests.cli.shell import CLERK, TEAM, Terminal


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder of that name."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(folder, *args, lines=""):
        (tmp_path / folder).mkdir(exist_ok=True, parents=True)
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
        return main(args), *capsys.readouterr()

    return run


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "remit").mkdir()
    return "--journal", str(tmp_path / "remit/journal.db")


def test_folders_are_kept_apart_and_only_a_whole_random_id_reaches_across(cli):
    cli("a/app", "run", CLERK, "secret", "--conversation", "main", "--run-id", "r1")
    assert cli("b/app", "run", CLERK, "recall", "--conversation", "main")[1] == "You said: recall\n"
    assert cli("b/app", "show", "r1")[0] == 2
    id = json.loads(cli("a/app", "run", CLERK, "pay", "--json")[1])["run_id"]
    assert cli("b/app", "cancel", CLERK, id[:6])[0] == 2
    assert cli("b/app", "cancel", CLERK, id)[0] == 0


def test_the_shared_journal_is_reached_only_by_asking(cli, shared):
    cli("a", "run", CLERK, "secret", "--conversation", "main", "--principal", "ann", *shared)
    (question,) = json.loads(cli("a", "run", CLERK, "pay", "--json", *shared)[1])["waiting"]
    _, out, err = cli("b", "run", CLERK, "recall", "--conversation", "main", "--principal", "ann")
    assert out == "You said: recall\n" and " ".join(shared) in err
    assert " ".join(shared) in cli("a", "runs")[2]
    assert cli("a", "answer", CLERK, question["id"], "--approve")[1] == "Result: paid 250\n"
    assert cli("b", "forget", "ann")[1] == "Erased 4 runs and conversations of ann.\n"


def test_a_chat_in_the_shared_journal_is_resumed_from_its_own_folder_only(cli, shared):
    desk = "remit.demos.desk:offline"
    cli("a", "chat", desk, *shared, lines="where is A-1003?\n")
    assert cli("b", "chat", desk, "--resume")[0] == 2
    assert "you: where is A-1003?" in cli("a", "chat", desk, "--resume")[1]


def test_an_id_may_be_cut_short_and_show_takes_the_latest_run(cli):
    cli("a", "run", CLERK, "pay", "--run-id", "order-17")
    id = json.loads(cli("a", "run", CLERK, "pay", "--json")[1])["run_id"]
    assert cli("a", "show")[1].startswith(f"Run {id}") and cli("a", "show", "ord")[1].startswith("Run order-17")
    assert cli("a", "cancel", CLERK, "order-1")[0] == 2
    assert cli("a", "answer", CLERK, id[:5], "--approve")[1] == "Result: paid 250\n"
    assert cli("a", "delete", id[:5])[1] == f"Deleted run {id}.\n"
    with pytest.raises(DefinitionError, match="2 ids start with 'abcd'"):
        completed("abcd", ["abcd" * 4, "abcd" + "0" * 12])
    assert completed("abcd", ["abcd" * 4 + "-result", "abcd" * 4]) == "abcd" * 4


def test_an_id_that_only_looks_like_a_report_is_a_rival(cli):
    for id in ("exam", "exam-results"):
        cli("a", "run", CLERK, "pay", "--run-id", id)
    status, _, told = cli("a", "show", "exa")
    assert status == 2 and "2 ids start with 'exa'" in told


@pytest.mark.parametrize(
    "command", [("delete", "--conversation", "c"), ("prune", "--older-than=0s", "--conversations")]
)
def test_a_deleted_conversation_leaves_the_input_history(cli, shared, tmp_path, command):
    history = tmp_path / "remit/journal.db.history"
    history.write_text("\n# 2026-12-01 10:00:00.1\n+@clerk old\n+secret\n\n# 2026-12-01 10:00:01.1\n+old and kept\n")
    cli("a", "run", TEAM, "old\nsecret", "--to", "clerk", "--conversation", "c", *shared)
    typed.add(history, "c", "new secret")
    typed.add(history, "d", "new\n+ and kept")
    assert cli("a", *command)[0] == 0
    assert [line.text for line in typed.read(history)] == ["old and kept", "new\n+ and kept"]


def test_the_console_forgets_those_lines_at_once(tmp_path):
    with Terminal(tmp_path, "chat", CLERK) as terminal:
        terminal.enter("clerk> ", "/owner", then="owns")
        terminal.enter("clerk> ", "/session new", then="Started")
        terminal.enter("clerk> ", "my secret", then="completed")
        id = typed.read(tmp_path / "journal.db.history")[-1].conversation
        terminal.enter("clerk> ", f"/session delete {id[9:13]}", then="Deleted")
        terminal.at_prompt("clerk> ")
        terminal.send("\x1b[A")
        terminal.at_prompt("clerk> /session new")
    assert "secret" not in (tmp_path / "journal.db.history").read_text()
