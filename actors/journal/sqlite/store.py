"""The journal in a SQLite file."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from remit.actors.journal.encoding import LogCodec
from remit.actors.journal.format_1.sqlite_rows import entries_with_old_rows, fill_old_rows, spent_in_old_file
from remit.actors.journal.listings import completed, spent_so_far
from remit.actors.journal.records import Record
from remit.actors.journal.shared_scrubs import SharedScrubs
from remit.actors.journal.sqlite.database import key_of
from remit.actors.journal.sqlite.mailroom import Mailroom
from remit.actors.journal.sqlite.writer import SqliteLog, Writer
from remit.actors.journal.store import (
    PINNED,
    Check,
    FullEntry,
    Log,
    LogEntry,
    Query,
    Shelf,
    Standing,
    Store,
    Wanted,
    Whose,
)
from remit.actors.journal.usage import Spent
from remit.protocol.addresses import is_address
from remit.protocol.errors import DefinitionError, JournalError

if TYPE_CHECKING:
    from remit.actors.journal.sqlite.offers import Offers


class SqliteStore(Store):
    """A journal file that the processes of one machine can share.

    `lock_timeout` is how many seconds a commit waits for another program's write lock.
    """

    keeps_claims_while_frozen = True

    def __init__(self, path: str | os.PathLike[str], *, lock_timeout: float = 10.0) -> None:
        if os.fspath(path) in ("", ":memory:") or is_address(os.fspath(path)):
            raise DefinitionError(
                "a journal is a file's path, or a URL that begins with postgresql:// or nats://. "
                "Leave it out to use memory."
            )
        super().__init__()
        self.path = Path(path).expanduser().resolve()
        self._lock_timeout = lock_timeout
        self._writer: Writer | None = None
        self._mailroom: Mailroom | None = None
        self._offers: Offers | None = None
        self._scrubs = SharedScrubs(self._scrub)

    async def open(self) -> None:
        if self._writer is None:
            self._writer = Writer(self.path, self._lock_timeout)
            self._scrubs = SharedScrubs(self._scrub)  # The store may have been open on another loop before.
        writer = self._writer
        try:
            await writer.call(writer.connect)
            if self._mailroom is None and self._writer is writer:
                self.node, self._mailroom = writer.node, Mailroom(writer.claims, writer.node, self.receive)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        writer, mailroom, offers = self._writer, self._mailroom, self._offers
        self._writer = self._mailroom = self._offers = None
        if offers:
            offers.close()
        try:
            if mailroom:
                await mailroom.close()
        finally:
            if writer:
                await writer.close()

    async def claim(self, shelf: Shelf, id: str) -> Log:
        return await self._claim(shelf, id, None)

    async def begin(self, run_id: str) -> Log:
        log = self._opened().take("run", run_id)
        log.is_presumed_new = True
        return log

    async def reclaim(self, shelf: Shelf, id: str, earlier: Log) -> Log:
        return await self._claim(shelf, id, earlier if isinstance(earlier, SqliteLog) else None)

    async def _claim(self, shelf: Shelf, id: str, earlier: SqliteLog | None) -> Log:
        writer = self._opened()
        log = writer.take(shelf, id)
        try:
            if self._offers and shelf == "run":
                self._offers.note_claim(id)
            batch = writer.gathering()
            batch.claimed[log] = earlier
            await batch.finished()
            log.raise_error()
        except BaseException:
            log.give_up()
            raise
        return log

    async def look(self, run_id: str) -> Standing:
        writer, key = self._opened(), key_of("run", run_id)
        # The holder first: if there is none, the entry is at least as new as the last holder left it.
        return await writer.call(lambda: Standing(writer.claims.holder(key), writer.database.entry(key)))

    async def take_due(self, wanted: Wanted) -> list[LogEntry]:
        return await self._offering().take(wanted)

    async def postpone(self, run_id: str, until: float) -> None:
        await self._offering().postpone(run_id, until)

    def _offering(self) -> Offers:
        if self._offers is None:
            from remit.actors.journal.sqlite.offers import Offers

            self._offers = Offers(self._opened())
        return self._offers

    async def send(self, node: str, mail: bytes) -> bool:
        if self._mailroom is None:
            raise self._not_open()
        return self._mailroom.send(node, mail)

    def broadcast(self, mail: bytes) -> None:
        if self._mailroom:
            self._mailroom.broadcast(mail)

    async def ids_beginning(self, shelf: Shelf, start: str) -> list[str]:
        writer = self._opened()
        return await writer.call(lambda: writer.database.ids_under(shelf, start))

    async def inner_logs(self, shelf: Shelf, ids: Collection[str]) -> list[str]:
        under = (writer := self._opened()).database.ids_under
        return await writer.call(lambda: [inner for id in ids for inner in under(shelf, f"{id}{PINNED}")])

    async def read(self, shelf: Shelf, id: str) -> list[Record]:
        return await self._read(shelf, id, LogCodec())

    async def read_to_copy(self, shelf: Shelf, id: str) -> list[Record]:
        return await self._read(shelf, id, LogCodec(to_copy=True))

    async def _read(self, shelf: Shelf, id: str, codec: LogCodec) -> list[Record]:
        writer, key = self._opened(), key_of(shelf, id)
        return await writer.call(lambda: writer.records(shelf, id, writer.database.blocks([key]).get(key, {}), codec))

    async def find(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        found = await entries_with_old_rows(self, self._opened(), shelf, query)
        return query.pick([await completed(self, shelf, entry) for entry in found])

    async def spent(self, principal: Whose, since: float) -> Spent:
        writer = self._opened()
        for log in writer.ahead_of_listing:
            _list_spending(log)
        # Only its first record in a batch marks a log, so it stays marked while that batch can still grow.
        writer.ahead_of_listing = {log for log in writer.ahead_of_listing if log.unsent is not None}
        if not await fill_old_rows(self, writer):
            return await spent_in_old_file(self, writer, principal, since)
        return await writer.call(lambda: writer.database.spent(principal, since))

    async def erase(self, ids: Mapping[Shelf, Collection[str]], check: Check | None = None) -> None:
        writer = self._opened()
        logs = []
        try:
            for shelf in ids:
                for id in set(ids[shelf]):
                    logs.append(writer.take(shelf, id))
            if check:
                await check()
            for log in logs:
                log.batch = writer.gathering()  # Held until that batch is done, even if the caller is cancelled.
            await writer.call(lambda: writer.database.delete([log.key for log in logs]))
        finally:
            for log in logs:
                log.give_up()

    async def scrub(self) -> None:
        await self._scrubs.join()

    async def _scrub(self) -> None:
        from remit.actors.journal.sqlite.scrubber import GapScrubber

        await GapScrubber(self._opened()).run()

    def _opened(self) -> Writer:
        if self._writer is None:
            raise self._not_open()
        return self._writer

    def _not_open(self) -> JournalError:
        return JournalError(f"The journal {self.path} is not open. Use it inside its System, or await open().")


def _list_spending(log: SqliteLog) -> None:
    """Bring a live run's listing up to date. It is done when usage is asked for, so that steps do not pay for it."""
    if log.held and log.listed is not None and (spent := spent_so_far(log.records)):
        entry = FullEntry(*log.listed._replace(updated=log.records[-1].time))
        if isinstance(listed := log.listed, FullEntry):
            entry.asked, entry.due, entry.deaths = listed.asked, listed.due, listed.deaths
        entry.spent = spent
        log.describe(entry)
