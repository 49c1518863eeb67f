"""How runs and conversations appear in listings."""

from collections.abc import Sequence

from remit.actors.journal.origins import TITLE_LENGTH
from remit.actors.journal.records import Record, TurnQueued
from remit.actors.journal.store import LogEntry
from remit.actors.journal.summary import RunSummary
from remit.protocol.messages import Outcome


def run_entry(records: Sequence[Record], status: str, summary: RunSummary) -> LogEntry:
    sent, owner, created, updated = summary.submission, summary.owner, records[0].time, records[-1].time
    return LogEntry(sent.run_id, status, sent.to, owner, sent.conversation, sent.goal[:TITLE_LENGTH], created, updated)


def conversation_entry(id: str, records: Sequence[Record], last: Outcome | None) -> LogEntry:
    first, owner = records[0], last.current_owner if last else None
    title = first.title if isinstance(first, TurnQueued) else ""
    return LogEntry(id, "idle", first.actor, owner or first.actor, id, title, first.time, records[-1].time)
