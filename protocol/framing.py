"""How one actor's text is placed in another's prompt without being able to pose as anyone else."""

import re
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from remit.protocol.infinities import restored, source_with_infinities
from remit.protocol.messages import Contract

# Said round the notes that come with a handoff. Measure a change with benchmarks/handoff_wording.py.
BEFORE_NOTES = "This conversation is now yours. These notes are background, for you alone:"
AFTER_NOTES = "The notes end here. Respond directly to the sender of this message:"

# Most texts need none of these patterns, so each is compiled when it is first used.
_FRAME_TAG = r"(?i)<(?=[\s/]*remit:)"
_ESCAPED_TAG = r"(?i)&(?=(?:amp;)*lt;[\s/]*remit:)"
_FRAME = r'(?s)<remit:note kind="[^"]*" from="([^"]*)">\n(.*?)\n</remit:note>(?:\n\n|\Z)'
_MADE_INERT = r"(?i)&lt;(?=[\s/]*remit:)|&amp;(?=(?:amp;)*lt;[\s/]*remit:)"
# A tag may be cut short, or have its quotes escaped inside JSON.
_ECHOED_TAG = r'(?i)</?remit:(?:note|instruction)(?:[^<>\n]{0,400}>\n?|(?: \w+=(?:\\?"[^"<>\n]*"?)?)*)'
_OPEN_TAG = r"</?remit:(?:note|instruction)[^<>\n]*>?"
_TIME = rb'"(?:\d{4}-\d\d-\d\dT|-?P[\dT])'
_compiled = cache(re.compile)
_TAG_STARTS = ("<remit:note", "</remit:note", "<remit:instruction", "</remit:instruction")
_MOST_HELD = 1_000


def as_text(value: Any) -> str:
    """Text as it is; anything else as JSON. Raises `NoJsonForm`."""
    return value if isinstance(value, str) else as_json(value).decode()


def as_json(value: Any) -> bytes:
    """The whole value. Raises `NoJsonForm` if a part of it has none."""
    if type(value) not in (dict, list) and isinstance(value, Iterator):
        value = list(value)  # It may have to be read twice.
    try:
        written = to_json(value, bytes_mode="base64", inf_nan_mode="strings")
        # Pydantic takes the times of pandas for Python's own, and cuts their nanoseconds off.
        if "pandas" not in sys.modules or not _compiled(_TIME).search(written):
            return _with_infinities(written, value) if written.find(b"null") >= 0 else written
    except PydanticSerializationError:
        pass
    from remit.protocol.plain import plain

    data = plain(value)
    try:
        return to_json(data)
    except PydanticSerializationError:
        import json

        # Pydantic refuses half of a surrogate pair, as in a file name that is not UTF-8. JSON can escape one.
        return json.dumps(data).encode()


def _with_infinities(written: bytes, value: Any) -> bytes:
    source = source_with_infinities(value)
    return written if source is None else to_json(restored(from_json(written), source), inf_nan_mode="strings")


def inert(text: str) -> str:
    """The same text, except that nothing in it opens or closes a frame."""
    if "&" in text:
        # Framed text may be passed on again, and a forged frame must then still differ from a real one.
        text = _compiled(_ESCAPED_TAG).sub("&amp;", text)
    return _compiled(_FRAME_TAG).sub("&lt;", text) if "<" in text else text


def frame(kind: str, source: str, text: str) -> str:
    """Wraps `text` in a tag that tells a model its kind and source. The text cannot close the tag."""
    return f"{_opening(kind, source)}\n{inert(text)}\n</remit:note>"


def unframed(text: str) -> list[tuple[str, str]]:
    """The source and text of each frame, for a person to read. Empty unless `text` is frames and nothing else."""
    from html import unescape

    parts, position = [], 0
    while found := _compiled(_FRAME).match(text, position):
        parts.append((unescape(found[1]), _compiled(_MADE_INERT).sub(lambda tag: unescape(tag[0]), found[2])))
        position = found.end()
    return parts if position == len(text) else []


@lru_cache(maxsize=4096)
def _opening(kind: str, source: str) -> str:
    from html import escape  # Its table of entities takes a millisecond to load.

    return f'<remit:note kind="{escape(kind)}" from="{escape(source)}">'


def prompt(contract: Contract) -> str:
    """A contract as a user message. With nothing to add, that is the goal."""
    if not (contract.context or contract.artifacts or contract.acceptance):
        return inert(contract.goal)
    parts, is_handed_over = [], False
    for note in contract.context:
        parts.append(frame(note.kind, note.source, note.text))
        is_handed_over |= note.kind == "handoff"
    for ref in contract.artifacts:
        parts.append(frame("artifact", ref.author, f"id {ref.id} ({ref.kind}): {ref.summary}"))
    if is_handed_over:
        parts = [BEFORE_NOTES, *parts, AFTER_NOTES]
    parts.append(inert(contract.goal))
    if contract.acceptance:
        parts.append(frame("acceptance criteria", contract.sender, "\n".join(f"- {c}" for c in contract.acceptance)))
    return "\n\n".join(parts)


def without_markup(text: str) -> str:
    """A model's text without the frame tags that it echoed. What stood between them stays."""
    # Taking one out may join the halves of another.
    while "<" in text and (shorter := _compiled(_ECHOED_TAG).sub("", text)) != text:
        text = shorter
    return text


class MarkupFilter:
    """`without_markup` for text that comes in pieces. It holds back only what may yet turn out to be a tag."""

    held = ""

    def send(self, text: str) -> None:
        raise NotImplementedError

    def take(self, piece: str) -> None:
        if not self.held and "<" not in piece:
            return self.send(piece)
        text = self.held + piece
        decided = _start_of_undecided(text)
        clean = without_markup(text[:decided])
        ready = _start_of_undecided(clean)
        self.held = clean[ready:] + text[decided:]
        if ready:
            self.send(clean[:ready])

    def end(self) -> None:
        rest, self.held = without_markup(self.held), ""
        if rest:
            self.send(rest)


def _start_of_undecided(text: str) -> int:
    end = len(text)
    while (start := text.rfind("<", 0, end)) >= 0 and len(text) - start <= _MOST_HELD:
        piece = text[start:end].lower()
        if not (any(tag.startswith(piece) for tag in _TAG_STARTS) or _compiled(_OPEN_TAG).fullmatch(piece)):
            break
        end = start
    return end
