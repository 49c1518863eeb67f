"""Goals and tool results as the content blocks of a user turn."""

from base64 import b64encode
from collections.abc import Sequence

from remit.actors.context import Context
from remit.actors.models.base import Block, Model
from remit.actors.tools.base import ToolResult
from remit.protocol.framing import inert, prompt
from remit.protocol.messages import Contract, Media


def goal_blocks(ctx: Context, model: Model, contract: Contract) -> list[Block]:
    return [*_media_blocks(ctx, model, contract.attachments), {"type": "text", "text": prompt(contract)}]


def result_block(ctx: Context, model: Model, call: Block, result: ToolResult) -> Block:
    text = inert(result.text) if result.text.strip() else "(no output)"
    block: Block = {"type": "tool_result", "tool_use_id": call["id"], "content": text}
    if result.is_error:
        block["is_error"] = True
    elif result.media:
        block["content"] = [{"type": "text", "text": text}, *_media_blocks(ctx, model, result.media)]
    return block


def _media_blocks(ctx: Context, model: Model, media: Sequence[Media]) -> list[Block]:
    blocks: list[Block] = []
    for item in media:
        if model.accepts(item.media_type):
            source = {"type": "base64", "media_type": item.media_type, "data": b64encode(item.data).decode()}
            blocks.append({"type": "image" if item.media_type.startswith("image/") else "document", "source": source})
        else:
            blocks.append({"type": "text", "text": f"[{item.media_type} left out: this model cannot read it]"})
    return blocks
