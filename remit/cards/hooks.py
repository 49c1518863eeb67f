"""From what a card's `hooks` names to a `Hook`."""

from typing import Any

from remit.actors.core.hooks import Hook, check_hooks
from remit.protocol.errors import DefinitionError


def as_hook(found: Any, reference: str, made: dict[type, Hook]) -> Hook:
    """Cards that name one class share its instance in `made`, so it runs once where one card holds the other."""
    if isinstance(found, type) and issubclass(found, Hook):
        if found not in made:
            try:
                made[found] = found()
            except Exception as error:
                advice = "If it takes arguments, make an instance in that file, and name the instance."
                raise DefinitionError(f"{reference}() raised {type(error).__name__}: {error}. {advice}") from error
        found = made[found]
    if not isinstance(found, Hook):
        raise DefinitionError(f"{reference} is not a Hook. Name a subclass of remit.Hook, or an instance of one.")
    check_hooks(reference, [found])
    return found
