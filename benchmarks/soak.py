"""Many runs, 5% of them failing or cancelled. Memory at the end must be within 10% of that at a tenth of the way.

python -m benchmarks.soak [--runs 1000000] [--journal]
"""

import argparse
import asyncio
import gc
import logging
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from remit import Agent, ModelError, Request, System
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Peers

AT_ONCE = 100
# One run in a hundred has each.
FAULTS = ("model error", "tool error", "cancel early", "cancel in the model", "cancel in the tool")


async def look_up(order: str) -> str:
    """Find an order."""
    if order == "tool error":
        raise ConnectionError("the shop is down")
    await (asyncio.Event().wait() if order == "cancel in the tool" else asyncio.sleep(0))
    return "found"


async def reply(request: Request) -> object:
    goal = request.messages[0]["content"][-1]["text"]
    if request.agent == "triage":
        if goal == "model error":
            raise ModelError("refused")
        await (asyncio.Event().wait() if goal == "cancel in the model" else asyncio.sleep(0))
        return ToolCall("transfer_to_orders", {"reason": "an order"})
    if request.length > 1:
        return request.last_text
    said = str(request.messages[0])
    return ToolCall("look_up", {"order": next((fault for fault in FAULTS if fault in said), "fine")})


async def one(system: System, number: int, on_disk: bool) -> str:
    goal = FAULTS[number % 100] if number % 100 < len(FAULTS) else "Where is my order?"
    # Without a journal on disk conversations are never dropped, so they would be growth by design.
    run = system.start(goal, conversation=f"c-{number}" if on_disk else None)
    if goal == "cancel early":
        await run.cancel()
    elif goal.startswith("cancel"):
        async for event in run.events():
            if event.kind == ("tool_started" if "tool" in goal else "model_started"):
                await run.cancel()
    return (await run).status


async def soak(runs: int, journal: Path | None) -> dict[str, object]:
    agents = [Agent("triage"), Agent("orders", tools=[look_up])]
    desk = Peers("desk", agents, allowed_handoffs={"triage": ["orders"]})
    statuses, megabytes, began = Counter[str](), [], time.monotonic()

    async def client(numbers) -> None:
        for number in numbers:
            status = await one(system, number, journal is not None)
            statuses[status] += 1

    async with System(desk, model=FunctionModel(reply), journal=journal) as system:
        for tenth in range(10):
            numbers = iter(range(runs * tenth // 10, runs * (tenth + 1) // 10))
            await asyncio.gather(*(client(numbers) for _ in range(AT_ONCE)))
            gc.collect()
            megabytes.append(round(psutil.Process().memory_info().rss / 1e6, 1))
    return {
        "runs": dict(statuses),
        "seconds": round(time.monotonic() - began),
        "resident MB after each tenth": megabytes,
        "growth %": round(100 * (megabytes[-1] / megabytes[0] - 1), 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--journal", action="store_true", help="keep a SQLite journal, with a conversation a run")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(soak(args.runs, Path(folder, "soak.db") if args.journal else None))
    print(*(f"{name}: {figure}" for name, figure in figures.items()), sep="\n")
    return int(figures["growth %"] > 10)


if __name__ == "__main__":
    sys.exit(main())
