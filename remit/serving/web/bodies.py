"""The body of a request that begins a stream.

FastAPI would take longer to read it, and would keep it in three forms for as long as the stream lasts.
"""

import json
from typing import TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from remit import DefinitionError

Body = TypeVar("Body", bound=BaseModel)


async def body_of(request: Request, model: type[Body]) -> Body:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # A page of any site may send a form or plain text without asking first.
    if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
        raise DefinitionError("body: it must be JSON, with the Content-Type application/json.")
    try:
        # Pydantic's own parser refuses half of a surrogate pair, which a browser may send.
        data = json.loads(b"".join([chunk async for chunk in request.stream()]))
    except (ValueError, RecursionError, ClientDisconnect):
        raise DefinitionError("body: it is not valid JSON.") from None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid(error, "body") from None


def invalid(error: ValidationError, *place: str) -> RequestValidationError:
    """`place` says which part of the request was read."""
    return RequestValidationError([each | {"loc": (*place, *each["loc"])} for each in error.errors()])
