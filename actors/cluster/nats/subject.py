"""A log as JetStream holds it: one subject, whose messages each point to the one before."""

from __future__ import annotations

import os
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from nats.js.api import Header

from remit.actors.cluster.nats.wire import Wire, refused_with
from remit.actors.journal.encoding import LogCodec, pack_alone
from remit.actors.journal.records import Record
from remit.actors.journal.store import LogEntry, Shelf
from remit.protocol import codec
from remit.protocol.errors import CodecError, JournalError

_HEAD, _MARK = "Remit-Head", "Remit-Mark"
_WRONG_LAST_SEQUENCE = 10071
UNLABELLED = frozenset({"running", "completed", "idle"})


class Head(NamedTuple):
    """The state of a log, which each message carries. So it changes with the records, and is fenced with them."""

    holder: str | None = None
    entry: LogEntry | None = None
    crashes: int = 0
    """How many workers have died with the run since it last made progress."""
    previous: int = 0
    """The sequence of the last earlier message that has records."""


def head_of(headers: Mapping[str, Any] | None) -> Head:
    try:
        holder, entry, crashes, previous = codec.decode(b64decode((headers or {})[_HEAD]))
        return Head(holder, entry and LogEntry(*entry), crashes, previous)
    except (CodecError, KeyError, TypeError, ValueError) as error:
        raise JournalError(f"a message in this log was not written by this Remit ({error!r}). Purge it.") from error


def key_of(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class LogSubject:
    """One log as known here. `last` is the sequence of its last message, `tip` of the last with records."""

    def __init__(self, wire: Wire, shelf: Shelf, id: str) -> None:
        self._wire, self.id, self.name = wire, id, f"{shelf} {id!r}"
        key = key_of(id)
        self.address, self.news = wire.subject("log", shelf, key), wire.subject("live", shelf, key)
        self.head, self.last, self.tip = Head(), 0, 0
        self.records: list[Record] = []
        self.codec = LogCodec()

    def labels(self, head: Head) -> set[str]:
        """The subjects by which listings find a log with this head."""
        if (entry := head.entry) is None:
            return set()
        labels = {entry.status} - UNLABELLED
        if entry.conversation is not None:
            labels.add(f"in {entry.conversation}")
        return {f"{self.address}.{key_of(label)}" for label in labels}

    async def messages(self, until: int = 0) -> AsyncIterator[tuple[int, Head, bytes]]:
        """The last message, then those with records, backwards, as far as the one at `until`."""
        message = await self._wire.get(subject=self.address)
        while message is not None:
            yield message.seq or 0, (head := head_of(message.headers)), message.data or b""
            if head.previous == 0 or until in (message.seq, head.previous):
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
            self.records, self.codec, self.tip = [], LogCodec(), 0  # It is new, or was deleted meanwhile.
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

    async def extend(self, head: Head, block: bytes) -> bool:
        """Append one message, unless someone else has appended since the last that is known here."""
        wire, fields = self._wire, [head.holder, head.entry and list(head.entry), head.crashes, self.tip]
        for label in self.labels(head) - self.labels(self.head):
            await wire.retry(partial(wire.js.publish, label))
        body = block and await wire.wrap(block)
        if (sequence := await self._publish(body, b64encode(codec.encode(fields)).decode())) is None:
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
