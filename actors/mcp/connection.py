"""One session with a server. The SDK must be entered and left in one task, so each has an owner task."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from remit.actors.mcp.catalog import Catalog
from remit.actors.mcp.questions import Switchboard
from remit.actors.mcp.settings import McpError
from remit.actors.mcp.transports import Local, Remote
from remit.actors.tools.base import ResultUnknown

if TYPE_CHECKING:
    from remit.actors.mcp.link import Link
    from remit.actors.mcp.settings import Headers

T = TypeVar("T")
logger = logging.getLogger("remit.mcp")

MAX_PAGES = 1_000
IDLE_SECONDS = 300.0
_CLOSE_SECONDS = 3.0
_REPORTED_CHARACTERS = 2_000
_CHANGES = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)
# As in `--api-key VALUE`, `token=VALUE`, `Bearer VALUE` or `postgres://user:VALUE@host`.
_CREDENTIAL = re.compile(
    r"(?:(?:key|token|secret|password|bearer)[ =:]+|://[^\s:/@]*:(?=\S*@))([^\s@&]+)", re.IGNORECASE
)
_CONTROL = re.compile(r"\x1b\[[0-9;]*[a-zA-Z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class NotSent(McpError):
    """The request never reached the server, so it is safe to send on a new connection."""


class Connection:
    client: Client

    def __init__(self, link: Link, headers: Headers) -> None:
        self.link, self.server, self.headers = link, link.server, headers
        self.catalog = Catalog()
        self.switchboard = Switchboard()
        self.settled = asyncio.Event()
        """Set once the start has worked or failed."""
        self.is_up = self.was_up = self.is_stateless = False
        self.stale = False
        """The server may have changed or died, so it is listed again before its next use."""
        self.problem = "it was closed."
        self.used = self._retry_at = monotonic()
        self._transport = Local(self.server) if self.server.command else Remote(link, headers)
        self._closing = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._refresh: asyncio.Task[None] | None = None
        self._owner = link.spawn(self._own)

    @property
    def is_idle(self) -> bool:
        return self.settled.is_set() and not self.switchboard.calls

    def may_retry(self) -> bool:
        return monotonic() >= self._retry_at

    async def ready(self) -> bool:
        """Whether requests can be sent, once any start or new listing is over."""
        self.used = monotonic()
        await self.settled.wait()
        if self.is_up and self._transport.is_gone():
            self.close()
        if self.is_up and self.stale and self._refresh is None:
            self._refresh = self.link.spawn(self._list_again)
        if self._refresh is not None:
            await asyncio.shield(self._refresh)
        return self.is_up

    def close(self) -> None:
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _CLOSE_SECONDS * self.was_up)
        self.is_up = False
        self._closing.set()

    async def _own(self) -> None:
        began, server = monotonic(), self.server
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + server.start_timeout)
        problem = f"it did not answer within {server.start_timeout:g} seconds (start_timeout)."
        try:
            with self._scope:
                async with Client(
                    self._transport.open(),
                    mode="legacy" if server.transport == "sse" else server.protocol,
                    elicitation_callback=self.switchboard.on_question,
                    message_handler=self._on_message,
                    cache=None,
                ) as self.client, anyio.create_task_group() as helpers:  # fmt: skip
                    self.is_stateless = self.client.protocol_version in MODERN_PROTOCOL_VERSIONS
                    if self.is_stateless:
                        helpers.start_soon(self._listen, listening := asyncio.Event())
                        with anyio.move_on_after(1):
                            await listening.wait()
                    await self._list()
                    problem = "it stopped."
                    await self._serve()
                    helpers.cancel_scope.cancel()
        except Exception as error:
            problem = f"it {'stopped' if self.was_up else 'did not start'}: {_reason(error)}."
        finally:
            self.is_up = False
            if not self._closing.is_set():
                self.problem = self._report(problem)
                logger.warning("MCP server %r: %s", server.name, self.problem)
            # A server that hangs at each start must not hold up every contract.
            self._retry_at = monotonic() + 5 * (monotonic() - began)
            self.settled.set()

    async def _serve(self) -> None:
        if self._closing.is_set():
            return
        self._scope.deadline = math.inf
        self.is_up = self.was_up = True
        self.settled.set()
        # Watching the process, since a child of its own may hold its pipes open after it has died.
        while not (self._closing.is_set() or self._transport.is_gone()):
            with anyio.move_on_after(1 if self.server.command else IDLE_SECONDS / 5):
                await self._closing.wait()
            is_unused = self.is_up and self.is_idle and monotonic() - self.used > IDLE_SECONDS
            if is_unused and self.link.headers is None:  # One user's, who may never come back.
                self.link.connections.pop(self.headers).close()
        self.is_up = False

    async def _listen(self, listening: asyncio.Event) -> None:
        """A stateless server tells of changes only on a subscription, which a proxy may cut at any time."""
        offers, pause = self.client.server_capabilities, 1
        kinds = [kind for kind in ("tools", "prompts", "resources") if _changes(getattr(offers, kind))]
        wanted: Any = {f"{kind}_list_changed": True for kind in kinds}
        while wanted:
            with suppress(Exception):
                async with self.client.listen(**wanted) as changes:
                    self.stale |= listening.is_set()
                    listening.set()
                    async for _ in changes:
                        self.stale = True
            listening.set()
            self.stale = True
            await anyio.sleep(pause := min(pause * 2, 60))
        listening.set()

    async def _on_message(self, message: Any) -> None:
        self.stale |= isinstance(message, _CHANGES)

    async def _list(self) -> None:
        self.stale = False
        client, offers = self.client, self.client.server_capabilities
        tools = {tool.name: tool for tool in await _pages(client.list_tools, "tools")}
        found = Catalog(client.instructions or "", [tools[name] for name in sorted(tools)])
        if offers.prompts is not None:
            found.prompts = await _pages(client.list_prompts, "prompts")
        if offers.resources is not None:
            found.resources = await _pages(client.list_resources, "resources")
            found.templates = await _pages(client.list_resource_templates, "resource_templates")
        self.catalog = self.link.catalog = self.link.catalog if found == self.link.catalog else found

    async def _list_again(self) -> None:
        try:
            async with asyncio.timeout(self.server.start_timeout):
                await self._list()
        except Exception as error:
            self.problem = self._report(f"it stopped answering: {_reason(error)}.")
            self.close()
        finally:
            self._refresh = None

    async def request(self, send: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
        """Call one of the SDK's methods. A failure says whether the request may have run."""
        faults = self._transport.faults
        try:
            return await send(*args, **options)
        except asyncio.CancelledError:
            self.stale = True  # Perhaps it timed out because the whole server hangs.
            raise
        except Exception as error:
            named = f"MCP server {self.server.name!r}"
            if isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, httpx2.ConnectError):
                self.close()
                raise NotSent(self._report(f"{named} cannot be reached: {_reason(error)}.")) from None
            answered = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
            if answered and faults == self._transport.faults:
                raise McpError(self.redacted(f"{named} refused: {error}")) from None
            self.stale = True
            problem = f"{named} failed during the call: {_reason(error)}. The result is unknown."
            raise ResultUnknown(self._report(problem)) from None

    def _report(self, problem: str) -> str:
        last_words = self.redacted(self._transport.last_words)
        if len(last_words) > _REPORTED_CHARACTERS:
            last_words = f"Its stderr ends:\n{last_words[-_REPORTED_CHARACTERS:]}"
        return f"{self.redacted(problem)} {last_words}".strip()

    def redacted(self, text: str) -> str:
        """Errors are journaled and shown, and servers like to print the credentials that they refuse."""
        url = urlsplit(self.server.url or "")
        secrets = [*self.server.env.values(), url.query, url.password or "", *(v for _, v in parse_qsl(url.query))]
        secrets += [url.path, *(value.rpartition(" ")[2] for _, value in self.headers)]
        secrets += _CREDENTIAL.findall(" ".join([*self.server.args, *self.server.env.values()]))
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "[hidden]") if len(secret) >= 8 else text
        return _CONTROL.sub("", text)


def _changes(capability: Any) -> bool:
    return capability is not None and bool(capability.list_changed)


async def _pages(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    items: list[Any] = []
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await fetch(cursor=cursor)
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:
                raise
            return items
        items += getattr(page, field)
        if not (cursor := page.next_cursor):
            return items
    raise McpError(f"its list of {field} has more than {MAX_PAGES:,} pages")


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
