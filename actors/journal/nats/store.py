"""The journal on JetStream.

Every append names the sequence that it expects to follow, and a claim is an append. So a holder that was paused or cut
off and lost its claim can store nothing more. Safety rests on that alone; asking whether a holder lives is a courtesy.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

from nats.aio.msg import Msg
from pydantic import Field

from remit.actors.journal import caches
from remit.actors.journal.encoding import LogCodec, entry_of, fields_of, pack
from remit.actors.journal.listings import live_spending
from remit.actors.journal.nats.compaction import RaftCompactor
from remit.actors.journal.nats.due import Cover, DueQueue
from remit.actors.journal.nats.labels import key_of
from remit.actors.journal.nats.listing import Lister
from remit.actors.journal.nats.nodes import Nodes
from remit.actors.journal.nats.subject import Head, LogSubject
from remit.actors.journal.nats.wire import Wire, in_groups
from remit.actors.journal.records import Record
from remit.actors.journal.store import (
    PINNED,
    Check,
    Fenced,
    FullEntry,
    Held,
    Log,
    LogEntry,
    Query,
    Shelf,
    Standing,
    Store,
    Wanted,
    Whose,
    in_use_already,
)
from remit.actors.journal.usage import Spent, total
from remit.protocol import codec
from remit.protocol.errors import CodecError, DefinitionError, JournalError, Unavailable
from remit.protocol.options import PositiveSeconds, checked, checked_name

# A record that nobody flushes waits this long for company, so that a result and the next intent share a message.
_LINGER = 0.005
_CLAIM_TRIES = 3


class NatsStore(Store):
    """`servers` is one URL, several with commas between, or a list. Any other option goes to `nats.connect`.

    `patience` is how long a request waits for the servers. Without `create`, the namespace must exist.
    """

    keeps_order = False

    @checked
    def __init__(
        self,
        servers: str | Iterable[str],
        *,
        namespace: str = "remit",
        replicas: Annotated[int, Field(ge=1, le=5)] | None = None,
        lease: PositiveSeconds = 5.0,
        patience: PositiveSeconds = 60.0,
        create: bool = True,
        **client: Any,
    ) -> None:
        super().__init__()
        urls = [each.strip() for each in (servers.split(",") if isinstance(servers, str) else servers)]
        if not urls or not all(urls):
            raise DefinitionError("NatsStore needs the URL of a NATS server, such as nats://127.0.0.1:4222.")
        self.lease = lease
        self.wire = Wire(urls, checked_name("namespace", namespace), replicas, lease, patience, create, client)
        self.held: dict[str, NatsLog | None] = {}
        self._lister, self._is_open = Lister(self, self.wire), False

    async def open(self) -> None:
        self.node = os.urandom(8).hex()
        self._nodes = Nodes(self.wire, self.node, self.held, self.receive)
        self._due = DueQueue(self, self.wire, self._nodes)
        self._compactor = RaftCompactor(self.wire)
        await self.wire.open()
        self._is_open = True
        try:
            await self.wire.nc.subscribe(self.wire.subject("live", "erased"), cb=self._drop_cached)
            await self._nodes.listen()
            await self._lister.open()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await asyncio.gather(*(log.release() for log in self.held.values() if log), return_exceptions=True)
            await self._due.close()
            await self._nodes.leave()
            await self.wire.close()

    async def _drop_cached(self, news: Msg) -> None:
        with suppress(CodecError):
            caches.drop([codec.decode(news.data)])

    def tell_erased(self, subject: LogSubject) -> None:
        if subject.shelf == "conversation":
            self.wire.tell(self.wire.subject("live", "erased"), codec.encode(subject.id))

    async def claim(self, shelf: Shelf, id: str) -> Log:
        return await self._claim(LogSubject(self.wire, shelf, id))

    async def begin(self, run_id: str) -> Log:
        """The first append is the claim, since it expects to follow no message."""
        if (subject := LogSubject(self.wire, "run", run_id)).address in self.held:
            return await self._claim(subject)
        log = self.held[subject.address] = NatsLog(self, subject, Cover(self._due, subject))
        return log

    async def reclaim(self, shelf: Shelf, id: str, earlier: Log) -> Log:
        assert isinstance(earlier, NatsLog)
        return await self._claim(earlier.subject)

    async def _claim(self, subject: LogSubject, with_records: bool = True) -> NatsLog:
        if subject.address in self.held:
            raise Held(subject.shelf, subject.id, self.node if self.held[subject.address] else None)
        self.held[subject.address], cover = None, Cover(self._due, subject)

        async def refuse_if_held(head: Head) -> None:
            if head.holder and head.holder != self.node and await self._nodes.holds(head.holder, subject.address):
                raise Held(subject.shelf, subject.id, head.holder)

        try:
            for _ in range(_CLAIM_TRIES):
                await subject.refresh(refuse_if_held, with_records)
                if subject.head.is_ever_due:
                    await cover.begin()
                # A write that came first may be a rival's claim, which the next look finds, or only a postponement.
                if await subject.extend(subject.head._replace(holder=self.node), b""):
                    break
                await cover.drop()
            else:
                raise Held(subject.shelf, subject.id, None)
        except BaseException:
            del self.held[subject.address]
            cover.abandon()
            raise
        self._due.note_claim(subject)
        log = self.held[subject.address] = NatsLog(self, subject, cover)
        return log

    async def look(self, run_id: str) -> Standing:
        subject = await LogSubject.peek(self.wire, "run", key_of(run_id))
        holder, entry = subject.head[:2]
        return Standing(holder if holder and await self._nodes.holds(holder, subject.address) else None, entry)

    async def take_due(self, wanted: Wanted) -> list[LogEntry]:
        return await self._due.take(wanted)

    async def postpone(self, run_id: str, until: float) -> None:
        await self._due.postpone(run_id, until)

    async def send(self, node: str, mail: bytes) -> bool:
        return await self._nodes.send(node, mail)

    def broadcast(self, mail: bytes) -> None:
        self._nodes.broadcast(mail)

    async def read(self, shelf: Shelf, id: str) -> list[Record]:
        return await self._read(LogSubject(self.wire, shelf, id))

    async def read_to_copy(self, shelf: Shelf, id: str) -> list[Record]:
        return await self._read(LogSubject(self.wire, shelf, id, to_copy=True))

    async def _read(self, subject: LogSubject) -> list[Record]:
        try:
            await subject.refresh()
        except Unavailable:
            raise
        except JournalError:
            await subject.refresh()  # It may have been rewritten or deleted while it was read.
        return subject.records

    async def find(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        return await self._lister.find(shelf, query)

    async def spent(self, principal: Whose, since: float) -> Spent:
        live = live_spending(filter(None, self.held.values()), principal, since)
        return total([await self._lister.spent(principal, since, live), *live.values()])

    async def inner_logs(self, shelf: Shelf, ids: Collection[str]) -> list[str]:
        return await self._lister.inner_logs(shelf, ids)

    async def erase(self, ids: Mapping[Shelf, Collection[str]], check: Check | None = None) -> None:
        logs: list[NatsLog] = []

        async def claim(subject: LogSubject) -> None:
            logs.append(await self._claim(subject, with_records=False))

        try:
            await in_groups(claim, [LogSubject(self.wire, shelf, id) for shelf in ids for id in set(ids[shelf])])
            if check is not None:
                await check()
            await in_groups(NatsLog.erase, [log for log in logs if PINNED in log.subject.id])
            await in_groups(NatsLog.erase, [log for log in logs if PINNED not in log.subject.id])
        finally:
            await asyncio.gather(*(log.release() for log in logs), return_exceptions=True)

    async def scrub(self) -> None:
        await self._compactor.compact()


class NatsLog(Log):
    """One message is in flight at a time, with all that has been appended since the last."""

    error: JournalError | None = None
    _sending: asyncio.Task[None] | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, store: NatsStore, subject: LogSubject, cover: Cover) -> None:
        self._store, self.subject, self.records, self._cover = store, subject, subject.records, cover
        self._holder: str | None = store.node
        self._entry = subject.head.entry
        self._pending: list[bytes] = []
        self._waiters: list[asyncio.Future[None]] = []

    def append(self, record: Record) -> None:
        if self.error is not None:
            raise self.error
        self._pending.append(self.subject.codec.encode(record))
        self.records.append(record)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LINGER, self._send)

    def check(self, record: Record) -> None:
        LogCodec().encode(record)

    def describe(self, entry: LogEntry) -> None:
        fields = fields_of(entry)
        if self._entry is None or fields != fields_of(self._entry):
            self._entry = entry_of(fields)

    def _head(self) -> Head:
        is_listed = self.records or self.subject.head.entry
        return Head(self._holder, self._entry if is_listed else None)

    def _is_stored(self) -> bool:
        head, stored = self._head(), self.subject.head
        return not self._pending and head.holder == stored.holder and head.entry is stored.entry

    async def flush(self) -> None:
        if self.error is None and (self._sending or not self._is_stored()):
            self._waiters.append(stored := asyncio.get_running_loop().create_future())
            self._send()
            await stored
        if self.error is not None:
            raise self.error

    def _send(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._sending = None, self._sending or asyncio.create_task(self._pump())

    async def _pump(self) -> None:
        while self._waiters or (self._pending and self.error is None):
            waiters, self._waiters = self._waiters, []
            try:
                if self.error is None and not self._is_stored():
                    await self._store_pending()
            except JournalError as error:
                self.error = error
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
        self._sending = None

    async def _store_pending(self) -> None:
        now, head = asyncio.get_running_loop().time, self._head()
        block, self._pending = pack(self._pending) if self._pending else b"", []
        if head.is_ever_due:
            await self._cover.begin()
        while True:
            began = now()
            if not await self.subject.extend(head, block):
                if not self.subject.last:
                    raise in_use_already(self.subject.id)
                raise Fenced(f"another worker has taken {self.subject.name} over, after this one was silent too long")
            # A late acknowledgement says that the claim held then. An effect may start only if it holds now.
            if head.holder is None or now() - began < self._store.lease / 2:
                return
            block = b""

    async def rewrite(self, records: Sequence[Record], entry: LogEntry) -> None:
        await self._replace(pack(list(map(LogCodec().encode, records))), entry)
        self.records = list(records)
        self._store.tell_erased(self.subject)

    async def erase(self) -> None:
        """It stays listed until its last message goes, so that what a crash leaves can be found and deleted."""
        subject = self.subject
        await self._replace(b"", self._entry and FullEntry(*self._entry._replace(title="")))
        self.error = JournalError(f"{subject.name} was deleted")
        await subject.erase()
        del self._store.held[subject.address]
        self._cover.abandon()
        self._store.tell_erased(subject)

    async def _replace(self, block: bytes, entry: LogEntry | None) -> None:
        # Unless all goes well, the log's state is not known here, and nothing more may be stored.
        self.error = Fenced(f"{self.subject.name} could not be replaced. Try again.")
        try:
            if (head := Head(self._holder, entry)).is_ever_due:
                await self._cover.begin()
            if not await self.subject.restart(head, block):
                raise self.error
        except JournalError as error:
            self.error = error
            raise
        self.error, self._entry = None, entry

    async def release(self) -> None:
        held, address = self._store.held, self.subject.address
        if held.get(address) is self and self._holder is not None:
            self._holder = None
            try:
                await self.flush()
            except BaseException:
                self._cover.abandon()
                raise
            finally:
                del held[address]
            await self._cover.end()
