"""Times each feature at a usual size and at ten times that, to show what grows faster than its work.

python -m benchmarks.scaling [NAME ...]

Models are instant. Each case sets up, then gives the work to be timed; the figure is CPU time for one unit of size.
"""

import asyncio
import io
import sys
import tempfile
import time
from contextlib import AsyncExitStack, redirect_stdout
from itertools import count
from pathlib import Path

from remit import Agent, Budget, Hook, System, Verdict, tool, workflow
from remit.cli import main as command_line
from remit.testing import FunctionModel, ToolCall
from remit.topologies import (
    Assignment,
    Chain,
    Decision,
    Evaluation,
    EvaluatorOptimizer,
    ExecutorReviewer,
    Maker,
    Map,
    Orchestrator,
    Parallel,
    Peers,
    Plan,
    PlannerExecutor,
    PlanStep,
    Route,
    Router,
    StepReport,
)

TEXT = "The parcel left the depot on Monday and should arrive within three working days. " * 4
CASES = {}


def case(title, size):
    return lambda build: CASES.setdefault(build.__name__, (title, size, build))


class Bench:
    def __init__(self, stack):
        self.stack = stack
        self.file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "journal.db"

    def system(self, root, reply=lambda request: TEXT, tokens=None, **options):
        async def model(request):
            return reply(request)

        return System(root, model=FunctionModel(model), budget=Budget(model_calls=10**6, tokens=tokens), **options)

    async def open(self, *args, **options):
        return await self.stack.enter_async_context(self.system(*args, **options))

    async def one_run(self, *args, goal=TEXT, **options):
        system = await self.open(*args, **options)
        return lambda: completed(system.run(goal))

    async def long_run(self, steps):
        """A run on disk that waits for approval after `steps` model and tool calls."""
        calls = count(1)

        def reply(request):
            turn = next(calls)
            return ToolCall("read") if turn < steps // 2 else ToolCall("send") if turn == steps // 2 else "done"

        async def read():
            return "a line"

        agent = Agent("a", tools=[read, tool(read, name="send", approval=True)], max_turns=steps, compact_at=None)
        async with self.system(agent, reply, journal=self.file) as system:
            question = (await system.run("go", run_id="long")).waiting[0]
        return await self.open(agent, reply, journal=self.file), question


async def completed(run):
    outcome = await run
    assert outcome.ok, outcome.error


def agents(size):
    return [Agent(f"a{number}", "Do your part.") for number in range(size)]


def counted(size, again, last):
    """Gives `again` for size - 1 calls, then `last`."""
    calls = count(1)
    return lambda: last if next(calls) >= size else again


@case("Chain, a step", 100)
async def chain(bench, size):
    return await bench.one_run(Chain("chain", agents(size)))


@case("Parallel with a fan-in, a branch", 1000)
async def parallel(bench, size):
    return await bench.one_run(Parallel("parallel", agents(size), Agent("joiner", compact_at=None)))


@case("Map under a tight token budget, an item", 1000)
async def budgeted_map(bench, size):
    return await bench.one_run(Map("map", Agent("a"), max_items=size), goal=[TEXT] * size, tokens=400 * size)


@case("Router, a candidate", 100)
async def router(bench, size):
    choice = Route(agent="a7", confidence=1)
    return await bench.one_run(Router("r", agents(size)), lambda r: choice if r.agent == "r-router" else TEXT)


@case("Orchestrator, a round", 20)
async def orchestrator(bench, size):
    task = Assignment(worker="a0", objective="Go on.")
    decide = counted(size + 1, Decision(steps=[[task]]), Decision(is_complete=True))
    replies = {"o-planner": decide, "o-checker": lambda: Verdict(verdict="pass")}
    root = Orchestrator("o", agents(1), plan_iterations=size + 1)
    return await bench.one_run(root, lambda request: replies.get(request.agent, lambda: TEXT)())


@case("PlannerExecutor, a step", 30)
async def planner(bench, size):
    steps = [
        PlanStep(id=str(n), executor="a0", objective="Go.", depends_on=[str(m) for m in (n - 1, n - 7) if m >= 0])
        for n in range(size)
    ]
    root = PlannerExecutor("p", agents(1), max_steps=size)
    return await bench.one_run(root, lambda r: StepReport(observations=TEXT) if r.agent == "a0" else Plan(steps=steps))


