"""Checks on a whole topology, made before anything starts."""

from collections.abc import Iterable, Mapping
from typing import Any

from remit.actors.core.definition import Definition
from remit.protocol.errors import DefinitionError

MAX_NESTING = 100


def collect(roots: Iterable[Definition]) -> dict[str, Definition]:
    """Every definition under `roots` by name, parents first. Refuses duplicate names and delegation cycles."""
    found: dict[str, Definition] = {}
    places: dict[str, str] = {}

    def visit(definition: Definition, path: tuple[str, ...]) -> None:
        place = " > ".join(path) or "the system"
        if not isinstance(definition, Definition):
            raise DefinitionError(f"{place} holds {definition!r}, which is not an Agent, Worker or Workflow.")
        if not hasattr(definition, "declared_output"):
            raise DefinitionError(f"{type(definition).__name__}.__init__ must call super().__init__(name).")
        name = definition.name
        if found.get(name, definition) is not definition:
            raise DefinitionError(f"two actors are named {name!r}: in {places[name]} and in {place}. Rename one.")
        if name in path:
            cycle = " > ".join((*path[path.index(name) :], name))
            raise DefinitionError(f"delegation cycle: {cycle}. For work that goes back and forth, use Peers.")
        if len(path) >= MAX_NESTING:
            raise DefinitionError(f"{name!r} is nested more than {MAX_NESTING} deep. Flatten the topology.")
        if name not in found:
            found[name], places[name] = definition, place
            for member in definition.members():
                visit(member, (*path, name))

    for root in roots:
        visit(root, ())
    return found


def differences(recorded: Mapping[str, Mapping[str, Any]], current: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """What has changed between two shapes, in words."""
    changes = []
    for name, before in recorded.items():
        if (now := current.get(name)) is None:
            changes.append(f"{name!r} is gone")
            continue
        changes += [
            f"{name!r} had {key} {value!r} and now has {now.get(key)!r}"
            for key, value in before.items()
            if now.get(key) != value
        ]
    return changes
