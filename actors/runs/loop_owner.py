"""Where a system lives: on the caller's event loop, or on a thread of its own."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from inspect import isawaitable
from queue import SimpleQueue
from typing import Self, TypeVar

from remit.actors.core.mailbox import on_loop
from remit.actors.journal.forks import inherited_loops, refuse_if_inherited
from remit.actors.runs.open_system import OpenSystem
from remit.protocol.errors import Closed, DefinitionError, RemitError

T = TypeVar("T")


class LoopOwner:
    """The base of `System`. It opens the system on first use, closes it once, and lets any thread or loop reach it."""

    def __init__(self, assemble: Callable[[], OpenSystem], drain: float) -> None:
        self._assemble, self._drain = assemble, drain
        self._opened: OpenSystem | None = None
        self._thread: threading.Thread | None = None
        self._lock, self._closing = threading.Lock(), threading.Lock()
        self._closed = False
        self._blocks = 0
        """How many `with` blocks it is in. Leaving the last one closes it."""

    def wait(self, work: Awaitable[T]) -> T:
        """Block for any of the async calls, as in `system.wait(system.answer(id, approve=True))`."""
        if not isawaitable(work):
            advice = "Give it the call of an async method, or of an async function of your own that reads events."
            raise DefinitionError(f"wait needs something to await, not {work!r:.60}. {advice}")
        try:
            loop = self._open(own_thread=True).services.loop
            if problem := _cannot_block_for(loop):
                raise RemitError(f"{problem} Use `await` on that loop, or open the system in a plain `with` block.")
        except RemitError:
            getattr(work, "close", lambda: None)()
            raise
        return _blocking_for(work, loop)

    def _open(self, own_thread: bool = False) -> OpenSystem:
        opened = self._opened
        if opened is not None:
            if inherited_loops:
                refuse_if_inherited(opened.services.loop)
            if not opened.services.closing:
                return opened
        with self._lock:
            if self._closed or (self._opened is not None and self._opened.services.closing):
                raise Closed("the system has shut down. Make a new System, or enter this one again.")
            if self._opened is None:
                if own_thread or asyncio._get_running_loop() is None:
                    self._open_on_thread()
                else:
                    self._opened = self._assemble()
                    self._opened.loop_watcher = asyncio.Task(self._close_with_loop(self._opened))
            assert self._opened is not None
            return self._opened

    async def _close_with_loop(self, opened: OpenSystem) -> None:
        """If the loop ends with the system still open, close it, and let the next call open it anew."""
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if not opened.services.closing:
                await opened.close(0)
                self._opened = None

    @property
    def _is_inherited(self) -> bool:
        """Whether it was open when this process was forked. It is then for the parent to close."""
        return self._opened is not None and self._opened.services.loop in inherited_loops

    def _open_on_thread(self) -> None:
        if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
            raise RemitError(
                "gevent has patched threading, so a system cannot have a thread of its own for its event loop. Use "
                "`async with System(...)` inside one `asyncio.run`, or run it in a process that is not patched."
            )
        made: concurrent.futures.Future[OpenSystem] = concurrent.futures.Future()

        async def live() -> None:
            self._leave = asyncio.Event()
            try:
                made.set_result(opened := self._assemble())
            except Exception as error:
                made.set_exception(error)
                return
            await self._leave.wait()
            await opened.close(0)

        self._thread = threading.Thread(target=lambda: asyncio.run(live()), name="remit-loop", daemon=True)
        self._thread.start()
        self._opened = made.result()
        atexit.register(self.close, 0)

    async def aclose(self, drain: float | None = None) -> None:
        """Refuse new runs, give live ones `drain` seconds, and leave the rest resumable if there is a journal."""
        if self._is_inherited:
            return None
        if self._thread is not None:
            return await asyncio.to_thread(self.close, drain)
        if (opened := self._opened) is not None:
            await opened.services.bridge(_close(opened, self._drain if drain is None else drain))
        self._closed, self._opened = True, None

    def close(self, drain: float | None = None) -> None:
        """Like `aclose`, but blocks, for code that is not async."""
        if self._is_inherited:
            return
        # The loop's own thread is refused below, and must not wait here for a close that needs it.
        on_own_loop = (opened := self._opened) is not None and on_loop(opened.services.loop)
        with nullcontext() if on_own_loop else self._closing:
            self._close_and_join(drain)

    def _close_and_join(self, drain: float | None) -> None:
        opened, thread = self._opened, self._thread
        if opened is not None:
            if problem := _cannot_block_for(opened.services.loop):
                raise RemitError(f"{problem} Use `await system.aclose()` on that loop.")
            closing = _close(opened, self._drain if drain is None else drain)
            asyncio.run_coroutine_threadsafe(closing, opened.services.loop).result()
            if thread is not None:
                opened.services.loop.call_soon_threadsafe(self._leave.set)
                thread.join()
                atexit.unregister(self.close)
        self._closed, self._opened, self._thread = True, None, None

    async def __aenter__(self) -> Self:
        self._closed = False
        opened = self._open()
        try:
            await opened.services.bridge(opened.services.opened())
        except BaseException:
            await self.aclose(0)
            raise
        self._blocks += 1
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            await self.aclose(None if kind is None else 0)

    def __enter__(self) -> Self:
        self._closed = False
        try:
            self.wait(self._open(own_thread=True).services.opened())
        except BaseException:
            self.close(0)
            raise
        self._blocks += 1
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            self.close(None if kind is None else 0)


def _cannot_block_for(loop: asyncio.AbstractEventLoop) -> str | None:
    if on_loop(loop):
        return "this system runs on the calling thread's loop, which must not block."
    return None if loop.is_running() else "this system was opened on an event loop that is not running now."


async def _close(opened: OpenSystem, drain: float) -> None:
    await opened.close(drain)


def _blocking_for(work: Awaitable[T], loop: asyncio.AbstractEventLoop) -> T:
    """`run_coroutine_threadsafe` would add an eighth to a short run, for a future that others could share."""
    finished: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
    begun: list[asyncio.Task[T]] = []

    async def awaited() -> T:
        return await work

    def begin() -> None:
        begun.append(task := loop.create_task(awaited()))
        task.add_done_callback(finished.put)

    def cancel() -> None:
        for task in begun:
            task.cancel()

    try:
        loop.call_soon_threadsafe(begin)
        done = finished.get()
    except KeyboardInterrupt:
        if not loop.is_closed():
            loop.call_soon_threadsafe(cancel)
        raise
    if done.cancelled():
        raise concurrent.futures.CancelledError  # That of asyncio would pass a caller's `except Exception`.
    return done.result()
