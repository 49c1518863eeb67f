"""What the processes that share a journal need of its store. Memory, SQLite, PostgreSQL and NATS differ only here.

A store holds one append-only log for each run and each conversation, lets one node at a time claim a log, finds the
runs that are due, and carries mail between nodes. A node is one open store.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from math import inf
from typing import Final, Literal, NamedTuple

from remit.actors.journal.records import Record
from remit.actors.journal.usage import NOTHING_SPENT, Spent
from remit.protocol.errors import Busy, JournalError, RemitError, Unavailable
from remit.protocol.messages import Question

Shelf = Literal["run", "conversation"]
"""The two sorts of log. Each has ids of its own."""
PINNED = "@@"
"""Joins the id of a run or conversation to the place of a pinned contract in it."""
UNFINISHED = ("running", "queued", "waiting", "dead_letter")


class Anyone(Enum):
    """Stands for no filter by principal, since `None` is a principal too."""

    ANYONE = "anyone"

    def __repr__(self) -> str:
        return "ANYONE"


ANYONE: Final = Anyone.ANYONE
"""As a `principal`, it stands for no filter, since `None` is a principal too."""
Whose = str | Anyone | None
"""A principal, or `ANYONE`."""
Check = Callable[[], Awaitable[None]]


class Held(Busy):
    """A log is claimed. `holder` is the node that has it, if that is known."""

    def __init__(self, shelf: Shelf, id: str, holder: str | None) -> None:
        super().__init__(f"The {shelf} {id!r} is in use. Let it finish, or cancel it first.")
        self.shelf, self.id, self.holder = shelf, id, holder


class Fenced(JournalError):
    """Another node has taken the log over, so nothing more can be stored through this claim."""


def in_use_already(run_id: str) -> Fenced:
    return Fenced(f"Another process has used the id of the new run {run_id!r} first.")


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
    principal: str | None = None

    @property
    def is_unfinished(self) -> bool:
        """Whether it is a run that has yet to end."""
        return self.status in UNFINISHED


class FullEntry(LogEntry):
    """An entry with all that the inbox and usage need. For a bare `LogEntry`, the log is read."""

    spent: Spent = NOTHING_SPENT
    asked: Sequence[tuple[float, Question]] = ()
    """The open questions of a waiting run, each with the time at which it was asked."""
    due: float | None = None
    """When the first timer of a waiting run ends, or one of its questions expires."""
    deaths: tuple[int, int] = (0, 0)
    """How many processes will have died with the run if its holder does, and how long its log was when taken."""


class StartedEntry(FullEntry):
    """That of a run with which no process has died. Very many may be in flight, and this one needs no `__dict__`."""

    deaths = (1, 0)


def due_time(entry: LogEntry) -> float | None:
    """When a run needs a node to take it, if ever. A bare entry has no timer."""
    return entry.updated if entry.status == "running" else entry.due if isinstance(entry, FullEntry) else None


def may_be_asking(entry: LogEntry) -> bool:
    """Whether the run waits for a person. A bare entry does not say what it waits for."""
    return entry.status == "waiting" and (not isinstance(entry, FullEntry) or bool(entry.asked))


def outermost(id: str) -> str:
    """The run or conversation that a pinned contract's log is kept for."""
    return id.removeprefix(PINNED).partition(PINNED)[0]


class Standing(NamedTuple):
    """The live node that holds a run, and the run's stored entry."""

    holder: str | None
    entry: LogEntry | None


class Wanted(NamedTuple):
    """At most `limit` runs that begin with one of `actors`, and whose `due_time` is `now` or earlier."""

    actors: Collection[str]
    now: float
    limit: int


class Query(NamedTuple):
    """Which entries are wanted."""

    status: Collection[str] | None = None
    conversation: str | None = None
    principal: Whose = ANYONE
    limit: int | None = None
    asking: bool = False
    """Only waiting runs that have a question, or whose entry does not say."""
    created_by: float = inf
    updated_by: float = inf
    """Only entries created, or updated, at that time or earlier. Like all filters, these apply before the limit."""

    def pick(self, entries: Iterable[LogEntry | None]) -> list[LogEntry]:
        """The matches, newest first."""
        status, conversation, principal, limit, asking, created_by, updated_by = self
        found = [
            entry
            for entry in entries
            if entry
            and (status is None or entry.status in status)
            and conversation in (None, entry.conversation)
            and principal in (ANYONE, entry.principal)
            and (not asking or may_be_asking(entry))
            and entry.created <= created_by
            and entry.updated <= updated_by
        ]
        return sorted(found, key=lambda entry: -entry.created)[:limit]


class Log(ABC):
    """The right to append to one log. At most one exists for a log, across all processes.

    `records` holds what was there when it was claimed, then all that is appended.
    """

    __slots__ = ("records",)
    records: list[Record]
    is_slow = True
    """Whether `flush` may have anything to wait for."""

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

    async def rewrite(self, records: Sequence[Record], entry: LogEntry) -> None:
        """Replace all that the log holds in one step. After that it can only be released.

        What it held may stay in the store's files until the next `scrub`.
        """
        raise JournalError(f"a {type(self).__name__} cannot be rewritten. Give that class a `rewrite` method.")

    @abstractmethod
    async def release(self) -> None:
        """Flush, and give the log up even if that fails. A log that was never appended to leaves no trace."""


