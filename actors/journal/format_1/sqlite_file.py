"""The tables of a SQLite file of format 1. Everything here blocks, and runs on one thread.

A file is upgraded by its first commit and not when it is opened, so that one that was only read still opens with the
Remit that wrote it. Until then, no statement may name an added column. In an *old row* those columns stay null until
its log has been read, so its actor and the time of its update are only in its entry.
"""

import sqlite3

from remit.protocol.budget import AMOUNTS

_ADDED = ("principal", "updated", "runner", "actor", "due", *AMOUNTS)
UPGRADE_TABLES = (*(f"ALTER TABLE logs ADD COLUMN {column}" for column in _ADDED), "DROP INDEX logs_by_status")
"""After these, a file lacks only what a new one is given on top of its tables."""
IS_OLD_ROW = "shelf IS NOT NULL AND updated IS NULL"
OLD_ROWS = "logs_of_format_1"
INDEX_OLD_ROWS = f"CREATE INDEX {OLD_ROWS} ON logs (shelf) WHERE {IS_OLD_ROW}"
"""A new file has this index too, since it is what tells the two formats apart."""


class FileFormat:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql, self._is_current = sql, False

    def is_current(self) -> bool:
        """Whether the file has today's columns. Another process may add them at any time."""
        if not self._is_current:
            self._is_current = bool(
                self._sql.execute(f"SELECT 1 FROM sqlite_master WHERE name = '{OLD_ROWS}'").fetchall()
            )
        return self._is_current
