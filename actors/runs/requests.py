"""What someone can ask of a run from outside. The driver that holds the run records it, or refuses it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from time import time
from typing import Any, NamedTuple

from remit.actors.core.endings import CANCELLED
from remit.actors.core.run_state import RunState
from remit.actors.core.waiting import EXPIRED, TIME_UP
from remit.actors.journal.fingerprints import fingerprint_of
from remit.actors.journal.records import (
    ROOT,
    AnswerGiven,
    Ended,
    Record,
    RecordsDropped,
    RetryAsked,
    SignalSent,
    SteeringSent,
    TaskStopped,
)
from remit.actors.journal.summary import resting_record
from remit.protocol.errors import AlreadyAnswered, Closed, Conflict, DefinitionError, NotFound, RemitError
from remit.protocol.messages import Answer, Failure, Question, Status, Submission, run_in, step_in
from remit.protocol.schemas import without_unknown_keys

REQUESTS: dict[str, type[RunRequest]] = {}
DUE = "due"
"""The topic of the hint that a run has become due."""
_KEY_BYTES = 8


class Receipt(NamedTuple):
    """A request is in the journal. What comes of it follows the record at `position`. It `began` the run, or not."""

    position: int
    began: bool = False


class HandedOn(Closed):
    """A request is in the journal, and the work is left to another node."""

    def __init__(self, run_id: str, receipt: Receipt) -> None:
        super().__init__(f"run {run_id} is left to another process")
        self.receipt = receipt


class RunRequest(ABC):
    """It crosses to another node as its class's name and its `fields`, from which it is made again."""

    needs_handlers = True
    """Whether it is of use only if today's code can go on with the run. It is then recorded after the replay."""
    deps: Any = None
    """The run's deps, if its caller gave some. They are used only if the request is not refused."""
    position = 0
    """Where its record stands in the log, once it has been taken."""
    is_repeat = False
    """Whether an earlier try may have recorded it. That record then has its `key`."""

    def __init__(self, *fields: Any) -> None:
        self.fields, self.key = list(fields), os.urandom(_KEY_BYTES)

    def __init_subclass__(cls) -> None:
        REQUESTS[cls.__name__] = cls

    @abstractmethod
    def record_for(self, attempt: RunState, has_ended: bool) -> Record | None:
        """The record to add, if any. Raises to refuse the request. It may be called more than once."""

    def place_in(self, records: Sequence[Record]) -> int | None:
        places = reversed(range(len(records))) if self.is_repeat else ()
        return next((place for place in places if getattr(records[place], "key", None) == self.key), None)


class AnswerRequest(RunRequest):
    """One that `is_relayed` was taken by the run that sent this one its contract, and may be a signal or a timer's."""

    def __init__(self, question_id: str, answer: Answer, is_relayed: bool = False) -> None:
        super().__init__(question_id, answer, is_relayed)
        self.run_id, self._step = run_of(question_id), step_in(question_id)
        self._question_id, self._answer, self._is_relayed = question_id, answer, is_relayed

    def record_for(self, attempt: RunState, has_ended: bool) -> Record:
        run = attempt.log.summary
        question = run.open_questions.get(self._step)
        if question is not None and self._question_id != question.id and not self._is_relayed:
            advice = "An earlier run with this id may have asked it. See `outcome.waiting`."
            raise NotFound(f"run {self.run_id} has no open question {self._question_id!r}. {advice}")
        if question is not None and not question.needs_person and not self._is_relayed:
            way = "It ends by itself." if question.signal is None else f"Send it the signal {question.signal!r}."
            raise DefinitionError(f"{self._question_id} is a {question.kind}, which takes no answer. {way}")
        is_late = question is not None and question.needs_person and self._step in expired_in(attempt)
        if run.answers.get(self._step) == EXPIRED or is_late:
            raise AlreadyAnswered(f"{self._question_id} has expired, which counts as a denial.")
        if self._step in run.answers:
            raise AlreadyAnswered(f"{self._question_id} has been answered, and the first answer stands.")
        if (key := self._answer.key) is not None and any(each.key == key for each in run.answers.values()):
            raise AlreadyAnswered(f"run {self.run_id} has taken an answer with the key {key!r:.80} already.")
        if has_ended or run.stop is not None:
            raise NotFound(f"run {self.run_id} has ended, so {self._question_id} is no longer open.")
        if question is None:
            raise NotFound(f"run {self.run_id} has no open question {self._question_id!r}. See `outcome.waiting`.")
        question.check(self._answer)
        if self._answer.arguments is not None:
            _check_arguments(question, self._answer, attempt.argument_checks.get(self._step))
        if question.kind == "unknown_effect" and self._answer.approve is None and question.answer_schema is not None:
            _check_result(question, question.answer_schema, self._answer.text)
        return AnswerGiven(self._step, question.actor, time(), self._answer, self.key)


