"""All that one open system holds. It lives on one event loop, and shares nothing with any other."""

from __future__ import annotations

import asyncio
import logging
import zlib
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pydantic_core import from_json, to_json

from remit.actors.agent.tracing import Tracer
from remit.actors.core.definition import Definition
from remit.actors.core.mailbox import on_loop
from remit.actors.core.options import Supervision
from remit.actors.core.run_state import Execution
from remit.actors.core.supervision import Tree
from remit.actors.core.wiring import collect, shape_of
from remit.actors.journal.pacing import Pacer
from remit.actors.journal.store import Record, Store
from remit.actors.models.base import Model, Settings
from remit.actors.models.pool import ModelPool
from remit.actors.runs.conversation import Conversations
from remit.actors.runs.handle import Run
from remit.actors.runs.registry import Runs
from remit.protocol.errors import Closed
from remit.protocol.messages import Answer, Failure, Outcome, Submission

if TYPE_CHECKING:
    from remit.actors.system import System

T = TypeVar("T")
logger = logging.getLogger("remit")
_CLEAN_UP_SECONDS = 3.0


class Engine(Protocol):
    """Where runs are sent: `Runs` in this process, or a cluster."""

    def submit(self, submission: Submission, deps: Any) -> Run: ...
    def resume(self, run_id: str, deps: Any = None) -> Run: ...
    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run: ...
    async def steer(self, run_id: str, text: str) -> None: ...
    async def cancel(self, run_id: str) -> Outcome | None: ...


@dataclass(frozen=True, kw_only=True)
class Config:
    """The arguments of `System` that the runtime needs."""

    roots: Sequence[Definition]
    store: Store
    model: str | Model
    fallback: Sequence[str | Model]
    settings: Settings
    make_deps: Callable[[str | None], Any] | None
    supervision: Supervision
    max_live_runs: int
    max_model_calls: int | None
    max_delegation_depth: int
    max_threads: int
    cancel_grace: float
    ask: Callable[[str, Any], Awaitable[Outcome]]
    system: System


class Runtime:
    restart_grace = 5.0
    anchor: asyncio.Task[None] | None = None
    """Waits to be cancelled by the end of the loop."""
    observer: Callable[[Execution, Record], None] | None = None
    """Sees every record as it is written, in the task that writes it."""
    gate: Callable[[Execution], Awaitable[None]] | None = None
    """Awaited between a run's admission and its work. It makes the deps, or raises if the work is for another node."""
    tracer: Tracer | None = None
    """Set once the program has an OpenTelemetry tracer provider."""

    def __init__(self, config: Config) -> None:
        self.config, self.store, self.ask, self.make_deps = config, config.store, config.ask, config.make_deps
        self.max_delegation_depth, self.cancel_grace = config.max_delegation_depth, config.cancel_grace
        self.loop = asyncio.get_running_loop()
        self.pacer = Pacer(self.loop)
        self.threads = ThreadPoolExecutor(config.max_threads, thread_name_prefix="remit")
        self.models = ModelPool(max_calls=config.max_model_calls)
        self.given_models: dict[str, Model] = {}
        self.shared: dict[Hashable, Any] = {}
        self.conversations = Conversations(self.store)
        self.runs = Runs(self, config.max_live_runs)
        self.engine: Engine = self.runs
        self.is_open = self.closing = False
        self._definitions = {name: each for root in config.roots for name, each in collect([root]).items()}
        self._shapes: dict[str, bytes] = {}
        self._background: set[asyncio.Task[Any]] = set()
        self._closer: asyncio.Task[None] | None = None
        self.tree = Tree(self, config.roots, config.supervision)
        self._opener = asyncio.Task(self._open(), loop=self.loop)

    def place(self, definition: Definition) -> Definition:
        """What runs here for this definition. A cluster puts a proxy in the place of one that is pinned elsewhere."""
        return definition

    async def _open(self) -> None:
        await self.store.open()
        await self.tree.root.launch()
        self.is_open = True

    async def opened(self) -> None:
        await asyncio.shield(self._opener)

    def close(self, drain: float) -> Awaitable[None]:
        """Shut down, leaving no task, thread or child process. A second call waits for the first."""
        if not self.closing and self.anchor is not None and self.anchor is not asyncio.current_task():
            self._background.add(self.anchor)
        self.closing = True
        self._closer = self._closer or asyncio.Task(self._close(drain), loop=self.loop)
        return asyncio.shield(self._closer)

    async def _close(self, drain: float) -> None:
        await asyncio.wait([self._opener], timeout=drain + self.cancel_grace)
        self.cancel(self._opener)
        await asyncio.gather(self._opener, return_exceptions=True)
        await self.runs.drain(drain)
        for task in self._background:
            self.cancel(task)
        await asyncio.gather(*self._background, return_exceptions=True)
        await self.tree.root.halt()
        self.tree.root.retire()
        for resource in [*reversed(self.shared.values()), self.models]:
            try:
                if hasattr(resource, "aclose"):
                    await resource.aclose()
            except Exception:
                logger.exception("%r failed to close", resource)
        await self.store.close()
        self.threads.shutdown(wait=False, cancel_futures=True)
        # Idle threads end at once. One that is still in a tool cannot be ended, and is not waited for.
        for thread in list(self.threads._threads):
            thread.join(0.002)

    def fail(self, error: BaseException) -> None:
        """A failure has moved up past the root. Every caller is answered, and the system shuts down."""
        logger.error("the system is shutting down: %s", error)
        self.runs.stop_all(
            Failure(kind="supervision", message=f"restarts did not help, so the system stopped: {error}")
        )
        self.close(drain=0)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something in the background until it ends or the system does."""
        task = asyncio.Task(work, loop=self.loop)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def cancel(self, runner: asyncio.Task[Any]) -> None:
        """Cancel until it ends, since user code may swallow a cancellation. Clean-up has the time in between."""
        if runner.cancel():
            again = self.loop.call_later(self.cancel_grace + _CLEAN_UP_SECONDS, self.cancel, runner)
            runner.add_done_callback(lambda _: again.cancel())

    def bridge(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await `work` on this runtime's loop, from any loop."""
        if on_loop(self.loop):
            return work
        if self.loop.is_closed():
            work.close()
            raise Closed("the system has shut down. Make a new System.")
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def model_named(self, name: str) -> Model:
        """A run's own model. One that was given as an object is known to another process only by its name."""
        return self.given_models.get(name) or self.models.resolve(name.partition("@@")[0])

    def shape(self, name: str) -> dict[str, dict[str, Any]]:
        definition = self._definitions.get(name)
        return shape_of(definition) if definition else {}

    def stored_shape(self, name: str) -> bytes:
        """The shape that each run records, encoded once."""
        if name not in self._shapes:
            self._shapes[name] = zlib.compress(to_json(self.shape(name)))
        return self._shapes[name]

    @staticmethod
    def read_shape(stored: bytes) -> dict[str, dict[str, Any]]:
        return from_json(zlib.decompress(stored))  # type: ignore[no-any-return]
