"""The heads of format 1 on NATS, and the labels that it kept beside a log."""

from collections.abc import Sequence
from typing import Any

from remit.actors.journal.nats.wire import Wire


def upgraded_head(rest: Sequence[Any]) -> list[Any]:
    """What follows the holder and the entry, in today's form. Every later head keeps the mark at its end."""
    _crashes, previous = rest
    is_cut, began_in_format_1 = False, True
    return [is_cut, previous, {}, began_in_format_1]


async def erase_old_labels(wire: Wire, address: str) -> None:
    """They are subjects under the log's own."""
    await wire.clear(wire.logs, f"{address}.*")
