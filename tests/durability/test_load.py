import asyncio
import gc
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from datetime import timedelta

import pytest

from remit import (
    Agent,
    AnthropicModel,
    Closed,
    DefinitionError,
    JournalError,
    ModelError,
    NotFound,
    Overloaded,
    SqliteStore,
    System,
    Worker,
    workflow,
)
from remit.protocol.lifecycle import HALTING
from remit.testing import ApiStandIn, FunctionModel, ToolCall


async def test_admission_is_bounded_and_answers_still_get_in(shop, journal):
    async with shop.system(journal, max_live_runs=2) as system:
        waiting = await system.run("pay a")
        runs = [system.start("slow") for _ in range(2)]
        with pytest.raises(Overloaded, match="max_live_runs"):
            system.start("hello")
        assert (await system.answer(waiting.waiting[0].id, approve=True)).ok
        shop.gate.set()
        await asyncio.gather(*runs)
        assert (await system.run("hello")).ok


async def test_a_fallback_shows_in_the_caveats():
    async def down(request):
        raise ModelError("down")

    models = {"model": FunctionModel(down, name="first"), "fallback": [FunctionModel(lambda request: "hi")]}
    async with System(Agent("a"), **models) as system:
        outcome = await system.run("hello")
    assert outcome.output == "hi" and "fell back from first" in outcome.caveats[0]


async def test_shutdown_lets_runs_finish_and_refuses_new_ones(shop, journal):
    async with shop.system(journal) as system:
        runs = [system.start(text, conversation="c") for text in ("slow", "queued")]
        await shop.entered.wait()
        closing = asyncio.create_task(system.aclose())
        await asyncio.sleep(0)
        with pytest.raises(Closed):
            system.start("late")
        shop.gate.set()
        await closing
    assert (await runs[1]).output == "slow|queued"


async def test_shutdown_leaves_the_rest_resumable_and_nothing_running(shop, path):
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    async with shop.system(path, drain=0.01, deps=lambda principal: "db") as system:
        runs = [system.start(text, conversation="c") for text in ("slow", "second", "third")]
        await runs[-1].accepted()
    assert asyncio.all_tasks() == tasks and set(threading.enumerate()) <= threads
    for run in runs:
        with pytest.raises(Closed, match=run.id):
            await run
    shop.gate.set()
    async with shop.system(path, deps=lambda principal: "db") as system:
        assert [(await run).output for run in await system.recover()][-1] == "slow|second|third"


async def until_halting(ctx):
    while ctx.task.run.phase is not HALTING:
        await asyncio.sleep(0.005)


async def test_an_effect_under_way_at_the_deadline_may_end(path):
    done = []

    async def pay(contract, ctx):
        await until_halting(ctx)
        done.append(1)
        return "paid"

    async with System(Worker("pay", pay), journal=path, drain=0.3) as system:
        await system.start("go", run_id="r").accepted()
    async with System(Worker("pay", pay), journal=path) as system:
        assert (await system.resume("r")).output == "paid" and done == [1]


async def test_shutdown_does_not_wait_for_a_stuck_deps_factory(shop, journal):
    async def never(principal):
        await asyncio.Event().wait()

    async with shop.system(journal, drain=0, deps=never) as system:
        run = system.start("hello")
    with pytest.raises(Closed):
        await run


async def test_without_a_journal_shutdown_cancels(shop):
    async with shop.system(None, drain=0) as system:
        runs = [system.start("slow", conversation="c") for _ in range(3)]
        await shop.entered.wait()
    assert [(await run).status for run in runs] == ["cancelled"] * 3


async def test_a_journal_that_fails_in_mid_run_starts_no_effect_and_stays_whole(shop, path):
    async with shop.system(SqliteStore(path, lock_timeout=0.01)) as system:
        await system.run("first", conversation="c")
        runs = [system.start(text, conversation="c") for text in ("slow pay a", "third")]
        await runs[-1].accepted()
        await shop.entered.wait()
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            shop.gate.set()
            for run in runs:
                with pytest.raises(JournalError, match="locked by another program"):
                    await run
        [question] = (await system.resume(runs[0].id)).waiting
        await system.answer(question.id, approve=True)
        assert (await system.resume(runs[1].id)).output == "first|slow pay a|third" and shop.paid == ["a"]


async def test_unknown_ids_and_unstorable_values(path):
    async with System(Worker("w", lambda contract: threading.Lock()), journal=path) as system:
        for call in (system.resume, system.cancel, system.journal.outcome, system.journal.delete_run):
            with pytest.raises(NotFound, match="'nobody'"):
                await call("nobody")
        assert "cannot be journaled" in (await system.run("go")).error
        assert len(await system.journal.runs()) == 1


async def test_keys_headers_and_deps_never_enter_the_file(path):
    from anthropic import AsyncAnthropic

    with ApiStandIn() as api:
        client = AsyncAnthropic(api_key="SECRET-1", base_url=api.url, default_headers={"x-team": "SECRET-2"})
        async with client, System(Agent("a"), journal=path) as system:
            model = AnthropicModel("sonnet", client)
            outcome = await system.run("a plain goal", conversation="c", model=model, deps={"token": "SECRET-3"})
            stored = repr([await system.journal.records(outcome.run_id), await system.journal.histories("c")])
    assert outcome.ok and "a plain goal" in stored and "SECRET" not in stored
    files = [file for file in path.parent.rglob("*") if file.is_file()]
    assert all(b"SECRET" not in file.read_bytes() and not file.stat().st_mode & 0o077 for file in files)


