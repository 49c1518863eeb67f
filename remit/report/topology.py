"""A run's actors as boxes in columns, with the arrows that it took and those that it could have."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from remit import Definition, pathways
from remit.report.timeline import FAILED, Timeline

WIDTH, HEIGHT = 128, 34
_COLUMN, _ROW, _MARGIN, _BEND = WIDTH + 62, HEIGHT + 22, 6, 44
_MOST_IN_A_COLUMN = 6
_MOST_COLUMNS = 24
Point = tuple[float, float]


@dataclass(slots=True, eq=False)
class Box:
    """One actor, or `others` of them that have no room. `x` and `y` are its top left corner."""

    name: str
    tasks: int = 0
    has_failed: bool = False
    others: int = 0
    x: float = 0
    y: float = 0


@dataclass(slots=True)
class Arrow:
    """`handoffs` are the numbers of those that went this way, counted through the run."""

    is_handoff: bool
    is_taken: bool = False
    handoffs: list[int] = field(default_factory=list)


class Curve(NamedTuple):
    source: str
    target: str
    arrow: Arrow
    path: str
    middle: Point


class TopologyMap:
    """The journal knows only the way that a run went. The rest is from `root`, its first actor as it is today."""

    def __init__(self, run: Timeline, root: Definition | None = None) -> None:
        self._actors = {run.submission.to: Box(run.submission.to)}
        self._arrows: dict[tuple[str, str], Arrow] = {}
        for way in pathways(root) if root else ():
            self._arrow(way.source, way.target, way.kind != "delegation")
        self._follow(run)
        self._box_of: dict[str, Box] = {}
        columns = [self._thinned(column) for column in self._columns(run.submission.to)]
        tallest = max(map(len, columns))
        for number, column in enumerate(columns):
            for place, box in enumerate(column):
                box.x, box.y = _MARGIN + number * _COLUMN, _MARGIN + (place + (tallest - len(column)) / 2) * _ROW
        self.boxes = [box for column in columns for box in column]
        self.curves = sorted(self._curves(), key=lambda curve: curve.arrow.is_taken)
        self.width = max([*(box.x + WIDTH for box in self.boxes), *(c.middle[0] + 12 for c in self.curves)]) + _MARGIN
        self.height = max([*(box.y + HEIGHT for box in self.boxes), *(c.middle[1] + 9 for c in self.curves)]) + _MARGIN

    def _box(self, name: str) -> Box:
        return self._actors.get(name) or self._actors.setdefault(name, Box(name))

    def _arrow(self, source: str, target: str, is_handoff: bool) -> Arrow:
        return self._arrows.setdefault((self._box(source).name, self._box(target).name), Arrow(is_handoff))

    def _follow(self, run: Timeline) -> None:
        numbers = {row: number for number, row in enumerate((r for r in run.in_time_order if r.transfer), 1)}
        for row in run.steps:
            if row.kind == "task":
                (box := self._box(row.actor)).tasks += 1
                box.has_failed |= row.status in FAILED
            new_owner = None
            for child in row.children:
                if child.transfer:
                    arrow = self._arrow(child.transfer.source, new_owner := child.transfer.target, True)
                    arrow.is_taken = True
                    arrow.handoffs.append(numbers[child])
                elif child.kind == "task" and child.actor != new_owner:
                    self._arrow(row.actor, child.actor, False).is_taken = True

    def _columns(self, first: str) -> list[list[Box]]:
        """By distance from the first actor. The last column takes all that lie further off."""
        targets: dict[str, list[str]] = {}
        for source, target in self._arrows:
            targets.setdefault(source, []).append(target)
        unplaced, columns, names = dict(self._actors), list[list[Box]](), [first]
        while names and len(columns) < _MOST_COLUMNS:
            columns.append([unplaced.pop(name) for name in names])
            names = list(dict.fromkeys(each for name in names for each in targets.get(name, ()) if each in unplaced))
        return [*columns, list(unplaced.values())] if unplaced else columns

    def _thinned(self, column: list[Box]) -> list[Box]:
        self._box_of |= {box.name: box for box in column}
        if len(column) <= _MOST_IN_A_COLUMN:
            return column
        rest = sorted(column, key=lambda box: (not box.has_failed, not box.tasks))[_MOST_IN_A_COLUMN - 1 :]
        more = Box(f"{len(rest):,} more", sum(b.tasks for b in rest), any(b.has_failed for b in rest), len(rest))
        self._box_of |= {box.name: more for box in rest}
        return [*(box for box in column if self._box_of[box.name] is box), more]

    def _curves(self) -> Iterator[Curve]:
        joined: dict[tuple[Box, Box], Arrow] = {}
        for (source, target), arrow in self._arrows.items():
            whole = joined.setdefault((self._box_of[source], self._box_of[target]), Arrow(arrow.is_handoff))
            whole.is_taken |= arrow.is_taken
            whole.handoffs += arrow.handoffs
        for (start, end), arrow in joined.items():
            if start is not end:
                a, b, c, d = _bezier(start, end, (end, start) in joined)
                middle = (a[0] + 3 * b[0] + 3 * c[0] + d[0]) / 8, (a[1] + 3 * b[1] + 3 * c[1] + d[1]) / 8
                yield Curve(start.name, end.name, arrow, f"M{_points([a])} C{_points([b, c, d])}", middle)


def _bezier(start: Box, end: Box, is_mutual: bool) -> tuple[Point, Point, Point, Point]:
    """Two arrows between the same boxes go side by side."""
    y1, y2 = start.y + HEIGHT / 2, end.y + HEIGHT / 2
    if start.x == end.x:
        aside = 0 if not is_mutual else 7 if y1 < y2 else -7
        inward = aside if y1 < y2 else -aside
        side, reach = start.x + WIDTH, start.x + WIDTH + 10 + abs(y2 - y1) / 2.2 - aside * 2.2
        return (side, y1 + inward), (reach, y1 + inward), (reach, y2 - inward), (side + 2, y2 - inward)
    if start.x - end.x > _COLUMN:  # It passes under the columns between.
        x1, x2, y1, y2 = start.x + WIDTH / 2, end.x + WIDTH / 2, start.y + HEIGHT, end.y + HEIGHT
        return (x1, y1), (x1, max(y1, y2) + _BEND), (x2, max(y1, y2) + _BEND), (x2, y2 + 2)
    x1, x2, aside = (start.x + WIDTH, end.x - 2, -9) if start.x < end.x else (start.x, end.x + WIDTH + 2, 9)
    y1, y2 = y1 + aside * is_mutual, y2 + aside * is_mutual
    return (x1, y1), ((x1 + x2) / 2, y1), ((x1 + x2) / 2, y2), (x2, y2)


def _points(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
