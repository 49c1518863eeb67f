"""Text from users, models and tools, made fit for a terminal."""

import re
from typing import Any

from remit import as_text
from remit.extending import unframed

# Control characters other than tab and line feed, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """`text` with whatever a terminal would obey spelt out, as in `\\x1b[2J`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 100) -> str:
    """The start of `text`, harmless and on one line."""
    line = harmless(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else f"{line[: width - 1]}…"


def fenced(text: str) -> str:
    """A Markdown code block whose fence is longer than any run of backticks in `text`, which so cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def answers(output: Any, levels: int = 10) -> list[tuple[str, str]]:
    """Who said what in an output that joins several answers, as a `Parallel`'s does. Any other has one, with no name.

    An inner name comes after the outer one, so that no actor can pose as its neighbour.
    """
    text = as_text(output)
    if not (levels and (parts := unframed(text))):
        return [("", text)]
    return [(f"{name}/{inner}".rstrip("/"), said) for name, part in parts for inner, said in answers(part, levels - 1)]


def readable(output: Any) -> str:
    return "\n\n".join(f"## {name}\n\n{said}" if name else said for name, said in answers(output))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def for_the_command_line(error: str) -> str:
    """With its advice in terms of the command's options."""
    advice = "Pass --deps FILE.py:NAME, a function that makes them."
    return error.replace("Pass deps= again, or System(deps=factory).", advice)
