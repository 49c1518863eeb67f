import asyncio
import sqlite3
from contextlib import closing

from remit import Agent, System, tool
from remit.testing import FunctionModel, ToolCall


class Shop:
    """An agent that pays on "pay", with approval; waits for `gate` on "slow"; and otherwise lists what it was told."""

    def __init__(self):
        self.paid, self.calls = [], []
        self.gate, self.entered = asyncio.Event(), asyncio.Event()

        @tool(approval=True)
        async def pay(order: str, deps) -> str:
            self.paid.append(order if deps is None else (order, deps))
            return f"paid {order}"

        self.agent = Agent("clerk", "Serve.", tools=[pay])

    async def reply(self, request):
        self.calls.append(text := request.last_text)
        if text.startswith("slow"):
            self.entered.set()
            await self.gate.wait()
        if "pay " in text:
            return [ToolCall("pay", {"order": order}) for order in text.partition("pay ")[2].split()]
        blocks = [block for turn in request.messages if turn["role"] == "user" for block in turn["content"]]
        return text if blocks[-1]["type"] != "text" else "|".join(b["text"] for b in blocks if b["type"] == "text")

    def system(self, journal, **options):
        return System(self.agent, model=FunctionModel(self.reply), journal=journal, **options)


def image_of(journal):
    """A copy of a live journal: what a process that was killed just now would leave."""
    copy = journal.with_name(f"image-{len(list(journal.parent.glob('image-*.db')))}.db")
    with closing(sqlite3.connect(journal)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return copy


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)
