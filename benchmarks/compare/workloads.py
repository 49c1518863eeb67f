"""The workloads: their sizes, checks and goals, and how each is measured. As a program, it takes one figure."""

import asyncio
import gc
import json
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

from benchmarks.compare.chat.trial import chatting, cost_of
from benchmarks.compare.job import PROMPT, Job, in_a_row, side_by_side, step

PAGE_CHARS = 2048


class Workload(NamedTuple):
    """`runs` go at once, each of `size` agents or tool calls. `goal` is the ratio to reach against the best peer.

    In a `bare` workload the peers' agents are called from plain asyncio, while Remit still runs its topology.
    A figure is taken `once` if it is a size, or is itself an average over many seconds.
    A workload with a `vendor` is a chat, and its `runs` are conversations of `size` turns.
    """

    title: str
    shape: str
    measure: Callable[["Trial"], Awaitable[float | dict[str, float]]]
    """Gives the figure, or those of several workloads by their names."""
    size: int
    peers: str
    goal: float | None
    runs: int = 1
    bare: bool = False
    once: bool = False
    more_is_better: bool = False
    seconds: float = 0.5
    vendor: str = ""


class Trial:
    """One contestant on one workload. Every run goes through `batch`, which checks it."""

    def __init__(self, workload: Workload, contestant: str, folder: Path, launched: float) -> None:
        self.workload = workload
        self.contestant = contestant
        self.launched = launched
        self.job = Job(workload.size, workload.runs, folder)
        self.loops_on_tool = workload.shape in ("tool_loop", "durable_tool_loop", "streamed")
        self.calls_a_run = workload.size + self.loops_on_tool
        self.expected_calls = 0

    async def build(self) -> None:
        module = import_module(f"benchmarks.compare.contestants.{self.contestant}")
        if self.workload.bare and self.contestant != "remit":
            join = side_by_side if self.workload.shape == "fan_out" else in_a_row
            self.run = join([await module.single(self.job) for _ in self.job.names])
        else:
            self.run = await getattr(module, self.workload.shape)(self.job)

    async def batch(self, runs: int) -> None:
        answers = (
            await asyncio.gather(*(self.run(PROMPT) for _ in range(runs))) if runs > 1 else [await self.run(PROMPT)]
        )
        self.expected_calls += runs * self.calls_a_run
        for answer in answers:
            if self.workload.shape == "fan_out":
                right = answer.count(step(1)) == self.job.size
            else:
                right = answer == self.job.final
            if not right:
                raise AssertionError(f"Wrong answer: {answer!r:.300}")

    async def cost_of_a_run(self, clock: Callable[[], float]) -> float:
        await self.build()
        await self.batch(1)
        gc.collect()
        runs, end, start = 0, time.perf_counter() + self.workload.seconds, clock()
        while not runs or time.perf_counter() < end:
            await self.batch(self.workload.runs)
            runs += self.workload.runs
        return (clock() - start) / runs

    async def figure(self) -> float | dict[str, float]:
        async with self.job.stack:
            figure = await self.workload.measure(self)
        if self.job.calls != self.expected_calls:
            raise AssertionError(f"{self.job.calls} model calls instead of {self.expected_calls}")
        return figure


async def cpu_us_a_call(trial: Trial) -> float:
    return await trial.cost_of_a_run(time.process_time) / trial.calls_a_run * 1e6


async def cpu_us_a_handoff(trial: Trial) -> float:
    return await trial.cost_of_a_run(time.process_time) / len(trial.job.successor) * 1e6


async def cpu_ms_a_run(trial: Trial) -> float:
    return await trial.cost_of_a_run(time.process_time) * 1e3


async def steps_a_second(trial: Trial) -> float:
    return trial.calls_a_run / await trial.cost_of_a_run(time.perf_counter)


async def ms_to_first_answer(trial: Trial) -> float:
    await trial.build()
    await trial.batch(1)
    return (time.time() - trial.launched) * 1e3


