"""Connections that come back by themselves.

All work is a single statement, which is its own transaction and leaves nothing in the session. So any pooler
can carry it, and the server never waits for this process while it holds a lock.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import asyncpg

from remit.actors.journal.postgres.address import Address
from remit.actors.journal.postgres.deadline import Deadline
from remit.protocol.errors import JournalError, Unavailable

T = TypeVar("T")
Row = asyncpg.Record
_Statement = Callable[[asyncpg.Connection], Awaitable[list[Row]]]
_BUILT_IN_TYPES = ("bytea", "int8", "int4", "float8", "bool")
# A lost connection, a deadlock, no free connection, a lock that took too long, a shutdown, a server that was demoted.
_PASSING = ("08", "40", "53300", "55P03", "57", "25006")
_ADVICE = {
    "28": "Check the user and the password",
    "3D000": "Create that database, or correct the URL",
    "42501": "Grant the user that right, or connect as the schema's owner",
    "42P07": "Its schema holds other tables, and was left as it is. Name another with ?schema=",
    "53100": "The server's disk is full. Free some space, then resume",
}


class Endpoint:
    """What all the links of a store have in common."""

    is_direct = False
    """Whether no pooler stands in between, so that statements can stay prepared and LISTEN works."""

    def __init__(self, address: Address, lease: float, patience: float) -> None:
        self.address, self.lease, self.patience = address, lease, patience

    def explain(self, error: Exception) -> JournalError:
        """The driver's own error is not chained, since its text and its frames may hold the password."""
        state = getattr(error, "sqlstate", None) or ""
        is_malformed = isinstance(error, ValueError) and not isinstance(error, OSError | asyncpg.InterfaceError)
        said = getattr(error, "message", None) or ("" if is_malformed else str(error))
        cause = self.address.hide_secrets(f"{type(error).__name__}: {said}".rstrip(": ."))
        is_cut_off = isinstance(error, OSError | asyncpg.InterfaceError | asyncpg.InternalClientError)
        if isinstance(error, FileNotFoundError) and (option := self.address.missing_file()):
            explained = JournalError(f"The journal {self.address} cannot be used: the file of {option} is missing.")
        elif state.startswith(_PASSING) or (is_cut_off and not isinstance(error, asyncpg.ClientConfigurationError)):
            explained = Unavailable(
                f"The journal {self.address} cannot be reached ({cause}). Check that the server is up, and the URL."
            )
        else:
            advice = _ADVICE.get(state) or _ADVICE.get(state[:2], "Check the URL and the server's log")
            explained = JournalError(f"The journal {self.address} cannot be used ({cause}). {advice}.")
        explained.__cause__ = RuntimeError(cause)  # A cause from outside Remit says that no log is corrupt.
        return explained


class PostgresLink:
    """One connection, for one caller at a time. `on_connect` is given each new one.

    `own_types` are those of the schema that its calls send or get arrays of.
    """

    def __init__(
        self,
        server: Endpoint,
        on_connect: Callable[[asyncpg.Connection], Awaitable[None]] | None = None,
        own_types: Sequence[str] = (),
    ) -> None:
        self._server, self._on_connect = server, on_connect
        self._types = [*_BUILT_IN_TYPES, *(f'"{server.address.schema}".{name}' for name in own_types)]
        self._connection: asyncpg.Connection | None = None
        self._clock, self._deadline = asyncio.get_running_loop().time, Deadline(self.close)

    def call(self, function: str, *arguments: Any) -> Awaitable[list[Row]]:
        """Call a function of the schema that is safe to repeat, again and again for as long as patience lasts."""
        return self._repeat(self._statement("SELECT * FROM", function, arguments))

    async def value_of(self, function: str, *arguments: Any) -> Any:
        """Like `call`, for a function that gives one value. The server need not make a table of that."""
        [(value,)] = await self._repeat(self._statement("SELECT", function, arguments))
        return value

    async def call_once(self, seconds: float, function: str, *arguments: Any) -> list[Row]:
        return await self.attempt(seconds, self._statement("SELECT * FROM", function, arguments))

    def _statement(self, start: str, function: str, arguments: tuple[Any, ...]) -> _Statement:
        text = _text_of(start, self._server.address.schema, function, len(arguments))
        return lambda connection: connection.fetch(text, *arguments)

    async def _repeat(self, statement: _Statement) -> list[Row]:
        clock, pause, give_up = self._clock, 0.01, None
        seconds = 2 * self._server.lease
        while True:
            began = clock()
            try:
                return await self.attempt(seconds, statement)
            except Unavailable:
                if clock() >= (give_up := give_up or clock() + self._server.patience):
                    raise
            if clock() - began >= seconds:
                seconds *= 2  # The connection may be dead, or the work may just be long.
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._server.lease / 10)

    async def attempt(self, seconds: float, work: Callable[[asyncpg.Connection], Awaitable[T]]) -> T:
        """Work that takes too long is ended by closing its connection."""
        end = self._clock() + seconds
        try:
            if (connection := self._connection) is None:
                async with asyncio.timeout_at(end):
                    connection = await self._connect()
            self._deadline.set(end)
            return await work(connection)
        except Exception as error:
            was_closed = connection is not None and self._connection is None
            self.close()
            explained = self._server.explain(TimeoutError() if was_closed else error)
        except BaseException:
            self.close()
            raise
        finally:
            self._deadline.clear()
        raise explained

    async def _connect(self) -> asyncpg.Connection:
        server = self._server
        self._connection = connection = await asyncpg.connect(
            server.address.url, statement_cache_size=32 if server.is_direct else 0, max_cached_statement_lifetime=0
        )
        if not server.is_direct:
            # asyncpg changes a setting while it learns a type. This keeps that from the pooler's other clients.
            await connection.execute("BEGIN")
            await connection.fetch("SELECT " + ", ".join(f"NULL::{name}[]" for name in self._types))
            await connection.execute("ROLLBACK")
        if self._on_connect:
            await self._on_connect(connection)
        return connection

    def close(self) -> None:
        self._deadline.close()
        if self._connection:
            self._connection.terminate()
        self._connection = None


class LinkPool:
    """A few links for all that is not a commit, a heartbeat or mail. Each connects when it is first needed."""

    def __init__(self, server: Endpoint, count: int) -> None:
        self._idle = [PostgresLink(server) for _ in range(count)]
        self._room, self._address, self._is_closed = asyncio.Semaphore(count), server.address, False

    async def call(self, function: str, *arguments: Any) -> list[Row]:
        async with self._room:
            if self._is_closed:
                raise Unavailable(f"The journal {self._address} was closed.")
            link = self._idle.pop()
            try:
                return await link.call(function, *arguments)
            finally:
                self._idle.append(link)
                if self._is_closed:
                    link.close()

    def close(self) -> None:
        self._is_closed = True
        for link in self._idle:
            link.close()


@lru_cache(256)
def _text_of(start: str, schema: str, function: str, count: int) -> str:
    marks = ",".join(f"${number + 1}" for number in range(count))
    return f'{start} "{schema}".{function}({marks})'
