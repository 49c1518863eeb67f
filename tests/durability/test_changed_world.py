"""Code, deps and classes change while a run waits. What a person said still binds, and unchanged code goes on."""

import dataclasses
import enum
import itertools
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, create_model

from remit import Agent, Hook, NotFound, ReplayError, System, Toolset, Worker, tool, workflow
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from tests.durability.helpers import image_of

COLD = {"max_warm_runs": 0}


@pytest.mark.parametrize("then", ["pays", "ends", "asks again"])
async def test_a_keyed_question_cannot_be_passed_over(journal, then):
    limit, paid = 100, []

    @workflow
    async def refund(ctx, contract):
        is_allowed = limit > 120 or (await ctx.ask("Refund $120?", kind="approval", key="refund")).approve
        if then == "asks again":
            await ctx.ask("Any note?")
        if is_allowed and then != "ends":
            await ctx.step(paid.append, 120)
        return is_allowed

    async with System(refund, journal=journal, **COLD) as system:
        [question] = (await system.run("go")).waiting
        if then == "asks again":
            [question] = (await system.answer(question.id, approve=False)).waiting
        limit = 500
        with pytest.raises(ReplayError, match=r"0\.refund, a question of 'refund', was recorded and is now left out"):
            await system.answer(question.id, approve=False)
        assert (await system.journal.outcome(question.run_id)).waiting == (question,)
    assert paid == []


@pytest.mark.parametrize("asks", ["for a reason", "another actor"])
async def test_any_denial_under_an_interrupted_effect_keeps_it_from_running_again(journal, asks):
    limit, paid = 100, []

    @workflow
    async def boss(ctx, contract):
        return await ctx.ask(contract.goal, kind="approval")

    async def pay(contract, ctx):
        if limit < 120:
            answer = await (ctx.ask("Refund $120?") if asks == "for a reason" else ctx.delegate(boss, "Refund $120?"))
            if answer.approve is False:
                return
        paid.append(120)

    async with System(Worker("payer", pay, idempotent=True), boss, journal=journal, **COLD) as system:
        [question] = (await system.run("go")).waiting
        limit = 500
        assert "A person denied" in (await system.answer(question.id, approve=False)).error
    assert paid == []


async def test_no_answer_is_taken_while_a_recorded_branch_is_missing(journal):
    orders, paid = ["A", "B"], []

    @workflow
    async def refunds(ctx, contract):
        async def refund(order):
            if (await ctx.ask(f"Refund {order}?", kind="approval")).approve:
                await ctx.step(paid.append, order)

        await ctx.gather(map(refund, orders))

    async with System(refunds, journal=journal, **COLD) as system:
        waiting = (await system.run("go")).waiting
        orders.pop()
        with pytest.raises(ReplayError, match="left out"):
            await system.answer(waiting[0].id, approve=True)
        assert (await system.journal.outcome(waiting[0].run_id)).waiting == waiting
    assert paid == []


async def test_an_effect_that_is_run_again_may_ask_for_other_steps(journal):
    receipts, filed = itertools.count(1), []

    @workflow
    async def shipping(ctx, contract):
        return contract.goal if contract.goal.endswith("2") else await ctx.ask("Ship?", kind="approval")

    async def charge(contract, ctx):
        receipt = next(receipts)
        await ctx.step(filed.append, receipt)
        return await ctx.delegate(shipping, f"Ship for receipt {receipt}")

    async with System(Worker("charge", charge), shipping, journal=journal, **COLD) as system:
        [question] = (await system.run("go")).waiting
        [doubt] = (await system.answer(question.id, approve=True)).waiting
        assert doubt.kind == "unknown_effect"
        assert (await system.answer(doubt.id, approve=True)).output == "Ship for receipt 2"
    assert filed == [1, 2]


class Tier(enum.Enum):
    GOLD = "gold"
    TIN = "tin"


@dataclasses.dataclass(frozen=True)
class Seat:
    row: int


async def test_a_run_whose_keys_no_longer_fit_their_classes_can_be_cancelled(path, monkeypatch):
    @workflow
    async def plan(ctx, contract):
        await ctx.step(lambda: ({Tier.TIN: 1}, {Seat(1)}))
        await ctx.ask("Go on?")

    async with System(plan, journal=path) as system:
        [question] = (await system.run("go")).waiting
    monkeypatch.delitem(Tier._value2member_map_, "tin")
    monkeypatch.delitem(Tier._member_map_, "TIN")
    monkeypatch.setattr(
        "remit.actors.journal.classes.Resolver.__call__", lambda _, name: Tier if "Tier" in name else None
    )
    async with System(plan, journal=path) as system:
        with pytest.raises(ReplayError, match="Tier no longer fits"):
            await system.answer(question.id, text="Yes.")
        assert (await system.cancel(question.run_id)).status == "cancelled"


