"""Puts the inspector together, and serves it on loopback."""

import secrets
import webbrowser
from collections.abc import Callable, Sequence
from threading import Thread

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException as AnyHttpError
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remit import RemitError, System
from remit.console.answers import os_user
from remit.inspector import actions, pages
from remit.inspector.site import Site
from remit.serving.access import Tokens
from remit.serving.listening import HttpPort
from remit.serving.web import runs
from remit.serving.web.callers import Caller
from remit.serving.web.guard import WebGuard
from remit.serving.web.limits import Limits, OpenStreams
from remit.serving.web.refusals import refusal_for
from remit.serving.web.visits import Served
from remit.text import for_the_command_line

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ENTER = "/enter"


async def inspect(
    system: System,
    *,
    actors: Sequence[str] = (),
    model: str | None = None,
    suggestions: Sequence[str] = (),
    port: int = 0,
    opens_browser: bool = False,
    on_ready: Callable[[str], None],
) -> None:
    """Serve an open system until cancelled. Without `actors` to chat with, it only reads.

    `on_ready` is given the address, which has the token. `suggestions` are messages that a new chat offers.
    """
    with HttpPort("127.0.0.1", port) as place:
        door = Door(place.url.rpartition(":")[2], may_act=bool(actors), home="/chat" if suggestions else "/")
        served = Served(system, actors, model, (), limits := Limits(), OpenStreams(limits))
        web = _application(Site(system, actors, suggestions), served, door, place)
        on_ready(f"{place.url}{_ENTER}?token={door.token}")
        if opens_browser:
            url = f"{place.url}{_ENTER}?token={door.ticket}"
            Thread(target=webbrowser.open, args=[url], daemon=True).start()
        await place.serve(_with_headers(web))


class Door:
    """Trades the launch's token for a cookie, so that no page's address holds it.

    Any user of the machine can read the command that opens a browser, so that gets a `ticket`, which works once.
    """

    def __init__(self, port: str, *, may_act: bool, home: str) -> None:
        self.token, self.ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._known = Tokens({"token": self.token, "ticket": self.ticket})
        self._cookie, self._may_act, self._home = f"remit-{port}", may_act, home
        self._operator = Caller(None, name=os_user(), may_approve=True, is_operator=True)

    async def enter(self, token: str = "") -> Response:
        if (given := self._known.client_of(token)) is None:
            raise _locked()
        if given == "ticket":
            self._known = Tokens({"token": self.token})
        response = RedirectResponse(self._home, 303)
        response.set_cookie(self._cookie, self.token, httponly=True, samesite="strict")
        return response

    def authenticate(self, request: Request) -> Caller:
        if self._known.client_of(request.cookies.get(self._cookie, "")) != "token":
            raise _locked()
        if request.method != "GET" and not self._may_act:
            raise HTTPException(403, "This inspector only reads. To act on runs, start it with a TARGET.")
        return self._operator


def _locked() -> HTTPException:
    return HTTPException(401, "Open the address that the command printed. Each launch has a token of its own.")


def _application(site: Site, served: Served, door: Door, place: HttpPort) -> FastAPI:
    async def refuse(request: Request, error: Exception) -> Response:
        refusal = refusal_for(error)
        if isinstance(error, RemitError):  # The operator may know what a service's caller may not.
            refusal = refusal._replace(reason=for_the_command_line(str(error)))
        if request.url.path.startswith(("/api/", _ENTER)):
            return refusal.response()
        return site.page(request, "problem.html", refusal.status, problem=refusal)

    web = FastAPI(
        openapi_url=None,
        max_body_size=served.limits.body_bytes,
        exception_handlers=dict.fromkeys([AnyHttpError, RequestValidationError, RemitError, Exception], refuse),
    )
    web.state.site = site
    web.add_middleware(WebGuard, served, door.authenticate, place.hosts, (), [_ENTER])
    web.add_api_route(_ENTER, door.enter)
    web.include_router(pages.router)
    web.include_router(actions.router, prefix="/api")
    web.include_router(runs.router, prefix="/api")
    return web


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, send_with_headers)

    return guarded
