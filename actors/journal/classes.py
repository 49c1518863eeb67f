"""Finds the class of a stored value among those that this process has already loaded. It never imports."""

import dataclasses
import sys
import sysconfig
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel

from remit.protocol.codec import class_name
from remit.protocol.objects import is_storable_class

_LEAVES = frozenset({str, bytes, int, float, bool, type(None)})
# By class name: the class last encoded, and the newest definition of that name at the time.
_encoded: WeakValueDictionary[str, type] = WeakValueDictionary()
_newest_then: WeakValueDictionary[str, type] = WeakValueDictionary()


def remember(value: Any) -> None:
    """Note the classes in a value that was just encoded, since a name alone may fit several."""
    pending = [value]
    while pending:
        item = pending.pop()
        cls = type(item)
        if cls in _LEAVES:
            continue
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, (list, tuple, set, frozenset)):
            pending += item
        elif isinstance(item, BaseModel):
            pending += vars(item).values()
        elif dataclasses.is_dataclass(item):
            pending += (getattr(item, field.name) for field in dataclasses.fields(item))
        if cls is not dict and cls is not list and _encoded.get(name := class_name(cls)) is not cls:
            _encoded[name], _newest_then[name] = cls, _newest_beside(cls)


class Resolver:
    """Maps stored class names to classes for one reading. Of namesakes, the one last defined or encoded wins."""

    def __init__(self) -> None:
        self._found: dict[str, type | None] = {}

    def __call__(self, name: str) -> type | None:
        if name not in self._found:
            self._found[name] = _in_use(name) or _in_module(name) or self._anywhere(name)
        return self._found[name]

    def _anywhere(self, name: str) -> type | None:
        qualname = name.partition(":")[2]
        namesakes = {class_name(c): c for c in self._loaded if c.__qualname__ == qualname and is_storable_class(c)}
        if name in namesakes:
            return namesakes[name]
        # A script is `__main__` in one process and a module in the next. A library's namesake is a coincidence.
        own = [cls for cls in namesakes.values() if not _from_library(cls)]
        return own[0] if len(own) == 1 else None

    @cached_property
    def _loaded(self) -> Iterable[type]:
        """Every class; among those of one base, the oldest first."""
        found: dict[int, type] = {}
        level: list[type] = [object]
        while level:
            fresh = {id(cls): cls for base in level for cls in _subclasses(base) if id(cls) not in found}
            found |= fresh
            level = list(fresh.values())
        return found.values()


def _in_use(name: str) -> type | None:
    if (cls := _encoded.get(name)) is None:
        return None
    if (newest := _newest_beside(cls)) is _newest_then.get(name):
        return cls
    _encoded[name] = _newest_then[name] = newest
    return newest


def _newest_beside(cls: type) -> type:
    name = class_name(cls)
    siblings = reversed(_subclasses(cls.__bases__[0]))
    return _in_module(name) or next(c for c in siblings if c.__name__ == cls.__name__ and class_name(c) == name)


def _subclasses(base: type) -> list[type]:
    return type.__subclasses__(base)  # Spelt so that it works on metaclasses too.


def _in_module(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # Plain getattr could set off a module's lazy import.
    return found if isinstance(found, type) and class_name(found) == name else None


def _from_library(cls: type) -> bool:
    if cls.__module__ == "__main__":
        return False
    file = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__") or ""
    folders = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return cls.__module__.startswith("remit.") or file.startswith(folders)
