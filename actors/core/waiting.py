"""A task that waits for a person is unwound, so that its run can park. While other branches work, it lingers first."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remit.actors.core.run_state import Execution
    from remit.actors.core.task import Task

IN_EFFECT: ContextVar[bool] = ContextVar("remit_in_effect", default=False)
# Enough turns of the loop for another branch to get from one call to its next.
_TURNS = 12


def may_linger(task: Task) -> bool:
    """Whether waiting in place can harm nothing: no clock runs, and no effect or mailbox is held up."""
    above: Task | None = task
    while above is not None and above.actor.definition.max_concurrency is None:
        above = above.parent
    return above is None and task.contract.deadline is None and not IN_EFFECT.get()


async def linger(run: Execution, step: str) -> None:
    """Stay while other branches are in a model or tool call, so that an answer meanwhile takes effect at once."""
    while ("answer", step) not in run.past and not run.halting:
        if run.calls or run.effects:
            await run.lull()
            continue
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        if not (run.calls or run.effects):
            return
