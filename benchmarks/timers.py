"""What timers cost on SQLite, and how late they fire. It exits with status 1 if a figure misses its bound.

python -m benchmarks.timers [loop] [late] [sleepers] [--wakes 10000] [--due 1000] [--sleepers 1000000]
"""

import argparse
import asyncio
import gc
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from remit import System, workflow
from remit.actors.journal.listings import run_entry
from remit.actors.journal.sqlite.store import SqliteStore
from remit.actors.journal.summary import RunSummary
from remit.testing import advance

HOUR = 3_600
IDLE_SECONDS = 5
FILLED_AT_ONCE = 500
lateness: list[float] = []


@workflow
async def ticker(ctx, contract):
    while True:
        await ctx.sleep(HOUR)


@workflow
async def alarm(ctx, contract):
    due = float(contract.goal)
    await ctx.sleep(max(0.0, due - time.time()))
    lateness.append(time.time() - due)
    return "rang"


async def wake(system: System) -> float:
    """Milliseconds of CPU, on all threads, from one sleep to the next."""
    began = time.process_time()
    await advance(system, HOUR)
    return (time.process_time() - began) * 1e3


async def loop(folder: Path, wakes: int) -> bool:
    path, costs = folder / "loop.db", []
    async with System(ticker, journal=path) as system:
        await system.run("tick", run_id="ticker")
        for number in range(1, wakes + 1):
            costs.append(await wake(system))
            if number in (wakes // 100, wakes // 10, wakes):
                cold = median([await cold_wake(path, folder / f"cold-{number}-{each}.db") for each in range(3)])
                print(f"cold wake after {number:,} wakes: {cold:.1f} ms of CPU")
        woken = sum(record.kind == "answer" for record in await system.journal.records("ticker"))
    assert woken == wakes, f"{woken} wakes are in the journal"
    first, last = median(costs[: wakes // 20]), median(costs[-wakes // 20 :])
    print(f"warm wake: {first:.2f} ms of CPU in the first twentieth of {wakes:,}, {last:.2f} ms in the last")
    return last < 1.5 * first


async def cold_wake(journal: Path, copy: Path) -> float:
    """In a copy of the journal, so that the run stays warm where it is."""
    async with Opened(journal) as source, Opened(copy) as target:
        records = await source.read_to_copy("run", "ticker")
        await store_run(target, records)
    async with System(ticker, journal=copy) as system:
        await advance(system, RunSummary(records).first_expiry - time.time() - HOUR / 2)
        await system.recover()
        cost = await wake(system)
        assert len(await system.journal.records("ticker")) > len(records), "the run did not wake"
    return cost


class Opened(SqliteStore):
    async def __aenter__(self):
        await self.open()
        return self

    async def __aexit__(self, *_):
        await self.close()


async def store_run(store: SqliteStore, records: list) -> None:
    summary = RunSummary(records)
    log = await store.claim("run", summary.submission.run_id)
    for record in records:
        log.append(record)
    log.describe(run_entry(records, "waiting", summary))
    await log.release()


async def late(folder: Path, runs: int) -> bool:
    """All fall due at one moment. After a restart every one of them is cold."""
    worst = 0.0
    for count, restart in ((1, False), (1, True), (runs, False), (runs, True)):
        path, due = folder / f"late-{count}-{restart}.db", time.time() + 1 + count / 200
        lateness.clear()
        async with System(alarm, journal=path) as system:
            outcomes = await asyncio.gather(*(system.run(str(due)) for _ in range(count)))
            assert {each.status for each in outcomes} == {"waiting"}
            if restart:
                await system.aclose()
            async with System(alarm, journal=path) if restart else system as waker:
                if restart:
                    await waker.recover()
                assert time.time() < due, "the machine is too busy to set the timers in time"
                await asyncio.sleep(due - time.time() - 0.01)
                began = time.process_time()
                while len(lateness) < count:
                    await asyncio.sleep(0.02)
                cpu = time.process_time() - began
        assert len(lateness) == count, "a timer fired twice"
        print(
            f"{count:,} due {'after a restart' if restart else 'while warm'}: late by {median(lateness) * 1e3:.0f} ms "
            f"at p50 and {max(lateness) * 1e3:.0f} ms at most, with {cpu * 1e3:.0f} ms of CPU"
        )
        worst = max(worst, *lateness)
    return worst < 1


async def sleepers(folder: Path, count: int) -> bool:
    figures = []
    for size in (1, count):
        await fill(path := folder / f"sleepers-{size}.db", size)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            figures.append(figure := await asyncio.wrap_future(fresh.submit(measure_idle, path)))
        print(
            f"{size:,} asleep in {path.stat().st_size / 2**20:,.0f} MiB: recover() takes {figure[0]:.1f} ms of CPU, "
            f"the process has {figure[1]:.1f} MiB, and idles at {figure[2]:.2%} of a core"
        )
    (_, little_memory, little_cpu), (_, memory, cpu) = figures
    return memory < little_memory + 5 and cpu < 2 * little_cpu + 0.002


async def fill(path: Path, count: int) -> None:
    """With copies of one sleeping run, each under an id and a time of its own."""
    async with System(alarm, journal=path) as system:
        await system.run(str(time.time() + 24 * HOUR), run_id="sleeper")
        first, opened, asked, parked = await system.journal.records("sleeper")

    def copy(number: int) -> list:
        sent = first.submission.model_copy(update={"run_id": (id := f"sleeper-{number:07}")})
        changes = {"id": f"{id}:{asked.step}", "expires": asked.question.expires + number}
        question = asked.question.model_copy(update=changes)
        return [replace(first, submission=sent), opened, replace(asked, question=question), parked]

    async with Opened(path) as store:
        for start in range(1, count, FILLED_AT_ONCE):
            numbers = range(start, min(start + FILLED_AT_ONCE, count))
            await asyncio.gather(*(store_run(store, copy(number)) for number in numbers))


def measure_idle(path: Path) -> tuple[float, float, float]:
    with System(alarm, journal=path) as system:
        began = time.process_time()
        system.wait(system.recover())
        recovered = time.process_time()
        time.sleep(1)
        idle_from = time.process_time()
        time.sleep(IDLE_SECONDS)
        idle = (time.process_time() - idle_from) / IDLE_SECONDS
        gc.collect()
        return (recovered - began) * 1e3, psutil.Process().memory_info().rss / 2**20, idle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["loop", "late", "sleepers"])
    parser.add_argument("--wakes", type=int, default=10_000)
    parser.add_argument("--due", type=int, default=1_000)
    parser.add_argument("--sleepers", type=int, default=1_000_000)
    args = parser.parse_args()
    parts = {"loop": (loop, args.wakes), "late": (late, args.due), "sleepers": (sleepers, args.sleepers)}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}. Choose from: {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as folder:
        held = [asyncio.run(measure(Path(folder), size)) for measure, size in map(parts.get, args.parts)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
