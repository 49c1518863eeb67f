"""Hooks that start asyncio tasks, set context variables or take steps while the work that they guard goes on."""

import asyncio
from contextvars import ContextVar

import pytest

from remit import Agent, System, tool
from remit.actors.core.edits import EDITED
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from tests.durability.helpers import ticks
from tests.policy.helpers import hook
from tests.replay.helpers import calling, only_question


class Slow:
    """Work that lasts long enough for a run to park, if it took itself to be waiting."""

    begun = ended = 0

    async def work(self, *_):
        self.begun += 1
        await ticks(100)
        self.ended += 1
        return "Done."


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
    release, shadows, calls = asyncio.Event(), [], []

    async def reply(request):
        calls.append(request)
        if asyncio.current_task() in shadows:
            await release.wait()
        return ToolCall("look") if len(calls) == 1 else "Done."

    async def around_model(ctx, model, request, proceed):
        first = await proceed()
        if not shadows:
            shadows.append(asyncio.create_task(proceed()))
        return first

    async def let_it_end(ctx, shown):
        release.set()
        await shadows[0]
        await ticks(5)

    agent = Agent("a", tools=[tool(lambda: "Seen.", name="look")], model=FunctionModel(reply))
    async with System(agent, hooks=[hook(around_model=around_model, **{ends_during: let_it_end})]) as system:
        assert (await system.run("Go.")).usage.model_calls == len(calls) == 3


@pytest.mark.parametrize("seam", ["before_model", "around_model"])
async def test_a_wait_that_a_hook_leaves_behind_does_not_park_the_run(seam):
    left = []

    async def before_model(ctx, request):
        left.append(asyncio.create_task(ctx.sleep(3_600)))

    async def around_model(ctx, model, request, proceed):
        reply = await proceed()
        await before_model(ctx, request)
        return reply

    async def after_model(ctx, reply):
        await ticks(100)

    policy = hook(after_model=after_model, **{seam: before_model if seam == "before_model" else around_model})
    async with System(Agent("a"), model=FunctionModel(Slow().work), hooks=[policy]) as system:
        outcome = await system.run("Go.")
        left[0].cancel()
        await asyncio.wait(left)
    assert outcome.output == "Done."


@pytest.mark.parametrize("seam", ["around_model", "around_tool"])
async def test_a_hook_that_asks_beside_the_work_parks_only_once_that_has_ended(seam):
    async def ask_beside(ctx, *arguments):
        return (await asyncio.gather(ctx.ask("Is that right?"), arguments[-1]()))[1]

    async def look():
        return await slow.work()

    slow = Slow()
    model = FunctionModel(slow.work) if seam == "around_model" else calling("look")
    async with System(Agent("a", tools=[look], model=model), hooks=[hook(**{seam: ask_beside})]) as system:
        question = only_question(await system.run("Go."))
        assert slow.ended == 1
        assert (await system.answer(question.id, text="Yes.")).output == "Done."
    assert slow.begun == 1


async def test_a_guard_that_works_beside_an_approval_ends_before_the_run_parks():
    async def around_tool(ctx, call, proceed):
        return (await asyncio.gather(ctx.delegate(guard, "Check it."), proceed()))[1]

    slow = Slow()
    guard = Agent("guard", model=FunctionModel(slow.work))
    pay = tool(lambda: "Paid.", name="pay", approval=True)
    clerk = Agent("clerk", tools=[pay], model=calling("pay"), hooks=[hook(around_tool=around_tool)])
    async with System(clerk, guard) as system:
        question = only_question(await system.run("Go."))
        assert slow.ended == 1
        assert (await system.answer(question.id, approve=True)).output == "Paid."
    assert slow.begun == 1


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


@pytest.mark.parametrize("seam", ["around_model", "around_tool"])
@pytest.mark.parametrize("depth", [1, 2])
async def test_a_hook_that_asks_after_the_work_is_given_the_same_result_again(site, warm_runs, seam, depth):
    async def review(ctx, *arguments):
        result = await arguments[-1]()
        await ctx.ask(f"Is this right? {result.text}")
        return result

    system = await site.deploy(paying(paid := []), hooks=[hook(**{seam: review}) for _ in range(depth)])
    outcome, asked = await system.run("Go."), 0
    while outcome.status == "waiting":
        outcome, asked = await system.answer(only_question(outcome, "question").id, text="Yes."), asked + 1
    unguarded = await (await site.deploy(paying([]))).run("Go.")
    assert (outcome.output, paid, asked) == ("paid 100", [100], depth * (2 if seam == "around_model" else 1))
    assert outcome.usage == unguarded.usage


async def test_a_hook_that_chooses_among_replies_pays_for_each_once(site, warm_runs):
    drafts = []

    async def draft(request):
        drafts.append("word " * (len(drafts) + 1))
        return drafts[-1]

    async def around_model(ctx, model, request, proceed):
        replies = []
        for _ in range(3):
            replies.append(await proceed())
            answer = await ctx.ask(f"Which so far? {[reply.text for reply in replies]}")
        return replies[int(answer.text)]

    system = await site.deploy(Agent("a", model=FunctionModel(draft)), hooks=[hook(around_model=around_model)])
    outcome = await system.run("Go.")
    while outcome.status == "waiting":
        outcome = await system.answer(only_question(outcome).id, text="1")
    assert (outcome.output, len(drafts), outcome.usage.model_calls) == (drafts[1], 3, 3)


@pytest.mark.parametrize("seam", ["around_tool", "after_tool"])
async def test_a_hook_and_the_model_learn_of_an_edit_however_long_the_hook_waits(site, warm_runs, seam):
    audited = []

    async def after_tool(ctx, call, result):
        await ctx.ask("Seen?")
        audited.append(call.arguments)

    async def around_tool(ctx, call, proceed):
        await after_tool(ctx, call, result := await proceed())
        return result

    policy = hook(**{seam: after_tool if seam == "after_tool" else around_tool})
    system = await site.deploy(paying(paid := [], approval=True), hooks=[policy])
    outcome = await system.answer(only_question(await system.run("Go.")).id, approve=True, arguments={"cents": 7})
    outcome = await system.answer(only_question(outcome, "question").id, text="Yes.")
    assert (paid, audited) == ([7], [{"cents": 7}])
    assert outcome.output.startswith(EDITED)
