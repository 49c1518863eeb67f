"""Writing to a SQLite journal. The loop gathers work into a batch while one thread commits the batch before."""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from remit.actors.journal.encoding import LogCodec, pack
from remit.actors.journal.pacing import Pacer
from remit.actors.journal.records import Record
from remit.actors.journal.sqlite.claims import Claims, refuse_if_parent_had_open
from remit.actors.journal.sqlite.database import NO_RUNNER, Database, explain, key_of
from remit.actors.journal.store import Held, Log, LogEntry, Shelf, in_use_already
from remit.protocol.errors import JournalError

T = TypeVar("T")
# How long records that nobody waits for are held back, so that a result and the next intent share a commit.
_LINGER = 0.005
_RETRY_SECONDS = 1.0
# SQLite takes no value over 1 GB, so a commit with more than this for one log has several blocks.
_BLOCK_BYTES = 256 * 2**20
# Closing a descriptor of a journal would drop the locks of a connection that another thread is making.
_connecting = threading.Lock()
os.register_at_fork(before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release)


class SqliteLog(Log):
    __slots__ = (
        "batch",
        "broken",
        "codec",
        "entry",
        "error",
        "former_runner",
        "held",
        "id",
        "is_presumed_new",
        "key",
        "listed",
        "lock",
        "position",
        "runner",
        "shelf",
        "unsent",
        "writer",
    )

    def __init__(self, writer: Writer, shelf: Shelf, id: str, key: bytes, lock: int) -> None:
        self.writer, self.shelf, self.id, self.key, self.lock = writer, shelf, id, key, lock
        self.records, self.codec = [], LogCodec()
        self.position = 0  # Of the next block. Only the thread uses it.
        self.broken = False  # It lost a record. Only the thread uses it.
        self.runner = NO_RUNNER  # As this log last stored it in its row.
        self.former_runner = NO_RUNNER  # A dead one is put back, so that a refused run's row is as it was.
        self.entry: LogEntry | None = None  # Kept back until there is a record.
        self.listed: LogEntry | None = None  # The last that it was described as.
        self.batch: _Batch | None = None  # The last one with work of this log's.
        self.error: JournalError | None = None
        self.held = True
        self.is_presumed_new = False  # It was not read when it was claimed, so its first commit has to check that.
        self.unsent: list[bytes] | None = None  # Its records in the batch that is gathering.

    def append(self, record: Record) -> None:
        data = self.codec.encode(record)
        self.records.append(record)
        if self.unsent is not None:
            self.unsent.append(data)
        elif batch := self._join():
            self.unsent = batch.records.setdefault(self, [])
            self.unsent.append(data)
            if self.is_presumed_new:
                self.is_presumed_new = False
                batch.begun.append(self)
            self.writer.ahead_of_listing.add(self)
            if self.entry:
                batch.entries[self], self.entry = self.entry, None

    def check(self, record: Record) -> None:
        LogCodec().encode(record)

    def describe(self, entry: LogEntry) -> None:
        self.listed = entry
        if not self.records:
            self.entry = entry
        elif batch := self._join():
            batch.entries[self] = entry

    async def flush(self) -> None:
        if self.batch and not self.batch.done:
            await self.batch.finished()
        if self.error:
            self.raise_error()

    async def rewrite(self, records: Sequence[Record], entry: LogEntry) -> None:
        parts = _in_blocks(list(map(LogCodec().encode, records)))
        database, line = self.writer.database, (self.key, self.shelf, entry, NO_RUNNER)
        self._join()  # Held until that batch is done, even if the caller is cancelled.
        self.raise_error()

        def commit() -> None:
            database.commit([(self.key, place, pack(part)) for place, part in enumerate(parts)], [line], [self.key])

        await self.writer.call(commit)

    async def release(self) -> None:
        self.give_up()
        await self.flush()
        if self.runner:
            await self.flush()  # Its row is left in a batch of its own.

    def raise_error(self) -> None:
        if self.error:
            raise type(self.error)(*self.error.args) from self.error.__cause__

    def give_up(self) -> None:
        """The next holder must find all that this one wrote, so the lock stays until that is committed."""
        if self.held:
            self.held, self.unsent = False, None
            if self.batch and not self.batch.done:
                self.batch.released.append(self)
            else:
                self.writer.drop(self)

    def _join(self) -> _Batch | None:
        if not self.held and not self.error:
            self.error = JournalError(f"The {self.shelf} {self.id!r} was released, so nothing more is stored for it.")
        if self.error:
            return None
        self.batch = self.writer.next_batch or self.writer.gathering()
        return self.batch


