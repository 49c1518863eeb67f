"""The figures as Markdown."""

import os
import platform
from datetime import date
from statistics import median

import psutil

from benchmarks.compare.environments import CONTESTANTS
from benchmarks.compare.workloads import WORKLOADS

Figures = dict[str, dict[str, list[float]]]
"""By workload, then by contestant. An empty list stands for a trial that failed."""

MOST_GROWTH = 1.2
MOST_CROWD_MB = 1500

NOTES = """\
A cell is the median, then the lowest and highest figure. Chat turns, sizes, and a peer that is over 15% behind the best
are taken once. The ratio is how many times better Remit is than the best peer.

In the chat rows, 100 conversations of 5 turns go at once through the vendor's SDK to a server in another process. A
turn is a tool call and then an answer of 150 deltas, 5 ms apart, all of which are read. Remit and LangGraph commit
every step to SQLite, and the others keep history in memory only. A figure in brackets is no peer's: it is the same
work with no framework, or with a plain handler in the place of each of Remit's agents. Remit can come in under one,
since it reads a stream below the SDK's layers and joins deltas.

In the other rows the model is a function, except in the last. Durable rows use WAL with synchronous=FULL; they and
the start with no SDK are wall-clock time. In the bare rows the peers' agents are called from plain asyncio, while
Remit runs its whole topology.

A peer is left out of a row where it has no such feature, or where it was far from the best in earlier measurements:
fast-agent's tool loop (over 100 times agno's) and AutoGen's handoffs (over 3 times LangGraph's), for example."""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(samples: list[float]) -> str:
    if not samples:
        return "failed"
    spread = f" ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
    return number(median(samples)) + spread


def verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else '**not met**'}"


def row(name: str, figures: dict[str, list[float]]) -> list[str]:
    workload, ours = WORKLOADS[name], figures.get("remit")
    medians = {peer: median(samples) for peer, samples in figures.items() if CONTESTANTS[peer].is_peer and samples}
    ranked = sorted(medians, key=medians.__getitem__, reverse=workload.more_is_better)
    failed = [peer for peer, samples in figures.items() if CONTESTANTS[peer].is_peer and not samples]
    peers = [f"{CONTESTANTS[peer].label} {cell(figures[peer])}" for peer in ranked + failed]
    floors = [each for each in figures if each != "remit" and not CONTESTANTS[each].is_peer]
    others = peers[1:] + [f"({CONTESTANTS[floor].label} {cell(figures[floor])})" for floor in floors]
    ratio = goal = ""
    if ours and ranked and not failed:
        times = medians[ranked[0]] / median(ours)
        times = 1 / times if workload.more_is_better else times
        ratio = f"{times:.2f}x"
        goal = verdict(f"{workload.goal}x", times >= workload.goal) if workload.goal else ""
    if ours and name.startswith("crowd"):
        goal = verdict(f"under {MOST_CROWD_MB:,}", median(ours) < MOST_CROWD_MB)
    return [workload.title, "" if ours is None else cell(ours), "".join(peers[:1]), ratio, goal, ", ".join(others)]


def growth(figures: Figures) -> list[list[str]]:
    short, long = (figures.get(name, {}).get("remit") for name in ("loop-20", "loop-200"))
    if not (short and long):
        return []
    times = median(long) / median(short)
    goal = verdict(f"at most {MOST_GROWTH}", times <= MOST_GROWTH)
    return [["Cost of a turn at 200 turns over that at 20", f"{times:.2f}", "", "", goal, ""]]


def processor() -> str:
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.machine()


def report(figures: Figures, versions: list[str], repeat: int) -> str:
    rows = [["Workload", "Remit", "Best peer", "Ratio", "Goal", "Other peers"], ["---"] * 6]
    rows += [row(name, by_contestant) for name, by_contestant in figures.items()] + growth(figures)
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} {platform.release()}"
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    facts = [
        f"- Taken: {date.today()}, repeats: {repeat}",
        f"- Machine: {machine}",
        f"- Versions: {', '.join(versions)}",
    ]
    return "\n".join([table, "", NOTES, "", *facts])
