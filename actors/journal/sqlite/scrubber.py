"""Overwriting the copies of rows that SQLite leaves in its file.

SQLite overwrites a row that it deletes. But when it moved that row to another page earlier, a copy may have stayed in
the *gap* of the old page: the unused space between the page's cell pointers and its cells. SQLite never reads a gap.
No statement clears one except VACUUM, which holds up all commits while it writes the whole file anew. So the gaps
are zeroed here. The layout of a page is in section 1.6 of https://sqlite.org/fileformat2.html.
"""

import os
import struct
import time
from collections.abc import Iterable

from remit.actors.journal.sqlite.database import Database

# The first byte of a page of a table or an index says what kind it is, and so how long its header is.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_CELL_COUNT_AND_START = struct.Struct(">3xHH")
_LARGEST_PAGE = 2**16  # A header gives this number as 0.
# A file with auto_vacuum on has pages that map the others. They begin with a number up to this.
_LAST_MAP_KIND = 5
# The file is read and written in chunks, and commits get their turn after each stretch of them.
_CHUNK_BYTES = 256 * 2**10
_CHUNKS_IN_A_STRETCH = 32


class GapScrubber:
    """One pass over the file. `descriptor` is open on that file, and is the caller's to close."""

    def __init__(self, database: Database, descriptor: int) -> None:
        self._database, self._descriptor = database, descriptor
        database.require_in_place()
        database.clear_wal()
        [(self._page_size,)] = database.sql.execute("PRAGMA page_size").fetchall()
        chunks = range(0, os.fstat(descriptor).st_size, _CHUNK_BYTES)
        self.stretches = [chunks[n : n + _CHUNKS_IN_A_STRETCH] for n in range(0, len(chunks), _CHUNKS_IN_A_STRETCH)]

    def scrub(self, stretch: range) -> None:
        # This search takes no lock, so it only says which chunks to read again.
        if not (offsets := list(self._cleaned(stretch))):
            return
        with self._database.sql as sql:
            self._lock_with_empty_wal()
            for offset, chunk in self._cleaned(offsets).items():
                os.pwrite(self._descriptor, chunk, offset)
            os.fsync(self._descriptor)
            # A connection that has cached a page would write its old gap back. Any commit makes the others read again.
            [(version,)] = sql.execute("PRAGMA user_version").fetchall()
            sql.execute(f"PRAGMA user_version = {version}")
            sql.execute("PRAGMA shrink_memory")

    def _lock_with_empty_wal(self) -> None:
        """Begin a transaction in which nobody can commit and no checkpoint has anything to copy to the file."""
        database = self._database
        deadline = time.monotonic() + database.lock_timeout
        while True:
            database.clear_wal()
            database.transaction()
            if database.is_wal_empty():
                return
            database.sql.rollback()
            if time.monotonic() > deadline:
                raise database.not_cleared("is being written to without a pause")

    def _cleaned(self, offsets: Iterable[int]) -> dict[int, bytearray]:
        """Those of the chunks that have something in a gap, with their gaps zeroed."""
        size, kinds, cleaned = self._page_size, self._sure_kinds(), {}
        for offset in offsets:
            chunk = bytearray(stored := os.pread(self._descriptor, _CHUNK_BYTES, offset))
            for page in range(0, len(chunk) - size + 1, size):
                if header_bytes := kinds.get(chunk[page]):
                    cells, first_cell = _CELL_COUNT_AND_START.unpack_from(chunk, page)
                    start, end = header_bytes + 2 * cells, first_cell or _LARGEST_PAGE
                    if start < end <= size:
                        chunk[page + start : page + end] = bytes(end - start)
            if chunk != stored:
                cleaned[offset] = chunk
        return cleaned

    def _sure_kinds(self) -> dict[int, int]:
        """Those that no other page can be taken for. Most other pages begin with the four-byte number of a page."""
        [(pages, has_maps)] = self._database.sql.execute("SELECT * FROM pragma_page_count, pragma_auto_vacuum")
        last_other = max(pages >> 24, _LAST_MAP_KIND if has_maps else 0)
        return {kind: header_bytes for kind, header_bytes in _HEADER_BYTES.items() if kind > last_other}
