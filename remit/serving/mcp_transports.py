"""An MCP server on standard input and output, or on streamable HTTP behind its guards."""

import asyncio
import hashlib
import hmac
import ipaddress
import logging
import re
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import uvicorn
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend
from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.authentication import AuthenticationMiddleware

from remit.protocol.errors import DefinitionError, RemitError
from remit.serving import stdio

logger = logging.getLogger("remit")
_TOKEN = re.compile(r"[!-~]{16,}")
_SHUTDOWN_SECONDS = 5


async def serve_stdio(server: Server[Any]) -> None:
    """Serve until the client closes stdin. From here on, all that the process prints goes to stderr."""
    lines: Any = _Lines(*await stdio.streams())
    async with stdio_server(lines, lines) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


async def serve_http(
    server: Server[Any],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    tokens: Mapping[str, str] | None = None,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve at `/mcp` until cancelled or signalled. `on_ready` is given the URL; port 0 picks a free one.

    `tokens` maps each client's name, which becomes its runs' `principal`, to its bearer token. Only a loopback address
    can be served without.
    """
    check_access(host, port, tokens)
    host = "127.0.0.1" if host.lower() == "localhost" else host
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise RemitError(f"cannot listen on {name}:{port}: {error.strerror}. Choose another address.") from error
    with listener:
        # asyncio sets this only on sockets of its own making. Without it, each reply stalls for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        # A page that has rebound its name to this machine still sends that name as Host and Origin.
        guard = TransportSecuritySettings(
            validate_host=_is_loopback(host),
            allowed_hosts=[name, f"{name}:*", "localhost", "localhost:*"],
            allowed_origins=[f"http://{name}:{port}", f"http://localhost:{port}"],
        )
        verifier = _Tokens(tokens) if tokens else None
        app: Any = server.streamable_http_app(transport_security=guard, token_verifier=verifier)
        if verifier is not None:
            app = AuthenticationMiddleware(app, BearerAuthBackend(verifier))
        web = _Web(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_SHUTDOWN_SECONDS))
        if on_ready is not None:
            on_ready(f"http://{name}:{port}/mcp")
        serving = asyncio.create_task(web.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            web.should_exit = True
            await serving


class _Web(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A call may last for hours, so its client is hung up on, which cancels it."""
        for connection in list(self.server_state.connections):
            connection.transport.close()
        await super().shutdown(sockets)


def check_access(host: str, port: int, tokens: Mapping[str, str] | None) -> None:
    if not 0 <= port <= 65535:
        raise DefinitionError(f"a port is from 0 to 65535, not {port}.")
    if tokens is None:
        if not _is_loopback(host):
            raise DefinitionError(
                f"{host!r} is not a loopback address, so it needs a token. "
                "Set REMIT_TOKEN or pass --token-file FILE; in Python, tokens=."
            )
        return
    if not isinstance(tokens, Mapping) or not tokens:
        raise DefinitionError("no token was given. Give each client a name and a token.")
    for number, token in enumerate(tokens.values(), 1):
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise DefinitionError(
                f"token number {number} must be 16 or more ASCII characters, with no space. "
                "`openssl rand -hex 32` makes one."
            )
    if len(set(tokens.values())) < len(tokens):
        raise DefinitionError("two clients have the same token. Give each its own.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _Tokens:
    """Compares digests, and all of them, so that timing shows neither a token's bytes nor its length."""

    def __init__(self, tokens: Mapping[str, str]) -> None:
        self._digests = {client: _digest(token) for client, token in tokens.items()}

    async def verify_token(self, token: str) -> AccessToken | None:
        given = _digest(token)
        found = [client for client, digest in self._digests.items() if hmac.compare_digest(given, digest)]
        return AccessToken(token=token, client_id=found[0], scopes=[]) if found else None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


class _Lines:
    """The streams as the text files that the SDK expects."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            async for line in self._reader:
                yield line.decode(errors="replace")
        except ValueError:
            logger.error("a message is over the limit of %d bytes, so the connection ends", stdio.MAX_MESSAGE_BYTES)

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        try:
            await self._writer.drain()
        except ConnectionError:
            logger.info("the client has stopped reading")