class Store(ABC):
    """Where logs live. All methods are called on one event loop; failures are `JournalError`s."""

    durable = True
    keeps_order = True
    """Whether a flush of one log also stores what was appended to others before."""
    node = ""
    """This store's name among those that share the journal, while it is open. It is never used again."""
    lease = 5.0
    """A node that is silent for this many seconds may lose its claims."""
    keeps_claims_while_frozen = False
    """If so, its nodes must share a clock, by which one that thaws drops the requests that others have given up."""

    def __init__(self) -> None:
        self.receivers: list[Callable[[bytes], None]] = []
        """Each is given all mail for this node. They do not block or raise."""

    async def open(self) -> None:  # noqa: B027
        """Make the store ready. It may be opened again after `close`."""

    async def close(self) -> None:  # noqa: B027
        """Store what is pending and give up every claim."""

    @abstractmethod
    async def claim(self, shelf: Shelf, id: str) -> Log:
        """Take a log, new or old. Raises `Held` if a live node has it, this one included."""

    async def begin(self, run_id: str) -> Log:
        """Like `claim`, for a run whose id was just made at random. The claim may wait for the log's first flush.

        That raises `Fenced`, and stores nothing, if the id proves to be in use.
        """
        return await self.claim("run", run_id)

    async def reclaim(self, shelf: Shelf, id: str, earlier: Log) -> Log:
        """Like `claim`, given an earlier log that was released without error, whose records need not be read again."""
        return await self.claim(shelf, id)

    @abstractmethod
    async def read(self, shelf: Shelf, id: str) -> list[Record]:
        """A log's records so far, without claiming it; empty if there is none."""

    async def read_if_sound(self, id: str, shelf: Shelf = "run") -> list[Record]:
        """Like `read`, but empty for a corrupt log, which must not stand in the way of others."""
        try:
            return await self.read(shelf, id)
        except JournalError as error:
            if isinstance(error, Unavailable) or not isinstance(error.__cause__, RemitError | None):
                raise  # It is the store that fails.
            return []

    async def read_to_copy(self, shelf: Shelf, id: str) -> list[Record]:
        """Like `read`, for records that will be stored again. A user's objects need not have their classes here."""
        return await self.read(shelf, id)

    async def entries(
        self,
        shelf: Shelf,
        *,
        status: Collection[str] | None = None,
        conversation: str | None = None,
        principal: Whose = ANYONE,
        limit: int | None = None,
    ) -> list[LogEntry]:
        """Described logs, newest first by `created`. Filtering takes time in proportion to the matches."""
        return await self.find(shelf, Query(status, conversation, principal, limit))

    @abstractmethod
    async def find(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        """What `entries` gives."""

    async def entry(self, shelf: Shelf, id: str) -> LogEntry | None:
        """That of one log, if it has been described."""
        if shelf == "run":
            return (await self.look(id)).entry
        return next(iter(await self.entries(shelf, conversation=id)), None)

    async def ids_beginning(self, shelf: Shelf, start: str) -> list[str]:
        """A store that keeps its ids in order should look them up."""
        return [entry.id for entry in await self.entries(shelf) if entry.id.startswith(start)]

    @abstractmethod
    async def spent(self, principal: Whose, since: float) -> Spent:
        """The sum for the runs that were active at `since` or later. Those held here count to their latest reply."""

    # Due runs.

    @abstractmethod
    async def look(self, run_id: str) -> Standing:
        """It reads no records, and keeps nobody from claiming the run."""

    @abstractmethod
    async def take_due(self, wanted: Wanted) -> list[LogEntry]:
        """Due runs that no live node holds, the longest overdue first, in a time that does not depend on the others.

        The caller has a second to claim each. Until then, or until it is next claimed, it need not be given again.
        A run that was described as due, and flushed, is given again and again until it is described otherwise.
        """

    @abstractmethod
    async def postpone(self, run_id: str, until: float) -> None:
        """This node cannot take a due run. It is not given it before `until`, unless the run is claimed meanwhile.

        A store may keep the run from the other nodes as well.
        """

    # Mail. It may be lost, repeated or late, and none of it outlasts a `scrub` in any file.

    @abstractmethod
    async def send(self, node: str, mail: bytes) -> bool:
        """Have the `receivers` of another node given this, of any size. False if that node is known to be gone."""

    @abstractmethod
    def broadcast(self, mail: bytes) -> None:
        """Start sending a short hint to all other nodes. It holds only ids, and costs little if there are none."""

    def receive(self, mail: bytes) -> None:
        for receiver in self.receivers:
            receiver(mail)

    # Erasure.

    async def inner_logs(self, shelf: Shelf, ids: Collection[str]) -> list[str]:
        """The ids that begin with one of `ids` and then `PINNED`. A store with many logs should look them up."""
        prefixes = tuple(f"{id}{PINNED}" for id in ids)
        return [entry.id for entry in await self.entries(shelf) if entry.id.startswith(prefixes)]

    async def inner_conversations(self, id: str) -> list[str]:
        """Those that pinned actors keep as part of this conversation."""
        return await self.inner_logs("conversation", [id])

    async def delete(self, shelf: Shelf, ids: Collection[str]) -> None:
        """Remove logs, leaving nothing of them in any file."""
        await self.erase({shelf: ids})
        await self.scrub()

    @abstractmethod
    async def erase(self, ids: Mapping[Shelf, Collection[str]], check: Check | None = None) -> None:
        """Remove logs, so that no call finds them. Raises `Held`, and removes none, if one is held.

        `check` is awaited once nobody else can claim them. It may read the store, and if it raises, none is removed.
        If a crash can cut it short, the logs with `PINNED` in their ids go first, so the rest still lead to all.
        """

    async def scrub(self) -> None:  # noqa: B027
        """Take out of the files whatever they still have of logs that were erased or rewritten.

        It follows any number of those calls, or none, to complete an erasure that was cut short.
        """

    def forget_spending(self, principal: str | None) -> None:  # noqa: B027
        """Drop any sums that outlast the principal's runs."""
