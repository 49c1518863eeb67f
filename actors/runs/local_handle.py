"""The handle on a run whose driver is in this process."""

from __future__ import annotations

from collections.abc import AsyncIterator
from time import time
from typing import TYPE_CHECKING, Any

from remit.actors.journal.feed import FeedReader
from remit.actors.journal.records import ROOT, Ended, Parked, Record
from remit.actors.runs.handle import Run
from remit.protocol.lifecycle import CLOSED, OPEN
from remit.protocol.messages import Outcome

if TYPE_CHECKING:
    from remit.actors.runs.driver import RunDriver


class LocalRun(Run):
    """Its events begin at the record `since`, or else where the log stood when it was claimed."""

    __slots__ = ("_driver", "_since")

    def __init__(self, driver: RunDriver, started: bool, since: int | None = None) -> None:
        super().__init__(driver.runs.services, driver.runs, driver.id, started)
        self._driver, self._since, driver.feed.is_watched = driver, since, True

    def ignore_events(self) -> None:
        self._driver.feed.is_watched = not self.started

    @property
    def started(self) -> bool:
        return self._submitted and not self._driver.known_records

    @property
    def current_owner(self) -> str:
        return self._driver.owner

    def _outcome(self) -> Any:
        return self._driver.result()

    async def _cancel(self) -> Outcome:
        driver = self._driver
        if driver.outcome is None or driver.outcome.status == "waiting":
            driver.outcome = await super()._cancel()
        return driver.outcome

    async def _accepted(self) -> None:
        driver = self._driver
        while driver.stage not in (OPEN, CLOSED):
            await driver.feed.changed()
        await (driver.log.flush() if driver.stage is OPEN else driver.result())

    async def record_batches(self) -> AsyncIterator[list[Record]]:
        driver = self._driver
        await self._accepted()
        records = driver.log.records
        reader = FeedReader(driver.feed, records, driver.known_records if self._since is None else self._since)
        while True:
            is_over = driver.stage is CLOSED
            # In memory, a later driver may be appending to the same list. It has a handle of its own.
            batch = reader.read(driver.final_records or len(records), driver.owner)
            if batch := [record for record in batch if not isinstance(record, Parked | Ended)]:
                # Nothing is reported before it is on disk.
                await (driver.log.flush() if driver.stage is OPEN else driver.result())
                yield batch
            elif not is_over:
                await driver.feed.changed()
            if is_over:
                yield [Ended(ROOT, driver.owner, time(), await driver.result())]
                return
