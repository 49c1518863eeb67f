"""Conditions on tools. Each verdict is recorded, and a new condition is too late for work that had begun."""

from collections.abc import Callable
from typing import Any

from remit.actors.core.context import Context
from remit.actors.core.scope import SCOPE, numbered_apart
from remit.actors.journal.records import VALUE, ValueKept

Condition = Callable[[Context], Any]


async def holds_for_contract(when: Condition | None, ctx: Context, tool: str) -> bool:
    return when is None or await _holds(when, ctx, ctx.task.path, tool)


async def holds_for_call(when: Condition, ctx: Context, tool: str) -> bool:
    return await _holds(when, ctx, SCOPE.get().path, tool)


async def _holds(when: Condition, ctx: Context, path: str, tool: str) -> bool:
    log = ctx.task.run.log
    step = log.step(VALUE, f"{path}.when~{tool}", ctx.task.actor_name, keyed=True)
    if (kept := step.last(ValueKept)) is None:
        if log.has_steps_under(path):
            return True
        with numbered_apart(f"{step.id}~"):
            kept = step.write(ValueKept, bool(await ctx.call(when, ctx)))
    return bool(kept.value)
