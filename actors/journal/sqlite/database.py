"""The journal's SQLite file: its format and its statements. Everything here blocks, and runs on one thread."""

import heapq
import os
import sqlite3
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from remit.actors.journal.encoding import FORMAT, pack_entry, unpack_entry
from remit.actors.journal.format_1.sqlite_file import INDEX_OLD_ROWS, UPGRADE_TABLES, FileFormat
from remit.actors.journal.sqlite.spending import SPENDING_SCHEMA, spent_in
from remit.actors.journal.store import FullEntry, LogEntry, Query, Shelf, Whose, due_time, may_be_asking
from remit.actors.journal.usage import NOTHING_SPENT, Spent
from remit.protocol.budget import AMOUNTS
from remit.protocol.errors import JournalError

APPLICATION_ID = int.from_bytes(b"Rmit")
NO_RUNNER = ""
TIMED = "(due IS NOT NULL OR status = 'running')"
# In the column of statuses, a run that waits and has no question. So the inbox has its own range of that index.
_SLEEPING = "asleep"
# A little more than the WAL needs between two checkpoints. Otherwise it would keep the size of the largest commit.
_WAL_BYTES = 5 * 2**20
# A quarter of SQLite's default. The kernel has the same pages, and most are written once and not read again.
_CACHE_KB = 512
# Every commit looks whether the WAL is there. That it is the same file is checked this often, and for each new log.
_WAL_STAT_SECONDS = 0.02

