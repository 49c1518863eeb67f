"""How pools and pinned contracts are named."""

import re

from remit.protocol.errors import DefinitionError

DEFAULT_POOL = "default"
PINNED = "@@"
"""Joins the id of a run or conversation to the place of a pinned contract in it."""
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def checked_name(what: str, name: str) -> str:
    """These names become parts of subjects, where a dot or a wildcard would reach others."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DefinitionError(f"{name!r} cannot name a {what}: use 1 to 64 ASCII letters, digits, '_' or '-'.")
    return name


def pool_of(actor: str) -> str:
    """The pool that takes runs of this actor. A pinned actor's runs begin with an actor named `ACTOR@POOL`."""
    return actor.partition("@")[2] or DEFAULT_POOL
