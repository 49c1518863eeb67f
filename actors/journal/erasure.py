"""Deleting runs and conversations, with all that other logs and this process hold of them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from time import time

from remit.actors.journal import caches
from remit.actors.journal.records import Rewritten
from remit.actors.journal.store import UNFINISHED, LogEntry, Shelf, Store, Whose
from remit.actors.journal.turns import Draft, is_of_format_1
from remit.protocol.errors import Busy, JournalError, Unavailable

_DELETED_AT_ONCE = 512


class Eraser:
    """`runs_deleted` is told of the runs that have gone."""

    def __init__(self, store: Store, runs_deleted: Callable[[Collection[str]], None]) -> None:
        self._store, self._runs_deleted = store, runs_deleted

    async def logs(self, runs: Collection[str] = (), conversations: Collection[str] = ()) -> None:
        """All or none."""
        await self._store.erase({"run": runs, "conversation": conversations})
        self._runs_deleted(runs)
        caches.drop(conversations)

    async def turns(self, turns: dict[str, list[str]], runs: Collection[str], whole: Collection[str] = ()) -> None:
        """Take turns out of conversations, by their runs' ids. Delete `runs`, and the conversations in `whole`."""
        async with AsyncExitStack() as claims:
            drafts = [await claims.enter_async_context(Draft(self._store, id).claimed()) for id in turns]
            drafts = [draft for draft in drafts if any(map(draft.mentions, turns[draft.id]))]
            for draft in drafts:
                if any(map(draft.has_finished, turns[draft.id])):
                    await draft.refuse_if_unfinished(but=turns[draft.id])
                for run_id in turns[draft.id]:
                    draft.take_out(run_id)
            # No run of a claimed conversation is live, so its turns can go first, and a crash leaves the run to be
            # deleted again. Any other log may be held, and must be tried before anything has changed.
            others_first = bool(whole) or not set(runs) <= {id for ids in turns.values() for id in ids}
            if others_first:
                await self.logs(runs, whole)
            for draft in drafts:
                await draft.save()
            if not others_first:
                await self.logs(runs)

    async def principal(self, principal: str | None) -> int:
        runs = await self._store.entries("run", principal=principal)
        own = {entry.id for entry in await self._store.entries("conversation", principal=principal)}
        # Format 1 let one principal send to another's conversation.
        elsewhere = {id: turns for id, turns in _by_conversation(runs).items() if id not in own and "@@" not in id}
        await self.turns(elsewhere, [entry.id for entry in runs], own)
        self._store.forget_spending(principal)
        return len(runs) + len(own)

    async def older_than(self, seconds: float, principal: Whose, conversations: bool) -> int:
        store, cutoff = self._store, time() - seconds
        runs = await store.entries("run", principal=principal)
        old = [entry for entry in runs if entry.updated <= cutoff and entry.status not in UNFINISHED]
        idle = []
        if conversations:
            busy = {entry.conversation for entry in runs if entry.status in UNFINISHED}
            entries = await store.entries("conversation", principal=principal)
            idle = [entry.id for entry in entries if entry.updated <= cutoff and entry.id not in busy]
        count = await self._unless_held("conversation", idle) if idle else 0
        spared = {id for id in _by_conversation(old) if not await self._can_outlast_its_runs(id)}
        return count + await self._unless_held("run", [entry.id for entry in old if entry.conversation not in spared])

    async def _can_outlast_its_runs(self, conversation: str) -> bool:
        """One of format 1 is first given its principal and its messages, which only its runs hold."""
        try:
            records = await self._store.read("conversation", conversation)
            if records and not isinstance(records[0], Rewritten) and any(map(is_of_format_1, records)):
                async with Draft(self._store, conversation).claimed() as draft:
                    await draft.save()
        except (Busy, Unavailable):
            return False
        except JournalError:
            pass  # A corrupt one has nothing to lose.
        return True

    async def _unless_held(self, shelf: Shelf, ids: list[str]) -> int:
        """In small groups, so that live runs get their commits in between."""
        if len(ids) <= _DELETED_AT_ONCE:
            try:
                await (self.logs(runs=ids) if shelf == "run" else self.logs(conversations=ids))
                return len(ids)
            except Busy:
                if len(ids) == 1:
                    return 0
        half = len(ids) // 2
        return await self._unless_held(shelf, ids[:half]) + await self._unless_held(shelf, ids[half:])


def _by_conversation(runs: list[LogEntry]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in runs:
        if entry.conversation is not None:
            found.setdefault(entry.conversation, []).append(entry.id)
    return found
