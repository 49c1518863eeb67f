"""What the parts of the client know of a server's definition."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from remit.actors.core.definition import Definition
from remit.actors.tools.base import ToolError

Headers = tuple[tuple[str, str], ...]
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)


class McpError(ToolError):
    """An MCP server cannot be reached, or refused a request. The message names the server."""


class ServerSettings(Definition):
    """The base of `McpServer`, which checks and sets these."""

    command: str | None
    args: list[str]
    env: dict[str, str]
    cwd: str | os.PathLike[str] | None
    url: str | None
    headers: dict[str, str] | Callable[[Any], Any]
    auth: Any
    transport: str
    protocol: Any
    timeout: float
    start_timeout: float
    approval: tuple[str, ...]
    idempotent: tuple[str, ...]
    trust_annotations: bool
    managed: bool


def checked_headers(server: ServerSettings, headers: Mapping[str, str]) -> Headers:
    pairs = tuple(sorted((name, str(value).strip()) for name, value in headers.items()))
    for name, value in pairs:
        if not _HEADER.fullmatch(f"{name}:{value}"):
            raise server.fault(f"the header {name!r} has a line break or a character outside ASCII. Remove it.")
    return pairs
