"""Towers of Hanoi by voted moves, each its own run. The model is simulated: it knows the rule, and errs at random.

Run with `python -m benchmarks.hanoi [--disks 20]`. Exit status 1 means a wrong move, or that a goal was missed.
"""

import argparse
import asyncio
import random
import resource
import sys
import time

from rich.progress import track

from remit import Agent, Request, System
from remit.testing import FunctionModel
from remit.topologies import Maker

ERROR_RATE = 0.0022
TARGET = 0.999
MOST_SECONDS, MOST_MEGABYTES = 15 * 60, 300


def simulated(seed: int) -> FunctionModel:
    """It reads each disk's peg, smallest first, and the disk moved last. Its errors all agree: the worst case."""
    dice = random.Random(seed)

    async def move(request: Request) -> str:
        pegs, last = request.last_text.split()
        if last == "0":
            disk = len(pegs) - len(pegs.lstrip(pegs[0]))
            target = 3 - int(pegs[0]) - int(pegs[disk])
        else:
            disk, target = 0, (int(pegs[0]) + 1 + len(pegs) % 2) % 3
        return f"{disk} {(target + (dice.random() < ERROR_RATE)) % 3}"

    return FunctionModel(move, name="simulated")


def optimal_move(number: int, disks: int) -> tuple[int, int]:
    """The disk and its new peg, in closed form, so that the check owes nothing to the model."""
    peg = ((number | number - 1) + 1) % 3
    return (number & -number).bit_length() - 1, peg if disks % 2 else -peg % 3


async def solve(disks: int, seed: int) -> bool:
    moves = 2**disks - 1
    k = Maker.k_min(1 - ERROR_RATE, moves, TARGET)
    voter = Maker("vote", Agent("mover", "Give the next move: the disk, and its new peg."), k=k)
    pegs, disk, samples = ["0"] * disks, -1, 0
    async with System(voter, model=simulated(seed)) as system:
        began = time.perf_counter()
        for number in track(range(1, moves + 1), description=f"{moves:,} moves, simulated model", update_period=1):
            outcome = await system.run(f"{''.join(pegs)} {disk}")
            if not outcome.ok or tuple(map(int, outcome.output.split())) != optimal_move(number, disks):
                print(f"Move {number:,} is wrong: {outcome.error or outcome.output}")
                return False
            disk, peg = map(int, outcome.output.split())
            pegs[disk], samples = str(peg), samples + outcome.usage.model_calls
        seconds = time.perf_counter() - began
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"Simulated model, wrong {ERROR_RATE:.2%} of the time. {disks} disks, k = {k}.")
    print(f"{moves:,} moves, none wrong, from {samples:,} samples.")
    print(f"{seconds:.1f} s, {seconds / moves * 1e6:.0f} µs a move, {megabytes:.0f} MB at peak.")
    return set(pegs) == {"2"} and seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disks", type=int, choices=range(1, 31), default=20, metavar="1..30")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.exit(not asyncio.run(solve(arguments.disks, arguments.seed)))
