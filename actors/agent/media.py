"""A transcript keeps all its media. Each model is sent a view of it, with a note in place of what it cannot take."""

from __future__ import annotations

import hashlib
from base64 import b64decode
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from remit.actors.agent.transcript import MEDIA, THINKING, Transcript
from remit.actors.models.base import Block, Model, ModelError, Reply, Request, Turn
from remit.protocol.framing import inert
from remit.protocol.messages import Media

if TYPE_CHECKING:
    from remit.actors.core.task import Task

# As base64, which is what the providers' limits count.
MAX_BYTES = {"image": 10 * 2**20, "document": 30 * 2**20}
MAX_PIXELS = 8_000
MAX_TRIED_SINGLY = 8
KIND = "media"


class View:
    """Like the transcript it only grows, so a model's thinking stays bound to what that model saw."""

    def __init__(self, model: Model, suspects: Collection[str] = ()) -> None:
        self.model, self.suspects = model, suspects
        self.turns: list[Turn] = []
        self.memo: dict[Any, Any] = {}
        self.shown: dict[str, int] = {}
        """The turn in which each piece of media first appears."""
        self.left_out: dict[str, tuple[Block, str]] = {}

    def of(self, task: Task, transcript: Transcript, request: Request) -> Request:
        for turn in transcript.turns[len(self.turns) :]:
            self.turns.append(turn | {"content": [self._fit(task, transcript, block) for block in turn["content"]]})
        return replace(request, transcript=self.turns, memo=self.memo)

    def _fit(self, task: Task, transcript: Transcript, block: Block) -> Block:
        if block["type"] == "tool_result" and not isinstance(block["content"], str):
            return block | {"content": [self._fit(task, transcript, inner) for inner in block["content"]]}
        if block["type"] not in MEDIA:
            return block
        media_type, data = block["source"]["media_type"], block["source"]["data"]
        why = _objection(self.model, block)
        # What one vendor refuses, another may take.
        refuser = "" if why else getattr(self.model, "sdk", self.model.name)
        key = hashlib.sha256(f"{refuser} {media_type} {data}".encode()).hexdigest()[:12]
        if why is None and key not in self.suspects and not _is_reported(task, transcript, key):
            self.shown.setdefault(key, len(self.turns))
            return block
        note = f"{block.get('title', '')} {media_type} left out: {why or 'the provider refused it'}".strip()
        self.left_out[key] = block, note
        return {"type": "text", "text": inert(f"[{note}]")}

    def guesses(self) -> Iterator[list[str]]:
        """What the provider may have refused, the least first. Thinking is bound to all before it, so that stays."""
        replied = thought = -1
        for index, turn in enumerate(self.turns):
            if turn["role"] == "assistant":
                replied = index
                thought = index if any(block["type"] in THINKING for block in turn["content"]) else thought
        new = [key for key, index in self.shown.items() if index > replied]
        if 1 < len(new) <= MAX_TRIED_SINGLY:
            yield from ([key] for key in new)
        if new:
            yield new
        if (unbound := [key for key, index in self.shown.items() if index > thought]) != new:
            yield unbound

    def report(self, task: Task, transcript: Transcript, refusal: str = "") -> None:
        """What is left out for the first time becomes an artifact and a caveat."""
        run, actor = task.run, task.actor.name
        for key, (block, note) in self.left_out.items():
            if not _is_reported(task, transcript, key):
                step, source, name = f"{task.path}.x{key}", block["source"], block.get("title", "")
                item = Media(media_type=source["media_type"], data=b64decode(source["data"]), name=name)
                run.once("caveat", step, actor, f"{note} ({refusal or self.model.name}). It is kept as {run.id}:{step}")
                run.keep(step, actor, KIND, item, note)


async def complete_with_media(task: Task, transcript: Transcript, model: Model, request: Request) -> Reply:
    """Only the provider can tell a corrupt or encrypted file, and it seldom says which, so that is found by trying."""
    complete, place = task.run.runtime.models.complete, (View, id(model))
    view: View = transcript.memo.setdefault(place, View(model))
    fitted = view.of(task, transcript, request)
    view.report(task, transcript)
    try:
        return await complete(model, fitted)
    except ModelError as refusal:
        for suspects in view.guesses() if refusal.bad_media else ():
            trial = View(model, suspects)
            try:
                reply = await complete(model, trial.of(task, transcript, request))
            except ModelError as error:
                if error.bad_media:
                    continue
                raise
            transcript.memo[place] = trial
            trial.report(task, transcript, str(refusal))
            return reply
        raise


def _is_reported(task: Task, transcript: Transcript, key: str) -> bool:
    return f"x{key}" in transcript.facts or ("artifact", f"{task.path}.x{key}") in task.run.past


def remember_left_out(task: Task, transcript: Transcript) -> None:
    """So that later turns neither report it nor try it again. From the journal: a replay builds no views."""
    prefix = f"{task.path}.x"
    keys = [record.step[len(prefix) :] for record in task.run.products(task.path) if record.step.startswith(prefix)]
    if keys:
        transcript.note({"facts": {f"x{key}": True for key in keys}})


def _objection(model: Model, block: Block) -> str | None:
    media_type, data = block["source"]["media_type"], block["source"]["data"]
    if not model.accepts(media_type):
        return "this model cannot read it"
    if not data:
        return "it is empty"
    if len(data) > (limit := MAX_BYTES[block["type"]]):
        return f"it is over the limit of {limit * 3 / 4 / 2**20:g} MB"
    header = b64decode(data[:32])
    if header[12:16] == b"IHDR" and max(int.from_bytes(header[16:20]), int.from_bytes(header[20:24])) > MAX_PIXELS:
        return f"it is over the limit of {MAX_PIXELS:,} pixels a side"
    return None
