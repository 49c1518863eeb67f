"""A conversation's log as turns: reading them, and changing which of them it holds."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from math import inf
from time import time
from typing import NamedTuple

from remit.actors.journal import caches
from remit.actors.journal.format_1.turns import with_messages
from remit.actors.journal.listings import conversation_entry
from remit.actors.journal.origins import Rewritten, principal_of
from remit.actors.journal.records import Record, TurnEnded, TurnQueued, Unreadable
from remit.actors.journal.scrubbing import notes_only_of, scrubbed, trace_of, without_prompts
from remit.actors.journal.store import PINNED, UNFINISHED, Log, Store
from remit.actors.journal.summary import submission_in
from remit.protocol.errors import Busy, Conflict, DefinitionError, JournalError
from remit.protocol.framing import as_text
from remit.protocol.messages import Outcome


class Turn(NamedTuple):
    """A finished turn of a conversation."""

    queued: TurnQueued
    ended: TurnEnded
    outcome: Outcome

    @property
    def message(self) -> str:
        """What was sent. Only its start, if the record has no more."""
        return self.queued.title if self.queued.goal is None else self.queued.goal

    def as_messages(self) -> list[dict[str, str]]:
        """Each with a `role` and a `content`."""
        if self.queued.compact:
            return []
        messages = [*map(dict, self.queued.history or ())]
        if self.queued.report is None:
            messages.append({"role": "user", "content": self.message})
        if self.outcome.ok and self.outcome.output is not None and (answer := as_text(self.outcome.output)):
            messages.append({"role": "assistant", "content": answer})
        return messages


def turns_in(records: Sequence[Record]) -> list[Turn]:
    """The finished turns in a conversation's records, in the order of their messages, however they ended."""
    begun, turns = dict[str, tuple[int, TurnQueued]](), dict[int, Turn]()
    for position, record in enumerate(records):
        if isinstance(record, TurnQueued):
            begun[record.step] = position, record
        elif isinstance(record, TurnEnded) and record.outcome is not None:
            place, queued = begun[record.step]
            turns[place] = Turn(queued, record, record.outcome)
    return [turns[place] for place in sorted(turns)]


