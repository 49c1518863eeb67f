"""One run while it is live in this process: its log, and all that is derived from the log."""

from __future__ import annotations

import asyncio
from collections import deque
from time import time
from typing import TYPE_CHECKING, Any, NoReturn

from remit.actors.core.budgets import Ledger, add
from remit.actors.core.history import History
from remit.actors.journal.store import Log, Record
from remit.actors.models.base import Settings
from remit.protocol.errors import JournalError, ReplayError
from remit.protocol.messages import Artifact, Failure, Outcome, Status, Submission, Transfer

if TYPE_CHECKING:
    from remit.actors.core.task import Task
    from remit.actors.runs.conversation import Conversation
    from remit.actors.runs.engine import Runtime

ROOT = "0"
TRANSIENT_EVENTS = 2_048
_new_record = tuple.__new__


class Execution:
    """A run goes through one or more attempts. Each runs the handlers from the top; `past` answers recorded steps."""

    # Most runs never touch these, and many runs may be in flight, so they start as shared defaults.
    deps: Any = None
    settings: Settings | None = None
    conversation: Conversation | None = None
    root: Task | None = None
    outcome: Outcome | None = None
    error: BaseException | None = None
    cancelling = False
    """The run was revived only to be cancelled, so it needs neither its deps nor its old definitions."""
    unsafe = False
    """Its handlers kill the process, so it is ended without a replay."""
    accepting = False
    """Answers, steering and cancellation can be written to the log now."""
    done = False
    readable = False
    """Someone holds a handle through which they could read its events."""
    halting = False
    """No new effect may start; the attempt is abandoned when the running ones end."""
    abandoned = False
    """The attempt is being torn down. How its tasks end is not recorded, since they will be replayed."""
    effects = calls = 0
    """Effects under way; and model calls, with effects whose intent is being stored."""
    depth = 0
    first_event = last_event = 0
    transfers: tuple[Transfer, ...] = ()
    steering: tuple[str, ...] = ()
    transient: deque[tuple[int, Record]] | None = None
    transient_count = 0
    recalled: set[tuple[str, str]] | None = None
    """If it is given a set, the steps that the handlers have looked up."""
    _products: dict[str, list[Record]] | None = None
    _watchers: list[asyncio.Future[None]] | None = None
    _followers: list[asyncio.Future[None]] | None = None
    _lull: asyncio.Event | None = None
    _grace: asyncio.TimerHandle | None = None
    driver: asyncio.Task[None]
    log: Log
    submission: Submission
    ledger: Ledger
    heard: dict[str, int]
    _clock_zero: float

    def __init__(self, runtime: Runtime, run_id: str) -> None:
        self.runtime, self.id = runtime, run_id
        self.owner = ""
        self.past: dict[tuple[str, str], Record] = {}
        self.charges: list[Record] = []
        self.histories: dict[str, History] = {}

    def load(self) -> None:
        """Take in the records of earlier processes."""
        self.submission = self.log.records[0].value[0]
        self.owner, self.first_event = self.submission.to, len(self.log.records)
        for record in self.log.records:
            self._absorb(record)

    def begin_attempt(self, replay: bool) -> None:
        self.halting = self.abandoned = False
        self.roll_back()
        self.histories, self.heard, self.ledger = {}, {}, Ledger(self.submission.budget, ROOT)
        self._clock_zero = self.runtime.loop.time()
        if replay:
            self.past = {(record.kind, record.step): record for record in self.log.records}
            self._clock_zero -= _active_seconds(self.log.records)
            # Charged here and not step by step, so that the total never depends on how far a replay gets.
            for call in self.charges:
                add([self.ledger], 1, call.value[3] + call.value[4], call.value[7] or 0.0)
            self.write("resumed", ROOT, self.owner, None)

    def roll_back(self) -> None:
        for history in self.histories.values():
            history.roll_back()

    def end_attempt(self) -> None:
        self.root = None
        if self._grace is not None:
            self._grace.cancel()

    def clock(self) -> float:
        """Seconds of work so far. It stands still while the run is parked or its process is dead."""
        return self.runtime.loop.time() - self._clock_zero

    def write(self, kind: str, step: str, actor: str, value: Any, digest: int = 0) -> Record:
        record = _new_record(Record, (kind, step, actor, time(), digest, value))
        try:
            self.log.append(record)
        except JournalError as error:
            self.abort(error)
        if kind in _ABSORBED:
            self._absorb(record)
        if self.runtime.observer is not None:
            self.runtime.observer(self, record)
        if self._watchers:
            self.notify()
        return record

    @property
    def is_watched(self) -> bool:
        return self.readable or self.runtime.observer is not None

    def announce(self, kind: str, step: str, actor: str, value: Any) -> None:
        """Tell readers something that is not worth storing. Only the newest of these are kept."""
        if not self.is_watched:
            return
        record = _new_record(Record, (kind, step, actor, time(), 0, value))
        if self.transient is None:
            self.transient = deque(maxlen=TRANSIENT_EVENTS)
        self.transient.append((len(self.log.records), record))
        self.transient_count += 1
        if self.runtime.observer is not None:
            self.runtime.observer(self, record)
        if self._watchers:
            self.notify()

    def recall(self, kind: str, step: str, actor: str, digest: int = 0) -> Record | None:
        """The record of this step, if it has one. The run is refused if the step was about something else."""
        record = self.past.get((kind, step))
        if self.recalled is not None:
            self.recalled.add((kind, step))
        if record is not None and (record.actor != actor or record.digest != digest):
            change = "other input" if record.actor == actor else f"{actor!r}"
            self.diverged(f"step {step} was recorded for {record.actor!r} and is now asked for with {change}")
            raise asyncio.CancelledError
        return record

    def diverged(self, how: str) -> None:
        self.abort(
            ReplayError(
                f"run {self.id} cannot be resumed: {how}. Restore the code, or cancel the run. "
                "A handler must take time, randomness and outside data through ctx.step or ctx.record."
            )
        )

    def once(self, kind: str, step: str, actor: str, value: Any) -> Any:
        """Record `value`, unless the step has a record already; give the recorded one."""
        return (self.past.get((kind, step)) or self.write(kind, step, actor, value)).value

    def keep(self, step: str, actor: str, kind: str, content: Any, summary: str) -> None:
        """Publish what the runtime withheld from a model. No role has to allow that."""
        artifact = Artifact(id=f"{self.id}:{step}", kind=kind, author=actor, summary=summary, content=content)
        self.once("artifact", step, actor, [artifact, False])

    async def flush(self) -> None:
        try:
            await self.log.flush()
        except JournalError as error:
            self.give_up(error)

    def give_up(self, error: BaseException) -> NoReturn:
        self.abort(error)
        raise asyncio.CancelledError

    def abort(self, error: BaseException) -> None:
        """End the attempt and raise `error` to the caller. No handler sees it, and the run stays resumable."""
        self.error = self.error or error
        self._abandon()

    def interrupt(self, grace: float) -> None:
        """End the attempt at a point from which it can be replayed, giving running effects `grace` seconds."""
        if not self.halting:
            self.halting = True
            self._grace = self.runtime.loop.call_later(grace, self._abandon) if self.effects else None
        if not self.effects or not grace:
            self._abandon()

    def effect_ended(self) -> None:
        self.effects -= 1
        if self.halting and not self.effects:
            self._abandon()
        self._note_lull()

    def call_ended(self) -> None:
        self.calls -= 1
        self._note_lull()

    def _note_lull(self) -> None:
        if self._lull is not None and not (self.calls or self.effects):
            self._lull.set()

    async def lull(self) -> None:
        """Wait until nothing is under way, or an answer comes."""
        self._lull = self._lull or asyncio.Event()
        self._lull.clear()
        await self._lull.wait()

    def _abandon(self) -> None:
        self.halting = self.abandoned = True
        if self.root is not None:
            self.root.stop("cancelled", Failure(kind="interrupted", message="interrupted"))

    def stop(self, status: Status, failure: Failure) -> None:
        """End the run for good, whether or not an attempt is under way."""
        if self.root is not None and self.root.status is None and not self.abandoned:
            self.root.stop(status, failure)
        elif ("stopped", ROOT) not in self.past:
            self.write("stopped", ROOT, self.submission.to, [status, failure])

    def finish_abandoned_tasks(self, under: str, status: Status, failure: Failure | None) -> None:
        """Give an end to tasks that waited or were interrupted, and that will now never be replayed."""
        finished = set()
        for record in self.log.records[::-1]:
            if record.kind == "finished":
                finished.add(record.step)
            elif record.kind == "opened" and record.step not in finished and record.step.startswith(under):
                self.write("finished", record.step, record.actor, [status, failure])

    def history(self, key: str) -> History:
        """The history under this key: the conversation's, unless the key starts with `~` or there is none."""
        if (history := self.histories.get(key)) is None:
            history = self.conversation.history(key) if self.conversation and key[0] != "~" else History()
            self.histories[key] = history
        return history

    def products(self, path: str) -> list[Record]:
        """The artifacts and caveats recorded at or below `path`."""
        return self._products.get(path, []) if self._products else []

    def _absorb(self, record: Record) -> None:
        kind = record.kind
        if kind == "model":
            self.charges.append(record)
        elif kind == "owner" and record.value[2]:
            self.owner, transfer, _, self.depth = record.value
            self.transfers += (transfer,) if transfer else ()
        elif kind == "steer":
            self.steering += (record.value,)
        elif kind in ("question", "answer", "stopped", "artifact"):
            self.past[kind, record.step] = record
            if kind == "answer" and self._lull is not None:
                self._lull.set()
        if kind in ("artifact", "caveat"):
            products = self._products = self._products or {}
            path = record.step
            while path:
                products.setdefault(path, []).append(record)
                path = path.rpartition(".")[0]

    def changed(self) -> asyncio.Future[None]:
        """Resolves at the next record, or the next change of `accepting` or `done`."""
        self._watchers = self._pending(self._watchers)
        return self._watchers[-1]

    def ended(self) -> asyncio.Future[None]:
        self._followers = self._pending(self._followers)
        if self.done:
            self._followers[-1].set_result(None)
        return self._followers[-1]

    def _pending(self, futures: list[asyncio.Future[None]] | None) -> list[asyncio.Future[None]]:
        return [*(future for future in futures or () if not future.done()), self.runtime.loop.create_future()]

    def notify(self) -> None:
        waking, self._watchers = self._watchers or [], None
        if self.done and self._followers:
            waking, self._followers = waking + self._followers, None
        for future in waking:
            if not future.done():
                future.set_result(None)

    async def result(self) -> Outcome:
        if not self.done:
            await self.ended()
        if self.outcome is None:
            raise self.error or RuntimeError(f"run {self.id} ended without an outcome")
        return self.outcome


_ABSORBED = frozenset({"model", "owner", "steer", "question", "answer", "stopped", "artifact", "caveat"})
_FROM_OUTSIDE = frozenset({"submitted", "answer", "stopped", "steer", "allowance", "dead_letter"})


def _active_seconds(records: list[Record]) -> float:
    seconds, last = 0.0, None
    for record in records:
        if record.kind not in _FROM_OUTSIDE:
            if last is not None and record.kind != "resumed":
                seconds += max(0.0, record.time - last)
            last = None if record.kind == "parked" else record.time
    return seconds
