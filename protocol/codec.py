"""Messages and plain values as versioned msgpack.

Bytes never name code to import. They can build Remit's messages, a fixed list of standard types, and only those
classes of yours that the caller's `resolve` hands over. Any other model comes back as a dict of its fields.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from operator import attrgetter
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
from pydantic import AnyUrl, HttpUrl

from remit.protocol import budget, events, messages, objects, roles
from remit.protocol.base import Message
from remit.protocol.errors import CodecError

VERSION = 1
_VERSION_BYTE = bytes((VERSION,))
MAX_BYTES = 256 * 1024 * 1024
LARGE = 4_096
"""From this length on, a text or bytes value is written once for a whole series of messages."""

Resolve = Callable[[str], type | None]

MESSAGES: dict[str, type[Message]] = {
    name: cls
    for module in (budget, events, messages, roles)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and issubclass(cls, Message)
}
# A value with no msgpack type of its own is an array that starts with this marker, then a tag.
_MARKER = msgpack.ExtType(0, b"")
_PACKED_MARKER = msgpack.packb(_MARKER)
# Large values are looked for only in containers this small and this shallow, so that looking stays cheap.
_SEARCHED_ITEMS, _SEARCHED_DEPTH = 16, 8
# Making a packer costs as much as using it. One that is taken from here is in no other thread's hands.
_idle_packers: list[Any] = []
_amounts_of = attrgetter(*budget.AMOUNTS)
_FACTORIES = {
    factory.__name__: factory for factory in (list, set, dict, int, float, str, bool, Decimal, Counter, deque)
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
        packer = _idle_packers.pop()
    except IndexError:
        packer = _new_packer(_take_apart)
    try:
        body: bytes = packer.pack(value)
    except CodecError:
        raise
    except (ValueError, RecursionError) as error:
        raise CodecError(f"this value cannot be stored: {error}") from error
    if (size := len(body)) > MAX_BYTES:
        raise _oversized(body)
    if size < LARGE:  # A packer keeps the largest buffer that it has needed.
        _idle_packers.append(packer)
    return _VERSION_BYTE + body


def decode(data: bytes, resolve: Resolve | None = None) -> Any:
    """The value that `encode` was given. `resolve` maps a `class_name` to the class, where that is wanted back."""
    return Decoder(resolve).decode(data)


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class LargeValues:
    """The large texts and bytes of one series of messages. Each is written once, and from then on as its number."""

    def __init__(self) -> None:
        self._numbers: dict[str | bytes, int] = {}
        self._values: dict[int, str | bytes] = {}

    def encode(self, value: Any) -> bytes:
        """Like `encode`. The bytes can be decoded only after all that were encoded here before them."""
        new: dict[str | bytes, int] = {}

        def numbered(item: Any, depth: int = 0) -> Any:
            kind = type(item)
            if kind in (str, bytes) and len(item) >= LARGE:
                if (number := self._numbers.get(item, new.get(item))) is not None:
                    return [_MARKER, "same", number]
                number = new[item] = len(self._values) + len(new)
                return [_MARKER, "large", [number, item]]
            if kind in (list, dict) and len(item) <= _SEARCHED_ITEMS and depth < _SEARCHED_DEPTH:
                if kind is list:
                    return [numbered(each, depth + 1) for each in item]
                return {key: numbered(each, depth + 1) for key, each in item.items()}
            if kind is tuple or isinstance(item, Message):
                return numbered(_take_apart(item), depth) if depth < _SEARCHED_DEPTH else item
            return item

        data = encode(numbered(value))
        for item, number in new.items():
            self.remember(number, item)
        return data

    def remember(self, number: int, value: str | bytes) -> str | bytes:
        self._numbers[value], self._values[number] = number, value
        return value

    def __getitem__(self, number: int) -> str | bytes:
        return self._values[number]


class Decoder:
    """`misfits` gains a sentence for each stored object that no longer fits its class, and so came back as a dict.

    `builders` may take over the building of some messages, by class name.
    """

    def __init__(
        self,
        resolve: Resolve | None = None,
        large: LargeValues | None = None,
        builders: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        self._resolve, self._large, self._builders = resolve, large or LargeValues(), builders or {}
        self._needs_classes = False
        self.misfits: list[str] = []

    def decode(self, data: bytes) -> Any:
        if len(data) > MAX_BYTES:
            raise _oversized(data)
        if data[:1] != _VERSION_BYTE:
            raise _not_this_version(data)
        try:
            # Without a marker no list needs a look, and to look at each takes longer than to unpack it.
            return self._with_marked_values(data) if data.find(_PACKED_MARKER) >= 0 else _unpack(data, None)
        except CodecError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
            is_short = "incomplete input" in str(error) or "exceeds max" in str(error)
            problem = "truncated" if is_short else "malformed"
            raise CodecError(f"{problem} message: {error or type(error).__name__}") from error

    def _with_marked_values(self, data: bytes) -> Any:
        try:
            return _unpack(data, self._array)
        except TypeError:
            # An object whose class is not loaded cannot come back as a dict if it was in a set, or was a key.
            self._needs_classes = True
            return _unpack(data, self._array)
        finally:
            self._needs_classes = False

    def _array(self, items: list[Any]) -> Any:
        if not items or items[0] != _MARKER:
            return items
        _, tag, data, *more = items
        if tag in _STANDARD:
            return _STANDARD[tag][2](data)
        if tag == "zoned":
            moment, zone, fold = data
            return datetime.fromisoformat(moment).replace(tzinfo=ZoneInfo(zone), fold=fold)
        if tag == "usage":
            return _usage_in_row(data)
        if tag == "large":
            return self._large.remember(*data)
        if tag == "same":
            return self._large[data]
        if tag == "class":
            return self._object(data, *more)
        return (self._builders.get(tag) or MESSAGES[tag].model_validate)(data)

    def _object(self, fields: Any, name: str, *details: Any) -> Any:
        cls = self._resolve(name) if self._resolve else None
        if cls is not None and objects.is_storable_class(cls):
            try:
                return objects.rebuild(cls, fields, *details)
            except Exception as change:  # A default factory of the class's own may raise anything.
                problem = f"a stored {cls.__qualname__} no longer fits its class: {change}"
        elif self._needs_classes:
            problem = f"the class of a stored {name} is not loaded"
        else:
            return fields
        self.misfits.append(problem)
        return objects.Misfit(fields if isinstance(fields, dict) else {"value": fields}, problem)


def _unpack(data: bytes, list_hook: Callable[[list[Any]], Any] | None) -> Any:
    return msgpack.unpackb(data[1:], list_hook=list_hook, strict_map_key=False, unicode_errors="surrogatepass")


def _new_packer(take_apart: Callable[[Any], Any]) -> Any:
    return msgpack.Packer(default=take_apart, strict_types=True, unicode_errors="surrogatepass", buf_size=512)


def _oversized(data: bytes) -> CodecError:
    return CodecError(f"oversized message: {len(data):,} bytes, over the limit of {MAX_BYTES:,}. Pass a reference.")


def _not_this_version(data: bytes) -> CodecError:
    if not data:
        return CodecError("truncated message: there are no bytes")
    if data[0] > VERSION:
        return CodecError(
            f"newer version: these bytes are format {data[0]}, and this Remit reads {VERSION}. Upgrade it."
        )
    return CodecError("malformed message: these bytes were not written by Remit")


def _take_apart(value: Any) -> list[Any]:
    cls = type(value)
    if cls is tuple:
        return [_MARKER, "tuple", list(value)]
    if cls is budget.Usage:
        return [_MARKER, "usage", _usage_as_row(value)]
    if MESSAGES.get(cls.__name__) is cls:
        given, fields = value.__pydantic_fields_set__, vars(value)
        if len(given) < len(fields):
            fields = {name: field for name, field in fields.items() if name in given}
        return [_MARKER, cls.__name__, fields]
    if objects.is_storable_class(cls):
        # Not a client, a lock, or a link back to a parent.
        plain = {name: item for name, item in objects.other_attributes(value).items() if _is_plain(item)}
        details = [plain, objects.unset_fields(value), objects.field_types(value.__class__)]
        return [_MARKER, "class", objects.fields_of(value), class_name(cls), *details]
    return _take_apart_standard(value)


def _usage_as_row(usage: budget.Usage) -> list[Any]:
    """Without the names of its fields, which an outcome would repeat for every actor."""
    by_actor = {actor: _usage_as_row(each) for actor, each in usage.by_actor.items()}
    return [by_actor, *_amounts_of(usage)]


def _usage_in_row(row: list[Any]) -> budget.Usage:
    by_actor = {actor: _usage_in_row(each) for actor, each in row[0].items()}
    return budget.Usage(by_actor=by_actor, **dict(zip(budget.AMOUNTS, row[1:], strict=True)))


def _take_apart_standard(value: Any) -> list[Any]:
    if isinstance(value, datetime) and isinstance(zone := value.tzinfo, ZoneInfo) and zone.key:
        return [_MARKER, "zoned", [value.isoformat(), zone.key, value.fold]]
    for tag, (standard, take_apart, _) in _STANDARD.items():
        if isinstance(value, standard):
            return [_MARKER, tag, take_apart(value)]
    raise CodecError(f"a {type(value).__qualname__} cannot be stored. Use plain data, a pydantic model or a dataclass.")


def _is_plain(value: Any) -> bool:
    try:
        return len(_new_packer(_take_apart_standard).pack(value)) <= MAX_BYTES
    except (ValueError, RecursionError):
        return False
