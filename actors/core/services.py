"""What one open system lends to its tasks: the event loop, threads, models and a few limits."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from time import time
from typing import Any, TypeVar

from remit.actors.core.budgets import Ledger
from remit.actors.core.mailbox import on_loop
from remit.actors.core.thread_pool import ThreadPool
from remit.actors.journal import forks
from remit.actors.journal.pacing import Pacer
from remit.actors.models.base import Model, Settings
from remit.actors.models.pool import ModelPool
from remit.protocol.errors import Closed
from remit.protocol.messages import Submission

T = TypeVar("T")
logger = logging.getLogger("remit")
_CLEAN_UP_SECONDS = 3.0


class Services:
    """`model`, `fallback` and `settings` are the defaults for agents. `shared` backs `ctx.shared`."""

    opening: asyncio.Task[None]
    wake_at: Callable[[str, float], None]
    """Has the run with this id looked at again at this time, in seconds since the epoch."""
    start_run: Callable[[Submission, Any], Awaitable[object]]
    """Submits a run for another run, given that one's deps. It returns once the run is accepted."""
    definitions: Mapping[str, Any]
    renamed: Mapping[str, str]
    """Today's name for each former name of an actor."""
    in_place_of_effects: Callable[[Any, Sequence[Any]], Awaitable[Any]] | None = None
    """If set, no effect is entered. This is awaited in its place, with the `Effect` and the arguments of its code."""
    ledger: Ledger | None = None
    """If set, it stands above the ledger of every run."""
    time_skipped = 0.0
    """How many seconds a test has moved the clock on."""

    def __init__(
        self,
        *,
        threads: ThreadPool,
        models: ModelPool,
        model: str | Model,
        fallback: Sequence[str | Model],
        settings: Settings,
        max_delegation_depth: int,
        cancel_grace: float,
    ) -> None:
        self.loop, self.threads = asyncio.get_running_loop(), threads
        self.pacer = Pacer(self.loop)
        self.clock: Callable[[], float] = time
        self.models, self.model, self.fallback, self.settings = models, model, fallback, settings
        self.max_delegation_depth, self.cancel_grace = max_delegation_depth, cancel_grace
        self.shared: dict[Hashable, Any] = {}
        self.parts: dict[type, Any] = {}
        """The system itself and the parts that plug into it, by class, for `ctx.find`."""
        self.at_end: dict[str, list[Callable[[], Awaitable[object]]]] = {}
        """What to await when a run ends for good, by the run's id."""
        self.is_open = self.closing = False
        self._background: set[asyncio.Task[Any]] = set()
        forks.note_open(self)

    def now(self) -> float:
        """The time by which timers end and approvals expire."""
        return self.clock() + self.time_skipped

    async def opened(self) -> None:
        """Return once the store is open and the actors are up, or raise why they are not."""
        await asyncio.shield(self.opening)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something in the background until it ends or the system does."""
        # Not `create_task`, here or elsewhere in the core: an eager task factory would start it before it is set up.
        return self.adopt(asyncio.Task(work, loop=self.loop))

    def adopt(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        """Like `spawn`, for a task that has been made already."""
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def cancel(self, runner: asyncio.Task[Any]) -> None:
        """Cancel until it ends, since user code may swallow a cancellation. Clean-up has the time in between."""
        if runner.cancel():
            # Even once cancelled, a timer keeps its context variables, and through them all of a run.
            seconds = self.cancel_grace + _CLEAN_UP_SECONDS
            again = self.loop.call_later(seconds, self.cancel, runner, context=contextvars.Context())
            runner.add_done_callback(lambda _: again.cancel())

    def bridge(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await `work` on this system's loop, from any loop."""
        if on_loop(self.loop):
            return work
        if self.loop.is_closed() or self.loop in forks.inherited_loops:
            work.close()
            forks.refuse_if_inherited(self.loop)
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
        self.threads.close()
        forks.note_closed(self)
