"""Finding the runs that are due.

A run that is due, or will be, always has a ticket that is not stale, or a stub. A node leaves a stub before it stores
such a head, and removes it only after it has given the log up and issued a ticket. If it falls silent in between, any
other node does both for it.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from random import sample
from time import time
from typing import Any

from nats.aio.msg import Msg
from nats.js.api import RawStreamMsg
from pydantic import ValidationError

from remit.actors.journal.format_1.nats_tickets import renew_old_ticket
from remit.actors.journal.listings import run_entry
from remit.actors.journal.nats.labels import key_of
from remit.actors.journal.nats.nodes import Nodes
from remit.actors.journal.nats.subject import LogSubject
from remit.actors.journal.nats.tickets import DueQueues, RunTicket, Stub
from remit.actors.journal.nats.wire import Wire, in_groups
from remit.actors.journal.records import ROOT, Ended, Submitted
from remit.actors.journal.store import Held, LogEntry, Store, Wanted, due_time
from remit.actors.journal.summary import RunSummary
from remit.protocol.budget import Budget
from remit.protocol.errors import JournalError, Unavailable
from remit.protocol.messages import Outcome, Submission

logger = logging.getLogger("remit")

# How long a call waits for buckets to be emptied, and goes on through stale tickets, in seconds.
_BRIEFLY = 0.05
_MOST_PULLED = 256
Handler = Callable[[RawStreamMsg], Awaitable[None]]


class DueQueue:
    def __init__(self, store: Store, wire: Wire, nodes: Nodes) -> None:
        self._store, self.wire, self.nodes, self.tickets = store, wire, nodes, DueQueues(wire)
        self._chores: dict[str, asyncio.Task[None]] = {}
        self._offers: dict[str, str] = {}
        """Where to acknowledge the tickets that were lately given out here, by their logs' keys."""

    async def close(self) -> None:
        for chore in (chores := list(self._chores.values())):
            chore.cancel()
        await asyncio.gather(*chores, return_exceptions=True)

    async def take(self, wanted: Wanted) -> list[LogEntry]:
        wire, found = self.wire, list[LogEntry]()
        self.begin("holders", self._watch_holders)
        await self._open_buckets(wanted.now)
        subjects, last = await self.tickets.subjects(wire.work)
        for subject in subjects:
            if not subject.startswith(wire.subject("work", "due", "")):
                renew = partial(renew_old_ticket, wire, self.nodes, self.tickets)
                self.begin(subject, partial(self._empty, wire.work, subject, last, renew))
        queues = list({wire.subject("work", "due", key_of(actor)) for actor in wanted.actors}.intersection(subjects))
        # In no fixed order, so that one actor's backlog does not starve another.
        for queue in sample(queues, len(queues)):
            deadline = time() + _BRIEFLY
            while (room := min(wanted.limit - len(found), _MOST_PULLED)) > 0:
                messages = await self.tickets.pull(queue, room)
                found += filter(None, await in_groups(partial(self._offer, wanted.now), messages))
                if len(messages) < room or time() > deadline:
                    break
        return sorted({entry.id: entry for entry in found}.values(), key=lambda entry: due_time(entry) or 0)

    async def _offer(self, now: float, message: Msg) -> LogEntry | None:
        """The run that a ticket stands for, unless the ticket is stale or early."""
        wire = self.wire
        try:
            ticket = RunTicket.model_validate_json(message.data)
            if (subject := await LogSubject.peek(wire, "run", ticket.log)).last == ticket.sequence:
                if ticket.due <= now:
                    self._offers[ticket.log] = message.reply
                    asyncio.get_running_loop().call_later(wire.lease, self._offers.pop, ticket.log, None)
                    return subject.head.entry
                if ticket.due < now + 1:
                    wire.tell(message.reply, f"-NAK {json.dumps({'delay': int((ticket.due - now) * 1e9)})}".encode())
                    return None
                await self.tickets.file(ticket, now, f"work.{message.metadata.sequence.stream}")
        except Unavailable:
            raise
        except (ValidationError, JournalError) as error:
            await self._leave_dead_letter(message, message.metadata.sequence.stream, error)
        wire.tell(message.reply, b"+ACK")
        return None

    def note_claim(self, subject: LogSubject) -> None:
        """The run's ticket is stale now. Saying so saves another node a look at it."""
        if subject.shelf == "run" and (reply := self._offers.pop(subject.key, None)):
            self.wire.tell(reply, b"+ACK")

    async def postpone(self, run_id: str, until: float) -> None:
        subject = await LogSubject.peek(self.wire, "run", key_of(run_id))
        if subject.head.holder is None and subject.head.is_ever_due:
            await (cover := Cover(self, subject)).begin()
            try:
                if await subject.extend(subject.head, b""):
                    await cover.end(until)
            finally:
                cover.abandon()

    # Work that no call waits for.

    def begin(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Unless it is under way. If it fails, what is left makes a later call begin it again."""

        async def chore() -> None:
            try:
                await work()
            except JournalError as error:
                logger.warning("due runs could not be sorted: %s", error)
            finally:
                del self._chores[name]

        if name not in self._chores:
            self._chores[name] = asyncio.create_task(chore())
        return self._chores[name]

    async def _empty(self, stream: str, subject: str, last: int, handle: Handler) -> None:
        async def see_to(message: RawStreamMsg) -> None:
            try:
                await handle(message)
            except Unavailable:
                raise
            except (ValidationError, JournalError) as error:
                await self._leave_dead_letter(message, message.seq, error)

        async for page in self.tickets.messages(stream, subject, last):
            await in_groups(see_to, page)
            sequences = [message.seq or 0 for message in page]
            if stream == self.wire.timers:  # A bucket is emptied in order.
                for sequence in sequences:
                    await self.wire.remove(stream, sequence)
            else:
                await in_groups(partial(self.wire.remove, stream), sequences)

    async def _open_buckets(self, now: float) -> None:
        async def move(message: RawStreamMsg) -> None:
            await self.tickets.file(RunTicket.model_validate_json(message.data or b""), now, f"timer.{message.seq}")

        buckets, last = await self.tickets.subjects(timers := self.wire.timers)
        ripe = [each for each in buckets if not (opens := each.rpartition(".")[2]).isdecimal() or int(opens) <= now]
        if fresh := [each for each in ripe if each not in self._chores]:
            chores = [self.begin(each, partial(self._empty, timers, each, last, move)) for each in fresh]
            await asyncio.wait(chores, timeout=_BRIEFLY)

    async def _watch_holders(self) -> None:
        subjects, last = await self.tickets.subjects(self.wire.stubs)
        for subject in subjects:
            self.begin(subject, partial(self._free_if_silent, subject, last))
        await asyncio.sleep(self.wire.lease / 5)

    async def _free_if_silent(self, stubs: str, last: int) -> None:
        async def free(message: RawStreamMsg) -> None:
            await self._free_conversation(stub := Stub.model_validate_json(message.data or b""), node)
            await self.free(stub, node)

        if not await self.nodes.is_alive(node := stubs.rpartition(".")[2]):
            await self._empty(self.wire.stubs, stubs, last, free)

    async def _free_conversation(self, stub: Stub, node: str) -> None:
        """Or else the node that takes the run might wait another lease for the same silent one."""
        if (entry := (await LogSubject.peek(self.wire, "run", stub.log)).head.entry) and entry.conversation is not None:
            with suppress(JournalError):  # It is only to save time, and must not keep the run from being freed.
                subject = await LogSubject.peek(self.wire, "conversation", key_of(entry.conversation))
                if subject.head.holder == node:
                    await subject.extend(subject.head._replace(holder=None), b"")

    async def free(self, stub: Stub, node: str) -> None:
        """Do what the node that left a stub has not done. A write that it may still have under way is fenced."""
        while True:
            subject = await LogSubject.peek(self.wire, "run", stub.log)
            if node == self.nodes.node and await self.nodes.holds(node, subject.address):
                await asyncio.sleep(self.wire.lease / 4)  # It has been claimed here again.
                continue
            may_write = subject.head.holder == node or subject.last == stub.sequence
            if not may_write or await subject.extend(subject.head._replace(holder=None), b""):
                break
        if subject.head.holder is None:
            await self.tickets.issue(subject)

    async def _leave_dead_letter(self, message: Msg | RawStreamMsg, sequence: int | None, error: Exception) -> None:
        """It is kept as a run that failed, so that it can be listed and shown like any other."""
        problem = "is not a ticket" if isinstance(error, ValidationError) else f"leads to no sound log ({error})"
        reason = f"a message on {message.subject} {problem}: {(message.data or b'')[:200]!r}"
        logger.error("dead letter: %s", reason)
        place = (message.subject or "").split(".")[1]
        with suppress(Held):  # Another node has found it too.
            log, now = await self._store.claim("run", id := f"undecodable-{place}-{sequence}"), time()
            if not log.records:
                log.append(Submitted(ROOT, "", now, Submission(run_id=id, to="", goal=reason, budget=Budget()), b""))
                log.append(Ended(ROOT, "", now, Outcome(status="failed", error=reason, run_id=id)))
                log.describe(run_entry(log.records, "dead_letter", RunSummary(log.records)))
            await log.release()


class Cover:
    """The stub of one claim."""

    _left: tuple[int, Stub] | None = None

    def __init__(self, due: DueQueue, subject: LogSubject) -> None:
        self._due, self._subject, self._node = due, subject, due.nodes.node

    async def begin(self) -> None:
        """Before a head is stored that says that the run is due, or will be."""
        if self._left is None and (subject := self._subject).shelf == "run":
            stub = Stub(log=subject.key, sequence=subject.last)
            self._left = await self._due.tickets.leave_stub(self._node, stub), stub

    async def end(self, not_before: float = 0) -> None:
        """After the log was given up."""
        try:
            if self._left is not None:
                await self._due.tickets.issue(self._subject, not_before)
                await self.drop()
        finally:
            self.abandon()

    async def drop(self) -> None:
        """When the run needs it no more."""
        if self._left is not None:
            await self._due.wire.remove(self._due.wire.stubs, self._left[0])
            self._left = None

    def abandon(self) -> None:
        """If it has not ended, what was stored is not known. No other node will look while this one lives."""
        if self._left is not None:
            self._due.begin(f"stub {self._left[0]}", partial(self._settle, *self._left))
            self._left = None

    async def _settle(self, sequence: int, stub: Stub) -> None:
        wire = self._due.wire
        while not wire.nc.is_closed:
            try:
                await self._due.free(stub, self._node)
                return await wire.remove(wire.stubs, sequence)
            except JournalError as error:
                logger.warning("%s could not be handed back yet: %s", self._subject.name, error)
                await asyncio.sleep(wire.lease)
