"""Turns in the shape that fast-agent's hooks read and change: text, tool calls and tool results as MCP types."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mcp_types import CallToolRequest, CallToolRequestParams, CallToolResult, TextContent

from remit.protocol.content import Block, text_of

_STOP_REASONS = {
    "end_turn": "endTurn",
    "stop_sequence": "stopSequence",
    "max_tokens": "maxTokens",
    "tool_use": "toolUse",
    "pause_turn": "pause",
    "refusal": "safety",
}


@dataclass(slots=True)
class HookMessage:
    role: str
    content: list[Any] = field(default_factory=list)
    tool_calls: dict[str, CallToolRequest] | None = None
    tool_results: dict[str, CallToolResult] | None = None
    stop_reason: str | None = None

    def first_text(self) -> str:
        return next(iter(texts_in(self.content)), "<no text>")

    def last_text(self) -> str | None:
        return next(reversed(texts_in(self.content)), None)

    def all_text(self) -> str:
        return "\n".join(texts_in(self.content))

    def add_text(self, to_add: str) -> TextContent:
        self.content.append(added := TextContent(text=to_add))
        return added


def texts_in(content: Sequence[Any]) -> list[str]:
    return [each.text for each in content if hasattr(each, "text")]


def request_for(name: str, arguments: dict[str, Any]) -> CallToolRequest:
    return CallToolRequest(params=CallToolRequestParams(name=name, arguments=copy.deepcopy(arguments)))


def result_for(text: str, is_error: bool) -> CallToolResult:
    return CallToolResult(content=[TextContent(text=text)], is_error=is_error)


def message_of(role: str, blocks: Sequence[Block], stop_reason: str | None = None) -> HookMessage:
    """A copy. Media and thinking are left out."""
    texts = [TextContent(text=block["text"]) for block in blocks if block["type"] == "text"]
    calls = {block["id"]: request_for(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"}
    results = {
        block["tool_use_id"]: result_for(text_of(block["content"]), bool(block.get("is_error")))
        for block in blocks
        if block["type"] == "tool_result"
    }
    if role == "assistant":
        stop_reason = _STOP_REASONS.get(stop_reason or ("tool_use" if calls else "end_turn"), "error")
    return HookMessage(role, texts, calls or None, results or None, stop_reason)
