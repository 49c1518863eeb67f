"""The handle on a run that may be anywhere in a cluster."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import nats.errors
from nats.aio.msg import Msg

from remit.actors.cluster.names import pool_of
from remit.actors.cluster.nats.subject import LogSubject
from remit.actors.cluster.pools import FollowedRun, RequestKind
from remit.actors.cluster.records import DeadLettered
from remit.actors.journal.encoding import unpack_alone
from remit.actors.journal.records import Ended, Parked, Record
from remit.actors.journal.summary import RunSummary
from remit.protocol import codec
from remit.protocol.errors import Closed, CodecError, DeadLetter, NotFound, NoWorker, ReplayError, Unavailable
from remit.protocol.messages import Outcome

if TYPE_CHECKING:
    from remit.actors.cluster.nats.dispatcher import ClusterDispatcher


class AnswerRefused(DeadLetter, ReplayError):
    """No worker's code could go on with the run, so the answer does not count, and the run waits as before."""


class RemoteRun(FollowedRun):
    """Sends one request, then follows the run's log until it ends or waits.

    Whoever writes to a log also announces it. An announcement may be lost, so the log is read after a gap or a silence.
    """

    def __init__(self, cluster: ClusterDispatcher, id: str, what: RequestKind, value: Any) -> None:
        super().__init__(cluster.services, cluster, id, submitted=what == "submit")
        self._cluster, self._subject = cluster, LogSubject(cluster.wire, "run", id)
        self._first_actor: str = value.to if what == "submit" else ""
        self._seen: list[Record] = []
        self._taken = 0
        self._news: list[bytes] = []
        self._has_news, self._changed = asyncio.Event(), asyncio.Event()
        self._end: Outcome | Exception | None = None
        self.sent: asyncio.Future[bool] = cluster.services.loop.create_future()
        cluster.services.spawn(self._watch(what, value))

    @property
    def current_owner(self) -> str:
        if isinstance(self._end, Outcome) and self._end.current_owner:
            return self._end.current_owner
        return self.summary.owner if self.summary else self._first_actor

    @property
    def _pool(self) -> str:
        return pool_of(self.summary.submission.to if self.summary else self._first_actor)

    async def _watch(self, what: RequestKind, value: Any) -> None:
        subscription = None
        try:
            await self._services.opened()
            subscription = await self._cluster.wire.nc.subscribe(self._subject.news, cb=self._hear)
            self._since = await self._cluster.request(self.id, what, value)
            self._first_event = self._since if what == "answer" else 0
            if self._since:
                self._submitted = False
                await self._read()
            self.sent.set_result(True)
            await self._follow()
        except Exception as error:
            self._end = Unavailable(str(error)) if isinstance(error, nats.errors.Error) else error
        finally:
            self._end = self._end or Closed(f"this system shut down before run {self.id} ended. The cluster goes on.")
            self._changed.set()
            if not self.sent.done():
                self.sent.set_result(False)
            if subscription is not None:
                with suppress(nats.errors.Error):
                    await subscription.unsubscribe()

    async def _hear(self, message: Msg) -> None:
        self._news.append(message.data)
        self._has_news.set()

    async def _follow(self) -> None:
        loop, patience = self._services.loop, self._cluster.wire.cluster.patience
        pause, attended = patience / 120, loop.time()
        # The NATS client can swallow a cancellation, which the task still counts.
        while self._end is None and not _is_cancelled():
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._has_news.wait()
            self._has_news.clear()
            news, self._news = self._news, []
            for data in news:
                await self._take_news(data)
            if not news:
                pause = min(2 * pause, patience / 6)
                await self._read()
            if news or self._end is not None or await self._cluster.queue.has_worker(self._pool):
                attended = loop.time()
            elif loop.time() - attended > patience:
                raise NoWorker(
                    f"no worker has served the pool {self._pool!r} for {patience:g} seconds. Start one for run "
                    f"{self.id} with: remit worker TARGET --cluster URL --pool {self._pool}"
                )

    async def _take_news(self, data: bytes) -> None:
        try:
            previous, tip, block = codec.decode(data)
        except (CodecError, TypeError, ValueError):
            return
        if tip is None:
            self._seen += [unpack_alone(block)] if self._end is None else ()
            self._changed.set()
        elif previous == self._subject.tip and block:
            self._subject.add(tip, block)
            self._take_records()
        elif tip > self._subject.tip:
            await self._read()

    async def _read(self) -> None:
        await self._subject.refresh()
        if not self._subject.records:
            raise NotFound(f"run {self.id} has been deleted")
        self._take_records()

    def _take_records(self) -> None:
        records = self._subject.records
        summary = self.summary = self.summary or RunSummary(records[:1])
        while self._end is None and (index := self._taken) < len(records):
            record, self._taken = records[index], index + 1
            summary.take(record)
            if not isinstance(record, Parked | Ended | DeadLettered):
                self._seen += [record] if index >= self._first_event else ()
            elif index < self._since:
                continue  # It is from before this handle's request.
            elif isinstance(record, DeadLettered):
                self._end = (AnswerRefused if record.returns_answers else DeadLetter)(record.reason)
            else:
                self._end = summary.outcome_at(record)
                self._seen.append(Ended(record.step, record.actor, record.time, self._end))
        self._changed.set()

    async def _accepted(self) -> None:
        if not await asyncio.shield(self.sent):
            await self._outcome()

    async def _outcome(self) -> Outcome:
        while self._end is None:
            self._changed.clear()
            await self._changed.wait()
        if isinstance(self._end, Exception):
            raise self._end
        return self._end

    async def record_batches(self) -> AsyncIterator[list[Record]]:
        position = 0
        while self._end is None or position < len(self._seen):
            if batch := self._seen[position:]:
                position += len(batch)
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        await self._outcome()


def _is_cancelled() -> bool:
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0
