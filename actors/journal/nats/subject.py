"""A log as JetStream holds it: one subject, whose messages each point to the one before."""

from __future__ import annotations

import asyncio
import os
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from time import time
from typing import Any, NamedTuple

from nats.js.api import Header

from remit.actors.journal.classes import Resolver
from remit.actors.journal.encoding import LogCodec, entry_of, fields_of
from remit.actors.journal.format_1.nats_heads import erase_old_labels, upgraded_head
from remit.actors.journal.nats.labels import LATE, PROMPTLY, CutEntry, is_principal, key_of, labels_of, point
from remit.actors.journal.nats.wire import Wire, refused_with
from remit.actors.journal.records import Record
from remit.actors.journal.store import FullEntry, LogEntry, Shelf, due_time
from remit.protocol import codec
from remit.protocol.errors import CodecError, JournalError

_HEAD, _MARK = "Remit-Head", "Remit-Mark"
_WRONG_LAST_SEQUENCE = (10071, 10164)
# A server takes 64 KiB of headers.
_LONGEST_HEAD = 60_000
_REWRITTEN = -1


class Head(NamedTuple):
    """The state of a log, which each message carries. So it changes with the records, and is fenced with them."""

    holder: str | None = None
    entry: LogEntry | None = None
    previous: int = 0
    """The sequence of the last earlier message that has records. It is negative if the log was rewritten here."""
    pointers: Mapping[str, list[int]] = {}
    """The sequences of the pointer under each of the log's labels."""
    began_in_format_1: bool = False

    @property
    def pointed_from(self) -> set[int]:
        return {sequence for copies in self.pointers.values() for sequence in copies}

    @property
    def is_ever_due(self) -> bool:
        return self.entry is not None and due_time(self.entry) is not None


def head_of(headers: Mapping[str, Any] | None) -> Head:
    try:
        holder, fields, *rest = codec.decode(b64decode((headers or {})[_HEAD]), Resolver())
        entry = fields and entry_of(fields)
        is_cut, previous, pointers, began_in_format_1 = rest if len(rest) == 4 else upgraded_head(rest)
        return Head(holder, _cut(entry) if is_cut else entry, previous, pointers, began_in_format_1)
    except (CodecError, KeyError, TypeError, ValueError) as error:
        raise JournalError(f"a message in this log was not written by this Remit ({error!r}). Purge it.") from error


def _cut(entry: LogEntry) -> CutEntry:
    vars(cut := CutEntry(*entry)).update(vars(entry), asked=())
    return cut


