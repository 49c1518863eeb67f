"""Finding the due runs of a SQLite journal, without writing to it. Everything here blocks, and runs on one thread.

The row of a running run names its *runner*, the node that holds it, so all the runs of a live node are passed over at
once. A row may name nobody although its run is held, so each one that is found is checked against the claims.
"""

import sqlite3
from collections.abc import Callable, Collection
from typing import Any

from remit.actors.journal.encoding import unpack_entry
from remit.actors.journal.format_1.sqlite_rows import due_in_old_rows
from remit.actors.journal.sqlite.claims import Claims
from remit.actors.journal.sqlite.database import NO_RUNNER, TIMED, Database, as_bytes, key_of
from remit.actors.journal.store import LogEntry, Wanted, due_time

_TIMED_ROWS = f"logs INDEXED BY logs_by_due WHERE {TIMED}"
_RUNNERS = f"""WITH RECURSIVE runners (name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT min(runner) FROM {_TIMED_ROWS} AND runner > name) FROM runners WHERE name IS NOT NULL)
    SELECT group_concat(name) FROM runners"""
_NOT_POSTPONED = "NOT EXISTS (SELECT 1 FROM postponed WHERE log = number AND was_due IS {} AND until > ?1)"
# The first few of each runner and actor, and then the first few of those.
_DUE = f"""SELECT entry FROM logs WHERE number IN (
        SELECT first.number FROM (VALUES {{}}) AS runners, (VALUES {{}}) AS actors CROSS JOIN logs AS first
        WHERE first.number IN (
            SELECT number FROM {_TIMED_ROWS} AND runner = runners.column1 AND actor = actors.column1 AND due <= ?1
            AND {_NOT_POSTPONED.format("due")} ORDER BY due LIMIT ?2)
        ORDER BY first.due LIMIT ?2)
    ORDER BY due"""


class DueRows:
    def __init__(self, database: Database, claims: Claims) -> None:
        self._database, self._claims = database, claims
        # It is this connection's own, and in no file of the journal. A run whose time has changed was claimed since.
        self._sql.execute("CREATE TEMP TABLE IF NOT EXISTS postponed (log INTEGER PRIMARY KEY, was_due, until)")

    @property
    def _sql(self) -> sqlite3.Connection:
        return self._database.sql

    def first(self, wanted: Wanted, is_free: Callable[[LogEntry], bool]) -> list[LogEntry]:
        """The longest overdue of those that are free."""
        found = list(filter(is_free, due_in_old_rows(self._database, wanted, _NOT_POSTPONED.format("NULL"))))
        if wanted.actors and self._database.format.is_current():
            found += self._first_timed(wanted, is_free)
        return sorted(found, key=lambda entry: due_time(entry) or 0)[: wanted.limit]

    def _first_timed(self, wanted: Wanted, is_free: Callable[[LogEntry], bool]) -> list[LogEntry]:
        [(named,)] = self._sql.execute(_RUNNERS).fetchall()
        runners = [name for name in named.split(",") if name == NO_RUNNER or not self._claims.is_live(name)]
        actors = list(map(as_bytes, set(wanted.actors)))
        select, count = _DUE.format(_marks(runners, 3), _marks(actors, 3 + len(runners))), wanted.limit
        while True:
            rows = self._sql.execute(select, (wanted.now, count, *runners, *actors)).fetchall()
            free = list(filter(is_free, (unpack_entry(entry) for (entry,) in rows)))
            if len(free) >= wanted.limit or len(rows) < count:
                return free
            count *= 4

    def postpone(self, run_id: str, until: float) -> None:
        due = "due" if self._database.format.is_current() else "NULL"
        insert = f"REPLACE INTO postponed SELECT number, {due}, ? FROM logs WHERE key = ?"
        self._sql.execute(insert, (until, key_of("run", run_id)))

    def end_postponement(self, run_id: str) -> None:
        delete = "DELETE FROM postponed WHERE log = (SELECT number FROM logs WHERE key = ?)"
        self._sql.execute(delete, (key_of("run", run_id),))


def _marks(values: Collection[Any], first: int) -> str:
    return ",".join(f"(?{first + place})" for place in range(len(values)))
