"""An SDK client that is built on first use, on a thread, and shared by the models of one vendor."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any


class SharedClient:
    """Sockets belong to one event loop, so a model that is used from several loops has a client for each."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._clients: dict[asyncio.AbstractEventLoop, asyncio.Future[Any]] = {}
        self._users: Counter[asyncio.Future[Any]] = Counter()

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        loop = asyncio.get_running_loop()
        built = self._clients.get(loop)
        if built is None or (built.done() and built.exception()):
            built = self._clients[loop] = loop.run_in_executor(None, self._connect)
        self._users[built] += 1
        try:
            yield await asyncio.shield(built)
        finally:
            self._users[built] -= 1
            if not self._users[built]:
                del self._users[built]

    async def aclose(self) -> None:
        """Close this loop's client, unless another system has a call in flight on it and so will close it later."""
        loop = asyncio.get_running_loop()
        built = self._clients.get(loop)
        if built is None or built in self._users:
            return
        del self._clients[loop]
        await asyncio.wait([built])
        if not built.exception():
            await built.result().close()
