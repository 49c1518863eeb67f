"""Goals and tool results as the content blocks of a user turn. They do not depend on the model in use."""

from base64 import b64encode
from collections.abc import Sequence

from remit.protocol.content import Block, ToolResult
from remit.protocol.framing import inert, prompt
from remit.protocol.messages import Contract, Media


def goal_blocks(contract: Contract) -> list[Block]:
    text = {"type": "text", "text": prompt(contract)}
    return [*map(_media_block, contract.attachments), text] if contract.attachments else [text]


def result_blocks(calls: Sequence[Block], results: Sequence[ToolResult]) -> list[Block]:
    blocks: list[Block] = []
    after: list[Block] = []
    for result in results:
        text = inert(result.text) if result.text.strip() else "(no output)"
        blocks.append(block := {"type": "tool_result", "tool_use_id": calls[len(blocks)]["id"], "content": text})
        if result.is_error:
            block["is_error"] = True
            after += map(_media_block, result.media)  # An error result may hold only text.
        elif result.media:
            block["content"] = [{"type": "text", "text": text}, *map(_media_block, result.media)]
    blocks += after
    return blocks


def _media_block(item: Media) -> Block:
    media_type = item.media_type.partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    source = {"type": "base64", "media_type": media_type, "data": b64encode(item.data).decode()}
    if media_type.startswith("image/"):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": inert(item.name[:200])} if item.name else {})
