"""A copy of the data in a value, for code that may change it."""

import copy
from collections import deque
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

from remit.protocol.objects import declared_fields

_COLLECTIONS = (dict, list, set, deque, bytearray)


def copy_of_data(value: Any, made: dict[int, Any]) -> Any:
    """Collections and the fields of models and dataclasses are copied. `made` has the copies so far, by id.

    All else is shared, since a second queue, lock or client would not do what the first does.
    """
    if (kind := type(value)) is str:
        return value
    if kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(copy_of_data(item, made) for item in value)
    has_fields = kind not in _COLLECTIONS and (isinstance(value, BaseModel) or is_dataclass(kind))
    if not (has_fields or isinstance(value, _COLLECTIONS)):
        return value
    if id(value) not in made:
        try:
            made[id(value)] = new = copy.copy(value)
            if new is not value:
                (_copy_fields if has_fields else _copy_items)(value, new, made)
        except Exception:  # A subclass may be read-only, or need more to be made than `copy` gives it.
            made[id(value)] = value
    return made[id(value)]


def _copy_fields(value: Any, new: Any, made: dict[int, Any]) -> None:
    kind: type = type(value)
    for name in declared_fields(kind):
        if hasattr(value, name):
            object.__setattr__(new, name, copy_of_data(getattr(value, name), made))
    if isinstance(value, BaseModel) and value.model_extra:
        new.__pydantic_extra__ = copy_of_data(value.model_extra, made)


def _copy_items(value: Any, new: Any, made: dict[int, Any]) -> None:
    if isinstance(value, dict | list | deque):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (copied := copy_of_data(item, made)) is not item:
                new[place] = copied
