"""Giving the turns of format 1 what only their runs hold: whole messages, and their principal."""

from collections.abc import Sequence

from remit.actors.journal.format_1.origins import find_submission, is_old_turn
from remit.actors.journal.origins import Rewritten, queued
from remit.actors.journal.records import Record
from remit.actors.journal.store import Store


async def with_messages(store: Store, records: Sequence[Record]) -> list[Record]:
    """A conversation's records, with today's form of each turn whose run still exists."""
    filled = list(records)
    for place, record in enumerate(records):
        if is_old_turn(record) and (sent := await find_submission(record, store)):
            filled[place] = queued(sent, record.time)
    return filled


def needs_its_runs(records: Sequence[Record]) -> bool:
    """Whether a conversation has old turns that were never filled in. Any rewrite stores what `with_messages` gives."""
    return any(map(is_old_turn, records)) and not isinstance(records[0], Rewritten)
