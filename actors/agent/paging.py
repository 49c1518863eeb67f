"""A tool result that is too long to send becomes an artifact, of which the model gets a preview and can read pages."""

from typing import Any

from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context, keep_product
from remit.actors.journal.records import ArtifactKept
from remit.actors.tools.base import Tool, ToolError
from remit.protocol.content import ToolResult
from remit.protocol.messages import Artifact

COUNT = "long results"
"""The fact that counts them. Each is a fact too, so that it can be read in later turns."""
PREVIEW = 4_000


def shortened(ctx: Context, transcript: Transcript, step: str, name: str, result: ToolResult, limit: int) -> ToolResult:
    text, number = result.text, transcript.facts.get(COUNT, 0) + 1
    transcript.note({"facts": {COUNT: number, f"long result {number}": text}})
    id, summary = f"{step}.long", f"{len(text):,} characters from {name}"
    whole = Artifact(
        id=f"{ctx.run_id}:{id}", kind="tool_result", author=ctx.task.actor_name, summary=summary, content=text
    )
    keep_product(ctx.task, id, False, ArtifactKept, whole, False)
    shown = min(PREVIEW, limit // 2)
    head, tail = shown * 3 // 4, shown // 4
    gap = f"{len(text) - head - tail:,} characters left out. Read on with {PAGER.name}(id={number}, offset={head})."
    return result._replace(text=f"{text[:head]}\n[{gap}]\n{text[-tail:]}")


async def _read(ctx: Context, arguments: dict[str, Any]) -> str:
    id, offset, find = arguments.get("id"), arguments.get("offset") or 0, arguments.get("find") or ""
    if not (isinstance(offset, int) and offset >= 0 and isinstance(find, str)):
        raise ToolError("offset must be a whole number from 0 up, and find a text.")
    facts = Transcript.of(ctx.history).facts
    text: str | None = facts.get(f"long result {id}")
    if text is None:
        raise ToolError(f"There is no long result {id}. The ids are 1 to {facts[COUNT]}.")
    if offset >= len(text):
        raise ToolError(f"Long result {id} has only {len(text)} characters.")
    size = (getattr(ctx.definition, "max_result_chars", None) or len(text)) // 2
    if find:
        if (found := text.find(find, offset)) < 0:
            return f"{find[:100]!r} does not occur after offset {offset}."
        offset = max(offset, found - size // 20)
    end = min(offset + size, len(text))
    onward = f"Read on with offset={end}." if end < len(text) else "That is the end."
    return f"{text[offset:end]}\n[Characters {offset} to {end} of {len(text)}. {onward}]"


# Written out, since deriving it from a signature would slow every import of `Agent`.
PAGER = Tool(
    name="read_long_result",
    description="Read a page of a tool result that was too long to show whole.",
    parameters={
        "type": "object",
        "properties": {
            "id": {"type": "integer", "description": "The number that the shortened result gave."},
            "offset": {"type": "integer", "description": "The character to start from."},
            "find": {"type": "string", "description": "Skip to just before the next place where this text occurs."},
        },
        "required": ["id"],
    },
    run=_read,
    writes=(),
    replayed=True,
)
