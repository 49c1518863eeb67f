"""Reading a run's log through public names."""

import asyncio
from typing import get_args

import pytest

import remit
from remit import Agent, NotFound, System, Worker, id_from, new_id, records, tool, work_reported_by
from remit import events as event_classes
from remit.testing import FunctionModel, ScriptedModel, ToolCall


async def test_a_log_is_of_one_moment_and_has_its_usage_while_the_run_works():
    entered, may_end = asyncio.Event(), asyncio.Event()

    @tool
    async def look() -> str:
        """Look it up."""
        entered.set()
        await may_end.wait()
        return "found"

    async with System(Agent("clerk", tools=[look]), model=ScriptedModel(clerk=[ToolCall("look"), "Done."])) as system:
        run = system.start("Find it")
        await entered.wait()
        early, [entry] = await system.journal.log(run.id), await system.journal.runs()
        assert entry.is_unfinished
        may_end.set()
        outcome = await run
        late, [entry] = await system.journal.log(run.id), await system.journal.runs()
        assert not entry.is_unfinished

    assert (early.outcome, early.has_ended, early.usage.model_calls) == (None, False, 1)
    assert early.events[-1].kind == "tool_started"
    assert (late.outcome, late.has_ended, late.usage) == (outcome, True, outcome.usage)
    assert (late.submission.goal, late.spawned, late.report_id) == ("Find it", [], None)
    assert [each.text for each in late.records if isinstance(each, records.ModelReplied)] == ["", "Done."]


async def test_a_log_leads_to_the_work_that_it_spawned_and_that_to_its_report():
    @tool(background=True)
    def ship() -> str:
        """Ship it."""
        return "shipped"

    model = FunctionModel(lambda request: ToolCall("ship") if request.last_text == "Ship" else "Noted.")
    async with System(Agent("clerk", tools=[ship]), model=model) as system:
        first = await system.run("Ship", conversation="c")
        await system.until_idle()
        [work_id] = (await system.journal.log(first.run_id)).spawned
        work = await system.journal.log(work_id)
        assert work.submission.origin.run_id == first.run_id
        assert (await system.journal.log(work.report_id)).submission.is_report

    assert work_reported_by(work.report_id) == work_reported_by(f"{work.report_id}-2") == work_id
    assert [work_reported_by(id) for id in (work_id, "my-result", f"{work.report_id}-x")] == [None] * 3


async def test_a_later_run_with_the_id_of_a_pruned_one_is_not_its_turn():
    async with System(Worker("echo", lambda text: text)) as system:
        await system.run("one", conversation="c", run_id="r")
        turn, _ = await system.journal.conversation_records("c")
        assert (await system.journal.log("r")).is_run_of(turn)
        assert await system.journal.prune(0) == 1
        await system.run("one", run_id="r")
        assert not (await system.journal.log("r")).is_run_of(turn)


async def test_the_log_of_another_principal_is_not_found():
    async with System(Worker("echo", lambda text: text)) as system:
        outcome = await system.run("one", principal="acme")
        with pytest.raises(NotFound):
            await system.journal.as_principal("bolt").log(outcome.run_id)


def test_an_id_from_data_never_changes_and_looks_like_a_new_one():
    # The SHA-256 of "abc" begins ba 78 16 bf, and each letter is the low half of a byte.
    assert id_from(b"abc", 4) == "pmjv"
    assert id_from(b"abc", 32).startswith(id_from(b"abc"))
    assert len(id_from(b"abc")) == len(new_id()) == 16


def test_every_kind_of_event_has_a_public_class():
    kinds = get_args(get_args(remit.Event)[0])
    assert {kind.__name__ for kind in kinds} | {"BaseEvent"} == set(event_classes.__all__)
