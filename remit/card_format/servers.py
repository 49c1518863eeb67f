"""MCP servers as fast-agent writes them, and the config files that list them."""

import json
import shlex
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from remit.actors.mcp.config import load_mcp_servers, parse_mcp_servers
from remit.actors.mcp.server import McpServer
from remit.actors.tools.documents import Document, DocumentError, Fields, load_yaml, read_document, read_text
from remit.card_format.card import Field, Sheet
from remit.card_format.values import data
from remit.protocol.errors import DefinitionError, suggest

NAMES = ("fast-agent.yaml", "fast-agent.config.yaml", "fastagent.config.yaml", ".mcp.json")
_SECRETS = ("fast-agent.secrets.yaml", "fastagent.secrets.yaml")
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("target", "command", "cwd", "url", "transport", "description", "access_token"), str),
    **dict.fromkeys(("name", "protocol_mode", "management"), str),
    **dict.fromkeys(("env", "headers"), dict[str, str | bool]),
    **dict.fromkeys(("approval", "idempotent"), bool | list[str]),
    **dict.fromkeys(("timeout", "start_timeout", "read_timeout_seconds"), float),
    "args": list[str],
    "trust_annotations": bool,
    "auth": str | dict[str, Any],
}
_PASSED_OVER = (
    *("ping_interval_seconds", "max_missed_pings", "http_timeout_seconds", "http_read_timeout_seconds", "sampling"),
    *("read_transport_sse_timeout_seconds", "elicitation", "load_on_start", "include_instructions", "implementation"),
    *("reconnect_on_disconnect", "defer_loading", "connector_id"),
)


class ServerEntry(NamedTuple):
    """A server as it was written."""

    sheet: Sheet
    field: Field
    written: Mapping[str, Any]

    def server(self, name: str) -> McpServer:
        shared_format = self.field[0] == "mcpServers" or self.sheet.path.suffix == ".json"
        try:
            if not shared_format:
                return McpServer(name, **self.arguments())
            if not (parsed := parse_mcp_servers({"mcpServers": {name: self.written}})):
                raise DefinitionError("this server is disabled. Enable it, or take it off the card.")
            return parsed[name]
        except DocumentError:
            raise
        except DefinitionError as error:
            raise self.sheet.error(str(error), *self.field) from error

    def arguments(self) -> dict[str, Any]:
        """The keywords for `McpServer`."""
        sheet, given = self.sheet, {}
        for key, value in self.written.items():
            place = (*self.field, key)
            if value is None:
                continue
            if key in _FIELDS:
                value = value if key == "target" else sheet.expanded(value, *place)
                given[key] = data(sheet, _FIELDS[key], value, place)
            elif key in _PASSED_OVER:
                sheet.warn("Remit has no use for this field, so it is ignored.", *place)
            elif key == "roots":
                problem = "Remit cannot hold a server to roots, so it is refused. Give the folders in its args."
                raise sheet.error(problem, *place)
            else:
                raise sheet.error(f"there is no such field. {suggest(key.lower(), [*_FIELDS, 'roots'])}", *place)
        if "target" in given:
            if given.keys() & {"command", "args", "url"}:
                raise sheet.error("give either this, or command and args, or url.", *self.field, "target")
            given |= self._target(given.pop("target"))
        return _renamed(given)

    def _target(self, target: str) -> dict[str, Any]:
        place = (*self.field, "target")
        try:
            words = [self.sheet.expanded(word, *place) for word in shlex.split(target.replace("\xa0", " "))] or [""]
        except ValueError as error:
            raise self.sheet.error(f"this cannot be split into words: {error}.", *place) from error
        if words[0].lower().startswith(("http://", "https://")):
            if words[1:]:
                raise self.sheet.error("a URL takes no arguments. Put a token in access_token.", *place)
            return {"url": words[0]}
        return (
            {"command": "npx", "args": words} if words[0].startswith("@") else {"command": words[0], "args": words[1:]}
        )


