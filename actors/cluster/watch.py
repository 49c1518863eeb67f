"""The handle on a run that may be anywhere in a cluster."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import nats.errors
from nats.aio.msg import Msg

from remit.actors.cluster.chain import Chain
from remit.actors.cluster.settings import pool_of
from remit.actors.journal.encoding import unpack
from remit.actors.journal.store import Record
from remit.actors.runs.handle import Run
from remit.protocol import codec
from remit.protocol.errors import Closed, CodecError, DeadLetter, NotFound, NoWorker, Unavailable
from remit.protocol.messages import Outcome

if TYPE_CHECKING:
    from remit.actors.cluster.node import Node


class RemoteRun(Run):
    """Sends one request, then follows the run's log until it ends or waits.

    Whoever writes to a log also announces it. An announcement may be lost, so the log is read after a gap or a silence.
    """

    def __init__(self, node: Node, id: str, kind: str, value: Any) -> None:
        super().__init__(node, id, started=kind == "submit")
        self._node, self._chain = node, Chain(node.wire, "run", id)
        self._owner: str = value.to if self.started else ""
        self._pool = pool_of(self._owner)
        self._seen: list[Record] = []
        self._taken = 0
        self._news: list[bytes] = []
        self._has_news, self._changed = asyncio.Event(), asyncio.Event()
        self._end: Outcome | Exception | None = None
        self.sent: asyncio.Future[bool] = node.loop.create_future()
        node.spawn(self._watch(kind, value))

    @property
    def current_owner(self) -> str:
        return self._owner

    @property
    def records(self) -> list[Record]:
        return self._chain.records

    async def _watch(self, kind: str, value: Any) -> None:
        subscription = None
        try:
            await self._node.opened()
            subscription = await self._node.wire.nc.subscribe(self._chain.news, cb=self._hear)
            self._since = await self._node.engine.request(self.id, kind, value)
            self._first_event = self._since if kind == "answer" else 0
            self.started &= not self._since
            if self._since:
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
        node, patience = self._node, self._node.cluster.patience
        pause, attended = patience / 120, node.loop.time()
        while self._end is None:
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
            if news or self._end is not None or await node.tickets.has_worker(self._pool):
                attended = node.loop.time()
            elif node.loop.time() - attended > patience:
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
            self._seen += unpack([block]) if self._end is None else ()
            self._changed.set()
        elif previous == self._chain.tip and block:
            self._chain.add(tip, block)
            self._take_records()
        elif tip > self._chain.tip:
            await self._read()

    async def _read(self) -> None:
        await self._chain.refresh()
        if not self._chain.records:
            raise NotFound(f"run {self.id} has been deleted")
        self._take_records()

    def _take_records(self) -> None:
        records = self._chain.records
        while self._end is None and (index := self._taken) < len(records):
            record, self._taken = records[index], index + 1
            if record.kind == "submitted":
                self._owner, self._pool = record.actor, pool_of(record.actor)
            elif record.kind == "owner" and record.value[2]:
                self._owner = record.value[0]
            if record.kind not in ("parked", "ended", "dead_letter"):
                self._seen += [record] if index >= self._first_event else ()
            elif record.kind == "dead_letter" and index >= self._since:
                self._end = DeadLetter(record.value)
            elif index >= self._since:
                self._seen.append(record)
                self._end = record.value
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

    async def _batches(self) -> AsyncIterator[list[Record]]:
        position = 0
        while self._end is None or position < len(self._seen):
            if batch := self._seen[position:]:
                position += len(batch)
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        await self._outcome()
