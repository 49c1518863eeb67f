"""A run's events as updates for an editor."""

from collections.abc import Iterator
from typing import Any

from acp import schema

from remit.console.words import call_line
from remit.protocol.events import Event, ModelFinished, OwnerChanged, TextDelta, ToolFinished
from remit.protocol.messages import Outcome, Question
from remit.serving.record import asking, details, sendable
from remit.text import fenced, one_line, readable

Update = schema.AgentMessageChunk | schema.AgentThoughtChunk | schema.ToolCallStart | schema.ToolCallProgress

_SHOWN_CHARACTERS = 20_000
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("bash", "process"), "execute"),
    **dict.fromkeys(("read_text_file", "attach_media"), "read"),
    **dict.fromkeys(("list_files", "search_files"), "search"),
    **dict.fromkeys(("write_text_file", "edit_file", "apply_patch"), "edit"),
}


class Updates:
    """For one turn. What the run's owner says is the message, and what the actors under it say are thoughts.

    One model call is streamed at a time. The text of calls that end meanwhile follows it, whole.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._streaming: str | None = None
        self._streamed = 0
        self._unbroken: set[str] = set()
        self._held: list[ModelFinished] = []
        self._last_said = ""
        self._has_text = False
        self._open_calls: set[str] = set()
        self._terminals: dict[str, str] = {}

    def of(self, event: Event) -> Iterator[Update]:
        id = f"{event.run_id}:{event.task_id}"
        match event.kind:
            case "model_started":
                if event.task_id == self._streaming:
                    yield self.say("(That text is withdrawn.)")
                    yield from self._end_stream()
                self._unbroken.add(event.task_id)
            case "text_delta" if event.task_id in self._unbroken:
                yield from self._stream(event)
            case "model_finished":
                yield from self._finish(event)
            case "task_finished" if (self._streaming or "").startswith(f"{event.task_id}."):
                yield from self._end_stream()
            case "run_finished":
                yield from self._end_stream()
            case "owner_changed":
                yield from self._change_owner(event)
            case "tool_started":
                yield self._call(
                    id,
                    title=call_line(event.tool, event.arguments),
                    kind=_KINDS.get(event.tool, "other"),
                    status="in_progress",
                    raw_input=sendable(event.arguments),
                )
            case "tool_finished":
                yield self._result(id, event)

    def say(self, text: str) -> Update:
        return schema.AgentMessageChunk(content=self._paragraph(text))

    def closing(self, outcome: Outcome) -> Iterator[Update]:
        """What is left to say once the run has ended."""
        for id in list(self._open_calls):
            yield self._call(id, status="failed")
        if outcome.ok and outcome.output is not None and (text := readable(outcome.output)) != self._last_said:
            yield self.say(text if isinstance(outcome.output, str) else fenced(text))
        for caveat in outcome.caveats:
            yield self.say(f"Caveat: {caveat}")

    def terminal(self, id: str, terminal_id: str) -> Iterator[Update]:
        self._terminals[id] = terminal_id
        if id in self._open_calls:
            yield self._call(id)

    def prompt_for(self, question: Question) -> tuple[Update, schema.ToolCallUpdate]:
        """The call that a permission prompt belongs to, and the prompt's view of it."""
        fields: dict[str, Any] = {
            "title": call_line(question.tool, question.arguments or {}) if question.tool else one_line(question.prompt),
            "kind": _KINDS.get(question.tool or "", "other"),
            "status": "pending",
            "raw_input": sendable(question.arguments),
            "content": [_content(f"{asking(question)}\n{details(question)}")],
        }
        id = _call_id(question)
        return self._call(id, **fields), schema.ToolCallUpdate(tool_call_id=id, **fields)

    def decided(self, question: Question, approved: bool) -> Iterator[Update]:
        """The prompt for a tool call is closed by that call's own events."""
        if _call_id(question) == question.id:
            yield self._call(question.id, status="completed" if approved else "failed")

    def _stream(self, event: TextDelta) -> Iterator[Update]:
        if self._streaming not in (None, event.task_id):
            self._unbroken.discard(event.task_id)
        elif event.text:
            yield self._text(event.actor, event.text, opens=self._streaming is None)
            self._streaming, self._streamed = event.task_id, self._streamed + len(event.text)

    def _finish(self, event: ModelFinished) -> Iterator[Update]:
        self._unbroken.discard(event.task_id)
        if self._streaming not in (None, event.task_id):
            self._held.append(event)
            return
        if rest := event.text[self._streamed :]:
            yield self._text(event.actor, rest, opens=self._streaming is None)
        if event.actor == self._owner and event.text:
            self._last_said = event.text
        yield from self._end_stream()

    def _end_stream(self) -> Iterator[Update]:
        held, self._held, self._streaming, self._streamed = self._held, [], None, 0
        for event in held:
            yield from self._finish(event)

    def _text(self, actor: str, text: str, opens: bool) -> Update:
        if actor == self._owner:
            return schema.AgentMessageChunk(content=self._paragraph(text) if opens else _block(text))
        return schema.AgentThoughtChunk(content=_block(f"\n\n{actor}: {text}" if opens else text))

    def _paragraph(self, text: str) -> schema.TextContentBlock:
        gap, self._has_text = "\n\n" if self._has_text else "", True
        return _block(gap + text)

    def _change_owner(self, event: OwnerChanged) -> Iterator[Update]:
        if event.owns_run:
            self._owner = event.owner
        if (move := event.transfer) is not None:
            yield self._call(
                f"{event.run_id}:{event.task_id}:{event.time}:{move.depth}:{move.target}",
                title=f"{move.source} → {move.target} ({move.move})",
                kind="switch_mode",
                status="completed",
                content=[_content(move.reason)] if move.reason else [],
            )

    def _result(self, id: str, event: ToolFinished) -> Update:
        fields: dict[str, Any] = {} if id in self._open_calls else {"title": one_line(event.tool)}
        cut = "\n[cut here]" if len(event.text) > _SHOWN_CHARACTERS else ""
        content = [_content(event.text[:_SHOWN_CHARACTERS] + cut)]
        return self._call(id, status="failed" if event.is_error else "completed", content=content, **fields)

    def _call(self, id: str, **fields: Any) -> Update:
        known = id in self._open_calls
        if id in self._terminals:
            fields["content"] = [schema.TerminalToolCallContent(terminal_id=self._terminals[id])]
        if fields.get("status") in ("completed", "failed"):
            self._open_calls.discard(id)
        else:
            self._open_calls.add(id)
        return (schema.ToolCallProgress if known else schema.ToolCallStart)(tool_call_id=id, **fields)


def _call_id(question: Question) -> str:
    """A tool call's approval is the step `.a` under it."""
    step = question.step
    return f"{question.run_id}:{step.removesuffix('.a')}" if step.endswith(".a") else question.id


def _block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text.encode(errors="replace").decode())


def _content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=_block(fenced(text)))
