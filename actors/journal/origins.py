"""Who began a conversation, and which runs its turns came from."""

from collections.abc import Sequence

from remit.actors.journal.format_1.origins import find_submission, is_old_turn, old_submission_of
from remit.actors.journal.records import BudgetGiven, Record, Submitted, TurnQueued, record
from remit.actors.journal.store import Store
from remit.protocol.messages import Submission

TITLE_LENGTH = 80


@record("rewritten")
class Rewritten(Record):
    """Stands before and after the records of a log that was written anew, so that no cached reading matches it."""

    principal: str | None
    created: float
    title: str


def is_pinned(sent: Submission) -> bool:
    """Whether it is a pinned contract's run. The run that sent the contract has its usage and questions as well."""
    return sent.extras is not None and "pinned" in sent.extras


def spawned_by(records: Sequence[Record]) -> list[str]:
    """The ids of the runs that a run has spawned. After a crash, the last may be yet to be sent."""
    return [each.run_id for each in records if isinstance(each, BudgetGiven)]


def queued(sent: Submission, time: float) -> TurnQueued:
    title, history = sent.goal[:TITLE_LENGTH], list(sent.history) if sent.history else None
    report, doubts = (list(sent.context), list(sent.doubts)) if sent.is_report else (None, None)
    return TurnQueued(
        sent.run_id, sent.to, time, title, sent.goal, sent.principal, history, sent.compact, report, doubts
    )


def submission_of(turn: TurnQueued, run: Sequence[Record]) -> Submission | None:
    """What began `run`, if that is the turn's run. It may be a later one that was given the same id."""
    if is_old_turn(turn):
        return old_submission_of(turn, run)
    if not run or not isinstance(first := run[0], Submitted):
        return None
    sent = first.submission
    return sent if first.time <= turn.time and (sent.goal, sent.principal) == (turn.goal, turn.principal) else None


async def principal_of(records: Sequence[Record], store: Store) -> str | None:
    """That of the first record of a conversation that tells, or else `None`."""
    for each in records:
        if is_old_turn(each):
            if sent := await find_submission(each, store):
                return sent.principal
        elif isinstance(each, Rewritten | TurnQueued):
            return each.principal
    return None
