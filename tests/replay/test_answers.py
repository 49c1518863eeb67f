"""What a person decided binds, applies to what they were shown, and makes nothing happen twice."""

import asyncio

import pytest

from remit import Agent, ReplayError, StepFailed, Worker, tool
from remit.testing import ScriptedModel, ToolCall
from tests.replay.helpers import calling, flow, on_every_store, only_question


def clerk_with(fn, **options):
    return Agent("clerk", tools=[tool(fn, name="act", **options)], model=calling("act"))


@pytest.fixture(params=["tool", "step", "worker"])
def effect(request):
    """Makes a root actor that runs `fn(ctx)` as an effect of each sort, and answers with its result or its error."""

    def root_for(fn, idempotent=False):
        async def work(contract, ctx):
            return await fn(ctx)

        worker = Worker("worker", work, idempotent=idempotent)

        async def handler(ctx):
            if request.param == "worker":
                outcome = await ctx.attempt(worker, "go")
                return outcome.output or outcome.error
            try:
                return await ctx.step(fn, ctx, idempotent=idempotent)
            except StepFailed as error:
                return str(error)

        return clerk_with(fn, idempotent=idempotent) if request.param == "tool" else flow(handler, worker)

    return root_for


@on_every_store
@pytest.mark.parametrize("approve", [False, True], ids=["denied", "approved"])
async def test_the_answer_decides_when_the_code_no_longer_asks(site, approve):
    paid = []

    async def refund():
        paid.append(15_000)
        return "refunded"

    before = await site.deploy(clerk_with(refund, approval=True))
    question = only_question(await before.run("go"), "approval")
    after = await site.deploy(clerk_with(refund, approval=False))
    assert (await after.resume(question.run_id)).waiting == (question,)
    outcome = await after.answer(question.id, approve=approve)
    assert paid == ([15_000] if approve else [])
    assert ("refunded" if approve else "denied") in outcome.output


async def test_a_stored_denial_binds_code_that_no_longer_asks(site):
    paid = []

    async def refund():
        paid.append(15_000)

    def root(approval):
        clerk = clerk_with(refund, approval=approval)

        async def handler(ctx):
            said = await ctx.delegate(clerk, "go")
            await ctx.ask("Anything else?")
            return said

        return flow(handler, clerk)

    before = await site.deploy(root(approval=True))
    last = only_question(await before.answer(only_question(await before.run("go")).id, approve=False))
    after = await site.deploy(root(approval=False))
    assert "denied" in (await after.answer(last.id, text="no")).output and not paid


@on_every_store
@pytest.mark.parametrize("how", [{}, {"reenter": True}, {"idempotent": True}], ids=["plain", "reenter", "idempotent"])
async def test_a_denial_inside_an_effect_binds_when_the_limit_has_risen(site, warm_runs, effect, how):
    limit, entered, paid = 100, [], []

    async def refund(ctx):
        entered.append(ctx.key)
        if limit < 150 and not (await ctx.ask("Refund $150?", kind="approval", reenter="reenter" in how)).approve:
            return "denied"
        paid.append(150)

    system = await site.deploy(effect(refund, idempotent="idempotent" in how))
    question = only_question(await system.run("go"))
    limit = 1_000
    outcome = await system.answer(question.id, approve=False)
    assert "denied" in outcome.output and (len(entered), paid) == (1, [])


async def test_a_handler_that_no_longer_asks_cannot_pass_over_the_question(site, warm_runs):
    limit, paid = 100, []

    async def handler(ctx):
        if limit >= 150 or (await ctx.ask("Refund $150?", kind="approval")).approve:
            await ctx.step(paid.append, 150)

    system = await site.deploy(flow(handler))
    question = only_question(await system.run("go"))
    limit = 1_000
    if warm_runs:
        assert (await system.answer(question.id, approve=False)).ok
    else:
        with pytest.raises(ReplayError):
            await system.answer(question.id, approve=False)
    assert not paid


