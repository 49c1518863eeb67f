"""Taking deleted rows out of the server's files."""

import asyncio
import logging

from remit.actors.journal.postgres.address import Address
from remit.actors.journal.postgres.link import LinkPool
from remit.actors.journal.shared_scrubs import SharedScrubs

logger = logging.getLogger("remit")
# Up to this size, an erasure writes the tables anew.
SCRUBBED_BYTES = 32 * 2**20
_PAUSES = (0, 0.005, 0.02, 0.05, 0.1, 0.3, 0.5)


class Scrubber:
    """It says once why something is left."""

    def __init__(self, address: Address, links: LinkPool) -> None:
        self._address, self._links = address, links
        self._scrubs = SharedScrubs(self._scrub)
        self._reported: set[str] = set()
        self.has_erased = False
        """Whether this node has, since its last scrub. It then relies on no other's, which might stop half way."""
        self._blocked_mark: str | None = None

    async def _is_owed(self) -> bool:
        """Whether any node has emptied a log and no scrub has followed."""
        [(is_owed,)] = await self._links.call("is_scrub_owed")
        return bool(is_owed)

    async def scrub(self) -> None:
        await self._scrubs.join()

    async def _scrub(self) -> None:
        has_erased, self.has_erased = self.has_erased, False
        if not (has_erased or await self._is_owed()):
            return
        if (obstacle := await self._write_tables_anew()) != "done":
            tables = ", ".join(f'"{self._address.schema}".{table}' for table in ("logs", "blocks", "mail"))
            way_out = f"To remove it, run: VACUUM FULL {tables}"
            return self._report(f"files, since the tables are too {obstacle} to write anew now. {way_out}")
        [(result,)] = await self._links.call("drop_wal")
        if result == "kept":
            self._report("write-ahead log for as long as a replication slot, wal_keep_size or the archiver needs that.")
        elif result == "barred":  # As on most servers, so it is no warning.
            way_out = "Remit removes it if wal_recycle is off and its user has the rights that the manual names."
            self._report(f"write-ahead log until that is overwritten. {way_out}", logging.INFO)

    async def _write_tables_anew(self) -> str:
        # A transaction that has outlasted one wait, such as a backup, is not waited for again.
        if self._blocked_mark and await self._try(self._blocked_mark) == "busy":
            return "busy"
        [(mark,)] = await self._links.call("mark")
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            if (result := await self._try(mark)) != "busy":
                break
        self._blocked_mark = mark if result == "busy" else None
        return result

    async def _try(self, mark: str) -> str:
        [(result,)] = await self._links.call("scrub", mark, SCRUBBED_BYTES)
        return str(result)

    def _report(self, where: str, level: int = logging.WARNING) -> None:
        if where not in self._reported:
            self._reported.add(where)
            message = "What was deleted from the journal %s can no longer be read, but stays in the server's %s"
            logger.log(level, message, self._address, where)