def bill_class():
    """Each time its annotation has another `repr`, as it has in each process."""

    class Bill(BaseModel):
        cents: Annotated[int, BeforeValidator(lambda text: int(text.lstrip("$")) * 100)] | None

    Bill.__qualname__ = "Bill"
    return Bill


async def test_a_validator_inside_a_fields_type_is_not_run_on_the_stored_value(path, monkeypatch):
    @workflow
    async def billing(ctx, contract):
        bill = await ctx.step(lambda: globals()["Bill"](cents="$5"))
        await ctx.ask("Go on?")
        return bill.cents

    first, second = bill_class(), bill_class()
    monkeypatch.setitem(globals(), "Bill", first)
    async with System(billing, journal=path) as system:
        [question] = (await system.run("go")).waiting
    monkeypatch.setitem(globals(), "Bill", second)
    async with System(billing, journal=path) as system:
        assert (await system.answer(question.id, text="Yes.")).output == 500


class Score(float):
    pass


class Sku(str):
    pass


@dataclasses.dataclass
class Payments:
    charged: list = dataclasses.field(default_factory=list)
    session: object = dataclasses.field(init=False, repr=False)


@dataclasses.dataclass
class Shop:
    payments: Payments


@pytest.mark.parametrize("deps", [Shop(Payments()), {"payments": Payments()}], ids=["attribute", "item"])
async def test_unchanged_code_is_not_refused_for_the_arguments_of_its_steps(path, deps):
    @workflow
    async def checkout(ctx, contract):
        payments = ctx.deps["payments"] if isinstance(ctx.deps, dict) else ctx.deps.payments
        await ctx.step(lambda client, cents: client.charged.append(cents), payments, 5)
        await ctx.step(lambda client: None, Payments())
        await ctx.step(repr, await ctx.step(lambda: [Score(1.5), Sku("a")]))
        return (await ctx.ask("Go on?")).text

    async with System(checkout, journal=path, **COLD) as system:
        [question] = (await system.run("go", deps=deps)).waiting
        assert (await system.answer(question.id, text="Yes.")).output == "Yes."


async def test_a_plain_object_that_holds_other_data_is_another_argument(journal):
    class Order:
        def __init__(self, cents):
            self.cents = cents

    cents = 120

    @workflow
    async def quote(ctx, contract):
        await ctx.step(lambda order: order.cents, Order(cents))
        await ctx.ask("Go on?")

    async with System(quote, journal=journal, **COLD) as system:
        [question] = (await system.run("go")).waiting
        cents = 9_000
        with pytest.raises(ReplayError, match="other input"):
            await system.answer(question.id, text="Yes.")


async def test_the_deps_of_a_refused_answer_are_not_kept(journal):
    @workflow
    async def whose(ctx, contract):
        await ctx.ask("Go on?")
        return ctx.deps

    async with System(whose, journal=journal) as system:
        [question] = (await system.run("go", deps="acme")).waiting
        with pytest.raises(NotFound):
            await system.answer(f"{question.run_id}:0.99", text="Yes.", deps="other")
        assert (await system.answer(question.id, text="Yes.")).output == "acme"


