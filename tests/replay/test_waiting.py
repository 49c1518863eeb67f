"""A parked run stays warm, and an answer takes effect at once, wherever its branch is."""

import asyncio
from collections import Counter

import pytest

from remit import Agent, Budget, tool, workflow
from tests.replay.helpers import (
    approve_all,
    calling,
    first_question,
    flow,
    forever,
    in_memory,
    on_every_store,
    only_question,
)


class Counting:
    """A workflow that asks twice, in a step if its goal says so. `starts` counts how often each run's handler began."""

    def __init__(self):
        self.starts, self.unwound = Counter(), asyncio.Event()

        async def ask_twice(ctx):
            return [(await ctx.ask(prompt)).text for prompt in ("First?", "Second?")]

        async def handler(ctx):
            self.starts[ctx.run_id] += 1
            try:
                return await (ctx.step(ask_twice, ctx) if ctx.contract.goal == "in a step" else ask_twice(ctx))
            finally:
                self.unwound.set()

        self.root = flow(handler)


@on_every_store
async def test_a_warm_run_goes_on_where_it_stood_and_a_cold_one_is_replayed(site, warm_runs):
    system = await site.deploy((counting := Counting()).root)
    waiting = await system.run("go", run_id="r")
    assert not (warm_runs and counting.unwound.is_set())
    assert (await approve_all(system, waiting)).output == ["yes", "yes"]
    assert counting.starts["r"] == (1 if warm_runs else 3)


@pytest.mark.parametrize("how", ["restart", "new system"])
async def test_a_warm_run_is_dropped_and_replayed_after_a(site, how):
    system = await site.deploy((counting := Counting()).root)
    waiting = await system.run("go", run_id="r")
    if how == "restart":
        system.restart("job")
    else:
        system = await site.deploy(counting.root)
    await counting.unwound.wait()
    assert await system.journal.outcome("r") == waiting
    assert (await approve_all(system, waiting)).ok and counting.starts["r"] == 2


async def test_the_longest_waiting_run_is_dropped_first_and_one_inside_an_effect_last(site):
    system = await site.deploy((counting := Counting()).root, max_warm_runs=2)
    goals = {"oldest": "in a step", "older": "go", "newest": "go"}
    waiting = [await system.run(goal, run_id=id) for id, goal in goals.items()]
    for outcome in reversed(waiting):
        assert (await approve_all(system, outcome)).ok
    assert counting.starts == {"oldest": 1, "older": 2, "newest": 1}


async def test_a_warm_run_that_another_system_has_moved_on_is_replayed(site):
    first = await site.deploy((counting := Counting()).root)
    second = await site.add(counting.root)
    moved_on = await second.answer(only_question(await first.run("go")).id, text="there")
    assert (await first.answer(only_question(moved_on).id, text="here")).output == ["there", "here"]


async def test_cancelling_a_warm_run_unwinds_its_handler(site):
    system = await site.deploy((counting := Counting()).root)
    await system.run("in a step", run_id="r")
    assert (await system.cancel("r")).status == "cancelled"
    assert counting.unwound.is_set() and counting.starts["r"] == 1


@on_every_store
@pytest.mark.parametrize("place", ["timeout", "deadline", "max_concurrency", "gather limit", "tool", "step"])
async def test_an_answer_takes_effect_while_a_sibling_is_still_working(site, place):
    """The sibling ends only once the answer has arrived."""
    heard = asyncio.Event()

    async def ask(ctx):
        await ctx.ask("Go on?")
        heard.set()

    @workflow(max_concurrency=1 if place == "max_concurrency" else None)
    async def asker(ctx, contract):
        await ask(ctx)

    agent = Agent("agent", tools=[tool(ask, timeout=60)], model=calling("ask"))

    async def handler(ctx):
        asking = {
            "timeout": lambda: ctx.delegate(asker, "go", timeout=60),
            "deadline": lambda: ctx.delegate(asker, "go", budget=Budget(seconds=60)),
            "max_concurrency": lambda: ctx.delegate(asker, "go"),
            "gather limit": lambda: ctx.gather(ask(ctx), ctx.step(heard.wait), limit=2),
            "tool": lambda: ctx.delegate(agent, "go"),
            "step": lambda: ctx.step(ask, ctx),
        }
        await ctx.gather(asking[place](), ctx.step(heard.wait))

    system = await site.deploy(flow(handler, asker, agent))
    id = await first_question(system.start("go"))
    async with asyncio.timeout(20):
        assert (await system.answer(id, text="yes")).ok


