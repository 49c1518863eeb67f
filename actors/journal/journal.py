"""Reading and tidying a journal, with or without a system."""

from __future__ import annotations

import os
from collections.abc import Collection, Coroutine
from datetime import timedelta
from time import time
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar, get_args

from pydantic import Field

from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.store import UNFINISHED, Entry, Record, Shelf, Store
from remit.actors.runs.conversation import entry_of
from remit.protocol.errors import Busy, NotFound
from remit.protocol.messages import Outcome, Status
from remit.protocol.options import Count, Seconds, checked, require_choice

if TYPE_CHECKING:
    from remit.actors.runs.engine import Runtime
    from remit.protocol.events import Event

T = TypeVar("T")
Age = Annotated[timedelta, Field(ge=timedelta(0))]
_DELETED_AT_ONCE = 512


def store_for(journal: str | os.PathLike[str] | Store | None) -> Store:
    if journal is None or isinstance(journal, Store):
        return MemoryStore() if journal is None else journal
    from remit.actors.journal.sqlite import SqliteStore

    return SqliteStore(journal)


class Journal:
    """`system.journal`, or on its own: `async with Journal("file.db") as journal`."""

    def __init__(self, journal: str | os.PathLike[str] | Store, runtime: Runtime | None = None) -> None:
        self._store, self._runtime = store_for(journal), runtime

    async def __aenter__(self) -> Self:
        await self._store.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    @checked
    async def runs(
        self,
        *,
        status: str | Collection[str] | None = None,
        conversation: str | None = None,
        limit: Count | None = None,
    ) -> list[Entry]:
        """Newest first."""
        status = [status] if isinstance(status, str) else status
        for each in status or ():
            require_choice("runs", "status", each, (*UNFINISHED, *get_args(Status)))
        return await self._do(self._store.entries("run", status=status, conversation=conversation, limit=limit))

    async def conversations(self, *, limit: int | None = None) -> list[Entry]:
        return await self._do(self._store.entries("conversation", limit=limit))

    async def records(self, run_id: str) -> list[Record]:
        return await self._read("run", run_id)

    async def events(self, run_id: str) -> list[Event]:
        """All that a run has reported so far, except text deltas and progress."""
        from remit.actors.journal.records import event_of

        return [event for record in await self.records(run_id) if (event := event_of(run_id, record))]

    async def outcome(self, run_id: str) -> Outcome | None:
        """How a run ended or what it waits for; `None` if it is under way or its process died."""
        last = (await self.records(run_id))[-1]
        return last.value if last.kind in ("parked", "ended") else None

    async def histories(self, conversation: str) -> dict[str, list[Any]]:
        """What each actor remembers of a conversation, by its place in the topology."""
        histories: dict[str, list[Any]] = {}
        for record in await self._read("conversation", conversation):
            for key, entries in record.value[0].items() if record.kind == "turn" else ():
                histories.setdefault(key, []).extend(entries)
        return histories

    async def turns(self, conversation: str) -> list[tuple[str, Outcome]]:
        """Each finished turn's message and outcome, oldest first. Of a deleted run's message only the start is left."""
        records = await self._read("conversation", conversation)
        titles = {record.step: record.value for record in records if record.kind == "queued"}
        turns = []
        for record in records:
            if record.kind == "turn" and record.value[1] is not None:
                run = await self._do(self._store.read("run", record.step))
                turns.append((run[0].value[0].goal if run else titles[record.step], record.value[1]))
        return turns

    async def fork(self, conversation: str, new_id: str) -> None:
        """Start a new conversation from the finished turns of another."""
        records = await self._read("conversation", conversation)
        turns = {record.step: record.value[1] for record in records if record.kind == "turn"}

        async def copy() -> None:
            log = await self._store.claim("conversation", new_id)
            try:
                if log.records:
                    raise Busy(f"conversation {new_id!r} exists. Choose another id.")
                for record in records:
                    if record.step in turns:
                        log.append(record._replace(time=time()))
                if turns:
                    last = next(reversed(turns.values()))
                    log.describe(entry_of(new_id, log.records, last))
            finally:
                await log.release()

        await self._do(copy())

    async def delete_run(self, run_id: str) -> None:
        await self.records(run_id)
        await self._do(self._store.delete("run", [run_id]))

    async def delete_conversation(self, conversation: str) -> None:
        """Delete a conversation and its runs."""
        await self._read("conversation", conversation)
        runs = await self.runs(conversation=conversation)
        await self._do(self._store.delete("run", [entry.id for entry in runs]))
        await self._do(self._store.delete("conversation", [conversation]))

    @checked
    async def prune(self, older_than: Seconds | Age, *, conversations: bool = False) -> int:
        """Delete finished runs, and if asked idle conversations, untouched for `older_than` seconds. Counts them."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        cutoff, runs = time() - seconds, await self.runs()
        old: dict[Shelf, list[str]] = {
            "run": [e.id for e in runs if e.updated <= cutoff and e.status not in UNFINISHED]
        }
        if conversations:
            busy = {entry.conversation for entry in runs if entry.status in UNFINISHED}
            old["conversation"] = [e.id for e in await self.conversations() if e.updated <= cutoff and e.id not in busy]
        return sum([await self._delete_unless_held(shelf, ids) for shelf, ids in old.items()])

    async def _delete_unless_held(self, shelf: Shelf, ids: list[str]) -> int:
        """In small groups, so that live runs get their commits in between."""
        if len(ids) <= _DELETED_AT_ONCE:
            try:
                await self._do(self._store.delete(shelf, ids))
                return len(ids)
            except Busy:
                if len(ids) == 1:
                    return 0
        half = len(ids) // 2
        return await self._delete_unless_held(shelf, ids[:half]) + await self._delete_unless_held(shelf, ids[half:])

    async def _read(self, shelf: Shelf, id: str) -> list[Record]:
        if not (records := await self._do(self._store.read(shelf, id))):
            raise NotFound(f"no {shelf} has the id {id!r} in this journal")
        return records

    async def _do(self, work: Coroutine[Any, Any, T]) -> T:
        if (runtime := self._runtime) is None:
            return await work

        async def once_open() -> T:
            await runtime.opened()
            return await work

        return await runtime.bridge(once_open())
