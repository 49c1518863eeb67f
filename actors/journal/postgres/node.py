"""A store between `open` and `close`."""

import asyncio
from collections.abc import Callable

from remit.actors.journal.encoding import LogCodec
from remit.actors.journal.postgres.address import Address
from remit.actors.journal.postgres.lease import PostgresLease
from remit.actors.journal.postgres.link import Endpoint, LinkPool
from remit.actors.journal.postgres.post import PostgresMail
from remit.actors.journal.postgres.rows import log_key
from remit.actors.journal.postgres.schema import prepare
from remit.actors.journal.postgres.scrubber import Scrubber
from remit.actors.journal.postgres.writer import LOOP_BYTES, PostgresLog, PostgresWriter
from remit.actors.journal.records import Record
from remit.actors.journal.store import Check, Log, Shelf
from remit.protocol.errors import JournalError

_READERS = 4


class PostgresNode:
    def __init__(self, server: Endpoint, receive: Callable[[bytes], None]) -> None:
        self._address, self.links, self.lease = server.address, LinkPool(server, _READERS), PostgresLease(server)
        self.writer, self.post = PostgresWriter(server, self.lease), PostgresMail(server, self.lease, receive)
        self.scrubber = Scrubber(server.address, self.links)
        self.lease.on_loss = self.writer.lose_claims
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def open(
        cls, address: Address, lease: float, patience: float, create: bool, receive: Callable[[bytes], None]
    ) -> "PostgresNode":
        await prepare(server := Endpoint(address, lease, patience), create)
        node = cls(server, receive)
        try:
            await node.lease.join()
        except BaseException:
            await node.lease.leave()
            raise
        node._tasks = [asyncio.create_task(work()) for work in (node.lease.keep, node.writer.work, node.post.work)]
        return node

    async def close(self) -> None:
        writer = self.writer
        unsaved = [log for log in writer.logs.values() if log.records and (log.sending or log in writer.changed)]
        try:
            results = await asyncio.gather(*(log.release() for log in unsaved), return_exceptions=True)
            await self.post.finish()
        finally:
            for task in self._tasks:
                task.cancel()
            writer.end(JournalError(f"The journal {self._address} was closed, so nothing more is stored."))
            self.links.close()
            await asyncio.wait(self._tasks)
            await self.lease.leave()
        if error := next(filter(None, results), None):
            raise error

    async def claim(self, shelf: Shelf, id: str, earlier: Log | None) -> PostgresLog:
        log = await self.writer.begin_claim(shelf, id)
        try:
            await log.claimed()
            known = 0
            if isinstance(earlier, PostgresLog) and earlier.version == log.version and not earlier.error:
                log.records, log.codec, known = list(earlier.records), earlier.codec, earlier.length
            if log.length > known:
                log.records += await self.read(shelf, id, log.codec, known)
                log.raise_error()
        except BaseException:
            log.give_up()
            raise
        return log

    async def read(self, shelf: Shelf, id: str, codec: LogCodec, start: int = 0) -> list[Record]:
        rows = await self.links.call("read", log_key(shelf, id), start)
        blocks = [data for _, data in rows]
        try:
            if rows and rows[-1][0] != start + len(rows) - 1:
                raise JournalError("it is corrupt: records are missing. Restore a backup, or delete this log.")
            if sum(map(len, blocks)) > LOOP_BYTES:
                return await asyncio.to_thread(codec.decode, blocks)
            return codec.decode(blocks)
        except JournalError as error:
            raise JournalError(f"The {shelf} {id!r} in {self._address} cannot be read: {error}") from error

    async def erase(self, names: set[tuple[Shelf, str]], check: Check | None) -> None:
        """The logs are claimed, then emptied in one commit. An empty log goes when it is released."""
        logs: list[PostgresLog] = []
        try:
            for shelf, id in names:
                logs.append(await self.writer.begin_claim(shelf, id))
            for log in logs:
                await log.claimed()
            if check:
                await check()
            for log in logs:
                log.raise_error()
            for log in logs:
                log.replace([], None)
        finally:
            for log in logs:
                log.give_up()
            for log in logs:
                await log.settled()
        self.scrubber.has_erased |= bool(logs)
        for log in logs:
            log.raise_error()
