"""Puts the app together."""

import re
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute

from remit import Definition, DefinitionError, Model, RemitError, System, suggest
from remit.serving.web import ag_ui_routes, runs
from remit.serving.web.a2a_routes import A2aRoutes
from remit.serving.web.callers import Authenticate
from remit.serving.web.guard import WebGuard
from remit.serving.web.limits import Limits, OpenStreams
from remit.serving.web.refusals import REFUSALS, refuse
from remit.serving.web.visits import Served

ROUTES: list[BaseRoute] = [*ag_ui_routes.routes, *runs.router.routes]
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+")


def app(
    system: System,
    *,
    authenticate: Authenticate | None = None,
    actors: Sequence[Definition | str] = (),
    model: str | Model | None = None,
    shared_state: Collection[str] = (),
    hosts: Collection[str] | None = None,
    origins: Collection[str] = (),
    open_paths: Collection[str] = (),
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI app that serves `system`. Routes that you add to it stand behind the same guard.

    `authenticate(request)` gives a principal's name, a `Caller`, or `None` to refuse. Without it only loopback is
    served, and the caller is the operator. `actors` may be sent messages; by default that is the system's root.
    """
    lists = {
        "actors": actors,
        "shared_state": shared_state,
        "hosts": hosts,
        "origins": origins,
        "open_paths": open_paths,
    }
    for option, given in lists.items():
        if isinstance(given, str):
            raise DefinitionError(f"{option} is a list. Write {option}=[{given!r}].")
    limits, origins = limits or Limits(), [_origin(each) for each in origins]
    served = Served(system, _names(system, actors), model, shared_state, limits, OpenStreams(limits))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with system:
            await system.recover()
            yield

    web = FastAPI(
        title=served.actors[0],
        lifespan=lifespan,
        docs_url=None,  # Those pages load their scripts from another site.
        redoc_url=None,
        max_body_size=limits.body_bytes,
        responses=REFUSALS,
        exception_handlers=dict.fromkeys([HTTPException, RequestValidationError, RemitError, Exception], refuse),
    )
    web.add_middleware(WebGuard, served, authenticate, hosts, origins, open_paths)
    if origins:
        web.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["Retry-After", "Location"],
        )
    # An included router would be one more layer for each request to pass.
    web.router.routes += [*ROUTES, *A2aRoutes(served, authenticate is not None).routes]
    return web


def _names(system: System, actors: Sequence[Definition | str]) -> list[str]:
    names = [actor if isinstance(actor, str) else actor.name for actor in actors or [system.root]]
    for name in names:
        if name not in system.definitions:
            raise DefinitionError(f"the system has no actor named {name!r}. {suggest(name, system.definitions)}")
    return names


def _origin(given: str) -> str:
    if not _ORIGIN.fullmatch(origin := given.lower().removesuffix("/")):
        raise DefinitionError(f"{given!r} is not an origin. Name each site, as in https://shop.example.")
    return origin
