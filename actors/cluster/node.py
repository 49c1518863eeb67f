"""One process in a cluster."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, cast

from remit.actors.cluster.engine import ClusterEngine
from remit.actors.cluster.loans import Loans
from remit.actors.cluster.pinned import Host, Proxy
from remit.actors.cluster.settings import DEFAULT_POOL, Cluster
from remit.actors.cluster.store import NatsLog, NatsStore
from remit.actors.cluster.tickets import Tickets
from remit.actors.core.definition import Definition
from remit.actors.core.run_state import Execution
from remit.actors.core.wiring import collect
from remit.actors.journal.encoding import encode, pack
from remit.actors.journal.store import Record
from remit.actors.runs.engine import Config, Runtime
from remit.protocol import codec
from remit.protocol.errors import DefinitionError, suggest

_TRANSIENT = frozenset({"calling", "delta", "progress"})


class Node(Runtime):
    """Any node writes requests into the journal, by the same code as a lone system. Only one with a ticket goes on."""

    store: NatsStore
    engine: ClusterEngine

    def __init__(self, config: Config, cluster: Cluster) -> None:
        self.cluster = cluster
        self.loans = Loans()
        self.hosts = {name: Host(each) for name, each in collect(config.roots).items() if each.pool is not None}
        known = {DEFAULT_POOL, *(host.serves for host in self.hosts.values())}
        if idle := cluster.pools - known:
            raise DefinitionError(f"no actor is pinned to the pool {min(idle)!r}. {suggest(min(idle), known)}")
        self._unpinned = () if DEFAULT_POOL in cluster.pools else config.roots
        # Hosts come first, so that a pinned actor's name finds its proxy.
        super().__init__(replace(config, roots=[*self.hosts.values(), *config.roots], store=NatsStore(cluster)))
        self.wire = self.store.wire
        self.tickets = Tickets(self)
        self.engine, self.gate = ClusterEngine(self, config.roots), self.tickets.gate
        self.observer = self._observe

    def place(self, definition: Definition) -> Definition:
        """What does not run here is not started here either: no model client, tool server or pykka actor."""
        if isinstance(definition, Host):
            return definition if definition.serves in self.cluster.pools else _absent(definition)
        if definition.pool is not None:
            return Proxy(definition)
        return _absent(definition) if definition in self._unpinned else definition

    def shape(self, name: str) -> dict[str, dict[str, Any]]:
        """A worker that does not know an actor to be pinned would run it outside its pool."""
        return {actor: shape | {"pool": self._definitions[actor].pool} for actor, shape in super().shape(name).items()}

    async def _open(self) -> None:
        await super()._open()
        await self.engine.open()
        await self.tickets.open()

    def close(self, drain: float) -> Awaitable[None]:
        """Runs that were started here are sent before new ones are refused."""
        unsent = [run.sent for run in self.engine.unsent.values()]
        if not drain or not unsent:
            return super().close(drain)

        async def once_sent() -> None:
            await asyncio.wait(unsent, timeout=drain)
            await Runtime.close(self, drain)

        return asyncio.ensure_future(once_sent())

    async def _close(self, drain: float) -> None:
        await asyncio.gather(self._opener, return_exceptions=True)
        await self.tickets.drain(drain)
        await super()._close(0)

    def _observe(self, run: Execution, record: Record) -> None:
        self.loans.observe(run, record)
        # Watchers are sent what is never stored.
        if record.kind in _TRANSIENT and self.wire.fits(block := pack([encode(record)])):
            self.wire.tell(cast(NatsLog, run.log).chain.news, codec.encode([None, None, block]))


def _absent(definition: Definition) -> Definition:
    (stand_in := Definition("absent")).name = definition.name
    return stand_in
