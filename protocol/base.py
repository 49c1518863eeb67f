"""The base of every message."""

from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    """Frozen, and strict about unknown fields. Validators are built on first use, to keep start-up short."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        """Validate `fields`, for messages of which very many are in flight.

        Pydantic keeps a set of the given names on each instance, which is half of its size. Equal sets are shared.
        """
        message: Self = cls.__pydantic_validator__.validate_python(fields)
        object.__setattr__(message, "__pydantic_fields_set__", _names(*fields))
        return message


@cache
def _names(*names: str) -> set[str]:
    return set(names)
