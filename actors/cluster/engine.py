"""Requests to a cluster. Each is first put in the run's log, by whichever node holds that or else by this one. Then a
ticket on the work queue tells the workers that the run has something to do."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from remit.actors.cluster.settings import PINNED
from remit.actors.cluster.store import Fenced, Held
from remit.actors.cluster.tickets import HandedOn
from remit.actors.cluster.watch import RemoteRun
from remit.actors.core.definition import Definition
from remit.actors.core.run_state import ROOT
from remit.actors.journal.encoding import encode, pack, unpack
from remit.actors.journal.store import Record
from remit.actors.runs.driver import amend, is_queued
from remit.actors.runs.handle import Run
from remit.protocol import codec, errors
from remit.protocol.errors import AlreadyAnswered, Busy, DefinitionError, RemitError
from remit.protocol.messages import Answer, Outcome, Submission

if TYPE_CHECKING:
    from remit.actors.cluster.node import Node

_REQUESTS_AT_ONCE = 64


class ClusterEngine:
    def __init__(self, node: Node, roots: Iterable[Definition]) -> None:
        self._node = node
        self._room = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._entries = _outside_pools(roots, set())
        self.unsent: dict[str, RemoteRun] = {}

    async def open(self) -> None:
        node = self._node
        await node.wire.nc.subscribe(node.wire.subject("live", "request", node.store.node), cb=self._receive)

    def submit(self, submission: Submission, deps: Any) -> Run:
        node = self._node
        _refuse(deps, submission.run_id, submission.conversation)
        if node.given_models.pop(submission.model or "", None) is not None:
            raise DefinitionError("a model object cannot cross to a worker. Give this run's model by name.")
        if submission.to not in self._entries:
            raise DefinitionError(f"{submission.to!r} is inside a pinned actor. Send the run to that one.")
        return self.start(submission)

    def start(self, submission: Submission) -> RemoteRun:
        run = self.unsent[submission.run_id] = RemoteRun(self._node, submission.run_id, "submit", submission)
        run.sent.add_done_callback(lambda _: self.unsent.pop(run.id, None))
        return run

    def resume(self, run_id: str, deps: Any = None) -> Run:
        _refuse(deps)
        return RemoteRun(self._node, run_id, "resume", None)

    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run:
        _refuse(deps, question_id)
        run = RemoteRun(self._node, question_id.rpartition(":")[0], "answer", [question_id, answer])
        await run.accepted()
        return run

    async def steer(self, run_id: str, text: str) -> None:
        await self.request(run_id, "steer", text)

    async def cancel(self, run_id: str) -> Outcome | None:
        return await RemoteRun(self._node, run_id, "cancel", None)

    async def request(self, run_id: str, kind: str, value: Any) -> int:
        """Record a request and see that it is acted on. Gives the place in the log from which to look for the end."""
        node = self._node
        if kind != "submit" and (submitted := self.unsent.get(run_id)) is not None:
            await asyncio.wait([submitted.sent])
        # Messages that one process sends to a conversation keep their order.
        line = self._lines.setdefault(value.conversation or run_id if kind == "submit" else run_id, asyncio.Lock())
        async with line, self._room:
            await node.opened()
            if await self.route(run_id, kind, value):
                await node.tickets.issue(value)
                return 0
            records = await node.store.read("run", run_id)
            last = records[-1]
            at_rest = last.kind == "ended" or (last.kind == "parked" and not is_queued(last.value))
            # What a cancelled run leaves behind is tidied by a worker.
            if not at_rest or kind == "cancel":
                await node.tickets.issue(records[0].value[0])
        if kind == "answer":
            return _answer_in(records, value[0])
        return len(records) - at_rest

    async def route(self, run_id: str, kind: str, value: Any) -> bool:
        """Have a request put in the log, here or by the log's holder. Says whether that began a run."""
        node, pause, in_doubt = self._node, 0.005, False
        deadline = node.loop.time() + node.cluster.patience + 2 * node.cluster.lease
        while True:
            try:
                return await self._record(run_id, kind, value, in_doubt)
            except Fenced:
                in_doubt = True
            except Held as held:
                if held.holder is not None:
                    if (began := await self._forward(held.holder, [run_id, kind, value, in_doubt])) is not None:
                        return began
                    in_doubt = True
            if node.loop.time() > deadline:
                raise Busy(f"the node that holds run {run_id} does not take requests. Try again.")
            await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 0.5)))

    async def _record(self, run_id: str, kind: str, value: Any, in_doubt: bool) -> bool:
        """A request is `in_doubt` if an earlier try may have recorded it."""
        runs, run = self._node.runs, None
        try:
            if kind == "submit":
                handle = runs.submit(value, None)
                run = runs.live[run_id] if handle.started else None
                await handle.accepted()
            elif kind == "resume":
                await runs.resume(run_id).accepted()
            elif kind == "answer":
                await runs.answer(*value)
            elif kind == "steer":
                await runs.steer(run_id, value)
            elif kind == "cancel":
                await runs.cancel(run_id)
            else:
                await runs.amend(run_id, lambda run: amend(run, kind, ROOT, "", value) if run.accepting else None)
        except HandedOn:
            pass
        except AlreadyAnswered:
            records = await self._node.store.read("run", run_id)
            if not in_doubt or records[_answer_in(records, value[0])].value != value[1]:
                raise
        return run is not None and not run.first_event

    async def _forward(self, holder: str, request: list[Any]) -> bool | None:
        """What `_record` gives on the holder, or `None` if it must be tried again."""
        wire = self._node.wire
        body = await wire.wrap(pack([encode(Record("request", ROOT, "", 0, 0, request))]))
        reply = await wire.ask(wire.subject("live", "request", holder), body, wire.cluster.lease)
        await wire.discard(body)
        began, error, message = codec.decode(reply) if reply else (None, None, None)
        if error is not None:
            raise vars(errors).get(error, RemitError)(message)
        return began

    async def _receive(self, message: Msg) -> None:
        self._node.spawn(self._serve(message))

    async def _serve(self, message: Msg) -> None:
        node = self._node
        reply: list[Any] = [None, None, None]
        try:
            reply[0] = await self._record(*unpack([await node.wire.unwrap(message.data)])[0].value)
        except Exception as error:
            if not (node.closing or isinstance(error, Held | Fenced)):
                reply[1:] = type(error).__name__, str(error)
        node.wire.tell(message.reply, codec.encode(reply))


def _answer_in(records: list[Record], question_id: str) -> int:
    wanted = ("answer", question_id.rpartition(":")[2])
    return next(index for index, record in enumerate(records) if record[:2] == wanted)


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
