"""Objects of the user's own classes in storage: taking one apart, and building it again with today's class.

A field that the class has gained is filled with its default. Any other change that matters raises `ClassChanged`.
Validators and `__init__` never run again: the fields were valid when stored, and a second pass could change them.
"""

import dataclasses
import typing
import zlib
from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter


class ClassChanged(Exception):
    """A stored object does not fit today's class."""


class Misfit(dict[str, Any]):
    """The fields of a stored object that no longer fits its class."""

    def __init__(self, fields: dict[str, Any], problem: str) -> None:
        super().__init__(fields)
        self.problem = problem

    __hash__ = object.__hash__  # type: ignore[assignment]  # It may stand in a set, or as a key.


class DeclaredField(NamedTuple):
    """`default` is given the other fields, and is `None` for a field that must have a value."""

    annotation: Any
    default: Callable[[dict[str, Any]], Any] | None


def is_storable_class(cls: type) -> bool:
    return issubclass(cls, BaseModel | Enum) or dataclasses.is_dataclass(cls) or _is_named_tuple(cls)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


@lru_cache(maxsize=1024)
def declared_fields(cls: Any) -> dict[str, DeclaredField]:
    if issubclass(cls, Enum):
        return {}
    if issubclass(cls, BaseModel):
        return {
            name: DeclaredField(field.annotation, None if field.is_required() else partial(_model_default, field))
            for name, field in cls.model_fields.items()
        }
    if dataclasses.is_dataclass(cls):
        return {field.name: DeclaredField(field.type, _dataclass_default(field)) for field in dataclasses.fields(cls)}
    annotations, defaults = getattr(cls, "__annotations__", {}), cls._field_defaults
    return {
        name: DeclaredField(annotations.get(name, Any), _always(defaults[name]) if name in defaults else None)
        for name in cls._fields
    }


def _model_default(field: Any, others: dict[str, Any]) -> Any:
    return field.get_default(call_default_factory=True, validated_data=others)


def _dataclass_default(field: dataclasses.Field[Any]) -> Callable[[dict[str, Any]], Any] | None:
    if (make := field.default_factory) is not dataclasses.MISSING:
        return lambda _: make()
    return None if field.default is dataclasses.MISSING else _always(field.default)


def _always(value: Any) -> Callable[[dict[str, Any]], Any]:
    return lambda _: value


def fields_of(value: Any) -> Any:
    """An enum's value, or else the fields by name: the declared ones in order, then a model's extra ones."""
    if isinstance(value, Enum):
        return value.value
    fields = {name: getattr(value, name) for name in declared_fields(value.__class__)}
    return fields | value.model_extra if isinstance(value, BaseModel) and value.model_extra else fields


def other_attributes(value: Any) -> dict[str, Any]:
    """A model's private attributes, or those of a dataclass that are not fields."""
    if isinstance(value, BaseModel):
        return value.__pydantic_private__ or {}
    if isinstance(value, Enum):
        return {}
    declared = declared_fields(value.__class__)
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in declared}


def unset_fields(value: Any) -> list[str]:
    if not isinstance(value, BaseModel):
        return []
    return [name for name in declared_fields(value.__class__) if name not in value.model_fields_set]


@lru_cache(maxsize=1024)
def field_types(cls: type) -> list[int]:
    """A checksum of each declared field's annotation. It is stored with an object, to notice a change of type."""
    return [_checksum(field.annotation) for field in declared_fields(cls).values()]


def _checksum(annotation: Any) -> int:
    return zlib.crc32(repr(annotation).encode()) & 0xFFFF


def rebuild(cls: Any, stored: Any, others: Any = (), unset: Iterable[str] = (), types: list[int] | None = None) -> Any:
    """The object that had these fields, other attributes, unset fields and, if they are known, field types."""
    if issubclass(cls, Enum):
        try:
            return cls(stored)
        except ValueError:
            raise ClassChanged(f"it has no member with the value {stored!r}") from None
    if not isinstance(stored, dict):
        raise ClassChanged("it was an enum")
    fields, extra = _fitted(cls, stored, types)
    if issubclass(cls, BaseModel):
        return _rebuild_model(cls, fields, extra, stored.keys() - set(unset), dict(others))
    if _is_named_tuple(cls):
        return cls(**fields)
    instance = object.__new__(cls)
    getattr(instance, "__dict__", {}).update(others)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _fitted(cls: Any, stored: dict[str, Any], types: list[int] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """A value for each of today's fields, and the stored values that are extra."""
    declared = declared_fields(cls)
    type_then = dict(zip(stored, types or (), strict=False))
    takes_extra = issubclass(cls, BaseModel) and cls.model_config.get("extra") == "allow"
    extra = {name: value for name, value in stored.items() if name not in declared}
    if gone := [name for name in extra if name in type_then or not takes_extra]:
        raise ClassChanged(f"it has no field {gone[0]!r} now")
    fields = {}
    for (name, field), type_now in zip(declared.items(), field_types(cls), strict=True):
        if name in stored:
            fields[name] = stored[name]
            if types is not None and type_then.get(name) != type_now and not _has_type(cls, name, stored[name]):
                raise ClassChanged(f"the type of {name!r} has changed, and does not take the stored value")
        elif field.default is None:
            raise ClassChanged(f"the new field {name!r} has no default")
        else:
            fields[name] = field.default(stored)
    return fields, extra


def _has_type(cls: type, name: str, value: Any) -> bool:
    try:
        _adapter(cls, name).validate_python((value,), strict=True)
    except Exception:  # An annotation that cannot be resolved vouches for nothing either.
        return False
    return True


@lru_cache(maxsize=1024)
def _adapter(cls: type, name: str) -> TypeAdapter[Any]:
    holder = cls
    if issubclass(cls, BaseModel):
        holder = type("Holder", (), {"__annotations__": {name: declared_fields(cls)[name].annotation}})
    # This leaves out what `Annotated` adds at any depth, so that no validator runs.
    annotation = typing.get_type_hints(holder).get(name, Any)
    # In a tuple, since an adapter for a model itself takes no config.
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]


def _rebuild_model(
    cls: type[BaseModel], fields: dict[str, Any], extra: dict[str, Any], given: set[str], private: dict[str, Any]
) -> BaseModel:
    """Not `model_construct`, which takes a field's name for another's alias, and always runs `model_post_init`."""
    instance = object.__new__(cls)
    extras = extra if cls.model_config.get("extra") == "allow" else None
    instance.__setstate__({"__dict__": dict(fields), "__pydantic_fields_set__": given, "__pydantic_extra__": extras})
    if not cls.__pydantic_root_model__:
        object.__setattr__(instance, "__pydantic_private__", None)
    if cls.__private_attributes__.keys() - private.keys():
        instance.model_post_init(None)  # This makes the private attributes that could not be stored.
        vars(instance).update(fields)
    if private:
        object.__setattr__(instance, "__pydantic_private__", (instance.__pydantic_private__ or {}) | private)
    return instance


def misfit_in(value: Any) -> Misfit | None:
    """The first `Misfit` at any depth of a decoded value."""
    if isinstance(value, Misfit):
        return value
    if is_storable_class(type(value)):
        value = fields_of(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return next((found for part in parts if (found := misfit_in(part)) is not None), None)
