"""What the worker processes of these tests run. The goal says what to do, and each effect adds a line to a file."""

import asyncio
import os
import signal
from pathlib import Path

from remit import workflow


def note(folder, line):
    with Path(folder, "effects").open("a") as effects:
        effects.write(f"{line} {os.getpid()}\n")


async def wait_for_go(folder):
    note(folder, "waiting")
    while not Path(folder, "go").exists():
        await asyncio.sleep(0.01)


@workflow
async def job(ctx, contract):
    what, folder = contract.input
    if what == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "ask":
        return [(await ctx.ask("Which?")).text, ctx.deps]
    await ctx.step(note, folder, "before")
    await ctx.step(wait_for_go, folder, idempotent=what != "unsafe")
    await ctx.step(note, folder, "after")
    ctx.history.entries.append(what)
    return list(ctx.history.entries)


def make_deps(principal):
    return f"deps of {principal}"
