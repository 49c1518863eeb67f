"""One process in a cluster."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, cast

from remit.actors.cluster.names import DEFAULT_POOL
from remit.actors.cluster.nats.dispatcher import ClusterDispatcher
from remit.actors.cluster.nats.settings import Cluster
from remit.actors.cluster.nats.store import NatsLog, NatsStore
from remit.actors.cluster.nats.worker import ClusterWorker
from remit.actors.cluster.pinned import PinnedProxy, PoolRoot
from remit.actors.cluster.pools import Pools
from remit.actors.core.definition import Definition
from remit.actors.core.wiring import collect
from remit.actors.runs.driver import RunDriver
from remit.actors.runs.local import LocalRuns
from remit.actors.runs.placement import Placement
from remit.protocol.errors import DefinitionError, suggest


class ClusterNode(Placement):
    """Any node writes requests into the journal, by the same code as a lone system. Only one with a ticket goes on."""

    works_here = False

    def __init__(self, cluster: Cluster, roots: Sequence[Definition]) -> None:
        self._cluster, self._defined = cluster, roots
        self._pinned = {name: PoolRoot(each) for name, each in collect(roots).items() if each.pool is not None}
        known = {DEFAULT_POOL, *(root.serves for root in self._pinned.values())}
        if idle := cluster.pools - known:
            raise DefinitionError(f"no actor is pinned to the pool {min(idle)!r}. {suggest(min(idle), known)}")
        # The pools' roots come first, so that a pinned actor's name finds its proxy.
        self.roots = [*self._pinned.values(), *roots]
        self.store = NatsStore(cluster)

    def join(self, runs: LocalRuns) -> ClusterDispatcher:
        """Plug into a system that is being put together. Gives where its runs are to be sent."""
        self._dispatcher = ClusterDispatcher(runs, self.store, self._defined, frozenset(self._pinned))
        self._worker = ClusterWorker(runs, self.store, self._dispatcher)
        runs.services.parts[Pools] = self._dispatcher
        return self._dispatcher

    def stand_in(self, definition: Definition) -> Definition:
        """What does not run here is not started here either: no model client, tool server or pykka actor."""
        pools = self._cluster.pools
        if isinstance(definition, PoolRoot):
            return definition if definition.serves in pools else _absent(definition)
        if definition.pool is not None:
            return PinnedProxy(definition)
        return _absent(definition) if DEFAULT_POOL not in pools and definition in self._defined else definition

    def shape_of(self, definition: Definition) -> dict[str, Any]:
        """A worker that does not know an actor to be pinned would run it outside its pool."""
        pinned = self._pinned.get(definition.name)
        return definition.shape() | {"pool": pinned and pinned.serves}

    async def before_work(self, driver: RunDriver) -> None:
        await self._worker.admit(driver)
        driver.feed.relay = cast(NatsLog, driver.log).subject.announce
        driver.feed.is_watched = True

    def before_parking(self, driver: RunDriver) -> None:
        self._worker.note_if_kept_warm(driver)

    async def wake(self, runs: LocalRuns, run_id: str) -> None:
        await self._dispatcher.request(run_id, "resume", None)

    async def open(self) -> None:
        await self._dispatcher.open()
        await self._worker.open()

    def before_closing(self, drain: float) -> Awaitable[object] | None:
        """Runs that were started here are sent before new ones are refused."""
        unsent = [run.sent for run in self._dispatcher.unsent.values()]
        return asyncio.wait(unsent, timeout=drain) if drain and unsent else None

    async def drain(self, seconds: float) -> float:
        await self._worker.drain(seconds)
        return 0


def _absent(definition: Definition) -> Definition:
    (stand_in := Definition("absent")).name = definition.name
    return stand_in