class LogSubject:
    """One log as known here. `last` is the sequence of its last message, `tip` of the last with records."""

    def __init__(self, wire: Wire, shelf: Shelf, id: str, to_copy: bool = False, key: str = "") -> None:
        self._wire, self.shelf, self.id, self.name = wire, shelf, id, f"{shelf} {id!r}"
        self.key = key or key_of(id)
        self.address = wire.subject("log", shelf, self.key)
        self.head, self.last, self.tip = Head(), 0, 0
        self.records: list[Record] = []
        self.codec, self._to_copy = LogCodec(to_copy), to_copy

    @classmethod
    async def peek(cls, wire: Wire, shelf: Shelf, key: str) -> LogSubject:
        """With its head and no records. Another head can be stored through it."""
        if (message := await wire.get(subject=wire.subject("log", shelf, key))) is None:
            return cls(wire, shelf, "", key=key)
        head, last = head_of(message.headers), message.seq or 0
        subject = cls(wire, shelf, head.entry.id if head.entry else "", key=key)
        subject._stand_at(last, head, message.data)
        return subject

    def _stand_at(self, last: int, head: Head, body: bytes | None) -> None:
        self.head, self.last, self.tip = head, last, last if body else head.previous

    async def _pointers_for(self, entry: LogEntry | None) -> dict[str, list[int]]:
        """Stores those that are missing. One under a principal also says what the run has spent, so it is renewed."""
        labels, known = labels_of(self.shelf, entry), self.head.entry
        is_renewed = isinstance(entry, FullEntry) and (
            not isinstance(known, FullEntry)
            or (known.spent[0] != entry.spent[0] or (entry.spent[0] > 0 and known.updated != entry.updated))
        )
        kept = {
            label: copies
            for label, copies in self.head.pointers.items()
            if (label in labels or label == LATE) and not (is_renewed and is_principal(label))
        }
        if entry is None or not (new := list(labels - kept.keys())):
            return kept
        if LATE not in kept and time() > entry.updated + PROMPTLY:
            new.append(LATE)
        added = await asyncio.gather(*(point(self._wire, self.shelf, label, entry) for label in new))
        return kept | dict(zip(new, added, strict=True))

    async def messages(self, until: int = 0) -> AsyncIterator[tuple[int, Head, bytes]]:
        """The last message, then those with records, backwards, as far as the one at `until`."""
        message = await self._wire.get(subject=self.address)
        while message is not None:
            yield message.seq or 0, (head := head_of(message.headers)), message.data or b""
            if head.previous <= 0 or until in (message.seq, head.previous):
                return
            if (message := await self._wire.get(seq=head.previous)) is None:
                raise JournalError(f"the start of {self.name} is gone. Take any limits off stream {self._wire.logs}.")

    async def refresh(self, check: Callable[[Head], Awaitable[None]] | None = None, with_records: bool = True) -> None:
        """Read what is new. `check` may refuse the newest head, before the rest is read."""
        found: list[tuple[int, Head, bytes]] = []
        async for message in self.messages(self.tip):
            if check is not None and not found:
                await check(message[1])
            if not with_records:
                self._stand_at(*message)
                return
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

    async def restart(self, head: Head, block: bytes) -> bool:
        """Like `extend`, with a message that stands for the whole log. All earlier ones are then erased."""
        self.tip = _REWRITTEN
        if not await self.extend(head, block):
            return False
        await self._wire.erase(self.address, before=self.last)
        return True

    def _as_header(self, head: Head) -> str:
        def encoded(entry: LogEntry | None) -> str:
            rest = isinstance(entry, CutEntry), self.tip, head.pointers, head.began_in_format_1
            return b64encode(codec.encode([head.holder, entry and fields_of(entry), *rest])).decode()

        header = encoded(head.entry)
        if isinstance(head.entry, FullEntry) and len(header) > min(_LONGEST_HEAD, self._wire.nc.max_payload // 2):
            return encoded(_cut(head.entry))
        return header

    async def extend(self, head: Head, block: bytes) -> bool:
        """Append one message, unless someone else has appended since the last that is known here."""
        pointers = await self._pointers_for(head.entry)
        head = head._replace(pointers=pointers, began_in_format_1=self.head.began_in_format_1)
        wire, header = self._wire, self._as_header(head)
        body = block and await wire.wrap(block, len(header))
        if (sequence := await self._publish(body, header)) is None:
            await wire.discard(body)
            self._drop_pointers(head, but=self.head)
            return False
        self._drop_pointers(self.head, but=head)
        self.head, self.last, self.tip = head, sequence, sequence if block else self.tip
        return True

    def _drop_pointers(self, head: Head, but: Head) -> None:
        for sequence in head.pointed_from - but.pointed_from:
            self._wire.drop(sequence)

    async def erase(self) -> None:
        """Of a log that `restart` has emptied. It stays listed until its last message goes."""
        wire = self._wire
        if self.head.began_in_format_1:
            await erase_old_labels(wire, self.address)
        await wire.erase(self.address, before=self.last + 1)
        await asyncio.gather(*(wire.remove(wire.logs, sequence) for sequence in self.head.pointed_from))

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
                if not refused_with(error, *_WRONG_LAST_SEQUENCE):
                    raise
                ack = None
            if ack is not None and not ack.duplicate:
                return ack.seq
            if (stored := await wire.get(seq=self.last + 1, subject=self.address)) is not None:
                return stored.seq if (stored.headers or {}).get(_MARK) == mark else None
            if ack is None or (ack.seq and self.last):
                return None
            if ack.seq:  # The first place was taken in a log since deleted. All rivals move on to the same new id.
                headers[Header.MSG_ID.value] = f"{place}.{ack.seq}"
