"""Who began a conversation, and which runs its turns came from."""

from collections.abc import Awaitable, Callable, Sequence

from remit.actors.journal.records import Record, Rewritten, Submitted, TurnQueued
from remit.protocol.messages import Submission

TITLE_LENGTH = 80
ReadRun = Callable[[str], Awaitable[Sequence[Record]]]


def queued(sent: Submission, time: float) -> TurnQueued:
    title, history = sent.goal[:TITLE_LENGTH], list(sent.history) if sent.history else None
    return TurnQueued(sent.run_id, sent.to, time, title, sent.goal, sent.principal, history, sent.compact)


def names_principal(record: Record) -> bool:
    return isinstance(record, Rewritten) or (isinstance(record, TurnQueued) and record.goal is not None)


def submission_of(turn: TurnQueued, run: Sequence[Record]) -> Submission | None:
    """What began `run`, if that is the turn's run. It may be a later one that was given the same id."""
    if not run or not isinstance(first := run[0], Submitted):
        return None
    sent = first.submission
    if turn.goal is None:
        return sent if first.time <= turn.time and sent.goal[:TITLE_LENGTH] == turn.title else None
    return sent if first.time <= turn.time and (sent.goal, sent.principal) == (turn.goal, turn.principal) else None


async def principal_of(records: Sequence[Record], read_run: ReadRun) -> str | None:
    """A log of format 1 does not say, so the oldest of its runs that is left does. With none left it is `None`."""
    for record in records:
        if isinstance(record, Rewritten | TurnQueued) and names_principal(record):
            return record.principal
        if isinstance(record, TurnQueued) and (sent := submission_of(record, await read_run(record.step))):
            return sent.principal
    return None
