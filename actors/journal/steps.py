"""The step log: the one way in which a run's handlers read its past and add to it.

Everything that must not happen twice is a step with an id: a contract, a model call, an effect, a question, a value,
the order of a race. Its code calls `StepLog.step`, which gives what was recorded at that id, or refuses the run if
that was something else. If nothing was recorded, the code does the step and writes its records through the `Step`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from time import time
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar

from remit.actors.journal import records as r
from remit.actors.journal.feed import EventFeed
from remit.actors.journal.fingerprints import Fingerprint, fingerprint_of, fits
from remit.actors.journal.records import Record
from remit.actors.journal.store import Log
from remit.actors.journal.summary import RunSummary, paths_above
from remit.protocol.errors import JournalError, ReplayError

R = TypeVar("R", bound=Record)
Fields = ParamSpec("Fields")
_NOTHING: Any = {}


class Step:
    """One step of a run. `records` is what the log has about it from before; for a new step it is empty."""

    __slots__ = ("_log", "actor", "fingerprint", "id", "records", "sort")

    def __init__(self, log: StepLog, sort: str, id: str, actor: str, fingerprint: Fingerprint | None) -> None:
        self._log, self.sort, self.id, self.actor, self.fingerprint = log, sort, id, actor, fingerprint
        self.records: Sequence[Record] = ()

    def last(self, kind: type[R]) -> R | None:
        """The newest of its records of this kind."""
        for record in reversed(self.records):
            if isinstance(record, kind):
                return record
        return None

    def write(
        self, kind: Callable[Concatenate[str, str, float, Fields], R], *fields: Fields.args, **named: Fields.kwargs
    ) -> R:
        """Add a record about this step. Raises `CodecError`, and adds nothing, if it cannot be stored."""
        record = kind(self.id, self.actor, time(), *fields, **named)
        self._log.write(record)
        if type(self.records) is list:
            self.records.append(record)
        return record

    def once(
        self, kind: Callable[Concatenate[str, str, float, Fields], R], *fields: Fields.args, **named: Fields.kwargs
    ) -> R:
        """For a step of one record: the recorded one, or else this one, which is then written."""
        return self.records[0] if self.records else self.write(kind, *fields, **named)  # type: ignore[return-value]


class LogUser(Protocol):
    """The attempt that a step log serves."""

    def abort(self, error: BaseException) -> None:
        """The attempt cannot go on. Its handlers are not to see the error."""

    def drop(self) -> None:
        """A handler has written while the log was sealed."""

    def call_driver(self) -> None:
        """The replay has now asked for every recorded step."""


class StepLog:
    """The log of one run, for one attempt at running its handlers."""

    is_replay = False
    # Only a replay has a past, so these start as shared defaults.
    _steps: dict[str, Step] = _NOTHING
    _highest_number: dict[str, int] = _NOTHING
    _model_records: dict[str, list[Record]] = _NOTHING
    unvisited: set[str] | frozenset[str] = frozenset()
    """The numbered steps and questions that the replay has not asked for yet."""
    _held: list[Record] | None = None
    _is_sealed = False
    _failure: JournalError | None = None

    def __init__(self, stored: Log, feed: EventFeed, user: LogUser) -> None:
        self.stored, self.feed, self._user = stored, feed, user
        self.summary = RunSummary(stored.records)

    def step(self, sort: str, id: str, actor: str, inputs: Any = None, *, keyed: bool = False) -> Step:
        """The step at `id`. The run is refused if that was recorded as another sort, for another actor or other inputs.

        `inputs` are what the user's code decided, and never Remit's own wording. A `keyed` step has an id that this
        attempt may ask for again, and then gives what this attempt wrote.
        """
        today = None if inputs is None else fingerprint_of(inputs)
        step = self._steps.get(id)
        if step is None:
            step = Step(self, sort, id, actor, today)
            if keyed:
                self._index(step)
            return step
        asked = f"step {id}, {sort} for {actor!r}, is now asked for"
        if step.sort != sort:
            self.refuse(f"{asked}, where {step.sort} of {step.actor!r} was recorded")
        if step.actor != actor and step.records:
            self.refuse(f"step {id} was recorded for {step.actor!r} and is now asked for with {actor!r}")
        if not _fits(step, today, inputs):
            self.refuse(f"step {id} was recorded for {actor!r} and is now asked for with other input")
        step.actor, step.fingerprint = actor, today
        if id in self.unvisited:
            self.unvisited.remove(id)  # type: ignore[union-attr]
            if not self.unvisited:
                self._user.call_driver()
        return step

    def has_other_inputs(self, id: str, inputs: Any) -> bool:
        """Whether `step` would refuse these inputs. Only code that need not repeat itself has a use for this."""
        return id in self._steps and not _fits(self._steps[id], fingerprint_of(inputs), inputs)

    def left_out(self, path: str, count: int) -> str | None:
        """Call when the code under `path` has ended, having numbered `count` steps. Names a recorded one beyond."""
        highest = self._highest_number.get(path, 0)
        if highest <= count:
            return None
        ids = (f"{path}.{number}" for number in range(count + 1, highest + 1))
        step = next(self._steps[id] for id in ids if id in self._steps)
        return f"step {step.id}, {step.sort} of {step.actor!r}, was recorded and is now left out"

    def has_steps_under(self, path: str) -> bool:
        return path in self._highest_number

    def steps_under(self, path: str) -> Iterator[Step]:
        """The recorded steps below `path`, oldest first. It goes through all steps, so it is for rare cases."""
        return (step for id, step in list(self._steps.items()) if id.startswith(f"{path}.") or not path)

    def model_records_under(self, path: str) -> Sequence[Record]:
        """What earlier attempts recorded about the model calls below `path`."""
        return self._model_records.get(path, ())

    def refuse(self, how: str) -> NoReturn:
        self._user.abort(self.refusal(how))
        raise asyncio.CancelledError

    def refusal(self, how: str) -> ReplayError:
        return ReplayError(
            f"run {self.summary.submission.run_id} cannot be resumed: {how}. Restore the code, or cancel the run. "
            "A handler must take time, randomness and outside data through ctx.step or ctx.record."
        )

    # Writing.

    def write(self, record: Record) -> None:
        """Add a record on behalf of the handlers."""
        if self._held is not None:
            self.stored.check(record)
            self._held.append(record)
            self.summary.take(record)
        elif self._is_sealed:
            self._user.drop()
        else:
            self.append(record)

    def append(self, record: Record) -> None:
        """Add a record at once, whatever the handlers may do now."""
        self._store(record)
        self.summary.take(record)

    def _store(self, record: Record) -> None:
        try:
            self.stored.append(record)
        except JournalError as error:
            self._failure = error
            self._user.abort(error)
        if self.feed.waiters:
            self.feed.notify()

    def announce(self, record: Record) -> None:
        """Tell readers something that is not worth storing."""
        if self.feed.is_watched:
            self.feed.announce(record, len(self.stored.records))

    async def flush(self) -> None:
        """Return once all that was written is durable. If it cannot be, the caller is cancelled with its attempt."""
        try:
            await self.stored.flush()
        except JournalError as error:
            self._failure = error
            self._user.abort(error)
        if self._failure is not None:
            raise asyncio.CancelledError

    # The driver of the run says when the handlers may write.

    def read_past(self) -> None:
        """Get ready to answer `step` from the records of earlier attempts."""
        self.is_replay, self._steps, self._highest_number, self._model_records = True, {}, {}, {}
        self.unvisited = unvisited = set()
        for record in self.stored.records:
            if record.sort is None:
                continue
            step = self._steps.get(record.step)
            if step is None or not step.records:
                fingerprint = getattr(record, "fingerprint", None)
                step = self._index(Step(self, record.sort, record.step, record.actor, fingerprint))
                if self._note_number(step) or record.sort == r.QUESTION:
                    unvisited.add(step.id)
            step.records.append(record)  # type: ignore[attr-defined]
            if record.sort == r.MODEL_CALL:
                for path in paths_above(record.step.rpartition(".")[0]):
                    self._model_records.setdefault(path, []).append(record)

    def _index(self, step: Step) -> Step:
        if self._steps is _NOTHING:
            self._steps = {}
        self._steps[step.id], step.records = step, []
        return step

    def _note_number(self, step: Step) -> bool:
        """Note how far the numbering went in each scope above the step. Says whether the step itself is numbered."""
        parent, _, last = step.id.rpartition(".")
        is_numbered = last.isdigit()
        if parent and parent not in self._steps:
            # Branches have no record of their own, and nor has a tool call that still waits for approval.
            sort = r.BRANCHES if is_numbered or step.sort == r.FINISHING_ORDER else None
            if sort is None and step.sort == r.QUESTION and last == "a":
                sort = r.EFFECT
            if sort is not None:
                self._note_number(self._index(Step(self, sort, parent, step.actor, None)))
        if parent and is_numbered and int(last) > self._highest_number.get(parent, 0):
            self._highest_number[parent] = int(last)
        return is_numbered

    def hold_writes(self) -> None:
        """Keep what the handlers write in memory, so that a replay that is refused changes nothing."""
        self._held = []

    def release_writes(self) -> None:
        held, self._held = self._held or (), None
        for record in held:
            self._store(record)

    def seal(self) -> None:
        """The log is being given up, so the handlers may write nothing."""
        self._is_sealed = True

    def unseal(self) -> None:
        self._is_sealed = False


def _fits(step: Step, today: bytes | None, inputs: Any) -> bool:
    return step.fingerprint is None or today is None or fits(step.fingerprint, today, inputs)
