"""What Remit's client and server agree on, and how values are written as parts."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from a2a.helpers import new_data_part
from a2a.types import Part, TaskState
from google.protobuf.json_format import MessageToDict

from remit import Media, as_text

EXTENSION = "urn:remit:a2a:1"
"""A card that lists it promises what docs/a2a.md says: each message id is taken once, and questions have ids."""
JSON = "application/json"
LONGEST_NAME = 200
"""That of the person for whom an answer is given."""
ASKING = (TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_AUTH_REQUIRED)
ENDED = (
    TaskState.TASK_STATE_COMPLETED,
    TaskState.TASK_STATE_FAILED,
    TaskState.TASK_STATE_CANCELED,
    TaskState.TASK_STATE_REJECTED,
)


def text_part(text: str) -> Part:
    """Half of a surrogate pair, which protobuf refuses, becomes `?`."""
    return Part(text=text.encode(errors="replace").decode())


def value_part(data: Any) -> Part:
    """Plain data. A data part has only floats, so JSON that it would change, such as a long id, goes as text."""
    if isinstance(data, str):
        return text_part(data)
    part = new_data_part(data, JSON)
    return part if data_of(part) == data else Part(text=as_text(data), media_type=JSON)


def value_in(part: Part) -> Any:
    """The data that `value_part` has written in either of its ways, or else the part's text."""
    if part.HasField("data"):
        return data_of(part)
    if part.media_type == JSON:
        with suppress(ValueError, RecursionError):
            return json.loads(part.text)
    return part.text


def file_part(file: Media) -> Part:
    return Part(raw=file.data, media_type=file.media_type, filename=file.name)


def data_of(part: Part) -> Any:
    return _with_integers(MessageToDict(part.data))


def _with_integers(data: Any) -> Any:
    """Protobuf has turned every number into a float."""
    if isinstance(data, dict):
        return {key: _with_integers(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_with_integers(value) for value in data]
    return int(data) if isinstance(data, float) and data.is_integer() and abs(data) <= 2**53 else data


def files_in(parts: Iterable[Part]) -> list[Media]:
    return [
        Media(media_type=part.media_type or "application/octet-stream", data=part.raw, name=part.filename)
        for part in parts
        if part.HasField("raw")
    ]


def words_of(part: Part) -> str:
    """A link stays a link, and is never fetched."""
    return as_text(data_of(part)) if part.HasField("data") else part.text or part.url


def words_in(parts: Iterable[Part]) -> str:
    """For the parts of a message, each of which stands alone."""
    return "\n\n".join(filter(None, map(words_of, parts)))
