"""What the commands, the console and the servers share about a person's answer."""

import getpass
import json
import os
from collections.abc import AsyncIterator
from time import localtime, strftime, time
from typing import Any

from remit import Answer, DefinitionError, Event, Outcome, Question, System
from remit.records import EXPIRED, TIME_UP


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


def for_a_person(outcome: Outcome) -> list[Question]:
    return [question for question in outcome.waiting if question.needs_person]


async def events_after(system: System, run_id: str, after: int) -> AsyncIterator[Event]:
    """For a run that waited and goes on without us: what follows, until it next ends or waits."""
    async for event in system.watch(run_id, after=after, through_waits=True):
        yield event
        if event.kind == "run_finished":
            return


def verdict_of(answer: Answer) -> str:
    if answer == TIME_UP:
        return "the time is up"
    return "expired" if answer == EXPIRED else {True: "approved", False: "denied", None: "answered"}[answer.approve]


def moment(seconds: float) -> str:
    try:
        return strftime("%Y-%m-%d %H:%M:%S %Z", localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "the end of time"


def expiry(question: Question) -> str:
    """A sentence, or nothing for a question that stays open and for a timer, whose prompt has its time."""
    if (expires := question.expires) is None or question.kind == "timer":
        return ""
    if question.kind == "signal":
        return f"It times out at {moment(expires)}."
    if expires <= time():
        return f"It expired at {moment(expires)}, which counts as a denial."
    return f"It expires at {moment(expires)}, and is then denied."