class ExpiryRequest(RunRequest):
    """Ends a wait whose time is up, unless it has ended meanwhile. For an approval that is a denial."""

    def record_for(self, attempt: RunState, has_ended: bool) -> Record | None:
        run, [step] = attempt.log.summary, self.fields
        if has_ended or run.stop is not None or (question := run.open_questions.get(step)) is None:
            return None
        return AnswerGiven(step, question.actor, time(), EXPIRED if question.needs_person else TIME_UP)


class SteerRequest(RunRequest):
    def record_for(self, attempt: RunState, has_ended: bool) -> Record:
        run, [text] = attempt.log.summary, self.fields
        if has_ended or run.stop is not None:
            raise Closed(f"run {run.submission.run_id} has ended and cannot be steered. Send a new message.")
        return SteeringSent(ROOT, run.owner, time(), text, self.key)


class SignalRequest(RunRequest):
    def __init__(self, name: str, data: Any, key: bytes | None = None) -> None:
        super().__init__(name, data)
        if key is not None:
            self.key, self.is_repeat = key, True

    @staticmethod
    def key_for(key: str, name: str, data: Any) -> bytes:
        """The first half stands for the sender's own `key`, and the second for what was sent under it."""
        return fingerprint_of(key) + fingerprint_of([key, name, data])[:_KEY_BYTES]

    def record_for(self, attempt: RunState, has_ended: bool) -> Record:
        run, [name, data] = attempt.log.summary, self.fields
        earlier = attempt.log.stored.records if self.is_repeat else ()
        if any(isinstance(each, SignalSent) and each.key.startswith(self.key[:_KEY_BYTES]) for each in earlier):
            raise Conflict(f"run {run.submission.run_id} has taken another signal under this key. Choose a new key.")
        if has_ended or run.stop is not None:
            raise Closed(f"run {run.submission.run_id} has ended, so the signal {name!r} was not taken.")
        attempt.log.stored.check(signal := SignalSent(ROOT, run.owner, attempt.services.now(), name, data, self.key))
        return signal


class StopRequest(RunRequest):
    """Ends a run for good, whatever has become of its code, its deps or the classes of its values."""

    needs_handlers = False

    def __init__(self, status: Status = "cancelled", failure: Failure = CANCELLED) -> None:
        super().__init__(status, failure)
        self._status, self._failure = status, failure

    def record_for(self, attempt: RunState, has_ended: bool) -> Record | None:
        run = attempt.log.summary
        if has_ended or run.stop is not None:
            return None
        return TaskStopped(ROOT, run.submission.to, time(), self._status, self._failure)


class RetryRequest(RunRequest):
    """`retrying.py` takes it up for a run that has failed. It joins a retry that is under way.

    One that `is_relayed` comes from the run that sent this one its contract, and undoes a cancellation too.
    """

    refusal: RemitError | None = None
    _was_set_aside = False

    def __init__(self, is_relayed: bool = False) -> None:
        super().__init__(is_relayed)
        self.is_relayed = is_relayed

    def record_for(self, attempt: RunState, has_ended: bool) -> Record | None:
        run, records = attempt.log.summary, attempt.log.stored.records
        id, asked = run.submission.run_id, RetryAsked(ROOT, run.owner, time(), self.key)
        if self.refusal is not None:
            raise self.refusal
        if not isinstance(last := resting_record(records), Ended):
            # A run that no worker could take has not ended, and only needs to be offered again.
            self._was_set_aside |= records[-1].kind == "dead_letter"
            if self._was_set_aside and run.stop is None:
                return asked
            if any(isinstance(record, RetryAsked) for record in records):
                return None
            raise Conflict(f"run {id} has not ended, so there is no failure to retry. Answer, resume or cancel it.")
        if (status := last.outcome.status) == "completed" or (status == "cancelled" and not self.is_relayed):
            raise not_failed(id, status)
        if any(isinstance(record, RecordsDropped) for record in records):
            raise Conflict(
                f"run {id} cannot be retried, since the journal in memory has let its steps go. "
                'Send it again, and keep runs on disk with journal="file.db".'
            )
        return asked


