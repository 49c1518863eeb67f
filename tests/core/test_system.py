import asyncio
import concurrent.futures
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest
from pydantic import BaseModel

from remit import (
    Agent,
    Budget,
    Closed,
    DefinitionError,
    Handoff,
    RemitError,
    System,
    TaskFailed,
    Worker,
    Workflow,
    workflow,
)
from tests.core.helpers import Gate, until

SHOUT = Worker("shout", lambda contract: contract.goal.upper())


def test_ctrl_c_in_plain_code_cancels_the_run():
    cancelled = threading.Event()

    def interrupt_once(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    @workflow
    async def endless(ctx, contract):
        try:
            while True:  # Python misses a signal that comes just as it begins to block.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.sleep(0.01)
        finally:
            cancelled.set()

    usual = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with System(endless) as system:
            with pytest.raises(KeyboardInterrupt):
                system.run_sync("go")
            assert cancelled.wait(10)
    finally:
        signal.signal(signal.SIGINT, usual)


def test_plain_code_can_catch_the_cancellation_of_what_it_waits_for():
    async def give_up():
        raise asyncio.CancelledError

    with System(SHOUT) as system, pytest.raises(concurrent.futures.CancelledError):
        system.wait(give_up())


def test_waiting_for_what_cannot_be_awaited_names_the_way_out():
    with System(SHOUT) as system, pytest.raises(DefinitionError, match="an async function of your own"):
        system.wait(system.journal.runs)


def test_plain_code_and_several_threads():
    before = set(threading.enumerate())
    with System(SHOUT) as system, ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(system.run_sync, [f"n{i}" for i in range(50)]))
    assert [outcome.output for outcome in outcomes] == [f"N{i}" for i in range(50)]
    assert set(threading.enumerate()) <= before
    with pytest.raises(Closed):
        system.run_sync("late")


def test_several_threads_may_close_a_system_at_once():
    with ThreadPoolExecutor(8) as pool:
        for _ in range(30):
            with System(SHOUT) as system:
                list(pool.map(system.close, [0] * 16))
                with pytest.raises(Closed):
                    system.start("late")


async def test_run_sync_inside_a_running_loop():
    system = System(SHOUT)
    assert system.run_sync("notebook").output == "NOTEBOOK"
    assert (await system.run("and async")).output == "AND ASYNC"
    await system.aclose()
    async with System(SHOUT) as system:
        with pytest.raises(RemitError, match="Use `await`"):
            system.run_sync("would block")
        assert (await asyncio.to_thread(system.run_sync, "thread")).output == "THREAD"


def test_a_system_that_was_never_entered_ends_with_its_loop():
    before, system = pykka.ActorRegistry.get_all(), System(SHOUT)
    assert [asyncio.run(system.run(goal)).output for goal in "ab"] == ["A", "B"]
    assert pykka.ActorRegistry.get_all() == before


async def test_refs_are_pykka_refs():
    async with System(SHOUT) as system, System(SHOUT) as other:
        ref = system.ref("shout")
        assert isinstance(ref, pykka.ActorRef) and ref in pykka.ActorRegistry.get_all()
        assert ref is not other.ref("shout")
        assert (await ref.ask("hi", block=False)).output == "HI"
        assert (await asyncio.to_thread(ref.ask, "far")).output == "FAR"
        with pytest.raises(RemitError, match="block the loop"):
            ref.ask("hi")
        with pytest.raises(DefinitionError, match="empty"):
            await ref.ask("", block=False)
        assert await other.journal.runs() == []
    assert not ref.is_alive() and ref not in pykka.ActorRegistry.get_all()


class Legacy(pykka.ThreadingActor):
    def on_receive(self, contract):
        if contract.goal == "bad":
            raise ValueError("no")
        return f"{contract.goal} on {threading.current_thread().name.split('-')[0]}"


async def test_a_threading_actor_is_a_worker():
    ref = Legacy.start()
    async with System(Worker("given", ref), Worker("owned", Legacy)) as system:
        assert (await system.run("x")).output == "x on Legacy"
        assert "ValueError: no" in (await system.run("bad", to="owned")).error
        next(other for other in pykka.ActorRegistry.get_by_class(Legacy) if other is not ref).stop()
        assert (await system.run("y", to="owned")).output == "y on Legacy"
    assert pykka.ActorRegistry.get_by_class(Legacy) == [ref]
    ref.stop()


