"""What a contract that fell short had done for good. Whoever decides what comes next must know of that."""

import re
from collections.abc import Sequence

from remit.actors.journal import records as r
from remit.actors.journal.ids import paths_above


class Aftermath:
    """A run's effects that may have changed the world. It reads each record once, and only when it is asked."""

    def __init__(self) -> None:
        self._read = 0
        self._steps_under: dict[str, list[str]] = {}
        self._with_unknown_result: set[str] = set()
        self._standing: dict[str, r.EffectBegun] = {}

    def of(self, task_id: str, records: Sequence[r.Record]) -> tuple[str, bool, bool]:
        """As for `Context.effects_of`."""
        for record in records[self._read :]:
            self._take(record)
        self._read = len(records)
        first_try = re.sub(r"\.r\d+$", "", task_id)  # A retry lies under that.
        effects = [self._standing[step] for step in self._steps_under.get(first_try, ()) if step in self._standing]
        names = ", ".join(dict.fromkeys(effect.name for effect in effects))
        words = f" (it had called {names}, and that is not undone)" if effects else ""
        return words, any(each.changes == "yes" for each in effects), first_try in self._with_unknown_result

    def _take(self, record: r.Record) -> None:
        if type(record) is r.EffectBegun and record.attempt and record.changes != "no":
            self._standing[record.step] = record
            for path in paths_above(record.step):
                self._steps_under.setdefault(path, []).append(record.step)
        elif type(record) is r.ToolReturned and record.unknown:
            self._with_unknown_result.update(paths_above(record.step))
        elif _had_no_effect(record):
            self._standing.pop(record.step, None)


def _had_no_effect(record: r.Record) -> bool:
    if type(record) is r.ToolReturned:
        return record.is_error
    if type(record) is r.StepRaised:
        return record.failure.kind != "ResultUnknown"
    return type(record) is r.EffectPaused
