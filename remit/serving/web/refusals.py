"""Errors as a caller is told them."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import remit
from remit.serving.web.shown import as_json

logger = logging.getLogger("remit")
_MOST_PROBLEMS = 5
# The message of any other error may name a file, a server or the code, so it goes to the log alone.
_KNOWN: dict[type[Exception], tuple[int, str | None]] = {
    remit.NotFound: (404, None),
    remit.Busy: (409, None),
    remit.Conflict: (409, None),
    remit.AlreadyAnswered: (409, None),
    remit.DefinitionError: (422, None),
    remit.Blocked: (422, None),
    remit.CodecError: (422, "A value in the request cannot be stored."),
    remit.Overloaded: (503, None),
    remit.Closed: (503, "The server is shutting down. Try again."),
    remit.Unavailable: (503, "The server cannot reach its journal. Try again."),
    remit.NoWorker: (503, "No worker can take the run now. Try again."),
    remit.ReplayError: (409, "This version of the service cannot go on with the run. It is left as it was."),
}


class Problem(BaseModel):
    """The body of a refusal."""

    error: str


REFUSALS: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, "5XX": {"model": Problem}}
"""As OpenAPI is told of them."""


class HttpRefusal(NamedTuple):
    status: int
    reason: str
    headers: Mapping[str, str] | None = None

    def response(self) -> Response:
        usual = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status, {})
        headers = {**usual, **(self.headers or {})}
        return Response(as_json({"error": self.reason}), self.status, headers, "application/json")


def refusal_for(error: Exception) -> HttpRefusal:
    if isinstance(error, HTTPException):
        return HttpRefusal(error.status_code, str(error.detail), error.headers)
    if isinstance(error, RequestValidationError):
        problems = [f"{'.'.join(map(str, each['loc'])):.200}: {each['msg']:.300}" for each in error.errors()]
        return HttpRefusal(422, "; ".join(problems[:_MOST_PROBLEMS]))
    for kind, (status, reason) in _KNOWN.items():
        if isinstance(error, kind):
            if reason is not None:
                logger.warning("a request was refused: %s", error)
            return HttpRefusal(status, reason or str(error))
    logger.error("a request failed", exc_info=error)
    return HttpRefusal(500, "The request failed on the server, whose log has the cause.")


async def refuse(request: Request, error: Exception) -> Response:
    return refusal_for(error).response()
