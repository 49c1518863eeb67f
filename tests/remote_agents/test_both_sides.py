"""`RemoteAgent` against Remit's own app."""

import time
from datetime import timedelta

import pytest

from remit import Budget, DefinitionError, RemoteAgent, System, Worker, workflow
from remit.testing import advance
from tests.remote_agents.desk import Desk, headers_of, serving
from tests.web import shop


@pytest.fixture
async def desk():
    desk = Desk()
    async with serving(desk.root) as (desk.system, desk.url):
        yield desk


def caller(desk, who="acme", **options):
    return System(RemoteAgent("remote", desk.url, headers=headers_of(who)), **options)


async def test_text_streams_and_a_conversation_goes_on(desk):
    async with caller(desk) as system:
        events = [each async for each in system.start("Hello", conversation="c").events()]
        await system.run("Again", conversation="c")
    assert (
        "".join(each.text for each in events if each.kind == "text_delta") == events[-1].outcome.output == "So: Hello"
    )
    [conversation] = await desk.system.journal.conversations()
    assert len(await desk.system.journal.turns(conversation.id)) == 2


async def test_values_cross_whole():
    echo = Worker("echo", lambda contract: contract.input | {"id": 2**60 + 1})
    async with serving(echo) as (_, url), System(RemoteAgent("remote", url, headers=headers_of("acme"))) as system:
        assert (await system.run({"seat": 12})).output == '{"seat":12,"id":1152921504606846977}'


async def test_questions_keep_their_kinds_through_restarts(desk, tmp_path):
    async with caller(desk, "boss", journal=tmp_path / "j.db") as system:
        [approval] = (await system.run("refund")).waiting
        name, town = (await system.run("both")).waiting
    assert (approval.kind, approval.prompt, approval.arguments) == ("approval", "Run refund?", {"cents": 900})
    async with caller(desk, "boss", journal=tmp_path / "j.db") as system:
        assert (await system.answer(approval.id, approve=True)).output == "So: Refunded 900."
        await system.answer(town.id, text="Ghent")
    async with caller(desk, "boss", journal=tmp_path / "j.db") as system:
        assert (await system.answer(name.id, text="Ada")).output == ["Ada", "Ghent"]


@pytest.mark.parametrize("cents", [450, 2**60 + 1])
async def test_an_edit_crosses_and_who_made_it_is_only_a_claim(desk, cents):
    async with caller(desk, "boss") as system:
        [approval] = (await system.run("refund")).waiting
        with pytest.raises(DefinitionError, match="cents"):
            await system.answer(approval.id, approve=True, arguments={"cents": "all"})
        assert (await system.answer(approval.id, approve=True, by="omar", arguments={"cents": cents})).ok
    [run] = await desk.system.journal.runs()
    [answer] = [each.answer for each in await desk.system.journal.events(run.id) if each.kind == "question_answered"]
    assert (desk.refunds, answer.by, answer.on_behalf_of) == ([cents], "dana", "omar")


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("transport", ["JSONRPC", "HTTP+JSON"])
async def test_an_edit_that_the_remote_tool_refuses_is_asked_again(desk, tmp_path, transport, streaming):
    remote = RemoteAgent("remote", desk.url, headers=headers_of("boss"), transport=transport, streaming=streaming)
    async with System(remote, journal=tmp_path / "j.db") as system:
        [first] = (await system.run("refund")).waiting
        [again] = (await system.answer(first.id, approve=True, arguments={"cents": 13})).waiting
    assert "that is unlucky" in again.prompt and (again.arguments, desk.refunds) == ({"cents": 900}, [])
    async with System(remote, journal=tmp_path / "j.db") as system:
        assert (await system.answer(again.id, approve=True, arguments={"cents": 14})).ok
    assert desk.refunds == [14]


async def test_an_approval_that_takes_no_edit_refuses_one_and_stays_open():
    @workflow
    async def gate(ctx, contract):
        return (await ctx.ask("Go?", kind="approval", arguments={"cents": 900})).approve

    async with serving(gate) as (_, url), System(RemoteAgent("remote", url, headers=headers_of("boss"))) as system:
        [approval] = (await system.run("go")).waiting
        assert '"cents": 900' in approval.prompt
        with pytest.raises(DefinitionError, match="'remote' takes no arguments="):
            await system.answer(approval.id, approve=True, arguments={"cents": 1})
        assert (await system.answer(approval.id, approve=True)).output is True


async def test_a_question_with_arguments_and_a_schema_is_shown_with_both():
    @workflow
    async def form(ctx, contract):
        await ctx.ask("Where?", arguments={"order": "A-17"}, answer_schema={"required": ["depot"]})

    async with serving(form) as (_, url), System(RemoteAgent("remote", url, headers=headers_of("boss"))) as system:
        [question] = (await system.run("go")).waiting
    assert "A-17" in question.prompt and "depot" in question.prompt


async def test_a_caveat_names_background_work_that_the_remote_agent_began():
    async with serving(shop.clerk) as (remote, url):
        async with System(RemoteAgent("remote", url, headers=headers_of("boss"))) as system:
            [caveat] = (await system.run("ship {}")).caveats
        await remote.until_idle()
        [question] = await remote.journal.questions()
    assert caveat.endswith(f"whose result is not passed on: {question.run_id}")


async def test_an_approval_that_it_may_not_give_is_waited_for(desk):
    async with caller(desk) as system:
        waiting = await system.run("refund")
        assert [each.kind for each in waiting.waiting] == ["timer"]
        [question] = await desk.system.journal.questions()
        assert f"{question.run_id} waits for an approval" in waiting.waiting[0].prompt
        await desk.system.answer(question.id, approve=True)
        await advance(system, timedelta(seconds=5))
        assert (await system.result(waiting.run_id)).output == "So: Refunded 900."


async def test_an_answer_never_reaches_a_later_question(desk):
    async with caller(desk) as system:
        [name] = (await system.run("ask")).waiting
        await desk.system.answer((await desk.system.journal.questions())[0].id, text="Bo")
        [town] = (await system.answer(name.id, text="Ada")).waiting
        outcome = await system.answer(town.id, text="Ghent")
    assert outcome.output == "Bo of Ghent" and "not passed on" in outcome.caveats[0]


async def test_caveats_escalations_and_failures_cross(desk):
    async with caller(desk) as system:
        partly, escalated, broken = [await system.run(goal) for goal in ("partly", "escalate", "break")]
    assert (partly.output, partly.caveats) == ("So: partly", ("remote: desk: only the first page was read",))
    assert escalated.status == "escalated" and "Too large a sum. (limit)" in escalated.error
    assert broken.status == "failed" and "db.internal" not in broken.error


async def test_cancel_and_deadline_cross(desk):
    async with caller(desk) as system:
        run = system.start("slow", budget=Budget(seconds=100))
        await desk.working.wait()
        assert not (await run.cancel()).caveats
    assert 80 < desk.deadlines[0] - time.time() < 105
    assert [each.status for each in await desk.system.journal.runs()] == ["cancelled"]
