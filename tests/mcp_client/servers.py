import asyncio
import json
import os
import sys
from pathlib import Path

import psutil

from remit import McpServer
from remit.testing import ToolCall
from tests.core.helpers import model_of

RAW = Path(__file__).with_name("raw_server.py")


def raw(folder, *modes, name="raw", **options):
    return McpServer(name, command=sys.executable, args=["-S", RAW, folder, *modes], **options)


def log(folder):
    return (folder / "log").read_text().splitlines() if (folder / "log").exists() else []


def pids(folder):
    return [int(line[4:]) for line in log(folder) if line.startswith("pid ")]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def eventually(condition):
    """For what happens in another process."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def relay(seen=None):
    """A model that makes the calls in a goal from `calls`, and answers with the last result."""

    def reply(request):
        if request.messages[-1]["content"][0]["type"] == "tool_result" or not request.last_text.startswith("[["):
            return request.last_text
        return [ToolCall(name, arguments) for name, arguments in json.loads(request.last_text)]

    return model_of(reply, seen)


def calls(name, /, **arguments):
    return [[name, arguments]]


def names(request):
    return [tool["name"] for tool in request.tools]


def installed(program):
    return os.path.join(os.path.dirname(sys.executable), program)
