"""The handle on a run whose driver is in this process. If the run moves on to another, the handle follows it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from time import time
from typing import Any

from remit.actors.journal.feed import SEQ_STEP, Item, items_after, seq_at
from remit.actors.journal.records import ROOT, Ended, Parked
from remit.actors.runs.driver_state import DriverState
from remit.actors.runs.handle import Dispatcher, Run
from remit.protocol.errors import RemitError
from remit.protocol.lifecycle import CLOSED
from remit.protocol.messages import Outcome

_RESTS = (Parked, Ended)


class LocalRun(Run):
    """Its events begin at the record `since`, or else where the log stood when it was claimed."""

    __slots__ = ("_driver", "_since")

    def __init__(self, dispatcher: Dispatcher, driver: DriverState, started: bool, since: int | None = None) -> None:
        super().__init__(driver.services, dispatcher, driver.id, started)
        self._driver, self._since = driver, since
        driver.feed.is_watched = driver.has_handle = driver.must_go_on = True

    def ignore_events(self) -> None:
        self._driver.feed.is_watched = not self.started

    @property
    def started(self) -> bool:
        return self._submitted and self._driver.has_started_run

    @property
    def current_owner(self) -> str:
        driver = self._driver
        return driver.owner if driver.moved is None or driver.outcome else driver.moved.current_owner

    def _outcome(self) -> Any:
        return self._driver.result()

    async def _cancel(self) -> Outcome:
        driver = self._driver
        if driver.outcome is None or driver.outcome.status == "waiting":
            driver.outcome = await super()._cancel()
        return driver.outcome

    def _accepted(self) -> Any:
        return self._driver.accepted()

    async def record_batches(self) -> AsyncIterator[list[Item]]:
        driver = self._driver
        await driver.accepted()
        after = seq_at(driver.known_records if self._since is None else self._since)
        records = driver.log.records if driver.has_log else []
        feed, on_disk = driver.feed, 0
        while driver.moved is None:
            is_over = driver.stage is CLOSED
            # In memory, a later driver may be appending to the same list. It has a handle of its own.
            end = driver.final_records or len(records)
            has_new_records = end * SEQ_STEP > after
            if not (has_new_records or feed.seq > after or is_over):
                await feed.changed()
                continue
            batch = items_after(after, records, end, feed.live_after(after))
            if is_over:
                batch = [item for item in batch if item[0] <= seq_at(end)]
            if has_new_records:
                batch = [item for item in batch if type(item[1]) not in _RESTS]
            if batch:
                try:
                    if end > on_disk and driver.log.is_slow:
                        await driver.stored()  # Nothing is reported before it is on disk.
                except RemitError:
                    await driver.finished()
                    if driver.moved is None:
                        raise
                    break
                after, on_disk = batch[-1][0], end
                # The last records go with the end, so that a reader with a pace does not pause between the two.
                if not is_over or driver.outcome is None:
                    yield batch
                    batch = []
            elif not is_over:
                await feed.changed()
            if is_over:
                outcome, last = await driver.result(), records[end - 1] if end else None
                at = (last.step, last.actor, last.time) if isinstance(last, _RESTS) else (ROOT, driver.owner, time())
                yield [*batch, (seq_at(end), Ended(*at, outcome))]
                return
        assert driver.moved is not None
        async for batch in driver.moved.record_batches():
            if batch := [item for item in batch if item[0] > after or isinstance(item[1], Ended)]:
                yield batch
