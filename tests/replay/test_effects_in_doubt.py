"""An effect that was stopped may have taken effect. Its caller is told so, and a model may not simply repeat it."""

import asyncio
from datetime import datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

from remit import Agent, ResultUnknown, System, Worker, tool
from remit.testing import ScriptedModel, ToolCall
from tests.replay.helpers import calling, flow, forever, only_question


class Order(BaseModel):
    amount: Decimal


@pytest.mark.parametrize(
    ("kind", "first", "second", "is_identical"),
    [
        (Decimal, "250.00", 250, True),
        (Decimal, "250.50", 250.5, True),
        (Decimal, "250.50", "250.05", False),
        (list[Order], [{"amount": "2.50"}], [{"amount": 2.5}], True),
        (set[int], [8, 0], [0, 8], True),
        (datetime, "2030-01-02T12:00:00Z", "2030-01-02T13:00:00+01:00", True),
        (datetime, "2030-01-02T12:00:00Z", "2030-01-02T12:00:00+01:00", False),
    ],
)
async def test_equal_values_make_an_identical_call(kind, first, second, is_identical):
    async def pay(value: kind):
        raise ResultUnknown("The bank did not reply.")

    model = ScriptedModel(a=[ToolCall("pay", {"value": first}), ToolCall("pay", {"value": second}), "Done."])
    async with System(Agent("a", tools=[pay], model=model)) as system:
        assert (await system.run("Go.")).status == ("waiting" if is_identical else "completed")


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("form", ["tool", "worker", "step"])
async def test_a_cancel_says_which_effect_it_cut_off(site, form, idempotent):
    has_paid = asyncio.Event()

    async def pay(contract=None):
        has_paid.set()
        await forever()

    roots = {
        "tool": Agent("a", tools=[tool(pay, idempotent=idempotent)], model=calling("pay")),
        "worker": Worker("pay", pay, idempotent=idempotent),
        "step": flow(lambda ctx: ctx.step(pay, idempotent=idempotent)),
    }
    run = (await site.deploy(roots[form])).start("Go.")
    await has_paid.wait()
    caveats = (await run.cancel()).caveats
    assert ["pay was interrupted" in each for each in caveats] == ([] if idempotent else [True])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_worker_that_timed_out_as_a_tool_is_not_simply_called_again(site, warm_runs, idempotent):
    paid = []

    async def pay(contract):
        paid.append(contract.goal)
        return "Paid." if len(paid) > 1 else await forever()

    call = ToolCall("agent__pay", {"message": "A-1"})
    model = ScriptedModel(a=[call, call, "Done."])
    system = await site.deploy(Agent("a", agents=[Worker("pay", pay, idempotent)], child_timeout_sec=0.2, model=model))
    outcome = await system.run("Go.")
    if not idempotent:
        outcome = await system.answer(only_question(outcome, "approval").id, approve=False)
    assert (outcome.output, len(paid)) == ("Done.", 2 if idempotent else 1)
