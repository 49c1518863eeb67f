"""How far a run's driver has got, and the ways to wait for it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from remit.actors.core.services import Services
from remit.actors.journal.feed import EventFeed
from remit.actors.journal.store import Fenced, Held, Log
from remit.actors.journal.summary import submission_in
from remit.actors.runs.attempt import Attempt
from remit.actors.runs.handle import Run
from remit.actors.runs.inbox import Inbox
from remit.actors.runs.requests import HandedOn, Receipt
from remit.protocol.errors import JournalError, ReplayError
from remit.protocol.lifecycle import CLOSED, OPEN, OPENING, STAGES, StageMove, after
from remit.protocol.messages import Outcome, Submission

if TYPE_CHECKING:
    from remit.actors.runs.conversation import Conversation


class DriverState:
    """With a `submission` the run is started, unless its id is known. Without one it is resumed."""

    stage = OPENING
    outcome: Outcome | None = None
    error: BaseException | None = None
    conversation: Conversation | None = None
    known_records = 0
    """How long the log was when it was claimed. For a new run that is 0."""
    final_records = 0
    """How long it was when it was released."""
    must_go_on = False
    """Whether it is there for more than a request. If so, a node that proves to hold the run is asked to resume it."""
    has_handle = False
    moved: Run | None = None
    """If it has a handle and the run is for another node: the handle that follows the run there."""
    log: Log
    attempt: Attempt
    _followers: Sequence[asyncio.Future[None]] = ()

    def __init__(self, services: Services, id: str, submission: Submission | None, deps: Any) -> None:
        self.services, self.id, self.submission, self.given_deps = services, id, submission, deps
        self.feed, self.inbox = EventFeed(), Inbox()

    @property
    def owner(self) -> str:
        if self.outcome is not None:
            return self.outcome.current_owner or ""
        if hasattr(self, "attempt"):
            return self.attempt.log.summary.owner
        return self.submission.to if self.submission else ""

    @property
    def has_log(self) -> bool:
        return hasattr(self, "log")

    @property
    def stored_submission(self) -> Submission | None:
        """What the run's log begins with. `submission` may be that of a caller who tried to join it."""
        return submission_in(self.log.records) if self.has_log and self.log.records else None

    @property
    def has_moved(self) -> bool:
        """Whether it ended because the run is for another node."""
        return isinstance(self.error, Held | HandedOn | Fenced)

    @property
    def has_started_run(self) -> bool:
        if isinstance(self.error, HandedOn):
            return self.error.receipt.began
        return not (self.known_records or isinstance(self.error, Held))

    def handed_on(self) -> HandedOn:
        """To be raised once what it was asked for is in the log, if another node is to do the work."""
        return HandedOn(self.id, Receipt(len(self.log.records), not self.known_records))

    def _move(self, move: StageMove) -> None:
        self.stage = after(STAGES, self.stage, move)
        if self.feed.waiters:
            self.feed.notify()

    def finish(self) -> None:
        """`outcome` or `error` has been set. Tell all who wait for it."""
        if self.stage is OPENING:
            self._move("close")
        self._move("release")
        if self.outcome is not None:
            del self.attempt  # A handle may keep this driver for long.
        self.inbox.give_up()
        for follower in self._followers:
            if not follower.done():
                follower.set_result(None)

    async def opened(self) -> None:
        """Return once it takes requests, or has finished."""
        while self.stage not in (OPEN, CLOSED):
            await self.feed.changed()

    async def stored(self) -> None:
        """Return once all that is in its log so far is on disk. Raises only if that failed."""
        if self.stage is not OPEN:
            await self.opened()
        if self.stage is OPEN:
            if self.conversation is not None:
                await self.conversation.log.flush()
            return await self.log.flush()
        await self.finished()
        if isinstance(self.error, JournalError) and not isinstance(self.error, ReplayError):
            raise self.error

    async def accepted(self) -> None:
        """Return once the submission, or the request to resume, is in the journal. Raises its refusal."""
        try:
            await self.stored()
        except Fenced:
            await self.finished()
        if self.moved is not None:
            await self.moved.accepted()
        elif self.stage is CLOSED and self.outcome is None:
            await self.result()

    def finished(self) -> asyncio.Future[None]:
        follower: asyncio.Future[None] = self.services.loop.create_future()
        if self.stage is CLOSED:
            follower.set_result(None)
        elif not self._followers:
            self._followers = (follower,)
        else:
            self._followers = (*[each for each in self._followers if not each.done()], follower)
        return follower

    async def result(self) -> Outcome:
        if self.stage is not CLOSED:
            await self.finished()
        if self.outcome is not None:
            return self.outcome
        if self.moved is not None:
            return await self.moved
        raise self.error or RuntimeError(f"run {self.id} ended without an outcome")
