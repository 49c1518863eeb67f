"""How readers follow a run, live or finished.

A reader holds a seq, and reads on when it is told of a change. So an absent reader costs nothing, and a slow one holds
nothing up. A stored record's seq comes from its place in the log. What is announced between two records takes the seqs
between theirs: one for each character of text, and one for anything else. A delta has the seq of its last character.

The feed keeps the text of a model call only while the call is open. The record that ends the call says at which seqs
its text went out, so the same deltas can be cut from it again. Whatever else is announced is kept only while it is new.
"""

from __future__ import annotations

import asyncio
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import zip_longest
from operator import itemgetter
from time import time

from remit.actors.journal import records as r
from remit.actors.journal.records import Record
from remit.protocol.content import text_of

NEWEST_KEPT = 2_048
SEQ_STEP = 10**8

Item = tuple[int, Record]
"""A record and its seq."""
_seq_of = itemgetter(0)


def seq_at(count: int) -> int:
    """The seq of the last of a log's first `count` records. Those of what is announced after it follow on from it."""
    return count * SEQ_STEP


class CallSoFar:
    """What has gone out of a model call that has no record of its end yet. The text is that of its last try."""

    __slots__ = ("actor", "ends", "pieces", "seq", "step", "tries")

    def __init__(self, step: str, actor: str) -> None:
        self.step, self.actor = step, actor
        self.tries: list[r.Try] = []
        self.pieces: list[str] = []
        self.ends = array("q")
        """The seq of each piece's last character."""
        self.seq = -1
        """The last that it was given, while it is open."""

    def items_after(self, seq: int) -> list[Item]:
        """Pieces whose seqs have no gap between them are given as one."""
        items: list[Item] = []
        ends, pieces = self.ends, self.pieces
        stop = len(ends)
        while stop and (end := ends[stop - 1]) > seq:
            first = stop - 1
            while first and (start := ends[first] - len(pieces[first])) > seq and start == ends[first - 1]:
                first -= 1
            items.append((end, r.TextStreamed(self.step, self.actor, time(), "".join(pieces[first:stop])[seq - end :])))
            stop = first
        if not stop:
            items += _tries_after(seq, self.step, self.actor, self.tries)
        return items


class EventFeed:
    __slots__ = ("_calls", "_dropped", "_newest", "_newest_seq", "is_watched", "seq", "waiters")

    def __init__(self) -> None:
        self.is_watched = False
        """Whether anyone could read what is announced. If not, streamed text need not be passed on at all."""
        self.waiters: list[asyncio.Future[None]] | None = None
        self.seq = 0
        """The last that was given out."""
        self._newest_seq = 0
        # Both are in the order of their seqs, so that a reader looks at only what is new.
        self._calls: OrderedDict[CallSoFar, None] | None = None
        self._newest: OrderedDict[int | str, Item] | None = None
        self._dropped: tuple[int, r.RecordsDropped] | None = None

    def extend(self, call: CallSoFar, position: int, seqs: int) -> int:
        """Give a call that many seqs after `position` stored records, and return the last. It is then open."""
        if call.seq != (seq := self.seq):
            if self._calls is None:
                self._calls = OrderedDict()
            self._calls[call] = None
            self._calls.move_to_end(call)
        if seq < position * SEQ_STEP:
            seq = position * SEQ_STEP
        call.seq = self.seq = seq = seq + seqs
        if self.waiters:
            self.notify()
        return seq

    def close(self, call: CallSoFar) -> None:
        call.seq = -1
        if self._calls:
            self._calls.pop(call, None)

    def announce(self, record: Record, position: int) -> None:
        """Pass on a record that may be lost. It comes after `position` stored ones."""
        if (newest := self._newest) is None:
            newest = self._newest = OrderedDict()
        self._newest_seq = self.seq = max(self.seq, seq_at(position)) + 1
        # Each partial output of a call takes the place of the one before.
        key = record.step if type(record) is r.OutputGrew else self.seq
        newest[key] = self.seq, record
        newest.move_to_end(key)
        if len(newest) > NEWEST_KEPT:
            _, (seq, lost) = newest.popitem(last=False)
            count = self._dropped[1].count + 1 if self._dropped else 1
            self._dropped = seq, r.RecordsDropped(lost.step, lost.actor, lost.time, count)
        if self.waiters:
            self.notify()

    def live_after(self, seq: int) -> list[Item]:
        """What has been announced since and is not in the stored records, in any order. It can cross to a follower."""
        items: list[Item] = []
        if self.seq <= seq:
            return items
        for call in reversed(self._calls or ()):
            if call.seq <= seq:
                break
            items += call.items_after(seq)
        if self._newest_seq <= seq:
            return items
        for item in reversed(self._newest.values()) if self._newest else ():
            if item[0] <= seq:
                break
            items.append(item)
        if self._dropped is not None and self._dropped[0] > seq:
            items.append(self._dropped)
        return items

    def changed(self) -> asyncio.Future[None]:
        """Resolves at the next `notify`."""
        future: asyncio.Future[None] = asyncio.Future()
        self.waiters = [*(each for each in self.waiters if not each.done()), future] if self.waiters else [future]
        return future

    def notify(self) -> None:
        waiters, self.waiters = self.waiters or (), None
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


