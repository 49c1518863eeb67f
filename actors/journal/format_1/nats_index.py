"""Listing the logs of format 1 on NATS, which had no pointers.

They are given some once in a namespace, in an index of their own. No head knows of those.
"""

import os
from collections.abc import Awaitable, Callable
from functools import partial

from remit.actors.journal.nats.labels import Pointer, Source, labels_of, point
from remit.actors.journal.nats.wire import Wire, in_groups
from remit.actors.journal.store import FullEntry, LogEntry, Shelf


class OldSource(Source):
    def latest_creation(self, pointer: Pointer) -> float:
        """They were stored long after, in the order in which their logs were created."""
        return pointer.created

    async def existing(self, logs: list[str], entry_of: Callable[[str], Awaitable[LogEntry | None]]) -> list[str]:
        """These pointers outlast a log that is deleted."""
        return [log for log, entry in zip(logs, await in_groups(entry_of, logs), strict=True) if entry]


class OldIndex:
    """Its `name` is empty if the namespace had no old logs."""

    def __init__(self, name: str) -> None:
        self._name = name

    def sources(self, label: str) -> list[Source]:
        return [OldSource(label, self._name)] if self._name else []


async def index_old_logs(
    wire: Wire,
    scan: Callable[[Shelf], Awaitable[list[LogEntry]]],
    whole: Callable[[Shelf, list[LogEntry]], Awaitable[list[FullEntry]]],
) -> OldIndex:
    """Unless that has been done. Of nodes that race, the first to end counts."""
    done = wire.subject("log", "indexed")
    while (named := await wire.get(seq=1, subject=done)) is None:
        index = ""
        shelf: Shelf
        for shelf in ("run", "conversation"):
            old = [entry for entry in await scan(shelf) if not isinstance(entry, FullEntry)]
            index = index or (os.urandom(8).hex() if old else "")
            entries = sorted(await whole(shelf, old), key=lambda entry: entry.created)
            labelled = [(shelf, label, entry, index) for entry in entries for label in labels_of(shelf, entry)]
            await in_groups(lambda each: point(wire, *each), labelled)
        await wire.retry(partial(wire.js.publish, done, index.encode()))
    return OldIndex((named.data or b"").decode())
