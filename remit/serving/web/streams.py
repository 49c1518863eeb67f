"""A response of server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

READ_EVERY = 0.1
"""A write costs more than all else that is done for a delta, so those that come within this many seconds share one."""
_UNWATCHED_SECONDS = 1.0
"""To watch for a client's leaving takes a task, which a stream that ends sooner than this can do without."""
_MOST_BYTES_HELD = 65_536
_KEEP_ALIVE = b": keep-alive\n\n"
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
    (b"content-type", b"text/event-stream; charset=utf-8"),
]


class EventStream(Response):
    """Sends `frames`, and a comment after each `keep_alive` seconds of silence. It stops when its client leaves.

    They are read in a task of their own, so that those which come together are sent in one write.
    """

    def __init__(self, frames: AsyncIterator[bytes], keep_alive: float) -> None:
        self.status_code, self.background, self.raw_headers = 200, None, [*_HEADERS]
        self._frames, self._keep_alive, self._loop = frames, keep_alive, asyncio.get_running_loop()
        self._held, self._last_written = bytearray(), self._loop.time()
        self._news: asyncio.Future[None] | None = None
        self._room: asyncio.Future[None] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        reading = self._loop.create_task(self._read())
        self._timer = self._loop.call_later(min(_UNWATCHED_SECONDS, self._keep_alive), self._look_after, receive)
        try:
            await self._write(send, reading)
        except OSError:
            pass  # Some servers say in this way that the client has gone.
        finally:
            self._timer.cancel()
            tasks = [reading, self._watching] if self._watching else [reading]
            unfinished = [task for task in tasks if task.cancel()]
        if unfinished:
            await asyncio.wait(unfinished)
        for task in tasks:
            if not task.cancelled():
                task.result()

    async def _read(self) -> None:
        try:
            async for frame in self._frames:
                self._held += frame
                _wake(self._news)
                if len(self._held) >= _MOST_BYTES_HELD:
                    self._room = self._loop.create_future()
                    await self._room
        finally:
            _wake(self._news)

    async def _write(self, send: Send, reading: asyncio.Task[None]) -> None:
        while not (self._watching and self._watching.done()):
            if not ((is_last := reading.done()) or self._held):
                self._news = self._loop.create_future()
                await self._news
                continue
            body, self._last_written = bytes(self._held), self._loop.time()
            self._held.clear()
            _wake(self._room)
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})
            if is_last:
                return

    def _look_after(self, receive: Receive) -> None:
        """Watch the client, and break a silence. The timer is set again here, which is cheaper than at each write."""
        if self._watching is None:
            self._watching = self._loop.create_task(until_disconnected(receive))
            self._watching.add_done_callback(lambda _: _wake(self._news))
        now, due = self._loop.time(), self._last_written + self._keep_alive
        if due <= now:
            due, self._held = now + self._keep_alive, self._held or bytearray(_KEEP_ALIVE)
            _wake(self._news)
        self._timer = self._loop.call_at(due, self._look_after, receive)


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
