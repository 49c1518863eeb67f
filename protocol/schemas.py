"""What a JSON schema holds: its fields, which tell whether recorded JSON would be read as it was, and its unions."""

from collections.abc import Iterator, Sequence
from typing import Any


def fields_in(schema: Any, *, with_defaults: bool = False) -> list[str]:
    """The name of each property at any depth and, if asked, each default as `name=value`."""
    return sorted(set(_fields_in(schema, with_defaults)))


def _fields_in(schema: Any, with_defaults: bool) -> Iterator[str]:
    parts = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
        for name, described in properties.items():
            yield name
            if with_defaults and isinstance(described, dict) and "default" in described:
                import json  # A plain run needs it nowhere else, and it takes a millisecond to load.

                yield f"{name}={json.dumps(described['default'], sort_keys=True, default=str)}"
        parts = [*properties.values(), *(part for key, part in schema.items() if key != "properties")]
    for part in parts:
        yield from _fields_in(part, with_defaults)


def has_union_of_objects(schema: Any) -> bool:
    """Whether there is a choice, at any depth, between two members that are or may hold objects."""
    if isinstance(schema, list):
        return any(map(has_union_of_objects, schema))
    if not isinstance(schema, dict):
        return False
    members = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else ()
    compound = [each for each in members if isinstance(each, dict) and each.get("type") in (None, "object", "array")]
    return len(compound) > 1 or any(map(has_union_of_objects, schema.values()))


def without_unknown_keys(schema: Any) -> Any:
    """A copy in which an object that lists its properties takes no others, unless it says so."""
    if isinstance(schema, list):
        return [without_unknown_keys(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: part if key in ("const", "enum") else without_unknown_keys(part) for key, part in schema.items()}
    if schema.get("type") == "object" and isinstance(schema.get("properties"), dict):
        copy.setdefault("additionalProperties", False)
    return copy


def lost_field(recorded: Sequence[str] | None, today: Sequence[str]) -> str | None:
    """A new field changes nothing that was recorded. One that is gone would lose its value, without an error."""
    return next((field for field in recorded or () if field not in today), None)
