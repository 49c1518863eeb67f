"""OpenTelemetry spans by the GenAI conventions, for tasks, model calls and tool calls.

Each span is current while its work runs, so the spans of SDKs and of the user's own code nest under it.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from remit.actors.core.exceptions import Suspended
from remit.actors.models.base import Block, Model, Reply, Request, text_of
from remit.protocol.framing import as_text

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from remit.actors.core.task import Task
    from remit.actors.tools.base import ToolResult

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def find_tracer() -> Tracer | None:
    """A tracer if the program has set a provider. One that has not imported OpenTelemetry cannot have."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    # Another thread may be half-way through importing it.
    if not hasattr(trace, "get_tracer_provider"):
        return None
    unset = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if unset else Tracer()


class Tracer:
    def __init__(self) -> None:
        from opentelemetry import trace

        self._trace, self._tracer = trace, trace.get_tracer("remit")
        self._content = os.environ.get(CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")

    async def task(self, task: Task) -> None:
        from remit.actors.agent.agent import Agent

        run, name = task.run, task.actor.name
        if ("finished", task.path) in run.past:  # It had its span when it first ran.
            return await task.perform()
        kind = "agent" if isinstance(task.actor.definition, Agent) else "workflow"
        attributes = {
            f"gen_ai.{kind}.name": name,
            "gen_ai.conversation.id": run.submission.conversation,
            "remit.run.id": run.id,
            "remit.task.id": task.path,
        }
        with self._span(f"invoke_{kind}", name, attributes) as span:
            await task.perform()
            span.set_attributes({"remit.status": str(task.status), "remit.owner": task.owner or name})
            if task.failure is not None and task.status != "cancelled":
                self._fail(span, task.failure.kind, task.failure.message)

    async def chat(self, task: Task, model: Model, request: Request, work: Awaitable[Reply]) -> Reply:
        attributes = {
            "gen_ai.provider.name": getattr(model, "sdk", type(model).__name__),
            "gen_ai.request.model": model.name,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.conversation.id": task.run.submission.conversation,
        }
        with self._span("chat", model.name, attributes, kind="CLIENT") as span:
            if self._content:
                span.set_attribute("gen_ai.system_instructions", _json([_text(request.system)]))
                turns = [_message(turn["role"], turn["content"]) for turn in request.messages]
                span.set_attribute("gen_ai.input.messages", _json(turns))
            reply = await work
            span.set_attributes(
                {
                    "gen_ai.response.model": reply.model or model.name,
                    "gen_ai.response.finish_reasons": [reply.stop_reason],
                    "gen_ai.usage.input_tokens": reply.input_tokens,
                    "gen_ai.usage.output_tokens": reply.output_tokens,
                    "gen_ai.usage.cache_read.input_tokens": reply.cache_read_tokens,
                    "gen_ai.usage.cache_creation.input_tokens": reply.cache_write_tokens,
                }
            )
            if reply.cost is not None:
                span.set_attribute("remit.cost", reply.cost)
            if self._content:
                message = _message("assistant", reply.content) | {"finish_reason": reply.stop_reason}
                span.set_attribute("gen_ai.output.messages", _json([message]))
            return reply

    async def tool(self, call: Block, work: Awaitable[ToolResult]) -> ToolResult:
        name = call["name"]
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call["id"], "gen_ai.tool.type": "function"}
        with self._span("execute_tool", name, attributes) as span:
            if self._content:
                span.set_attribute("gen_ai.tool.call.arguments", as_text(call["input"]))
            result = await work
            if self._content:
                span.set_attribute("gen_ai.tool.call.result", result.text)
            if result.is_error:
                self._fail(span, "tool_error", result.text)
            return result

    @contextmanager
    def _span(self, operation: str, of: str, attributes: dict[str, Any], kind: str = "INTERNAL") -> Iterator[Span]:
        given = {key: value for key, value in attributes.items() if value is not None}
        with self._tracer.start_as_current_span(
            f"{operation} {of}",
            kind=self._trace.SpanKind[kind],
            attributes={"gen_ai.operation.name": operation, **given},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except (Suspended, asyncio.CancelledError) as stop:
                span.set_attribute("remit.status", "waiting" if isinstance(stop, Suspended) else "cancelled")
                raise
            except Exception as error:
                self._fail(span, type(error).__name__, str(error))
                raise

    def _fail(self, span: Span, kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        # An error's text often quotes its input, so it counts as content.
        span.set_status(self._trace.StatusCode.ERROR, message if self._content else None)


def _message(role: str, content: list[Block]) -> dict[str, Any]:
    return {"role": role, "parts": [_part(block) for block in content]}


def _part(block: Block) -> dict[str, Any]:
    if block["type"] == "tool_use":
        return {"type": "tool_call", "id": block["id"], "name": block["name"], "arguments": block["input"]}
    if block["type"] == "tool_result":
        return {"type": "tool_call_response", "id": block["tool_use_id"], "response": text_of(block.get("content", ""))}
    return _text(block["text"]) if block["type"] == "text" else {"type": block["type"]}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _json(value: Any) -> str:
    return to_json(value, fallback=str).decode()
