"""How one actor's text is placed in another's prompt without being able to pose as anyone else."""

import json
import re
from functools import lru_cache, partial
from typing import Any

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from remit.protocol.messages import Contract

_FRAME_TAG = re.compile(r"<(?=[\s/]*remit:)", re.IGNORECASE)
_ESCAPED_TAG = re.compile(r"&(?=(?:amp;)*lt;[\s/]*remit:)", re.IGNORECASE)
_FRAME = re.compile(r'<remit:note kind="[^"]*" from="([^"]*)">\n(.*?)\n</remit:note>(?:\n\n|\Z)', re.DOTALL)
_MADE_INERT = re.compile(r"&lt;(?=[\s/]*remit:)|&amp;(?=(?:amp;)*lt;[\s/]*remit:)", re.IGNORECASE)


def as_text(value: Any) -> str:
    """Text as it is; anything else as JSON."""
    return value if isinstance(value, str) else as_json(value).decode()


def as_json(value: Any) -> bytes:
    try:
        return to_json(value, fallback=str, bytes_mode="base64")
    except PydanticSerializationError:
        # Pydantic refuses half of a surrogate pair, as in a file name that is not UTF-8. JSON can escape one.
        return json.dumps(value, default=partial(to_jsonable_python, fallback=str, bytes_mode="base64")).encode()


def inert(text: str) -> str:
    """The same text, except that nothing in it opens or closes a frame."""
    if "&" in text:
        # Framed text may be passed on again, and a forged frame must then still differ from a real one.
        text = _ESCAPED_TAG.sub("&amp;", text)
    return _FRAME_TAG.sub("&lt;", text) if "<" in text else text


def frame(kind: str, source: str, text: str) -> str:
    return f"{_opening(kind, source)}\n{inert(text)}\n</remit:note>"


def unframed(text: str) -> list[tuple[str, str]]:
    """The source and text of each frame, for a person to read. Empty unless `text` is frames and nothing else."""
    from html import unescape

    parts, position = [], 0
    while found := _FRAME.match(text, position):
        parts.append((unescape(found[1]), _MADE_INERT.sub(lambda tag: unescape(tag[0]), found[2])))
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
    parts = [frame(note.kind, note.source, note.text) for note in contract.context]
    for ref in contract.artifacts:
        parts.append(frame("artifact", ref.author, f"id {ref.id} ({ref.kind}): {ref.summary}"))
    parts.append(inert(contract.goal))
    if contract.acceptance:
        parts.append(frame("acceptance criteria", contract.sender, "\n".join(f"- {c}" for c in contract.acceptance)))
    return "\n\n".join(parts)
