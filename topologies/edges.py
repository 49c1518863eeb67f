"""The terms of one allowed handoff."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.protocol.errors import DefinitionError
from remit.protocol.options import check_options
from remit.protocol.ownership import Guard


@dataclass(frozen=True)
class Edge:
    """A value in `allowed_handoffs`. `reason` tells a model when to take it.

    `input` is a type or a JSON schema. The sender must give such a payload, and the new owner has it as
    `contract.input`. The edge is open only while `when(ctx)`, sync or async, is true.
    """

    reason: str = ""
    _: KW_ONLY
    input: Any = None
    when: Callable[[Context[Any]], Awaitable[object] | object] | None = None
    guard: Guard | None = field(init=False, repr=False, compare=False)
    """What a supervisor checks, if anything."""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise DefinitionError(f"Edge: reason must be text, not {self.reason!r:.80}. A condition goes in when=.")
        check_options("Edge", Edge, {"when": self.when})
        try:
            # A payload is described and checked as an output is.
            payload = None if self.input is None else Definition("edge", output=self.input).declared_output
        except DefinitionError as error:
            problem = f"input must be a type that pydantic can describe, or a JSON schema, not {self.input!r:.80}"
            raise DefinitionError(f"Edge: {problem}.") from error
        is_plain = payload is None and self.when is None
        object.__setattr__(self, "guard", None if is_plain else Guard(payload, self.when))
