"""A copy of the data in a value, for code that may change it."""

import copy
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

from remit.protocol.objects import declared_fields


def copy_of_data(value: Any, made: dict[int, Any]) -> Any:
    """Dicts, lists, sets and the fields of models and dataclasses are copied. `made` has the copies so far, by id.

    All else is shared, since a second queue, lock or client would not do what the first does.
    """
    kind: type = type(value)
    if kind is tuple:
        return tuple(copy_of_data(item, made) for item in value)
    has_fields = isinstance(value, BaseModel) or is_dataclass(kind)
    if not (has_fields or kind in (dict, list, set)):
        return value
    if id(value) not in made:
        made[id(value)] = new = copy.copy(value)
        if has_fields:
            for name in declared_fields(kind):
                if hasattr(value, name):
                    object.__setattr__(new, name, copy_of_data(getattr(value, name), made))
        elif kind is not set:
            for place in value if kind is dict else range(len(value)):
                new[place] = copy_of_data(value[place], made)
    return made[id(value)]
