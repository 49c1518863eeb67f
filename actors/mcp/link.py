"""The running form of an `McpServer`: its connections, one for each set of headers, made again when they die."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from remit.actors.mcp.catalog import Catalog
from remit.actors.mcp.settings import Headers, McpError, checked_headers
from remit.protocol.errors import DefinitionError

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.core.context import Context
    from remit.actors.mcp.connection import Connection
    from remit.actors.mcp.settings import ServerSettings

IDLE_CONNECTIONS = 64


class Link:
    """It lasts through its actor's restarts. A server that fails is never reported to the supervisor, where it could
    use up the restarts of the whole tree."""

    def __init__(self, server: ServerSettings, actor: Actor) -> None:
        self.server, self.actor, self.auth = server, actor, server.auth
        self.catalog = Catalog()
        """The newest that any connection listed."""
        self.connections: dict[Headers, Connection] = {}
        self.detached = False
        self._is_open = asyncio.Event()
        self.headers = None if callable(server.headers) else checked_headers(server, server.headers)
        self._tasks: set[asyncio.Task[None]] = set()
        self._sdk: asyncio.Future[Any] | None = None

    @property
    def closed(self) -> bool:
        return not self._is_open.is_set()

    def open(self) -> None:
        """Begin to connect, and return at once."""
        self._is_open.set()
        if self.headers is not None and not (self.server.managed or self.detached):
            self.spawn(self.begin, self.headers)

    async def begin(self, headers: Headers) -> None:
        """Start a connection without waiting for it."""
        await self._load_sdk()
        if not (self.closed or self.detached) and headers not in self.connections:
            self._connect(headers)

    def spawn(self, work: Callable[..., Any], *args: Any) -> asyncio.Task[Any]:
        """A task that `close` waits for. It holds nothing of the run that happened to start it."""
        task = self.actor.services.loop.create_task(work(*args), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        links = [self]
        if self.actor.services.closing and not self.closed:
            # Actors stop one by one, and a server may take seconds to end, so all are told at once.
            links += [actor.resource for actor in self.actor.tree.actors.values() if isinstance(actor.resource, Link)]
        for link in links:
            link._is_open.clear()
            while link.connections:
                link.connections.popitem()[1].close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def headers_for(self, ctx: Context) -> Headers:
        return self.headers if self.headers is not None else await self.headers_from(ctx.deps, ctx.call)

    async def headers_from(self, deps: Any, call: Callable[..., Any]) -> Headers:
        try:
            return checked_headers(self.server, await call(self.server.headers, deps) or {})
        except DefinitionError as error:
            raise McpError(str(error)) from error
        except Exception as error:
            # Only the type: the text of an error about credentials may hold them.
            raise self.error(f"its headers function raised {type(error).__name__}. Did the run get deps=?") from error

    def error(self, problem: str) -> McpError:
        return McpError(f"MCP server {self.server.name!r}: {problem}")

    async def connection(self, headers: Headers, *, insist: bool = True) -> Connection:
        """A live connection. Without `insist`, one that failed to start a moment ago is not tried again yet."""
        if (connection := self.connections.get(headers)) is not None:
            starting = not connection.settled.is_set()
            if await connection.ready():
                return connection
            if not connection.was_up and (starting or not (insist or connection.may_retry())):
                raise self.error(connection.problem)
        await self._load_sdk()
        if self.closed and not (self.detached or self.actor.services.closing):  # It is being restarted.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_open.wait(), self.server.start_timeout)
        if self.closed or self.detached:
            raise self.error("it is not attached.")
        current = self.connections.get(headers)
        if current is None or current is connection:
            self.actor.restarts += current is not None
            current = self._connect(headers)
        if not await current.ready():
            raise self.error(current.problem)
        return current

    async def _load_sdk(self) -> None:
        """On a thread, since the import takes most of a second."""
        services = self.actor.services
        if self._sdk is None:
            self._sdk = services.loop.run_in_executor(services.threads, import_module, "remit.actors.mcp.connection")
        await asyncio.shield(self._sdk)

    def _connect(self, headers: Headers) -> Connection:
        from remit.actors.mcp.connection import Connection

        idle = sorted((each for each in self.connections.values() if each.is_idle), key=lambda each: each.used)
        for oldest in idle[:-IDLE_CONNECTIONS]:
            self.connections.pop(oldest.headers).close()
        connection = self.connections[headers] = Connection(self, headers)
        return connection
