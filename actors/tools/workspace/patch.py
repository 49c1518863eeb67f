"""The `*** Begin Patch` format that coding models are trained on: parsing it, and applying its hunks to text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from remit.actors.tools.base import ToolError
from remit.actors.tools.workspace.text import BOM, newline_of, split_lines

MAX_LINES = 1_000_000

_HEADER = re.compile(r"\*\*\* (Add|Update|Delete) File: *(\S.*)")
_MOVE = "*** Move to:"
# Models often get white space wrong. Exact matches are tried first.
_COMPARISONS: tuple[Callable[[str], str], ...] = (lambda line: line.rstrip("\r\n"), str.rstrip, str.strip)


@dataclass
class Hunk:
    anchors: list[str] = field(default_factory=list)  # The text after each `@@`: lines that come before the hunk.
    lines: list[tuple[str, str]] = field(default_factory=list)  # A space, `-` or `+`, and the text.
    at_end: bool = False


@dataclass
class Change:
    action: str
    path: str
    move_to: str | None = None
    hunks: list[Hunk] = field(default_factory=list)


def parse(patch: str) -> list[Change]:
    lines = patch.strip().replace("\r\n", "\n").split("\n")
    if len(lines) < 3 or lines[0].strip() != "*** Begin Patch" or lines[-1].strip() != "*** End Patch":
        raise ToolError("A patch starts with the line '*** Begin Patch', has a change, and ends with '*** End Patch'.")
    sections: list[tuple[Change, list[tuple[int, str]]]] = []
    for number, line in enumerate(lines[1:-1], 2):
        if header := _HEADER.fullmatch(line):
            sections.append((Change(header[1], header[2].rstrip()), []))
        elif sections:
            sections[-1][1].append((number, line))
        elif line.strip():
            raise _unexpected(number, "'*** Add File: PATH', '*** Update File: PATH' or '*** Delete File: PATH'")
    if not sections:
        raise ToolError("The patch has no change in it.")
    for change, body in sections:
        while body and not body[-1][1]:
            body.pop()
        for number, line in body:
            _take_line(change, number, line)
        if change.action == "Update" and not (change.move_to or any(hunk.lines for hunk in change.hunks)):
            raise ToolError(f"The update of {change.path} has no lines.")
    return [change for change, _ in sections]


def _take_line(change: Change, number: int, line: str) -> None:
    hunks = change.hunks
    if change.action == "Delete":
        raise _unexpected(number, "the next file, since a deletion has no lines")
    if change.action == "Add" and line[:1] not in ("+", ""):
        raise _unexpected(number, "'+' before each line of a new file")
    if line.startswith(_MOVE) and not hunks:
        change.move_to = line.removeprefix(_MOVE).strip()
        return
    if not hunks or (line.startswith("@@") and hunks[-1].lines):
        hunks.append(Hunk())
    if line.startswith("@@"):
        if anchor := re.sub(r"^@@( -[\d,]+ \+[\d,]+ @@)?", "", line).strip():
            hunks[-1].anchors.append(anchor)
    elif line.rstrip() == "*** End of File":
        hunks[-1].at_end = True
    elif line[:1] in (" ", "-", "+", ""):
        hunks[-1].lines.append((line[:1] or " ", line[1:]))
    else:
        raise _unexpected(number, "a line that starts with a space, '-', '+' or '@@'")


def _unexpected(number: int, expected: str) -> ToolError:
    return ToolError(f"Line {number} of the patch: expected {expected}. Nothing was changed.")


def added_text(change: Change) -> str:
    return "".join(f"{text}\n" for hunk in change.hunks for _, text in hunk.lines)


def updated_text(text: str, change: Change) -> str:
    """`text` with the hunks applied. Unchanged lines keep their white space, even where the patch has it wrong."""
    newline, mark = newline_of(text), BOM if text.startswith(BOM) else ""
    lines = split_lines(text.removeprefix(BOM))
    if unterminated := bool(lines) and not lines[-1].endswith(("\n", "\r")):
        lines[-1] += newline
    finder, done = _Finder(lines, change.path), 0
    result: list[str] = []
    for hunk in change.hunks:
        start = finder.place(hunk, done)
        result += lines[done:start]
        done = start
        for sign, line in hunk.lines:
            if sign != "-":
                result.append(line + newline if sign == "+" else lines[done])
            done += sign != "+"
    result += lines[done:]
    if unterminated and result:
        result[-1] = result[-1].rstrip("\r\n")
    return mark + "".join(result)


class _Finder:
    """Finds where a hunk's lines are in a file.

    Each distinct line is given a character of its own. The file then becomes a string, which `str.find` searches fast.
    """

    def __init__(self, lines: list[str], path: str) -> None:
        if len(lines) > MAX_LINES:
            raise ToolError(f"{path} is over the limit of {MAX_LINES:,} lines for a patch. Use edit_file.")
        self._lines, self._path = lines, path
        self._views: dict[Callable[[str], str], tuple[dict[str, str], str]] = {}

    def place(self, hunk: Hunk, start: int) -> int:
        """The index of the hunk's first line, at or after `start`."""
        old = [line for sign, line in hunk.lines if sign != "+"]
        after = start
        for anchor in hunk.anchors:
            start = self._find_anchor(anchor, after)
            after = start + 1
        if not old:
            return after if hunk.anchors and not hunk.at_end else len(self._lines)
        return self._find(old, max(start, len(self._lines) - len(old)) if hunk.at_end else start)

    def _find_anchor(self, anchor: str, start: int) -> int:
        """A whole line if there is one; else the start of a line, as in `@@ def parse`."""
        try:
            return self._find([anchor], start, _COMPARISONS[-1:])
        except ToolError:
            for index in range(start, len(self._lines)):
                if self._lines[index].lstrip().startswith(anchor):
                    return index
            raise

    def _find(self, wanted: list[str], start: int, ways: tuple[Callable[[str], str], ...] = _COMPARISONS) -> int:
        for compared in ways:
            if compared not in self._views:
                codes: dict[str, str] = {}
                view = "".join(codes.setdefault(compared(line), chr(len(codes) + 1)) for line in self._lines)
                self._views[compared] = codes, view
            codes, view = self._views[compared]
            if (found := view.find("".join(codes.get(compared(line), "\0") for line in wanted), start)) >= 0:
                return found
        shown = "\n".join(wanted[:10])
        raise ToolError(
            f"Nothing was changed, since {self._path} does not have these lines from line {start + 1} on. "
            f"Read it again, and give hunks in the order of the file.\n{shown}"
        )