@on_every_store
@pytest.mark.parametrize("reenter", [False, True])
async def test_an_approval_inside_an_effect_is_for_the_amount_that_was_shown(site, warm_runs, effect, reenter):
    total, paid = 120, []

    async def refund(ctx):
        amount = total
        if (await ctx.ask(f"Refund ${amount}?", kind="approval", reenter=reenter)).approve:
            paid.append(amount)
        return "done"

    system = await site.deploy(effect(refund))
    shown = only_question(await system.run("go"))
    total = 9_000
    outcome = await system.answer(shown.id, approve=True)
    if warm_runs:
        assert (outcome.output, paid) == ("done", [120])
        return
    if not reenter:
        outcome = await system.answer(only_question(outcome, "unknown_effect").id, approve=True)
    anew = only_question(outcome, "approval")
    assert (anew.prompt, paid) == ("Refund $9000?", []) and anew.id != shown.id
    assert (await system.answer(anew.id, approve=False)).ok and not paid


@pytest.mark.parametrize(
    "change",
    [{"prompt": "Refund $9000?"}, {"kind": "review"}, {"answer_schema": {"type": "string"}}],
    ids=lambda change: next(iter(change)),
)
async def test_a_handler_is_not_given_the_answer_to_another_question(site, change):
    def asking(**question):
        return flow(lambda ctx: ctx.ask(**{"prompt": "Refund $120?", "kind": "approval"} | question))

    question = only_question(await (await site.deploy(asking())).run("go"))
    with pytest.raises(ReplayError, match="other input"):
        await (await site.deploy(asking(**change))).answer(question.id, approve=True)


@on_every_store
@pytest.mark.parametrize("waits_in", ["itself", "a delegate"])
async def test_an_effect_that_charges_and_then_waits_charges_once(site, warm_runs, effect, waits_in):
    charges = []
    mailer = Agent("mailer", tools=[tool(lambda: "sent", name="mail", approval=True)], model=calling("mail"))

    async def checkout(ctx):
        charges.append(4_900)
        if waits_in == "a delegate":
            return await ctx.delegate(mailer, "Send the receipt.")
        await ctx.ask("Send the receipt?", kind="approval")
        return "sent"

    system = await site.deploy(effect(checkout))
    outcome = await system.answer(only_question(await system.run("buy"), "approval").id, approve=True)
    if not warm_runs:
        outcome = await system.answer(only_question(outcome, "unknown_effect").id, text="sent")
    assert (outcome.output, charges) == ("sent", [4_900])


@pytest.mark.parametrize("repeat", [False, True])
async def test_an_interrupted_effect_keeps_its_questions_and_is_entered_again_only_on_a_word(site, effect, repeat):
    entered = []

    async def book(ctx):
        entered.append(ctx.key)
        answers = await ctx.gather(ctx.ask("Which day?"), ctx.ask("Which seat?"))
        return " ".join(answer.text for answer in answers)

    day, seat = (await (await site.deploy(effect(book))).run("go")).waiting
    system = await site.deploy(effect(book))
    assert (await system.answer(day.id, text="Monday")).waiting == (seat,)
    doubt = only_question(await system.answer(seat.id, text="4A"), "unknown_effect")
    assert len(entered) == 1
    outcome = await system.answer(doubt.id, approve=repeat)
    assert ("Monday 4A" if repeat else "chose not to repeat") in outcome.output
    assert entered == entered[:1] * (1 + repeat)


@pytest.mark.parametrize("how", ["idempotent", "reenter"])
async def test_an_effect_that_may_be_repeated_is_entered_again_unasked_and_keeps_its_answers(site, effect, how):
    async def book(ctx):
        day = await ctx.ask("Which day?", reenter=how == "reenter")
        seat = await ctx.ask("Which seat?", reenter=how == "reenter")
        return f"{day.text} {seat.text}"

    system = await site.deploy(effect(book, idempotent=how == "idempotent"), max_warm_runs=0)
    outcome = await system.run("go")
    for text in ("Monday", "4A"):
        outcome = await system.answer(only_question(outcome, "question").id, text=text)
    assert outcome.output == "Monday 4A"


