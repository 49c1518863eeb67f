"""The handle on a run that may not be submitted or joined until something has been checked."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from time import time
from typing import Any

from remit.actors.core.services import Services
from remit.actors.journal.feed import Item, seq_at
from remit.actors.journal.records import ROOT, Ended
from remit.actors.runs.handle import Dispatcher, Run
from remit.protocol.errors import Closed
from remit.protocol.messages import Outcome


class DeferredRun(Run):
    """`check` gives the real handle, or the outcome of a run that never started. Until then it reaches no run.

    With `if_cancelled`, cancelling stops the check, and gives that outcome.
    """

    __slots__ = ("_checking", "_helpers", "_if_cancelled", "_ignores_events", "_result")

    def __init__(
        self,
        services: Services,
        dispatcher: Dispatcher,
        id: str,
        check: Coroutine[Any, Any, Run | Outcome],
        submitted: bool,
        if_cancelled: Callable[[], Outcome] | None = None,
    ) -> None:
        super().__init__(services, dispatcher, id, submitted)
        self._result: Run | Outcome | Exception | None = None
        self._ignores_events, self._if_cancelled = False, if_cancelled
        self._helpers: tuple[asyncio.Task[Any], ...] = ()
        self._checking = services.spawn(self._check(check))
        self._checking.add_done_callback(lambda _: check.close())

    def when_checked(self, callback: Callable[[], object]) -> None:
        self._checking.add_done_callback(lambda _: callback())

    def take_over(self, helper: asyncio.Task[Any]) -> None:
        """A task that the check is to await. It is stopped even if the check is cancelled before it has begun."""
        self._helpers += (self._services.adopt(helper),)
        self.when_checked(lambda: self._services.cancel(helper))

    async def until_checked(self) -> None:
        """It returns after the callbacks of `when_checked`."""
        checked: asyncio.Future[None] = self._services.loop.create_future()
        self.when_checked(lambda: None if checked.done() else checked.set_result(None))
        await checked

    async def _check(self, check: Coroutine[Any, Any, Run | Outcome]) -> None:
        try:
            self._result = await check
        except Exception as error:
            self._result = error
        if self._ignores_events:
            self.ignore_events()

    async def _checked(self) -> Run | Outcome:
        if not self._checking.done():
            await self.until_checked()
        if isinstance(self._result, Run | Outcome):
            return self._result
        raise self._result or Closed(f"the system shut down before run {self.id} was accepted. Send it again.")

    @property
    def started(self) -> bool:
        return self._result.started if isinstance(self._result, Run) else self._result is None and self._submitted

    @property
    def current_owner(self) -> str:
        return (self._result.current_owner or "") if isinstance(self._result, Run | Outcome) else ""

    def ignore_events(self) -> None:
        self._ignores_events = True
        if isinstance(self._result, Run):
            self._result.ignore_events()

    async def _outcome(self) -> Outcome:
        return await run if isinstance(run := await self._checked(), Run) else run

    async def _accepted(self) -> None:
        if isinstance(run := await self._checked(), Run):
            await run.accepted()

    async def _cancel(self) -> Outcome:
        if self._if_cancelled is not None and not self._checking.done():
            self._result = self._if_cancelled()
            self._services.cancel(self._checking)
            await asyncio.shield(asyncio.gather(self._checking, *self._helpers, return_exceptions=True))
        return await run.cancel() if isinstance(run := await self._checked(), Run) else run

    async def _steer(self, text: str) -> None:
        if not isinstance(run := await self._checked(), Run):
            raise Closed(f"run {self.id} has ended and cannot be steered. Send a new message.")
        await run.steer(text)

    async def record_batches(self) -> AsyncIterator[list[Item]]:
        if isinstance(run := await self._checked(), Run):
            async for batch in run.record_batches():
                yield batch
        else:
            yield [(seq_at(1), Ended(ROOT, run.actor, time(), run))]
