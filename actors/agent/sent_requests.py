"""What a model call was sent, rebuilt from what `prompt_log.py` journaled."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json

from remit.actors.agent.content import result_blocks
from remit.actors.agent.prompt_log import checksum_of, parts_in
from remit.actors.agent.transcript import Transcript
from remit.actors.core.history import History
from remit.actors.journal import records as r
from remit.actors.journal.journal import Journal
from remit.actors.journal.origins import submission_of
from remit.actors.journal.records import Record
from remit.actors.journal.run_log import RunLog
from remit.actors.journal.summary import submission_in
from remit.actors.models.base import Turn
from remit.protocol.content import Block, ToolResult
from remit.protocol.errors import NotFound

_NOT_KEPT = "The journal does not hold what this call was sent: an earlier release made it, or a call before it."
_ERASED = "The messages were erased with an earlier turn of the conversation, which they may have quoted."
_NO_HISTORY = "The messages began with turns that the conversation no longer has."
_OTHER_CODE = "The run was resumed by code that words its earlier messages differently. They are shown as first sent."


@dataclass
class SentRequest:
    """What a model call was sent, after compaction and hooks, and before it was put in its provider's format.

    `deferred` names the tools that the model could search for. `gap` says why any of this is not exact.
    """

    system: str = ""
    tools: list[Block] = field(default_factory=list)
    deferred: list[str] = field(default_factory=list)
    messages: list[Turn] = field(default_factory=list)
    gap: str = ""


class _Link(NamedTuple):
    """One try of a call. `before` is the try that it adds to, or else what a `Prompt` says of its beginning."""

    before: Any
    offer: tuple[Any, ...] | None
    entries: list[Any] | None
    checksum: int | None
    changes: list[r.PromptChanged]


async def sent_request(journal: Journal, log: RunLog, step: str) -> SentRequest:
    """What the last try of the model call `step` was sent. Earlier turns of its conversation come from `journal`."""
    parts = parts_in(records := log.records)
    if (last := _links(records, parts).get(step)) is None:
        raise NotFound(f"run {submission_in(records).run_id!r} has no model call {step!r}")
    if last.offer is None:
        return SentRequest(gap=_NOT_KEPT)
    system, packed = last.offer
    request, chain = SentRequest(system, *(from_json(zlib.decompress(packed)) if packed else ())), [last]
    while isinstance(chain[-1].before, _Link):
        chain.append(chain[-1].before)
    start = chain[-1].before
    if lost := next((link for link in chain if link.entries is None), None):
        request.gap = _NOT_KEPT if lost.offer is None else _ERASED
    elif (saved := [] if start is None else await _saved(journal, records, *start)) is None:
        request.gap = _NO_HISTORY
    else:
        transcript = Transcript(History(saved))
        checked = next((link for link in chain if link.checksum is not None), None)
        for link in reversed(chain):
            for entry in link.entries or ():
                transcript.note(entry)
            if checked and link is checked and checksum_of(transcript.turns) != checked.checksum:
                request.gap = _OTHER_CODE
        request.messages = transcript.turns
        for change in last.changes:
            request.messages = _changed(request.messages, change, parts)
    return request


def _links(records: Sequence[Record], parts: list[tuple[Any, ...]]) -> dict[str, _Link]:
    links: dict[str, _Link] = {}
    replies: dict[str, r.ModelReplied] = {}
    results: dict[str, r.ToolReturned] = {}
    unknown = _Link(None, None, None, None, [])
    for record in records:
        if isinstance(record, r.ToolReturned):
            results[record.step] = record
        elif isinstance(record, r.ModelReplied):
            if (place := record.step.rpartition("."))[2].isdigit():  # A summary's call has a name there.
                replies[place[0]] = record
        elif isinstance(record, r.PromptChanged):
            links[record.step].changes.append(record)
        elif isinstance(record, r.ModelCalled):
            if (prompt := record.prompt) is None:
                links[record.step] = unknown
            elif prompt is True:
                before = links[(reply := replies[record.step.rpartition(".")[0]]).step]
                links[record.step] = _Link(before, before.offer, _round_of(reply, results), None, [])
            else:
                after, offer, entries, *checksum = prompt
                if isinstance(entries, str):
                    entries = [{"role": "user", "content": [{"type": "text", "text": entries}]}, {"offer": 0}]
                earlier = links.get(after, unknown) if isinstance(after, str) else after
                offer = parts[offer] if isinstance(offer, int) else offer
                links[record.step] = _Link(earlier, offer, entries, checksum[0] if checksum else None, [])
    return links


def _round_of(reply: r.ModelReplied, results: dict[str, r.ToolReturned]) -> list[Turn]:
    """A reply and the results of its calls, which are the steps that follow it."""
    task, _, number = reply.step.rpartition(".")
    content = [block for block in reply.content if block["type"] != "text" or block["text"].strip()]
    calls = [block for block in content if block["type"] == "tool_use"]
    returned = [results[f"{task}.{int(number) + place}"] for place in range(1, len(calls) + 1)]
    answers = [ToolResult(each.text, each.is_error, tuple(each.media)) for each in returned]
    return [{"role": "assistant", "content": content}, {"role": "user", "content": result_blocks(calls, answers)}]


def _changed(turns: list[Turn], change: r.PromptChanged, parts: list[tuple[Any, ...]]) -> list[Turn]:
    sent: list[Turn] = []
    for piece in change.pieces:
        if isinstance(piece, list):
            sent += turns[piece[0] : piece[1]]
        else:
            sent.append(from_json((parts[piece] if isinstance(piece, int) else piece)[0]))
    return sent


async def _saved(journal: Journal, run: Sequence[Record], key: str, count: int) -> list[Any] | None:
    """How a history began. A rewind drops turns only from the end, so it is whole if the run's own turn is there."""
    sent = submission_in(run)
    try:
        records = await journal.conversation_records(sent.conversation or "")
    except NotFound:
        return None
    own = (each for each in records if isinstance(each, r.TurnQueued) and each.step == sent.run_id)
    entries = [entry for each in records if isinstance(each, r.TurnEnded) for entry in each.added.get(key, ())]
    return entries[:count] if any(submission_of(each, run) for each in own) and len(entries) >= count else None