async def test_leave_to_reenter_ends_with_the_answer(site, effect):
    images = []

    async def pay(ctx):
        await ctx.ask("Pay?", kind="approval", reenter=True)
        images.append(await site.image())
        return "paid"

    system = await site.deploy(effect(pay))
    await system.answer(only_question(await system.run("go", run_id="r")).id, approve=True)
    await site.go_back_to(images[0])
    only_question(await (await site.deploy(effect(pay))).resume("r"), "unknown_effect")
    assert len(images) == 1


async def test_an_effect_that_is_entered_again_does_not_repeat_its_own_steps(site, effect):
    charges = []

    async def checkout(ctx):
        await ctx.step(charges.append, 4_900)
        return (await ctx.ask("Which address?")).text

    system = await site.deploy(effect(checkout, idempotent=True), max_warm_runs=0)
    outcome = await system.answer(only_question(await system.run("go")).id, text="home")
    assert (outcome.output, charges) == ("home", [4_900])


async def test_answers_that_come_together_each_reach_their_own_question(site, warm_runs):
    async def handler(ctx):
        return [answer.text for answer in await ctx.gather(ctx.ask(f"{n}") for n in range(6))]

    system = await site.deploy(flow(handler))
    waiting = await system.run("go")
    await asyncio.gather(*(system.answer(each.id, text=each.prompt) for each in reversed(waiting.waiting)))
    assert (await system.resume(waiting.run_id)).output == list("012345")


@on_every_store
@pytest.mark.parametrize("today", [False, lambda call: call.arguments["cents"] > 1_000], ids=["no rule", "looser"])
async def test_a_denied_call_that_the_model_makes_again_asks_again_though_the_code_would_not(site, today):
    paid = []

    async def pay(cents: int):
        paid.append(cents)

    def cashier(approval, *amounts):
        calls = [ToolCall("pay", {"cents": cents}) for cents in amounts]
        return Agent("cashier", tools=[tool(pay, approval=approval)], model=ScriptedModel(cashier=calls))

    first = only_question(await (await site.deploy(cashier(True, 900))).run("go"), "approval")
    system = await site.deploy(cashier(today, 5, "900"))
    again = only_question(await system.answer(first.id, approve=False), "approval")
    assert (paid, again.arguments) == ([5], {"cents": "900"})
    assert again.prompt == "Run pay? An identical call was denied."


@on_every_store
async def test_a_denied_call_asks_again_when_another_agent_makes_it_with_no_rule(site):
    paid = []

    async def refund():
        paid.append(1)

    strict, lax = clerk_with(refund, approval=True), clerk_with(refund).replace(name="lax")

    async def handler(ctx):
        return [await ctx.delegate(agent, "go") for agent in (strict, lax)]

    system = await site.deploy(flow(handler, strict, lax))
    first = only_question(await system.run("go"), "approval")
    assert only_question(await system.answer(first.id, approve=False), "approval").actor == "lax" and not paid


@on_every_store
async def test_a_denial_that_comes_while_an_identical_calls_condition_runs_holds_for_that_call_too(site):
    paid, is_deciding, was_denied = [], asyncio.Event(), asyncio.Event()

    async def refund():
        paid.append(1)

    async def slowly_no(call):
        is_deciding.set()
        await was_denied.wait()
        return False

    strict, lax = clerk_with(refund, approval=True), clerk_with(refund, approval=slowly_no).replace(name="lax")

    async def deny_first(ctx):
        await ctx.delegate(strict, "go")
        was_denied.set()

    async def handler(ctx):
        await asyncio.gather(deny_first(ctx), ctx.delegate(lax, "go"))

    system = await site.deploy(flow(handler, strict, lax))
    asked = await anext(event async for event in system.start("go").events() if event.kind == "question_asked")
    await is_deciding.wait()
    again = only_question(await system.answer(asked.question.id, approve=False), "approval")
    assert (again.actor, again.prompt, paid) == ("lax", "Run act? An identical call was denied.", [])
