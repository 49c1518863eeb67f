"""Why a reply ended, in the API's words and in Remit's own."""

from collections.abc import Sequence

from remit.actors.core.output import Output
from remit.actors.models.native import NATIVE
from remit.protocol.content import Block, text_of

OVERFLOW = "model_context_window_exceeded"
PAUSED = ("pause_turn", "compaction")
TRUNCATED = {
    "max_tokens": "the reply was cut off at max_tokens. Raise it with Settings(max_tokens=).",
    OVERFLOW: "the reply was cut off by the model's context window. Send less.",
    "server_timeout": "the reply was cut off by a timeout at the provider. Ask for less at once.",
}
# A hook withheld the reply. It is recorded without its content, and with the hook's words as its `detail`.
BLOCKED, REVISE, HOOK_FAILED = "blocked", "revise", "hook_failed"


def is_answer(reason: str, content: Sequence[Block]) -> bool:
    """Whether the model has finished, and asks for no tool."""
    if reason == "tool_use":
        return not any(block["type"] == "tool_use" for block in content)
    return reason in ("end_turn", "stop_sequence")


def answer_in(content: Sequence[Block], expected: Output | None) -> str:
    """All the text. For a typed answer, what the model said before its last hosted tool's result is only talk.

    So is what it calls commentary.
    """
    if len(content) > 1 and expected is not None and expected.schema is not None:
        content = content[max((place for place, block in enumerate(content) if "tool_use_id" in block), default=0) :]
        if final := text_of([block for block in content if block.get(NATIVE, {}).get("phase") != "commentary"]):
            return final
    return text_of(content)