async def test_sync_code_does_not_block_the_loop():
    barrier = threading.Barrier(40)
    async with System(Worker("meet", lambda contract: barrier.wait(20))) as system:
        outcomes = await asyncio.gather(*(system.run("go") for _ in range(40)))
    assert sorted(outcome.output for outcome in outcomes) == list(range(40))


class Outline(BaseModel):
    titles: list[str]


class Draft(Workflow):
    async def handle(self, ctx, contract):
        outline = await ctx.delegate(self.planner, contract.goal, returns=Outline)
        return await ctx.gather(ctx.delegate(self.writer, title) for title in outline.titles)


async def test_a_workflow_delegates_with_typed_outputs_and_path_ids():
    planner = Worker("planner", lambda contract: {"titles": contract.goal.split()})
    writer = Worker("writer", lambda contract: f"{contract.task_id} {contract.sender} {contract.goal}")
    async with System(Draft("draft", planner=planner, writer=writer)) as system:
        assert set(system.snapshot().actors) == {"draft", "planner", "writer"}
        outcome = await system.run("a b")
    assert outcome.output == ["0.3 draft a", "0.4 draft b"]
    assert (outcome.current_owner, outcome.final_owner, outcome.handoff_depth) == ("draft", "draft", 0)


async def test_an_exception_fails_one_contract_with_its_path_and_traceback():
    def divide(contract):
        return 1 / int(contract.goal)

    worker = Worker("divide", divide)

    @workflow(members=[worker])
    async def outer(ctx, contract):
        return await ctx.delegate(worker, contract.goal)

    async with System(outer) as system:
        bad, good = await asyncio.gather(system.run("0"), system.run("2"))
        assert system.snapshot().actors["divide"].restarts == 0
    assert good.output == 0.5
    assert (bad.status, bad.output, bad.final_owner) == ("failed", None, None)
    assert bad.error == "outer/divide (task 0.1): ZeroDivisionError: division by zero"
    assert "return 1 / int(contract.goal)" in bad.failure.traceback


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, StopIteration, KeyboardInterrupt])
async def test_no_exception_stops_other_work(error):
    @workflow
    async def raises(ctx, contract):
        raise error

    def also_raises(contract):
        raise error

    async with System(raises, Worker("sync", also_raises), SHOUT) as system:
        assert [(await system.run("x", to=name)).status for name in ("raises", "sync")] == ["failed", "failed"]
        assert (await system.run("x", to="shout")).ok


@pytest.mark.parametrize(("retries", "status"), [(0, "failed"), (1, "failed"), (2, "completed")])
async def test_retrying_is_opt_in(retries, status):
    calls = []

    def flaky(contract):
        calls.append(contract)
        return 1 / (len(calls) > 2)

    async with System(Worker("flaky", flaky, retries=retries)) as system:
        assert (await system.run("x")).status == status
    assert len(calls) == retries + 1


async def test_a_full_mailbox_holds_senders_and_cancel_and_deadline_overtake_it():
    gate = Gate()
    async with System(gate.worker(max_concurrency=1, mailbox_size=2)) as system:
        runs = [system.start(str(n)) for n in range(6)]
        await until(lambda: system.snapshot().actors["gate"][1:4] == (2, 3, 1))
        late = await system.run("late", budget=Budget(seconds=0.01))
        assert late.status == "escalated" and "deadline" in late.error
        assert [(await runs[n].cancel()).status for n in (1, 4)] == ["cancelled", "cancelled"]
        gate.opened.set()
        assert [(await run).output for run in runs] == ["0", None, "2", "3", None, "5"]
    assert [gate.arrived.get_nowait() for _ in range(gate.arrived.qsize())] == ["0", "2", "3", "5"]


async def test_once_cancel_returns_no_descendant_runs():
    gate = Gate()
    leaf = gate.worker()

    @workflow(members=[leaf])
    async def middle(ctx, contract):
        stray = asyncio.create_task(ctx.delegate(leaf, "stray"))
        await ctx.gather(ctx.delegate(leaf, str(n)) for n in range(3))
        await stray

    @workflow(members=[middle])
    async def top(ctx, contract):
        await asyncio.gather(ctx.delegate(middle, "a"), ctx.delegate(middle, "b"))

    async with System(top) as system:
        run = system.start("go")
        await until(lambda: gate.inside == 8)
        assert (await run.cancel()).status == "cancelled"
        assert gate.inside == 0
        assert not any(actor.active for actor in system.snapshot().actors.values())


