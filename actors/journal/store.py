"""The journal's interface. A store holds one append-only log for each run and each conversation."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Literal, NamedTuple

from remit.actors.journal.records import Record

Shelf = Literal["run", "conversation"]
UNFINISHED = ("running", "queued", "waiting", "dead_letter")


class LogEntry(NamedTuple):
    """A log as listings show it. A conversation's `status` is `idle`. A run's is an outcome's, `running`, or `queued`
    behind a run that waits."""

    id: str
    status: str
    actor: str
    owner: str
    conversation: str | None
    title: str
    created: float
    updated: float


class Log(ABC):
    """The right to append to one log. At most one exists for a log, across all processes.

    `records` holds what was there when it was claimed, then all that is appended.
    """

    __slots__ = ("records",)
    records: list[Record]

    @abstractmethod
    def append(self, record: Record) -> None:
        """Start storing a record, without waiting. Raises `CodecError`, and appends nothing, if it cannot be stored."""

    def check(self, record: Record) -> None:  # noqa: B027
        """Raise the `CodecError` that `append` would, without appending."""

    @abstractmethod
    def describe(self, entry: LogEntry) -> None:
        """Replace the log's line in listings. It is stored no earlier than the records appended before it."""

    @abstractmethod
    async def flush(self) -> None:
        """Return once all of the above is durable. After a `JournalError` nothing more is stored through this log."""

    @abstractmethod
    async def release(self) -> None:
        """Flush, and give the log up even if that fails. A log that was never appended to leaves no trace."""


class Store(ABC):
    """Where logs live. All methods are called on one event loop; failures are `JournalError`s."""

    durable = True

    async def open(self) -> None:  # noqa: B027
        """Make the store ready. It may be opened again after `close`."""

    async def close(self) -> None:  # noqa: B027
        """Store what is pending and give up every claim."""

    @abstractmethod
    async def claim(self, shelf: Shelf, id: str) -> Log:
        """Take a log, new or old. Raises `Busy` if it is held by anyone alive, this store included."""

    async def reclaim(self, shelf: Shelf, id: str, earlier: Log) -> Log:
        """Like `claim`, given an earlier log that was released without error, whose records need not be read again."""
        return await self.claim(shelf, id)

    @abstractmethod
    async def read(self, shelf: Shelf, id: str) -> list[Record]:
        """A log's records so far, without claiming it; empty if there is none."""

    @abstractmethod
    async def entries(
        self,
        shelf: Shelf,
        *,
        status: Collection[str] | None = None,
        conversation: str | None = None,
        limit: int | None = None,
    ) -> list[LogEntry]:
        """Described logs, newest first by `created`. Filtering takes time in proportion to the matches."""

    @abstractmethod
    async def delete(self, shelf: Shelf, ids: Collection[str]) -> None:
        """Remove logs for good. Raises `Busy`, and removes none, if one is held."""