@pytest.mark.parametrize("limit", ["max_concurrency", "gather limit"])
async def test_what_waits_gives_its_slot_back_and_takes_it_again(site, warm_runs, limit):
    working, most = 0, 0

    async def work():
        nonlocal working, most
        working += 1
        most = max(most, working)
        for _ in range(20):
            await asyncio.sleep(0)
        working -= 1

    @workflow(max_concurrency=1 if limit == "max_concurrency" else None)
    async def narrow(ctx, contract):
        await ctx.ask("Go on?")
        await ctx.step(work)

    async def handler(ctx):
        await ctx.gather((ctx.delegate(narrow, n) for n in range(4)), limit=1 if limit == "gather limit" else None)

    system = await site.deploy(flow(handler, narrow))
    waiting = await system.run("go")
    assert len(waiting.waiting) == 4
    await asyncio.gather(*(system.answer(each.id, text="yes") for each in waiting.waiting))
    assert (await system.resume(waiting.run_id)).ok and most == 1


async def test_an_answered_run_queues_behind_the_run_that_took_its_slot(site, warm_runs):
    order, entered, gate = [], asyncio.Event(), asyncio.Event()

    async def handler(ctx):
        if ctx.contract.goal == "ask":
            await ctx.ask("Go on?")
        else:
            entered.set()
            await gate.wait()
        order.append(ctx.contract.goal)

    system = await site.deploy(flow(handler, max_concurrency=1))
    question = only_question(await system.run("ask"))
    holder = system.start("hold")
    await entered.wait()
    answered = asyncio.create_task(system.answer(question.id, text="yes"))
    # Nothing signals that a run stays queued, so it is given ample turns of the loop to jump the queue.
    for _ in range(10):
        await system.journal.runs()
        await asyncio.sleep(0)
    gate.set()
    assert (await holder).ok and (await answered).ok and order == ["hold", "ask"]


@pytest.fixture
async def skip_time(monkeypatch):
    """Moves the event loop's clock on by some seconds, and lets the timers that are then due fire."""
    loop, skipped = asyncio.get_running_loop(), 0
    real_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: real_time() + skipped)

    async def skip(seconds):
        nonlocal skipped
        skipped += seconds
        loop.call_later(0, (fired := asyncio.Event()).set)
        await fired.wait()

    return skip


@in_memory
@pytest.mark.parametrize("limit", ["run", "contract", "tool"])
@pytest.mark.parametrize("overruns", [False, True])
async def test_a_time_limit_stands_still_during_a_wait_and_then_runs_on(site, skip_time, limit, overruns):
    async def act(ctx):
        await skip_time(60)
        await ctx.ask("Go on?")
        await skip_time(50 if overruns else 10)
        return await forever() if overruns else "in time"

    agent = Agent("agent", tools=[tool(act, timeout=100 if limit == "tool" else None)], model=calling("act"))
    root = flow(lambda ctx: ctx.delegate(agent, "go", timeout=100 if limit == "contract" else None), agent)
    system = await site.deploy(root)
    question = only_question(await system.run("go", budget=Budget(seconds=100 if limit == "run" else None)))
    await skip_time(1_000)
    async with asyncio.timeout(70):
        outcome = await system.answer(question.id, text="yes")
    assert ("timed out after 100 seconds" if overruns else "in time") in (outcome.output or outcome.error)


@in_memory
@pytest.mark.parametrize("limit", ["contract", "tool"])
async def test_while_a_sibling_works_a_tools_timeout_stands_still_and_a_deadline_does_not(site, skip_time, limit):
    gate = asyncio.Event()

    async def act(ctx):
        return (await ctx.ask("Go on?")).text

    agent = Agent("agent", tools=[tool(act, timeout=100 if limit == "tool" else None)], model=calling("act"))

    async def handler(ctx):
        asking = ctx.delegate(agent, "go", timeout=100 if limit == "contract" else None)
        return (await ctx.gather(asking, ctx.step(gate.wait)))[0]

    system = await site.deploy(flow(handler, agent))
    id = await first_question(run := system.start("go"))
    await skip_time(1_000)
    gate.set()
    if limit == "contract":
        assert (await run).failure.kind == "timeout"
    else:
        assert only_question(await run).id == id
        assert (await system.answer(id, text="in time")).output == "in time"
