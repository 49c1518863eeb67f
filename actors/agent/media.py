"""A transcript keeps all its media. Each model is sent a view of it, with a note in place of what it cannot take."""

from __future__ import annotations

import hashlib
from base64 import b64decode
from typing import TYPE_CHECKING, Any

from remit.actors.agent.transcript import MEDIA, Transcript
from remit.actors.models.base import Block, Model, Turn
from remit.protocol.framing import inert
from remit.protocol.messages import Media

if TYPE_CHECKING:
    from remit.actors.task import Task

# As base64, which is what the providers' limits count.
MAX_BYTES = {"image": 10 * 2**20, "document": 30 * 2**20}
MAX_PIXELS = 8_000
KIND = "media"


class View:
    """Like the transcript it only grows, so a model's thinking stays bound to what that model saw."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.turns: list[Turn] = []
        self.memo: dict[Any, Any] = {}
        self.left_out: dict[str, tuple[Block, str]] = {}

    def fit(self, block: Block) -> Block:
        if block["type"] == "tool_result" and not isinstance(block["content"], str):
            return block | {"content": [self.fit(inner) for inner in block["content"]]}
        if block["type"] not in MEDIA or (why := _objection(self.model, block)) is None:
            return block
        what = " ".join(filter(None, (block.get("title"), block["source"]["media_type"])))
        key = hashlib.sha256(block["source"]["data"].encode()).hexdigest()[:12]
        self.left_out[key] = block, (note := f"{what} left out: {why}")
        return {"type": "text", "text": inert(f"[{note}]")}


def view_for(task: Task, transcript: Transcript, model: Model) -> tuple[list[Turn], dict[Any, Any]]:
    """The turns and the memo of a request. What is left out for the first time becomes an artifact and a caveat."""
    view: View = transcript.memo.setdefault((View, id(model)), View(model))
    for turn in transcript.turns[len(view.turns) :]:
        view.turns.append(turn | {"content": [view.fit(block) for block in turn["content"]]})
    run = task.run
    for key, (block, note) in view.left_out.items():
        step = f"{task.path}.x{key}"
        if f"x{key}" not in transcript.facts and ("artifact", step) not in run.past:
            source = block["source"]
            item = Media(media_type=source["media_type"], data=b64decode(source["data"]), name=block.get("title", ""))
            run.once("caveat", step, task.actor.name, f"{note} ({model.name}). It is kept as {run.id}:{step}")
            run.keep(step, task.actor.name, KIND, item, note)
    return view.turns, view.memo


def remember_left_out(task: Task, transcript: Transcript) -> None:
    """So that later turns do not report it again. Taken from the journal, since a replay builds no views."""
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
