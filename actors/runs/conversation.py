"""A conversation: the histories of its actors, and the order of its runs.

Its log has a `queued` record for each message, and a `turn` record, [new entries by history key, Outcome], for each run
that has ended. A run that waits or dies adds nothing, so that its replay starts from the same histories.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from itertools import dropwhile, islice
from time import time
from typing import Any

from remit.actors.core.history import History
from remit.actors.journal.store import Entry, Log, Record, Store
from remit.protocol.messages import Outcome, Submission

IDLE_CONVERSATIONS = 256


class Conversation:
    """`pending` holds the ids of its unfinished runs, in order. Only the first of them may work."""

    log: Log

    def __init__(self, id: str) -> None:
        self.id = id
        self.pending: OrderedDict[str, None] = OrderedDict()
        self.last_outcome: Outcome | None = None
        self.users = 0
        self.claimed = False
        self.lock = asyncio.Lock()
        """Held while the log is claimed or released."""
        self.door = asyncio.Lock()
        """Held while a message is admitted, so that messages sent together keep their order."""
        self._histories: dict[str, History] = {}
        self._first: Record | None = None
        self._applied = 0

    @property
    def first(self) -> str | None:
        return next(iter(self.pending), None)

    @property
    def places(self) -> list[str]:
        """The keys of its histories."""
        return list(self._histories)

    def ahead_of(self, run_id: str) -> Iterator[str]:
        """The runs that come before this one, nearest first."""
        if self.first == run_id:
            return iter(())
        return islice(dropwhile(run_id.__ne__, reversed(self.pending)), 1, None)

    def outcome_of(self, run_id: str, since: float) -> Outcome | None:
        """How the run's turn ended, if it has. An older turn is that of a deleted run with the same id."""
        turns = (r for r in reversed(self.log.records) if r.kind == "turn" and r.step == run_id and r.time >= since)
        return next((turn.value[1] for turn in turns), None)

    async def claim(self, store: Store) -> None:
        """Take the log. If it is still in memory from the last time, only what was added since is read."""
        if self._applied:
            self.catch_up(await store.reclaim("conversation", self.id, self.log))
        else:
            self.catch_up(await store.claim("conversation", self.id))
        self.claimed = True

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
            added, outcome = record.value
            self.last_outcome = outcome or self.last_outcome
            for key, entries in added.items():
                history = self.history(key)
                history.entries += entries
                history.saved, history.view = len(history.entries), None
        self._mark()

    def forget(self) -> None:
        self.pending, self._histories, self._applied, self.last_outcome = OrderedDict(), {}, 0, None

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
        self.last_outcome = outcome or self.last_outcome
        self._mark()
        self._describe()

    def drop(self, run_id: str) -> None:
        """Give up the place of a run that was deleted."""
        if run_id in self.pending:
            self.commit(run_id, {}, None)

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
                    await conversation.claim(self._store)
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
