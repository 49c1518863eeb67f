"""The strings that name a model."""

import re

from remit.protocol.errors import DefinitionError, suggest

ALIASES = {"sonnet": "claude-sonnet-5-6", "opus": "claude-opus-5-6", "haiku": "claude-haiku-5-5"}
OPENAI_PREFIX = "openai:"

# Any family and version passes, so that a model newer than this release can be named.
_CLAUDE_ID = re.compile(r"claude-[a-z]+(-\d+)+")


def is_known(name: str) -> bool:
    """Whether `name` is an alias, has the form of a Claude id, or is `openai:NAME`."""
    if name.startswith(OPENAI_PREFIX):
        return bool(name.removeprefix(OPENAI_PREFIX).strip())
    return name in ALIASES or _CLAUDE_ID.fullmatch(name) is not None


def unknown_model(name: str) -> DefinitionError:
    nearest = suggest(name.lower(), [*ALIASES, *ALIASES.values(), f"{OPENAI_PREFIX}NAME"])
    return DefinitionError(f"Unknown model {name!r}. {nearest}")
