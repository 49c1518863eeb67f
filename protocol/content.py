"""What models and tools give each other. Blocks have the shapes of Anthropic's Messages API."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from remit.protocol.messages import Media

Block = dict[str, Any]
TRANSFER = "transfer_to_"
"""With a target's name, the tool by which an agent hands off."""
ESCALATE = "escalate"
"""The tool by which an agent gives up."""


@dataclass(slots=True)
class ToolCall:
    """A model's request to run a tool. `id` is the model's own name for the call."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""


class ToolResult(NamedTuple):
    """What a tool may return when text is not enough. Any other value is given to the model as text or JSON.

    `raised` names the class of the exception that the result stands for, for hooks. It is not recorded.
    """

    text: str
    is_error: bool = False
    media: tuple[Media, ...] = ()
    unknown: bool = False
    raised: str = ""


def text_of(content: str | Sequence[Block]) -> str:
    if isinstance(content, str):
        return content
    text = ""
    for block in content:
        if block["type"] == "text":
            text += block["text"]
    return text
