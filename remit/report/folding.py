"""Which rows of a task tree are in view at first. The rest are in folds, each of which opens in the same way."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from remit.report.timeline import FAILED, Row
from remit.text import count

_MOST_SIBLINGS = 24
_FIRST, _LAST, _NOTABLE = 4, 3, 8
_SHORTEST_FOLD = 3
_MOST_IN_VIEW = 200
_OPENED_AT_ONCE = 100
_NOUNS = {"model": "model call", "tool": "tool call", "steer": "steering message"}


class Fold:
    """Siblings that follow each other, and all below them. It is placed and measured as a `Row` is."""

    kind = "fold"

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows, first = rows, rows[0]
        self.path, self.actor, self.indent, self.start = first.path, first.actor, first.indent, first.start
        ends = [row.end for row in rows if row.end is not None]
        self.end = max(ends) if len(ends) == len(rows) else None
        self.cost = sum(row.cost for row in rows)

    @property
    def label(self) -> str:
        kinds = Counter(row.kind for row in self.rows)
        return ", ".join(count(number, _NOUNS.get(kind, kind)) for kind, number in kinds.most_common())

    @property
    def names(self) -> str:
        names = list(dict.fromkeys(row.name for row in self.rows if row.kind != "model"))
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} … {names[-1]}"

    @property
    def failed(self) -> int:
        return sum(row.status in FAILED for row in self.rows)

    def opened(self) -> list[Row | Fold]:
        rows, size = self.rows, _OPENED_AT_ONCE
        if len(rows) <= size:
            return _with_children(rows)
        while len(rows) > size * _OPENED_AT_ONCE:
            size *= _OPENED_AT_ONCE
        return [Fold(rows[start : start + size]) for start in range(0, len(rows), size)]


def outline(roots: Sequence[Row]) -> list[Row | Fold]:
    return _with_children(_folded(roots))


def _with_children(top: Sequence[Row | Fold]) -> list[Row | Fold]:
    """The upper levels get the room first. A way to a failure is always shown, unless there are very many."""
    shown: dict[Row, Sequence[Row | Fold]] = {}
    room, pending = _MOST_IN_VIEW - len(top), deque(top)
    while pending:
        if isinstance(row := pending.popleft(), Row) and row.children:
            inside = _folded(row.children)
            fits = len(inside) <= room + (_MOST_IN_VIEW if row.needs_a_look else 0)
            shown[row] = inside if fits else [Fold(row.children)]
            room -= len(shown[row])
            pending += shown[row]

    def flat(items: Sequence[Row | Fold]) -> Iterator[Row | Fold]:
        for item in items:
            yield item
            if isinstance(item, Row):
                yield from flat(shown.get(item, ()))

    return list(flat(top))


def _folded(siblings: Sequence[Row]) -> Sequence[Row | Fold]:
    """Of a wide fan-out or a long loop, both ends stay in view, and the first few that went wrong."""
    if len(siblings) <= _MOST_SIBLINGS:
        return siblings
    notable = [row for row in siblings[_FIRST:-_LAST] if row.needs_a_look]
    notable.sort(key=lambda row: row.status not in FAILED)
    kept = {*siblings[:_FIRST], *notable[:_NOTABLE], *siblings[-_LAST:]}
    items: list[Row | Fold] = []
    for is_kept, group in groupby(siblings, kept.__contains__):
        rows = list(group)
        items += rows if is_kept or len(rows) < _SHORTEST_FOLD else [Fold(rows)]
    return items
