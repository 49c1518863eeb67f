"""Starting an asyncio task at once, so that it runs up to its first wait before its maker goes on."""

import asyncio
import sys
from collections.abc import Coroutine
from contextvars import Context
from typing import Any

Work = Coroutine[Any, Any, None]

if sys.version_info >= (3, 12):

    def eager_task(work: Work, *, loop: asyncio.AbstractEventLoop, context: Context) -> asyncio.Task[None]:
        return asyncio.Task(work, loop=loop, context=context, eager_start=True)

else:

    def eager_task(work: Work, *, loop: asyncio.AbstractEventLoop, context: Context) -> asyncio.Task[None]:
        """Python 3.11 has no such option, so the task's first step is taken out of the loop's queue and run here.

        `context` must be the task's alone. A loop that is not asyncio's own starts it in its next turn.
        """
        if (queue := getattr(loop, "_ready", None)) is None:
            return asyncio.Task(work, loop=loop, context=context)
        place, maker = len(queue), asyncio.current_task(loop)
        task = asyncio.Task(work, loop=loop, context=context)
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
