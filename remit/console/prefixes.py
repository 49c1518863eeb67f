"""The start of an id, in place of all of it."""

import re
from collections.abc import Collection

from remit.actors.journal.new_ids import ID_CHARACTER, work_reported_by
from remit.protocol.errors import DefinitionError

_RANDOM = re.compile(rf"{ID_CHARACTER}{{16,}}|[0-9a-f]{{8}}-{ID_CHARACTER}{{6}}")
_SHORTEST = 4


def completed(typed: str, known: Collection[str], *, only_reads: bool = False) -> str | None:
    """To change something, only a random id may be cut short: `order-1` must never cancel `order-17`."""
    if typed in known:
        return typed
    fitting = sorted(id for id in known if typed and id.startswith(typed))
    if not only_reads:
        fitting = [id for id in fitting if len(typed) >= _SHORTEST and _RANDOM.fullmatch(work_reported_by(id) or id)]
    # The turn that reports background work begins with the id of that work.
    if rivals := [id for id in fitting[1:] if work_reported_by(id) != fitting[0]]:
        listed = ", ".join([fitting[0], *rivals[:4]])
        raise DefinitionError(f"{len(rivals) + 1:,} ids start with {typed!r}, such as {listed}. Give more of it.")
    return fitting[0] if fitting else None
