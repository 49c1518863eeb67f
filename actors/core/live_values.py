"""Copies of stored values that report each change made to them in place, at any depth."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel

from remit.protocol import codec
from remit.protocol.errors import CodecError

_LEAVES = frozenset({str, bytes, int, float, bool, type(None)})


class LiveValue:
    """`value` is a copy of what was given. `on_change` is called after each change, which is undone if it raises."""

    def __init__(self, value: Any, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self._parts: dict[int, Any] = {}
        self.value = self.part_for(value)

    def part_for(self, item: Any) -> Any:
        if type(item) in _LEAVES or id(item) in self._parts:
            return item
        return self._watch(copy.deepcopy(item))

    def _watch(self, item: Any) -> Any:
        kind = type(item)
        if kind in _LEAVES:
            return item
        if kind is list:
            item = _List(map(self._watch, item))
        elif kind is dict:
            item = _Dict({key: self._watch(each) for key, each in item.items()})
        elif kind is set:
            item = _Set(item)
        elif isinstance(item, tuple):
            item = getattr(kind, "_make", kind)(map(self._watch, item))
        elif isinstance(item, BaseModel):
            if item.model_config.get("validate_assignment") and not item.model_config.get("frozen"):
                raise _unwatchable(item, "Make it frozen, or store its model_dump().")
            for holder in ("__dict__", "__pydantic_extra__", "__pydantic_private__"):
                object.__setattr__(item, holder, self._watch(getattr(item, holder)))
        elif dataclasses.is_dataclass(item):
            if not kind.__dataclass_params__.frozen:
                raise _unwatchable(item, "Declare it with frozen=True, or use a pydantic model.")
            for field in dataclasses.fields(item):
                object.__setattr__(item, field.name, self._watch(getattr(item, field.name, None)))
        elif isinstance(item, list | dict | set | deque | bytearray):
            raise _unwatchable(item, "Use a plain list, dict or set, or bytes.")
        if isinstance(item, _Watched):
            item.whole = self
        self._parts[id(item)] = item
        return item


def storable(value: Any) -> Any:
    """A plain copy. Raises `CodecError` if it cannot be stored, or if a change to it could go unnoticed."""
    codec.encode(value)
    try:
        plain = copy.deepcopy(value)
    except (TypeError, copy.Error) as error:
        raise CodecError(f"it cannot be copied: {error}. Use plain data.") from error
    LiveValue(plain, lambda: None)
    return plain


def _unwatchable(item: Any, way_out: str) -> CodecError:
    return CodecError(f"a {type(item).__qualname__} can be changed in place without notice. {way_out}")


class _Watched:
    whole: LiveValue
    plain: Any

    def __init_subclass__(cls, plain: type, changing: Iterable[str]) -> None:
        cls.plain = plain
        for name in changing:
            setattr(cls, name, _reporting(getattr(plain, name)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is plain."""
        return self.plain, (self.plain(self),)


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain, before = self.plain, self.plain(self)
        try:
            result = method(self, *args, **kwargs)
            self.whole.on_change()
        except BaseException:
            plain.clear(self)
            (list.extend if plain is list else plain.update)(self, before)
            raise
        for place, item in () if plain is set else list(enumerate(self) if plain is list else self.items()):
            plain.__setitem__(self, place, self.whole.part_for(item))
        return result

    return change


_OF_ALL = ("clear", "pop")
_OF_LISTS = ("append", "extend", "insert", "remove", "reverse", "sort", "__iadd__", "__imul__")
_OF_SETS = ("add", "discard", "remove", "update", "__iand__", "__ior__", "__isub__", "__ixor__")
_SET_UPDATES = ("difference_update", "intersection_update", "symmetric_difference_update")
_BY_PLACE = ("__setitem__", "__delitem__")


class _List(_Watched, list[Any], plain=list, changing=(*_OF_ALL, *_BY_PLACE, *_OF_LISTS)):
    pass


class _Dict(_Watched, dict[Any, Any], plain=dict, changing=(*_OF_ALL, *_BY_PLACE, "popitem", "update", "__ior__")):
    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class _Set(_Watched, set[Any], plain=set, changing=(*_OF_ALL, *_OF_SETS, *_SET_UPDATES)):
    def __repr__(self) -> str:
        return repr(set(self))