async def test_an_effect_that_shutdown_stops_between_its_steps_is_not_silently_repeated(path):
    paid = []

    async def pay(contract, ctx):
        paid.append(1)
        await until_halting(ctx)
        await ctx.step(str)
        await asyncio.Event().wait()

    async with System(Worker("pay", pay), journal=path, drain=0.3) as system:
        await system.start("go", run_id="r").accepted()
    async with System(Worker("pay", pay), journal=path) as system, asyncio.timeout(5):
        assert [question.kind for question in (await system.resume("r")).waiting] == ["unknown_effect"]
    assert paid == [1]


async def test_a_caller_that_joined_by_id_does_not_cancel_the_run(shop, path):
    async with shop.system(path, drain=0) as system:
        await system.start("slow", run_id="r").accepted()
    shop.entered.clear()
    async with shop.system(path) as system:
        joiner = asyncio.create_task(system.run("slow", run_id="r"))
        await shop.entered.wait()
        joiner.cancel()
        await asyncio.wait([joiner])
        shop.gate.set()
        assert (await system.resume("r")).ok


@pytest.mark.parametrize("own", [None, (900, 10, 10)])
async def test_garbage_is_collected_less_often_while_many_runs_are_live_unless_the_program_decides(own):
    usual, seen = gc.get_threshold(), set()

    async def reply(request):
        seen.add(gc.get_threshold())
        return "done"

    gc.set_threshold(*own or usual)
    try:
        async with System(Agent("a"), model=FunctionModel(reply)) as system:
            await asyncio.gather(*[system.start("go") for _ in range(100)])
            assert gc.get_threshold() == (own or usual)
    finally:
        gc.set_threshold(*usual)
    assert seen == {own} if own else (50_000, 20, 10) in seen


async def test_a_crowd_is_left_and_recovered_a_few_at_a_time(tmp_path):
    in_flight = set()

    async def reply(request):
        in_flight.add(request.last_text)
        try:
            await asyncio.Event().wait()
        finally:
            in_flight.remove(request.last_text)

    async def largest_change(count, until):
        """Within one turn of the loop."""
        largest = 0
        while (before := count()) != until:
            await asyncio.sleep(0)
            largest = max(largest, abs(count() - before))
        return largest

    def system():
        return System(Agent("a"), model=FunctionModel(reply), journal=tmp_path / "journal.db")

    async with system() as first:
        for number in range(600):
            first.start(str(number))
        await largest_change(in_flight.__len__, 600)
        assert (await asyncio.gather(largest_change(in_flight.__len__, 0), first.aclose(drain=0)))[0] < 300
    async with system() as second:
        largest, runs = await asyncio.gather(
            largest_change(lambda: len(second.snapshot().live_runs), 600), second.recover()
        )
        assert largest < 300 and len(runs) == 600
        await second.aclose(drain=0)


async def test_a_crowd_that_wakes_together_goes_on_a_few_at_a_time(journal):
    arrived, gate, turn, tool_calls = [], asyncio.Event(), 0, Counter()
    thresholds = gc.get_threshold()

    async def look() -> str:
        tool_calls[turn] += 1
        return "seen"

    async def reply(request):
        if request.last_text == "seen":
            return "done"
        arrived.append(request.last_text)
        await gate.wait()
        return ToolCall("look")

    async with System(Agent("a", tools=[look]), model=FunctionModel(reply), journal=journal) as system:
        runs = [system.start(str(number)) for number in range(600)]
        while len(arrived) < 600:
            await asyncio.sleep(0)
        assert arrived == [str(number) for number in range(600)]
        assert gc.get_threshold()[2] > thresholds[2]
        gate.set()
        while tool_calls.total() < 600:
            turn += 1
            await asyncio.sleep(0)
        assert {outcome.output for outcome in await asyncio.gather(*runs)} == {"done"}
    assert max(tool_calls.values()) < 300 and gc.get_threshold() == thresholds


@pytest.mark.parametrize("name", ["", ":memory:", "sqlite:///runs.db", "mysql://db/runs"])
def test_what_is_no_path_is_not_made_into_a_file(name):
    with pytest.raises(DefinitionError, match="a file's path"):
        System(Agent("a"), journal=name)


async def test_mistaken_arguments_are_named_and_change_nothing(shop, journal):
    async with shop.system(journal) as system:
        done, waiting = await system.run("hello"), await system.run("pay a")
        for call, named in [
            (system.resume(waiting), "run_id"),
            (system.cancel(waiting), "run_id"),
            (system.answer(waiting.waiting[0], approve=True), "id"),
            (system.answer(waiting.waiting[0].id, approve="maybe"), "approve"),
            (system.journal.runs(status="complete"), "completed"),
            (system.journal.prune(-60), "older_than"),
        ]:
            with pytest.raises(DefinitionError, match=named):
                await call
        assert await system.journal.prune(timedelta(days=1)) == 0
        assert [entry.id for entry in await system.journal.runs()] == [waiting.run_id, done.run_id]


async def test_garbage_is_collected_less_often_while_a_wide_group_of_branches_runs():
    usual = gc.get_threshold()

    async def thresholds():
        return gc.get_threshold()

    @workflow
    async def spread(ctx, contract):
        return [(await ctx.gather(thresholds() for _ in range(width)))[-1] for width in (10, 100, 10)]

    async with System(spread) as system:
        assert (await system.run("go")).output == [usual, (50_000, 20, 10), usual]
