"""What a run's records add up to: its owner, open questions, usage, artifacts and caveats, and so its outcome."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from remit.actors.journal import records as r
from remit.actors.journal.ids import paths_above, tree_order
from remit.actors.journal.records import ROOT, Record
from remit.actors.journal.usage import NOTHING_SPENT, Paid, Spent, amounts_of, usage_of
from remit.protocol.budget import Usage
from remit.protocol.messages import Answer, Failure, Outcome, Question, Status, Submission, Transfer

Product = r.ArtifactKept | r.CaveatNoted | r.SourcesCited
_NOTHING: Any = {}
_NO_DENIALS: list[Question] = []


class RunSummary:
    """It is given each record once, in order, whether that was just written or is being read back."""

    __slots__ = (
        *("answers", "depth", "open_questions", "owner", "steering", "stop", "submission", "transfers", "unreadable"),
        *("_new_replies", "_products", "_signals", "_usage", "denied", "owner_as_stored", "retries"),
    )

    def __init__(self, records: Sequence[Record]) -> None:
        self.submission = submission_in(records)
        self.owner, self.depth, self.retries = self.submission.to, 0, 0
        self.owner_as_stored: str | None = None
        """Set if the owner has been renamed since. A listing keeps the stored names."""
        self.transfers: tuple[Transfer, ...] = ()
        self.denied: list[Question] = _NO_DENIALS
        """The approvals that were denied, or expired."""
        self.steering: tuple[str, ...] = ()
        self.stop: r.TaskStopped | None = None
        """Set once the run as a whole has been cancelled or has timed out."""
        self.unreadable: r.Unreadable | None = None
        # Most runs never add to these, and very many may be in flight, so they start as one shared dict.
        self.open_questions: Mapping[str, Question] = _NOTHING
        self.answers: Mapping[str, Answer] = _NOTHING
        self._products: dict[str, list[Product]] = _NOTHING
        self._signals: dict[str, deque[r.SignalSent]] = _NOTHING
        self._usage: Usage | None = None
        self._new_replies: list[Paid] = []
        for record in records:
            if type(record) in SUMMED:
                SUMMED[type(record)](self, record)

    def take(self, record: Record) -> None:
        if type(record) in SUMMED:
            SUMMED[type(record)](self, record)

    def _take_reply(self, record: Paid) -> None:
        self._new_replies.append(record)

    def _take_owner(self, record: r.OwnerSet) -> None:
        if record.owns_run:
            self.owner, self.depth, self.owner_as_stored = record.owner, record.depth, None
            if record.transfer is not None:
                self.transfers += (record.transfer,)

    def _take_steering(self, record: r.SteeringSent) -> None:
        self.steering += (record.text,)

    def _take_stop(self, record: r.TaskStopped) -> None:
        if record.step == ROOT and self.stop is None:
            self.stop = record

    def _take_retry(self, record: r.RetryAsked | r.Retried) -> None:
        self.stop = None
        if isinstance(record, r.Retried):
            self.retries, void = self.retries + 1, set(map(tuple, record.void))
            for products in self._products.values():
                products[:] = [each for each in products if (each.kind, each.step) not in void]

    def _take_unreadable(self, record: r.Unreadable) -> None:
        self.unreadable = self.unreadable or record

    def _take_question(self, record: r.Asked | r.AnswerGiven | r.AnswerReturned | r.QuestionDropped) -> None:
        if self.open_questions is _NOTHING:
            self.open_questions, self.answers, self.denied = {}, {}, []
        assert isinstance(self.open_questions, dict) and isinstance(self.answers, dict)
        if isinstance(record, r.Asked | r.AnswerReturned):
            self.open_questions[record.step] = record.question
            self.answers.pop(record.step, None)
            if early := self._signals.get(record.question.signal or ""):
                self._answer_with(record.step, early.popleft())
            return
        question = self.open_questions.pop(record.step, None)
        if isinstance(record, r.AnswerGiven):
            self.answers[record.step] = record.answer
            if question is not None and question.kind == "approval" and not record.answer.approve:
                self.denied.append(question)

    def _take_signal(self, signal: r.SignalSent) -> None:
        """Which wait gets it follows from the order of the records alone, so every reader of the log agrees."""
        for step, question in self.open_questions.items():
            if question.signal == signal.name and (question.expires is None or signal.time <= question.expires):
                return self._answer_with(step, signal)
        if self._signals is _NOTHING:
            self._signals = {}
        self._signals.setdefault(signal.name, deque()).append(signal)

    def _answer_with(self, step: str, signal: r.SignalSent) -> None:
        self._take_question(r.AnswerGiven(step, signal.actor, signal.time, Answer(approve=True, data=signal.data)))

    def _take_product(self, record: Product) -> None:
        if self._products is _NOTHING:
            self._products = {}
        for path in paths_above(record.step):
            self._products.setdefault(path, []).append(record)

    def is_denied(self, step: str) -> bool:
        return step in self.answers and self.answers[step].approve is False

    @property
    def first_expiry(self) -> float | None:
        return min((each.expires for each in self.open_questions.values() if each.expires is not None), default=None)

    def products(self, path: str) -> list[Product]:
        """The artifacts, caveats and citations at or below `path`."""
        return self._products.get(path, [])

    def artifact_at(self, step: str) -> r.ArtifactKept | None:
        found = (each for each in self.products(step) if isinstance(each, r.ArtifactKept) and each.step == step)
        return next(found, None)

    def usage(self) -> Usage:
        # The sum is kept, so that a run that parks many times adds each call up once.
        self._usage, self._new_replies = usage_of(self._new_replies, self._usage), []
        return self._usage

    def spent(self) -> Spent:
        usage = self.usage() if self._new_replies else self._usage
        return NOTHING_SPENT if usage is None or not usage.model_calls else amounts_of(usage)

    def outcome(self, status: Status, failure: Failure | None = None, **fields: Any) -> Outcome:
        """The outcome of the run. For that of one task, `fields` gives its id, actor, usage and ownership."""
        if "task_id" not in fields:
            fields = {
                "task_id": ROOT,
                "actor": self.submission.to,
                "usage": self.usage(),
                "current_owner": self.owner,
                "handoff_depth": self.depth,
                "handoffs": self.transfers,
            } | fields
        fields["status"], fields["run_id"] = status, self.submission.run_id
        if self.submission.principal is not None:
            fields["principal"] = self.submission.principal
        if status == "completed":
            fields["final_owner"] = fields["current_owner"]
        if failure is not None:
            fields["failure"], fields["error"] = failure, str(failure)
        if products := self.products(str(fields["task_id"])):
            kept = [each for each in products if isinstance(each, r.ArtifactKept)]
            fields["artifacts"] = tuple(each.artifact for each in kept)
            fields["evidence_refs"] = tuple(each.artifact.id for each in kept if each.is_evidence)
            caveats = [each for each in products if isinstance(each, r.CaveatNoted)]
            fields["caveats"] = tuple(f"{each.actor}: {each.text}" for each in caveats)
            if cited := [each.citations for each in products if isinstance(each, r.SourcesCited)]:
                fields["citations"] = tuple(dict.fromkeys(citation for some in cited for citation in some))
        return Outcome.assembled(fields)

    def outcome_at(self, record: r.Parked | r.Ended) -> Outcome:
        """The outcome that the newest record stands for."""
        if isinstance(record, r.Parked):
            return self.outcome("waiting", waiting=(*record.behind,)) if record.behind else self.waiting_outcome()
        return self.with_artifacts(record.outcome)

    def waiting_outcome(self) -> Outcome:
        steps = sorted(self.open_questions, key=tree_order)
        return self.outcome("waiting", waiting=tuple(self.open_questions[step] for step in steps))

    def with_artifacts(self, outcome: Outcome) -> Outcome:
        """Undo `without_artifacts`."""
        artifacts = tuple(each.artifact for each in self.products(ROOT) if isinstance(each, r.ArtifactKept))
        return outcome.model_copy(update={"artifacts": artifacts}) if artifacts else outcome


SUMMED: dict[type[Record], Callable[[RunSummary, Any], None]] = {
    r.ModelReplied: RunSummary._take_reply,
    r.ModelBilled: RunSummary._take_reply,
    r.OwnerSet: RunSummary._take_owner,
    r.SteeringSent: RunSummary._take_steering,
    r.SignalSent: RunSummary._take_signal,
    r.TaskStopped: RunSummary._take_stop,
    r.RetryAsked: RunSummary._take_retry,
    r.Retried: RunSummary._take_retry,
    r.Unreadable: RunSummary._take_unreadable,
    r.Asked: RunSummary._take_question,
    r.AnswerGiven: RunSummary._take_question,
    r.AnswerReturned: RunSummary._take_question,
    r.QuestionDropped: RunSummary._take_question,
    r.ArtifactKept: RunSummary._take_product,
    r.CaveatNoted: RunSummary._take_product,
    r.SourcesCited: RunSummary._take_product,
}


def submission_in(records: Sequence[Record]) -> Submission:
    first = records[0]
    assert isinstance(first, r.Submitted)
    return first.submission


def resting_record(records: Sequence[Record]) -> r.Parked | r.Ended | None:
    """The last record, if the run has ended or is parked. A run that is still being accepted has no records."""
    last = next((record for record in reversed(records) if not isinstance(record, r.Unreadable)), None)
    return last if isinstance(last, r.Parked | r.Ended) else None


def failure_to_retry(records: Sequence[Record]) -> r.Ended | None:
    """How the run had ended, if a retry has been asked for since and nobody has taken that up or cancelled it."""
    is_asked = False
    for record in reversed(records):
        if not record.from_outside or isinstance(record, r.Retried | r.TaskStopped):
            return record if is_asked and isinstance(record, r.Ended) else None
        is_asked |= isinstance(record, r.RetryAsked)
    return None


def is_at_rest(records: Sequence[Record]) -> bool:
    """Whether the run has ended, or waits for an answer to a question of its own."""
    last = resting_record(records)
    return last is not None and not (isinstance(last, r.Parked) and last.behind)


def outcome_in(records: Sequence[Record]) -> Outcome | None:
    """How a run ended or what it waits for; `None` if it is under way or its process died."""
    last = resting_record(records)
    return None if last is None else RunSummary(records).outcome_at(last)


def without_artifacts(outcome: Outcome) -> Outcome:
    """An outcome as it is stored. Its artifacts are in the run's log already, and may be of any size together."""
    return outcome.model_copy(update={"artifacts": ()}) if outcome.artifacts else outcome
