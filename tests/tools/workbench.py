"""Calls tools as a model does, through a real system."""

import json
from contextlib import asynccontextmanager
from typing import NamedTuple

from remit import Agent, System
from remit.protocol.content import text_of
from remit.testing import FunctionModel, ToolCall


class Result(NamedTuple):
    text: str
    is_error: bool
    content: object


class Workbench:
    """`await bench("tool", a=1)` is one run in which the model makes that call."""

    def __init__(self):
        self.requests = []

    async def reply(self, request):
        self.requests.append(request)
        block = request.messages[-1]["content"][0]
        if block["type"] == "tool_result":
            return json.dumps([text_of(block["content"]), bool(block.get("is_error")), block["content"]], default=repr)
        return ToolCall(*json.loads(request.last_text))

    def start(self, tool, options=None, /, **arguments):
        return self.system.start(json.dumps([tool, arguments]), **options or {})

    async def __call__(self, tool, options=None, /, **arguments):
        return self.result(await self.start(tool, options, **arguments))

    async def ok(self, tool, options=None, /, **arguments):
        result = await self(tool, options, **arguments)
        assert not result.is_error, result.text
        return result.text

    async def refused(self, tool, options=None, /, **arguments):
        result = await self(tool, options, **arguments)
        assert result.is_error, result.text
        return result.text

    def result(self, outcome):
        assert outcome.status == "completed", outcome
        return Result(*json.loads(outcome.output))

    @property
    def offered(self):
        return [spec["name"] for spec in self.requests[-1].tools]


@asynccontextmanager
async def workbench(*toolsets, journal=None, **agent):
    bench = Workbench()
    worker = Agent("worker", tools=toolsets, **agent)
    async with System(worker, model=FunctionModel(bench.reply), journal=journal) as bench.system:
        yield bench
