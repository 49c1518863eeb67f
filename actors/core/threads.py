"""Calling the user's functions, sync or async, without blocking the loop."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from remit.actors.core.scope import SCOPE
from remit.actors.core.thread_pool import ThreadPool
from remit.actors.journal.records import CAVEAT, CaveatNoted
from remit.protocol.lifecycle import DROPPED


async def call(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` on the loop if it is async, else on a thread."""
    if inspect.iscoroutinefunction(fn):
        return await fn(*args)
    scope = SCOPE.get()
    run, grace, threads = scope.run, scope.run.services.cancel_grace, scope.run.services.threads
    place = scope.reserved_place() or threads.take(name_of(fn)) or await threads.wait_for_place(name_of(fn))
    work = threads.start(place, _guarded, fn, *args)
    try:
        result = await asyncio.shield(work)
    except asyncio.CancelledError:
        # A thread cannot be cancelled. It gets a little while to end, unless it has used up its own time.
        if not scope.has_timed_out:
            await asyncio.wait([work], timeout=grace)
            if work.done() and not work.exception() and not inspect.isawaitable(work.result()):
                # It did run, so its result is recorded. The cancellation lands at the next wait.
                asyncio.current_task().cancel()  # type: ignore[union-attr]
                return work.result()
            if not work.done() and run.phase is not DROPPED:
                still = f"{name_of(fn)} is still running on a thread, {grace:g} s after being cancelled"
                run.log.step(CAVEAT, f"{scope.path}.c", scope.actor_name, keyed=True).once(CaveatNoted, still)
        raise
    finally:
        threads.stop_waiting(place, work)
    return await result if inspect.isawaitable(result) else result


async def call_outside_run(threads: ThreadPool, name: str, fn: Callable[..., Any], *args: Any) -> Any:
    """Like `call`, where there is no run to record anything in. Cancelling it gives up on the thread at once."""
    if inspect.iscoroutinefunction(fn):
        return await fn(*args)
    place = threads.take(name) or await threads.wait_for_place(name)
    work = threads.start(place, _guarded, fn, *args)
    try:
        result = await asyncio.shield(work)
    finally:
        threads.stop_waiting(place, work)
    return await result if inspect.isawaitable(result) else result


def _guarded(fn: Callable[..., Any], *args: Any) -> Any:
    try:
        return fn(*args)
    except (StopIteration, SystemExit) as error:
        # asyncio cannot carry the first, and would stop the loop for the second.
        raise RuntimeError(f"{name_of(fn)} raised {error!r}") from error


def name_of(fn: Any) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
