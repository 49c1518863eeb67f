"""Overwriting the copies of rows that SQLite leaves in its file.

SQLite overwrites a row that it deletes. But when it moved that row to another page earlier, a copy may have stayed in
the *gap* of the old page: the unused space between the page's cell pointers and its cells. SQLite never reads a gap.
No statement clears one except VACUUM, which holds up all commits while it writes the whole file anew. So the gaps
are zeroed here. The layout of a page is part of SQLite's file format.
"""

import asyncio
import os
import struct
import time
from collections.abc import Callable, Iterable
from functools import partial

from remit.actors.journal.sqlite.writer import Writer
from remit.protocol.errors import JournalError

# The first byte of a page of a table or an index says what kind it is, and so how long its header is.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_CELL_COUNT_AND_START = struct.Struct(">3xHH")
_LARGEST_PAGE = 2**16  # A header gives this number as 0.
# A file with auto_vacuum on has pages that map the others. They begin with a number up to this.
_LAST_MAP_KIND = 5
# The file is read and written in chunks, and commits get their turn after each stretch of them.
_CHUNK_BYTES = 256 * 2**10
_CHUNKS_IN_A_STRETCH = 32
# How long a try may keep writers out while it waits for readers. Twice as long a pause follows one that fails.
_FIRST_WAIT, _LONGEST_WAIT = 0.01, 0.25


class GapScrubber:
    """One pass over the file. All but `run` and `_keep_trying` is for the writer's thread."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._database, self._descriptor = writer, writer.database, writer.claims.journal_file
        self._chunks = range(0)
        """The offsets of all that the file had when the pass began."""

    async def run(self) -> None:
        await self._keep_trying(self._begin)
        for first in range(0, len(self._chunks), _CHUNKS_IN_A_STRETCH):
            await self._keep_trying(partial(self._scrub, self._chunks[first : first + _CHUNKS_IN_A_STRETCH]))
        # Commits made meanwhile may have copied a gap to the WAL before it was zeroed.
        await self._keep_trying(self._database.try_to_clear_wal)

    async def _keep_trying(self, attempt: Callable[[float], bool]) -> None:
        """It pauses here and not on the thread, so that commits go on."""
        deadline, wait = time.monotonic() + self._database.lock_timeout, _FIRST_WAIT
        while not self._writer.is_closing:
            if await self._writer.call(partial(attempt, wait)):
                return
            if time.monotonic() > deadline:
                raise self._left_because("is being read by another program, or is too busy")
            await asyncio.sleep(2 * wait)
            wait = min(2 * wait, _LONGEST_WAIT)
        raise self._left_because("was closed too soon")

    def _left_because(self, cause: str) -> JournalError:
        return JournalError(
            f"The journal {self._database.path} {cause}, so what was just deleted is still in its files. "
            "Call forget or prune again later, even with nothing to delete."
        )

    def _begin(self, wait: float) -> bool:
        """What was deleted is still in old pages, until the WAL has been folded into the file and emptied."""
        self._database.require_in_place()
        if not self._database.try_to_clear_wal(wait):
            return False
        self._forget_cached_pages()  # A process may have died just after it zeroed their gaps.
        self._chunks = range(0, os.fstat(self._descriptor).st_size, _CHUNK_BYTES)
        return True

    def _scrub(self, stretch: range, wait: float) -> bool:
        # This search takes no lock, so it only says which chunks to read again.
        if not (offsets := list(self._cleaned(stretch))):
            return True
        if not self._database.try_to_clear_wal(wait):
            return False
        # The file cannot change while nobody can commit, and no checkpoint has anything to copy to it.
        with self._database.transaction() as sql:
            if not self._database.is_wal_empty():
                return False
            for offset, chunk in self._cleaned(offsets).items():
                os.pwrite(self._descriptor, chunk, offset)
            os.fsync(self._descriptor)
            # A connection that has cached a page would write its old gap back. Any commit makes the others read again.
            [(version,)] = sql.execute("PRAGMA user_version").fetchall()
            sql.execute(f"PRAGMA user_version = {version}")
            self._forget_cached_pages()
        return True

    def _forget_cached_pages(self) -> None:
        self._database.sql.execute("PRAGMA shrink_memory")

    def _cleaned(self, offsets: Iterable[int]) -> dict[int, bytearray]:
        """Those of the chunks that have something in a gap, with their gaps zeroed."""
        [(size,)] = self._database.sql.execute("PRAGMA page_size").fetchall()
        kinds, cleaned = self._sure_kinds(), {}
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
        """Those that no other page can be taken for.

        Overflow and free-list pages begin with a page's number in four bytes. Up to 64 GB, the first of those is 0.
        """
        [(pages, has_maps)] = self._database.sql.execute("SELECT * FROM pragma_page_count, pragma_auto_vacuum")
        last_other = max(pages >> 24, _LAST_MAP_KIND if has_maps else 0)
        return {kind: header_bytes for kind, header_bytes in _HEADER_BYTES.items() if kind > last_other}
