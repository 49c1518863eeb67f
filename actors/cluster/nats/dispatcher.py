"""Requests to a cluster. Each is first put in the run's log, by whichever node holds that or else by this one. Then a
ticket on the work queue tells the workers that the run has something to do."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, cast
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from remit.actors.cluster.names import PINNED
from remit.actors.cluster.nats.remote_run import RemoteRun
from remit.actors.cluster.nats.store import Fenced, Held, NatsStore
from remit.actors.cluster.nats.work_queue import HandedOn, WorkQueue
from remit.actors.cluster.pools import Pools, RequestKind
from remit.actors.cluster.records import ForwardedRequest
from remit.actors.core.definition import Definition
from remit.actors.journal.encoding import pack_alone, unpack_alone
from remit.actors.journal.records import AnswerGiven, Record
from remit.actors.journal.summary import RunSummary, is_at_rest, resting_record, submission_in
from remit.actors.runs.handle import Run
from remit.actors.runs.local import LocalRuns
from remit.protocol import codec, errors
from remit.protocol.errors import AlreadyAnswered, Busy, DefinitionError, RemitError
from remit.protocol.messages import Answer, Outcome, Submission

_REQUESTS_AT_ONCE = 64


class ClusterDispatcher(Pools):
    def __init__(self, runs: LocalRuns, store: NatsStore, roots: Iterable[Definition], pinned: frozenset[str]) -> None:
        self._runs, self._store, self.services, self.wire = runs, store, runs.services, store.wire
        self.queue = WorkQueue(store.wire, runs.services)
        self.lease, self.pinned_actors, self.awaited_room = store.lease, pinned, {}
        self._room = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._entries = _outside_pools(roots, set())
        self.unsent: dict[str, RemoteRun] = {}

    async def open(self) -> None:
        await self.wire.nc.subscribe(self.wire.subject("live", "request", self._store.node), cb=self._receive)

    def submit(self, submission: Submission, deps: Any) -> Run:
        _refuse(deps, submission.run_id, submission.conversation)
        if self.services.models.is_object(submission.model):
            raise DefinitionError("a model object cannot cross to a worker. Give this run's model by name.")
        if submission.to not in self._entries:
            raise DefinitionError(f"{submission.to!r} is inside a pinned actor. Send the run to that one.")
        return self.follow(submission.run_id, "submit", submission)

    def resume(self, run_id: str, deps: Any = None) -> Run:
        _refuse(deps)
        return self.follow(run_id, "resume", None)

    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run:
        _refuse(deps, question_id)
        run = RemoteRun(self, question_id.rpartition(":")[0], "answer", [question_id, answer])
        try:
            await run.accepted()
        except AlreadyAnswered:
            # The question may have been denied just now, for having expired. The run then needs a worker.
            await self.request(run.id, "resume", None)
            raise
        return run

    async def steer(self, run_id: str, text: str) -> None:
        await self.request(run_id, "steer", text)

    async def cancel(self, run_id: str) -> Outcome | None:
        return await self.follow(run_id, "cancel", None)

    def follow(self, run_id: str, what: RequestKind, value: Submission | None) -> RemoteRun:
        run = RemoteRun(self, run_id, what, value)
        if what == "submit":
            self.unsent[run_id] = run
            run.sent.add_done_callback(lambda _: self.unsent.pop(run_id, None))
        return run

    async def until_sent(self, run_id: str) -> None:
        if (submitted := self.unsent.get(run_id)) is not None:
            await asyncio.wait([submitted.sent])

    def freeing_a_place(self, pool: str) -> AbstractContextManager[None]:
        return self.queue.freeing_a_place(pool)

    async def request(self, run_id: str, what: RequestKind, value: Any) -> int:
        if what != "submit":
            await self.until_sent(run_id)
        # Messages that one process sends to a conversation keep their order.
        line = self._lines.setdefault(value.conversation or run_id if what == "submit" else run_id, asyncio.Lock())
        async with line, self._room:
            await self.services.opened()
            if await self.route(run_id, what, value):
                await self.queue.add(value)
                return 0
            records = await self._store.read("run", run_id)
            at_rest = is_at_rest(records)
            # What a cancelled run leaves behind is tidied by a worker.
            if not at_rest or what == "cancel":
                await self.queue.add(submission_in(records))
        if what == "answer":
            return _place_of_answer(records, value[0])
        return _place_of_rest(records) if at_rest else len(records)

    async def route(self, run_id: str, what: RequestKind, value: Any) -> bool:
        loop, pause, may_be_recorded = self.services.loop, 0.005, False
        deadline = loop.time() + self.wire.cluster.patience + 2 * self.lease
        while True:
            request = ForwardedRequest(run_id, "", 0.0, what, value, may_be_recorded)
            try:
                return await self._record(request)
            except Fenced:
                may_be_recorded = True
            except Held as held:
                if held.holder is not None:
                    if (began := await self._forward(held.holder, request)) is not None:
                        return began
                    may_be_recorded = True
            if loop.time() > deadline:
                raise Busy(f"the node that holds run {run_id} does not take requests. Try again.")
            await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 0.5)))

    async def _record(self, request: ForwardedRequest) -> bool:
        """Put the request in the log here. Says whether that began a run."""
        runs, run_id, value, started = self._runs, request.step, request.value, None
        try:
            match request.what:
                case "submit":
                    await (started := runs.submit(value, None)).accepted()
                case "resume":
                    await runs.resume(run_id).accepted()
                case "answer":
                    await runs.answer(*value)
                case "steer":
                    await runs.steer(run_id, value)
                case "cancel":
                    await runs.cancel(run_id)
                case "room":
                    await self._give_room(run_id, *value)
        except HandedOn:
            pass
        except AlreadyAnswered:
            question_id, answer = value
            answers = RunSummary(await self._store.read("run", run_id)).answers
            if not request.may_be_recorded or answers.get(question_id.rpartition(":")[2]) != answer:
                raise
        return started is not None and started.started

    async def _give_room(self, run_id: str, asked: str, reply: Any) -> None:
        if (awaited := self.awaited_room.get((run_id, asked))) is None:
            # This raises `Held` if the run is at work elsewhere. If it is nowhere, its call is lost and needs no reply.
            await self._runs.resume(run_id).accepted()
        elif not awaited.done():
            awaited.set_result(reply)

    async def _forward(self, holder: str, request: ForwardedRequest) -> bool | None:
        """What `_record` gives on the holder, or `None` if it must be tried again."""
        wire = self.wire
        body = await wire.wrap(pack_alone(request))
        reply = await wire.ask(wire.subject("live", "request", holder), body, self.lease)
        await wire.discard(body)
        began, error, message = codec.decode(reply) if reply else (None, None, None)
        if error is not None:
            raise vars(errors).get(error, RemitError)(message)
        return began

    async def _receive(self, message: Msg) -> None:
        self.services.spawn(self._serve(message))

    async def _serve(self, message: Msg) -> None:
        began = refusal = why = None
        try:
            began = await self._record(cast(ForwardedRequest, unpack_alone(await self.wire.unwrap(message.data))))
        except Exception as error:
            if not (self.services.closing or isinstance(error, Held | Fenced)):
                refusal, why = type(error).__name__, str(error)
        self.wire.tell(message.reply, codec.encode([began, refusal, why]))


def _place_of_answer(records: list[Record], question_id: str) -> int:
    step = question_id.rpartition(":")[2]
    return max(place for place, record in enumerate(records) if isinstance(record, AnswerGiven) and record.step == step)


def _place_of_rest(records: list[Record]) -> int:
    last = resting_record(records)
    return next(place for place in reversed(range(len(records))) if records[place] is last)


def _outside_pools(definitions: Iterable[Definition], found: set[str]) -> set[str]:
    for definition in definitions:
        if definition.name not in found:
            found.add(definition.name)
            _outside_pools(definition.members() if definition.pool is None else (), found)
    return found


def _refuse(deps: Any, *ids: str | None) -> None:
    if deps is not None:
        raise DefinitionError(
            "deps cannot cross to a worker. Give the workers System(deps=factory), and pass this run a principal=."
        )
    for id in ids:
        if id is not None and PINNED in id:
            raise DefinitionError(f"{id!r} has {PINNED!r}, which is kept for pinned contracts. Use the outer run's id.")
