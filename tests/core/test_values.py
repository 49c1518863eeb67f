"""A value is the same wherever it goes: up through topologies, into a worker, and in a replay."""

import asyncio
from collections import defaultdict
from decimal import Decimal
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from remit import Agent, DefinitionError, System, Worker, tool, workflow
from remit.testing import ScriptedModel
from remit.topologies import Chain, Map, Router
from tests.replay.helpers import flow, forever, only_question


class Invoice(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
    is_held: bool = Field(False, exclude=True)


class CreditNote(BaseModel):
    cents: int


@pytest.mark.parametrize(
    ("output", "given"),
    [
        (Invoice | CreditNote, CreditNote(cents=5)),
        (Invoice | None, Invoice(cents=5, is_held=True)),
        (str | int, "123"),
    ],
)
async def test_a_member_of_a_union_goes_up_through_topologies_as_it_is(output, given):
    async with System(Router("r", [Chain("c", [Worker("w", lambda contract: given)])], output=output)) as system:
        found = (await system.run("go")).output
    assert (type(found), found) == (type(given), given)


@pytest.mark.parametrize(("text", "value"), [("123", 123), ('"123"', "123")])
async def test_a_models_text_is_read_as_json_once(text, value):
    async with System(Chain("c", [Agent("a")], output=str | int), model=ScriptedModel(a=[text])) as system:
        assert (await system.run("go")).output == value


async def test_what_a_worker_changes_in_its_input_does_not_reach_its_sender():
    async def add_fee(contract):
        contract.input["cents"] += 1

    async def send(ctx):
        await ctx.delegate("fee", invoice := {"cents": 100})
        return invoice

    async with System(flow(send, Worker("fee", add_fee))) as system:
        assert (await system.run("go")).output == {"cents": 100}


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


async def test_a_result_that_a_person_gives_for_a_worker_must_fit_its_output(tmp_path):
    entered = asyncio.Event()

    async def pay(contract):
        entered.set()
        await forever()

    worker = Worker("pay", pay, output=CreditNote)
    async with System(worker, journal=tmp_path / "j.db", drain=0) as system:
        system.start("go", run_id="r")
        await entered.wait()
    async with System(worker, journal=tmp_path / "j.db") as system:
        question = only_question(await system.resume("r"), "unknown_effect")
        assert question.answer_schema == CreditNote.model_json_schema()
        with pytest.raises(DefinitionError, match="must be JSON that fits"):
            await system.answer(question.id, text="It was paid.")
        assert (await system.answer(question.id, text='{"cents": 5}')).output == CreditNote(cents=5)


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
