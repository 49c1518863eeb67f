"""Adding up what model calls used."""

from collections.abc import Iterable

from remit.actors.journal.records import ModelReplied
from remit.protocol.budget import Usage


class _Totals:
    __slots__ = ("cache_read", "cache_write", "calls", "cost", "input", "output", "unpriced")

    def __init__(self) -> None:
        self.calls = self.input = self.output = self.cache_read = self.cache_write = self.unpriced = 0
        self.cost = 0.0

    def add(self, reply: ModelReplied) -> None:
        self.calls += 1
        self.input += reply.input_tokens
        self.output += reply.output_tokens
        self.cache_read += reply.cache_read_tokens
        self.cache_write += reply.cache_write_tokens
        if reply.cost is None:
            self.unpriced += 1
        else:
            self.cost += reply.cost

    def usage(self, by_actor: dict[str, Usage]) -> Usage:
        return Usage.of(
            {
                "model_calls": self.calls,
                "input_tokens": self.input,
                "output_tokens": self.output,
                "cache_read_tokens": self.cache_read,
                "cache_write_tokens": self.cache_write,
                "cost": self.cost,
                "unpriced_calls": self.unpriced,
                "by_actor": by_actor,
            }
        )


class UsageSum:
    """A running sum, whole and by actor."""

    __slots__ = ("_by_actor", "_whole")

    def __init__(self) -> None:
        self._whole = _Totals()
        self._by_actor: dict[str, _Totals] = {}

    def add(self, replies: Iterable[ModelReplied]) -> None:
        for reply in replies:
            if (own := self._by_actor.get(reply.actor)) is None:
                own = self._by_actor[reply.actor] = _Totals()
            own.add(reply)
            self._whole.add(reply)

    def usage(self) -> Usage:
        return self._whole.usage({actor: totals.usage({}) for actor, totals in self._by_actor.items()})


def usage_of(replies: Iterable[ModelReplied]) -> Usage:
    total = UsageSum()
    total.add(replies)
    return total.usage()
