"""Each of fast-agent's `tool_hooks` as a `Hook`. Those change the message that they are shown, and return nothing."""

import copy
from collections.abc import Callable, Sequence
from inspect import isawaitable
from typing import Any

from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.core.hooks import Hook
from remit.actors.models.base import Reply, Request, Turn
from remit.cards.hook_contexts import HookContext, UnsupportedUse
from remit.cards.hook_messages import HookMessage, message_of, request_for, result_for, texts_in
from remit.protocol.content import ToolCall, ToolResult
from remit.protocol.errors import Blocked
from remit.protocol.framing import as_text


class _CardFunction(Hook):
    """As in fast-agent, it sees the card's own agent and none below it."""

    def __init__(self, agent: str, event: str, function: Callable[[HookContext], Any]) -> None:
        self._agent, self._event, self._function = agent, event, function

    async def _changes(self, ctx: Context, message: HookMessage) -> bool:
        """Show `message` to the function, and say whether that changed it."""
        if ctx.definition.name != self._agent:
            return False
        turns, before = Transcript.of(ctx.history).turns, copy.deepcopy(message)

        def history() -> list[HookMessage]:
            return [message_of(turn["role"], turn["content"]) for turn in turns]

        context = HookContext(self._agent, self._event, message, _rounds_in(turns), history)
        if isawaitable(given := self._function(context)):
            await given
        context.require_history_unchanged()
        return message != before


def _rounds_in(turns: Sequence[Turn]) -> int:
    rounds = 0
    for turn in reversed(turns):
        if turn["role"] == "user":
            if not any(block["type"] == "tool_result" for block in turn["content"]):
                break
            rounds += 1
    return rounds


class BeforeLlmCall(_CardFunction):
    async def before_model(self, ctx: Context, request: Request) -> None:
        last = request.transcript[request.length - 1]
        if await self._changes(ctx, message_of(last["role"], last["content"])):
            raise UnsupportedUse(
                "before_llm_call changed a message that is already stored. Use a Hook's on_submit or before_model."
            )


class AfterLlmCall(_CardFunction):
    async def after_model(self, ctx: Context, reply: Reply) -> Reply | None:
        if not await self._changes(ctx, message := message_of("assistant", reply.content, reply.stop_reason)):
            return None
        others = [block for block in reply.content if block["type"] not in ("text", "tool_use")]
        texts = [{"type": "text", "text": text} for text in texts_in(message.content) if text]
        calls = [
            {"type": "tool_use", "id": id, "name": call.params.name, "input": call.params.arguments or {}}
            for id, call in (message.tool_calls or {}).items()
        ]
        if message.stop_reason == "endTurn":
            return reply._replace(content=[*others, *texts], stop_reason="end_turn")
        reason = "tool_use" if message.stop_reason == "toolUse" else reply.stop_reason
        return reply._replace(content=[*others, *texts, *calls], stop_reason=reason)


class BeforeToolCall(_CardFunction):
    async def before_tool(self, ctx: Context, call: ToolCall) -> ToolCall | None:
        calls = {call.id: request_for(call.name, call.arguments)}
        message = HookMessage("assistant", tool_calls=calls, stop_reason="toolUse")
        try:
            if not await self._changes(ctx, message):
                return None
        except UnsupportedUse:
            raise
        except Exception as error:
            # Raising is how such a hook refuses a call.
            raise Blocked(f"A hook refused this call: {error}") from error
        if not (left := message.tool_calls):
            raise Blocked("A hook removed this call, and it did not run.")
        if left.keys() != {call.id}:
            raise UnsupportedUse("before_tool_call may change or remove the call that it is shown, but add none.")
        return ToolCall(left[call.id].params.name, left[call.id].params.arguments or {}, call.id)


class AfterToolCall(_CardFunction):
    async def after_tool(self, ctx: Context, call: ToolCall, result: ToolResult) -> ToolResult | None:
        message = HookMessage("user", tool_results={call.id: result_for(result.text, result.is_error)})
        if not await self._changes(ctx, message):
            return None
        if (changed := (message.tool_results or {}).get(call.id)) is None:
            raise UnsupportedUse("after_tool_call removed a result, and each call needs one. Change its content.")
        text = "\n".join(texts_in([*changed.content, *message.content]))
        return result._replace(text=text, is_error=bool(changed.is_error))


class AfterTurnComplete(_CardFunction):
    async def after_contract(self, ctx: Context, output: Any) -> str | None:
        message = message_of("assistant", [{"type": "text", "text": as_text(output)}])
        return message.all_text() if await self._changes(ctx, message) else None


ADAPTERS = {
    "before_llm_call": BeforeLlmCall,
    "after_llm_call": AfterLlmCall,
    "before_tool_call": BeforeToolCall,
    "after_tool_call": AfterToolCall,
    "after_turn_complete": AfterTurnComplete,
}
