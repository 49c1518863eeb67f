"""How quick the command line, the console and the MCP server are. Each figure is a median.

    python -m benchmarks.front_door [--rounds 5]

Commands are timed as whole processes. Exit status 1 means that a goal was missed.
"""

import argparse
import asyncio
import io
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import pexpect
from mcp import Client, StdioServerParameters, stdio_client
from rich.console import Console

from remit import Agent, Settings, System
from remit.console.render import THEME, Renderer
from remit.console.turn import follow
from remit.testing import FunctionModel

REMIT = [sys.executable, "-m", "remit"]
CALLS = 100
SECTION = """\
## A heading

A paragraph with **bold** words, `code` and a [link](https://example.com), long enough to wrap at the screen's edge.

- one item
- another

```python
def double(x):
    return 2 * x
```

"""
ECHO = """\
from remit import Agent
from remit.testing import FunctionModel

async def reply(request):
    return request.last_text

echo = Agent("echo", model=FunctionModel(reply))
"""


class Streaming(FunctionModel):
    """Gives the message back in pieces of about five tokens."""

    def __init__(self) -> None:
        super().__init__(lambda request: request.last_text)

    async def complete(self, request):
        text = request.last_text
        for start in range(0, len(text), 20):
            request.on_text(text[start : start + 20])
            await asyncio.sleep(0)
        request.on_text = lambda text: None
        return await super().complete(request)


def command(folder: Path, *args: str, expect: str) -> float:
    began = perf_counter()
    done = subprocess.run([*REMIT, *args], cwd=folder, capture_output=True, text=True, check=True)
    assert expect in done.stdout, done.stdout
    return perf_counter() - began


def prompt_ready(folder: Path) -> float:
    began, env = perf_counter(), os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(REMIT[0], [*REMIT[1:], "chat", "--journal", "chat.db"], cwd=folder, env=env) as chat:
        chat.expect_exact("coder>")
        return perf_counter() - began


def write_cards(folder: Path, count: int) -> None:
    """Every tenth is a chain of the nine agents before it."""
    folder.mkdir()
    for n in range(count):
        chain = f"type: chain\nsequence: [{', '.join(f'c{m}' for m in range(n - 9, n))}]"
        fields = chain if n % 10 == 9 else f"description: Agent {n}.\nmodel: haiku\nrequest_params: {{max_tokens: 900}}"
        (folder / f"c{n}.md").write_text(f"---\n{fields}\n---\n{'Answer in a few words. ' * 20}\n")


async def streamed(size: int) -> float:
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=True, width=100, height=40, theme=THEME)
    sections = size // len(SECTION)
    async with System(Agent("writer", settings=Settings(max_tokens=size)), model=Streaming()) as system:
        began = perf_counter()
        outcome = await follow(system, system.start(SECTION * sections), Renderer(console))
        seconds = perf_counter() - began
    assert outcome.ok and screen.getvalue().count("A heading") >= sections
    return seconds


async def mcp_call(folder: Path, size: int) -> float:
    """From the official client, over stdio, to an agent whose model answers at once. The journal is on disk."""
    (folder / "echo.py").write_text(ECHO)
    args = [*REMIT[1:], "serve", "echo.py:echo", "--mcp", "--journal", "serve.db"]
    message, times = "word " * (size // 5), []
    async with Client(stdio_client(StdioServerParameters(command=REMIT[0], args=args, cwd=folder))) as client:
        for _ in range(CALLS):
            began = perf_counter()
            result = await client.call_tool("echo", {"message": message})
            times.append(perf_counter() - began)
            assert result.structured_content["output"].split() == message.split()
    return median(times)


def main(folder: Path, rounds: int) -> int:
    missed = []

    def row(what: str, measure: Callable[[], float], goal: float | None = None, rounds: int = rounds) -> float:
        seconds = median(measure() for _ in range(rounds))
        if goal and seconds > goal:
            missed.append(what)
        print(f"{what:<28}{seconds * 1e3:>9,.1f} ms" + (f"   goal {goal * 1e3:,.0f} ms" if goal else ""), flush=True)
        return seconds

    write_cards(folder / "cards", 1_000)
    row("remit --help", lambda: command(folder, "--help", expect="usage"), 0.15)
    row("prompt ready", lambda: prompt_ready(folder), 0.7)
    row("1,000 cards checked", lambda: command(folder, "check", "cards", expect="Actors: 1000"), 2)
    asyncio.run(streamed(1_000))  # Loads the syntax highlighter.
    short = row("10 KB streamed", lambda: asyncio.run(streamed(10_000)))
    # Linear time, with half as much again for noise.
    row("100 KB streamed", lambda: asyncio.run(streamed(100_000)), 15 * short)
    row("MCP call, 2 KB each way", lambda: asyncio.run(mcp_call(folder, 2_000)), rounds=1)
    row("MCP call, 20 KB each way", lambda: asyncio.run(mcp_call(folder, 20_000)), rounds=1)
    if missed:
        print(f"Missed: {'; '.join(missed)}.")
    return int(bool(missed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    with TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), parser.parse_args().rounds))
