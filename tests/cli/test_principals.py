"""Approvals, principals and deps from the command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from remit import System, workflow
from remit.cli import main
from remit.console.render import Renderer
from remit.console.turn import follow
from tests.cli.shell import TENANTS, Terminal, remit, until_denied
from tests.cli.team import HOSTILE

GATE = str(Path(__file__).with_name("gate.py"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REMIT_JOURNAL", str(tmp_path / "journal.db"))
    monkeypatch.setenv("LOGNAME", "pat")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *args: (main(args), *capsys.readouterr())


def waiting(cli, *options):
    status, _, told = cli("run", TENANTS, "refund", *options)
    assert status == 1 and "It expires at 2" in told and "--approve [--arguments JSON]" in told
    return json.loads(cli("questions", "--json")[1])[-1]["id"]


def test_who_answered_and_what_they_changed_is_shown(cli):
    id = waiting(cli, "--run-id", "r", "--principal", "acme")
    assert "EXPIRES" in cli("runs")[1] and "It expires at" in cli("show", "r")[1]
    Path("edit.json").write_text('{"cents": 40}')
    status, out, told = cli("answer", TENANTS, id, "--approve", "--by", "dana", "--arguments", "@edit.json")
    assert status == 0 and "refunded 40" in out and "approved by dana, with edited arguments" in told
    shown = cli("show", "r")[1]
    for line in ("Principal: acme", "Answered by: dana", 'Edited arguments: {"cents":', "Expires: 2"):
        assert line in shown
    cli("show", "r", "--html", "r.html")
    for part in ("<dd>acme</dd>", "by dana · edited", "<dt>Edited arguments</dt>", "<dt>Expires</dt>"):
        assert part in Path("r.html").read_text()
    assert "denied by pat" in cli("answer", TENANTS, waiting(cli), "--deny")[2]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--approve", "--arguments", "{cents: 1}"], "not valid JSON"),
        (["--approve", "--arguments", '{"cents": NaN}'], "not valid JSON"),
        (["--approve", "--arguments", "[" * 100_000], "not valid JSON"),
        (["--approve", "--arguments", "null"], "one JSON object"),
        (["--approve", "--arguments", '{"cents": "many"}'], "do not fit refund"),
        (["--approve", "--arguments", "{}"], "do not fit refund"),
        (["--approve", "--arguments", "@gone.json"], "gone.json"),
        (["--deny", "--arguments", '{"cents": 1}'], "--arguments goes only with --approve"),
        (["--approve", "--deps", f"{TENANTS}:gone"], "is not a function"),
        (["--approve", "--deps", f"{TENANTS}:no_principal"], "must take one argument"),
    ],
)
def test_a_bad_answer_is_refused_and_the_question_stays_open(cli, options, problem):
    id = waiting(cli)
    status, _, told = cli("answer", TENANTS, id, *options)
    assert status == 2 and problem in told
    assert id in cli("questions")[1]


@pytest.mark.parametrize("command", [["forget", ""], ["runs", "--principal", ""], ["answer", "t", "q", "--by", " "]])
def test_an_empty_name_is_refused(cli, command, capsys):
    with pytest.raises(SystemExit):
        cli(*command)
    assert "expected a name" in capsys.readouterr().err


def test_names_and_edits_stay_text(cli):
    name = "<b>d</b>[bold]\x1b[2J"
    id = waiting(cli, "--run-id", "r", "--principal", name)
    printed = [*cli("questions")[1:], *cli("runs")[1:]]
    edit = json.dumps({"cents": 1, "note": HOSTILE})
    printed += [*cli("answer", TENANTS, id, "--approve", "--by", name, "--arguments", edit)[1:], cli("show", "r")[1]]
    cli("show", "r", "--html", "r.html")
    text = "".join([*printed, cli("forget", name)[1]])
    assert text.count("<b>d</b>[bold]\\x1b[2J") == 6 and not {"\x1b", "\x9b", "\u202e"} & {*text}
    assert "<b>d</b>" not in Path("r.html").read_text()


def test_listings_usage_and_erasure_go_by_principal(cli):
    assert cli("questions")[1] == "No open questions.\n" and "$0" in cli("usage")[1]
    ours, theirs = waiting(cli, "--principal", "acme", "--conversation", "c"), waiting(cli, "--principal", "bolt")
    cli("run", TENANTS, "hi")
    assert [run["principal"] for run in json.loads(cli("runs", "--json")[1])] == [None, "bolt", "acme"]
    for command in ("runs", "questions"):
        listed = cli(command, "--principal", "acme")[1]
        assert "PRINCIPAL" in listed and "refund(cents=250)" in listed and ours in listed and theirs not in listed
    for options, calls in [((), 3), (("--principal", "acme", "--since", "1d"), 1), (("--since", "0s"), 0)]:
        assert json.loads(cli("usage", "--json", *options)[1])["model_calls"] == calls
    status, _, told = cli("run", TENANTS, "hi", "--conversation", "c", "--principal", "bolt")
    assert status == 1 and "--principal that began it" in told
    assert cli("forget", "acmee")[0] == 2
    assert cli("forget", "acme")[:2] == (0, "Erased 2 runs and conversations of acme.\n")
    assert [run["principal"] for run in json.loads(cli("runs", "--json")[1])] == [None, "bolt"]


def test_a_run_that_had_deps_is_answered_with_deps(tmp_path):
    start = f"""if True:
        import sys; sys.path.insert(0, {str(Path(TENANTS).parent)!r})
        from remit import System
        from tenants import Shop, desk
        with System(desk, journal="journal.db") as system:
            print(system.run_sync("refund", principal="acme", deps=Shop("first")).waiting[0].id)
    """
    id = subprocess.check_output([sys.executable, "-c", start], cwd=tmp_path, text=True).strip()
    assert "Pass --deps FILE.py:NAME" in remit(tmp_path, "answer", TENANTS, id, "--approve").stderr
    done = remit(tmp_path, "answer", TENANTS, id, "--approve", "--deps", f"{TENANTS}:shop_for")
    assert done.stdout == "Result: refunded 250 at the shop of acme\n"
    assert (tmp_path / "imports.txt").read_text().split() == ["tenants"] * 3


APPROVE, EDIT = "say why not] ", "go back): "


def test_arguments_are_edited_at_the_prompt_until_they_fit(tmp_path):
    with Terminal(tmp_path, "chat", TENANTS, "--deps", f"{TENANTS}:shop_for", LOGNAME="pat") as terminal:
        terminal.enter("desk> ", "refund", then="It expires at")
        terminal.enter(APPROVE, "e")
        terminal.enter(EDIT + '{"cents": 250}', "}", then="not valid JSON")
        terminal.enter(EDIT + '{"cents": 250}}', '\x15{"cents": "all"}', then="do not fit refund")
        terminal.enter(EDIT + '{"cents": "all"}', "\x15", then="Approve?")
        terminal.enter(APPROVE, "e")
        terminal.enter(EDIT + '{"cents": "all"}', '\x15{"cents": 7}', then="refunded 7 at the shop of None")
        terminal.see("approved by pat, with edited arguments")


def test_a_handlers_own_approval_is_edited_at_the_prompt_only_if_it_has_parameters(tmp_path):
    with Terminal(tmp_path, "chat", GATE) as terminal:
        terminal.enter("gate> ", "open")
        terminal.enter("e to edit, or " + APPROVE, "e")
        terminal.enter(EDIT + '{"cents": 250}', '\x15{"cents": 7}', then="paid {'cents': 7}")
        terminal.enter("gate> ", "fixed")
        terminal.enter("[y/n, or " + APPROVE, "y", then="paid None")


def test_a_handlers_own_approval_is_edited_by_the_command_only_if_it_has_parameters(cli):
    for goal, takes_edits in (("open", True), ("fixed", False)):
        assert ("[--arguments JSON]" in cli("run", GATE, goal, "--run-id", goal)[2]) == takes_edits
        status, out, told = cli("answer", GATE, goal, "--approve", "--arguments", '{"cents": 7}')
        assert (status, out) == ((0, "paid {'cents': 7}\n") if takes_edits else (2, ""))
        assert ("takes no --arguments" in told) != takes_edits


def test_whom_an_answer_is_claimed_for_is_shown_as_a_claim(cli, tmp_path):
    @workflow
    async def gate(ctx, contract):
        await ctx.ask("Pay?", kind="approval")

    console = Console(record=True, width=200)
    with System(gate, journal=tmp_path / "journal.db") as system:
        [question] = system.run_sync("Go.", run_id="r").waiting
        run = system.wait(system.start_answer(question.id, approve=True, by="dana", on_behalf_of="omar\x1b"))
        system.wait(follow(system, run, Renderer(console)))
    assert "approved by dana, who claims to speak for omar\\x1b" in console.export_text()
    assert "Claims to speak for: omar\\x1b" in cli("show", "r")[1]
    cli("show", "r", "--html", "r.html")
    assert "<dt>Claims to speak for</dt><dd>omar\\x1b</dd>" in Path("r.html").read_text()


async def test_an_approval_that_expires_at_the_prompt_is_a_denial(tmp_path):
    with Terminal(tmp_path, "chat", TENANTS) as terminal:
        terminal.enter("desk> ", "hurry")
        terminal.at_prompt(APPROVE)
        await until_denied(tmp_path / "journal.db")
        terminal.enter(APPROVE, "y", then="Your answer came too late")
        terminal.see("Result: This call was denied")
        terminal.enter("desk> ", "hi", then="Hello.")
    run = json.loads(remit(tmp_path, "runs", "--json").stdout)[-1]["id"]
    assert "approval [expired]" in remit(tmp_path, "show", run).stdout
