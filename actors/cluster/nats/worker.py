"""What a worker does with a ticket: see the run through, unless it is for another node or nobody can take it."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import time
from typing import cast

from nats.aio.msg import Msg
from pydantic import ValidationError

from remit.actors.cluster.nats.dead_letters import leave_dead_letter
from remit.actors.cluster.nats.dispatcher import ClusterDispatcher
from remit.actors.cluster.nats.store import Fenced, NatsLog, NatsStore
from remit.actors.cluster.nats.work_queue import HandedOn, Ticket
from remit.actors.cluster.records import KeptWarm, PinnedEnded, PinnedSent
from remit.actors.journal.journal import Journal
from remit.actors.journal.records import ROOT, Parked
from remit.actors.runs.conversation import Conversation
from remit.actors.runs.driver import RunDriver
from remit.actors.runs.local import LocalRuns
from remit.actors.runs.requests import StopRequest
from remit.protocol.errors import Busy, Closed, JournalError, NotFound, ReplayError, Unavailable
from remit.protocol.lifecycle import CLOSED, PARKED
from remit.protocol.messages import Failure

logger = logging.getLogger("remit")

MAX_CRASHES = 4
# From here on a run is kept apart from others like it, so that one that kills workers takes no bystander with it.
_SUSPECT_FROM = 2
_EXPIRY_SWEEP_SECONDS = 600
_REFUSALS_KEPT = 100_000
_PASSING = (Busy, Closed, Fenced, Unavailable)


class ClusterWorker:
    def __init__(self, runs: LocalRuns, store: NatsStore, dispatcher: ClusterDispatcher) -> None:
        self._runs, self._services, self._store, self._dispatcher = runs, runs.services, store, dispatcher
        self._queue, self._wire, self._cluster = dispatcher.queue, store.wire, store.wire.cluster
        self._entitled: Counter[str] = Counter()
        """The runs that this node may work on now, as it has a ticket for them or is at work on them."""
        self._conversations_in_hand: set[str] = set()
        self._suspect: RunDriver | None = None
        self._refusing_since: dict[int, float] = {}

    async def open(self) -> None:
        if self._cluster.pools:
            await self._wire.nc.subscribe(self._wire.subject("live", "warm", self._store.node), cb=self._take_back)
            await self._queue.serve(self._redeem)
            self._services.spawn(self._watch_expiries())
            if self._cluster.retention is not None:
                self._services.spawn(self._prune(self._cluster.retention))

    async def drain(self, seconds: float) -> None:
        """Take no more, let runs finish for a while, and give the rest back at once."""
        await self._runs.drain(seconds)
        await self._queue.stop()

    async def _watch_expiries(self) -> None:
        """The worker that parked a run may be gone when its approval expires."""
        while True:
            try:
                self._runs.set_alarms(await Journal(self._store).questions())
            except JournalError as error:
                logger.warning("the open questions could not be listed: %s", error)
            await asyncio.sleep(_EXPIRY_SWEEP_SECONDS)

    async def _prune(self, retention: float) -> None:
        while True:
            await asyncio.sleep(min(retention / 4, 3_600))
            try:
                await Journal(self._store).prune(retention, conversations=True)
            except JournalError as error:
                logger.warning("old runs could not be deleted: %s", error)

    @contextmanager
    def _entitled_to(self, run_id: str) -> Iterator[None]:
        self._entitled[run_id] += 1
        try:
            yield
        finally:
            self._lose_title(run_id)

    def _lose_title(self, run_id: str) -> None:
        self._entitled[run_id] -= 1
        if not self._entitled[run_id]:
            del self._entitled[run_id]

    async def _redeem(self, pool: str, message: Msg) -> bool:
        """Says whether the ticket is spent."""
        try:
            return await self._work_or_refuse(pool, message)
        except _PASSING as error:
            logger.log(logging.WARNING if isinstance(error, JournalError) else logging.DEBUG, "%s", error)
            return False

    async def _work_or_refuse(self, pool: str, message: Msg) -> bool:
        """A run that this worker cannot take is left to the others for a while."""
        number = message.metadata.sequence.stream
        try:
            ticket = Ticket.model_validate_json(message.data)
        except ValidationError:
            reason = f"a message on {message.subject} is not a ticket: {message.data[:200]!r}"
            await leave_dead_letter(self._store, f"undecodable-{number}", reason)
            return True
        id, now = ticket.run_id, self._services.loop.time()
        since = self._refusing_since.pop(number, now)
        try:
            with self._entitled_to(id):
                await self._work(pool, ticket)
        except _PASSING:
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
            reason = f"no worker could take run {id}: {error}"
            await leave_dead_letter(self._store, id, reason, return_answers=isinstance(error, ReplayError))
        return True

    async def _work(self, pool: str, ticket: Ticket) -> None:
        runs = self._runs
        if ticket.trace:
            from opentelemetry import context, propagate

            context.attach(propagate.extract(ticket.trace))
        if (id := ticket.conversation) is None:
            return await self._see_through(pool, ticket, None)
        conversation = await runs.conversations.enter(id)
        try:
            if id in self._conversations_in_hand:
                with self._queue.freeing_a_place(pool):
                    return await self._see_through(pool, ticket, conversation)
            # Its turns work one at a time, so they share one place, which the first ticket keeps for them all.
            self._conversations_in_hand.add(id)
            try:
                await self._see_through(pool, ticket, conversation)
                while (turn := runs.live.get(conversation.first or "")) is not None:
                    await turn.finished()
            finally:
                self._conversations_in_hand.remove(id)
        finally:
            await runs.conversations.leave(conversation)

    async def _see_through(self, pool: str, ticket: Ticket, conversation: Conversation | None) -> None:
        driver = self._runs.driver_of(ticket.run_id)
        if (await driver.result()).status == "waiting":
            return
        # What follows is done before the ticket is spent, so that a crash cannot skip it.
        if conversation is not None and conversation.first is not None:
            await self._queue.add_ticket(pool, conversation.first, conversation.id)
        ended = {record.step for record in driver.log.records if isinstance(record, PinnedEnded)}
        for record in driver.log.records:
            if isinstance(record, PinnedSent) and record.step not in ended:
                with suppress(NotFound):
                    await self._dispatcher.request(record.run_id, "cancel", None)

    async def admit(self, driver: RunDriver) -> None:
        """Raises `HandedOn` unless this node is to work on the run."""
        conversation, log, summary = driver.conversation, cast(NatsLog, driver.log), driver.attempt.log.summary
        if summary.stop is not None and not (conversation and driver.has_begun):
            return  # Ending it takes no handler.
        # A conversation has one holder, so its other turns are worked wherever one of them is.
        turns = conversation.pending if conversation else (driver.id,)
        if self._services.closing or not any(id in self._entitled for id in turns):
            raise HandedOn(f"run {driver.id} is left to a worker")
        if await self._is_warm_elsewhere(driver):
            raise HandedOn(f"run {driver.id} is left to the worker in which it waits")
        self._guard_against_crashes(driver, log)
        log.conversation = conversation.log if conversation else None
        self._entitled[driver.id] += 1
        driver.finished().add_done_callback(lambda _: self._lose_title(driver.id))
        if log.crashes:
            log.at_risk = True
            await log.flush()
        if summary.stop is None:
            await driver.make_deps()

    def _guard_against_crashes(self, driver: RunDriver, log: NatsLog) -> None:
        if log.crashes >= MAX_CRASHES:
            message = f"{log.crashes} workers in a row died with this run, so it was given up. See their logs."
            logger.error("dead letter: run %s: %s", driver.id, message)
            driver.may_replay = False
            driver.take(StopRequest("failed", Failure(kind="dead_letter", message=message)))
        elif log.crashes >= _SUSPECT_FROM:
            other = self._suspect
            if other is not None and other.stage is not CLOSED and cast(NatsLog, other.log).crashes:
                raise HandedOn(f"run {driver.id} waits for run {other.id}, since either may be killing workers")
            self._suspect = driver

    # A run that waits inside an effect can go on only where it is warm. Anywhere else the effect would be in doubt.

    def note_if_kept_warm(self, driver: RunDriver) -> None:
        if driver.attempt.effects:
            driver.attempt.log.append(KeptWarm(ROOT, "", time(), self._store.node))

    async def _is_warm_elsewhere(self, driver: RunDriver) -> bool:
        own = (record for record in reversed(driver.log.records) if not record.from_outside)
        if driver.attempt.phase is PARKED or not isinstance(next(own, None), Parked):
            return False
        if not isinstance(kept := next(own, None), KeptWarm) or kept.node == self._store.node:
            return False
        subject = self._wire.subject("live", "warm", kept.node)
        return await self._wire.ask(subject, driver.id.encode(), self._cluster.lease) == b"yes"

    async def _take_back(self, question: Msg) -> None:
        """Another worker has a ticket for a run that parked here. It keeps the ticket, in case this one dies."""
        run_id = question.data.decode()
        attempt = self._runs.warm.get(run_id)
        is_warm = attempt is not None and attempt.phase is PARKED and not self._services.closing
        self._wire.tell(question.reply, b"yes" if is_warm or run_id in self._entitled else b"no")
        if is_warm and run_id not in self._entitled:
            self._services.spawn(self._wake(run_id))

    async def _wake(self, run_id: str) -> None:
        deadline = self._services.loop.time() + self._cluster.lease
        with self._entitled_to(run_id):
            while self._services.loop.time() < deadline:
                try:
                    await self._runs.driver_of(run_id).result()
                    return
                except Busy:
                    await asyncio.sleep(0.005)  # The worker that asked has yet to release the log.
                except Exception as error:
                    logger.warning("this worker cannot go on with run %s: %s", run_id, error)
                    self._runs.warm.drop(run_id)
                    return
