"""A log as JetStream holds it: one subject, whose messages each point to the one before."""

from __future__ import annotations

import json
import os
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from nats.js.api import Header

from remit.actors.cluster.nats.wire import Wire, refused_with
from remit.actors.journal.classes import Resolver
from remit.actors.journal.encoding import LogCodec, entry_of, fields_of, pack_alone
from remit.actors.journal.records import Record
from remit.actors.journal.store import FullEntry, LogEntry, Shelf
from remit.protocol import codec
from remit.protocol.errors import CodecError, JournalError

_HEAD, _MARK = "Remit-Head", "Remit-Mark"
_WRONG_LAST_SEQUENCE = 10071
# A server takes 64 KiB of headers.
_LONGEST_HEAD = 60_000
_REWRITTEN = -1
SPENT = "Remit-Spent"
UNLABELLED = frozenset({"running", "completed", "idle"})


class Head(NamedTuple):
    """The state of a log, which each message carries. So it changes with the records, and is fenced with them."""

    holder: str | None = None
    entry: LogEntry | None = None
    crashes: int = 0
    """How many workers have died with the run since it last made progress."""
    previous: int = 0
    """The sequence of the last earlier message that has records. It is negative if the log was rewritten here."""


def head_of(headers: Mapping[str, Any] | None) -> Head:
    try:
        holder, entry, crashes, previous = codec.decode(b64decode((headers or {})[_HEAD]), Resolver())
        return Head(holder, entry and entry_of(entry), crashes, previous)
    except (CodecError, KeyError, TypeError, ValueError) as error:
        raise JournalError(f"a message in this log was not written by this Remit ({error!r}). Purge it.") from error


