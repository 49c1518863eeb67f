"""Deleting what has been untouched since a cut-off, while the journal is in use."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import get_args

from remit.actors.journal.erasure import Eraser
from remit.actors.journal.format_1.turns import needs_its_runs
from remit.actors.journal.store import PINNED, UNFINISHED, LogEntry, Query, Shelf, Store, Whose, outermost
from remit.actors.journal.turns import Draft
from remit.protocol.errors import Busy, JournalError, Unavailable
from remit.protocol.messages import Status

_FINISHED = [status for status in get_args(Status) if status not in UNFINISHED]
_LISTED_AT_ONCE = 4_096
_DELETED_AT_ONCE = 512
_CHECKED_AT_ONCE = 64


class Pruning:
    def __init__(self, store: Store, eraser: Eraser, cutoff: float) -> None:
        self._store, self._eraser, self._cutoff = store, eraser, cutoff

    async def run(self, principal: Whose, conversations: bool) -> int:
        count = 0
        if conversations:
            async for old in self._old("conversation", Query(principal=principal)):
                count += await self._erase("conversation", await self._unused("conversation", [e.id for e in old]))
        async for old in self._old("run", Query(_FINISHED, principal=principal)):
            own = {entry.conversation for entry in old if entry.conversation is not None}
            spared = {id for id in own if not await self._can_outlast_its_runs(id)}
            ids = [entry.id for entry in old if entry.conversation not in spared]
            pinned = await self._unused("run", [id for id in ids if PINNED in id])
            count += await self._erase("run", [*(id for id in ids if PINNED not in id), *pinned])
        return count

    async def _old(self, shelf: Shelf, query: Query) -> AsyncIterator[list[LogEntry]]:
        """In batches, the newest first. Each goes on from the time at which the last one ended."""
        created_by, seen = self._cutoff, set[str]()
        while True:
            limit = _LISTED_AT_ONCE + len(seen)
            batch = query._replace(limit=limit, created_by=created_by, updated_by=self._cutoff)
            found = await self._store.find(shelf, batch)
            yield [entry for entry in found if entry.id not in seen]
            if len(found) < limit:
                return
            created_by = found[-1].created
            seen = {entry.id for entry in found if entry.created == created_by}

    async def _erase(self, shelf: Shelf, ids: list[str]) -> int:
        """Those that are not in use. In small groups, so that live runs get their commits in between."""
        if not ids:
            return 0
        if len(ids) <= _DELETED_AT_ONCE:
            runs, conversations = (ids, []) if shelf == "run" else ([], ids)
            try:
                await self._eraser.logs(runs, conversations, partial(self._require_unused, shelf, ids))
                return len(ids)
            except Busy:
                if len(ids) == 1:
                    return 0
        half = len(ids) // 2
        return await self._erase(shelf, ids[:half]) + await self._erase(shelf, ids[half:])

    async def _require_unused(self, shelf: Shelf, ids: list[str]) -> None:
        if await self._unused(shelf, ids) != ids:
            raise Busy(f"a {shelf} was used while it was being pruned")

    async def _unused(self, shelf: Shelf, ids: Sequence[str]) -> list[str]:
        unused = []
        for start in range(0, len(ids), _CHECKED_AT_ONCE):
            group = ids[start : start + _CHECKED_AT_ONCE]
            verdicts = await asyncio.gather(*(self._is_unused(shelf, id) for id in group))
            unused += [id for id, is_unused in zip(group, verdicts, strict=True) if is_unused]
        return unused

    async def _is_unused(self, shelf: Shelf, id: str) -> bool:
        entry = await self._store.entry(shelf, id)
        if entry is None or entry.updated > self._cutoff or entry.status in UNFINISHED:
            return False
        if PINNED in id:
            # What a pinned actor keeps goes with the log that it is part of, and by itself only if that has gone.
            outer: Shelf = "run" if id.startswith(PINNED) else shelf
            if await self._store.entry(outer, outermost(id)):
                return False
        return shelf == "run" or not await self._store.entries("run", status=UNFINISHED, conversation=id, limit=1)

    async def _can_outlast_its_runs(self, conversation: str) -> bool:
        """One that needs them is first written anew, with what it takes from them."""
        try:
            if needs_its_runs(await self._store.read("conversation", conversation)):
                async with Draft(self._store, conversation).claimed() as draft:
                    await draft.save()
        except (Busy, Unavailable):
            return False
        except JournalError:
            pass  # A corrupt one has nothing to lose.
        return True
