"""Messages and plain values as versioned msgpack.

Bytes never name code to import. They can build Remit's messages, a fixed list of standard types, and only those
classes of yours that the caller's `resolve` hands over. Any other model comes back as a dict of its fields.
"""

import dataclasses
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

import msgpack
from pydantic import AnyUrl, BaseModel

from remit.protocol import budget, events, messages, roles
from remit.protocol.base import Message
from remit.protocol.errors import CodecError

VERSION = 1
MAX_BYTES = 256 * 1024 * 1024

Resolve = Callable[[str], type | None]

# A value with no msgpack type of its own is an array that starts with this marker, then a tag.
_MARKER = msgpack.ExtType(0, b"")
_MESSAGES: dict[str, type[Message]] = {
    name: cls
    for module in (budget, events, messages, roles)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and issubclass(cls, Message)
}
# Tag: the type, how to take it apart, how to build it. A subclass comes before its base.
_STANDARD: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "int": (int, hex, lambda digits: int(digits, 16)),
    "float": (float, float, float),
    "str": (str, str.__str__, str),
    "list": (list, list, list),
    "dict": (dict, dict, dict),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (Path, str, Path),
    "url": (AnyUrl, str, AnyUrl),
}


def encode(value: Any) -> bytes:
    """One version byte, then msgpack."""
    try:
        packer = msgpack.Packer(default=_take_apart, strict_types=True, unicode_errors="surrogatepass", buf_size=512)
        body: bytes = packer.pack(value)
    except CodecError:
        raise
    except (ValueError, RecursionError) as error:
        raise CodecError(f"this value cannot be stored: {error}") from error
    _check_size(body)
    return bytes((VERSION,)) + body


def decode(data: bytes, resolve: Resolve | None = None) -> Any:
    """The value that `encode` was given. `resolve` maps a `class_name` to the class, where that is wanted back."""
    _check_size(data)
    if not data:
        raise CodecError("truncated message: there are no bytes")
    if data[0] > VERSION:
        raise CodecError(
            f"newer version: these bytes are format {data[0]}, and this Remit reads {VERSION}. Upgrade it."
        )
    if data[0] != VERSION:
        raise CodecError("malformed message: these bytes were not written by Remit")

    def build(items: list[Any]) -> Any:
        return _build(*items[1:], resolve=resolve) if items and items[0] == _MARKER else items

    try:
        body = memoryview(data)[1:]
        return msgpack.unpackb(body, list_hook=build, strict_map_key=False, unicode_errors="surrogatepass")
    except CodecError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        cut = "incomplete input" in str(error) or "exceeds max" in str(error)
        raise CodecError(f"{'truncated' if cut else 'malformed'} message: {error or type(error).__name__}") from error


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_storable_class(cls: type) -> bool:
    return issubclass(cls, BaseModel | Enum) or dataclasses.is_dataclass(cls) or _is_named_tuple(cls)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _check_size(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise CodecError(f"oversized message: {len(data):,} bytes, over the limit of {MAX_BYTES:,}. Pass a reference.")


def _take_apart(value: Any) -> list[Any]:
    cls = type(value)
    if cls is tuple:
        return [_MARKER, "tuple", list(value)]
    if _MESSAGES.get(cls.__name__) is cls:
        given = value.model_fields_set
        return [_MARKER, cls.__name__, {name: field for name, field in vars(value).items() if name in given}]
    if is_storable_class(cls):
        return [_MARKER, "class", _fields_of(value), class_name(cls)]
    for tag, (standard, take_apart, _) in _STANDARD.items():
        if isinstance(value, standard):
            return [_MARKER, tag, take_apart(value)]
    raise CodecError(f"a {cls.__qualname__} cannot be stored. Use plain data, a pydantic model or a dataclass.")


def _fields_of(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    names = value._fields if _is_named_tuple(type(value)) else [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names}


def _build(tag: str, data: Any, name: str = "", *, resolve: Resolve | None) -> Any:
    if tag in _STANDARD:
        return _STANDARD[tag][2](data)
    if tag != "class":
        return _MESSAGES[tag].model_validate(data)
    cls: Any = resolve(name) if resolve else None
    if cls is None or not is_storable_class(cls):
        return data
    if issubclass(cls, Enum):
        return cls(data)
    if _is_named_tuple(cls):
        return cls(**data)
    # The fields were valid when stored. Running validators or __init__ again could change them.
    if issubclass(cls, BaseModel):
        return cls.model_construct(**data)
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(instance, field.name, data[field.name])
    return instance
