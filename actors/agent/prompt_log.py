"""Journals what each model call is sent, as little as says it: only what is new since the transcript's last call.

`records.Prompt` describes the form, and `sent_requests.py` reads it back.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

from remit.actors.agent.transcript import Transcript
from remit.actors.core.run_state import RunState
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import Offer, Turn, without_servers
from remit.protocol.framing import as_json

_STORED = "stored form"


def prompt_of(run: RunState, id: str, transcript: Transcript, offer: Offer) -> r.Prompt:
    """For the record of the call `id`, which must then be written."""
    entries = transcript.entries
    after, count, offered = transcript.logged
    transcript.logged = id, (length := len(entries)), offer
    if offer is offered and transcript.plain_until == length == count + 2:
        return True
    part = _part(run, offer.memo.get(_STORED) or _stored(offer))
    if length == 2 and after is None and len(goal := entries[0].get("content", ())) == 1:
        return None, part, goal[0]["text"]
    new = [entry for entry in entries[count:] if "facts" not in entry]
    if offered is None and type(after) is str:  # That call was replayed, perhaps by other code.
        return after, part, new, checksum_of(transcript.turns)
    return after, part, new


def note_change(run: RunState, step: Step, before: Sequence[Turn], sent: Sequence[Turn]) -> None:
    """The call that has just been recorded is sent other turns than `before`."""
    places: dict[bytes, int] = {}
    pieces: list[Any] = []
    for index, turn in enumerate(sent):
        place = pieces[-1][1] if pieces and type(pieces[-1]) is list else index
        if place >= len(before) or turn != before[place]:
            places = places or {as_json(each): number for number, each in enumerate(before)}
            place = places.get(as_json(turn))
        if place is None:
            pieces.append(_part(run, (as_json(turn),)))
        elif pieces and type(pieces[-1]) is list and pieces[-1][1] == place:
            pieces[-1][1] += 1
        else:
            pieces.append([place, place + 1])
    if pieces != [[0, len(before)]]:
        step.write(r.PromptChanged, pieces)


def checksum_of(turns: Sequence[Turn]) -> int:
    return zlib.crc32(as_json(turns))


def _stored(offer: Offer) -> tuple[str, bytes]:
    """Long lists of tools are common, so one is compressed once for all runs."""
    tools = b""
    if offer.tools:
        tools = zlib.compress(as_json([without_servers(offer.tools), [spec["name"] for spec in offer.deferred]]))
    stored = offer.memo[_STORED] = offer.system, tools
    return stored


def _part(run: RunState, value: tuple[Any, ...]) -> r.Part:
    if (numbers := run.prompt_parts) is None:
        if not (known := parts_in(run.log.stored.records)):
            return value  # Very many runs may be at their first call, so that keeps nothing.
        numbers = run.prompt_parts = {part: number for number, part in enumerate(known)}
    if (number := numbers.get(value)) is not None:
        return number
    numbers[value] = len(numbers)
    return value


def parts_in(records: Sequence[r.Record]) -> list[tuple[Any, ...]]:
    """In the order of their numbers."""
    parts: list[tuple[Any, ...]] = []
    for record in records:
        if type(record) is r.PromptChanged:
            parts += [piece for piece in record.pieces if type(piece) is tuple]
        elif type(record) is r.ModelCalled and type(record.prompt) is tuple and type(record.prompt[1]) is tuple:
            parts.append(record.prompt[1])
    return parts
