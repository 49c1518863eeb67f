"""Hooks that span the work that they guard, start asyncio tasks or set context variables."""

import asyncio
from contextvars import ContextVar

import pytest

from remit import Agent, ModelError, Reply, System, tool
from remit.actors.core.edits import EDITED
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from tests.durability.helpers import ticks
from tests.policy.helpers import hook
from tests.replay.helpers import approve_all, calling, flow, only_question


async def test_a_variable_that_on_submit_sets_reaches_its_run_and_not_the_caller():
    tenant = ContextVar("tenant", default="nobody")

    def on_submit(goal, principal):
        if principal:
            tenant.set(principal)

    async def reply(request):
        return tenant.get()

    async with System(Agent("a"), model=FunctionModel(reply), hooks=[hook(on_submit=on_submit)]) as system:
        assert (await system.run("Go.", principal="acme")).output == "acme"
        assert (await system.run("Go.")).output == "nobody"


@pytest.mark.parametrize("ends_during", ["after_model", "before_tool"])
async def test_a_call_that_a_hook_leaves_behind_is_counted_once(ends_during):
    release, left = asyncio.Event(), []

    async def reply(request):
        await release.wait()
        return "Done."

    async def around_model(ctx, model, request, proceed):
        if left:
            return await proceed()
        left.append(asyncio.create_task(proceed()))
        return Reply([{"type": "tool_use", "id": "c1", "name": "look", "input": {}}], "tool_use", "cache")

    async def let_it_end(ctx, shown):
        release.set()
        await left[0]

    agent = Agent("a", tools=[tool(lambda: "Seen.", name="look")], model=FunctionModel(reply))
    async with System(agent, hooks=[hook(around_model=around_model, **{ends_during: let_it_end})]) as system:
        usage = (await system.run("Go.")).usage
    assert usage.output_tokens == 2 * left[0].result().output_tokens


@pytest.mark.parametrize("in_own_task", [False, True])
async def test_a_reply_counts_as_used_while_a_hook_round_it_waits(in_own_task):
    has_replied, release = asyncio.Event(), asyncio.Event()

    async def around_model(ctx, model, request, proceed):
        async def call():
            reply = await proceed()
            has_replied.set()
            return reply

        calling = asyncio.ensure_future(call()) if in_own_task else None
        reply = None if calling else await call()
        await release.wait()
        return reply or await calling

    async with System(Agent("a"), model=ScriptedModel(a="Done."), hooks=[hook(around_model=around_model)]) as system:
        run = system.start("Go.")
        await has_replied.wait()
        meanwhile = await system.journal.usage()
        release.set()
        assert (await run).usage.tokens == meanwhile.tokens > 0


async def test_a_wait_that_a_hook_leaves_behind_does_not_park_the_run():
    left = []

    async def before_model(ctx, request):
        left.append(asyncio.create_task(ctx.sleep(3_600)))

    async def reply(request):
        await ticks(100)
        return "Done."

    async with System(Agent("a"), model=FunctionModel(reply), hooks=[hook(before_model=before_model)]) as system:
        outcome = await system.run("Go.")
        left[0].cancel()
        await asyncio.wait(left)
    assert outcome.output == "Done."


async def test_a_hook_may_give_an_awaitable_that_is_no_generator():
    class Ready:
        def __await__(self):
            return iter(())

    policy = hook(after_model=lambda ctx, reply: Ready())
    async with System(Agent("a"), model=ScriptedModel(a="Done."), hooks=[policy]) as system:
        assert (await system.run("Go.")).output == "Done."


@pytest.mark.parametrize("seam", ["around_contract", "around_model", "around_tool"])
async def test_an_around_hook_that_forgets_to_return_is_named(seam):
    async def forgetful(*arguments):
        await arguments[-1]()

    agent = Agent("a", tools=[tool(lambda: "Seen.", name="look")], model=calling("look"))
    async with System(agent, hooks=[hook(**{seam: forgetful})]) as system:
        outcome = await system.run("Go.")
    assert f"Policy.{seam} must return what `await proceed()` gave, not None" in outcome.error
    assert outcome.usage.model_calls == (2 if seam == "around_contract" else 1)


def paying(paid, **options):
    async def pay(cents: int):
        paid.append(cents)
        return f"paid {cents}"

    return Agent("clerk", tools=[tool(pay, **options)], model=calling("pay", cents=100))


