"""Whether a handler starts eagerly must make no difference to a program."""

import asyncio
import contextvars
import sys
import time

import pytest

from remit import Agent, Budget, Hook, MemoryStore, System, workflow
from remit.testing import ScriptedModel
from remit.topologies import Map


@workflow
async def echo(ctx, contract):
    return contract.goal


async def test_an_endless_loop_of_instant_contracts_lets_others_run_and_can_be_cancelled():
    @workflow(members=[echo])
    async def spin(ctx, contract):
        while True:
            await ctx.delegate(echo, "again")

    async with System(spin) as system:
        spinning = system.start("go")
        assert (await system.run("hello", to=echo)).output == "hello"
        assert (await spinning.cancel()).status == "cancelled"


async def test_delegation_deeper_than_pythons_recursion_limit_allows_in_one_stack():
    @workflow
    async def down(ctx, contract):
        return "bottom" if contract.goal == "0" else await ctx.delegate("down", str(int(contract.goal) - 1))

    async with System(down, max_delegation_depth=500) as system:
        assert (await system.run("400")).output == "bottom"


async def test_a_handler_has_an_asyncio_task_and_context_variables_of_its_own():
    tenant = contextvars.ContextVar("tenant")

    @workflow
    async def child(ctx, contract):
        inherited = tenant.get()
        tenant.set("the child's")
        return [inherited, id(asyncio.current_task())]

    @workflow(members=[child])
    async def parent(ctx, contract):
        tenant.set("the parent's")
        inherited, task = await ctx.delegate(child, "go")
        return [inherited, tenant.get(), task != id(asyncio.current_task())]

    async with System(parent) as system:
        assert (await system.run("go")).output == ["the parent's", "the parent's", True]


async def test_a_handler_does_not_see_the_exception_that_its_sender_is_handling():
    @workflow
    async def child(ctx, contract):
        return repr(sys.exception())

    @workflow(members=[child])
    async def parent(ctx, contract):
        try:
            raise ValueError("the parent's")
        except ValueError:
            return await ctx.delegate(child, "go")

    async with System(parent) as system:
        assert (await system.run("go")).output == "None"


async def test_a_deadline_that_has_passed_stops_contracts_that_never_wait():
    begun = []

    @workflow
    async def blocking(ctx, contract):
        begun.append(contract.goal)
        while time.time() <= contract.deadline + 0.01:
            pass

    @workflow(members=[blocking])
    async def parent(ctx, contract):
        for number in range(10):
            await ctx.delegate(blocking, str(number))

    async with System(parent) as system:
        outcome = await system.run("go", budget=Budget(seconds=0.02))
    assert outcome.failure.kind == "deadline" and len(begun) < 10


async def test_no_effect_starts_once_a_contract_below_has_blocked_past_the_deadline():
    paid = []

    @workflow
    async def down(ctx, contract):
        if contract.goal != "0":
            return await ctx.delegate("down", str(int(contract.goal) - 1))
        while time.time() <= contract.deadline + 0.01:
            pass

    async def pay():
        paid.append(1)

    @workflow(members=[down])
    async def parent(ctx, contract):
        await ctx.delegate(down, "1")
        await ctx.step(pay)

    async with System(parent) as system:
        outcome = await system.run("go", budget=Budget(seconds=0.02))
    assert (outcome.failure.kind, paid) == ("deadline", [])


@workflow(members=[echo])
async def relay(ctx, contract):
    for _ in range(int(contract.goal) % 3):
        await ctx.delegate(echo, "again")
    return contract.goal


@pytest.mark.parametrize("gather", [lambda ctx, work: ctx.gather(work), lambda ctx, work: asyncio.gather(*work)])
async def test_instant_contracts_side_by_side_end_in_the_same_order_in_a_replay(gather):
    @workflow(members=[relay])
    async def parent(ctx, contract):
        ended = []

        async def send(number):
            ended.append(await ctx.delegate(relay, str(number)))

        await gather(ctx, [send(number) for number in range(20)])
        return (await ctx.ask(f"Were they {ended}?", kind="approval")).approve

    await require_same_in_replay(parent)


