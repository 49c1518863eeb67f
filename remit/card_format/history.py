"""fast-agent's history files, which a card names in `messages`: JSON, or text divided by lines such as `---USER`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from remit.actors.core.output import explain
from remit.actors.tools.documents import DocumentError, read_text

TURN = re.compile(r"^---(USER|ASSISTANT|RESOURCE)[ \t]*$", re.MULTILINE)


class _SavedMessage(BaseModel):
    role: str
    content: str | dict[str, Any] | list[dict[str, Any]] = []
    tool_calls: dict[str, Any] | None = None


class _Saved(BaseModel):
    messages: list[_SavedMessage]


def read_history(path: Path, warnings: list[str]) -> list[dict[str, str]]:
    """The file's turns, as `Agent(messages=)` takes them."""
    text = read_text(path)
    turns = _from_json(path, text, warnings) if path.suffix.lower() == ".json" else _from_text(path, text)
    return [{"role": role, "content": said.strip()} for role, said in turns if said.strip()]


def _from_text(path: Path, text: str) -> Iterator[tuple[str, str]]:
    role, (first, *rest) = "user", TURN.split(text)
    yield role, first
    for mark, part in zip(rest[::2], rest[1::2], strict=True):
        if mark == "RESOURCE":
            file, _, part = part.strip().partition("\n")
            yield role, read_text(path.parent / file.strip())
        else:
            role = mark.lower()
        yield role, part


def _from_json(path: Path, text: str, warnings: list[str]) -> Iterator[tuple[str, str]]:
    try:
        saved = _Saved.model_validate_json(text)
    except ValidationError as error:
        raise DocumentError(path, None, f"this is not a saved conversation: {explain(error)}") from error
    for message in saved.messages:
        content = message.content
        blocks = content if isinstance(content, list) else [content if isinstance(content, dict) else {"text": content}]
        texts = [block["text"] for block in blocks if isinstance(block.get("text"), str)]
        if message.tool_calls or len(texts) < len(blocks):
            warnings.append(f"{path}: only its text is used. Tool calls, their results and media are left out.")
        yield message.role, "\n\n".join(texts)
