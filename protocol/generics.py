"""Type variables, which let a checker follow an output from `output=` to `outcome.output`.

Each defaults to `Any`, so a bare `Agent` or `Context` is still a complete annotation.
"""

from typing import Any, Protocol, TypeAlias

from typing_extensions import TypeForm, TypeVar

Out = TypeVar("Out", covariant=True, default=Any)
"""What an actor, a run or an outcome gives."""

Deps = TypeVar("Deps", covariant=True, default=Any)
"""What a run was given as `deps`."""

Given = TypeVar("Given", default=Any)
"""What one call gives, in a class whose own parameter is `Out`."""


class _Union(Protocol[Out]):
    """Matches `A | B`. Where a schema may be given too, mypy does not read that as a type, and would refuse it."""

    @property
    def __args__(self) -> tuple[Out, ...]: ...


JsonSchema: TypeAlias = dict[str, Any]
OutputType: TypeAlias = TypeForm[Out] | _Union[Out] | JsonSchema
"""What `output=` and `returns=` take."""