async def require_same_in_replay(root):
    """Its question tells what it saw, so a replay that sees anything else is refused."""
    store = MemoryStore()
    async with System(root, journal=store) as system:
        [question] = (await system.run("go")).waiting
    async with System(root, journal=store) as system:
        assert (await system.answer(question.id, approve=True)).output is True


async def beside_a_task_of_its_own(ctx):
    async def aside():
        await ctx.delegate(echo, "aside")

    async with asyncio.TaskGroup() as group:
        group.create_task(aside())
        return [await ctx.delegate(echo, "a"), await ctx.delegate(echo, "b")]


async def after_a_callback(ctx):
    seen = []
    asyncio.get_running_loop().call_soon(seen.append, "callback")
    seen.append(await ctx.delegate(echo, "contract"))
    return list(seen)


async def with_no_time_left(ctx):
    try:
        async with asyncio.timeout(0):
            return await ctx.delegate(echo, "in time")
    except TimeoutError:
        return "late"


@pytest.mark.parametrize("send", [beside_a_task_of_its_own, after_a_callback, with_no_time_left])
async def test_a_contract_overtakes_nothing_that_its_sender_has_set_off(send):
    @workflow(members=[echo])
    async def parent(ctx, contract):
        return (await ctx.ask(f"Was it {await send(ctx)}?", kind="approval")).approve

    await require_same_in_replay(parent)


async def test_a_sender_overtakes_nothing_that_its_contract_has_set_off():
    seen = []

    @workflow
    async def child(ctx, contract):
        asyncio.get_running_loop().call_soon(seen.append, "callback")

    @workflow(members=[child])
    async def parent(ctx, contract):
        await ctx.delegate(child, "go")
        seen.append("sender")

    async with System(parent) as system:
        await system.run("go")
    assert seen == ["callback", "sender"]


def test_a_loop_with_a_queue_of_its_own_works():
    class Loop(asyncio.SelectorEventLoop):
        def call_soon(self, callback, *args, context=None):
            return self.call_later(0, callback, *args, context=context)

    async def main():
        async with System(relay) as system:
            return (await system.run("2")).output

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(main()) == "2"


async def test_contracts_side_by_side_begin_in_the_order_in_which_they_were_sent():
    numbers = [str(number) for number in range(40)]
    async with System(Map("each", worker=Agent("a")), model=ScriptedModel(a=numbers)) as system:
        assert (await system.run(numbers)).output == numbers


async def test_deep_delegation_under_many_hooks_and_budgets_does_not_run_out_of_stack():
    class Round(Hook):
        async def around_contract(self, ctx, contract, proceed):
            return await proceed()

    agent = Agent("a")

    @workflow(members=[agent], budget=Budget(model_calls=5))
    async def down(ctx, contract):
        return await ctx.delegate(agent if contract.goal == "0" else "down", str(int(contract.goal) - 1))

    hooks = [Round() for _ in range(100)]
    async with System(down, max_delegation_depth=2000, hooks=hooks, model=ScriptedModel(a=["bottom"])) as system:
        assert (await system.run("1100")).output == "bottom"


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_sender_that_runs_out_of_stack_at_any_point_of_a_delegation_fails_and_does_not_hang():
    agent = Agent("a")

    @workflow(members=[agent])
    async def deep(ctx, contract):
        async def descend(frames):
            return await (descend(frames - 1) if frames else ctx.delegate(agent, "go"))

        return await descend(int(contract.goal))

    depths = range(sys.getrecursionlimit() - 150, sys.getrecursionlimit())
    async with System(deep, model=ScriptedModel(a=["bottom"] * len(depths))) as system:
        outcomes = [await system.run(str(frames)) for frames in depths]
    assert {outcome.status for outcome in outcomes} == {"completed", "failed"}
    assert all("RecursionError" in str(outcome.failure) for outcome in outcomes if outcome.failure)
