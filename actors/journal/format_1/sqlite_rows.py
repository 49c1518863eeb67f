"""The old rows of a SQLite journal, which do not tell their principal, their usage or when they are due.

The first query that needs those fills them in from the logs. In a file that has only been read nothing is stored, so
there each such query reads the logs again.
"""

from collections.abc import Sequence
from functools import partial

from remit.actors.journal.encoding import unpack_entry
from remit.actors.journal.format_1.sqlite_file import IS_OLD_ROW, OLD_ROWS
from remit.actors.journal.listings import completed
from remit.actors.journal.sqlite.database import LISTED, TIMED, Database, columns_of
from remit.actors.journal.sqlite.writer import Writer
from remit.actors.journal.store import ANYONE, FullEntry, LogEntry, Query, Shelf, Store, Wanted, Whose
from remit.actors.journal.usage import Spent, total

_FILLED_AT_ONCE = 256
_SOME = f"SELECT key, shelf, entry FROM logs INDEXED BY {OLD_ROWS} WHERE {IS_OLD_ROW} LIMIT ?"
_FILL = f"UPDATE logs SET {', '.join(f'{column} = ?' for column in LISTED)} WHERE key = ? AND updated IS NULL"
_RUNS_IN_NEW_FILE = f"logs_by_due WHERE {TIMED} AND runner IS NULL"
_RUNS_IN_OLD_FILE = "logs_by_status WHERE shelf = 'run'"


async def entries_with_old_rows(store: Store, writer: Writer, shelf: Shelf, query: Query) -> list[LogEntry]:
    """The matches, and any old rows that may be. It takes one trip to the thread, unless rows must be filled in."""

    def entries() -> list[LogEntry] | None:
        if query.principal is ANYONE or (old := _some(writer.database, 1)) == []:
            return writer.database.entries(shelf, query)
        return None if old else writer.database.entries(shelf, query._replace(principal=ANYONE, limit=None))

    while (found := await writer.call(entries)) is None:
        await fill_old_rows(store, writer)
    return found


async def fill_old_rows(store: Store, writer: Writer) -> bool:
    """False if the file has not been upgraded, and so stays as it is."""
    while old := await writer.call(lambda: _some(writer.database, _FILLED_AT_ONCE)):
        whole = [(key, shelf, await completed(store, shelf, entry)) for key, shelf, entry in old]
        await writer.call(partial(_fill, writer.database, whole))
    return old is not None


async def spent_in_old_file(store: Store, writer: Writer, principal: Whose, since: float) -> Spent:
    found = await writer.call(lambda: writer.database.entries("run", Query()))
    recent = [await completed(store, "run", entry) for entry in found if entry.updated >= since]
    return total(entry.spent for entry in recent if principal in (ANYONE, entry.principal))


# The rest blocks, and runs on the writer's thread.


def due_in_old_rows(database: Database, wanted: Wanted, condition: str) -> list[LogEntry]:
    """Format 1 had no timers, so these are its running runs. In the SQL of `condition`, `?1` is the time."""
    runs = _RUNS_IN_NEW_FILE if database.format.is_current() else _RUNS_IN_OLD_FILE
    select = f"SELECT entry FROM logs INDEXED BY {runs} AND status = 'running' AND {condition}"
    found = [unpack_entry(entry) for (entry,) in database.sql.execute(select, (wanted.now,)).fetchall()]
    return [entry for entry in found if entry.actor in wanted.actors and entry.updated <= wanted.now]


def _some(database: Database, limit: int) -> list[tuple[bytes, Shelf, LogEntry]] | None:
    """`None` if the file has not been upgraded."""
    if not database.format.is_current():
        return None
    return [(key, shelf, unpack_entry(entry)) for key, shelf, entry in database.sql.execute(_SOME, (limit,))]


def _fill(database: Database, entries: Sequence[tuple[bytes, Shelf, FullEntry]]) -> None:
    """Except the rows that have been replaced or deleted meanwhile."""
    with database.transaction():
        database.sql.executemany(_FILL, [(*columns_of(shelf, entry), key) for key, shelf, entry in entries])
