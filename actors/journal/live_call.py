"""Telling a run's readers of one model call, so that its deltas add up to the text that is recorded."""

from __future__ import annotations

from time import time

from remit.actors.journal import records as r
from remit.actors.journal.feed import SEQ_STEP, CallSoFar, EventFeed
from remit.actors.journal.steps import StepLog

_MOST_SEQS_USED = SEQ_STEP // 2


class LiveCall(CallSoFar):
    """End it with `sent` and its record, or else with `close`. Nothing may be awaited between `sent` and the record."""

    __slots__ = ("_feed", "log")

    def __init__(self, log: StepLog, step: str, actor: str) -> None:
        super().__init__(step, actor)
        self.log = log
        self._feed: EventFeed | None = None

    def begin(self, model: str) -> None:
        """A try begins, and the text so far no longer counts."""
        self._feed, self.pieces, self.ends = self.log.feed, [], self.ends[:0]
        self.tries.append((self._feed.extend(self, len(self.log.stored.records), 1), time(), model))

    def send(self, text: str) -> None:
        if len(text) >= _MOST_SEQS_USED:
            self.send(text[: len(text) // 2])
            self.send(text[len(text) // 2 :])
        elif text and (feed := self._feed) is not None:
            self.ends.append(seq := feed.extend(self, len(self.log.stored.records), len(text)))
            self.pieces.append(text)
            if seq % SEQ_STEP > _MOST_SEQS_USED:
                self.log.at(self.step, self.actor).write(r.Blank)  # Seqs start afresh after each record.

    def sent(self, text: str) -> r.Sent | None:
        """Make the deltas add up to `text`, close the call, and give what its record needs to cut them again."""
        # A run that has been parked since has a new feed, whose readers were given nothing of this call.
        if self._feed is not self.log.feed:
            self.close()
            return None
        if not text.startswith(so_far := "".join(self.pieces)):
            self.begin(self.tries[-1][2])
            so_far = ""
        if len(text) > len(so_far):
            self.send(text[len(so_far) :])
        spans: list[int] = []
        before = self.tries[-1][0]
        for place, piece in enumerate(self.pieces):
            if (gap := (end := self.ends[place]) - len(piece) - before) or not spans:
                spans += gap, len(piece)
            else:
                spans[-1] += len(piece)
            before = end
        self.close()
        return self.tries, spans

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close(self)
            self._feed = None