@case("EvaluatorOptimizer, a draft", 20)
async def evaluator(bench, size):
    rate = counted(size, Evaluation(rating="FAIR", feedback="Again."), Evaluation(rating="GOOD"))
    root = EvaluatorOptimizer("e", *agents(2), max_refinements=size)
    return await bench.one_run(root, lambda request: rate() if request.agent == "a1" else TEXT)


@case("ExecutorReviewer, a round", 20)
async def reviewer(bench, size):
    judge = counted(size, Verdict(verdict="fail", feedback="Again."), Verdict(verdict="pass"))
    root = ExecutorReviewer("e", *agents(2), max_rework=size)
    return await bench.one_run(root, lambda request: judge() if request.agent == "a1" else TEXT)


@case("Maker on a split vote, a sample", 50)
async def maker(bench, size):
    vote, noise = counted(size - 3, None, "yes"), count()
    return await bench.one_run(Maker("m", Agent("a"), max_samples=size), lambda request: vote() or str(next(noise)))


@case("Agents as tools, a call", 100)
async def sub_agents(bench, size):
    act = counted(size + 1, ToolCall("agent__a0", {"message": TEXT}), "done")
    root = Agent("boss", agents=agents(1), max_turns=size + 1)
    return await bench.one_run(root, lambda request: act() if request.agent == "boss" else TEXT)


@case("Chain under a hook at its four seams, a step", 100)
async def hooked_chain(bench, size):
    seams = ("before_contract", "after_contract", "before_model", "after_model")
    passing = type("Passing", (Hook,), dict.fromkeys(seams, lambda self, ctx, shown: None))
    return await bench.one_run(Chain("chain", agents(size), hooks=[passing()]))


@case("State in a workflow, a read and a write", 1_000)
async def state(bench, size):
    @workflow
    async def counting(ctx, contract):
        for number in range(size):
            ctx.state[f"key{number % 100}"] = ctx.state.get("key0", 0) + 1

    return await bench.one_run(counting)


@case("Usage of one principal, a run in its day", 1_000)
async def usage(bench, size):
    system = await bench.open(Agent("a"), journal=bench.file)
    await asyncio.gather(*(system.run(TEXT, principal="acme") for _ in range(size)))
    return lambda: system.journal.usage(principal="acme", since=0)


@case("Two peers back and forth, a handoff", 100)
async def peers(bench, size):
    more = counted(size + 1, True, False)

    def reply(request):
        return ToolCall(request.tools[0]["name"], {"reason": "Yours."}) if more() else "done"

    return await bench.one_run(Peers("peers", agents(2), max_handoff_depth=size), reply)


@case("`run_sync`, a run", 200)
async def run_sync(bench, size):
    system = bench.stack.enter_context(bench.system(Agent("a")))

    async def work():
        assert all(system.run_sync(TEXT).ok for _ in range(size))

    return work


@case("Event stream, a step of a chain", 100)
async def events(bench, size):
    system = await bench.open(Chain("chain", agents(size)))

    async def work():
        assert sum([event.kind == "model_finished" async for event in system.start(TEXT).events()]) == size

    return work


@case("Resume from SQLite, a recorded step", 1000)
async def resume(bench, size):
    system, question = await bench.long_run(size)
    return lambda: completed(system.answer(question.id, approve=True))


@case("Conversation on SQLite, a turn", 100)
async def conversation(bench, size):
    system = await bench.open(Peers("peers", agents(2)), journal=bench.file)

    async def work():
        for _ in range(size):
            await completed(system.run(TEXT, conversation="c"))

    return work


@case("`remit show --html`, a step", 1000)
async def show(bench, size):
    await bench.long_run(size)
    arguments = ["show", "long", "--journal", str(bench.file), "--html", str(bench.file.with_suffix(".html"))]

    async def work():
        with redirect_stdout(io.StringIO()):
            assert await asyncio.to_thread(command_line, arguments) == 0

    return work


async def microseconds(build, size):
    async with AsyncExitStack() as stack:
        work = await build(Bench(stack), size)
        began = time.process_time()
        await work()
        return (time.process_time() - began) / size * 1e6


def main():
    print("| CPU µs for | Size | At that size | At ten times |\n|---|--:|--:|--:|")
    for name in sys.argv[1:] or CASES:
        title, size, build = CASES[name]
        usual, large = (sorted(asyncio.run(microseconds(build, n)) for _ in range(3))[1] for n in (size, size * 10))
        print(f"| {title} | {size:,} | {usual:,.0f} | {large:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