class Draft:
    """A conversation's records, to be changed and stored. Those of its pinned actors' own follow it."""

    def __init__(self, store: Store, id: str) -> None:
        self._store, self.id = store, id
        self._logs: dict[str, Log] = {}
        # By what follows the conversation's id in theirs, so its own are under "".
        self._records: dict[str, list[Record]] = {}
        self.principal: str | None = None
        self._was: dict[str, Record] = {}
        self._taken_out: dict[str, float] = {}

    @property
    def records(self) -> list[Record]:
        return self._records.get("", [])

    @property
    def exists(self) -> bool:
        return "" in self._records

    @asynccontextmanager
    async def claimed(self) -> AsyncIterator[Draft]:
        async with AsyncExitStack() as releases:

            async def claim(id: str) -> None:
                self._logs[id] = log = await self._store.claim("conversation", id)
                releases.push_async_callback(log.release)

            await claim(self.id)
            for id in (inner := await self._store.inner_conversations(self.id)):
                await claim(id)
            await self._read(inner)
            yield self

    async def read(self) -> None:
        await self._read(await self._store.inner_conversations(self.id))

    async def _read(self, inner: Sequence[str]) -> None:
        store = self._store
        for id in (self.id, *inner):
            if not (records := await store.read_to_copy("conversation", id)):
                continue
            if unreadable := next((each for each in records if isinstance(each, Unreadable)), None):
                raise JournalError(
                    f"conversation {self.id!r} cannot be copied or changed, since {unreadable.problem}. "
                    "Import that class first, or delete the whole conversation."
                )
            if id == self.id:
                self.principal = await principal_of(records, store)
            self._was[part := id.removeprefix(self.id)] = records[0]
            self._records[part] = [each for each in await with_messages(store, records) if type(each) is not Rewritten]

    async def refuse_if_unfinished(self, but: Sequence[str] = ()) -> None:
        """A run that will be replayed must find the histories that it began with."""
        for entry in await self._store.entries("run", status=UNFINISHED, conversation=self.id):
            if entry.id not in but:
                raise Busy(f"conversation {self.id!r} has the unfinished run {entry.id}. Finish or cancel that first.")

    def may_hold(self, run_id: str) -> bool:
        """A rewrite that a crash cut short may have left the turn in the store's files."""
        return isinstance(self._was.get(""), Rewritten) or any(record.step == run_id for record in self.records)

    def has_finished(self, run_id: str) -> bool:
        return any(isinstance(record, TurnEnded) and record.step == run_id for record in self.records)

    def keep_first(self, count: int | None, verb: str) -> None:
        """Only this many finished turns stay. A negative count is that many fewer than all."""
        turns = turns_in(self.records)
        if count is not None and abs(count) > len(turns):
            raise DefinitionError(
                f"{verb}: conversation {self.id!r} has {len(turns)} finished turns, "
                f"so turns must be from {-len(turns)} to {len(turns)}, not {count}."
            )
        kept = turns[:count]
        own, runs = {id(each) for turn in kept for each in turn[:2]}, {turn.ended.step for turn in kept}
        for part, records in self._records.items():
            # What is left of a deleted turn has no step. It stays if a turn after it does.
            stays = [_outer(each.step) in runs if part else id(each) in own for each in records]
            end = max((place for place, does in enumerate(stays) if does), default=0)
            self._records[part] = left = []
            for place, record in enumerate(records):
                if stays[place] or (not record.step and place < end):
                    left.append(record)
                elif isinstance(record, TurnEnded):
                    left += trace_of(record)

    def take_out(self, run_id: str) -> None:
        ended = [record.step for record in self.records if isinstance(record, TurnEnded)]
        later = set(ended[ended.index(run_id) + 1 :] if run_id in ended else ())
        notes = notes_only_of(run_id, self.records)
        if run_id in ended:
            self._taken_out[run_id] = min(record.time for record in self.records if record.step == run_id)

        def among(ids: set[str], part: str) -> Callable[[str], bool]:
            return lambda step: (_outer(step) if part else step) in ids

        for part, records in self._records.items():
            self._records[part] = scrubbed(records, among({run_id}, part), among(later, part), notes)

    async def erase_later_prompts(self) -> None:
        """The messages that later runs sent to models may quote the turns that were taken out, so they go too."""
        store, since = self._store, min(self._taken_out.values(), default=inf)
        for id in (self.id + part for part in self._records if self._taken_out):
            for entry in await store.entries("run", conversation=id):
                if entry.updated < since or _outer(entry.id) in self._taken_out:
                    continue
                records = await store.read_if_sound(entry.id)
                # A spawned run is listed here too. It shares no history, and may be live.
                if without_prompts(records) and submission_in(records).conversation == id:
                    log = await store.claim("run", entry.id)
                    try:
                        if left := without_prompts(await store.read_to_copy("run", entry.id)):
                            await log.rewrite(left, entry)
                    finally:
                        await log.release()

    async def save(self) -> None:
        """The conversation's own log comes last, so that after a crash the same change can be asked for again."""
        try:
            for part in sorted(self._records, reverse=True):
                first = self._was[part]
                created = first.created if isinstance(first, Rewritten) else first.time
                await self._write(self._logs[self.id + part], self.id, part, created)
        finally:
            caches.drop(self._logs)

    async def save_changed(self, log: Log, change: Callable[[list[Record]], list[Record]]) -> None:
        """Rewrite the conversation's own log, which the caller holds, and none of its pinned actors'."""
        self._logs[self.id] = log
        await self._read(())
        self._records[""] = change(self.records)
        await self.save()

    async def save_as(self, new_id: str) -> None:
        taken = Conflict(f"the conversation id {new_id!r} is taken. Choose another id.")
        async with AsyncExitStack() as releases:
            logs = {}
            for part in sorted(self._records):
                try:
                    logs[part] = log = await self._store.claim("conversation", new_id + part)
                except Busy:
                    raise taken from None
                releases.push_async_callback(log.release)
                if log.records and not part:
                    raise taken
            for part, log in reversed(logs.items()):
                await self._write(log, new_id, part, time())

    async def _write(self, log: Log, id: str, part: str, created: float) -> None:
        records = self._records[part]
        title = next((record.title for record in records if isinstance(record, TurnQueued)), "")
        mark = Rewritten("", self._was[part].actor, time(), self.principal, created, title)
        last = turns[-1].outcome if (turns := turns_in(records)) else None
        whole = [mark, *records, mark]
        await log.rewrite(whole, conversation_entry(id + part, whole, last, self.principal))


def _outer(run_id: str) -> str:
    """The run that a pinned contract's run is part of."""
    return run_id.partition(PINNED)[0]
