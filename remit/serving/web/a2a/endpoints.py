"""The SDK's routes and the agent card, fitted to the app's rules for callers and refusals."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.routes import (
    DefaultServerCallContextBuilder,
    create_agent_card_routes,
    create_jsonrpc_routes,
    create_rest_routes,
)
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from remit.a2a.wire import EXTENSION, JSON
from remit.serving.web.a2a.handler import REFUSAL, REQUEST_SCOPE, JournalHandler
from remit.serving.web.limits import Limits
from remit.serving.web.visits import Served

_CACHE_CONTROL = "private, max-age=300"


class _WithScope(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state[REQUEST_SCOPE] = request.scope
        return context


def router_for(served: Served, has_authentication: bool, path: str) -> Router:
    async def card(request: Request) -> Response:
        url = str(request.url.replace(path=request.scope.get("root_path", "") + path, query=""))
        [route] = create_agent_card_routes(_card(served, has_authentication, url), cache_control=_CACHE_CONTROL)
        response: Response = await route.endpoint(request)
        return response

    handler, builder = JournalHandler(served.system.budget), _WithScope()
    of_sdk = [
        *create_jsonrpc_routes(handler, path, builder, enable_v0_3_compat=True),
        *create_rest_routes(handler, builder, path_prefix=path),
    ]
    # What is not a plain route is for tenants that are named in the path. Here the credentials say who is calling.
    routes = [
        Route(each.path, partial(_respond, each.endpoint, served.limits), methods=each.methods)
        for each in of_sdk
        if isinstance(each, Route)
    ]
    return Router([Route("/.well-known/agent-card.json", card), *routes])


async def _respond(endpoint: Callable[[Request], Awaitable[Response]], limits: Limits, request: Request) -> Response:
    """The SDK knows no HTTP status for overload, and would go on waiting for a run after its client had left."""
    await request.body()
    responding, leaving = asyncio.ensure_future(endpoint(request)), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not responding.done():
            return Response(status_code=204)
    finally:
        responding.cancel()
        leaving.cancel()
    response: Response = refusal.response() if (refusal := request.scope.get(REFUSAL)) else responding.result()
    if isinstance(response, EventSourceResponse):
        response.ping_interval = limits.keep_alive
    return response


def _card(served: Served, has_authentication: bool, url: str) -> types.AgentCard:
    """It has descriptions, and never an instruction."""
    about = {name: served.system.definitions[name].description or f"The agent {name}." for name in served.actors}
    bindings = [("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3")]
    extension = types.AgentExtension(uri=EXTENSION, description="A message id is taken once. Questions have ids.")
    card = types.AgentCard(
        name=served.actors[0],
        description=about[served.actors[0]],
        version=version("remit"),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding=binding, protocol_version=protocol)
            for binding, protocol in bindings
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False, extensions=[extension]),
        default_input_modes=["text/plain", JSON, "image/*", "application/pdf"],
        default_output_modes=["text/plain", JSON],
        skills=[types.AgentSkill(id=name, name=name, description=text, tags=[name]) for name, text in about.items()],
    )
    if has_authentication:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    return card
