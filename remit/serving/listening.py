"""A listening socket, and an ASGI app served on it."""

import asyncio
import socket
import sys
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from remit import RemitError
from remit.serving.access import is_loopback

_SHUTDOWN_SECONDS = 5
_IDLE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that none is closed just as a request is sent on it."""
_OPEN_FILES = 10_240


class HttpPort:
    """Port 0 picks a free one. `hosts` and `origins` are what `site_refusal` should accept for it."""

    def __init__(self, host: str, port: int) -> None:
        host = "127.0.0.1" if host.lower() == "localhost" else host
        family, name = (socket.AF_INET6, f"[{host.lower()}]") if ":" in host else (socket.AF_INET, host.lower())
        try:
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise RemitError(f"cannot listen on {name}:{port}: {error.strerror}. Choose another address.") from error
        # asyncio sets this only on sockets of its own making. Without it, each reply stalls for a delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = self._socket.getsockname()[1]
        self.url = f"http://{name}:{port}"
        self.hosts = [name, "localhost"] if is_loopback(host) else None
        self.origins = [self.url, f"http://localhost:{port}"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    async def serve(self, app: ASGIApp) -> None:
        """Until cancelled or signalled."""
        timeouts: dict[str, Any] = {"timeout_keep_alive": _IDLE_SECONDS, "timeout_graceful_shutdown": _SHUTDOWN_SECONDS}
        web = _Web(uvicorn.Config(app, log_config=None, access_log=False, **timeouts))
        serving = asyncio.create_task(web.serve([self._socket]))
        try:
            await asyncio.shield(serving)
        finally:
            web.should_exit = True
            await serving


def allow_many_connections() -> None:
    """Each stream is an open file, and many systems allow a process only 1,024 until it asks for more."""
    if sys.platform != "win32":
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if most == resource.RLIM_INFINITY else min(most, _OPEN_FILES)
        if 0 <= allowed < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


class _Web(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A call or a stream may last for hours, so its client is hung up on."""
        for connection in list(self.server_state.connections):
            connection.transport.close()
        await super().shutdown(sockets)
