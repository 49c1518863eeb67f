"""Approvals with a condition, edited arguments, a name and a time limit."""

import asyncio
import gc
import time
import weakref
from collections.abc import Iterable
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from remit import Agent, AlreadyAnswered, Blocked, DefinitionError, Hook, ReplayError, System, tool, workflow
from remit.testing import ToolCall
from tests.durability.helpers import ticks
from tests.policy.helpers import hook, raising
from tests.replay.helpers import calling, first_question, flow, on_every_store, only_question


def even(cents):
    assert cents % 2 == 0, "cents must be even"
    return cents


def clerk(paid, arguments=None, **options):
    @tool(**{"approval": True} | options)
    async def pay(cents: Annotated[int, AfterValidator(even)] = 50_000) -> str:
        paid.append(cents)
        return f"paid {cents}"

    return Agent("clerk", tools=[pay], model=calling("pay", **({"cents": 100} if arguments is None else arguments)))


async def over_the_tenants_limit(call, ctx):
    return call.arguments["cents"] > ctx.deps


@pytest.mark.parametrize("condition", [lambda call: call.arguments["cents"] > 1_000, over_the_tenants_limit])
@pytest.mark.parametrize(
    ("arguments", "status"),
    [({"cents": 100}, "completed"), ({"cents": 9_000}, "waiting"), ({"cents": "9000"}, "waiting"), ({}, "waiting")],
)
async def test_a_condition_sees_the_arguments_as_the_tool_would(condition, arguments, status):
    async with System(clerk(paid := [], arguments, approval=condition)) as system:
        assert (await system.run("go", deps=1_000)).status == status
    assert len(paid) == (status == "completed")


async def test_a_condition_that_raises_fails_closed():
    async with System(clerk(paid := [], approval=lambda call: call.arguments["euros"])) as system:
        assert "the approval condition of pay raised KeyError" in (await system.run("go")).error
    assert paid == []


@on_every_store
async def test_edited_arguments_and_who_approved_them_are_recorded(site, warm_runs):
    async def handler(ctx):
        said = await ctx.delegate(agent, "go")
        await ctx.ask("Go on?")
        return said

    system = await site.deploy(flow(handler, agent := clerk(paid := [])))
    question = only_question(await system.run("go", run_id="r"))
    outcome = await system.answer(question.id, approve=True, by="dana", arguments={"cents": 40})
    outcome = await system.answer(only_question(outcome).id, text="Yes.")
    assert (outcome.output, paid) == (
        'A person changed the arguments to {"cents":40}, and approved that.\npaid 40',
        [40],
    )
    events = {event.kind: event for event in reversed(await system.journal.events("r"))}
    answer = events["question_answered"].answer
    assert (answer.by, answer.arguments, events["tool_started"].arguments) == ("dana", {"cents": 40}, {"cents": 40})


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ({"approve": True, "arguments": {"cents": "many"}}, r"do not fit pay: .*\$.cents"),
        ({"approve": True, "arguments": {"euros": 1}}, "do not fit pay: .*euros"),
        ({"approve": True, "arguments": {"cents": 3}}, "do not fit pay: .*cents must be even"),
        ({"approve": False, "arguments": {"cents": 2}}, "goes only with approve=True"),
    ],
)
async def test_arguments_that_do_not_fit_are_refused_and_the_question_stays_open(site, warm_runs, answer, problem):
    system = await site.deploy(clerk(paid := []))
    question = only_question(await system.run("go"))
    contents = await site.contents()
    with pytest.raises(DefinitionError, match=problem):
        await system.answer(question.id, **answer)
    assert (await system.journal.outcome(question.run_id)).waiting == (question,)
    assert await site.contents() == contents
    assert ((await system.answer(question.id, approve=True)).output, paid) == ("paid 100", [100])


async def test_edited_arguments_pass_the_hooks_again(site, warm_runs):
    def before_tool(ctx, call):
        if call.arguments["cents"] > 1_000:
            raise Blocked("Over the cap.")
        return ToolCall("pay", {"cents": call.arguments["cents"] + 2})

    system = await site.deploy(clerk(paid := []), hooks=[hook(before_tool=before_tool)])
    for cents, said in [(9_000, "Over the cap."), (10, "paid 12")]:
        question = only_question(await system.run("go"))
        assert (await system.answer(question.id, approve=True, arguments={"cents": cents})).output.endswith(said)
    assert paid == [12]


