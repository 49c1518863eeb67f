"""The `mcpServers` JSON file that many MCP clients share."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from remit.actors.mcp.server import McpServer
from remit.protocol.errors import DefinitionError, suggest

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^{}]*))?\}")
_TYPES = {"stdio": None, "http": "http", "streamablehttp": "http", "sse": "sse"}
_FIELDS = {"command": str, "args": list, "env": Mapping, "cwd": str, "url": str, "headers": Mapping}
_KINDS = {str: "text", list: "a list", Mapping: "an object"}
_URL_KEYS = ("serverUrl", "httpUrl")


def load_mcp_servers(path: str | os.PathLike[str], **options: Any) -> dict[str, McpServer]:
    """The servers in a JSON file, by their names there. `options` are given to each `McpServer`."""
    from remit.actors.tools.documents import DocumentError, read_text

    text = read_text(path := os.path.expanduser(path))
    try:
        return parse_mcp_servers(json.loads(text), **options)
    except json.JSONDecodeError as error:
        advice = "It allows no comments, and no comma before a closing bracket."
        raise DocumentError(path, error.lineno, f"this is not valid JSON: {error.msg}. {advice}") from error
    except RecursionError:
        raise DocumentError(path, None, "values are nested too deeply.") from None
    except DefinitionError as error:
        raise DocumentError(path, None, str(error)) from error


def parse_mcp_servers(config: Mapping[str, Any], **options: Any) -> dict[str, McpServer]:
    """The same from parsed data, with or without the `mcpServers` wrapper. Keys of other clients are ignored."""
    entries = config.get("mcpServers", config.get("servers", config)) if isinstance(config, Mapping) else None
    if not isinstance(entries, Mapping):
        raise DefinitionError('expected {"mcpServers": {NAME: {"command": ...} or {"url": ...}}}.')
    servers = {}
    for name, entry in entries.items():
        if not isinstance(entry, Mapping):
            raise DefinitionError(f"MCP server {name!r} must be an object with a command or a url.")
        if entry.get("disabled") is not True and entry.get("enabled") is not False:
            servers[name] = McpServer(re.sub(r"[^a-zA-Z0-9_-]", "-", name), **(_arguments(name, entry) | options))
    return servers


def _arguments(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    def expanded(match: re.Match[str]) -> str:
        variable, default = match.groups()
        if default is None and variable not in os.environ:
            raise DefinitionError(f"MCP server {name!r} needs the environment variable {variable}. Set it.")
        return os.environ.get(variable) or default or ""

    def text(value: Any) -> str:
        return _VARIABLE.sub(expanded, value) if isinstance(value, str) else json.dumps(value, default=str)

    entry = {"url": next((entry[key] for key in _URL_KEYS if key in entry), None), **entry}
    kind = str(entry.get("type") or entry.get("transport") or "stdio")
    if (plain := re.sub("[-_]", "", kind.lower())) not in _TYPES:
        raise DefinitionError(f"MCP server {name!r} has the type {kind!r}. {suggest(kind, ('stdio', 'http', 'sse'))}")
    arguments: dict[str, Any] = {"transport": _TYPES[plain]}
    for field, expected in _FIELDS.items():
        if (value := entry.get(field)) is None:
            continue
        if not isinstance(value, expected):
            raise DefinitionError(f"MCP server {name!r}: {field} must be {_KINDS[expected]}.")
        if isinstance(value, Mapping):
            arguments[field] = {key: text(each) for key, each in value.items()}
        else:
            arguments[field] = [text(each) for each in value] if isinstance(value, list) else text(value)
    return arguments
