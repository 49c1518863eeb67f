"""Deleting runs and conversations, with all that other logs and this process hold of them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import AsyncExitStack
from typing import Any

from remit.actors.journal import caches
from remit.actors.journal.store import PINNED, Check, LogEntry, Shelf, Store
from remit.actors.journal.turns import Draft
from remit.protocol.errors import Busy

_unawaited: set[asyncio.Task[None]] = set()


class Eraser:
    """`runs_deleted` is told of the runs that have gone."""

    def __init__(self, store: Store, runs_deleted: Callable[[Collection[str]], None]) -> None:
        self._store, self._runs_deleted = store, runs_deleted

    async def logs(
        self, runs: Collection[str] = (), conversations: Collection[str] = (), check: Check | None = None
    ) -> None:
        """All or none. The runs and histories of pinned contracts go with the log that they were part of."""

        async def check_all() -> None:
            if await self._with_inner_logs(runs, conversations) != ids:
                raise Busy("a pinned contract began while its run was being deleted. Try again.")
            if check is not None:
                await check()

        ids = await self._with_inner_logs(runs, conversations)
        await self._store.erase(ids, check_all)
        self._runs_deleted(ids["run"])
        caches.drop(ids["conversation"])

    async def _with_inner_logs(self, runs: Collection[str], conversations: Collection[str]) -> dict[Shelf, set[str]]:
        # A run outside any conversation stands in for one.
        outer = [*conversations, *(f"{PINNED}{id}" for id in runs)]
        return {
            "run": {*runs, *await self._inner("run", runs)},
            "conversation": {*conversations, *await self._inner("conversation", outer)},
        }

    async def _inner(self, shelf: Shelf, ids: Collection[str]) -> list[str]:
        """A lone system has let users choose ids that only look like these. A pool's actor is named `ACTOR@POOL`."""
        inner = []
        for id in await self._store.inner_logs(shelf, ids) if ids else ():
            records = await self._store.read_if_sound(id, shelf)
            if not records or "@" in records[0].actor:
                inner.append(id)
        return inner

    async def turns(self, turns: dict[str, list[str]], runs: Collection[str], whole: Collection[str] = ()) -> None:
        """Take turns out of conversations, by their runs' ids. Delete `runs`, and the conversations in `whole`."""
        async with AsyncExitStack() as claims:
            drafts = [await claims.enter_async_context(Draft(self._store, id).claimed()) for id in turns]
            drafts = [draft for draft in drafts if any(map(draft.may_hold, turns[draft.id]))]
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
                await draft.erase_later_prompts()
                await draft.save()
            if not others_first:
                await self.logs(runs)

    async def principal(self, principal: str | None) -> int:
        runs = await self._store.entries("run", principal=principal)
        own = {entry.id for entry in await self._store.entries("conversation", principal=principal)}
        # A stored run may have its turn in another principal's conversation.
        elsewhere = {id: turns for id, turns in _by_conversation(runs).items() if id not in own and PINNED not in id}
        await self.turns(elsewhere, [entry.id for entry in runs], own)
        self._store.forget_spending(principal)
        return len(runs) + len(own)


def scrub_unawaited(scrub: Coroutine[Any, Any, None]) -> None:
    """For a caller that was cancelled, and so can neither wait nor be told of a failure."""

    def note_end(task: asyncio.Task[None]) -> None:
        _unawaited.remove(task)
        if task.cancelled() or task.exception():
            logging.getLogger("remit").warning(
                "An erasure was cancelled, and what it had deleted may still be in the journal's files. "
                "To clear them, call prune with any age."
            )

    _unawaited.add(task := asyncio.create_task(scrub))
    task.add_done_callback(note_end)


def _by_conversation(runs: list[LogEntry]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in runs:
        if entry.conversation is not None:
            found.setdefault(entry.conversation, []).append(entry.id)
    return found
