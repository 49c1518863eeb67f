"""Passing a request to the node that holds its run, and serving the requests that other nodes pass to this one.

A reply may be lost, so any request may be made twice. A run's id, or a request's key, makes that harmless.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from remit.actors.journal.store import Fenced, Held, Shelf
from remit.actors.runs.driver import RunDriver
from remit.actors.runs.following import news_from
from remit.actors.runs.local import LocalRuns
from remit.actors.runs.parcels import pack_news
from remit.actors.runs.post import NotHere
from remit.actors.runs.requests import REQUESTS, HandedOn, Receipt, RunRequest
from remit.protocol.errors import JournalError, Overloaded
from remit.protocol.lifecycle import PARKED
from remit.protocol.messages import Submission


class Neighbours:
    def __init__(self, runs: LocalRuns, deliver: Callable[[str, RunRequest], Awaitable[RunDriver | None]]) -> None:
        self._runs, self._deliver = runs, deliver

    async def forward(self, held: Held, run_id: str, request: RunRequest, until: float) -> bool:
        """Says whether the holder has recorded it."""
        if request.deps is not None and held.shelf == "conversation":
            return False  # The run needs these deps, which cannot cross. So it goes on here, once that is free.
        request.is_repeat = True
        fields = [type(request).__name__, request.key, request.fields]
        position = await self._ask(held, "request", run_id, fields, until)
        request.position = request.position if position is None else position
        return position is not None

    async def send(self, run_id: str, submission: Submission | None, deps: Any = None) -> Receipt:
        """Have a run started or, without a `submission`, resumed. It may be here or elsewhere."""
        if submission is None:
            return await self._receipt_of(self._runs.driver_of(run_id, deps), None)
        driver, is_new = await self._runs.driver_for(submission, deps)
        receipt = await self._receipt_of(driver, submission)
        return receipt._replace(began=receipt.began and is_new)

    async def send_again(self, driver: RunDriver) -> Receipt:
        """For a driver that found the run held, or lost it."""
        return await self._receipt_of(driver, driver.submission if not driver.known_records else None)

    async def _receipt_of(self, driver: RunDriver, submission: Submission | None) -> Receipt:
        runs, patience, deps = self._runs, self._runs.patience(), driver.given_deps
        while True:
            try:
                await driver.stored()
                if driver.error is not None:
                    raise driver.error
                return Receipt(driver.known_records, driver.has_started_run)
            except HandedOn as handed:
                return handed.receipt
            except Fenced:
                await driver.finished()
            except Held as held:
                may_cross = deps is None or held.shelf == "run"
                if may_cross and (position := await self._ask(held, "resume", driver.id, None)) is not None:
                    return Receipt(position)
                await patience.pause(held)
            driver = (await runs.driver_for(submission, deps))[0] if submission else runs.driver_of(driver.id, deps)

    async def _ask(self, held: Held, what: str, run_id: str, value: Any, until: float | None = None) -> Any:
        return await self._runs.post.ask(held.holder, what, run_id, [held.shelf, held.id, value], until)

    # The holder's side.

    async def serve(self, what: str, run_id: str, value: Any) -> Any:
        if what == "read":
            driver = self._runs.live.get(run_id)
            if driver is None or (news := await news_from(driver, *value)) is None:
                raise NotHere
            return pack_news(*news)
        shelf, id, value = value
        if not self._holds(shelf, id):
            raise NotHere
        try:
            return await self._serve(what, run_id, value)
        except Exception as error:
            # What is wrong with this node, its code or its load need not be wrong with the asker.
            if isinstance(error, JournalError | Overloaded) or self._runs.services.closing:
                raise NotHere from error
            raise

    async def _serve(self, what: str, run_id: str, value: Any) -> Any:
        if what == "request":
            kind, key, fields = value
            request = REQUESTS[kind](*fields)
            request.key, request.is_repeat = key, True
            await self._deliver(run_id, request)
            return request.position
        if what == "submit":
            if value.to not in self._runs.tree.names:
                raise NotHere
            return list(await self.send(run_id, value))
        return (await self.send(run_id, None)).position if what == "resume" else True

    def _holds(self, shelf: Shelf, id: str) -> bool:
        """A run that is warm here counts as held. Passing on only what is held keeps requests from going round."""
        runs = self._runs
        if shelf == "conversation":
            return id in runs.conversations.active and runs.conversations.active[id].claimed
        if (warm := runs.warm.get(id)) is not None:
            return warm.phase is PARKED and not runs.services.closing
        return id in runs.live and runs.live[id].has_log
