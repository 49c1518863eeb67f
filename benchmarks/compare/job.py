"""What every contestant is given: the agents' names, the tool, and the decisions of a model that takes no time."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from itertools import pairwise
from pathlib import Path

Run = Callable[[str], Awaitable[str]]

INSTRUCTION = "Take the next step."
CLAUDE = "claude-sonnet-5-5"
STEP = re.compile(r"step (\d+)\.")


def step(number: int) -> str:
    return f"step {number}."


def number_in(text: str) -> int:
    return int(STEP.search(text)[1])


PROMPT = step(0)


class Job:
    """Each reply is worked out from the text that the framework delivered, so a lost message gives a wrong answer.

    `size` is the number of agents, or of tool calls in a tool loop. `runs` go at once.
    """

    def __init__(self, size: int, runs: int, folder: Path) -> None:
        self.size = size
        self.runs = runs
        self.names = [f"agent{index}" for index in range(size)]
        self.successor = dict(pairwise(self.names))
        self.database = folder / "journal.db"
        self.url = ""
        self.pages = [""] * size
        self.stack = AsyncExitStack()
        self.calls = 0
        self.hold: Callable[[], Awaitable[object]] | None = None

    def lookup(self, page: int) -> str:
        """Read a page of the manual."""
        return step(page) + self.pages[page - 1]

    def async_lookup(self) -> Callable[[int], Awaitable[str]]:
        async def lookup(page: int) -> str:
            """Read a page of the manual."""
            return self.lookup(page)

        return lookup

    def reply(self, text: str) -> str:
        """One model call of a plain agent."""
        self.calls += 1
        return step(number_in(text) + 1)

    async def areply(self, text: str) -> str:
        """The same, except that a run's last call waits on `hold`, which keeps the run in flight."""
        if self.hold and number_in(text) == self.size - 1:
            await self.hold()
        return self.reply(text)

    def route(self, agent: str) -> str | None:
        """One model call in a line of handoffs: whom to hand over to, or `None` to give `final`."""
        self.calls += 1
        return self.successor.get(agent)

    def next_page(self, text: str) -> int | None:
        """One model call in a tool loop: the page to look up, or `None` to give `final`."""
        self.calls += 1
        page = number_in(text) + 1
        return page if page <= self.size else None

    @property
    def final(self) -> str:
        return step(self.size)


def in_a_row(agents: list[Run]) -> Run:
    async def run(text: str) -> str:
        for agent in agents:
            text = await agent(text)
        return text

    return run


def side_by_side(agents: list[Run]) -> Run:
    async def run(text: str) -> str:
        return "\n".join(await asyncio.gather(*(agent(text) for agent in agents)))

    return run
