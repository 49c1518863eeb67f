"""Markdown that arrives in pieces. Each block is parsed and printed once, so time is linear in the length."""

import re
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, TableElement
from rich.segment import Segment, SegmentLines

from remit.text import harmless

# A longer block is printed in parts, which bounds the cost of parsing one and of showing its unfinished end.
MAX_BLOCK = 4_000

_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_TABLE_RULE = re.compile(r"(?=.*\|)[\s|:]*-[\s|:-]*")
# With these rules on, tags and link definitions would vanish, and `&#13;` or `<a:%1b>` would become control codes.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["entity", "autolink", "reference"])


class _FoldedTable(TableElement):
    """rich would cut a long word in a cell short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"
            yield table


class Block(Markdown):
    """Links show their address, lines break where the author broke them, and no blank lines surround it."""

    elements: ClassVar = Markdown.elements | {"table_open": _FoldedTable}

    def __init__(self, text: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = _PARSER.parse(harmless(text))
        for token in self.parsed:
            for child in token.children or ():
                child.type = "hardbreak" if child.type == "softbreak" else child.type

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parts = super().__rich_console__(console, options)
        segments = (
            s for part in parts for s in ([part] if isinstance(part, Segment) else console.render(part, options))
        )
        lines = list(Segment.split_lines(segments))
        filled = [index for index, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
        yield SegmentLines(lines[filled[0] : filled[-1] + 1] if filled else [], new_lines=True)


class Blocks:
    """Cuts streamed Markdown into pieces that can be rendered on their own."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0
        self._partial = ""
        self._fence = ""
        self._opening = ""

    @property
    def pending(self) -> str:
        """What has arrived and is in no block yet."""
        return "".join(self._lines) + self._partial

    def feed(self, text: str) -> Iterator[str]:
        """The blocks that `text` completes."""
        for start in range(0, len(text), MAX_BLOCK):
            *lines, self._partial = (self._partial + text[start : start + MAX_BLOCK]).split("\n")
            if len(self._partial) > MAX_BLOCK:
                cut = self._partial.rfind(" ", MAX_BLOCK // 2) + 1 or len(self._partial)
                lines.append(self._partial[:cut])
                self._partial = self._partial[cut:]
            for line in lines:
                yield from self._take(line)

    def close(self) -> Iterator[str]:
        if self._partial:
            yield from self._take(self._partial)
        self._partial = ""
        yield from self._flush()

    def _take(self, line: str) -> Iterator[str]:
        lines = self._lines
        closes = bool(self._fence) and line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0])
        # An indented line after a blank one still belongs to the list item above.
        if not self._fence and lines and not lines[-1].strip() and line[:1].strip():
            yield from self._flush()
        elif self._size > MAX_BLOCK and not closes:
            is_table = len(lines) > 1 and _TABLE_RULE.fullmatch(lines[1])
            head = [self._opening] if self._fence else lines[:2] if is_table and len(lines[0]) < MAX_BLOCK // 4 else []
            yield from self._flush()
            self._lines += head
        if closes:
            self._fence = ""
        elif not self._fence and (opened := _FENCE.match(line)):
            self._fence, self._opening = opened[1], f"{line[:200]}\n"
        self._lines.append(f"{line}\n")
        self._size += len(line) + 1

    def _flush(self) -> Iterator[str]:
        block, self._lines, self._size = "".join(self._lines), [], 0
        if block.strip():
            yield block
