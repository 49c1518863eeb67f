"""Handlers and tools that use asyncio in their own way, live and in a replay."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from remit import Agent, Budget, StepFailed, System, TaskFailed, Worker, Workflow, workflow
from remit.testing import ScriptedModel, ToolCall
from tests.core.helpers import Gate


async def forever():
    await asyncio.Event().wait()


async def fail():
    raise ValueError("no")


async def run(definition, **options):
    async with System(definition, cancel_grace=0) as system:
        return await system.run("x", **options)


async def replayed(definition):
    """The outcome after the run has waited once, and has been replayed."""
    async with System(definition, max_warm_runs=0) as system:
        (question,) = (await system.run("x")).waiting
        return await system.answer(question.id, text="go on")


async def test_a_swallowed_cancellation_is_repeated():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await forever()
        await forever()

    @workflow
    async def plain(ctx, contract):
        await stubborn()

    @workflow
    async def in_a_branch(ctx, contract):
        await ctx.gather(stubborn(), fail())

    late, failed = await asyncio.gather(run(plain, budget=Budget(seconds=0.05)), run(in_a_branch))
    assert (late.failure.kind, failed.failure.kind) == ("deadline", "ValueError")


async def test_cancel_lands_while_the_handlers_own_timeout_unwinds():
    gate = Gate()

    @workflow
    async def cleans_up(ctx, contract):
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                try:
                    await forever()
                finally:
                    await gate.hold(None)

    async with System(cleans_up) as system:
        started = system.start("x")
        await gate.arrived.get()
        assert (await started.cancel()).status == "cancelled"


async def test_a_system_that_is_stuck_starting_can_be_left():
    gate = Gate()

    class Stuck(Workflow):
        async def start(self, actor):
            await gate.hold(None)

    entering = asyncio.create_task(run(Stuck("stuck")))
    await gate.arrived.get()
    entering.cancel()
    await asyncio.wait([entering])
    assert gate.inside == 0


async def test_a_task_left_behind_starts_nothing():
    calls, strays, ended = [], [], asyncio.Event()
    worker = Worker("worker", calls.append)

    @workflow(members=[worker])
    async def careless(ctx, contract):
        async def later():
            await ended.wait()
            await ctx.delegate(worker, "late")

        strays.append(asyncio.create_task(later()))

    async with System(careless) as system:
        assert (await system.run("x")).ok
        ended.set()
        await asyncio.wait(strays)
    assert calls == []


@pytest.mark.parametrize("as_step", [True, False])
async def test_a_replay_does_not_start_what_a_failure_kept_from_starting(as_step):
    calls = []

    async def divide(number):
        calls.append(number)
        return 1 / number

    worker = Worker("worker", lambda contract: divide(contract.input))

    @workflow(members=[worker])
    async def limited(ctx, contract):
        with suppress(StepFailed, TaskFailed):
            await ctx.gather((ctx.step(divide, n) if as_step else ctx.delegate(worker, n) for n in range(4)), limit=1)
        await ctx.ask("?")

    assert (await replayed(limited)).ok and calls == [0]


async def test_a_replay_does_not_repeat_a_step_that_was_cancelled():
    gate = Gate()

    async def fail_later():
        await gate.arrived.get()
        await fail()

    @workflow
    async def both(ctx, contract):
        with suppress(StepFailed):
            await ctx.gather(ctx.step(gate.hold, "once", idempotent=True), ctx.step(fail_later))
        await ctx.ask("?")

    assert (await replayed(both)).ok and gate.arrived.empty()


async def test_a_delegation_under_wait_for_times_out_again_in_a_replay():
    gate = Gate()
    slow = gate.worker()

    @workflow(members=[slow])
    async def impatient(ctx, contract):
        try:
            result = await asyncio.wait_for(ctx.delegate(slow, "x"), 0.05)
        except TimeoutError:
            result = "late"
        await ctx.ask("?")
        return result

    assert (await replayed(impatient)).output == "late"


async def test_a_step_whose_number_depends_on_timing_is_refused():
    @workflow
    async def racy(ctx, contract):
        async def helper(word):
            return await ctx.step(str.upper, word)

        assert await asyncio.gather(ctx.step(str.upper, "a"), ctx.step(str.upper, "b")) == ["A", "B"]
        assert await ctx.gather(helper("a"), helper("b")) == ["A", "B"]
        await asyncio.gather(helper("a"))

    assert "Use ctx.gather" in (await run(racy)).error


async def test_a_task_group_passes_on_its_childs_failure():
    @workflow
    async def child(ctx, contract):
        await (ctx.ask("?") if contract.goal == "ask" else fail())

    @workflow(members=[child])
    async def group(ctx, contract):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(ctx.delegate(child, contract.goal))

    async with System(group) as system:
        assert (await system.run("fail")).error == "group/child (task 0.1): ValueError: no"
        [question] = (await system.run("ask")).waiting
        assert (await system.answer(question.id, text="yes")).ok


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
async def test_a_tools_own_cancellation_or_exit_goes_back_to_the_model(error):
    async def broken():
        raise error

    model = ScriptedModel(a=[ToolCall("broken"), "done"])
    assert (await run(Agent("a", tools=[broken], model=model))).output == "done"
    assert model.requests[1].last_text == error.__name__


async def test_mistakes_that_would_hang_or_pass_for_an_answer_fail():
    @workflow(max_concurrency=1)
    async def again(ctx, contract):
        return await ctx.delegate("again", "x")

    @workflow
    async def forgetful(ctx, contract):
        return ctx.step(str.upper, "a")

    assert "delegation cycle" in (await run(again)).error
    assert "Put `await`" in (await run(forgetful)).error


async def test_a_step_left_behind_does_not_reopen_its_run():
    gate, strays = Gate(), []

    @workflow
    async def careless(ctx, contract):
        strays.append(asyncio.create_task(ctx.step(gate.hold, "late")))
        await gate.arrived.get()

    async with System(careless) as system:
        outcome = await system.run("x", run_id="r")
        gate.opened.set()
        await asyncio.wait(strays)
        assert await system.resume("r") == outcome and len(strays) == 1


async def test_the_interpreter_exits_with_a_journaled_system_open(tmp_path):
    code = (
        "import asyncio, threading, remit\n"
        "entered = threading.Event()\n"
        "async def hold(contract):\n"
        "    entered.set()\n"
        "    await asyncio.Event().wait()\n"
        "remit.System(remit.Worker('hold', hold, idempotent=True), journal='j.db').start('x', run_id='r')\n"
        "entered.wait()\n"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, timeout=30)
    assert (done.returncode, done.stderr) == (0, b"")
    async with System(Worker("hold", lambda contract: "done", idempotent=True), journal=tmp_path / "j.db") as system:
        assert (await system.resume("r")).output == "done"


@pytest.mark.parametrize("warm", [0, 1])
async def test_a_wait_is_no_exception_that_a_handler_could_swallow(warm):
    @workflow
    async def asks(ctx, contract):
        return (await ctx.ask(contract.goal)).text

    @workflow(members=[asks])
    async def swallows(ctx, contract):
        return await asyncio.gather(ctx.delegate(asks, "a?"), ctx.delegate(asks, "b?"), return_exceptions=True)

    async with System(swallows, max_warm_runs=warm) as system:
        a, b = (await system.run("x")).waiting
        assert (await system.answer(b.id, text="B")).waiting == (a,)
        assert (await system.answer(a.id, text="A")).output == ["A", "B"]


async def test_a_synchronous_function_records_on_the_loop(tmp_path):
    asyncio.get_running_loop().set_debug(True)  # Then the loop refuses calls from other threads.
    worker = Worker("worker", lambda contract, ctx: ctx.record(7))
    async with System(worker, journal=tmp_path / "j.db") as system:
        assert (await system.run("x")).output == 7


async def test_a_group_of_branches_goes_on_after_its_gather_has_failed():
    may_finish = asyncio.Event()

    async def slow():
        await may_finish.wait()
        return "slow"

    async def broken():
        raise ValueError

    @workflow
    async def patient(ctx, contract):
        async with ctx.branches() as branches:
            with pytest.raises(ValueError):
                await branches.gather([slow(), broken()])
            may_finish.set()
            return (await branches.next()).result()

    async with System(patient) as system:
        assert (await system.run("go")).output == "slow"
