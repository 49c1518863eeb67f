"""Starting an asyncio task at once, so that it runs up to its first wait before its maker goes on."""

import asyncio
import sys
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")
_OWN_CALL_SOON = asyncio.BaseEventLoop.call_soon


def is_idle(loop: Any) -> bool:
    """Whether no callback or timer is due, so that to skip a turn of the loop changes the order of nothing.

    Only asyncio's own loops tell. Any other never counts as idle.
    """
    if type(loop).call_soon is not _OWN_CALL_SOON or getattr(loop, "_ready", True):
        return False
    return not loop._scheduled or bool(loop._scheduled[0].when() > loop.time())


if sys.version_info >= (3, 12):

    def eager_task(work: Coroutine[Any, Any, T], *, loop: Any, context: Context, name: str) -> asyncio.Task[T]:
        return asyncio.Task(work, loop=loop, context=context, name=name, eager_start=True)

else:

    def eager_task(work: Coroutine[Any, Any, T], *, loop: Any, context: Context, name: str) -> asyncio.Task[T]:
        """Python 3.11 has no such option, so the task's first step is taken out of the loop's queue and run here.

        `context` must be the task's alone. On a loop that is not asyncio's own, the task starts as usual.
        """
        if type(loop).call_soon is not _OWN_CALL_SOON:
            return asyncio.Task(work, loop=loop, context=context, name=name)
        queue, maker = loop._ready, asyncio.current_task(loop)
        place = len(queue)
        task = asyncio.Task(work, loop=loop, context=context, name=name)
        while (first_step := queue[place])._context is not context:  # Other threads add to the queue too.
            place += 1
        del queue[place]
        if maker is not None:
            asyncio._leave_task(loop, maker)
        try:
            first_step._run()
        finally:
            if maker is not None:
                asyncio._enter_task(loop, maker)
        return task
