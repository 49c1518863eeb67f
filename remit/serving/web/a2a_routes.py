"""Where A2A is served. The SDK is an extra and is slow to import, so it is loaded by the first request."""

from importlib.util import find_spec

from fastapi import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from remit.extending import missing_extra
from remit.serving.web.visits import Served

PATH = "/a2a"
CARD_PATH = "/.well-known/agent-card.json"


class A2aRoutes:
    def __init__(self, served: Served, has_authentication: bool) -> None:
        self._served, self._has_authentication = served, has_authentication
        self._app: ASGIApp | None = None
        self.routes = [Route(path, self) for path in (CARD_PATH, PATH, f"{PATH}/{{rest:path}}")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            if find_spec("a2a") is None:
                raise HTTPException(501, missing_extra("Serving A2A", "a2a"))
            from remit.serving.web.a2a.endpoints import router_for

            self._app = router_for(self._served, self._has_authentication, PATH)
        await self._app(scope, receive, send)