def _renamed(given: dict[str, Any]) -> dict[str, Any]:
    given.pop("name", None)
    for key in given.keys() & {"env", "headers"}:
        given[key] = {name: each if isinstance(each, str) else json.dumps(each) for name, each in given[key].items()}
    if token := given.pop("access_token", None):
        given["headers"] = {"Authorization": f"Bearer {token.removeprefix('Bearer ')}"} | given.get("headers", {})
    if isinstance(auth := given.get("auth"), dict):
        given["auth"] = "oauth" if auth.get("oauth", True) and "url" in given and not token else None
    if given.get("transport") == "stdio":
        del given["transport"]
    if "read_timeout_seconds" in given:
        given["timeout"] = given.pop("read_timeout_seconds")
    if (mode := given.pop("protocol_mode", "auto")) != "modern":
        given["protocol"] = mode
    given["managed"] = given.pop("management", None) == "provider"
    return given


class ConfigFile:
    """A `fast-agent.yaml` with its secrets file, or an `mcpServers` JSON file. `named` if the user chose it."""

    def __init__(self, path: Path, named: bool, warnings: list[str]) -> None:
        self.path, self.named, self._warnings = path, named, warnings
        self.is_json = path.suffix.lower() == ".json"

    @cached_property
    def sheet(self) -> Sheet:
        if not self.is_json:
            return Sheet(read_document(self.path), self._warnings)
        try:
            fields = load_yaml(read_text(self.path), self.path)  # JSON is YAML, and this reader keeps line numbers.
        except DocumentError:
            load_mcp_servers(self.path)  # It words the error for JSON.
            raise
        if not isinstance(fields, Fields):
            raise DocumentError(self.path, 1, 'expected {"mcpServers": {NAME: {...}}}.')
        return Sheet(Document(self.path, fields), self._warnings)

    @cached_property
    def entries(self) -> dict[str, ServerEntry]:
        entries = dict(_entries(self.sheet, self.is_json))
        secrets = None if self.is_json else next(filter(Path.is_file, map(self.path.with_name, _SECRETS)), None)
        for name, secret in _entries(Sheet(read_document(secrets), self._warnings), False) if secrets else ():
            written = dict(entries[name].written) if name in entries else {}
            for key, value in secret.written.items():
                both = isinstance(value, dict) and isinstance(written.get(key), dict)
                written[key] = {**written[key], **value} if both else value
            entries[name] = entries.get(name, secret)._replace(written=written)
        return entries


def _entries(sheet: Sheet, is_json: bool) -> Iterator[tuple[str, ServerEntry]]:
    places: list[Field] = [("mcp", "servers"), ("mcp", "targets")]
    if is_json:
        places = [(key,) for key in ("mcpServers", "servers") if key in sheet.fields] or [()]
    for place in places:
        listed: Any = sheet.fields
        for key in place:
            listed = listed.get(key) if isinstance(listed, dict) else None
        for step, entry in (
            listed.items() if isinstance(listed, dict) else enumerate(listed) if isinstance(listed, list) else ()
        ):
            if not isinstance(entry := {"target": entry} if isinstance(entry, str) else entry, dict):
                raise sheet.error(
                    "expected a target, a command or a url, indented under the server's name.", *place, step
                )
            yield str(step if isinstance(step, str) else entry.get("name")), ServerEntry(sheet, (*place, step), entry)


def find_configs(folder: Path, named: Path | None, warnings: list[str]) -> list[ConfigFile]:
    """The one that was named; or else those beside the cards, then those that are only near."""
    if named is not None:
        return [ConfigFile(named, True, warnings)]
    home = [folder.absolute().parent] if folder.absolute().parent.name == ".fast-agent" else []
    found: dict[Path, ConfigFile] = {}
    for place in (folder, *home, Path()):
        for path in filter(Path.is_file, (place / name for name in NAMES)):
            found.setdefault(path.resolve(), ConfigFile(path, place is folder, warnings))
    return list(found.values())