class _Batch:
    """What the thread does in one go: one commit, one read for all new claims, then any other calls."""

    __slots__ = (
        *("_writer", "begun", "calls", "claimed", "done", "due", "entries", "left", "records", "released", "waiters"),
    )

    def __init__(self, writer: Writer) -> None:
        self.records: dict[SqliteLog, list[bytes]] = {}
        self.entries: dict[SqliteLog, LogEntry] = {}
        self.claimed: dict[SqliteLog, SqliteLog | None] = {}  # Each with the earlier log that it may go on from.
        self.begun: list[SqliteLog] = []
        self.calls: list[Callable[[], object]] = []
        self.released: list[SqliteLog] = []
        self.left: dict[bytes, str] = {}  # The rows that must no longer name this node, and whom they name then.
        self.waiters: list[asyncio.Future[None]] = []
        self.done = self.due = False
        self._writer = writer

    def finished(self) -> asyncio.Future[None]:
        """A future for each waiter, so that cancelling one leaves the others waiting."""
        self.waiters.append(waiter := self._writer.loop.create_future())
        self._writer.hurry(self)
        return waiter

    def finish(self) -> None:
        self.done = True
        self._writer.pacer.wake(self.waiters)
        # An idle log still points here, and must not keep the other logs alive.
        del self.records, self.entries, self.claimed, self.begun, self.calls, self.released, self.waiters


