"""The caller's handle on a run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Generator
from itertools import islice
from time import time
from typing import TYPE_CHECKING, Any, Generic

from remit.actors.journal.store import Record
from remit.protocol.errors import DefinitionError
from remit.protocol.generics import Out
from remit.protocol.messages import Outcome

if TYPE_CHECKING:
    from remit.actors.core.run_state import Execution
    from remit.actors.runs.engine import Runtime
    from remit.protocol.events import Event


class Run(ABC, Generic[Out]):
    """Await it for the `Outcome`. It works from any event loop. To stop awaiting does not cancel the run."""

    __slots__ = ("_runtime", "id", "started")

    def __init__(self, runtime: Runtime, id: str, started: bool) -> None:
        self._runtime, self.id = runtime, id
        self.started = started
        """Whether this handle's call submitted the run, rather than joining one."""

    @property
    @abstractmethod
    def current_owner(self) -> str: ...

    @abstractmethod
    async def _outcome(self) -> Outcome: ...

    @abstractmethod
    async def _accepted(self) -> None: ...

    @abstractmethod
    def _batches(self) -> AsyncIterator[list[Record]]:
        """The run's records as they come, stored and transient, ending with `parked` or `ended`."""

    def ignore_events(self) -> None:
        """Nobody will call `events` on this handle, so text deltas need not be kept for it."""

    def __await__(self) -> Generator[Any, None, Outcome[Out]]:
        return self._runtime.bridge(self._outcome()).__await__()

    async def accepted(self) -> None:
        """Return once the request is in the journal. From then on a crash cannot lose it."""
        await self._runtime.bridge(self._accepted())

    async def events(self) -> AsyncIterator[Event]:
        """Events from every depth, ending with `run_finished`. Any number of readers may start at any time."""
        from remit.actors.journal.records import event_of

        batches = self._batches()

        async def next_batch() -> list[Record] | None:
            return await anext(batches, None)

        while (batch := await self._runtime.bridge(next_batch())) is not None:
            for record in batch:
                if (event := event_of(self.id, record)) is not None:
                    yield event

    async def cancel(self) -> Outcome[Out]:
        """End the run. When this returns none of its tasks is running. A run that had ended keeps its outcome."""
        return await self._runtime.bridge(self._cancel())

    async def _cancel(self) -> Outcome:
        return await self._runtime.engine.cancel(self.id) or await self._outcome()

    async def steer(self, text: str) -> None:
        """Give the owner a message before its next model call."""
        if not text.strip():
            raise DefinitionError("there is nothing to steer with: the text is empty")
        await self._runtime.bridge(self._runtime.engine.steer(self.id, text))


class LocalRun(Run):
    __slots__ = ("_run", "_since", "_submitted")

    def __init__(self, run: Execution, started: bool, since: int | None = None) -> None:
        super().__init__(run.runtime, run.id, started)
        self._run, self._since, run.readable = run, since, True

    def ignore_events(self) -> None:
        self._run.readable = not self.started

    @property
    def started(self) -> bool:
        """Turns false if the journal proves to know the run's id."""
        return self._submitted and not self._run.first_event

    @started.setter
    def started(self, submitted: bool) -> None:
        self._submitted = submitted

    @property
    def current_owner(self) -> str:
        return self._run.owner

    def _outcome(self) -> Any:
        return self._run.result()

    async def _cancel(self) -> Outcome:
        if self._run.outcome is None or self._run.outcome.status == "waiting":
            self._run.outcome = await super()._cancel()
        return self._run.outcome

    async def _accepted(self) -> None:
        run = self._run
        while not run.accepting and not run.done:
            await run.changed()
        await (run.result() if run.done else run.log.flush())

    async def _batches(self) -> AsyncIterator[list[Record]]:
        run = self._run
        await self._accepted()
        records, position, passed = run.log.records, run.first_event if self._since is None else self._since, 0
        while True:
            done, batch = run.done, []
            missed = run.transient_count - passed
            passed, kept = run.transient_count, list(islice(reversed(run.transient or ()), missed))
            if missed > len(kept):
                batch.append(Record("dropped", "0", run.owner, time(), 0, missed - len(kept)))
            # A later attempt may be appending to the same list in memory; it has a handle of its own.
            end = run.last_event if done else len(records)
            for before, record in reversed(kept):
                batch += [*records[position:before], record]
                position = max(position, before)
            batch += records[position:end]
            position = max(position, end)
            if batch := [record for record in batch if record.kind not in ("parked", "ended")]:
                # Nothing is reported before it is on disk.
                if run.accepting:
                    await run.log.flush()
                else:
                    await run.result()
                yield batch
            elif not done:
                await run.changed()
            if done:
                outcome = await run.result()
                yield [Record("ended", "0", run.owner, time(), 0, outcome)]
                return
