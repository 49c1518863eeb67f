"""Calling the user's functions, sync or async, without blocking the loop."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from typing import Any

from remit.actors.core.scope import SCOPE
from remit.actors.journal.records import CAVEAT, CaveatNoted
from remit.protocol.lifecycle import DROPPED


async def call(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` on the loop if it is async, else on a thread."""
    if inspect.iscoroutinefunction(fn):
        return await fn(*args)
    scope = SCOPE.get()
    run, grace = scope.run, scope.run.services.cancel_grace
    work = run.services.threads.submit(contextvars.copy_context().run, _guarded, fn, *args)
    waited = asyncio.wrap_future(work)
    try:
        result = await asyncio.shield(waited)
    except asyncio.CancelledError:
        # A thread cannot be cancelled. It gets a little while to end, unless it has used up its own time.
        if not work.cancel() and not scope.has_timed_out:
            await asyncio.wait([waited], timeout=grace)
            if waited.done() and not waited.exception() and not inspect.isawaitable(waited.result()):
                # It did run, so its result is recorded. The cancellation lands at the next wait.
                asyncio.current_task().cancel()  # type: ignore[union-attr]
                return waited.result()
            if not waited.done() and run.phase is not DROPPED:
                still = f"{name_of(fn)} is still running on a thread, {grace:g} s after being cancelled"
                run.log.step(CAVEAT, f"{scope.path}.c", scope.actor_name).once(CaveatNoted, still)
        waited.cancel()
        raise
    return await result if inspect.isawaitable(result) else result


def _guarded(fn: Callable[..., Any], *args: Any) -> Any:
    try:
        return fn(*args)
    except (StopIteration, SystemExit) as error:
        # asyncio cannot carry the first, and would stop the loop for the second.
        raise RuntimeError(f"{name_of(fn)} raised {error!r}") from error


def name_of(fn: Any) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
