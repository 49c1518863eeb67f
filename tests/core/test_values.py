"""A value is the same wherever it goes: up through topologies, into a worker, and in a replay."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import pytest
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter
from typing_extensions import TypeAliasType

from remit import DefinitionError, System, Worker, tool, workflow
from remit.topologies import Chain, Map, Router
from tests.replay.helpers import flow, forever, only_question


class Invoice(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
    is_held: bool = Field(False, exclude=True)


T = TypeVar("T")


class CreditNote(BaseModel):
    cents: int


@pytest.mark.parametrize(
    ("output", "given"),
    [
        (Invoice | CreditNote, CreditNote(cents=5)),
        (Invoice | None, Invoice(cents=5, is_held=True)),
        (Annotated[Invoice | CreditNote, Field(description="Either.")] | None, CreditNote(cents=5)),
        (TypeAliasType("Paper", Invoice | CreditNote), CreditNote(cents=5)),
        (TypeAliasType("Either", Invoice | T, type_params=(T,))[CreditNote], CreditNote(cents=5)),
    ],
)
async def test_a_member_of_a_union_goes_up_through_topologies_as_it_is(output, given):
    async with System(Router("r", [Chain("c", [Worker("w", lambda contract: given)])], output=output)) as system:
        found = (await system.run("go")).output
    assert (type(found), found) == (type(given), given)


async def test_a_subclass_of_a_member_loses_the_fields_that_the_union_does_not_have():
    class Internal(CreditNote):
        margin: int

    worker = Worker("w", lambda contract: Internal(cents=5, margin=1), output=Invoice | CreditNote)
    async with System(worker) as system:
        assert (await system.run("go")).output == CreditNote(cents=5)


class Order(BaseModel):
    lines: list[dict[str, int]]
    parent: Any = Field(None, exclude=True)
    queue: Any = Field(None, exclude=True)


async def test_a_worker_gets_a_copy_of_the_data_in_its_input_and_shares_the_rest():
    async def add_fee(contract):
        contract.input.lines[0]["cents"] += 1
        contract.input.queue.put_nowait(contract.input.parent is contract.input)

    order = Order(lines=[{"cents": 100}], queue=asyncio.Queue())
    order.parent = order
    async with System(flow(lambda ctx: ctx.delegate("fee", order), Worker("fee", add_fee))) as system:
        assert (await system.run("go")).ok
    assert (order.lines, order.queue.get_nowait()) == ([{"cents": 100}], True)


async def test_a_collection_that_cannot_be_copied_reaches_a_worker_as_it_is():
    class ReadOnly(dict):
        def __setitem__(self, key, value):
            raise TypeError("It is read-only.")

    sent = ReadOnly(lines=[1])
    worker = Worker("w", lambda contract: contract.input is sent)
    async with System(flow(lambda ctx: ctx.delegate(worker, sent), worker)) as system:
        assert (await system.run("go")).output is True


class Pair(NamedTuple):
    lines: list


class Loose(BaseModel, extra="allow"):
    pass


@pytest.mark.parametrize(
    ("holding", "lines_in"),
    [
        (lambda lines: defaultdict(list, lines=lines), lambda sent: sent["lines"]),
        (lambda lines: OrderedDict(lines=lines), lambda sent: sent["lines"]),
        (lambda lines: deque([lines]), lambda sent: sent[0]),
        (Pair, lambda sent: sent.lines),
        (lambda lines: Loose(lines=lines), lambda sent: sent.lines),
    ],
    ids=["defaultdict", "OrderedDict", "deque", "named tuple", "extra field"],
)
async def test_a_worker_changes_no_kind_of_collection_for_its_sender(holding, lines_in):
    lines, worker = [], Worker("fee", lambda contract: lines_in(contract.input).append("fee"))
    async with System(flow(lambda ctx: ctx.delegate("fee", holding(lines)), worker)) as system:
        assert (await system.run("go")).ok
    assert lines == []


async def test_a_stored_dict_of_decimals_keeps_its_default(tmp_path):
    async def add_up(ctx):
        totals = await ctx.step(partial(defaultdict, Decimal))
        await ctx.ask("Go on?", kind="approval")
        return totals["ann"]

    async with System(flow(add_up), journal=tmp_path / "j.db", max_warm_runs=0) as system:
        question = only_question(await system.run("go"))
        assert (await system.answer(question.id, approve=True)).output == Decimal(0)


@pytest.mark.parametrize("approve", [True, False])
async def test_a_denial_is_false(approve):
    @workflow
    async def pay(ctx, contract):
        return bool(await ctx.ask("Pay?", kind="approval"))

    async with System(pay) as system:
        assert (await system.answer(only_question(await system.run("go")).id, approve=approve)).output is approve


@pytest.mark.parametrize(
    ("output", "wrong", "text", "value"),
    [
        (CreditNote, "It was paid.", '{"cents": 5}', CreditNote(cents=5)),
        (Literal["paid"] | None, "Yes.", "paid", "paid"),
    ],
)
async def test_a_result_that_a_person_gives_for_a_worker_must_fit_its_output(tmp_path, output, wrong, text, value):
    entered = asyncio.Event()

    async def pay(contract):
        entered.set()
        await forever()

    worker = Worker("pay", pay, output=output)
    async with System(worker, journal=tmp_path / "j.db", drain=0) as system:
        system.start("go", run_id="r")
        await entered.wait()
    async with System(worker, journal=tmp_path / "j.db") as system:
        question = only_question(await system.resume("r"), "unknown_effect")
        assert question.answer_schema == TypeAdapter(output).json_schema()
        with pytest.raises(DefinitionError, match="must be JSON that fits"):
            await system.answer(question.id, text=wrong)
        assert (await system.answer(question.id, text=text)).output == value


async def test_a_route_may_be_an_actor_with_a_journal_too(tmp_path):
    a, b = Worker("a", lambda contract: "A"), Worker("b", lambda contract: "B")
    async with System(Router("r", [a, b], route=lambda contract: b), journal=tmp_path / "j.db") as system:
        assert (await system.run("go")).output == "B"


async def test_a_map_whose_output_has_no_room_for_a_missing_item_says_so():
    async with System(Map("m", Worker("w", lambda c: 6 // c.input), on_failure="collect", output=list[int])) as system:
        assert "Declare the output as list[int | None]" in (await system.run([1, 0])).error


def test_a_tool_that_is_wrapped_again_is_refused_since_it_would_lose_its_approval():
    @tool(approval=True)
    def pay(cents: int) -> str:
        return "paid"

    with pytest.raises(DefinitionError, match="is a tool already"):
        tool(partial(pay, cents=5))
