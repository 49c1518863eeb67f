"""The journal in a schema of a PostgreSQL database."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from remit.actors.journal.encoding import LogCodec, unpack_entry
from remit.actors.journal.listings import live_spending
from remit.actors.journal.postgres.address import Address
from remit.actors.journal.postgres.rows import as_bytes, conversation_key, digest, log_key, principal_key, statuses_for
from remit.actors.journal.records import Record
from remit.actors.journal.store import PINNED, Check, Log, LogEntry, Query, Shelf, Standing, Store, Wanted, Whose
from remit.actors.journal.usage import Spent, total
from remit.protocol.budget import AMOUNTS
from remit.protocol.errors import DefinitionError, JournalError, missing_extra
from remit.protocol.options import PositiveSeconds, checked

if TYPE_CHECKING:
    from remit.actors.journal.postgres.node import PostgresNode

_NO_LIMIT = 2**62


class PostgresStore(Store):
    """A journal that the processes of many machines can share. A `schema=` in the URL overrides `schema`.

    A process that is silent for `lease` seconds loses its runs to the others. One that cannot reach the server keeps
    trying for `patience` seconds. With `create=False`, the tables are neither made nor migrated.
    """

    @checked
    def __init__(
        self,
        url: str,
        *,
        schema: str = "remit",
        lease: PositiveSeconds = 5.0,
        patience: PositiveSeconds = 60.0,
        create: bool = True,
    ) -> None:
        if find_spec("asyncpg") is None:
            raise DefinitionError(missing_extra("a journal in PostgreSQL", "postgres"))
        super().__init__()
        self._address, self.lease, self._patience, self._create = Address(url, schema), lease, patience, create
        self._node: PostgresNode | None = None
        self._opening = asyncio.Lock()

    def __repr__(self) -> str:
        return f"PostgresStore('{self._address}')"

    @property
    def node(self) -> str:  # type: ignore[override]
        """It changes when the lease is lost."""
        return self._node.lease.name if self._node else ""

    async def open(self) -> None:
        from remit.actors.journal.postgres.node import PostgresNode

        async with self._opening:
            if self._node is None:
                self._node = await PostgresNode.open(
                    self._address, self.lease, self._patience, self._create, self.receive
                )

    async def close(self) -> None:
        node, self._node, self._opening = self._node, None, asyncio.Lock()
        if node:
            await asyncio.shield(node.close())

    async def claim(self, shelf: Shelf, id: str) -> Log:
        return await self._opened().claim(shelf, id, None)

    async def begin(self, run_id: str) -> Log:
        log = await self._opened().writer.begin_claim("run", run_id)
        log.is_presumed_new = True
        return log

    async def reclaim(self, shelf: Shelf, id: str, earlier: Log) -> Log:
        return await self._opened().claim(shelf, id, earlier)

    async def read(self, shelf: Shelf, id: str) -> list[Record]:
        return await self._opened().read(shelf, id, LogCodec())

    async def read_to_copy(self, shelf: Shelf, id: str) -> list[Record]:
        return await self._opened().read(shelf, id, LogCodec(to_copy=True))

    async def find(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        filters = statuses_for(query), conversation_key(query.conversation), principal_key(query.principal)
        limit = None if query.limit is None else min(query.limit, _NO_LIMIT)
        entries = []
        for (entry,) in await self._opened().links.call(
            "find", shelf, *filters, query.created_by, query.updated_by, limit
        ):
            entries.append(unpack_entry(entry))
            if len(entries) % 1_000 == 0:
                await asyncio.sleep(0)  # A long listing must not stop the heartbeat.
        return entries

    async def spent(self, principal: Whose, since: float) -> Spent:
        node = self._opened()
        live = live_spending(node.writer.logs.values(), principal, since)
        rows = await node.links.call("spending", principal_key(principal), since, [log_key("run", id) for id in live])
        sums = zip(AMOUNTS, total([*(listed for (listed,) in rows), *live.values()]), strict=True)
        return [amount if name == "cost" else int(amount) for name, amount in sums]

    async def look(self, run_id: str) -> Standing:
        rows = await self._opened().links.call("look", [log_key("run", run_id)])
        holder, entry = rows[0] if rows else (None, None)
        return Standing(holder, unpack_entry(entry) if entry else None)

    async def take_due(self, wanted: Wanted) -> list[LogEntry]:
        links, actors = self._opened().links, [digest(actor) for actor in set(wanted.actors)]
        keys = [key for (key,) in await links.call("take_due", actors, wanted.now, min(wanted.limit, _NO_LIMIT))]
        # Entries may be large, so they are read once the rows are no longer locked.
        rows = await links.call("look", keys) if keys else []
        return [unpack_entry(entry) for holder, entry in rows if entry and not holder]

    async def postpone(self, run_id: str, until: float) -> None:
        await self._opened().links.call("postpone", log_key("run", run_id), until)

    async def send(self, node: str, mail: bytes) -> bool:
        return await self._opened().post.send(node, mail)

    def broadcast(self, mail: bytes) -> None:
        if self._node:
            self._node.post.broadcast(mail)

    async def inner_logs(self, shelf: Shelf, ids: Collection[str]) -> list[str]:
        rows = await self._opened().links.call("inner_ids", shelf, [as_bytes(id + PINNED) for id in ids])
        return [inner.decode(errors="surrogatepass") for (inner,) in rows]

    async def erase(self, ids: Mapping[Shelf, Collection[str]], check: Check | None = None) -> None:
        await self._opened().erase({(shelf, id) for shelf in ids for id in ids[shelf]}, check)

    async def scrub(self) -> None:
        await self._opened().scrubber.scrub()

    def _opened(self) -> PostgresNode:
        if self._node is None:
            raise JournalError(f"The journal {self._address} is not open. Use it inside its System, or await open().")
        return self._node
