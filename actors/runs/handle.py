"""The caller's handle on a run."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Generator
from math import remainder
from typing import TYPE_CHECKING, Any, Generic, Protocol

from remit.actors.core.mailbox import on_loop
from remit.actors.core.services import Services
from remit.actors.journal.feed import Item
from remit.actors.journal.records import Ended
from remit.protocol.errors import Conflict
from remit.protocol.generics import Out
from remit.protocol.messages import Answer, Outcome, Submission
from remit.protocol.options import Pace, checked

if TYPE_CHECKING:
    from remit.protocol.events import Event


class Dispatcher(Protocol):
    """Where a system sends its runs and requests. A principal's view has one that checks each first."""

    def submit(self, submission: Submission, deps: Any, is_id_new: bool = False) -> Run: ...
    def resume(self, run_id: str, deps: Any = None) -> Run: ...
    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run: ...
    async def retry(self, run_id: str, deps: Any = None) -> Run: ...
    async def steer(self, run_id: str, text: str) -> None: ...
    async def cancel(self, run_id: str) -> Outcome | None: ...
    async def signal(self, run_id: str, name: str, data: Any, key: str | None = None) -> None: ...

    async def until_sent(self, run_id: str) -> None:
        """Return once a run that this process has just submitted is accepted or refused."""


class Run(ABC, Generic[Out]):
    """A run that has been started.

    Await it for the `Outcome`. It works from any event loop. To stop awaiting does not cancel the run.
    """

    __slots__ = ("_dispatcher", "_services", "_submitted", "id")

    def __init__(self, services: Services, dispatcher: Dispatcher, id: str, submitted: bool) -> None:
        self._services, self._dispatcher, self.id, self._submitted = services, dispatcher, id, submitted

    @property
    def started(self) -> bool:
        """Whether this handle's call started the run. It turns false if the journal proves to know the run's id."""
        return self._submitted

    @property
    @abstractmethod
    def current_owner(self) -> str:
        """The name of the actor that owns the run now."""

    @abstractmethod
    async def _outcome(self) -> Outcome: ...

    @abstractmethod
    async def _accepted(self) -> None: ...

    @abstractmethod
    def record_batches(self) -> AsyncIterator[list[Item]]:
        """The run's records as they come, stored and transient, ending with an `Ended` that has the whole outcome."""

    def ignore_events(self) -> None:
        """Nobody will call `events` on this handle, so text deltas need not be kept for it."""

    def __await__(self) -> Generator[Any, None, Outcome[Out]]:
        return self._services.bridge(self._outcome()).__await__()

    async def accepted(self) -> None:
        """Return once the request is in the journal. From then on a crash cannot lose it."""
        await self._services.bridge(self._accepted())

    @checked
    def events(self, *, every: Pace = 0) -> AsyncIterator[Event]:
        """Events from every depth, ending with `run_finished`. Any number of readers may start at any time.

        While they keep coming they are read only `every` so many seconds, and text that came meanwhile is joined.
        """
        return events_from(self._services, self.id, self.record_batches(), every)

    async def cancel(self) -> Outcome[Out]:
        """End the run. When this returns none of its tasks is running. A run that had ended keeps its outcome."""
        return await self._services.bridge(self._cancel())

    async def _cancel(self) -> Outcome:
        await self._require_own()
        return await self._dispatcher.cancel(self.id) or await self._outcome()

    async def steer(self, text: str) -> None:
        """Give the owner a message before its next model call."""
        await self._services.bridge(self._steer(text))

    async def _steer(self, text: str) -> None:
        await self._require_own()
        await self._dispatcher.steer(self.id, text)

    async def _require_own(self) -> None:
        """If the id proves to be another request's, this handle must not reach that run."""
        try:
            await self._accepted()
        except Conflict:
            raise
        except Exception:
            return  # Such a run may still be cancelled. If not, the request itself says why.


async def events_from(
    services: Services, run_id: str, batches: AsyncIterator[list[Item]], every: float
) -> AsyncIterator[Event]:
    """The batches are read on the system's loop, and the events may be read on any."""
    from remit.actors.journal.events import event_of

    async def next_batch() -> list[Item] | None:
        return await anext(batches, None)

    loop = services.loop
    while (batch := await (anext(batches, None) if on_loop(loop) else services.bridge(next_batch()))) is not None:
        for seq, record in batch:
            if (event := event_of(run_id, seq, record)) is not None:
                yield event
        if every and batch and not isinstance(batch[-1][1], Ended):
            # All readers go on at the same beats, so that the loop wakes once for many of them.
            now = asyncio.get_running_loop().time()
            await asyncio.sleep(every - remainder(now, every))
