"""Typed outputs: one way to describe them to a model and to check what any actor returns."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from remit.protocol.errors import DefinitionError, RemitError
from remit.protocol.framing import as_json, as_text
from remit.protocol.schemas import fields_in, has_union_of_objects

_FENCED = r"(?s)\s*```[a-zA-Z]*\r?\n(.*)```\s*"


class InvalidOutput(RemitError):
    """A value does not have the type that its contract asks for."""


class MalformedMember(InvalidOutput):
    """It fits a union only if most of it is passed over. `read_as` is what would be left."""

    def __init__(self, message: str, read_as: Any) -> None:
        super().__init__(message)
        self.read_as = read_as


class Output:
    """A type that pydantic can validate. `schema` is `None` for text, and for a type that has no JSON form."""

    fields: list[str] | None = None
    """Their names, at any depth. It is `None` for text, and empty for a type that has none, such as a number."""
    _has_union = False

    def __init__(self, type_: Any) -> None:
        from pydantic import TypeAdapter

        self.type, self._members = type_, _members_of(type_)
        self.name: str = getattr(type_, "__name__", str(type_))
        self.schema: dict[str, Any] | None = None
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(type_)
            if type_ is not str:
                self.schema = self._adapter.json_schema()
                self.fields = fields_in(self.schema)
                self._has_union = has_union_of_objects(self.schema)
        except PydanticUserError as error:
            raise DefinitionError(f"{self.name} has no JSON schema. Use a pydantic model or plain data.") from error

    def check(self, value: Any) -> Any:
        """`value` as this type. Text is read as JSON, since that is how models and people give values."""
        if self.type is str:
            return as_text(value)
        try:
            if isinstance(value, str):
                return self._from_text(value)
            if isinstance(value, BaseModel) and self.type not in type(value).__mro__:
                return self._from_model(value)
            return self._validated(self._adapter.validate_python, value)
        except ValidationError as error:
            raise InvalidOutput(f"not a valid {self.name}: {explain(error)}") from error

    def is_written_whole(self, value: Any, text: str) -> bool:
        """Whether `text` is the JSON of `value`, with no field that only a subclass has."""
        with suppress(ValueError):
            return self._adapter.dump_json(value, by_alias=True, warnings=False).decode() == text
        return False

    def _validated(self, validate: Callable[..., Any], given: Any) -> Any:
        value = validate(given)
        if self._has_union and self.schema and (problem := malformed_member(validate, given, self.schema)):
            raise MalformedMember(f"not a valid {self.name}: {problem}", value)
        return value

    def _from_model(self, value: BaseModel) -> Any:
        """By way of the union's JSON, a member could become another, lose fields, or be validated twice."""
        member = next((kind for kind in type(value).__mro__ if kind in self._members), None)
        if member is type(value):
            return value
        if member is not None and issubclass(member, BaseModel):
            return member.model_validate_json(as_json(value))
        return self._validated(self._adapter.validate_json, as_json(value))

    def _from_text(self, text: str) -> Any:
        try:
            return self._validated(self._adapter.validator.validate_json, _unfenced(text))
        except ValidationError as error:
            if self.schema and ("$ref" in self.schema or self.schema.get("type") in ("object", "array")):
                raise
            try:
                # A word such as a Literal's or an Enum's needs no quotes, even if it looks like a number.
                return self._adapter.validate_python(text.strip())
            except ValidationError as as_word:
                raise (as_word if error.errors()[0]["type"] == "json_invalid" else error) from None


class SchemaOutput(Output):
    """A JSON schema, for outputs declared in a file. Values come back as plain data."""

    def __init__(self, schema: dict[str, Any]) -> None:
        from jsonschema import Draft202012Validator, SchemaError
        from referencing import Registry

        self.type = self.schema = schema
        self.name = schema.get("title", "output")
        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise DefinitionError(f"not a JSON schema, at {error.json_path}: {error.message}") from error
        # An empty registry, so that a $ref is never fetched from the network.
        self._validator = Draft202012Validator(schema, registry=Registry())

    def check(self, value: Any) -> Any:
        is_text = self.type.get("type") == "string"
        if isinstance(value, str) and (not is_text or value.startswith('"')):
            try:
                value = from_json(_unfenced(value).encode(errors="replace"))
            except ValueError as error:
                if not is_text:
                    raise InvalidOutput(f"not a valid {self.name}: invalid JSON: {error}") from error
        if problems := self.problems_of(value):
            raise InvalidOutput(f"not a valid {self.name}: {'; '.join(problems[:10])}")
        return value

    def problems_of(self, value: Any) -> list[str]:
        errors = self._validator.iter_errors(from_json(as_json(value)))
        return [f"{error.json_path}: {error.message}" for error in errors]


def _members_of(type_: Any) -> list[Any]:
    """Those of a union, at any depth, that have no check but their own."""
    from pydantic import Discriminator, Tag
    from pydantic.fields import FieldInfo

    origin, parts = get_origin(type_), get_args(type_)
    if type(type_).__name__ == "TypeAliasType":  # That of `typing`, or of `typing_extensions`.
        return _members_of(type_.__value__)
    if type(origin).__name__ == "TypeAliasType":
        given = dict(zip(origin.__type_params__, parts, strict=False))
        members = [given.get(each, each) if isinstance(each, TypeVar) else each for each in _members_of(origin)]
        return [member for each in members for member in _members_of(each)]
    if origin is Annotated and all(isinstance(note, FieldInfo | Discriminator | Tag) for note in parts[1:]):
        return _members_of(parts[0])
    return [member for part in parts for member in _members_of(part)] if origin in (Union, UnionType) else [type_]


def output_for(spec: Any) -> Output | None:
    """The `Output` for a type or a JSON schema."""
    if spec is None or isinstance(spec, Output):
        return spec
    if isinstance(spec, dict):
        return _of_schema(to_json(spec))
    try:
        return _of_type(spec)
    except TypeError:  # Not hashable, as with a dict among the notes of `Annotated`.
        return Output(spec)


def explain(error: ValidationError) -> str:
    """Pydantic's errors on one line."""
    return _on_one_line(error.errors())


def malformed_member(validate: Callable[..., Any], given: Any, schema: dict[str, Any]) -> str:
    """What is wrong with a valid value, if it is valid only as an emptier member of a union than was meant."""
    from remit.actors.core.unions import misread_members

    return _on_one_line(misread_members(validate, given, schema))


def _on_one_line(problems: list[ErrorDetails]) -> str:
    return "; ".join(f"{'.'.join(map(str, p['loc']))}: {p['msg']}" if p["loc"] else p["msg"] for p in problems[:10])


_of_type = lru_cache(maxsize=1024)(Output)


@lru_cache(maxsize=1024)
def _of_schema(encoded: bytes) -> Output:
    return SchemaOutput(from_json(encoded))


def _unfenced(text: str) -> str:
    return fenced[1] if "```" in text and (fenced := re.fullmatch(_FENCED, text)) else text
