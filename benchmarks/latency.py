"""What concurrency saves in a vote and in a plan. The model is simulated, with a fixed latency.

Run with `python -m benchmarks.latency`. Exit status 1 means that a goal was missed.
"""

import asyncio
import random
import sys
import time

from remit import Agent, Request, System
from remit.testing import FunctionModel
from remit.topologies import Maker, Plan, PlannerExecutor, PlanStep, StepReport

LATENCY = 0.05
VOTES = 60
# The chain a1 to a6 is the critical path. A scheduler that waited for whole layers would be held up by `slow`.
NEEDS = {"a1": [], **{f"a{n}": [f"a{n - 1}"] for n in range(2, 7)}, "slow": [], "b": ["a2"], "end": ["a6", "slow", "b"]}
SLOW_CALLS = 5
CRITICAL_CALLS = 1 + 6 + 1


async def vote(max_concurrency: int | None) -> tuple[float, int]:
    """Seconds and samples for `VOTES` votes, one after another."""
    dice = random.Random(0)

    async def guess(request: Request) -> str:
        answer = "right" if dice.random() < 0.9 else "wrong"
        await asyncio.sleep(LATENCY)
        return answer

    voter = Maker("vote", Agent("guesser", max_concurrency=max_concurrency), k=3)
    async with System(voter, model=FunctionModel(guess)) as system:
        began = time.perf_counter()
        samples = sum([(await system.run("Guess.")).usage.model_calls for _ in range(VOTES)])
        return time.perf_counter() - began, samples


async def plan() -> float:
    """Seconds for the plan, the planner's call included, after a first run that builds the schemas."""
    steps = [PlanStep(id=id, executor="doer", objective=f"Do {id}.", depends_on=needs) for id, needs in NEEDS.items()]

    async def reply(request: Request) -> Plan | StepReport:
        await asyncio.sleep(LATENCY * (SLOW_CALLS if "Do slow." in request.last_text else 1))
        return StepReport(observations="done") if request.agent == "doer" else Plan(steps=steps)

    async with System(PlannerExecutor("job", [Agent("doer")]), model=FunctionModel(reply)) as system:
        await system.run("Warm up.")
        began = time.perf_counter()
        outcome = await system.run("Go.")
        assert outcome.ok and outcome.usage.model_calls == 1 + len(steps), outcome
        return time.perf_counter() - began


async def main() -> bool:
    (together, drawn), (one_by_one, needed) = await vote(None), await vote(1)
    planned, critical = await plan(), CRITICAL_CALLS * LATENCY
    print(f"Simulated model, {LATENCY * 1e3:.0f} ms a call.")
    print(f"Maker, k = 3, p = 0.9: {together:.2f} s for {drawn} samples; one by one, {one_by_one:.2f} s for {needed}.")
    print(f"  {together / one_by_one:.2f} of the time (goal: at most 0.5)")
    print(f"Plan: {planned * 1e3:.0f} ms, with a critical path of {critical * 1e3:.0f} ms.")
    print(f"  {planned / critical - 1:.1%} over (goal: at most 10%)")
    return together <= one_by_one / 2 and drawn == needed and planned <= 1.1 * critical


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