async def test_cancelling_the_caller_cancels_the_run():
    gate = Gate()
    async with System(gate.worker()) as system:
        caller = asyncio.create_task(system.run("x", run_id="r"))
        await gate.arrived.get()
        caller.cancel()
        await asyncio.gather(caller, return_exceptions=True)
        assert (gate.inside, (await system.resume("r")).status) == (0, "cancelled")


async def test_cancel_names_a_thread_that_is_still_running():
    entered, release = threading.Event(), threading.Event()

    def stubborn(contract):
        entered.set()
        release.wait(20)

    async with System(Worker("slow", stubborn), cancel_grace=0.01) as system:
        run = system.start("x")
        await asyncio.to_thread(entered.wait)
        outcome = await run.cancel()
        release.set()
    assert outcome.status == "cancelled" and "stubborn is still running" in outcome.caveats[0]


async def test_a_timeout_fails_the_child_and_the_parent_may_go_on():
    slow = Gate().worker()

    @workflow(members=[slow])
    async def patient(ctx, contract):
        try:
            await ctx.delegate(slow, "x", timeout=0.01)
        except TaskFailed as error:
            return error.outcome.failure.kind

    async with System(patient) as system:
        assert (await system.run("x")).output == "timeout"


async def test_actors_made_at_run_time_are_bounded_and_leave_the_registry():
    def spawner(level):
        @workflow(name=f"level{level}")
        async def spawn(ctx, contract):
            return await ctx.delegate(spawner(level + 1), "again")

        return spawn

    async with System(spawner(0), max_delegation_depth=5) as system:
        before = pykka.ActorRegistry.get_all()
        outcome = await system.run("go")
        assert pykka.ActorRegistry.get_all() == before
    assert outcome.status == "escalated" and "level5 (task" in outcome.error and "max_delegation_depth" in outcome.error


async def test_a_known_run_id_joins_the_run():
    gate = Gate()
    async with System(gate.worker()) as system:
        first, second = system.start("one", run_id="r"), system.start("one", run_id="r")
        gate.opened.set()
        assert [(await run).output for run in (first, second, system.start("one", run_id="r"))] == ["one"] * 3
    assert gate.arrived.qsize() == 1


async def test_bad_input_is_refused_before_any_work():
    loop = Workflow("loop")
    loop.inner = Workflow("inner", [loop])

    def odd(lock: threading.Thread):
        return lock

    for make, message in [
        (lambda: System(loop), "delegation cycle: loop > inner > loop"),
        (lambda: System(Workflow("w", [Agent("a")]), Agent("a")), "two actors are named 'a': in w and in the system"),
        (lambda: Agent("two words"), "cannot name an actor"),
        (lambda: Agent("a", tool=[]), "no option 'tool'. Did you mean 'tools'"),
        (lambda: Agent("a", tools=[odd]), r"Agent\('a'\): tool 'odd' has no JSON schema"),
        (lambda: Agent("a", max_turns=0), "max_turns must be at least 1"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            make()
    with pytest.raises(DefinitionError, match="Did you mean 'sonnet'"):
        async with System(Agent("a"), model="sonet"):
            pass
    async with System(SHOUT, Worker("stray", lambda contract: Handoff("shout"))) as system:
        for goal, options, message in [
            (" \n", {}, "goal is empty"),
            ("x", {"to": "shuot"}, "Did you mean 'shout'"),
            ("x", {"convesation": "c"}, "Did you mean 'conversation'"),
        ]:
            with pytest.raises(DefinitionError, match=message):
                system.start(goal, **options)
        assert "not a peer" in (await system.run("x", to="stray")).error


def test_a_changed_copy_can_be_derived():
    agent = Agent("a", "Be brief.", max_turns=3)
    changed = agent.replace(instruction="Be long.")
    assert (changed.name, changed.instruction, changed.max_turns, agent.instruction) == (
        "a",
        "Be long.",
        3,
        "Be brief.",
    )


def test_importing_remit_loads_no_sdk():
    code = "from remit import *; import sys, remit.topologies; print({'anthropic', 'mcp', 'nats'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


async def test_the_loops_task_factory_does_not_start_the_runtimes_tasks():
    """An eager factory, as Python 3.12 offers, would run them before they are set up."""
    loop, made = asyncio.get_running_loop(), []
    async with System(Draft("draft", planner=Worker("p", lambda contract: {"titles": ["a"]}), writer=SHOUT)) as system:
        loop.set_task_factory(
            lambda loop, work, **options: made.append(work) or asyncio.Task(work, loop=loop, **options)
        )
        outcome = await system.run("go")
        loop.set_task_factory(None)
    assert (outcome.output, made) == (["A"], [])