def items_after(seq: int, stored: Sequence[Record], end: int, live: list[Item]) -> list[Item]:
    """All that follows `seq`, in order. `live` was taken from the feed when the log had `end` records."""
    if (start := seq // SEQ_STEP) >= end and len(live) < 2:
        return live
    items = live.copy()
    for position in range(start, end):
        record, own = stored[position], seq_at(position + 1)
        if type(record) is r.ModelReplied:
            items += _call_after(seq, record, own, record.model, "" if record.is_quiet else text_of(record.content))
        elif type(record) is r.TextRelayed:
            items += _call_after(seq, record, own, record.source, record.text)
        elif type(record) is r.ModelFailed:
            items += _tries_after(seq, record.step, record.actor, record.tries)
        elif type(record) is r.TaskClosed and record.released and own - 1 > seq:
            speaker, text = record.released
            items.append((own - 1, r.TextStreamed(record.step, speaker, record.time, text)))
        items.append((own, record))
    if len(items) == end - start:
        return items  # They are the records alone.
    items.sort(key=_seq_of)
    return joined(items)


def joined(items: list[Item]) -> list[Item]:
    """Deltas of one call that have nothing between them become one, so each seq is still an exact place to go on."""
    result: list[Item] = []
    pieces: list[str] = []
    for item, following in zip_longest(items, items[1:]):
        if type(delta := item[1]) is r.TextStreamed:
            pieces.append(delta.text)
            if following and type(following[1]) is r.TextStreamed and following[1].step == delta.step:
                continue
            if len(pieces) > 1:
                item = item[0], r.TextStreamed(delta.step, delta.actor, delta.time, "".join(pieces))
            pieces = []
        result.append(item)
    return result


def _tries_after(seq: int, step: str, actor: str, tries: Sequence[r.Try]) -> list[Item]:
    return [(own, r.ModelTried(step, actor, began, model)) for own, began, model in tries if own > seq]


def _call_after(seq: int, reply: r.ModelReplied | r.TextRelayed, own: int, model: str, text: str) -> list[Item]:
    """What went out of a call before its record, whose seq is `own`."""
    step, actor = reply.step, reply.actor
    if reply.sent is None:
        items = _tries_after(seq, step, actor, [(own - 2, reply.time - reply.seconds, model)])
        return [*items, (own - 1, r.TextStreamed(step, actor, reply.time, text))] if text and own - 1 > seq else items
    tries, spans = reply.sent
    items, end, taken = _tries_after(seq, step, actor, tries), tries[-1][0], 0
    for place in range(0, len(spans), 2):
        gap, length = spans[place : place + 2]
        end, taken = end + gap + length, taken + length
        if end > seq:
            items.append((end, r.TextStreamed(step, actor, reply.time, text[taken - min(length, end - seq) : taken])))
    return items
