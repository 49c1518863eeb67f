"""Adding up what model calls used."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add, attrgetter

from remit.actors.journal.records import ModelBilled, ModelReplied, Record
from remit.protocol.budget import AMOUNTS, Usage

Paid = ModelReplied | ModelBilled
Spent = Sequence[float]
"""The `AMOUNTS` of a `Usage`, in that order."""
NOTHING_SPENT: Spent = (0,) * len(AMOUNTS)
amounts_of = attrgetter(*AMOUNTS)


def total(parts: Iterable[Spent]) -> Spent:
    """Not by `sum`, whose rounding depends on the version of Python."""
    return [reduce(add, column) for column in zip(NOTHING_SPENT, *parts, strict=True)]


def as_usage(spent: Spent) -> Usage:
    return Usage.model_validate(dict(zip(AMOUNTS, spent, strict=True)))


def paid_in(records: Iterable[Record]) -> list[Paid]:
    return [record for record in records if isinstance(record, Paid)]


def usage_of(replies: Sequence[Paid], before: Usage | None = None) -> Usage:
    """What these calls used, whole and by actor, on top of what was used `before`."""
    of_actor: dict[str, list[Paid]] = {}
    for reply in replies:
        of_actor.setdefault(reply.actor, []).append(reply)
    by_actor = dict(before.by_actor) if before else {}
    for actor in of_actor:
        by_actor[actor] = _added_up(of_actor[actor], by_actor.get(actor), {})
    if len(by_actor) == 1:
        [only] = by_actor.values()
        return Usage.assembled(only.__dict__ | {"by_actor": by_actor})
    # In the order of the calls, as stored outcomes have it. Another order would round the cost otherwise.
    return _added_up(replies, before, by_actor)


def _added_up(replies: Sequence[Paid], before: Usage | None, by_actor: dict[str, Usage]) -> Usage:
    calls, read, written, cache_read, cache_written, cost, unpriced = amounts_of(before) if before else NOTHING_SPENT
    for reply in replies:
        count = reply.calls if type(reply) is ModelBilled else 1
        calls += count
        read += reply.input_tokens
        written += reply.output_tokens
        cache_read += reply.cache_read_tokens
        cache_written += reply.cache_write_tokens
        if reply.cost is None:
            unpriced += count
        else:
            cost += reply.cost
    fields = {
        "model_calls": calls,
        "input_tokens": read,
        "output_tokens": written,
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_written,
        "cost": float(cost),
        "unpriced_calls": unpriced,
        "by_actor": by_actor,
    }
    return Usage.assembled(fields)
