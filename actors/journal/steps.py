"""The step log: the one way in which a run's handlers read its past and add to it.

Everything that must not happen twice is a step with an id: a contract, a model call, an effect, a question, a value,
the order of a race. Its code calls `StepLog.step`, which gives what was recorded at that id, or refuses the run if
that was something else. If nothing was recorded, the code does the step and writes its records through the `Step`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import time
from typing import Any, NoReturn, Protocol, TypeVar, TypeVarTuple

from remit.actors.journal import records as r
from remit.actors.journal.feed import EventFeed
from remit.actors.journal.fingerprints import Fingerprint, fingerprint_of, fits
from remit.actors.journal.past import Past
from remit.actors.journal.records import Record
from remit.actors.journal.step_names import aside, change, name_in, name_of
from remit.actors.journal.store import Log
from remit.actors.journal.summary import SUMMED, RunSummary
from remit.protocol.errors import JournalError, ReplayError

R = TypeVar("R", bound=Record)
Fields = TypeVarTuple("Fields")
_NEW: list[Record] = []
"""The records of every step that its log does not keep. It stays empty."""
_RESTORE = (
    "Restore the code, put a workflow's change behind ctx.patched, or cancel the run. "
    "A handler must take time, randomness and outside data through ctx.step or ctx.record."
)


def if_gone(name: str) -> str:
    """The way out for a run that needs an actor which is no longer there."""
    return f"If it was renamed, give it was={name!r}. If not, put it back until the run has ended, or cancel the run."


class Step:
    """One step of a run. `records` is what the log has about it from before; for a new step it is empty."""

    __slots__ = ("_log", "actor", "fingerprint", "id", "records", "sort")

    def __init__(self, log: StepLog, sort: str, id: str, actor: str, fingerprint: Fingerprint | None) -> None:
        self.sort = sort
        self.id = id
        self.actor = actor
        self.fingerprint = fingerprint
        self.records = _NEW
        self._log = log

    def last(self, kind: type[R]) -> R | None:
        """The newest of its records of this kind."""
        found = None
        for record in self.records:
            if type(record) is kind:
                found = record
        return found

    def write(self, kind: Callable[[str, str, float, *Fields], R], *fields: *Fields) -> R:
        """Make a record about this step, and add it. The steps of every turn make their own, which is quicker."""
        return self.add(kind(self.id, self.actor, time(), *fields))

    def add(self, record: R) -> R:
        """Raises `CodecError`, and adds nothing, if the record cannot be stored."""
        log = self._log
        if log._held is not None:
            log.stored.check(record)
            log._held.append(record)
        elif log._is_sealed:
            log._user.drop()
            return record
        else:
            try:
                log.stored.append(record)
            except JournalError as error:
                log._fail(error)
            if log.feed.waiters:
                log.feed.notify()
        if type(record) in SUMMED:
            SUMMED[type(record)](log.summary, record)
        if self.records is not _NEW:
            self.records.append(record)
        return record

    def once(self, kind: Callable[[str, str, float, *Fields], R], *fields: *Fields) -> R:
        """For a step of one record: the recorded one, or else this one, which is then written."""
        return self.records[0] if self.records else self.write(kind, *fields)  # type: ignore[return-value]


_NO_PAST: Past[Step] = Past((), Step)  # type: ignore[arg-type]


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

    __slots__ = (
        "_failure",
        "_held",
        "_is_sealed",
        "_last_digest",
        "_last_text",
        "_past",
        "_renamed",
        "_steps",
        "_user",
        "feed",
        "is_replay",
        "stored",
        "summary",
    )

    def __init__(self, stored: Log, feed: EventFeed, user: LogUser, renamed: Mapping[str, str]) -> None:
        self.stored, self.feed, self._user, self._renamed = stored, feed, user, renamed
        self.summary = RunSummary(self._under_new_names() if renamed else stored.records)
        if renamed and (owner := RunSummary(stored.records).owner) in renamed:
            self.summary.owner_as_stored = owner
        self.is_replay = self._is_sealed = False
        self._held: list[Record] | None = None
        self._failure: JournalError | None = None
        self._last_text: str | None = None
        self._last_digest = b""
        # Only a replay has a past. Until a step is kept, all logs share one empty dict of steps.
        self._past, self._steps = _NO_PAST, _NO_PAST.steps

    def _under_new_names(self) -> list[Record]:
        from remit.actors.journal.renaming import under_new_names

        return [under_new_names(record, self._renamed) for record in self.stored.records]

    def step(self, sort: str, id: str, actor: str, inputs: Any = None, *, keyed: bool = False) -> Step:
        """The step at `id`. The run is refused if that was recorded as another sort, for another actor or other inputs.

        `inputs` are what the user's code decided, and never Remit's own wording. A `keyed` step has an id that this
        attempt may ask for again, and then gives what this attempt wrote.
        """
        today = None if inputs is None else self._fingerprint_of(inputs)
        if self.is_replay and id in self._past.keyed_questions_before and (passed_over := self._passed_over(id)):
            self.refuse(passed_over)
        if id not in self._steps:
            step = Step(self, sort, id, actor, today)
            return self._keep(step) if keyed else step
        step = self._steps[id]
        if step.sort != sort:
            if self._past.was_given_up(id):
                raise asyncio.CancelledError  # It has got further than it did then, and this is where clean-up began.
            asked = f"step {id}, {sort} for {actor!r}{aside(name_in(sort, inputs))}, is now asked for"
            self.refuse(f"{asked}, where {step.sort} of {step.actor!r}{aside(name_of(step.records))} was recorded")
        if step.actor != actor and step.records and step.actor != (actor := self._renamed.get(actor, actor)):
            how = f"step {id} was recorded for {step.actor!r} and is now asked for with {actor!r}"
            self.refuse(how, f"If that is its new name, give it was={step.actor!r}. {_RESTORE}")
        if today is not None and not _fits(step, today, inputs):
            how = f"step {id} was recorded for {actor!r} and is now asked for with other input"
            self.refuse(how + change(name_of(step.records), name_in(sort, inputs)))
        step.actor, step.fingerprint = actor, today
        if id in (unvisited := self._past.unvisited):
            unvisited.remove(id)
            if not unvisited:
                self._user.call_driver()
        return step

    def _fingerprint_of(self, inputs: Any) -> bytes:
        """That of the last text is kept, since a fan-out sends one goal many times, and that may be long."""
        if type(inputs) is not str:
            return fingerprint_of(inputs)
        if inputs is not self._last_text:
            self._last_text, self._last_digest = inputs, fingerprint_of(inputs)
        return self._last_digest

    def _keep(self, step: Step) -> Step:
        if self._steps is _NO_PAST.steps:
            self._steps = {}
        self._steps[step.id], step.records = step, []
        return step

    def free_id(self, sort: str, id: str, actor: str, inputs: Any) -> str:
        """For code that need not repeat itself: `id`, or one beside it if `step` would refuse this there."""
        today, candidate, number = None if inputs is None else fingerprint_of(inputs), id, 1
        while step := self._steps.get(candidate):
            if step.sort == sort and (step.actor == actor or not step.records) and _fits(step, today, inputs):
                break
            number += 1
            candidate = f"{id}-{number}"
        return candidate

    # What a replay leaves out. Each gives the reason for a refusal, if there is one.

    def left_out(self, path: str, count: int) -> str | None:
        """Call when the code under `path` has ended, having numbered `count` steps."""
        highest = self._past.highest_number.get(path, 0)
        return self._first_beyond(path, count, highest) or self._passed_over(f"{path}.{count + 1}")

    def left_out_before(self, question: str, count: int) -> str | None:
        """Call before an open question is awaited in a scope that has numbered `count` steps."""
        if question not in self.summary.open_questions:
            return None
        return self._first_beyond(question.rpartition(".")[0], count, self._past.number_before.get(question, 0))

    def _first_beyond(self, path: str, count: int, highest: int) -> str | None:
        for number in range(count + 1, highest + 1):
            # A caveat stays in the outcome, whether or not it is asked for.
            if (step := self._steps.get(f"{path}.{number}")) and step.sort != r.CAVEAT:
                what = f"{step.sort} of {step.actor!r}{aside(name_of(step.records))}"
                return f"step {step.id}, {what}, was recorded and is now left out"
        return None

    def require_asked(self, path: str, *parts: str) -> None:
        """Call when the hooks under `path` whose keys begin with these `parts` have let work go on, or are gone."""
        places = tuple(f"{path}.{part}" for part in parts)
        if passed_over := self._first_unasked([q for q in self.questions_under(path) if q.step.startswith(places)]):
            self.refuse(passed_over)

    def _passed_over(self, id: str) -> str | None:
        """Leaving out a keyed step moves no other, so only a question among those before `id` can be missed."""
        return self._first_unasked(self._past.keyed_questions_before.get(id, ()))

    def _first_unasked(self, questions: Sequence[r.Asked]) -> str | None:
        """A question may be left out only if it was agreed to, or dropped."""
        for asked in questions:
            is_binding = asked.step in self.summary.open_questions or self.summary.is_denied(asked.step)
            if is_binding and asked.step in self._past.unvisited:
                return f"step {asked.step}, a question of {asked.actor!r}, was recorded and is now left out"
        return None

    # What earlier attempts recorded below a path.

    @property
    def unvisited(self) -> int:
        """How many numbered steps and questions the replay has not asked for yet."""
        return len(self._past.unvisited)

    def recorded(self, id: str) -> Step | None:
        """The step at `id`, of whatever sort, if there is one. Looking at it is not asking for it."""
        return self._steps.get(id)

    def has_asked_for(self, question: str) -> bool:
        """Whether this attempt has come to the question with this id before."""
        return question in self._steps and question not in self._past.unvisited

    def fits(self, id: str, inputs: Any) -> bool:
        """Whether there is a step at `id`, and it was recorded with these inputs."""
        return id in self._steps and _fits(self._steps[id], None if inputs is None else fingerprint_of(inputs), inputs)

    def highest_number(self, path: str) -> int:
        """How far the numbering went under `path`."""
        return self._past.highest_number.get(path, 0)

    def goes_past(self, path: str, count: int) -> bool:
        """Whether the code under `path`, having numbered `count` steps, is yet to come to a recorded one."""
        past = self._past
        if past.highest_number.get(path, 0) > count:
            return True
        return any(each.step in past.unvisited for each in past.keyed_questions_before.get(f"{path}.{count + 1}", ()))

    def contracts_of(self, task: str) -> Sequence[Step]:
        """Those that the task's handler sent, itself or in its branches. Retries are not among them."""
        return self._past.contracts_of.get(task, ())

    def was_taken(self, branch: str) -> bool:
        """Whether the branch with this path had finished, and was taken from its group."""
        return branch in self._past.taken

    def has_parts(self, id: str) -> bool:
        """Whether a step that is not numbered lies just under this one."""
        return id in self._past.with_parts

    def has_hook_steps(self, id: str) -> bool:
        return id in self._past.hooked

    def step_noted_by(self, path: str, site: int) -> str | None:
        return self._past.noted_by.get((path, site))

    def has_steps_under(self, path: str) -> bool:
        return path in self._past.highest_number

    def steps_under(self, path: str) -> Iterator[Step]:
        """Oldest first. It goes through all steps, so it is for rare cases."""
        return (step for id, step in list(self._steps.items()) if id.startswith(f"{path}."))

    def questions_under(self, path: str) -> Sequence[r.Asked]:
        return self._past.questions_under.get(path, ())

    def model_records_under(self, path: str) -> Sequence[Record]:
        return self._past.model_records_under.get(path, ())

    def unfinished_under(self, path: str) -> Sequence[Step]:
        return self._past.unfinished_under.get(path, ())

    def refuse(self, how: str, way_out: str = _RESTORE) -> NoReturn:
        self._user.abort(self.refusal(how, way_out))
        raise asyncio.CancelledError

    def refusal(self, how: str, way_out: str = _RESTORE) -> ReplayError:
        error = ReplayError(f"run {self.summary.submission.run_id} cannot be resumed: {how}. {way_out}")
        error.how, error.way_out = how, way_out
        return error

    # Writing.

    def at(self, id: str, actor: str) -> Step:
        """For writing a record that no replay asks for."""
        return Step(self, "", id, actor, None)

    def append(self, record: Record) -> None:
        """Add a record at once, whatever the handlers may do now."""
        self._store(record)
        self.summary.take(record)

    def _store(self, record: Record) -> None:
        try:
            self.stored.append(record)
        except JournalError as error:
            self._fail(error)
        self.feed.notify()

    def _fail(self, error: JournalError) -> None:
        self._failure = error
        self._user.abort(error)

    def announce(self, record: Record) -> None:
        """Tell readers something that is not worth storing."""
        if self.feed.is_watched:
            self.feed.announce(record, len(self.stored.records))

    async def flush(self) -> None:
        """Return once all that was written is durable. If it cannot be, the caller is cancelled with its attempt."""
        try:
            await self.stored.flush()
        except JournalError as error:
            self._fail(error)
        if self._failure is not None:
            raise asyncio.CancelledError

    # The driver of the run says when the handlers may write.

    def read_past(self) -> None:
        """Get ready to answer `step` from the records of earlier attempts."""
        records = self._under_new_names() if self._renamed else self.stored.records
        read: Callable[..., Past[Step]] = Past
        if self.summary.retries:
            from remit.actors.journal.voiding import past_of as read
        self.is_replay, self._past = True, read(records, self._recorded_step)
        self._steps = self._past.steps

    def _recorded_step(self, sort: str, id: str, actor: str, first: Record | None) -> Step:
        step = Step(self, sort, id, self._renamed.get(actor, actor), getattr(first, "fingerprint", None))
        step.records = []
        return step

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

    def close(self) -> None:
        """The attempt is over. Its steps refer back to the log, so letting them go frees both at once."""
        self._is_sealed, self._past, self._steps = True, _NO_PAST, _NO_PAST.steps

    def unseal(self) -> None:
        self._is_sealed = False


def _fits(step: Step, today: bytes | None, inputs: Any) -> bool:
    return step.fingerprint is None or today is None or fits(step.fingerprint, today, inputs)
