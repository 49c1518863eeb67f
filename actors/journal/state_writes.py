"""The writes to `ctx.state` in a run's log. `core/state_log.py` has the form in which they are stored."""

from typing import Any, NamedTuple

from remit.actors.journal.records import ROOT, Record, ValueKept


class StateWrite(NamedTuple):
    """One write to `ctx.state`. Its `step` lies under that of the task or call that made it."""

    step: str
    key: str
    value: Any = None
    is_deletion: bool = False


def state_write_in(record: Record) -> StateWrite | None:
    """The write to `ctx.state` that a record stands for, if any."""
    if isinstance(record, ValueKept) and record.step.startswith(f"{ROOT}.v"):
        match record.value:
            case ["set", step, _, [key, value]]:
                return StateWrite(step, key, value)
            case ["set", step, _, [key]]:
                return StateWrite(step, key, is_deletion=True)
    return None