async def resident_bytes(trial: Trial) -> tuple[int, int]:
    """The process's size when idle, and when every run is waiting on its last model call."""
    import psutil

    await trial.build()
    await trial.batch(1)
    process, release, waiting, loaded = psutil.Process(), asyncio.Event(), 0, 0

    async def hold() -> None:
        nonlocal waiting, loaded
        waiting += 1
        if waiting == trial.workload.runs:
            loaded = process.memory_info().rss
            release.set()
        await release.wait()

    trial.job.hold = hold
    gc.collect()
    idle = process.memory_info().rss
    await trial.batch(trial.workload.runs)
    if not loaded:
        raise AssertionError("The runs were never all in flight")
    return idle, loaded


async def kb_a_run(trial: Trial) -> float:
    idle, loaded = await resident_bytes(trial)
    return (loaded - idle) / trial.workload.runs / 1e3


async def process_mb(trial: Trial) -> float:
    _, loaded = await resident_bytes(trial)
    return loaded / 1e6


def english_pages(count: int) -> list[str]:
    """Python's own documentation, with no paragraph twice, so that repeats do not flatter compression."""
    import pydoc
    from pydoc_data.topics import topics

    modules = ("argparse", "asyncio", "decimal", "difflib", "doctest", "inspect", "logging", "pdb", "unittest")
    texts = [*topics.values(), *(pydoc.render_doc(name, renderer=pydoc.plaintext) for name in modules)]
    paragraphs = (" ".join(part.split()) for text in texts for part in text.replace("|", " ").split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
    if len(text) < count * PAGE_CHARS:
        raise ValueError(f"There is text for {len(text) // PAGE_CHARS} pages, not {count}")
    return [text[page * PAGE_CHARS : (page + 1) * PAGE_CHARS] for page in range(count)]


async def kb_on_disk(trial: Trial) -> float:
    import sqlite3

    trial.job.pages = english_pages(trial.job.size)
    await trial.build()
    await trial.batch(1)
    await trial.job.stack.aclose()
    with closing(sqlite3.connect(trial.job.database)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return trial.job.database.stat().st_size / 1e3


async def client_ms_a_call(trial: Trial) -> float:
    job = trial.job
    job.pages = english_pages(job.size)
    command = [sys.executable, "-m", "benchmarks.compare.server", str(job.size)]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=Path(__file__).parents[2]) as server:
        job.url = server.stdout.readline().strip()
        seconds = await trial.cost_of_a_run(time.process_time)
        job.calls = int(server.communicate()[0])
    return seconds / trial.calls_a_run * 1e3


def chat_of(trial: Trial):
    return chatting(trial.contestant, trial.workload.shape, trial.workload.vendor, trial.job.database.parent)


async def cost_of_a_chat(name: str, trial: Trial) -> dict[str, float]:
    async with chat_of(trial) as hold:
        seconds, size = await cost_of(hold, trial.workload.runs, trial.workload.size)
    return {name: seconds * 1e3, f"{name}-memory": size / 1e3}


async def cpu_ms_to_first_streamed_answer(trial: Trial) -> float:
    async with chat_of(trial) as hold:
        await hold(range(1), 1)
        return time.process_time() * 1e3


def chat(name: str, title: str, shape: str, vendor: str, peers: str) -> dict[str, Workload]:
    """The rows for CPU and for memory, which one process gives."""
    both = Workload("", shape, partial(cost_of_a_chat, name), 5, peers, 2.5, runs=100, once=True, vendor=vendor)
    return {
        name: both._replace(title=f"{title}, CPU ms a turn"),
        f"{name}-memory": both._replace(title=f"{title}, KB a conversation"),
    }


def chat_start_up(vendor: str, api: str) -> Workload:
    title = f"Process start to first streamed answer, {api}, CPU ms"
    return Workload(title, "agent", cpu_ms_to_first_streamed_answer, 1, CHATS, 1.4, vendor=vendor)


FLOORS = "floor sdk"
CHATS = f"agno pydantic_ai langgraph {FLOORS}"
ENGINES = "agent_framework agno fast_agent langgraph no_agent"
BARE = "agent_framework agno autogen"
LOOPS = "agent_framework agno autogen langgraph no_agent"
DURABLE = "dbos langgraph"

WORKLOADS = {
    **chat("chat", "Chat on Anthropic's API", "agent", "anthropic", CHATS),
    "chat-start-up": chat_start_up("anthropic", "Anthropic's API"),
    **chat("chat-openai", "Chat on OpenAI's Responses API", "agent", "openai", CHATS),
    "chat-openai-start-up": chat_start_up("openai", "OpenAI's Responses API"),
    **chat(
        "chat-handoff",
        "Chat with a handoff in each turn, OpenAI",
        "handoff",
        "openai",
        f"agno langgraph openai_agents {FLOORS}",
    ),
    **chat("chat-http", "Chat served over AG-UI, Anthropic", "app", "anthropic", f"agno pydantic_ai {FLOORS}"),
    "chain": Workload("Chain of 10 agents, CPU µs a step", "chain", cpu_us_a_call, 10, f"{ENGINES} openai_agents", 3.5),
    "bare-chain": Workload(
        "Chain, peers in a bare loop, CPU µs a step", "chain", cpu_us_a_call, 10, BARE, 1, bare=True
    ),
    "fan-out": Workload("Fan-out to 1,000 agents, CPU ms", "fan_out", cpu_ms_a_run, 1000, ENGINES, 3.5),
    "bare-fan-out": Workload(
        "Fan-out, peers in a bare loop, CPU ms", "fan_out", cpu_ms_a_run, 1000, BARE, 1, bare=True
    ),
    "handoffs": Workload(
        "8 handoffs, CPU µs each", "handoffs", cpu_us_a_handoff, 9, "langgraph openai_agents no_agent", 6
    ),
    "loop-20": Workload("Tool loop of 20 turns, CPU µs a turn", "tool_loop", cpu_us_a_call, 20, LOOPS, None),
    "loop-200": Workload("Tool loop of 200 turns, CPU µs a turn", "tool_loop", cpu_us_a_call, 200, LOOPS, 5.5),
    "memory": Workload(
        "2,000 runs of 3 agents in flight, KB a run",
        "chain",
        kb_a_run,
        3,
        "agno fast_agent langgraph no_agent",
        1.7,
        runs=2000,
        once=True,
    ),
    "bare-memory": Workload(
        "In flight, peers in a bare loop, KB a run",
        "chain",
        kb_a_run,
        3,
        "agent_framework agno",
        None,
        runs=2000,
        bare=True,
        once=True,
    ),
    "crowd": Workload(
        "100,000 runs of 3 agents in flight, MB in all", "chain", process_mb, 3, "", None, runs=100_000, once=True
    ),
    "crowd-1": Workload(
        "100,000 runs of one agent in flight, MB in all", "single", process_mb, 1, "", None, runs=100_000, once=True
    ),
    "durable": Workload(
        "Durable chain on SQLite, one run, steps/s",
        "durable_chain",
        steps_a_second,
        10,
        DURABLE,
        3,
        more_is_better=True,
    ),
    "durable-200": Workload(
        "Durable chain on SQLite, 200 runs at once, steps/s",
        "durable_chain",
        steps_a_second,
        10,
        DURABLE,
        25,
        runs=200,
        more_is_better=True,
    ),
    "disk": Workload(
        "On disk after 200 turns with 2 KB results, KB", "durable_tool_loop", kb_on_disk, 200, DURABLE, 2, once=True
    ),
    "start-up": Workload(
        "Process start to a function's answer, with no SDK, ms",
        "single",
        ms_to_first_answer,
        1,
        f"{BARE} langgraph",
        None,
    ),
    "streamed": Workload(
        "Streamed call through the SDK, 100 turns of 2 KB, client CPU ms",
        "streamed",
        client_ms_a_call,
        100,
        "agno langgraph sdk",
        4,
    ),
}
# Those of benchmarks/postgres.py.
SERVER_WORKLOADS = {
    f"postgres-{name}": WORKLOADS[name]._replace(
        title=WORKLOADS[name].title.replace("SQLite", "PostgreSQL"), shape="postgres_chain", goal=goal, seconds=2
    )
    for name, goal in (("durable", 3), ("durable-200", 10))
}

if __name__ == "__main__":
    name, contestant, launched, server = sys.argv[1:]
    trial = Trial((WORKLOADS | SERVER_WORKLOADS)[name], contestant, Path.cwd(), float(launched))
    trial.job.url = server
    figure = asyncio.run(trial.figure())
    Path("figures").write_text(json.dumps(figure if isinstance(figure, dict) else {name: figure}))