def _check_arguments(question: Question, answer: Answer, parse: Callable[[dict[str, Any]], object] | None) -> None:
    """`parse` is the tool's own check, which is at hand only where the run's handlers are."""
    from remit.actors.core.output import InvalidOutput, SchemaOutput

    if question.kind == "approval" and not question.takes_edits:
        raise DefinitionError(
            f"{question.id}: this approval of {question.actor!r} takes no arguments=. Approve or deny it as it stands."
        )
    if question.kind != "approval" or not answer.approve:
        raise DefinitionError(
            f"{question.id}: arguments= goes only with approve=True, for the approval of a tool call."
        )
    if answer.arguments == question.arguments:
        return  # A form may send back what it was shown, such as "5" for a number, which the tool has taken.
    try:
        schema = {"title": "call"} | (question.parameters or {})
        SchemaOutput(schema).check(answer.arguments)
        # A nested model would drop a misspelt key, and the tool would get a default that nobody chose.
        unknown_keys = SchemaOutput(without_unknown_keys(schema)).problems_of
        if new := sorted({*unknown_keys(answer.arguments)} - {*unknown_keys(question.arguments)}):
            raise InvalidOutput(new[0])
        if parse is not None:
            parse(answer.arguments or {})
    except Exception as error:
        raise DefinitionError(
            f"{question.id}: these arguments do not fit {question.tool or 'the call'}: {error}"
        ) from error


def _check_result(question: Question, schema: dict[str, Any], text: str | None) -> None:
    """Once it was recorded as the result, a text that does not fit would fail the run for good."""
    from remit.actors.core.output import InvalidOutput, SchemaOutput

    try:
        if (expected := SchemaOutput(schema)).problems_of(text):  # A plain word needs no quotes.
            expected.check(text)
    except InvalidOutput as error:
        raise DefinitionError(f"{question.id}: text= must be JSON that fits `answer_schema`, and is {error}") from error


def expired_in(attempt: RunState) -> list[str]:
    """The steps of the open questions whose time is up, the earliest first."""
    questions, now = attempt.log.summary.open_questions, attempt.services.now()
    expiries = {step: each.expires for step, each in questions.items() if each.expires is not None}
    return sorted((step for step in expiries if expiries[step] <= now), key=expiries.__getitem__)


def run_of(question_id: str) -> str:
    if not (run_id := run_in(question_id)):
        raise NotFound(f"{question_id!r} is not the id of a question. Those are in `outcome.waiting`.")
    return run_id


def unknown_run(run_id: str) -> NotFound:
    return NotFound(f"no run has the id {run_id!r}. Check it against the list of runs.")


def not_failed(run_id: str, status: Status) -> Conflict:
    return Conflict(f"run {run_id} has ended as {status}, and only a failure can be retried. Send a new message.")


def require_same(known: Submission, sent: Submission, renamed: Mapping[str, str]) -> None:
    """A known id joins its run only for the same request. Nothing is said of another principal's."""
    if sent.principal != known.principal:
        raise Conflict(f"the run id {sent.run_id!r} is taken. Choose another.")
    # What a plug-in sends, such as a pinned contract, has been compared with the record by its sender.
    compared = {"target": "to", "conversation": "conversation"} | ({} if sent.extras else {"goal": "goal"})
    for what, field in compared.items():
        values = [getattr(each, field) for each in (sent, known)]
        if len({renamed.get(value, value) if field == "to" else value for value in values}) > 1:
            advice = f"Choose another id, or go on with that run by resume({sent.run_id!r})."
            raise Conflict(f"the run id {sent.run_id!r} is taken by a run with another {what}. {advice}")
