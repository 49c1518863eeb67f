"""A process that stops for good inside a payment: `python payer.py JOURNAL`."""

import asyncio
import sys

from remit import Agent, System, tool
from remit.testing import FunctionModel, ToolCall


async def reply(request):
    return ToolCall("pay") if request.length == 1 else request.last_text


def clerk(pay, instruction="Pay.", **options):
    return Agent("clerk", instruction, model=FunctionModel(reply), tools=[tool(pay, name="pay", **options)])


async def hang(ctx):
    print(ctx.key, flush=True)
    await asyncio.sleep(60)


if __name__ == "__main__":
    System(clerk(hang), journal=sys.argv[1]).run_sync("go", run_id="r", conversation="c")