@pytest.mark.parametrize("warm_runs", [0, 1])
async def test_a_tool_that_is_withdrawn_during_a_wait_does_not_run(journal, warm_runs):
    may_pay, paid = True, []

    @tool(approval=True)
    def pay() -> None:
        paid.append("pay")

    @tool
    def tip() -> None:
        paid.append("tip")

    class Till(Toolset):
        async def tools(self, ctx):
            return (pay, tip) if ctx.deps else ()

    async def reply(request):
        return [ToolCall("pay"), ToolCall("tip"), request.last_text][request.length // 2]

    clerk = Agent("clerk", tools=[Till()], model=FunctionModel(reply))
    async with System(clerk, journal=journal, deps=lambda _: may_pay, max_warm_runs=warm_runs) as system:
        [question] = (await system.run("go")).waiting
        may_pay = False
        assert "There is no tool 'tip'" in (await system.answer(question.id, approve=True)).output
    assert paid == []


@pytest.mark.parametrize("seam", ["before_model", "before_tool"])
async def test_steps_that_a_hook_takes_move_no_other(journal, seam):
    audited = []

    async def audit(self, ctx, *arguments):
        await ctx.step(audited.append, ctx.key)

    @tool
    def look() -> None:
        pass

    @tool(approval=True)
    def pay() -> None:
        pass

    async def reply(request):
        return [ToolCall("look"), ToolCall("pay"), "Paid."][request.length // 2]

    clerk = Agent("clerk", tools=[look, pay], model=FunctionModel(reply))
    async with System(clerk, journal=journal, hooks=[type("Audit", (Hook,), {seam: audit})()], **COLD) as system:
        [question] = (await system.run("go")).waiting
        assert (await system.answer(question.id, approve=True)).output == "Paid."
    assert len(audited) == len(set(audited)) == {"before_model": 3, "before_tool": 2}[seam]


async def test_a_question_of_a_hook_that_is_gone_cannot_be_passed_over(path):
    class Gate(Hook):
        async def before_tool(self, ctx, call):
            assert (await ctx.ask("Pay?", kind="review")).approve

    paid = []
    clerk = Agent(
        "clerk", tools=[tool(lambda: paid.append(1), name="pay")], model=ScriptedModel(clerk=[ToolCall("pay")])
    )
    async with System(clerk, journal=path, hooks=[Gate()]) as system:
        [question] = (await system.run("go")).waiting
    async with System(clerk, journal=path) as system:
        with pytest.raises(ReplayError, match="a question of 'clerk', was recorded and is now left out"):
            await system.answer(question.id, approve=False)
    assert paid == []


@pytest.mark.parametrize("author", ["agent", "worker"])
async def test_an_output_type_may_gain_a_field_but_not_lose_one(path, author):
    def desk(**fields):
        decision = create_model("Decision", **fields)
        judge = Agent("judge", model=ScriptedModel(judge='{"cents": 4900}'))
        judge = judge if author == "agent" else Worker("judge", lambda contract: {"cents": 4_900})

        @workflow(members=[judge])
        async def refund(ctx, contract):
            decided = await ctx.delegate(judge, "Decide.", returns=decision)
            await ctx.ask("Go on?")
            return decided.model_dump()

        return System(refund, journal=path)

    async with desk(cents=(int, 0)) as system:
        [question] = (await system.run("go")).waiting
    async with desk(amount=(int, 0)) as system:
        with pytest.raises(ReplayError, match="gave a Decision, which has no field 'cents' now"):
            await system.answer(question.id, text="Yes.")
    async with desk(cents=(int, 0), note=(str, "")) as system:
        assert (await system.answer(question.id, text="Yes.")).output == {"cents": 4_900, "note": ""}


async def test_an_approval_is_for_what_the_arguments_meant_when_they_were_shown(path):
    def desk(fee=1, **fields):
        def refund(request: create_model("Request", **fields), fee: int = fee) -> list:
            return [*request.model_dump().values(), fee]

        async def reply(request):
            return ToolCall("refund", {"request": {"cents": 100}}) if request.length == 1 else request.last_text

        return System(Agent("clerk", tools=[tool(refund, approval=True)]), model=FunctionModel(reply), journal=path)

    async with desk(cents=(int | None, None)) as system:
        [question] = (await system.run("go")).waiting
    for changed, lost in [
        (desk(amount=(int | None, None)), "cents"),
        (desk(amount=(int, ...)), "cents"),  # The arguments that were shown are not even valid now.
        (desk(999, cents=(int | None, None)), "fee=1"),
    ]:
        async with changed as system:
            with pytest.raises(ReplayError, match=f"refund, whose parameters have no {lost} now"):
                await system.answer(question.id, approve=True)
    async with desk(cents=(int | None, None), note=(str, "")) as system:
        assert (await system.answer(question.id, approve=True)).output == '[100,"",1]'


@pytest.mark.parametrize("conversation", [None, "c"])
async def test_cancelling_a_dead_run_names_the_effect_that_it_left_under_way(path, conversation):
    images = []

    async def pay() -> None:
        images.append(image_of(path))

    model = ScriptedModel(
        boss=[ToolCall("agent__clerk", {"message": "Pay."}), "Done."], clerk=[ToolCall("pay"), "Paid."]
    )
    boss = Agent("boss", agents=[Agent("clerk", tools=[pay])])
    async with System(boss, model=model, journal=path) as system:
        await system.run("go", run_id="r", conversation=conversation)
    async with System(boss, model=model, journal=images[0]) as system:
        [caveat] = (await system.cancel("r")).caveats
    assert caveat == "clerk: pay was interrupted before its result was recorded. It may have taken effect"
