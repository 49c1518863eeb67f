"""The work queue. A ticket says only that a run has something to do, so one too many does no harm.

A worker keeps a ticket, and keeps saying so, until the run has ended or waits. If it falls silent, JetStream gives the
ticket to another, which takes the log over and replays it.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import time
from typing import TYPE_CHECKING, cast

import nats.errors
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig
from pydantic import ValidationError

from remit.actors.cluster.settings import pool_of
from remit.actors.cluster.store import Fenced, NatsLog
from remit.actors.core.run_state import ROOT, Execution
from remit.actors.journal.journal import Journal
from remit.actors.journal.store import Entry, Record
from remit.actors.runs.conversation import Conversation
from remit.actors.runs.driver import rebuild_deps
from remit.protocol.base import Message
from remit.protocol.budget import Budget
from remit.protocol.errors import Busy, Closed, JournalError, NotFound, Unavailable
from remit.protocol.messages import Failure, Outcome, Submission

if TYPE_CHECKING:
    from remit.actors.cluster.node import Node

logger = logging.getLogger("remit")

MAX_CRASHES = 4
# From here on a run is kept apart from others like it, so that one that kills workers takes no bystander with it.
_SUSPECT_FROM = 2
_REFUSALS_KEPT = 100_000
_PULLERS = 4
_PULL_SECONDS = 1.0


class HandedOn(Closed):
    """The request is in the log, and the work is left to the holder of the run's ticket."""


class Ticket(Message):
    run_id: str
    conversation: str | None = None
    trace: dict[str, str]


