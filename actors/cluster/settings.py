"""`Cluster`: where a cluster is, and what this process does in it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from remit.actors.cluster.names import DEFAULT_POOL
from remit.actors.journal.opening import POSTGRES_URL
from remit.protocol.errors import DefinitionError, missing_extra
from remit.protocol.options import PositiveCount, PositiveSeconds, checked, checked_name

if TYPE_CHECKING:
    from remit.actors.journal.store import Store


class Cluster:
    """The settings with which a system joins a cluster.

    With neither `work` nor `pools`, a system only submits and watches.

    `work` takes runs, and `pools` the contracts of actors pinned to those pools, up to `max_runs` of each at a time.
    A worker that is silent for `lease` seconds loses its runs. `patience` is how long anything waits for a server or
    for a suitable worker. Finished runs and idle conversations are deleted after `retention` seconds, if it is set.
    Any other option goes to `nats.connect`.
    """

    @checked
    def __init__(
        self,
        url: str | Iterable[str],
        *,
        namespace: str = "remit",
        replicas: Annotated[int, Field(ge=1, le=5)] | None = None,
        retention: PositiveSeconds | None = None,
        work: bool = False,
        pools: str | Iterable[str] = (),
        max_runs: PositiveCount = 100,
        lease: PositiveSeconds = 5.0,
        patience: PositiveSeconds = 60.0,
        **client: Any,
    ) -> None:
        self.url = url if isinstance(url, str) else ",".join(url)
        if not all(each.strip() for each in self.url.split(",")):
            raise DefinitionError("a cluster needs the URL of its servers, such as nats://127.0.0.1:4222.")
        if self.is_on_nats and find_spec("nats") is None:
            raise DefinitionError(missing_extra("a cluster on NATS", "cluster"))
        if not self.is_on_nats and (client or replicas):
            raise DefinitionError(f"{min(client, default='replicas')!r} is no option of a cluster that is not on NATS.")
        self.namespace = checked_name("namespace", namespace)
        self.pools = {checked_name("pool", pool) for pool in ([pools] if isinstance(pools, str) else pools)}
        self.pools |= {DEFAULT_POOL} if work else set()
        self.replicas, self.retention, self.max_runs = replicas, retention, max_runs
        self.lease, self.patience, self.client = lease, patience, client

    @property
    def is_on_nats(self) -> bool:
        return not self.url.startswith("sqlite:") and not re.match(POSTGRES_URL, self.url)

    def store(self, *, create: bool = True) -> Store:
        """The cluster's journal, as in `async with Journal(cluster.store()) as journal`."""
        common: dict[str, Any] = {"lease": self.lease, "patience": self.patience, "create": create}
        if self.is_on_nats:
            from remit.actors.journal.nats.store import NatsStore

            return NatsStore(self.url, namespace=self.namespace, replicas=self.replicas, **common, **self.client)
        if not self.url.startswith("sqlite:"):
            from remit.actors.journal.postgres.store import PostgresStore

            return PostgresStore(self.url, schema=self.namespace, **common)
        from remit.actors.journal.sqlite.store import SqliteStore

        return SqliteStore(self.url.removeprefix("sqlite:"))
