"""What hooks cost: `python -m benchmarks.hooks`. It exits with 1 if a goal is missed.

A system with a hook and one without take turns, and the figure is the median of the differences in CPU time.
"""

import asyncio
import sys
import time
import timeit
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

from remit import Agent, Hook, System
from remit.actors.core.hooks import NO_HOOKS, HookChain
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Chain, Peers

MOST_US_A_SEAM = 5.0
MOST_SHARE_UNUSED = 0.02
STEPS, ROUNDS, RUNS_A_ROUND = 10, 500, 4


async def lookup(page: int) -> str:
    return "A page."


async def answer(request):
    return "An answer."


async def read_on(request):
    return ToolCall("lookup", {"page": 1}) if request.length < 2 * STEPS else "An answer."


async def hand_on(request):
    following = int(request.agent[1:]) + 1
    return ToolCall(f"transfer_to_a{following}", {"reason": "Yours."}) if following < STEPS else "An answer."


NAMES = [f"a{number}" for number in range(STEPS)]
AGENTS = [Agent(name) for name in NAMES]
EDGES = {name: [NAMES[place + 1]] for place, name in enumerate(NAMES[:-1])}
CHAIN = Chain("chain", AGENTS), answer
LOOP = Agent("reader", tools=[lookup]), read_on
LINE = Peers("line", AGENTS, allowed_handoffs=EDGES, max_handoff_depth=STEPS, final_owner=NAMES[-1]), hand_on
# For each seam, a workload and how often one run of it passes that seam.
SEAMS = {
    "before_contract": (CHAIN, STEPS + 1),
    "after_contract": (CHAIN, STEPS + 1),
    "around_contract": (CHAIN, STEPS + 1),
    "before_model": (LOOP, STEPS + 1),
    "after_model": (LOOP, STEPS + 1),
    "around_model": (LOOP, STEPS + 1),
    "before_tool": (LOOP, STEPS),
    "after_tool": (LOOP, STEPS),
    "around_tool": (LOOP, STEPS),
    "before_handoff": (LINE, STEPS - 1),
    "on_submit": ((AGENTS[0], answer), 1),
}


def look(self, *shown):
    return None


async def look_async(self, *shown):
    return None


async def proceed(self, *shown):
    return await shown[-1]()


BEFORE_AND_AFTER = {"sync": look, "async": look_async}


async def us_a_run(system: System) -> float:
    start = time.process_time()
    for _ in range(RUNS_A_ROUND):
        assert (await system.run("Go.")).ok
    return (time.process_time() - start) / RUNS_A_ROUND * 1e6


async def compare(workload, hook: Hook) -> tuple[float, float]:
    """The µs of a run without the hook, and what the hook adds."""
    root, reply = workload
    model = FunctionModel(reply)
    async with System(root, model=model) as plain, System(root, model=model, hooks=[hook]) as hooked:
        rounds = [(await us_a_run(plain), await us_a_run(hooked)) for _ in range(ROUNDS)]
    return median(without for without, _ in rounds), median(with_it - without for without, with_it in rounds)


async def us_looking_for_hooks(workload) -> float:
    """No system lacks the tests for a hook at each seam. So those of one run are counted, and one is timed alone."""
    root, reply = workload
    reads = []

    def counted(chain, name):
        reads.append(name)
        return object.__getattribute__(chain, name)

    async with System(root, model=FunctionModel(reply)) as system:
        await system.run("Go.")
        with patch.object(HookChain, "__getattribute__", counted):
            await system.run("Go.")
    names = {"task": SimpleNamespace(hooks=NO_HOOKS)}
    seconds = min(timeit.repeat("if task.hooks.before_model: pass", globals=names, number=100_000)) / 100_000
    return len(reads) * seconds * 1e6


async def main() -> bool:
    is_met = True
    for seam, (workload, passes) in SEAMS.items():
        for kind, method in {"async": proceed}.items() if "around" in seam else BEFORE_AND_AFTER.items():
            _, added = await compare(workload, type("PassThrough", (Hook,), {seam: method})())
            is_met &= added / passes < MOST_US_A_SEAM
            print(f"{seam:16} {kind:5} {added / passes:5.1f} µs")
    for name, workload in ("chain", CHAIN), ("tool loop", LOOP):
        whole, added = await compare(workload, Hook())
        looking = await us_looking_for_hooks(workload)
        is_met &= (looking + added) / whole < MOST_SHARE_UNUSED
        print(f"Unused in a {name}: {looking / whole:.1%} to look for hooks, {added / whole:+.1%} with an empty one")
    return is_met


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
