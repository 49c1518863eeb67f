"""A conversation: the histories of its actors, and the order of its runs.

Its log has a `queued` record for each message, and a `turn` record, [new entries by history key, Outcome], for each run
that has ended. A run that waits or dies adds nothing, so that its replay starts from the same histories.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from time import time
from typing import Any

from remit.actors.history import History
from remit.actors.journal.store import Entry, Log, Record, Store
from remit.protocol.messages import Outcome, Submission

IDLE_CONVERSATIONS = 256


class Conversation:
    log: Log

    def __init__(self, id: str) -> None:
        self.id = id
        self.pending: dict[str, None] = {}
        self.last_outcome: Outcome | None = None
        self.users = 0
        self.claimed = False
        self.lock = asyncio.Lock()
        self._histories: dict[str, History] = {}
        self._first: Record | None = None
        self._applied = 0

    def history(self, key: str) -> History:
        return self._histories.get(key) or self._histories.setdefault(key, History())

    def catch_up(self, log: Log) -> None:
        """Apply the records that are new since this was last in memory."""
        self.log, records = log, log.records
        if self._applied and (not records or self._first is None or records[0][:4] != self._first[:4]):
            self.forget()
        for record in records[self._applied :]:
            if record.kind == "queued":
                self.pending[record.step] = None
                continue
            self.pending.pop(record.step, None)
            added, self.last_outcome = record.value
            for key, entries in added.items():
                history = self.history(key)
                history.entries += entries
                history.saved, history.view = len(history.entries), None
        self._mark()

    def forget(self) -> None:
        self.pending, self._histories, self._applied, self.last_outcome = {}, {}, 0, None

    def enqueue(self, submission: Submission) -> None:
        self.log.append(Record("queued", submission.run_id, submission.to, time(), 0, submission.goal[:80]))
        self.pending[submission.run_id] = None
        self._mark()
        self._describe()

    def commit(self, run_id: str, touched: dict[str, History], outcome: Outcome | None) -> None:
        """End a run's turn, saving what it added."""
        lasting = {key: history for key, history in touched.items() if key[0] != "~"}
        added: dict[str, Any] = {key: h.entries[h.saved :] for key, h in lasting.items() if len(h.entries) > h.saved}
        self.log.append(Record("turn", run_id, "", time(), 0, [added, outcome]))
        for history in lasting.values():
            history.saved = len(history.entries)
        self.pending.pop(run_id, None)
        self.last_outcome = outcome
        self._mark()
        self._describe()

    def _mark(self) -> None:
        records = self.log.records
        self._applied, self._first = len(records), records[0] if records else None

    def _describe(self) -> None:
        self.log.describe(entry_of(self.id, self.log.records, self.last_outcome))


def entry_of(id: str, records: list[Record], last: Outcome | None) -> Entry:
    first, owner = records[0], last.current_owner if last else None
    return Entry(id, "idle", first.actor, owner or first.actor, id, first.value, first.time, records[-1].time)


class Conversations:
    """Holds a conversation's claim while any run here uses it. The newest idle ones stay cached."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.active: dict[str, Conversation] = {}
        self._idle: OrderedDict[str, Conversation] = OrderedDict()

    async def enter(self, id: str) -> Conversation:
        if (conversation := self.active.get(id)) is None:
            conversation = self.active[id] = self._idle.pop(id) if id in self._idle else Conversation(id)
        conversation.users += 1
        try:
            async with conversation.lock:
                if not conversation.claimed:
                    conversation.catch_up(await self._store.claim("conversation", id))
                    conversation.claimed = True
        except BaseException:
            await self.leave(conversation)
            raise
        return conversation

    async def leave(self, conversation: Conversation) -> None:
        try:
            async with conversation.lock:
                if conversation.users == 1 and conversation.claimed:
                    conversation.claimed = False
                    await conversation.log.release()
        except BaseException:
            # What is in memory may be ahead of what was stored.
            conversation.forget()
            raise
        finally:
            conversation.users -= 1
            if not conversation.users:
                self._idle[conversation.id] = self.active.pop(conversation.id)
                if len(self._idle) > IDLE_CONVERSATIONS:
                    self._idle.popitem(last=False)
