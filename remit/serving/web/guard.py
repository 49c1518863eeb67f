"""What every request passes before it reaches a route, including routes that are added later."""

import inspect
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remit.serving.access import is_loopback, site_refusal
from remit.serving.web.callers import OPERATOR, Authenticate, Caller
from remit.serving.web.refusals import refusal_for
from remit.serving.web.visits import VISIT, Served, Visit

_LOOPBACK_NAMES = ("127.0.0.1", "[::1]", "localhost")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class WebGuard:
    """A request for one of `open_paths` is not authenticated, and has no `Visit`."""

    def __init__(
        self,
        app: ASGIApp,
        served: Served,
        authenticate: Authenticate | None,
        hosts: Collection[str] | None,
        origins: Collection[str],
        open_paths: Collection[str],
    ) -> None:
        self._app, self._served, self._authenticate = app, served, authenticate
        self._origins, self._open_paths = origins, open_paths
        if hosts is None and authenticate is None:
            hosts = _LOOPBACK_NAMES
        self._hosts = None if hosts is None else {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        # What `authenticate` reads of the body, as for a signature, the route reads again.
        read: list[Message] = []

        async def receive_and_keep() -> Message:
            read.append(message := await receive())
            return message

        async def receive_again() -> Message:
            return read.pop(0) if read else await receive()

        try:
            visit = await self._admit(Request(scope, receive_and_keep))
        except ClientDisconnect:
            return None
        except Exception as error:
            return await refusal_for(error).response()(scope, receive, send)
        if visit is None:
            return await self._app(scope, receive_again, send)
        scope[VISIT] = visit
        try:
            await self._app(scope, receive_again, send)
        finally:
            visit.end()

    async def _admit(self, request: Request) -> Visit | None:
        headers = request.headers
        host = headers.get("host", "").lower()
        if refusal := site_refusal(headers, self._hosts, [f"http://{host}", f"https://{host}", *self._origins]):
            raise HTTPException(*refusal)
        if self._authenticate is None:
            _require_local(request, headers)
            return Visit(self._served, OPERATOR)
        if request.scope["path"].removeprefix(request.scope.get("root_path", "")) in self._open_paths:
            return None
        found = self._authenticate(request)
        caller = await found if inspect.isawaitable(found) else found
        if not caller:
            raise HTTPException(401, "The request has no valid credentials.")
        if not isinstance(caller, str | Caller):
            raise TypeError(f"authenticate must give a principal's name, a Caller or None, not {type(caller)}.")
        return Visit(self._served, Caller(str(caller)) if isinstance(caller, str) else caller)


def _require_local(request: Request, headers: Headers) -> None:
    """An app cannot know on which address it will be served, so it looks at where each request comes from."""
    if request.client is None or not is_loopback(request.client.host) or any(map(headers.get, _PROXY_HEADERS)):
        raise HTTPException(403, "Without authenticate=, this app serves only loopback, and not through a proxy.")
