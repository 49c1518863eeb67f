"""What becomes of a submission whose conversation or run another node holds."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from remit.actors.journal.records import TurnQueued
from remit.actors.journal.store import UNFINISHED, Held, Store
from remit.actors.journal.summary import submission_in
from remit.actors.runs.patience import Patience
from remit.actors.runs.post import Post
from remit.actors.runs.requests import HandedOn, Receipt, require_same
from remit.protocol.errors import Busy, Conflict
from remit.protocol.messages import Submission


class Admission:
    """Deps and model objects cannot cross. So unless it `can_cross`, it waits here until its conversation is free."""

    def __init__(
        self,
        store: Store,
        post: Post,
        cancel: Callable[[str, bool], Awaitable[object]],
        submission: Submission,
        can_cross: bool,
    ) -> None:
        self._store, self._post, self._cancel = store, post, cancel
        self._submission, self._can_cross = submission, can_cross

    async def claim_or_pass_on(self, held: Held, claim: Callable[[], Awaitable[None]], patience: Patience) -> None:
        """Raises `HandedOn` if the holder takes it, and `Held` if it only joins a run that is known."""
        while True:
            if held.shelf == "run":
                await self._join_if_known(held)
            elif await (self._pass_on(held, patience.until) if self._can_cross else self._make_way(held)):
                patience.renew()
            await patience.pause(held)
            try:
                return await claim()
            except Held as again:
                held = again

    async def _join_if_known(self, held: Held) -> None:
        if records := await self._store.read("run", self._submission.run_id):
            require_same(submission_in(records), self._submission, self._post.services.renamed)
            raise held

    async def _pass_on(self, held: Held, until: float) -> bool:
        """Says whether the holder is at work, and may be waited for. It may have older code, or be shutting down."""
        id, ask = self._submission.run_id, self._post.ask
        if (reply := await ask(held.holder, "submit", id, [held.shelf, held.id, self._submission], until)) is not None:
            raise HandedOn(id, Receipt(*reply))
        return await ask(held.holder, "holds", id, [held.shelf, held.id, None]) is not None

    async def _make_way(self, held: Held) -> bool:
        sent, listed = self._submission, await self._store.entries("run", status=UNFINISHED, conversation=held.id)
        # Spawned runs and those that start later are listed under it too, and have no turn in it yet.
        queued = {each.step for each in await self._store.read("conversation", held.id) if isinstance(each, TurnQueued)}
        ahead = [entry for entry in listed if entry.id in queued]
        if any(entry.principal != sent.principal for entry in ahead):
            raise Conflict(f"the conversation id {held.id!r} is taken. Choose another id.")
        if any(entry.id == sent.run_id for entry in ahead):
            await self._join_if_known(Held("run", sent.run_id, held.holder))
        if ahead and sent.if_busy == "reject":
            raise Busy(f"conversation {held.id!r} is busy with run {ahead[-1].id}. Send again later.")
        if sent.if_busy == "interrupt":
            await asyncio.gather(*(self._cancel(entry.id, True) for entry in ahead))
        return bool(ahead)