def key_of(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def label_of(principal: str) -> str:
    return key_of(f"of {principal}")


class LogSubject:
    """One log as known here. `last` is the sequence of its last message, `tip` of the last with records."""

    def __init__(self, wire: Wire, shelf: Shelf, id: str, to_copy: bool = False) -> None:
        self._wire, self.shelf, self.id, self.name = wire, shelf, id, f"{shelf} {id!r}"
        key = key_of(id)
        self.address, self.news = wire.subject("log", shelf, key), wire.subject("live", shelf, key)
        self.head, self.last, self.tip = Head(), 0, 0
        self.records: list[Record] = []
        self.codec, self._to_copy = LogCodec(to_copy), to_copy

    def labels(self, head: Head) -> set[str]:
        """The subjects by which listings find a log with this head."""
        if (entry := head.entry) is None:
            return set()
        labels = {entry.status} - UNLABELLED
        if entry.conversation is not None:
            labels.add(f"in {entry.conversation}")
        return {f"{self.address}.{key_of(label)}" for label in labels}

    async def label_with_principal(self, entry: FullEntry) -> None:
        """This label also says what a run has spent, so that one pass over a principal's labels adds that up."""
        if entry.principal is not None:
            headers = {SPENT: json.dumps([entry.updated, *entry.spent])}
            label = f"{self.address}.{label_of(entry.principal)}"
            await self._wire.retry(partial(self._wire.js.publish, label, headers=headers))

    def _needs_principal_label(self, entry: FullEntry) -> bool:
        if not isinstance(known := self.head.entry, FullEntry):
            return True
        return entry.spent[0] > 0 and (known.updated, known.spent[0]) != (entry.updated, entry.spent[0])

    async def messages(self, until: int = 0) -> AsyncIterator[tuple[int, Head, bytes]]:
        """The last message, then those with records, backwards, as far as the one at `until`."""
        message = await self._wire.get(subject=self.address)
        while message is not None:
            yield message.seq or 0, (head := head_of(message.headers)), message.data or b""
            if head.previous <= 0 or until in (message.seq, head.previous):
                return
            if (message := await self._wire.get(seq=head.previous)) is None:
                raise JournalError(f"the start of {self.name} is gone. Take any limits off stream {self._wire.logs}.")

    async def refresh(self, check: Callable[[Head], Awaitable[None]] | None = None) -> None:
        """Read what is new. `check` may refuse the newest head, before the rest is read."""
        found: list[tuple[int, Head, bytes]] = []
        async for message in self.messages(self.tip):
            if check is not None and not found:
                await check(message[1])
            found.append(message)
        self.last, self.head = found[0][:2] if found else (0, Head())
        if not found or self.tip not in (found[-1][0], found[-1][1].previous):
            self.records, self.codec, self.tip = [], LogCodec(self._to_copy), 0  # It is new, or was replaced.
        for sequence, _, body in reversed(found):
            if body and sequence != self.tip:
                self.add(sequence, await self._wire.unwrap(body))

    def add(self, sequence: int, block: bytes) -> None:
        self.records += self.codec.decode([block])
        self.tip = sequence

    def announce(self, record: Record) -> None:
        """Send watchers a record that is never stored."""
        if self._wire.fits(block := pack_alone(record)):
            self._wire.tell(self.news, codec.encode([None, None, block]))

    async def restart(self, head: Head, block: bytes) -> bool:
        """Like `extend`, with a message that stands for the whole log. All earlier ones are then erased."""
        self.tip = _REWRITTEN
        if not await self.extend(head, block):
            return False
        await self._wire.erase(self.address, before=self.last)
        return True

    def _as_header(self, head: Head) -> str:
        def encoded(entry: list[Any] | None) -> str:
            return b64encode(codec.encode([head.holder, entry, head.crashes, self.tip])).decode()

        header = encoded(head.entry and fields_of(head.entry))
        if head.entry and len(header) > min(_LONGEST_HEAD, self._wire.nc.max_payload // 2):
            return encoded(list(head.entry))  # Questions this long are read from the log.
        return header

    async def extend(self, head: Head, block: bytes) -> bool:
        """Append one message, unless someone else has appended since the last that is known here."""
        wire, header = self._wire, self._as_header(head)
        if isinstance(head.entry, FullEntry) and self._needs_principal_label(head.entry):
            await self.label_with_principal(head.entry)
        for label in self.labels(head) - self.labels(self.head):
            await wire.retry(partial(wire.js.publish, label))
        body = block and await wire.wrap(block, len(header))
        if (sequence := await self._publish(body, header)) is None:
            await wire.discard(body)
            return False
        wire.tell(
            self.news, codec.encode([self.tip, sequence if block else self.tip, block if wire.fits(block) else None])
        )
        self.head, self.last, self.tip = head, sequence, sequence if block else self.tip
        return True

    async def _publish(self, body: bytes, head: str) -> int | None:
        """The message's sequence, or `None` if another has taken its place.

        A replicated stream of NATS 2.9 checks the expected sequence before it replicates, so two appends that are in
        flight together can both pass. It checks for duplicates after. So the message id names the place, not the
        message: rivals are duplicates of each other, as a retry is, and a mark of our own tells which was stored.
        """
        wire, mark = self._wire, os.urandom(12).hex()
        headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(self.last), _HEAD: head, _MARK: mark}
        headers[Header.MSG_ID.value] = place = f"{self.address}.{self.last}"
        while True:
            try:
                ack = await wire.retry(partial(wire.js.publish, self.address, body, headers=headers))
            except JournalError as error:
                if not refused_with(error, _WRONG_LAST_SEQUENCE):
                    raise
                ack = None
            if ack is not None and not ack.duplicate:
                return ack.seq
            if (stored := await wire.get(seq=self.last + 1, subject=self.address, next=True)) is not None:
                return stored.seq if (stored.headers or {}).get(_MARK) == mark else None
            if ack is None or (ack.seq and self.last):
                return None
            if ack.seq:  # The first place was taken in a log since deleted. All rivals move on to the same new id.
                headers[Header.MSG_ID.value] = f"{place}.{ack.seq}"