class BankAccount(BaseModel):
    account: str
    sort_code: str = Field("00", alias="sortCode")


@pytest.mark.parametrize("stray", [{}, {"note": "The model's own."}])
async def test_an_edit_with_a_key_that_a_nested_model_would_drop_is_refused(stray):
    @tool(approval=True)
    async def pay(payee: BankAccount) -> str:
        return payee.sort_code

    model = calling("pay", payee={"account": "1", "sortCode": "55"} | stray)
    async with System(Agent("a", tools=[pay], model=model)) as system:
        question = only_question(await system.run("go"))
        with pytest.raises(DefinitionError, match=r"\$.payee: .*'sort_code' was unexpected"):
            await system.answer(question.id, approve=True, arguments={"payee": {"account": "1", "sort_code": "99"}})
        payee = {"account": "1", "sortCode": "99"} | stray
        done = await system.answer(question.id, approve=True, arguments={"payee": payee})
    assert done.output.endswith("\n99")


@pytest.mark.parametrize(
    ("before_tool", "said"),
    [
        (raising(Blocked("Payments are frozen.")), "Payments are frozen."),
        (lambda ctx, call: ToolCall("pay", {"cents": 9_000}), "a new rule changes the arguments"),
        (lambda ctx, call: None, "paid 102"),
    ],
)
async def test_a_hook_that_comes_while_a_call_waits_binds_it_and_earlier_ones_are_not_called_again(
    site, before_tool, said
):
    class Fee(Hook):
        def before_tool(self, ctx, call):
            return ToolCall("pay", {"cents": call.arguments["cents"] + 2})

    system = await site.deploy(clerk(paid := []), hooks=[Fee()])
    question = only_question(await system.run("go"))
    system = await site.deploy(clerk(paid), hooks=[Fee(), hook(before_tool=before_tool)])
    assert said in (await system.answer(question.id, approve=True)).output
    assert paid == ([102] if said == "paid 102" else [])


async def test_one_more_hook_of_the_same_class_binds_a_call_that_waits(site):
    def denying(name):
        return hook(before_tool=lambda ctx, call: "Denied." if call.name == name else None)

    question = only_question(await (await site.deploy(clerk(paid := []), hooks=[denying("wipe")])).run("go"))
    system = await site.deploy(clerk(paid), hooks=[denying("pay"), denying("wipe")])
    assert ((await system.answer(question.id, approve=True)).output, paid) == ("Denied.", [])


EXPIRED = "This call was denied, and it did not run. The approval expired before anyone gave it."


async def ended(system, run_id):
    while (outcome := await system.journal.outcome(run_id)) is None or outcome.status == "waiting":
        await asyncio.sleep(0.01)
    return outcome


@on_every_store
async def test_an_approval_that_expires_is_a_denial(site, warm_runs):
    system = await site.deploy(clerk(paid := [], expires=timedelta(milliseconds=50)))
    id = await first_question(system.start("go", run_id="r"))
    assert ((await ended(system, "r")).output, paid) == (EXPIRED, [])
    with pytest.raises(AlreadyAnswered, match="has expired"):
        await system.answer(id, approve=True)


async def test_it_expires_while_a_sibling_works(site):
    is_denied = asyncio.Event()

    async def handler(ctx):
        async def ask():
            said = await ctx.delegate(agent, "go")
            is_denied.set()
            return said

        return (await ctx.gather(ask(), ctx.step(is_denied.wait)))[0]

    system = await site.deploy(flow(handler, agent := clerk([], expires=0.01)))
    assert (await system.run("go")).output == EXPIRED


@on_every_store
@pytest.mark.parametrize("then", ["answer", "resume", "recover"])
async def test_it_expires_while_nothing_runs(site, monkeypatch, then):
    agent = clerk(paid := [], expires=timedelta(days=1))
    question = only_question(await (await site.deploy(agent)).run("go", run_id="r"))
    assert question.expires == pytest.approx(time.time() + 86_400, abs=60)
    await site.close()
    monkeypatch.setattr("remit.actors.core.services.Services.time_skipped", 86_401)
    system = await site.deploy(agent)
    if then == "answer":
        with pytest.raises(AlreadyAnswered, match="has expired"):
            await system.answer(question.id, approve=True)
    else:
        await (system.resume("r") if then == "resume" else system.recover())
    assert ((await ended(system, "r")).output, paid) == (EXPIRED, [])


