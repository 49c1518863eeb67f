"""Messages and plain values as versioned msgpack.

Bytes never name code to import. They can build Remit's messages, a fixed list of standard types, and only those
classes of yours that the caller's `resolve` hands over. Any other model comes back as a dict of its fields.
"""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
from pydantic import AnyUrl, BaseModel, HttpUrl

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
_FACTORIES = {factory.__name__: factory for factory in (list, set, dict, int, float, str)}
# Tag: the type, how to take it apart, how to build it. A subclass comes before its base.
_STANDARD: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "int": (int, hex, lambda digits: int(digits, 16)),
    "float": (float, float, float),
    "str": (str, str.__str__, str),
    "list": (list, list, list),
    "deque": (deque, lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    "counter": (Counter, dict, Counter),
    "ordered": (OrderedDict, lambda d: dict(d.items()), OrderedDict),
    "defaultdict": (
        defaultdict,
        lambda d: [getattr(d.default_factory, "__name__", None), dict(d)],
        lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1]),
    ),
    "dict": (dict, dict, dict),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (Path, str, Path),
    "http": (HttpUrl, str, HttpUrl),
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
        return [_MARKER, "class", _fields_of(value), class_name(cls), *_hidden_state(value)]
    return _take_apart_standard(value)


def _take_apart_standard(value: Any) -> list[Any]:
    if isinstance(value, datetime) and isinstance(zone := value.tzinfo, ZoneInfo) and zone.key:
        return [_MARKER, "zoned", [value.isoformat(), zone.key, value.fold]]
    for tag, (standard, take_apart, _) in _STANDARD.items():
        if isinstance(value, standard):
            return [_MARKER, tag, take_apart(value)]
    raise CodecError(f"a {type(value).__qualname__} cannot be stored. Use plain data, a pydantic model or a dataclass.")


def _fields_of(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    names = value._fields if _is_named_tuple(type(value)) else [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names}


def _hidden_state(value: Any) -> list[Any]:
    """[plain attributes that are not fields, the names of fields that were left unset], or [] if there are none."""
    if isinstance(value, BaseModel):
        others = value.__pydantic_private__ or {}
        unset = [name for name in type(value).model_fields if name not in value.model_fields_set]
    elif dataclasses.is_dataclass(value) and not isinstance(value, Enum):
        fields, unset = value.__dataclass_fields__, []
        others = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
    else:
        return []
    return [{name: item for name, item in others.items() if _is_plain(item)}, unset] if others or unset else []


def _is_plain(value: Any) -> bool:
    """Not so a client, a lock, or a link back to a parent."""
    try:
        msgpack.packb(value, default=_take_apart_standard, strict_types=True)
    except (CodecError, ValueError, RecursionError):
        return False
    return True


def _build(tag: str, data: Any, name: str = "", others: Any = (), unset: Any = (), *, resolve: Resolve | None) -> Any:
    if tag == "zoned":
        return datetime.fromisoformat(data[0]).replace(tzinfo=ZoneInfo(data[1]), fold=data[2])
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
        return _build_model(cls, data, dict(others), unset)
    instance = object.__new__(cls)
    getattr(instance, "__dict__", {}).update(others)
    for field in dataclasses.fields(cls):
        object.__setattr__(instance, field.name, data[field.name])
    return instance


def _build_model(cls: type[BaseModel], data: dict[str, Any], private: dict[str, Any], unset: list[str]) -> BaseModel:
    """Not `model_construct`, which takes a field's name for another's alias, and always runs `model_post_init`."""
    fields = {
        name: data[name] if name in data else field.get_default(call_default_factory=True, validated_data=data)
        for name, field in cls.model_fields.items()
        if name in data or not field.is_required()
    }
    extra = {k: v for k, v in data.items() if k not in fields} if cls.model_config.get("extra") == "allow" else None
    given = (data.keys() & fields | (extra or {}).keys()).difference(unset)
    instance = object.__new__(cls)
    instance.__setstate__({"__dict__": dict(fields), "__pydantic_fields_set__": given, "__pydantic_extra__": extra})
    if not cls.__pydantic_root_model__:
        object.__setattr__(instance, "__pydantic_private__", None)
    if cls.__private_attributes__.keys() - private.keys():
        instance.model_post_init(None)  # Makes those that could not be stored.
        vars(instance).update(fields)
    if private:
        object.__setattr__(instance, "__pydantic_private__", (instance.__pydantic_private__ or {}) | private)
    return instance
