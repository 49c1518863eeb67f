"""One reading of a run's log, and what follows from it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from remit.actors.journal.cluster_records import PinnedSent
from remit.actors.journal.events import events_in
from remit.actors.journal.new_ids import report_id
from remit.actors.journal.origins import is_pinned, spawned_by, submission_of
from remit.actors.journal.records import Ended, Record, TurnQueued
from remit.actors.journal.summary import RunSummary, outcome_in, submission_in
from remit.actors.journal.usage import paid_in, usage_of
from remit.protocol.budget import Usage
from remit.protocol.events import Event
from remit.protocol.messages import Answer, Outcome, Submission


class RunLog:
    """A run as `journal.log` found it. All that it gives is of that one moment, and is worked out when first read."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        """All that is stored for the run, oldest first. Their classes are in `remit.records`."""

    @property
    def submission(self) -> Submission:
        """The request that began it. For a spawned run, `origin.run_id` says which run did."""
        return submission_in(self.records)

    @cached_property
    def outcome(self) -> Outcome | None:
        """How it ended or what it waits for; `None` if it is under way or its process died."""
        return outcome_in(self.records)

    @cached_property
    def events(self) -> list[Event]:
        """All that it has reported, except text deltas and progress."""
        return list(events_in(self.records))

    @cached_property
    def usage(self) -> Usage:
        """What its model calls have used, also while it is under way."""
        return usage_of(paid_in(self.records))

    @cached_property
    def answers(self) -> Mapping[str, Answer]:
        """What ended each question, timer and wait for a signal, by its step, in the order in which they ended."""
        return dict(RunSummary(self.records).answers)

    @property
    def used_a_pool(self) -> bool:
        """Whether it sent a contract to a pinned actor, or is the run of such a contract."""
        return is_pinned(self.submission) or any(isinstance(each, PinnedSent) for each in self.records)

    @property
    def has_ended(self) -> bool:
        """Whether it has an outcome other than `waiting`, and no retry has been asked for since."""
        return isinstance(self.records[-1], Ended)

    @property
    def spawned(self) -> list[str]:
        """The ids of the runs that it has spawned. After a crash, the last may be yet to be sent."""
        return spawned_by(self.records)

    @cached_property
    def report_id(self) -> str | None:
        """For a spawned run, the id of the turn that tells its conversation how it ended, once it has."""
        if (origin := self.submission.origin) is None or origin.conversation is None:
            return None
        return report_id(self.submission.run_id, RunSummary(self.records).retries)

    def is_run_of(self, turn: TurnQueued) -> bool:
        """Whether it is that turn of a conversation. Once a run is erased, a later one may be given its id."""
        return turn.step == self.submission.run_id and submission_of(turn, self.records) is not None
