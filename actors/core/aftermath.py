"""What a contract that did not complete had done for good. Whoever decides what comes next must know of that."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from remit.actors.journal import records as r


def effects_under(
    task_id: str, records: Sequence[r.Record], definitions: Mapping[str, Any], renamed: Mapping[str, str]
) -> tuple[str, bool]:
    """As for `Context.effects_of`."""
    first_try = re.sub(r"\.r\d+$", "", task_id)
    under, succeeded, is_declared = f"{first_try}.", set[str](), False
    names: list[str] = []
    for record in reversed(records):
        if type(record) is r.TaskOpened and record.step == first_try:
            break
        if not record.step.startswith(under):
            continue
        if type(record) is r.StepReturned or (type(record) is r.ToolReturned and not record.is_error):
            succeeded.add(record.step)
        elif type(record) is r.EffectBegun and record.attempt and record.step in succeeded:
            actor = definitions.get(renamed.get(record.actor, record.actor))
            if (changes := actor and actor._changes_by(record.name)) is not False:
                names.append(record.name)
                is_declared |= bool(changes)
    if not names:
        return "", False
    return f" (it had called {', '.join(dict.fromkeys(reversed(names)))}, and that is not undone)", is_declared