class Tickets:
    def __init__(self, node: Node) -> None:
        self._node, self._wire, self._cluster = node, node.wire, node.cluster
        self._in_hand: dict[asyncio.Task[None], Msg] = {}
        self._ticketed: Counter[str] = Counter()
        self._working: set[str] = set()
        self._placed: set[str] = set()
        self._suspect: Execution | None = None
        self._refusing_since: dict[int, float] = {}
        self._room = dict.fromkeys(node.cluster.pools, node.cluster.max_runs)
        self._has_room = asyncio.Event()
        self._pullers: list[asyncio.Task[None]] = []
        self._roll_calls: dict[str, tuple[float, Awaitable[bool]]] = {}

    async def issue(self, submission: Submission) -> None:
        await self._issue(pool_of(submission.to), submission.run_id, submission.conversation)

    async def _issue(self, pool: str, run_id: str, conversation: str | None) -> None:
        wire, trace = self._wire, dict[str, str]()
        if "opentelemetry.trace" in sys.modules:
            from opentelemetry.propagate import inject

            inject(trace)
        ticket = Ticket(run_id=run_id, conversation=conversation, trace=trace).model_dump_json().encode()
        await wire.retry(partial(wire.js.publish, wire.subject("work", pool), ticket))

    async def has_worker(self, pool: str) -> bool:
        """All who ask within a moment share one roll call."""
        if self._roll_calls.get(pool, (0, None))[0] < (now := self._node.loop.time()):
            self._roll_calls[pool] = (now + self._cluster.patience / 12, self._node.spawn(self._call_roll(pool)))
        return await asyncio.shield(self._roll_calls[pool][1])

    async def _call_roll(self, pool: str) -> bool:
        if await self._wire.ask(self._wire.subject("live", "pool", pool), b"", self._cluster.lease) is None:
            logger.warning("runs are waiting for a worker in the pool %r", pool)
            return False
        return True

    async def open(self) -> None:
        wire = self._wire
        for pool in self._cluster.pools:
            subject = wire.subject("work", pool)
            config = ConsumerConfig(
                durable_name=pool, filter_subject=subject, ack_wait=self._cluster.lease, max_ack_pending=-1
            )
            await wire.retry(partial(wire.js.add_consumer, wire.work, config))
            await wire.nc.subscribe(wire.subject("live", "pool", pool), cb=self._answer_roll_call)
            self._pullers += [asyncio.create_task(self._pull(pool)) for _ in range(_PULLERS)]
        if self._cluster.pools:
            self._node.spawn(self._keep_leases())
            if self._cluster.retention is not None:
                self._node.spawn(self._prune(self._cluster.retention))

    async def drain(self, seconds: float) -> None:
        """Take no more, let runs finish for a while, and give the rest back at once."""
        self._has_room.set()
        await self._node.runs.drain(seconds)
        for puller in self._pullers:
            puller.cancel()
        if tasks := [*self._pullers, *self._in_hand]:
            await asyncio.wait(tasks, timeout=self._cluster.lease)

    async def _answer_roll_call(self, message: Msg) -> None:
        self._wire.tell(message.reply, b"")

    async def _pull(self, pool: str) -> None:
        queue = await self._wire.js.pull_subscribe_bind(pool, self._wire.work)
        while not self._node.closing:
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
            task = self._node.spawn(self._handle(pool, message))
            self._in_hand[task] = message
            task.add_done_callback(self._in_hand.pop)

    def _free(self, pool: str) -> None:
        self._room[pool] += 1
        self._has_room.set()

    @contextmanager
    def lend_room(self, pool: str) -> Iterator[None]:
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

    async def _prune(self, retention: float) -> None:
        while True:
            await asyncio.sleep(min(retention / 4, 3_600))
            try:
                await Journal(self._node.store).prune(retention, conversations=True)
            except JournalError as error:
                logger.warning("old runs could not be deleted: %s", error)

    async def _handle(self, pool: str, message: Msg) -> None:
        done = False
        try:
            done = await self._redeem(pool, message)
        except (Busy, Closed, Fenced, Unavailable) as error:
            logger.log(logging.WARNING if isinstance(error, JournalError) else logging.DEBUG, "%s", error)
        finally:
            self._free(pool)
            # A run that another node holds is looked at again and again, in case that node dies.
            delay = min(0.02 * 2 ** min(message.metadata.num_delivered, 20), self._cluster.lease)
            with suppress(nats.errors.Error):
                await (message.ack() if done else message.nak(None if self._node.closing else delay))

    async def _redeem(self, pool: str, message: Msg) -> bool:
        """Says whether the ticket is spent. A run that this worker cannot take is left to the others for a while."""
        number = message.metadata.sequence.stream
        try:
            ticket = Ticket.model_validate_json(message.data)
        except ValidationError:
            reason = f"a message on {message.subject} is not a ticket: {message.data[:200]!r}"
            await self._bury(f"undecodable-{number}", reason)
            return True
        id, now = ticket.run_id, self._node.loop.time()
        since = self._refusing_since.pop(number, now)
        self._ticketed[id] += 1
        try:
            await self._work(pool, ticket)
        except (Busy, Closed, Fenced, Unavailable):
            raise
        except NotFound:
            logger.info("run %s was deleted before a worker took it", id)
        except Exception as error:
            if now - since < self._cluster.patience:
                logger.warning("this worker cannot take run %s: %s", id, error)
                self._refusing_since[number] = since
                if len(self._refusing_since) > _REFUSALS_KEPT:
                    del self._refusing_since[next(iter(self._refusing_since))]
                return False
            await self._bury(id, f"no worker could take run {id}: {error}")
        finally:
            self._ticketed[id] -= 1
            if not self._ticketed[id]:
                del self._ticketed[id]
        return True

    async def _work(self, pool: str, ticket: Ticket) -> None:
        node = self._node
        if ticket.trace:
            from opentelemetry import context, propagate

            context.attach(propagate.extract(ticket.trace))
        if (id := ticket.conversation) is None:
            return await self._see_through(pool, ticket, None)
        conversation = await node.conversations.enter(id)
        try:
            if id in self._placed:
                with self.lend_room(pool):
                    return await self._see_through(pool, ticket, conversation)
            # Its turns work one at a time, so they share one place, which the first ticket keeps for them all.
            self._placed.add(id)
            try:
                await self._see_through(pool, ticket, conversation)
                while (turn := node.runs.live.get(conversation.first or "")) is not None:
                    await turn.ended()
            finally:
                self._placed.remove(id)
        finally:
            await node.conversations.leave(conversation)

    async def _see_through(self, pool: str, ticket: Ticket, conversation: Conversation | None) -> None:
        if (await (run := self._node.runs.revive(ticket.run_id)).result()).status == "waiting":
            return
        # What follows is done before the ticket is spent, so that a crash cannot skip it.
        if conversation is not None and conversation.first is not None:
            await self._issue(pool, conversation.first, conversation.id)
        answered = {record.step for record in run.log.records if record.kind == "result"}
        for record in run.log.records:
            if record.kind == "pinned" and record.step not in answered:
                with suppress(NotFound):
                    await self._node.engine.request(record.value, "cancel", None)

    async def _bury(self, id: str, reason: str) -> None:
        """Leave a dead letter in the run's log. The run is otherwise as it was, and can be resumed or cancelled."""
        logger.error("dead letter: %s", reason)
        try:
            log = cast(NatsLog, await self._node.store.claim("run", id))
        except JournalError as error:
            if isinstance(error, Unavailable):
                raise
            log = cast(NatsLog, await self._node.store.claim("run", id := f"unreadable-{id}"))
        now, is_run = time(), bool(log.records)
        if not is_run:
            # What is no run is kept as one that failed, so that it can be listed and shown like any other.
            stand_in = Submission(run_id=id, to="", goal=reason, budget=Budget())
            log.append(Record("submitted", ROOT, "", now, 0, [stand_in, b""]))
        log.append(Record("dead_letter", ROOT, "", now, 0, reason))
        if not is_run:
            log.append(Record("ended", ROOT, "", now, 0, Outcome(status="failed", error=reason, run_id=id)))
        entry = log.chain.head.entry or Entry(id, "", "", "", None, reason[:80], now, now)
        log.describe(entry._replace(status="dead_letter", updated=now))
        await log.release()

    async def gate(self, run: Execution) -> None:
        """Raises `HandedOn` unless this node is to work on the run."""
        conversation, log = run.conversation, cast(NatsLog, run.log)
        began = any(record.kind == "opened" for record in log.records)
        if ("stopped", ROOT) in run.past and not (conversation and began):
            return  # Ending it takes no handler.
        # A conversation has one holder, so its other turns are worked wherever one of them is.
        turns = conversation.pending if conversation else (run.id,)
        if self._node.closing or not any(id in self._ticketed or id in self._working for id in turns):
            raise HandedOn(f"run {run.id} is left to a worker")
        if log.crashes >= MAX_CRASHES:
            message = f"{log.crashes} workers in a row died with this run, so it was given up. See their logs."
            logger.error("dead letter: run %s: %s", run.id, message)
            run.unsafe = True
            run.stop("failed", Failure(kind="dead_letter", message=message))
        elif log.crashes >= _SUSPECT_FROM:
            other = self._suspect
            if other is not None and not other.done and cast(NatsLog, other.log).crashes:
                raise HandedOn(f"run {run.id} waits for run {other.id}, since either may be killing workers")
            self._suspect = run
        log.conversation = conversation.log if conversation else None
        self._working.add(run.id)
        run.ended().add_done_callback(lambda _: self._working.discard(run.id))
        if log.crashes:
            log.at_risk = True
            await log.flush()
        if ("stopped", ROOT) not in run.past:
            await rebuild_deps(run, run.submission)
