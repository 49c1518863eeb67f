"""A support desk on any store, and ways to look into what that store holds."""

import asyncio
import json
import os
import re
import zlib
from contextlib import AsyncExitStack, suppress

from remit import Agent, Busy, Cluster, System, tool
from remit.actors.journal.memory import MemoryStore
from remit.testing import FunctionModel, ToolCall


@tool(approval=True)
async def pay(note: str) -> str:
    """Pay."""
    return "paid"


class Desk:
    """Its model says "re: GOAL". To `pay NOTE` it asks for approval first, and in `hold` it waits for `gate`."""

    def __init__(self, kind, folder, servers):
        self.kind, self.systems = kind, AsyncExitStack()
        self.sent, self.entered, self.gate = [], asyncio.Event(), asyncio.Event()
        self.folder, self.options = folder, {"journal": folder / "desk.db" if kind == "sqlite" else MemoryStore()}
        if kind == "nats":
            cluster = Cluster(servers.url, namespace=f"t{os.urandom(6).hex()}", work=True, pools=["default"], lease=2)
            self.folder, self.options = servers.folder, {"cluster": cluster}
        if kind == "postgres":
            self.server, self.schema = servers, f"t{os.urandom(6).hex()}"
            self.options = {"journal": f"{servers.url}?schema={self.schema}"}

    async def open(self, root=None, **options):
        root = root or Agent("clerk", tools=[pay, self.hold_tool()])
        options = {"model": FunctionModel(self.reply, price=(1, 1)), "drain": 0} | self.options | options
        return await self.systems.enter_async_context(System(root, **options))

    def hold_tool(self):
        async def hold() -> str:
            """Hold."""
            self.entered.set()
            await self.gate.wait()
            return "held"

        return hold

    async def reply(self, request):
        self.sent.append(json.dumps(request.messages))
        last = request.messages[-1]["content"][-1]
        if last["type"] == "tool_result":
            return "done"
        word, _, rest = (goal := last["text"].rpartition("\n")[2]).partition(" ")
        if word == "to" and f"transfer_to_{rest}" in str(request.tools):
            return ToolCall(f"transfer_to_{rest}", {"reason": "theirs"})
        if word in ("pay", "hold"):
            return ToolCall(word, {"note": rest} if word == "pay" else {})
        return f"re: {goal}"

    def files(self):
        """Those of the store. PostgreSQL's write-ahead log is beyond a client's reach, and is left out."""
        if self.kind == "postgres":
            return self.server.table_files(self.schema)
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def contents(self):
        for path in self.files():
            with suppress(FileNotFoundError):
                yield path, path.read_bytes()

    def holds(self, text):
        """Whether any file of the store has the text, plain or in a compressed block."""
        return any(text.encode() in part for _, data in self.contents() for part in (data, *_inflated(data)))


def _inflated(data):
    for start in re.finditer(b"z(?=x\x9c)", data):
        stream, found = zlib.decompressobj(), b""
        with suppress(zlib.error):  # A block may go on in another page.
            for place in range(start.end(), min(len(data), start.end() + 8_192), 64):
                found += stream.decompress(data[place : place + 64])
        yield found


def secret():
    return f"secret{os.urandom(6).hex()}"


async def once_free(call, *args, **kwargs):
    """A cluster's worker lets go of a log just after its caller has the outcome."""
    async with asyncio.timeout(20):
        while True:
            with suppress(Busy):
                return await call(*args, **kwargs)


async def say(system, *goals, conversation="c", **options):
    return [await system.run(goal, conversation=conversation, **options) for goal in goals]


def exchange(*goals):
    pairs = [(("user", goal), ("assistant", f"re: {goal}")) for goal in goals]
    return [{"role": role, "content": content} for pair in pairs for role, content in pair]
