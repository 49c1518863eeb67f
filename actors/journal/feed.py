"""How readers follow a live run.

A reader holds a position in the run's log, and reads on when it is told of a change. So an absent reader costs
nothing, and a slow one holds nothing up. Only streamed text and progress are not in the log; the newest are kept here.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from time import time

from remit.actors.journal.records import ROOT, Record, RecordsDropped

TRANSIENT_RECORDS = 2_048


class EventFeed:
    __slots__ = ("_newest", "announced", "is_watched", "relay", "waiters")

    def __init__(self) -> None:
        self.is_watched = False
        """Whether anyone could read what is announced. If not, streamed text need not be passed on at all."""
        self.relay: Callable[[Record], None] | None = None
        """Is also given each announced record, to send it to readers in other processes."""
        self.announced = 0
        self.waiters: list[asyncio.Future[None]] | None = None
        self._newest: deque[tuple[int, Record]] | None = None

    def announce(self, record: Record, position: int) -> None:
        """Pass on a record that is not stored. It comes after `position` stored ones."""
        if self._newest is None:
            self._newest = deque(maxlen=TRANSIENT_RECORDS)
        self._newest.append((position, record))
        self.announced += 1
        if self.relay is not None:
            self.relay(record)
        if self.waiters:
            self.notify()

    def changed(self) -> asyncio.Future[None]:
        """Resolves at the next `notify`."""
        future = asyncio.get_running_loop().create_future()
        self.waiters = [*(waiter for waiter in self.waiters or () if not waiter.done()), future]
        return future

    def notify(self) -> None:
        waiters, self.waiters = self.waiters or (), None
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


class FeedReader:
    """One reader's place in a run: how many stored records, and how many announced ones, it has had."""

    def __init__(self, feed: EventFeed, stored: Sequence[Record], position: int) -> None:
        self._feed, self._stored, self._position, self._announced = feed, stored, position, 0

    def read(self, end: int, owner: str) -> list[Record]:
        """All that is new, in order, up to the stored record at `end`."""
        feed, batch = self._feed, list[Record]()
        missed, self._announced = feed.announced - self._announced, feed.announced
        kept = list(islice(reversed(feed._newest or ()), missed))
        if missed > len(kept):
            batch.append(RecordsDropped(ROOT, owner, time(), missed - len(kept)))
        for position, record in reversed(kept):
            batch += self._stored_until(position)
            batch.append(record)
        batch += self._stored_until(end)
        return batch

    def _stored_until(self, end: int) -> Sequence[Record]:
        start, self._position = self._position, max(self._position, end)
        return self._stored[start:end]
