"""The work queue. A ticket says only that a run has something to do, so one too many does no harm.

A worker keeps a ticket, and keeps saying so, until the run has ended or waits. If it falls silent, JetStream gives the
ticket to another, which takes the log over and replays it.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import nats.errors
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig

from remit.actors.cluster.names import pool_of
from remit.actors.cluster.nats.wire import Wire
from remit.actors.core.services import Services
from remit.protocol.base import Message
from remit.protocol.errors import Closed
from remit.protocol.messages import Submission

logger = logging.getLogger("remit")

Redeem = Callable[[str, Msg], Awaitable[bool]]
"""Does what a pool's ticket asks for, and says whether the ticket is spent."""
_PULLERS = 4
_PULL_SECONDS = 1.0


class HandedOn(Closed):
    """The request is in the log, and the work is left to the holder of the run's ticket."""


class Ticket(Message):
    run_id: str
    conversation: str | None = None
    trace: dict[str, str]


class WorkQueue:
    def __init__(self, wire: Wire, services: Services) -> None:
        self._wire, self._cluster, self._services = wire, wire.cluster, services
        self._in_hand: dict[asyncio.Task[None], Msg] = {}
        self._room = dict.fromkeys(wire.cluster.pools, wire.cluster.max_runs)
        self._has_room = asyncio.Event()
        self._pullers: list[asyncio.Task[None]] = []
        self._roll_calls: dict[str, tuple[float, Awaitable[bool]]] = {}

    async def add(self, submission: Submission) -> None:
        await self.add_ticket(pool_of(submission.to), submission.run_id, submission.conversation)

    async def add_ticket(self, pool: str, run_id: str, conversation: str | None) -> None:
        wire, trace = self._wire, dict[str, str]()
        if "opentelemetry.trace" in sys.modules:
            from opentelemetry.propagate import inject

            inject(trace)
        ticket = Ticket(run_id=run_id, conversation=conversation, trace=trace).model_dump_json().encode()
        await wire.retry(partial(wire.js.publish, wire.subject("work", pool), ticket))

    async def has_worker(self, pool: str) -> bool:
        """All who ask within a moment share one roll call."""
        if self._roll_calls.get(pool, (0, None))[0] < (now := self._services.loop.time()):
            self._roll_calls[pool] = (now + self._cluster.patience / 12, self._services.spawn(self._call_roll(pool)))
        return await asyncio.shield(self._roll_calls[pool][1])

    async def _call_roll(self, pool: str) -> bool:
        if await self._wire.ask(self._wire.subject("live", "pool", pool), b"", self._cluster.lease) is None:
            logger.warning("runs are waiting for a worker in the pool %r", pool)
            return False
        return True

    async def serve(self, redeem: Redeem) -> None:
        """Begin to take the tickets of this node's pools."""
        wire = self._wire
        for pool in self._cluster.pools:
            subject = wire.subject("work", pool)
            config = ConsumerConfig(
                durable_name=pool, filter_subject=subject, ack_wait=self._cluster.lease, max_ack_pending=-1
            )
            await wire.retry(partial(wire.js.add_consumer, wire.work, config))
            await wire.nc.subscribe(wire.subject("live", "pool", pool), cb=self._answer_roll_call)
            self._pullers += [asyncio.create_task(self._pull(pool, redeem)) for _ in range(_PULLERS)]
        self._services.spawn(self._keep_leases())

    async def stop(self) -> None:
        """Return once the tickets in hand have been spent or given back."""
        for puller in self._pullers:
            puller.cancel()
        if tasks := [*self._pullers, *self._in_hand]:
            await asyncio.wait(tasks, timeout=self._cluster.lease)

    async def _answer_roll_call(self, message: Msg) -> None:
        self._wire.tell(message.reply, b"")

    async def _pull(self, pool: str, redeem: Redeem) -> None:
        queue = await self._wire.js.pull_subscribe_bind(pool, self._wire.work)
        while not self._services.closing:
            if self._room[pool] <= 0:
                self._has_room.clear()
                await self._has_room.wait()
                continue
            self._room[pool] -= 1
            try:
                # One at a time, since the client holds a batch back until it is full.
                [message] = await queue.fetch(1, _PULL_SECONDS)
            except (TimeoutError, nats.errors.Error) as error:
                self._free(pool)
                await asyncio.sleep(0 if isinstance(error, TimeoutError) else _PULL_SECONDS / 4)
                continue
            task = self._services.spawn(self._handle(pool, message, redeem))
            self._in_hand[task] = message
            task.add_done_callback(self._in_hand.pop)

    def _free(self, pool: str) -> None:
        self._room[pool] += 1
        self._has_room.set()

    @contextmanager
    def freeing_a_place(self, pool: str) -> Iterator[None]:
        """For a turn that shares a place, and a pinned contract that waits on another, which may need its place."""
        self._free(pool)
        try:
            yield
        finally:
            self._room[pool] -= 1

    async def _keep_leases(self) -> None:
        while True:
            await asyncio.sleep(self._cluster.lease / 3)
            for message in self._in_hand.values():
                self._wire.tell(message.reply, b"+WPI")

    async def _handle(self, pool: str, message: Msg, redeem: Redeem) -> None:
        done = False
        try:
            done = await redeem(pool, message)
        finally:
            self._free(pool)
            # A run that another node holds is looked at again and again, in case that node dies.
            delay = min(0.02 * 2 ** min(message.metadata.num_delivered, 20), self._cluster.lease)
            with suppress(nats.errors.Error):
                await (message.ack() if done else message.nak(None if self._services.closing else delay))
