"""Reading and tidying a journal, with or without a system."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Coroutine
from contextlib import suppress
from datetime import timedelta
from time import time
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self, TypeVar, get_args

from pydantic import Field

from remit.actors.journal.listings import conversation_entry
from remit.actors.journal.opening import store_for
from remit.actors.journal.records import Record, TurnEnded, TurnQueued
from remit.actors.journal.store import UNFINISHED, LogEntry, Shelf, Store
from remit.actors.journal.summary import RunSummary, outcome_in
from remit.protocol.errors import Busy, JournalError, NotFound
from remit.protocol.messages import Outcome, Status
from remit.protocol.options import Count, Seconds, checked, require_choice

if TYPE_CHECKING:
    from remit.protocol.events import Event

T = TypeVar("T")
Age = Annotated[timedelta, Field(ge=timedelta(0))]
_DELETED_AT_ONCE = 512


class StoreOwner(Protocol):
    """The open system whose store a `Journal` reads."""

    async def use_store(self, work: Coroutine[Any, Any, T]) -> T: ...

    def runs_deleted(self, ids: Collection[str]) -> None: ...


class Journal:
    """`system.journal`, or on its own: `async with Journal("file.db") as journal`."""

    def __init__(self, journal: str | os.PathLike[str] | Store, owner: StoreOwner | None = None) -> None:
        self._store, self._owner = store_for(journal), owner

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
    ) -> list[LogEntry]:
        """Newest first."""
        status = [status] if isinstance(status, str) else status
        for each in status or ():
            require_choice("runs", "status", each, (*UNFINISHED, *get_args(Status)))
        return await self._do(self._store.entries("run", status=status, conversation=conversation, limit=limit))

    async def conversations(self, *, limit: int | None = None) -> list[LogEntry]:
        return await self._do(self._store.entries("conversation", limit=limit))

    async def records(self, run_id: str) -> list[Record]:
        return await self._read("run", run_id)

    async def events(self, run_id: str) -> list[Event]:
        """All that a run has reported so far, except text deltas and progress."""
        from remit.actors.journal.events import events_in

        return list(events_in(await self.records(run_id)))

    async def outcome(self, run_id: str) -> Outcome | None:
        """How a run ended or what it waits for; `None` if it is under way or its process died."""
        return outcome_in(await self.records(run_id))

    async def histories(self, conversation: str) -> dict[str, list[Any]]:
        """What each actor remembers of a conversation, by its place in the topology."""
        histories: dict[str, list[Any]] = {}
        for record in await self._read("conversation", conversation):
            for key, entries in record.added.items() if isinstance(record, TurnEnded) else ():
                histories.setdefault(key, []).extend(entries)
        return histories

    async def turns(self, conversation: str) -> list[tuple[str, Outcome]]:
        """Each finished turn's message and outcome, oldest first. Of a deleted run's message only the start is left."""
        records = await self._read("conversation", conversation)
        titles = {record.step: record.title for record in records if isinstance(record, TurnQueued)}
        turns = []
        for record in records:
            if isinstance(record, TurnEnded) and record.outcome is not None:
                if run := await self._do(self._store.read("run", record.step)):
                    summary = RunSummary(run)
                    turns.append((summary.submission.goal, summary.with_artifacts(record.outcome)))
                else:
                    turns.append((titles[record.step], record.outcome))
        return turns

    async def fork(self, conversation: str, new_id: str) -> None:
        """Start a new conversation from the finished turns of another."""
        records = await self._read("conversation", conversation)
        turns = {record.step: record.outcome for record in records if isinstance(record, TurnEnded)}

        async def write_copy() -> None:
            log = await self._store.claim("conversation", new_id)
            try:
                if log.records:
                    raise Busy(f"conversation {new_id!r} exists. Choose another id.")
                for record in records:
                    if record.step in turns:
                        (copied := copy.copy(record)).time = time()
                        log.append(copied)
                if turns:
                    log.describe(conversation_entry(new_id, log.records, next(reversed(turns.values()))))
            finally:
                await log.release()

        await self._do(write_copy())

    async def delete_run(self, run_id: str) -> None:
        with suppress(JournalError):  # A log that cannot be read can still be deleted.
            await self.records(run_id)
        await self._delete("run", [run_id])

    async def delete_conversation(self, conversation: str) -> None:
        """Delete a conversation and its runs."""
        with suppress(JournalError):
            await self._read("conversation", conversation)
        await self._delete("run", [entry.id for entry in await self.runs(conversation=conversation)])
        await self._delete("conversation", [conversation])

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
                await self._delete(shelf, ids)
                return len(ids)
            except Busy:
                if len(ids) == 1:
                    return 0
        half = len(ids) // 2
        return await self._delete_unless_held(shelf, ids[:half]) + await self._delete_unless_held(shelf, ids[half:])

    async def _delete(self, shelf: Shelf, ids: list[str]) -> None:
        async def delete() -> None:
            await self._store.delete(shelf, ids)
            if shelf == "run" and self._owner is not None:
                self._owner.runs_deleted(ids)

        await self._do(delete())

    async def _read(self, shelf: Shelf, id: str) -> list[Record]:
        if not (records := await self._do(self._store.read(shelf, id))):
            raise NotFound(f"no {shelf} has the id {id!r} in this journal")
        return records

    async def _do(self, work: Coroutine[Any, Any, T]) -> T:
        return await (work if self._owner is None else self._owner.use_store(work))
