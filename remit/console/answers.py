"""What the commands, the console and the servers share about a person's answer."""

import getpass
import json
import os
from collections.abc import AsyncIterator
from time import localtime, strftime, time
from typing import Any

from remit.actors.core.waiting import EXPIRED
from remit.actors.runs.handle import Run
from remit.protocol.errors import DefinitionError
from remit.protocol.events import Event
from remit.protocol.messages import Answer, Question


def os_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def parse_arguments(text: str) -> dict[str, Any]:
    """Edited arguments, as a person typed them."""
    advice = 'Give all of them as one JSON object, such as {"cents": 100}.'
    try:
        arguments = json.loads(text)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise DefinitionError(f"the arguments are not valid JSON: {error}. {advice}") from None
    if not isinstance(arguments, dict):
        raise DefinitionError(f"the arguments have no names. {advice}")
    return arguments


async def events_after(run: Run, seen: Question | None) -> AsyncIterator[Event]:
    """A resumed run tells all from its start. This leaves out what came up to the question that has been `seen`."""
    async for event in run.events():
        if seen is None:
            yield event
        elif event.kind == "question_asked" and event.question.id == seen.id:
            seen = None


def verdict_of(answer: Answer) -> str:
    return "expired" if answer == EXPIRED else {True: "approved", False: "denied", None: "answered"}[answer.approve]


def moment(seconds: float) -> str:
    try:
        return strftime("%Y-%m-%d %H:%M:%S %Z", localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "the end of time"


def expiry(expires: float | None) -> str:
    """A sentence, or nothing for a question that stays open."""
    if expires is None:
        return ""
    if expires <= time():
        return f"It expired at {moment(expires)}, which counts as a denial."
    return f"It expires at {moment(expires)}, and is then denied."
