import asyncio

from remit import Worker
from remit.testing import FunctionModel, ToolCall, check_request


def transfer(target, reason="over to you"):
    return ToolCall(f"transfer_to_{target}", {"reason": reason})


def results(request):
    """The tool results of the newest turn."""
    return [block for block in request.messages[-1]["content"] if block["type"] == "tool_result"]


def assert_valid(request):
    check_request(
        {"model": "claude-sonnet-5-6", "max_tokens": 1, "messages": request.messages, "tools": list(request.tools)}
    )


def model_of(fn, seen=None):
    """A model that calls `fn` on the loop and refuses what the API would."""

    async def reply(request):
        assert_valid(request)
        if seen is not None:
            seen.append(request)
        return fn(request)

    return FunctionModel(reply)


class Gate:
    """Holds each caller until it is opened."""

    def __init__(self):
        self.arrived, self.opened = asyncio.Queue(), asyncio.Event()
        self.inside = 0

    async def hold(self, value):
        self.arrived.put_nowait(value)
        self.inside += 1
        try:
            await self.opened.wait()
        finally:
            self.inside -= 1
        return value

    def worker(self, name="gate", **options):
        async def held(contract):
            return await self.hold(contract.goal)

        return Worker(name, held, **options)


async def until(condition):
    """Let the loop run until something holds."""
    while not condition():
        await asyncio.sleep(0)
