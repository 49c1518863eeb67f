"""Values in a form that is the same in every process, for fingerprints.

Plain data counts by value, whatever the order of a dict or set. So do the fields of models and dataclasses, objects
that define equality, and objects that hold nothing but public scalars. Anything else, such as a client or a connection,
has no such form and is left out.
"""

import zlib
from collections.abc import Callable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgpack
from pydantic import AnyUrl, BaseModel

from remit.protocol.objects import declared_fields, is_storable_class

MARK_BYTES = 2
_PLAIN = frozenset({str, bytes, float, bool, type(None)})
_SUBCLASSED: Any = ((str, str.__str__), (float, float), (bytes, bytes))
_KNOWN_BY_TEXT = (int, date, time, timedelta, Decimal, PurePath, AnyUrl)
_SCALARS: Any = (*_PLAIN, *_KNOWN_BY_TEXT, Enum, UUID)


@lru_cache(maxsize=4096)
def _mark(class_name: str, field: str) -> bytes:
    return zlib.crc32(f"{class_name}.{field}".encode()).to_bytes(4)[:MARK_BYTES]


class CanonicalForm:
    """`marks` gains one for each field that is met. If `known` marks are given, a field that is not
    among them is left out while it has its default.
    """

    def __init__(self, known: set[bytes] | None) -> None:
        self._known = known
        self.marks: set[bytes] = set()
        self._enclosing: set[int] = set()
        self._packed: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="surrogatepass", buf_size=512).pack

    def bytes_of(self, value: Any) -> bytes:
        return self._packed(self._of(value))

    def _of(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is list and _PLAIN.issuperset(map(type, value)):
            return value
        if id(value) in self._enclosing:
            return None  # It holds itself.
        self._enclosing.add(id(value))
        try:
            return self._of_compound(value)
        finally:
            self._enclosing.remove(id(value))

    def _of_compound(self, value: Any) -> Any:
        if type(value) not in (list, dict):
            if isinstance(value, Enum):
                return self._of(value.value)
            for base, exactly in _SUBCLASSED:
                if isinstance(value, base):
                    return exactly(value)
            if is_storable_class(type(value)):
                # The same as a dict, which is how a stored object comes back when its class is not loaded.
                value = self._fields(value)
        if isinstance(value, (list, tuple)):
            return [self._of(item) for item in value]
        if isinstance(value, dict):
            return {"dict": sorted([self._packed([self._of(key), self._of(item)]) for key, item in value.items()])}
        if isinstance(value, Set):
            return {"set": sorted(map(self.bytes_of, value))}
        if isinstance(value, _KNOWN_BY_TEXT):
            return {"text": hex(value) if isinstance(value, int) else str(value)}
        return self._of_other(value)

    def _of_other(self, value: Any) -> Any:
        # A secret may be rotated, and nothing that is derived from one belongs in the journal.
        if callable(value) or hasattr(value, "get_secret_value"):
            return None
        if not any("__eq__" in vars(base) for base in type(value).__mro__[:-1]):
            attributes = getattr(value, "__dict__", {})
            is_data = all(name[0] != "_" and isinstance(item, _SCALARS) for name, item in attributes.items())
            return self._of(attributes) if attributes and is_data else None
        if isinstance(value, Mapping):
            return self._of(dict(value))
        try:
            _, *state = value.__reduce_ex__(2)  # What pickle would keep of it. Nothing is pickled.
        except Exception:
            return None
        return self._of([list(part) if hasattr(part, "__next__") else part for part in state])

    def _fields(self, value: Any) -> dict[str, Any]:
        cls = value.__class__
        # A dataclass may leave a field unset until it is needed.
        fields = {name: getattr(value, name, None) for name in declared_fields(cls)}
        fields |= (value.model_extra or {}) if isinstance(value, BaseModel) else {}
        kept = dict(fields)
        for name, field in declared_fields(cls).items():
            self.marks.add(mark := _mark(cls.__name__, name))
            is_new = self._known is not None and mark not in self._known
            if is_new and field.default is not None and self._of(field.default(fields)) == self._of(fields[name]):
                del kept[name]
        return kept