async def test_waiting_for_an_expiry_keeps_nothing_of_a_cold_run_in_memory(tmp_path):
    class Shop:
        pass

    shops = weakref.WeakSet()

    async def shop_of(principal):
        shops.add(shop := Shop())
        return shop

    async with System(clerk([], expires=60), journal=tmp_path / "j.db", deps=shop_of, max_warm_runs=0) as system:
        gc.disable()  # A cycle would wait for a full collection, and many of those stop the loop for long.
        try:
            only_question(await system.run("go"))
            await ticks(20)
            assert not shops
        finally:
            gc.enable()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"approval": False, "expires": 5}, "needs approval="),
        ({"expires": -1}, "expires must be more than 0"),
        ({"approval": "yes"}, "approval must be"),
    ],
)
def test_bad_options_are_refused_by_name(options, problem):
    with pytest.raises(DefinitionError, match=problem):
        clerk([], **options)


async def test_a_handlers_own_approval_takes_an_edit_and_holds_only_for_the_arguments_shown(tmp_path):
    def paying(cents):
        @workflow
        async def pay(ctx, contract):
            schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
            return (await ctx.ask("Pay?", kind="approval", arguments={"cents": cents}, parameters=schema)).arguments

        return System(pay, journal=tmp_path / "pay.db")

    async with paying(5) as system:
        [question] = (await system.run("go")).waiting
    async with paying(500) as system:
        with pytest.raises(ReplayError):
            await system.answer(question.id, approve=True)
    async with paying(5) as system:
        assert (await system.answer(question.id, approve=True, arguments={"cents": 4})).output == {"cents": 4}


class Kind(Enum):
    WIRE = "wire"


class Payee(BaseModel):
    share: float = 1.0


def wiring(paid, condition, **arguments):
    @tool(approval=condition)
    async def wire(kind: Kind, amount: Decimal, due: date, payee: Payee, rate: float = 1.0) -> str:
        paid.append((amount, payee))
        return "sent"

    usual = {"kind": "wire", "amount": "5000", "due": "2030-01-02", "payee": {}}
    return Agent("clerk", tools=[wire], model=calling("wire", **usual | arguments))


async def test_a_condition_gets_real_types_and_cannot_change_them_for_the_tool():
    def condition(call):
        given = call.arguments
        given["payee"].share = 0.0
        return given["kind"] == Kind.WIRE and given["amount"] > 1_000 and given["due"] > date(2030, 1, 1)

    async with System(wiring(paid := [], condition)) as system:
        question = only_question(await system.run("go"))
        assert (await system.answer(question.id, approve=True)).ok
    assert paid == [(5_000, Payee())]


@pytest.mark.parametrize("arguments", [{"rate": "NaN"}, {"payee": {"share": "nan"}}])
async def test_a_nan_gets_past_no_limit(arguments):
    agent = wiring(paid := [], lambda call: call.arguments["rate"] * call.arguments["payee"].share > 2, **arguments)
    async with System(agent) as system:
        outcome = await system.run("go")
    assert not paid and "NaN is not a number" in outcome.output


async def test_a_nan_that_is_a_default_is_the_tools_own_affair():
    async def pay(cents: int, rate: float = float("nan")):
        return "paid"

    paying = tool(pay, approval=lambda call: call.arguments["cents"] > 1_000)
    async with System(Agent("clerk", tools=[paying], model=calling("pay", cents=1))) as system:
        assert (await system.run("go")).output == "paid"


@pytest.mark.parametrize("amounts", [[1, 2], [900, 900]])
async def test_a_condition_does_not_use_up_an_argument_that_can_be_read_only_once(amounts):
    async def pay(amounts: Iterable[int]):
        return str(list(amounts))

    paying = tool(pay, approval=lambda call: sum(call.arguments["amounts"]) > 1_000)
    async with System(Agent("clerk", tools=[paying], model=calling("pay", amounts=amounts))) as system:
        outcome = await system.run("go")
        if sum(amounts) > 1_000:
            outcome = await system.answer(only_question(outcome).id, approve=True)
    assert outcome.output == str(amounts)


async def test_the_arguments_that_were_shown_can_be_sent_back():
    async with System(clerk(paid := [], {"cents": "9000"})) as system:
        question = only_question(await system.run("go"))
        assert (await system.answer(question.id, approve=True, arguments=question.arguments)).ok
    assert paid == [9_000]
