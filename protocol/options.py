"""Checks on options. Each error names the `subject` that was given them, the option, and what it takes."""

from collections.abc import Iterable
from types import NoneType
from typing import Any, get_args

from remit.protocol.errors import DefinitionError, suggest


def require_known(subject: object, given: Iterable[str], known: Iterable[str]) -> None:
    for option in given:
        if option not in known:
            raise DefinitionError(f"{subject}: there is no option {option!r}. {suggest(option, known)}")


def require_type(subject: object, kind: Any, **options: object) -> None:
    """`kind` is a class or a union of classes."""
    for option, value in options.items():
        if not isinstance(value, kind):
            names = " or ".join(each.__name__ for each in get_args(kind) or [kind] if each is not NoneType)
            raise DefinitionError(f"{subject}: {option} must be of type {names}, not {value!r:.80}.")


def require_at_least(subject: object, least: float, **options: object) -> None:
    """`None` passes."""
    for option, value in options.items():
        if value is not None and not (isinstance(value, int | float) and value >= least):
            raise DefinitionError(f"{subject}: {option} must be at least {least}, not {value!r}.")


def require_choice(subject: object, option: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DefinitionError(f"{subject}: {option} has {value!r}, which is unknown. {suggest(str(value), choices)}")
