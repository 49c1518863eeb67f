"""What a server offers, and how its tools are named."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import mcp_types as types

MAX_NAME = 64  # The lowest limit among model APIs.
_INVALID = re.compile(r"[^a-zA-Z0-9_-]")


@dataclass
class Catalog:
    """`views` caches each agent's tools. It takes no part in equality, so an unchanged catalog keeps them."""

    instructions: str = ""
    tools: list[types.Tool] = field(default_factory=list)
    prompts: list[types.Prompt] = field(default_factory=list)
    resources: list[types.Resource] = field(default_factory=list)
    templates: list[types.ResourceTemplate] = field(default_factory=list)
    views: dict[Any, Any] = field(default_factory=dict, compare=False)


def tool_name(server: str, tool: str) -> str:
    """`SERVER__TOOL`. Where that is invalid or could be another's, a hash of the two names sets it apart."""
    name = f"{server}__{tool}"
    ambiguous = name.index("__") < len(server) or server == "agent"
    if len(name) <= MAX_NAME and not ambiguous and not _INVALID.search(name):
        return name
    digest = hashlib.sha256(f"{server}\0{tool}".encode()).hexdigest()[:8]
    return f"{_INVALID.sub('_', name)[: MAX_NAME - 9]}_{digest}"
