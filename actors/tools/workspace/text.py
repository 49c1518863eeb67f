"""Text as a model sees and edits it. Models write `\\n`; a file keeps its own line ends and byte-order mark."""

import io
import re

from remit.actors.tools.base import ToolError

BOM = "\ufeff"
PAGE_LINES = 2000
PAGE_CHARACTERS = 30_000


def split_lines(text: str) -> list[str]:
    """The lines, each with its line end. Unlike in `str.splitlines`, a form feed or the like does not end a line."""
    return io.StringIO(text, newline="").readlines()


def newline_of(text: str) -> str:
    pairs = text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    return max(counts, key=counts.__getitem__)


def plain(text: str) -> str:
    return text.removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")


def page(text: str, line: int, limit: int) -> str:
    """Some lines of a file, with a note on how to go on if there are more."""
    lines = split_lines(plain(text))
    if not lines:
        return "[The file is empty.]"
    if line > len(lines):
        raise ToolError(f"There is no line {line}: the file has {len(lines)}.")
    shown, room = [], PAGE_CHARACTERS
    for each in lines[line - 1 : line - 1 + limit]:
        if (room := room - len(each)) < 0:
            break
        shown.append(each)
    if not shown:
        long = lines[line - 1]
        shown.append(f"{long[:PAGE_CHARACTERS]}\n[Line {line} is cut here; it has {len(long):,} characters.]\n")
    if (last := line + len(shown) - 1) < len(lines):
        shown.append(f"[Lines {line}-{last} of {len(lines)}. Go on with line={last + 1}.]")
    return "".join(shown)


def in_style_of(old: str, new: str) -> str:
    """`new` with the line ends and byte-order mark of `old`. If `new` has a carriage return, it keeps its own ends."""
    if "\r" not in new:
        new = new.replace("\n", newline_of(old))
    return BOM + new.removeprefix(BOM) if old.startswith(BOM) else new


def replaced(text: str, old: str, new: str, every: bool, max_characters: int) -> tuple[str, int]:
    """The edited text and the number of replacements. All around them stays as it was, byte for byte."""
    old, new, seen = plain(old), plain(new), plain(text)
    if not old or old == new:
        raise ToolError(
            "old_string must not be empty or the same as new_string. To create a file, use write_text_file."
        )
    if (first := seen.find(old)) < 0:
        raise ToolError(
            "old_string is not in the file. Read the file again and copy the text exactly, spaces included."
        )
    count = seen.count(old)
    if not every and seen.find(old, first + 1) >= 0:
        raise ToolError(f"old_string occurs {max(count, 2)} times. Add the lines around it, or set replace_all.")
    if len(text) + count * (len(new) - len(old)) > max_characters:
        raise ToolError(f"The file would grow over the limit of {max_characters:,} bytes.")
    new = new.replace("\n", newline_of(text))
    # Walk the stored text beside the plain one, taking each line end as it is stored.
    ends = iter(re.findall(r"\r\n|\r|\n", text))
    kept, old_lines = [], old.count("\n")
    for between in seen.split(old):
        *whole, rest = between.split("\n")
        kept.append("".join(line + next(ends) for line in whole) + rest)
        for _ in range(old_lines):
            next(ends, None)
    return (BOM if text.startswith(BOM) else "") + new.join(kept), count