_SEARCHED = ("principal", "updated", "runner", "actor", "due", *AMOUNTS)
LISTED = ("shelf", "status", "conversation", "created", "entry", *_SEARCHED)
_TABLES = (
    f"""CREATE TABLE logs (number INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE,
        shelf TEXT, status TEXT, conversation BLOB, created REAL, entry BLOB, {", ".join(_SEARCHED)})""",
    "CREATE INDEX logs_by_conversation ON logs (shelf, conversation, created) WHERE conversation IS NOT NULL",
    # A block is what one log gained in one commit.
    "CREATE TABLE blocks (log INTEGER NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (log, position))",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
_ON_TOP_OF_TABLES = (
    f"CREATE INDEX logs_by_due ON logs (runner, actor, due) WHERE {TIMED}",
    # The logs of no principal get ranges of their own in this index, which saves their commits a second one.
    "CREATE INDEX logs_by_status ON logs (shelf, status, principal IS NULL, created)",
    "CREATE INDEX logs_by_principal ON logs (shelf, principal, status, created) WHERE principal IS NOT NULL",
    "CREATE INDEX logs_by_spending ON logs (principal, updated) WHERE model_calls > 0",
    INDEX_OLD_ROWS,
    *SPENDING_SCHEMA,
    f"PRAGMA user_version = {FORMAT}",
)
_ADD_LOGS = "INSERT INTO logs (key) VALUES {} ON CONFLICT DO NOTHING"
_DESCRIBE = f"""INSERT INTO logs (key, {", ".join(LISTED)}) VALUES {{}} ON CONFLICT (key) DO UPDATE
    SET {", ".join(f"{column} = excluded.{column}" for column in LISTED)}"""
_LEAVE = "UPDATE logs SET runner = ? WHERE key = ? AND runner = ?"
_STATUSES = """WITH RECURSIVE statuses (name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT min(status) FROM logs WHERE shelf = ? AND status > name) FROM statuses WHERE name IS NOT NULL)
    SELECT name FROM statuses WHERE name > ''"""
_OF_NOBODY, _OF_SOMEBODY = "AND (principal IS NULL) = 1", "AND (principal IS NULL) = 0"
_ADD_BLOCKS = """INSERT INTO blocks
    SELECT (SELECT number FROM logs WHERE key = column1), column2, column3 FROM (VALUES {})"""
_BLOCKS = """SELECT key, position, data FROM (VALUES {})
    CROSS JOIN logs ON key = column1 CROSS JOIN blocks ON log = number"""
_BLOCKS_FROM = """SELECT position, data FROM logs CROSS JOIN blocks ON log = number
    WHERE key = ? AND position >= ? ORDER BY position"""
_DELETE_BLOCKS = "DELETE FROM blocks WHERE log IN (SELECT number FROM (VALUES {}) CROSS JOIN logs ON key = column1)"
_DELETE_LOGS = "DELETE FROM logs WHERE key IN (VALUES {})"

_FOREIGN = "is not a Remit journal, and was left as it is. Choose another path"
_READ_ONLY = "cannot be opened for writing. Check that it is a file, and that it and its folder are not read-only"
_CAUSES = {
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, then resume",
    sqlite3.SQLITE_IOERR: "cannot be read or written. Check for a full disk, a quota or a failing device",
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that program, then resume",
    sqlite3.SQLITE_CORRUPT: "is corrupt. Restore a backup, or move it away to start a new one",
    sqlite3.SQLITE_CONSTRAINT: "was changed by another writer. Was its -locks folder removed while in use?",
    sqlite3.SQLITE_NOTADB: _FOREIGN,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: _READ_ONLY,
}


def key_of(shelf: Shelf, id: str) -> bytes:
    return as_bytes(f"{shelf}/{id}")


def explain(path: Path, error: BaseException) -> JournalError:
    """Any failure of the file as an error that names the cause and the way out."""
    if isinstance(error, JournalError):
        return error
    if isinstance(error, OSError):
        cause = "cannot be opened. Check that its folder can be written to, is not read-only and has space"
    else:
        cause = _CAUSES.get(_code(error), "cannot be used")
    explained = JournalError(f"The journal {path} {cause} ({error}).")
    explained.__cause__ = error
    return explained


class Database:
    _next_wal_stat = 0.0

    def __init__(self, path: Path, lock_timeout: float) -> None:
        self.path, self.lock_timeout = path, lock_timeout
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        if Path(f"{path}-wal").exists() and path.stat().st_size:
            # A connection that can write would fold another program's pending changes into its file.
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=lock_timeout, uri=True)) as reader:
                self._check_format(reader)
        self.sql = sqlite3.connect(path, timeout=lock_timeout, isolation_level=None, check_same_thread=False)
        self.format = FileFormat(self.sql)
        try:
            self._prepare(time.monotonic() + lock_timeout)
            self._main_file, self._wal_file = ((name, os.stat(name)) for name in (str(path), f"{path}-wal"))
        except BaseException:
            self.sql.close()
            raise

    def close(self) -> None:
        self.sql.close()

    def require_in_place(self) -> None:
        """SQLite would go on writing to a file that nobody can open again."""
        if not _require_same(*self._main_file).st_size:
            raise _gone(self._main_file[0])
        # Once a file's times have been read, Linux stores new ones with the next write, which slows that commit down.
        if time.monotonic() > self._next_wal_stat or not os.access(self._wal_file[0], os.F_OK):
            _require_same(*self._wal_file)
            self._next_wal_stat = time.monotonic() + _WAL_STAT_SECONDS

    def commit(
        self,
        blocks: Sequence[tuple[bytes, int, bytes]],
        entries: Sequence[tuple[bytes, Shelf, LogEntry, str]],
        emptied: Sequence[bytes] = (),
    ) -> None:
        """Store all or nothing: (key, position, block) and (key, shelf, entry, runner).

        `emptied` logs start anew.
        """
        lines = [(key, *columns_of(shelf, entry, runner)) for key, shelf, entry, runner in entries]
        with self.transaction():
            if not self.format.is_current():
                self._define((*UPGRADE_TABLES, *_ON_TOP_OF_TABLES))
            if emptied:
                self._for_rows(_DELETE_BLOCKS, [(key,) for key in emptied])
            if lines:
                self._for_rows(_DESCRIBE, lines)
            if new := {key for key, position, _ in blocks if position == 0}:
                self._for_rows(_ADD_LOGS, [(key,) for key in new.difference(line[0] for line in lines)])
                self._next_wal_stat = 0.0
            self._for_rows(_ADD_BLOCKS, blocks)
        self.require_in_place()

    def runner(self, key: bytes) -> str:
        select = "SELECT runner FROM logs WHERE key = ? AND runner IS NOT NULL"
        rows = self.sql.execute(select, (key,)).fetchall() if self.format.is_current() else []
        return str(rows[0][0]) if rows else NO_RUNNER

    def leave(self, rows: Mapping[bytes, str], runner: str) -> None:
        """Where these rows still name the runner, have each name the one that is given for its key."""
        with self.transaction():
            self.sql.executemany(_LEAVE, [(other, key, runner) for key, other in rows.items()])

    def blocks(self, keys: Collection[bytes]) -> dict[bytes, dict[int, bytes]]:
        """By key and position, for those of the logs that exist."""
        found: dict[bytes, dict[int, bytes]] = {}
        for key, position, data in self._for_rows(_BLOCKS, [(key,) for key in keys]):
            found.setdefault(key, {})[position] = data
        return found

    def blocks_from(self, key: bytes, position: int) -> dict[int, bytes]:
        return dict(self.sql.execute(_BLOCKS_FROM, (key, position)).fetchall())

    def entry(self, key: bytes) -> LogEntry | None:
        rows = self.sql.execute("SELECT entry FROM logs WHERE key = ? AND entry IS NOT NULL", (key,)).fetchall()
        return unpack_entry(rows[0][0]) if rows else None

    def ids_under(self, shelf: Shelf, prefix: str) -> list[str]:
        start = key_of(shelf, prefix)
        # No text has the byte 255.
        rows = self.sql.execute("SELECT key FROM logs WHERE key >= ? AND key < ?", (start, start + b"\xff"))
        return [key.decode(errors="surrogatepass").partition("/")[2] for (key,) in rows.fetchall()]

    def entries(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        """Each status has its own range in an index. They are read side by side, and only as far as the limit."""
        statuses = _statuses(query)
        index, where = "status", "shelf = ? AND created <= ?"
        values: list[Any] = [shelf, query.created_by]
        if isinstance(query.principal, str):
            index, where = "principal", f"{where} AND principal = ?"
            values.append(as_bytes(query.principal))
        if query.conversation is not None:
            index, where = "conversation", f"{where} AND conversation = ?"
            values.append(as_bytes(query.conversation))
        select = f"SELECT created, number, entry FROM logs INDEXED BY logs_by_{index} WHERE {where}"
        order = "ORDER BY created DESC, number DESC"
        with self.sql, ExitStack() as cursors:
            self.sql.execute("BEGIN")  # So that a run whose status changes meanwhile is seen once.
            if statuses is None and index != "conversation":
                statuses = [status for (status,) in self.sql.execute(_STATUSES, (shelf,)).fetchall()]
            if query.principal is None:
                selects = [f"{select} {_OF_NOBODY}"]
            elif index == "status" and self.format.is_current():
                selects = [f"{select} {_OF_NOBODY}", f"{select} {_OF_SOMEBODY}"]
            else:
                selects = [select]
            if statuses is None:
                ranges = [self.sql.execute(f"{each} {order}", values) for each in selects]
            else:
                wanted = product(selects, set(statuses))
                ranges = [self.sql.execute(f"{each} AND status = ? {order}", [*values, s]) for each, s in wanted]
            rows = heapq.merge(*(cursors.enter_context(closing(each)) for each in ranges), reverse=True)
            # The row of a bare entry has the time of its update only in that entry.
            found = (entry for *_, data in rows if (entry := unpack_entry(data)).updated <= query.updated_by)
            return list(islice(found, query.limit))

    def spent(self, principal: Whose, since: float) -> Spent:
        return spent_in(self.sql, as_bytes(principal) if isinstance(principal, str) else principal, since)

    def delete(self, keys: Collection[bytes]) -> None:
        rows = [(key,) for key in keys]
        self.require_in_place()
        with self.transaction():
            self._for_rows(_DELETE_BLOCKS, rows)
            self._for_rows(_DELETE_LOGS, rows)

    def try_to_clear_wal(self, seconds: float) -> bool:
        """Fold the WAL into the file and empty it. It keeps all writers out while it waits `seconds` for readers."""
        # This does most of the work, and holds up nobody.
        self.sql.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self.sql.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
        try:
            [(is_busy, _, _)] = self.sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self.sql.execute(f"PRAGMA busy_timeout = {min(self.lock_timeout * 1000, 2**31 - 1):.0f}")
        return not is_busy

    def is_wal_empty(self) -> bool:
        self.require_in_place()
        return not _require_same(*self._wal_file).st_size

    def _prepare(self, deadline: float) -> None:
        self.sql.execute("PRAGMA synchronous = FULL")
        self.sql.execute("PRAGMA secure_delete = ON")
        self.sql.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
        self.sql.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        self.sql.execute("SELECT count(*) FROM sqlite_master").fetchall()  # Rolls back a creation that was killed.
        if not self.path.stat().st_size:
            self.path.chmod(0o600)  # SQLite gives its side files the same mode.
            with self.transaction():
                if not self.path.stat().st_size:
                    self._define((*_TABLES, *_ON_TOP_OF_TABLES))
        self._check_format(self.sql)
        self.format.is_current()  # A yes is remembered, so no commit has to ask.
        while True:
            try:
                self.sql.execute("PRAGMA journal_mode = WAL").fetchall()
                self._check_format(self.sql)  # The first read makes the side files.
                return
            except sqlite3.OperationalError as error:  # SQLite does not wait for this lock by itself.
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def _define(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.sql.execute(" ".join(statement.split()))  # The file keeps the text.

    def _check_format(self, sql: sqlite3.Connection) -> None:
        [(application, version)] = sql.execute("SELECT * FROM pragma_application_id, pragma_user_version")
        if application != APPLICATION_ID:
            raise JournalError(f"The file {self.path} {_FOREIGN}.")
        if version > FORMAT:
            raise JournalError(
                f"The journal {self.path} is from a newer version: it has format {version}, "
                f"and this Remit reads {FORMAT}. Upgrade Remit."
            )

    def transaction(self) -> sqlite3.Connection:
        """For a `with` block, at whose end it is committed or rolled back."""
        self.sql.execute("BEGIN IMMEDIATE")
        return self.sql

    def _for_rows(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run a statement on many rows at once. `executemany` would queue for the GIL again after every row."""
        results = []
        start = 0
        while start < len(rows):
            count = min(128, 1 << (len(rows) - start).bit_length() - 1)  # Few sizes, so that all stay prepared.
            values = list(chain.from_iterable(rows[start : start + count]))
            results += self.sql.execute(_with_marks(statement, count, len(rows[0])), values).fetchall()
            start += count
        return results


def _require_same(name: str, opened: os.stat_result) -> os.stat_result:
    try:
        found = os.stat(name)
    except FileNotFoundError:
        raise _gone(name) from None
    if not os.path.samestat(found, opened):
        raise _gone(name)
    return found


def _gone(name: str) -> JournalError:
    return JournalError(
        f"The journal's file {name} was deleted, moved or replaced while in use, so nothing more can be stored. "
        "Put it back, or close the system and open it again."
    )


@cache
def _with_marks(statement: str, rows: int, columns: int) -> str:
    return statement.format(",".join([f"({','.join('?' * columns)})"] * rows))


def columns_of(shelf: Shelf, entry: LogEntry, runner: str = NO_RUNNER) -> tuple[Any, ...]:
    conversation, principal = _optional_bytes(entry.conversation), _optional_bytes(entry.principal)
    status = _SLEEPING if entry.status == "waiting" and not may_be_asking(entry) else entry.status
    updated, spent = None, NOTHING_SPENT
    if isinstance(entry, FullEntry):
        updated, spent = entry.updated, entry.spent
    due = due_time(entry) if shelf == "run" else None
    timing = (None, None, None) if due is None else (runner, as_bytes(entry.actor), due)
    return shelf, status, conversation, entry.created, pack_entry(entry), principal, updated, *timing, *spent


def _statuses(query: Query) -> list[str] | None:
    """As their column has them."""
    if query.asking:
        return ["waiting"] if query.status is None or "waiting" in query.status else []
    return None if query.status is None else [*query.status, *([_SLEEPING] if "waiting" in query.status else [])]


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _optional_bytes(text: str | None) -> bytes | None:
    return None if text is None else as_bytes(text)
