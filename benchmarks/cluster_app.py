"""What the workers of the cluster's benchmarks run: a desk of three peers, and a loop of steps."""

import asyncio
import os
import random
import time

from remit import Agent, workflow
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Peers

MODEL_SECONDS = float(os.environ.get("MODEL_SECONDS", "0.2"))
REFUNDS = os.environ.get("REFUNDS")


async def issue_refund(ctx) -> str:
    """Refund the order. It takes effect half-way through, so that a crash can fall on either side."""
    await asyncio.sleep(random.uniform(0, 0.1))
    with open(REFUNDS, "a") as refunds:
        refunds.write(f"{ctx.run_id}\n")
    await asyncio.sleep(random.uniform(0, 0.1))
    return "refunded"


async def reply(request):
    await asyncio.sleep(MODEL_SECONDS)
    if target := {"triage": "billing", "billing": "refunds"}.get(request.agent):
        return ToolCall(f"transfer_to_{target}", {"reason": "a double charge"})
    return ToolCall("issue_refund") if REFUNDS and request.last_text != "refunded" else "Done."


model = FunctionModel(reply)
desk = Peers(
    "desk",
    [Agent("triage", model=model), Agent("billing", model=model), Agent("refunds", model=model, tools=[issue_refund])],
    allowed_handoffs={"triage": ["billing"], "billing": ["refunds"]},
    final_owner="refunds",
    next_turn="entry",
)


async def nothing():
    pass


@workflow
async def steps(ctx, contract):
    """The seconds that each of some empty steps takes."""
    seconds = []
    for _ in range(contract.input):
        began = time.perf_counter()
        await ctx.step(nothing)
        seconds.append(time.perf_counter() - began)
    return seconds
