"""Group commit. While one commit is under way, the claims, records, entries and releases of all logs gather."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from remit.actors.journal.encoding import LogCodec, pack
from remit.actors.journal.pacing import Pacer
from remit.actors.journal.postgres.deadline import Deadline
from remit.actors.journal.postgres.lease import PostgresLease
from remit.actors.journal.postgres.link import Endpoint, PostgresLink, Row
from remit.actors.journal.postgres.rows import NO_LISTING, as_bytes, listing, log_key
from remit.actors.journal.records import Record
from remit.actors.journal.store import PINNED, Held, Log, LogEntry, Shelf, in_use_already
from remit.protocol.errors import JournalError

# How long records that nobody waits for are held back, so that a result and the next intent share a commit.
_LINGER = 0.005
# A commit takes no more records once it has this many bytes. PostgreSQL refuses a message of 1 GB.
COMMIT_BYTES = 16 * 2**20
_REWRITE_BYTES = 900 * 2**20
# More than this is packed and unpacked on a thread, so that the heartbeat goes on.
LOOP_BYTES = 256 * 2**10
_Block = tuple[int, int, bytes]
_TYPES = ("wanted_log", "blocks", "listing", "claim")


class PostgresLog(Log):
    __slots__ = (
        *("codec", "entry", "error", "id", "is_emptied", "is_released", "key", "length", "number", "sending"),
        *("shelf", "unsent", "version", "waiters", "writer", "is_presumed_new"),
    )

    def __init__(self, writer: PostgresWriter, shelf: Shelf, id: str, key: bytes) -> None:
        self.writer, self.shelf, self.id, self.key = writer, shelf, id, key
        self.records, self.codec = [], LogCodec()
        self.number: int | None = None  # Known once it is claimed.
        self.version: object = None  # Two claims with the same version have the same first blocks.
        self.length = 0  # In blocks.
        self.unsent: list[bytes] = []
        self.entry: LogEntry | None = None
        self.is_emptied = self.is_released = False
        self.is_presumed_new = False  # Its claim goes with its first records, and fails if the log exists.
        self.waiters: list[asyncio.Future[None]] = []  # For what has not been sent.
        self.sending: _GroupCommit | None = None
        self.error: Exception | None = None

    def append(self, record: Record) -> None:
        if self.error and not self.is_released:
            self.raise_error()
        data = self.codec.encode(record)
        self.records.append(record)
        if (self.unsent and not self.is_released) or self._may_change():  # The first unsent record has told the writer.
            self.unsent.append(data)

    def check(self, record: Record) -> None:
        LogCodec().encode(record)

    def describe(self, entry: LogEntry) -> None:
        if not self.records or self._may_change():
            self.entry = entry

    async def claimed(self) -> None:
        while self.number is None and not self.error:
            await self.settled()
        self.raise_error()

    async def flush(self) -> None:
        await self.settled()
        self.raise_error()

    async def rewrite(self, records: Sequence[Record], entry: LogEntry) -> None:
        encoded = list(map(LogCodec().encode, records))
        if sum(map(len, encoded)) > _REWRITE_BYTES:
            raise JournalError(f"The {self.shelf} {self.id!r} is too large to rewrite in one step. Delete it whole.")
        self.replace(encoded, entry)
        await self.flush()

    def replace(self, encoded: list[bytes], entry: LogEntry | None) -> None:
        if self._may_change():
            self.is_emptied, self.unsent, self.entry, self.version = True, encoded, entry, None

    async def release(self) -> None:
        was_stored = not (self.error or self.sending or self in self.writer.changed)
        self.give_up()
        await self.settled()
        if not was_stored:
            self.raise_error()

    def give_up(self) -> None:
        if not (self.is_released or self.error):
            self.is_released = True
            self.writer.note(self)

    async def settled(self) -> None:
        """Return when nothing of this log is on its way, whether it was stored or not."""
        if self in self.writer.changed:
            self.writer.hurry()
            waiters = self.waiters
        elif self.sending:
            waiters = self.sending.waiters
        else:
            return
        waiters.append(waiter := self.writer.loop.create_future())
        await waiter

    def raise_error(self) -> None:
        if isinstance(self.error, Held):
            raise Held(self.shelf, self.id, self.error.holder)
        if self.error:
            raise type(self.error)(*self.error.args) from self.error.__cause__

    def _may_change(self) -> bool:
        if self.is_released and not self.error:
            self.error = JournalError(f"The {self.shelf} {self.id!r} was released, so nothing more is stored for it.")
        if not self.error:
            self.writer.note(self)
        return not self.error


class _GroupCommit:
    """What the server stores in one transaction."""

    def __init__(self) -> None:
        self.logs: list[PostgresLog] = []
        self.claimed: list[PostgresLog] = []
        self.begun: list[PostgresLog] = []
        self.released: list[PostgresLog] = []
        self.waiters: list[asyncio.Future[None]] = []
        self.size = 0
        self._emptied: list[bytes] = []
        self._blocks: list[tuple[int, int, list[bytes]]] = []
        self._entries: list[tuple[Any, ...]] = []
        self._let_go: list[bytes] = []

    def take(self, log: PostgresLog) -> bool:
        """Take over what has changed in a log. False if some of it has to wait for the next commit."""
        if log.number is None and not log.is_presumed_new:
            self.claimed.append(log)
        elif not self._take_changes(log):
            return False
        self.logs.append(log)
        self.waiters += log.waiters
        log.sending, log.waiters = self, []
        return True

    def _take_changes(self, log: PostgresLog) -> bool:
        if log.number is None:
            return self._begin(log)
        if not self._take_records(log, log.number):
            return False
        if log.entry and log.length:
            self._take_entry(log, log.entry, log.is_released)
        elif log.is_released:
            self._let_go.append(log.key)
        if log.is_released:
            self.released.append(log)
        return True

    def _begin(self, log: PostgresLog) -> bool:
        """A new log is released in a later commit, since only its holder shows whether a repeated commit began it."""
        self.begun.append(log)
        is_whole = self._take_records(log, -len(self.begun))
        if is_whole and log.entry and log.length:
            self._take_entry(log, log.entry, is_last=False)
        else:
            self._entries.append((log.key, False, *NO_LISTING))
        return is_whole and not log.is_released

    def _take_entry(self, log: PostgresLog, entry: LogEntry, is_last: bool) -> None:
        self._entries.append((log.key, is_last, *listing(log.shelf, entry)))
        log.entry = None

    def _take_records(self, log: PostgresLog, number: int) -> bool:
        count = 0
        for record in log.unsent:
            if self.size >= COMMIT_BYTES and not log.is_emptied:
                break
            self.size += len(record)
            count += 1
        if log.is_emptied:
            self._emptied.append(log.key)
            log.is_emptied, log.length = False, 0
        if count:
            self._blocks.append((number, log.length, log.unsent[:count]))
            log.unsent, log.length = log.unsent[count:], log.length + 1
        return not log.unsent

    def pack_blocks(self) -> list[_Block]:
        return [(number, place, pack(records)) for number, place, records in self._blocks]

    def arguments(self, blocks: list[_Block]) -> list[Sequence[Any] | None]:
        """Those of the function `store_group`. A null is quicker to send than an empty array."""
        begun = [log.key for log in self.begun]
        claimed = [(log.key, log.shelf, as_bytes(log.id) if PINNED in log.id else None) for log in self.claimed]
        return [each or None for each in (begun, claimed, self._emptied, blocks, self._entries, self._let_go)]


class PostgresWriter:
    """The logs that a node has claimed, or is claiming."""

    def __init__(self, server: Endpoint, lease: PostgresLease) -> None:
        self._link, self._lease = PostgresLink(server, own_types=_TYPES), lease
        self.loop = asyncio.get_running_loop()
        self.logs: dict[bytes, PostgresLog] = {}
        self.changed: dict[PostgresLog, None] = {}
        # Runs that go on together wait for one commit together. In slices, some work while the server stores the rest.
        self._pacer, self._is_due = Pacer(self.loop, crowd=96, at_a_time=96), asyncio.Event()
        self._lingering = Deadline(self.hurry)
        self._ended: JournalError | None = None

    async def begin_claim(self, shelf: Shelf, id: str) -> PostgresLog:
        """The log is held once `claimed` has returned."""
        key = log_key(shelf, id)
        while (other := self.logs.get(key)) and (other.is_released or other.number is None):
            await other.settled()  # Only then is it known who holds the log.
        if self._ended:
            raise JournalError(*self._ended.args)
        if other:
            raise Held(shelf, id, self._lease.name)
        self.logs[key] = log = PostgresLog(self, shelf, id, key)
        self.note(log)
        return log

    def note(self, log: PostgresLog) -> None:
        self.changed[log] = None
        if self._lingering.when is None:
            self._lingering.set(self.loop.time() + _LINGER)

    def hurry(self) -> None:
        self._is_due.set()

    async def work(self) -> None:
        try:
            while True:
                # Either way the tasks that are ready go first, so that their next records share a commit.
                await (asyncio.sleep(0) if self._is_due.is_set() else self._is_due.wait())
                self._is_due.clear()
                self._lingering.clear()
                try:
                    await self._lease.join()
                except JournalError as error:
                    self.fail(list(self.logs.values()), error)
                if self.changed:
                    await self._commit()
        finally:
            self._lingering.close()
            self._link.close()

    async def _commit(self) -> None:
        commit, lease, name = _GroupCommit(), self._lease, self._lease.name
        try:
            # If not all fits, no run gets ahead of its conversation.
            in_order = sorted(self.changed, key=lambda log: log.shelf == "run")
            self.changed = {log: None for log in in_order if not commit.take(log)}
            number = lease.commits = lease.commits + 1
            blocks = await asyncio.to_thread(commit.pack_blocks) if commit.size > LOOP_BYTES else commit.pack_blocks()
            claims = await self._link.value_of("store_group", name, number, *commit.arguments(blocks))
            if claims is None:
                lease.lose(name)
            self._confirm(commit, claims, name)
        except Exception as error:
            # Nobody knows what the server has of this commit. Giving up the name frees whatever it claimed.
            failure = error if isinstance(error, JournalError) else JournalError(f"A commit failed: {error!r}")
            self.fail([*commit.claimed, *commit.begun], failure)
            lease.lose(name, failure)
        finally:
            for log in commit.logs:
                log.sending = None
            self._pacer.wake(commit.waiters)
        if self.changed and self._lingering.when is None:
            self.hurry()

    def _confirm(self, commit: _GroupCommit, claims: list[Row | None], name: str) -> None:
        if name != self._lease.name:
            for log in commit.claimed:  # They are made again under the new name.
                self.note(log)
            for log in commit.begun:
                if not log.error:
                    self.note(log)
            return
        for log in commit.released:
            del self.logs[log.key]
        for log, claim in zip(commit.begun + commit.claimed, claims, strict=True):
            holder, number, edition, length = claim or (None, 0, 0, 0)
            if holder != name:
                self.fail([log], in_use_already(log.id) if log.is_presumed_new else Held(log.shelf, log.id, holder))
                continue
            log.number, log.version = number, (name, number, edition)
            if not log.is_presumed_new:
                log.length = length
                if log.is_released:  # Its caller was cancelled.
                    self.note(log)

    def lose_claims(self, error: JournalError) -> None:
        """A new run that has records goes too, since its turn in a conversation has just been lost."""
        self.fail([log for log in self.logs.values() if log.number is not None or log.records], error)

    def end(self, error: JournalError) -> None:
        self._ended = error
        self.fail(list(self.logs.values()), error)

    def fail(self, logs: list[PostgresLog], error: Exception) -> None:
        for log in logs:
            log.error, log.unsent = log.error or error, []
            self.logs.pop(log.key, None)
            self.changed.pop(log, None)
            self._pacer.wake(log.waiters)
            log.waiters = []
