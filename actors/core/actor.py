"""The running form of a definition: a pykka actor, scheduled on asyncio, with one task for each contract."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

import pykka
from pykka.messages import _ActorStop

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import Crash
from remit.actors.core.mailbox import LoopFuture, Mailbox

if TYPE_CHECKING:
    from remit.actors.core.task import Task
    from remit.actors.models.base import Model
    from remit.actors.runs.engine import Runtime
    from remit.actors.tools.base import Toolset

logger = logging.getLogger("remit")


class Actor(pykka.Actor):
    """Also the supervisor of its `children`. The mailbox outlives a restart, so no queued contract is lost.

    Through its pykka ref it takes a goal or a `Contract`, which starts a run and is answered with the `Outcome`, and a
    `Crash`, which has it restarted.
    """

    def __init__(self, definition: Definition, parent: Actor | None, runtime: Runtime) -> None:
        self.definition, self.name, self.parent, self.runtime = definition, definition.name, parent, runtime
        self.mailbox = Mailbox(definition.mailbox_size, runtime.loop, self._receive)
        self.children: list[Actor] = []
        self.active: set[Task] = set()
        self.resource: Any = None
        self.model: Model | None = None
        self.attached: tuple[Toolset, ...] = ()
        self.is_up = False
        self.restarts = 0
        self.recent_failures: deque[float] = deque()
        self._needs_stop = False
        self._stopping: asyncio.Task[None] | None = None
        self._register()

    def _register(self) -> None:
        super().__init__()
        pykka.ActorRegistry.register(self.actor_ref)

    def __str__(self) -> str:
        return f"{self.definition!r} ({self.actor_urn})"

    def _create_actor_inbox(self) -> Any:  # type: ignore[override]
        return self.mailbox

    @staticmethod
    def _create_future() -> LoopFuture:
        return LoopFuture()

    def _start_actor_loop(self) -> None:
        """Start queued contracts while there is room. It runs whenever that may have changed, not in a thread."""
        limit, mailbox = self.definition.max_concurrency, self.mailbox
        while self.is_up and mailbox.queue and (limit is None or len(self.active) < limit):
            self._begin(mailbox.take())

    def post(self, task: Task) -> None:
        if task.cut:
            # It only replays up to a recorded end, and an end overtakes both work and a restart.
            self._begin(task)
        else:
            self.mailbox.post(task)
            self._start_actor_loop()

    def _begin(self, task: Task) -> None:
        self.active.add(task)
        work = task.perform() if (tracer := self.runtime.tracer) is None else tracer.task(task)
        # Not `create_task`, here or elsewhere in the core: an eager task factory would start it before it is set up.
        task.runner = asyncio.Task(work, loop=self.runtime.loop, context=task.variables)

    def handle(self, task: Task) -> Awaitable[Any]:
        return self.definition.handle(Context(task), task.contract)

    def forget(self, task: Task) -> None:
        if task in self.active:
            self.active.remove(task)
            self._start_actor_loop()
        else:
            self.mailbox.withdraw(task)

    async def launch(self) -> None:
        """Start the children, then this actor."""
        if self.actor_stopped.is_set():
            self._register()
        for child in self.children:
            await child.launch()
        self.recent_failures.clear()
        self.resource = await self.definition.start(self)
        self.is_up = self._needs_stop = True
        self._start_actor_loop()

    async def halt(self) -> None:
        """Stop this actor, then its children. Runs with a contract in hand here are interrupted, to be replayed."""
        self.is_up = False
        for task in list(self.active):
            task.run.interrupt(self.runtime.restart_grace)
        while self.active:
            await next(iter(self.active)).when_closed()
        if self._needs_stop:
            self._needs_stop = False
            self._stopping = asyncio.Task(self._close_resource(), loop=self.runtime.loop)
        if self._stopping is not None:
            # Shutdown cancels a restart that is under way, and must still see this through.
            await asyncio.shield(self._stopping)
        for child in reversed(self.children):
            await child.halt()

    async def _close_resource(self) -> None:
        try:
            await self.definition.stop(self.resource)
        except Exception:
            logger.exception("%r failed to stop", self.definition)

    def retire(self) -> None:
        """Leave pykka's registry, with all descendants."""
        self._stop()
        for child in self.children:
            child.retire()

    def crash(self, error: BaseException) -> None:
        """Report this actor as broken. Contracts queue until its supervisor has restarted it."""
        if self.is_up:
            self.is_up = False
            self.runtime.tree.report(self, error)

    def _receive(self, envelope: Any) -> None:
        message, reply = envelope.message, envelope.reply_to
        if isinstance(message, _ActorStop):
            self._stop()
            message = Crash(f"{self.name!r} was stopped through its ref")
        if not isinstance(message, Crash):
            if reply is not None:
                reply.loop = self.runtime.loop
            self.runtime.spawn(self._serve(message, reply))
            return
        self.crash(message)
        if reply is not None:
            reply.set(None)

    async def _serve(self, message: Any, reply: LoopFuture | None) -> None:
        try:
            outcome = await self.runtime.ask(self.name, message)
        except (Exception, asyncio.CancelledError):
            if reply is None:
                raise
            reply.set_exception()
        else:
            if reply is not None:
                reply.set(outcome)
