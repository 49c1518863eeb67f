"""Labels, by which listings find logs without reading them all.

A label, such as a status or a principal, has a subject. A *pointer* on it names one log that has the label. It is
stored before the head that first has the label, and removed after the head that no longer has it. A crash can leave one
behind, so a pointer tells only where to look.

Each pointer is stored twice. Where a subject's messages are removed out of order, NATS 2.9 can lose sight of one that
is left alone in a block of its files. For the same reason nothing here asks for the last message under a label.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from math import inf
from typing import NamedTuple

from nats.aio.msg import Msg

from remit.actors.journal.nats.wire import Wire
from remit.actors.journal.store import PINNED, FullEntry, LogEntry, Shelf, outermost

ALL, ASKING = "all", "asking"
BARE = "bare"
"""Of an entry that does not tell its principal."""
LATE = "late"
"""Of a log that got a pointer over `PROMPTLY` seconds after it was updated, so that a search by time may miss that."""
PROMPTLY = 60


class CutEntry(FullEntry):
    """Its questions were too long for a head, and are read from the log."""


class Pointer(NamedTuple):
    """`log` is a log's key. Under a principal, `spending` is when the run was updated, and then what it had spent."""

    log: str
    created: float
    spending: Sequence[float]
    sequence: int
    time: float


@dataclass
class Source:
    """The pointers under a label that were stored by the time `until`."""

    label: str
    index: str = ""
    until: float = inf

    def latest_creation(self, pointer: Pointer) -> float:
        """Of the logs that this pointer and earlier ones name. No log is labelled before it is created."""
        return pointer.time

    async def existing(self, logs: list[str], entry_of: Callable[[str], Awaitable[LogEntry | None]]) -> list[str]:
        """Those of the logs that it names which have not been deleted. A log's pointers go with it."""
        return logs


def pointer_of(message: Msg) -> Pointer:
    (log, created, spending), stored = json.loads(message.data), message.metadata
    return Pointer(log, created, spending, stored.sequence.stream, stored.timestamp.timestamp())


async def point(wire: Wire, shelf: Shelf, label: str, entry: LogEntry, index: str = "") -> list[int]:
    """Gives the sequences of the pointer's two copies."""
    spending = [entry.updated, *entry.spent] if isinstance(entry, FullEntry) and is_principal(label) else []
    body = json.dumps([key_of(entry.id), entry.created, spending]).encode()
    publish = partial(wire.js.publish, subject_of(wire, shelf, label, index), body)
    return [ack.seq for ack in await asyncio.gather(wire.retry(publish), wire.retry(publish))]


def key_of(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def subject_of(wire: Wire, shelf: Shelf, label: str, index: str = "") -> str:
    """Each `index` has subjects of its own. The pointers that heads know of are in the one with no name."""
    return wire.subject("log", "label", key_of(f"{index} {shelf} {label}"))


def of_principal(principal: str | None) -> str:
    return "of" if principal is None else f"of {key_of(principal)}"


def asking_of(principal: str | None) -> str:
    return f"{ASKING} {of_principal(principal)}"


def is_principal(label: str) -> bool:
    return label.partition(" ")[0] == "of"


def in_conversation(id: str) -> str:
    return f"in {key_of(id)}"


def inside(id: str) -> str:
    """Shared by all that pinned contracts keep for the same outermost run or conversation."""
    return f"inside {key_of(outermost(id))}"


def labels_of(shelf: Shelf, entry: LogEntry | None) -> set[str]:
    if entry is None:
        return set()
    labels = {ALL, of_principal(entry.principal) if isinstance(entry, FullEntry) else BARE}
    if PINNED in entry.id:
        labels.add(inside(entry.id))
    if shelf == "run":
        labels.add(entry.status)
        if entry.conversation is not None:
            labels.add(in_conversation(entry.conversation))
        is_known_to_sleep = type(entry) is FullEntry and not entry.asked
        if entry.status == "waiting" and not is_known_to_sleep:
            labels |= {ASKING, asking_of(entry.principal)}
    return labels
