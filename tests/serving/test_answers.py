"""The servers record who answered, and go on when an approval has expired."""

import pytest

from remit import Journal
from tests.cli.shell import TENANTS, until_denied
from tests.serving.test_acp import editing
from tests.serving.test_mcp import ANN, BOB, call, connect, listening, person


async def answers(folder):
    """Each answer's principal and author, oldest first."""
    async with Journal(folder / "journal.db") as journal:
        return [
            (run.principal, event.answer.by)
            for run in reversed(await journal.runs())
            for event in await journal.events(run.id)
            if event.kind == "question_answered"
        ]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_mcp_records_the_client_and_whether_a_form_was_filled_in(tmp_path, mode):
    (tmp_path / "tokens").write_text(f"ann {ANN}\nbob {BOB}\n")
    asked = person({"approve": True})
    with listening(tmp_path, TENANTS, "--token-file", "tokens", "--deps", f"{TENANTS}:shop_for") as url:
        async with connect(url, mode, elicitation_callback=asked) as ann, connect(url, mode, BOB) as bob:
            assert (await call(ann, "desk", message="refund"))["text"] == "Result: refunded 250 at the shop of ann"
            waits = await call(bob, "desk", message="refund")
            reply = {"conversation": waits["conversation"], "question_id": waits["waiting"][0]["id"], "approve": False}
            assert "no such conversation" in (await call(ann, "remit_answer", **reply))["text"]
            assert "denied" in (await call(bob, "remit_answer", **reply))["text"]
    assert "It expires at" in asked.shown[0]
    assert await answers(tmp_path) == [("ann", "ann (MCP form)"), ("bob", "bob (MCP caller)")]


async def test_acp_records_the_user_and_outlasts_an_expiry(tmp_path):
    async with editing(tmp_path, TENANTS, env={"LOGNAME": "pat"}) as editor:
        editor.choices = ["allow_once", "allow_once"]
        assert "refunded 250" in await editor.say("refund")
        choose = editor.choose

        async def choose_late(*options):
            await until_denied(tmp_path / "journal.db")
            return await choose(*options)

        editor.choose = choose_late
        said = await editor.say("hurry")
        assert "Your answer came too late" in said and said.count("This call was denied") == 1
    assert await answers(tmp_path) == [(None, "pat"), (None, None)]
