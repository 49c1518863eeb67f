"""From a field's value to an argument, guided by the parameter's annotation."""

import collections.abc as abc
import dataclasses
import operator
import re
from functools import cache, reduce
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from remit.actors.core.definition import Definition
from remit.actors.core.hooks import Hook
from remit.card_format.card import Card, Field, Sheet
from remit.card_format.hook_fields import listed_hooks
from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.roles import Role
from remit.roles import filled_in

if TYPE_CHECKING:
    from remit.card_format.builder import Builder

CODE = re.compile(r"(.+\.py|[\w.]+):(\w+)")
_LISTS = (abc.Iterable, abc.Sequence, abc.Collection, list, tuple)


def argument(builder: "Builder", card: Card, annotation: Any, value: Any, field: Field) -> Any:
    """Names become actors, `file.py:name` becomes code, mappings become records, and the rest is checked as data."""
    choices = _choices(annotation)
    is_code = isinstance(value, str) and CODE.fullmatch(value)
    takes_code = any(get_origin(choice) is abc.Callable for choice in choices)
    if annotation is Any:
        if not (is_code or isinstance(value, dict)):
            raise card.error("expected a JSON schema, or a Python type written as file.py:Name.", *field)
        return builder.code(card, value, field, "type") if is_code else value
    if is_code and takes_code:
        return builder.code(card, value, field, "function")
    if Role in choices and isinstance(value, str):
        return builder.role(card, value, field)
    for choice in choices:
        if choice is Definition and isinstance(value, str):
            return builder.member(card, value, field)
        if get_origin(choice) in _LISTS and Definition in _choices(get_args(choice)[0]):
            return [builder.member(card, name, place) for name, place in card.words(value, *field)]
        if get_origin(choice) in _LISTS and get_args(choice)[0] is Hook:
            return [builder.code(card, name, place, "hook") for name, place in listed_hooks(card, value, field)]
        if _is_record(choice):
            return _record(card, choice, card.mapping(value, *field), field)
    if _data_type(annotation) in (None, NoneType):
        wanted = ["the name of one card"] * (Definition in choices) + ["code, as file.py:name"] * takes_code
        raise card.error(f"expected {' or '.join(wanted)}." if wanted else "this can be set only in Python.", *field)
    return data(card, annotation, value, field)


def data(sheet: Sheet, annotation: Any, value: Any, field: Field) -> Any:
    """`value` as the plain data that `annotation` allows."""
    if isinstance(value, bool) and bool not in _choices(annotation):
        raise sheet.error("this takes no true or false. If it is text, put it in quotes.", *field)
    return _validated(sheet, _adapter(annotation), value, field)


def _record(card: Card, cls: Any, value: dict[str, Any], field: Field) -> Any:
    known = cls.model_fields if issubclass(cls, BaseModel) else [each.name for each in dataclasses.fields(cls)]
    for key in value:
        if key not in known:
            raise card.error(f"there is no such field. {suggest(key, known)}", *field, key)
    if cls is Role:
        value = {"role_id": card.name} | filled_in(card.document, value, *field)
    return _validated(card, _record_adapter(cls), value, field)


def _validated(sheet: Sheet, adapter: TypeAdapter[Any], value: Any, field: Field) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        # Of a union's complaints, the one that got furthest into the value is the most useful.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        for step in problem["loc"]:  # It also holds the names of a union's members.
            if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
                value, field = value[step], (*field, step)
        cause = problem.get("ctx", {}).get("error")
        if problem["type"] in ("tuple_type", "list_type"):
            cause = "expected a list, such as [one, two]."
        raise sheet.error(
            str(cause) if isinstance(cause, str | DefinitionError | ValueError) else f"{problem['msg']}.", *field
        ) from error


def _choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return _choices(get_args(annotation)[0])
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _is_record(choice: Any) -> bool:
    return isinstance(choice, type) and (issubclass(choice, BaseModel) or dataclasses.is_dataclass(choice))


@cache
def _data_type(annotation: Any) -> Any:
    """The part of a type that YAML can hold, or `None`. A word of a `Literal` is left for the constructor to check."""
    if len(choices := _choices(annotation)) > 1:
        kept = [plain for choice in choices if (plain := _data_type(choice)) is not None]
        return reduce(operator.or_, kept) if kept else None
    origin, inner = get_origin(choices[0]), get_args(choices[0])
    if origin is Literal:
        return type(inner[0])
    if origin in _LISTS and (item := _data_type(inner[0])):
        return list[item]  # type: ignore[valid-type]
    if origin in (abc.Mapping, dict) and (item := _data_type(inner[1])):
        return dict[str, item]  # type: ignore[valid-type]
    if choices[0] is object:
        return Any
    return choices[0] if choices[0] in (str, int, float, bool, NoneType, Any) else None


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_data_type(annotation), config=ConfigDict(coerce_numbers_to_str=True))


_record_adapter = cache(TypeAdapter)
