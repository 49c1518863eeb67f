"""What one open system lends to its tasks: the event loop, threads, models and a few limits."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from remit.actors.core.mailbox import on_loop
from remit.actors.journal.pacing import Pacer
from remit.actors.models.base import Model, Settings
from remit.actors.models.pool import ModelPool
from remit.protocol.errors import Closed

T = TypeVar("T")
logger = logging.getLogger("remit")
_CLEAN_UP_SECONDS = 3.0


@dataclass(kw_only=True, eq=False, repr=False, match_args=False)
class Services:
    """`model`, `fallback` and `settings` are the defaults for agents. `shared` backs `ctx.shared`."""

    loop: asyncio.AbstractEventLoop
    pacer: Pacer
    threads: ThreadPoolExecutor
    models: ModelPool
    model: str | Model
    fallback: Sequence[str | Model]
    settings: Settings
    max_delegation_depth: int
    cancel_grace: float
    shared: dict[Hashable, Any] = field(default_factory=dict)
    parts: dict[type, Any] = field(default_factory=dict)
    """The system itself and the parts that plug into it, by class, for `ctx.find`."""
    at_end: dict[str, list[Callable[[], Awaitable[object]]]] = field(default_factory=dict)
    """What to await when a run ends for good, by the run's id."""
    opening: asyncio.Task[None] = field(init=False)
    is_open: bool = False
    closing: bool = False
    _background: set[asyncio.Task[Any]] = field(default_factory=set)

    async def opened(self) -> None:
        """Return once the store is open and the actors are up, or raise why they are not."""
        await asyncio.shield(self.opening)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something in the background until it ends or the system does."""
        # Not `create_task`, here or elsewhere in the core: an eager task factory would start it before it is set up.
        task = asyncio.Task(work, loop=self.loop)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def cancel(self, runner: asyncio.Task[Any]) -> None:
        """Cancel until it ends, since user code may swallow a cancellation. Clean-up has the time in between."""
        if runner.cancel():
            again = self.loop.call_later(self.cancel_grace + _CLEAN_UP_SECONDS, self.cancel, runner)
            runner.add_done_callback(lambda _: again.cancel())

    def bridge(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await `work` on this system's loop, from any loop."""
        if on_loop(self.loop):
            return work
        if self.loop.is_closed():
            work.close()
            raise Closed("the system has shut down. Make a new System.")
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    async def stop_background(self) -> None:
        for task in self._background:
            self.cancel(task)
        await asyncio.gather(*self._background, return_exceptions=True)

    async def close_resources(self) -> None:
        for resource in [*reversed(self.shared.values()), self.models]:
            try:
                if hasattr(resource, "aclose"):
                    await resource.aclose()
            except Exception:
                logger.exception("%r failed to close", resource)

    def stop_threads(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        # Idle threads end at once. One that is still in a tool cannot be ended, and is not waited for.
        for thread in list(self.threads._threads):
            thread.join(0.002)