STEPS = {
    "delegate": lambda ctx: ctx.delegate(Agent("judge", model=ScriptedModel(judge="Fine.")), "Judge."),
    "ask": lambda ctx: ctx.ask("Is that right?"),
    "keyed ask": lambda ctx: ctx.ask("Is that right?", key="right"),
    "sleep": lambda ctx: ctx.sleep(60),
    "step": lambda ctx: ctx.step(int, "1"),
    "gather": lambda ctx: ctx.gather(map(ctx.ask, ["Is that right?"])),
    "spawn": lambda ctx: ctx.spawn("clerk", "Go."),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("work", ["model", "tool"])
async def test_a_hook_in_the_middle_of_a_call_is_told_where_to_take_its_steps(work, step):
    async def stepping(ctx, *arguments):
        await STEPS[step](ctx)
        return await arguments[-1]()

    async with System(paying(paid := []), hooks=[hook(**{f"around_{work}": stepping})]) as system:
        outcome = await system.run("Go.")
        assert (len(await system.journal.runs()), await system.journal.questions()) == (1, [])
    assert (outcome.status, paid) == ("failed", [])
    assert f"may not delegate, ask, wait or take a step. Do that in before_{work} or after_{work}." in outcome.error


@pytest.mark.parametrize("seam", ["around_model", "around_tool"])
async def test_a_hook_cannot_have_the_work_done_twice(seam):
    async def twice(*arguments):
        await arguments[-1]()
        return await arguments[-1]()

    async with System(paying(paid := []), hooks=[hook(**{seam: twice})]) as system:
        outcome = await system.run("Go.")
    assert f"Policy.{seam} may call `proceed` only once" in outcome.error
    assert (outcome.usage.model_calls, paid) == (1, [100] if seam == "around_tool" else [])


async def test_a_hook_round_each_model_that_is_tried_may_keep_state(site, warm_runs):
    async def down(request):
        raise ModelError("down")

    async def around_model(ctx, model, request, proceed):
        ctx.state["tried"] = [*ctx.state.get("tried", []), model.name]
        return await proceed()

    async def handler(ctx):
        await ctx.delegate(agent, "Go.")
        await ctx.ask("Go on?")
        return ctx.state["tried"]

    agent = Agent("a", model=FunctionModel(down, name="first"), fallback=ScriptedModel(a="Done."))
    system = await site.deploy(flow(handler, agent), hooks=[hook(around_model=around_model)])
    assert (await approve_all(system, await system.run("Go."))).output == ["first", "scripted"]


async def test_before_model_may_ask_again_about_a_request_that_was_compacted(site, warm_runs):
    sent, asked = [], []

    async def reply(request):
        if request.tools and 7 not in sent:
            sent.append(request.length)
            if request.length < 7:
                return ToolCall("read")
            raise ModelError("too long", too_long=True)
        return "Done."

    async def before_model(ctx, request):
        if request.tools:
            await ctx.ask(f"Send {request.length} messages?")

    agent = Agent("a", tools=[tool(lambda: "x" * 3_000, name="read")], model=FunctionModel(reply))
    system = await site.deploy(agent, hooks=[hook(before_model=before_model)])
    outcome = await system.run("Go.")
    while outcome.status == "waiting":
        asked.append((question := only_question(outcome)).prompt)
        outcome = await system.answer(question.id, text="Yes.")
    assert (outcome.output, sent, len(asked)) == ("Done.", [1, 3, 5, 7], 5)


async def test_hooks_and_the_model_learn_of_an_edit_however_long_a_hook_waits(site, warm_runs):
    audited = []

    async def after_tool(ctx, call, result):
        await ctx.ask("Seen?")
        audited.append(call.arguments)

    async def around_tool(ctx, call, proceed):
        result = await proceed()
        audited.append(call.arguments)
        return result

    policy = hook(after_tool=after_tool, around_tool=around_tool)
    system = await site.deploy(paying(paid := [], approval=True), hooks=[policy])
    outcome = await system.answer(only_question(await system.run("Go.")).id, approve=True, arguments={"cents": 7})
    outcome = await system.answer(only_question(outcome, "question").id, text="Yes.")
    assert (paid, audited) == ([7], [{"cents": 7}] * 2)
    assert outcome.output.startswith(EDITED)


@pytest.mark.parametrize("seam", ["after_model", "after_tool"])
async def test_a_hook_that_asks_in_branches_is_shown_the_same_again(site, warm_runs, seam):
    async def ask_two(ctx, *shown):
        await ctx.gather(ctx.ask(f"Is {shown[-1].text!r} right, {who}?") for who in ("Ann", "Bo"))

    system = await site.deploy(paying(paid := []), hooks=[hook(**{seam: ask_two})])
    outcome = await approve_all(system, await system.run("Go."))
    calls = sum(record.kind == "called" for record in await system.journal.records(outcome.run_id))
    assert (outcome.output, paid, calls) == ("paid 100", [100], 2)
