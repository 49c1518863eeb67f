"""What someone can ask of a run from outside. The driver that holds the run records it, or refuses it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from time import time
from typing import Any

from remit.actors.core.endings import CANCELLED
from remit.actors.journal.records import ROOT, AnswerGiven, Record, SteeringSent, TaskStopped
from remit.actors.journal.summary import RunSummary
from remit.protocol.errors import AlreadyAnswered, Closed, DefinitionError, NotFound
from remit.protocol.messages import Answer, Failure, Question, Status


class RunRequest(ABC):
    needs_handlers = True
    """Whether it is of use only if today's code can go on with the run. It is then recorded after the replay."""
    deps: Any = None
    """The run's deps, if its caller gave some. They are used only if the request is not refused."""
    position = 0
    """Where its record stands in the log, once it has been taken."""

    @abstractmethod
    def record_for(self, run: RunSummary, has_ended: bool) -> Record | None:
        """The record to add, if any. Raises to refuse the request. It may be called more than once."""


class AnswerRequest(RunRequest):
    def __init__(self, question_id: str, answer: Answer, deps: Any = None) -> None:
        self.deps = deps
        self.run_id, _, self._step = question_id.rpartition(":")
        if not self.run_id:
            raise NotFound(f"{question_id!r} is not the id of a question. Those are in `outcome.waiting`.")
        self._question_id, self._answer = question_id, answer

    def record_for(self, run: RunSummary, has_ended: bool) -> Record:
        if self._step in run.answers:
            raise AlreadyAnswered(f"{self._question_id} has been answered, and the first answer stands.")
        if has_ended or run.stop is not None:
            raise NotFound(f"run {self.run_id} has ended, so {self._question_id} is no longer open.")
        if (question := run.open_questions.get(self._step)) is None:
            raise NotFound(f"run {self.run_id} has no open question {self._question_id!r}. See `outcome.waiting`.")
        check_answer(question, self._answer)
        return AnswerGiven(self._step, question.actor, time(), self._answer)


class SteerRequest(RunRequest):
    def __init__(self, text: str) -> None:
        self._text = text

    def record_for(self, run: RunSummary, has_ended: bool) -> Record:
        if has_ended or run.stop is not None:
            raise Closed(f"run {run.submission.run_id} has ended and cannot be steered. Send a new message.")
        return SteeringSent(ROOT, run.owner, time(), self._text)


class StopRequest(RunRequest):
    """Ends a run for good, whatever has become of its code, its deps or the classes of its values."""

    needs_handlers = False

    def __init__(self, status: Status = "cancelled", failure: Failure = CANCELLED) -> None:
        self._status, self._failure = status, failure

    def record_for(self, run: RunSummary, has_ended: bool) -> Record | None:
        if has_ended or run.stop is not None:
            return None
        return TaskStopped(ROOT, run.submission.to, time(), self._status, self._failure)


def check_answer(question: Question, answer: Answer) -> None:
    if question.kind in ("approval", "review") and answer.approve is None:
        raise DefinitionError(f"{question.id} needs approve=True or approve=False.")
    if question.kind == "question" and answer.text is None and answer.approve is not False:
        raise DefinitionError(f"{question.id} needs text=, or approve=False to decline.")
    says_one_thing = answer.approve is False or bool(answer.approve) == (answer.text is None)
    if question.kind == "unknown_effect" and not says_one_thing:
        raise DefinitionError(
            f"{question.id} needs one of: approve=True to run it again, text= as its result, approve=False."
        )
