"""Which run a turn of format 1 came from. Such a turn has the start of its message, and no principal."""

from collections.abc import Sequence
from typing import TypeGuard

from remit.actors.journal.records import Record, Submitted, TurnQueued
from remit.actors.journal.store import Store
from remit.protocol.messages import Submission

_TITLE_LENGTH = 80


def is_old_turn(record: Record) -> TypeGuard[TurnQueued]:
    return isinstance(record, TurnQueued) and record.goal is None


def old_submission_of(turn: TurnQueued, run: Sequence[Record]) -> Submission | None:
    """What began `run`, if its time and the start of its message fit the turn."""
    if not run or not isinstance(first := run[0], Submitted):
        return None
    sent = first.submission
    return sent if first.time <= turn.time and sent.goal[:_TITLE_LENGTH] == turn.title else None


async def find_submission(turn: TurnQueued, store: Store) -> Submission | None:
    """It has all that the turn lacks. `None` if the run is gone."""
    return old_submission_of(turn, await store.read_if_sound(turn.step))
