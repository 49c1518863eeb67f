import pytest

from remit import ReplayError, System, workflow
from tests.core.helpers import Gate


async def test_an_answer_takes_effect_while_another_branch_works():
    gate = Gate()
    slow = gate.worker()

    @workflow(members=[slow])
    async def race(ctx, contract):
        async with ctx.branches() as branches:
            branches.start(ctx.ask("Stop early?"))
            branches.start(ctx.delegate(slow, "never ends"))
            return (await branches.next()).result().text

    async with System(race) as system:
        run = system.start("go")
        question = await anext(event.question async for event in run.events() if event.kind == "question_asked")
        await gate.arrived.get()
        assert (await system.answer(question.id, text="yes")).output == "yes"
    assert gate.inside == 0


async def test_a_step_that_is_replayed_with_other_arguments_is_refused():
    amounts = iter([5, 500])

    @workflow
    async def pay(ctx, contract):
        await ctx.step(abs, next(amounts))
        await ctx.ask("Go on?")

    async with System(pay, max_warm_runs=0) as system:
        (question,) = (await system.run("go")).waiting
        with pytest.raises(ReplayError, match="other input"):
            await system.answer(question.id, text="yes")
