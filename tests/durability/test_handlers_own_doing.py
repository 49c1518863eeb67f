"""Handlers use asyncio's own timeouts and tasks round their steps. A wait or a restart must not change the result."""

import asyncio

import pytest

from remit import System, Worker, workflow
from tests.durability.helpers import image_of, ticks


async def never():
    await asyncio.Event().wait()


async def answered_after_a_restart(root, path, **answer):
    async with System(root, journal=path) as system:
        [question] = (await system.run("go")).waiting
    async with System(root, journal=path) as system:
        return await system.answer(question.id, **(answer or {"text": "Yes."}))


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_step_that_the_handler_timed_out_is_timed_out_again_in_a_replay(path, idempotent):
    entered, timeouts = [], []

    async def fetch():
        entered.append(True)
        timeouts[-1].reschedule(0)
        await never()

    @workflow
    async def quote(ctx, contract):
        try:
            async with asyncio.timeout(0.01 if entered else None) as timeout:
                timeouts.append(timeout)
                price = await ctx.step(fetch, idempotent=idempotent)
        except TimeoutError:
            price = "unknown"
        await ctx.ask(f"The price is {price}. Go on?")
        return price

    assert (await answered_after_a_restart(quote, path)).output == "unknown"
    assert entered == [True]


@pytest.mark.parametrize("how", ["gather", "next"])
async def test_branches_that_the_handler_timed_out_are_timed_out_again_in_a_replay(path, how):
    stuck = Worker("stuck", lambda contract: never())

    @workflow(members=[stuck])
    async def poll(ctx, contract):
        try:
            async with asyncio.timeout(0.05):
                if how == "gather":
                    await ctx.gather(ctx.delegate(stuck, "a"), ctx.delegate(stuck, "b"))
                else:
                    async with ctx.branches() as branches:
                        branches.start(ctx.delegate(stuck, "a"))
                        await branches.next()
        except TimeoutError:
            return (await ctx.ask("Nobody replied. Go on?")).text

    assert (await answered_after_a_restart(poll, path)).output == "Yes."


@pytest.mark.parametrize("waits_in", ["ask", "delegate", "gather"])
async def test_a_timeout_that_fires_while_the_run_is_parked_lets_no_code_go_on(journal, waits_in):
    paid, timeouts = [], []

    @workflow
    async def boss(ctx, contract):
        return await ctx.ask("Pay?", kind="approval")

    async def pay(contract, ctx):
        try:
            async with asyncio.timeout(None) as timeout:
                timeouts.append(timeout)
                if waits_in == "ask":
                    answer = await ctx.ask("Pay?", kind="approval")
                elif waits_in == "delegate":
                    answer = await ctx.delegate(boss, "Decide.")
                else:
                    [answer] = await ctx.gather([ctx.delegate(boss, "Decide.")])
            if answer.approve:
                paid.append("approved")
        except TimeoutError:
            paid.append("unanswered")

    payer = Worker("payer", pay)

    @workflow(members=[payer, boss])
    async def desk(ctx, contract):
        await ctx.delegate(payer, "Pay.")

    async with System(desk, journal=journal) as system:
        [question] = (await system.run("go")).waiting
        timeouts[0].reschedule(0)
        await ticks(30)
        assert (await system.journal.outcome(question.run_id)).waiting == (question,)
        await system.answer(question.id, approve=False)
    assert paid == []


async def test_an_effect_that_goes_on_without_its_answer_is_no_longer_safe_to_enter_again(path):
    paid, has_paid = [], asyncio.Event()

    async def pay(contract, ctx):
        try:
            async with asyncio.timeout(0):
                await ctx.ask("Any note?", reenter=True)
        except TimeoutError:
            paid.append(True)
            has_paid.set()
            await never()

    payer = Worker("payer", pay)

    @workflow(members=[payer])
    async def desk(ctx, contract):
        await ctx.gather(ctx.delegate(payer, "Pay."), ctx.step(never, idempotent=True))

    async with System(desk, journal=path, drain=0) as system:
        run = system.start("go")
        await has_paid.wait()
        image = image_of(path)
    async with System(desk, journal=image, drain=0) as system:
        async for event in system.start_resume(run.id).events():
            if event.kind == "question_asked":
                break
    assert (event.question.kind, paid) == ("unknown_effect", [True])


async def test_a_contract_that_is_sent_while_the_run_is_parked_starts_when_it_wakes(journal):
    sent, is_parked = [], asyncio.Event()
    mailer = Worker("mailer", lambda contract: sent.append(contract.goal))

    @workflow
    async def boss(ctx, contract):
        return (await ctx.ask("Go on?")).text

    async def job(contract, ctx):
        async def later():
            await is_parked.wait()
            await ctx.delegate(mailer, "Hello.")

        return (await asyncio.gather(ctx.delegate(boss, "Decide."), later()))[0]

    async with System(Worker("job", job), boss, mailer, journal=journal) as system:
        [question] = (await system.run("go")).waiting
        is_parked.set()
        await ticks(30)
        assert sent == []
        assert (await system.answer(question.id, text="Yes.")).output == "Yes."
    assert sent == ["Hello."]