class Writer:
    """A store between `open` and `close`."""

    database: Database
    claims: Claims
    node: str

    def __init__(self, path: Path, lock_timeout: float) -> None:
        self._path, self._lock_timeout = path, lock_timeout
        self.loop = asyncio.get_running_loop()
        self.pacer = Pacer(self.loop)
        self._work_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._work_queue,), name="remit-journal", daemon=True)
        self._thread.start()
        weakref.finalize(self, self._work_queue.put, None).atexit = False
        self.logs: set[SqliteLog] = set()
        self.ahead_of_listing: set[SqliteLog] = set()  # Those that have grown since usage was last added up.
        self.next_batch: _Batch | None = None
        self._lingering: asyncio.TimerHandle | None = None
        self._working = False
        self._connected = self.is_closing = self._has_stopped = False

    def take(self, shelf: Shelf, id: str) -> SqliteLog:
        if not self._connected:
            raise JournalError(f"The journal {self._path} is not open yet. Await open() first.")
        key = key_of(shelf, id)
        try:
            lock = self.claims.take(key, self.node)
        except OSError as error:
            raise explain(self._path, error) from error
        if lock is None:
            raise Held(shelf, id, self.claims.holder(key))
        self.logs.add(log := SqliteLog(self, shelf, id, key, lock))
        return log

    def drop(self, log: SqliteLog) -> None:
        self.logs.remove(log)
        self.ahead_of_listing.discard(log)
        self.claims.drop(log.lock)
        if log.runner:
            log.batch = self._leave({log.key: log.former_runner})

    def _leave(self, rows: dict[bytes, str]) -> _Batch | None:
        if self.is_closing:
            return None  # The runs of a node that has gone are due anyway.
        batch = self.gathering()
        batch.left |= rows
        return batch

    def gathering(self) -> _Batch:
        if self.next_batch is None:
            self.next_batch = _Batch(self)
            if self._lingering is None:
                # A timer keeps its context variables, and through them all of a run.
                self._lingering = self.loop.call_later(_LINGER, self._lingered, context=contextvars.Context())
        return self.next_batch

    def hurry(self, batch: _Batch) -> None:
        batch.due = True
        if not self._working and batch is self.next_batch:
            self._working = True
            self.loop.call_soon(self._submit)

    def _lingered(self) -> None:
        self._lingering = None
        if self.next_batch is not None:
            self.hurry(self.next_batch)

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function on the thread, after all that was appended so far."""
        outcome: list[Any] = []

        def attempt() -> None:
            try:
                outcome.extend((function(), None))
            except Exception as error:
                outcome.extend((None, explain(self._path, error)))

        batch = self.gathering()
        batch.calls.append(attempt)
        await batch.finished()
        result: T = outcome[0]
        if outcome[1]:
            raise outcome[1]
        return result

    def start(self, function: Callable[[], None]) -> None:
        """Like `call`, for work that nobody waits for and that may fail."""
        self.gathering().calls.append(partial(_succeeds, function))

    async def close(self) -> None:
        self.is_closing = True
        unsaved = [log for log in self.logs if log.batch and not log.batch.done and not log.error]
        for log in list(self.logs):
            log.give_up()
        await asyncio.shield(self._stop())
        for log in unsaved:
            log.raise_error()

    async def _stop(self) -> None:
        await self.gathering().finished()
        await self.call(self._disconnect)
        self._has_stopped = True
        self._work_queue.put(None)
        self._thread.join()

    def _submit(self) -> None:
        if (batch := self.next_batch) and batch.due:
            self.next_batch = None
            for log in batch.records:
                log.unsent = None
            if self._has_stopped:
                self._work(batch)  # A call came while the store was being closed.
            else:
                self._work_queue.put(partial(self._work, batch))
        else:
            self._working = False

    def _finish(self, batch: _Batch) -> None:
        for log in batch.released:
            self.drop(log)
        if batch.left:
            self.loop.call_later(_RETRY_SECONDS, self._leave, batch.left)
        batch.finish()
        self.loop.call_soon(self._submit)  # After the tasks just woken, so that their next records share a commit.

    # The rest runs on the thread.

    def connect(self) -> None:
        if self._connected:
            return
        refuse_if_parent_had_open(self._path)
        with _connecting:
            self.database = Database(self._path, self._lock_timeout)
            try:
                self.claims = Claims.open(self._path)
                self.node = self.claims.add_node()
            except OSError:
                self.database.close()
                raise
            self._connected = True

    def records(self, shelf: Shelf, id: str, blocks: dict[int, bytes], codec: LogCodec) -> list[Record]:
        try:
            if blocks.keys() != set(range(len(blocks))):
                raise JournalError("it is corrupt: records are missing. Restore a backup, or delete this log.")
            return codec.decode(blocks[position] for position in range(len(blocks)))
        except JournalError as error:
            raise JournalError(f"The {shelf} {id!r} in {self._path} cannot be read: {error}") from error

    def _disconnect(self) -> None:
        if self._connected:
            self.claims.remove_node(self.node)
            with _connecting, self.claims.leave():
                self.database.close()

    def _work(self, batch: _Batch) -> None:
        try:
            if batch.left and _succeeds(partial(self.database.leave, batch.left, self.node)):
                batch.left.clear()
            if batch.records or batch.entries:
                self._or_fail([*batch.records, *batch.entries], partial(self._commit, batch))
            if batch.claimed:
                self._or_fail([*batch.claimed], partial(self._load, batch.claimed))
            for call in batch.calls:
                call()
        finally:
            try:  # noqa: SIM105  `suppress` would add three calls to each commit.
                self.loop.call_soon_threadsafe(self._finish, batch)
            except RuntimeError:
                pass  # The loop was closed with the store still open.

    def _or_fail(self, logs: list[SqliteLog], work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            explained = explain(self._path, error)
            for log in logs:
                log.error = log.error or explained
                log.broken = True

    def _commit(self, batch: _Batch) -> None:
        if batch.begun:
            self._refuse_those_that_exist(batch.begun)
        # A log may have joined this batch before the last one failed. Storing more of it would leave a gap.
        blocks, entries = [], []
        for log, records in batch.records.items():
            for part in () if log.broken else _in_blocks(records):
                blocks.append((log.key, log.position, log.codec.pack(part)))
                log.position += 1
        runners = {}
        for log, entry in batch.entries.items():
            if not log.broken:
                runners[log] = self._runner_for(log, entry, log in batch.records)
                entries.append((log.key, log.shelf, entry, runners[log]))
        if blocks or entries:
            self.database.commit(blocks, entries)
        for log, runner in runners.items():
            log.runner = runner if runner == self.node else NO_RUNNER

    def _refuse_those_that_exist(self, begun: list[SqliteLog]) -> None:
        existing = self.database.blocks([log.key for log in begun])
        for log in begun:
            if log.key in existing:
                log.error, log.broken = in_use_already(log.id), True

    def _runner_for(self, log: SqliteLog, entry: LogEntry, has_grown: bool) -> str:
        if entry.status != "running":
            return NO_RUNNER
        if not (has_grown or log.runner) and not self.claims.is_live(former := self.database.runner(log.key)):
            log.former_runner = former
        return self.node if log.held else log.former_runner

    def _load_tail(self, log: SqliteLog, earlier: SqliteLog) -> bool:
        """Read on from the earlier log's last block, which tells whether the log was deleted and begun again."""
        blocks = self.database.blocks_from(log.key, earlier.position - 1)
        if list(blocks) != list(range(earlier.position - 1, earlier.position - 1 + len(blocks))) or not blocks:
            return False
        overlap, *added = blocks.values()
        if earlier.error or not earlier.codec.ends_with(overlap):
            return False
        try:
            earlier.records += earlier.codec.decode(added)
        except JournalError:
            return False  # The whole read says which log it is.
        # The list is taken over, as a copy would cost more the longer it is. So no second log can go on from it.
        log.records, log.codec, log.position = earlier.records, earlier.codec, earlier.position + len(added)
        earlier.position = 0
        return True

    def _load(self, claimed: dict[SqliteLog, SqliteLog | None]) -> None:
        self.database.require_in_place()
        logs = [log for log, earlier in claimed.items() if not (earlier and self._load_tail(log, earlier))]
        found = self.database.blocks([log.key for log in logs])
        for log in logs:
            if blocks := found.get(log.key):
                log.position = len(blocks)
                try:
                    log.records = self.records(log.shelf, log.id, blocks, log.codec)
                except JournalError as error:
                    log.error = error


def _serve(queue: SimpleQueue[Callable[[], None] | None]) -> None:
    """An executor would make a future and take four locks for each commit."""
    while work := queue.get():
        work()
        del work  # It must not keep a writer alive.


def _succeeds(work: Callable[[], None]) -> bool:
    with suppress(Exception):
        work()
        return True
    return False


def _in_blocks(records: list[bytes]) -> list[list[bytes]]:
    return [records] if sum(map(len, records)) <= _BLOCK_BYTES else [[record] for record in records]
