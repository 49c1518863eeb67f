"""The shape of the definitions is recorded with each run, so that a run is not resumed by a topology unlike its own."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import from_json, to_json

from remit.actors.core.definition import Definition
from remit.actors.core.wiring import collect, differences


class Shapes:
    def __init__(self, roots: Iterable[Definition], shape_of: Callable[[Definition], dict[str, Any]]) -> None:
        self._definitions = {name: each for root in roots for name, each in collect([root]).items()}
        self._shape_of = shape_of
        self._stored: dict[str, bytes] = {}

    def _under(self, name: str) -> dict[str, dict[str, Any]]:
        members = collect([self._definitions[name]]) if name in self._definitions else {}
        return {member: self._shape_of(definition) for member, definition in members.items()}

    def stored(self, name: str) -> bytes:
        """The shape of this actor and all below it, as a run records it."""
        if name not in self._stored:
            self._stored[name] = zlib.compress(to_json(self._under(name)))
        return self._stored[name]

    def changes_since(self, recorded: bytes, name: str) -> list[str]:
        if recorded == self.stored(name):
            return []
        return differences(from_json(zlib.decompress(recorded)), self._under(name))
