"""One run's events as AG-UI's messages, tool calls and sub-agents."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ag_ui import core as ui

from remit import Event, Outcome, as_text
from remit import events as e
from remit.records import is_in_compaction
from remit.serving.record import sendable
from remit.serving.web.shown import as_json

Told = Iterator[ui.BaseEvent]


@dataclass
class _CallShown:
    tool: str
    subagent: str | None
    arguments: list[str] = field(default_factory=list)
    is_open: bool = True


@dataclass
class _ReplyShown:
    """What a client has been shown of one model call."""

    id: str
    actor: str
    subagent: str | None
    text: list[str] = field(default_factory=list)
    calls: dict[str, _CallShown] = field(default_factory=dict)
    is_writing: bool = False
    thought_id: str | None = None

    def as_message(self) -> ui.AssistantMessage:
        calls = [
            ui.ToolCall(id=id, function=ui.FunctionCall(name=call.tool, arguments="".join(call.arguments)))
            for id, call in self.calls.items()
        ]
        text = "".join(self.text) or None
        return ui.AssistantMessage(
            id=self.id, name=self.actor, content=text, tool_calls=calls or None, subagent_run_id=self.subagent
        )


@dataclass
class _TaskShown:
    """`subagent` is `None` for a task that owns the run, whose words are the conversation's own."""

    subagent: str | None
    announcement: ui.SubagentStartedEvent | None = None
    parent: "_TaskShown | None" = None
    last_reply: _ReplyShown | None = None


class TurnTeller:
    """It keeps what it has told as messages. Once it `must_correct` some of that, a client needs them all again."""

    def __init__(self, run_id: str) -> None:
        self.run_id, self.must_correct = run_id, False
        self.owner: str | None = None
        self._messages: dict[str, _ReplyShown | ui.Message] = {}
        self._tasks: dict[str, _TaskShown] = {}
        self._replies: dict[str, _ReplyShown] = {}
        self._calls: dict[str, _CallShown] = {}
        self._call_ids: dict[str, str] = {}
        """By the path of each tool call or its approval."""
        self._announced: dict[str, None] = {}
        self._last_words = ""

    def messages(self) -> list[ui.Message]:
        kept = [
            each for each in self._messages.values() if not isinstance(each, _ReplyShown) or each.text or each.calls
        ]
        return [each.as_message() if isinstance(each, _ReplyShown) else each for each in kept]

    def subagent_at(self, path: str) -> str | None:
        return self._task_at(path).subagent

    def tell(self, event: Event) -> Told:
        if event.kind == "run_started":
            self.owner = event.actor
        elif event.kind == "task_started":
            self._add_task(event)
        task = self._task_at(event.task_id)
        if task.subagent is not None and task.subagent not in self._announced:
            yield from self._announce(task)
        match event:
            case e.TextDelta():
                yield from self._write(self._reply_to(event, task), event.text)
            case e.ThinkingDelta():
                yield from self._think(self._reply_to(event, task), event)
            case e.ArgumentsDelta():
                yield from self._write_arguments(self._reply_to(event, task), event.call_id, event.tool, event.text)
            case e.ModelStarted():
                yield from self._take_back(event.task_id)
            case e.ModelFinished() if not is_in_compaction(event.task_id):
                yield from self._finish_reply(self._reply_to(event, task), event)
            case e.ToolStarted():
                yield from self._show_call(event, task, event.call_id, event.tool, event.arguments)
            case e.QuestionAsked(question=asked) if asked.call_id and asked.tool:
                yield from self._show_call(event, task, asked.call_id, asked.tool, asked.arguments)
            case e.QuestionAnswered(answer=answer) if answer.arguments is not None and event.task_id in self._call_ids:
                self._calls[self._call_ids[event.task_id]].arguments = [as_json(answer.arguments).decode()]
                self.must_correct = True
            case e.ToolFinished():
                yield from self._show_result(event, task)
            case e.TaskFinished():
                yield from self._finish_task(event, task)
            case e.Steered():
                yield from self.say(
                    ui.UserMessage(id=self._id_of(f"steered-{event.seq}"), content=whole_text(event.text))
                )
            case e.Progress():
                yield ui.ActivitySnapshotEvent(
                    message_id=self._id_of(f"{event.task_id}/progress"),
                    activity_type="progress",
                    content=sendable({"message": event.message, "fraction": event.fraction}),
                    subagent_run_id=task.subagent,
                )
            case (
                e.OwnerChanged()
                | e.CaveatAdded()
                | e.ArtifactPublished()
                | e.Signalled()
                | e.PartialOutput()
                | e.ModelRetrying()
                | e.ModelFellBack()
            ):
                if event.kind == "owner_changed" and event.owns_run:
                    self.owner = event.owner
                yield ui.CustomEvent(name=f"remit.{event.kind}", value=sendable(event), subagent_run_id=task.subagent)

    def say(self, message: ui.UserMessage | ui.AssistantMessage) -> Told:
        self._messages[message.id] = message
        yield ui.TextMessageStartEvent(message_id=message.id, role=message.role, name=message.name)
        yield ui.TextMessageContentEvent(message_id=message.id, delta=str(message.content))
        yield ui.TextMessageEndEvent(message_id=message.id)

    def conclude(self, outcome: Outcome) -> Told:
        """A workflow's answer was written by no model, or by one under it."""
        answer = whole_text(as_text(outcome.output)) if outcome.ok and outcome.output is not None else ""
        was_said = answer.strip() == self._last_words.strip() or (
            self._last_words and not isinstance(outcome.output, str)
        )
        if answer and not was_said:
            yield from self.say(ui.AssistantMessage(id=self._id_of("output"), name=outcome.final_owner, content=answer))

    def pause(self) -> Told:
        """End all that is open, as a stream must before its own end. A later event takes its sub-agent up again."""
        for reply in self._replies.values():
            yield from self._close(reply)
        for subagent in reversed(self._announced):
            yield ui.SubagentFinishedEvent(subagent_run_id=subagent, outcome=ui.SubagentFinishedSuspendedOutcome())
        self._announced.clear()

    def _id_of(self, path: str) -> str:
        return f"{self.run_id}/{path}"

    def _task_at(self, path: str) -> _TaskShown:
        while path and path not in self._tasks:
            path = path.rpartition(".")[0]
        return self._tasks.get(path) or _TaskShown(None)

    def _add_task(self, event: e.TaskStarted) -> None:
        parent = self._task_at(event.parent_id or "")
        if event.parent_id is None or (parent.subagent is None and event.actor == self.owner):
            self._tasks[event.task_id] = _TaskShown(None)
            return
        announcement = ui.SubagentStartedEvent(
            subagent_run_id=self._id_of(event.task_id),
            name=event.actor,
            description=whole_text(event.goal),
            parent_subagent_run_id=parent.subagent,
            parent_tool_call_id=self._call_ids.get(event.task_id.rpartition(".")[0]),
        )
        self._tasks[event.task_id] = _TaskShown(announcement.subagent_run_id, announcement, parent)

    def _announce(self, task: _TaskShown | None) -> Told:
        if task and task.announcement and task.announcement.subagent_run_id not in self._announced:
            yield from self._announce(task.parent)
            self._announced[task.announcement.subagent_run_id] = None
            yield task.announcement

    def _finish_task(self, event: e.TaskFinished, task: _TaskShown) -> Told:
        if (reply := task.last_reply) is not None:
            if reply.is_writing and reply.subagent is None:  # An output that a guard has let go comes from no model.
                self._last_words = "".join(reply.text)
            yield from self._close(reply)
        if task.subagent is None or task.announcement is None or task is not self._tasks.get(event.task_id):
            return
        del self._announced[task.subagent]
        task.announcement = None
        if event.status == "completed":
            yield ui.SubagentFinishedEvent(subagent_run_id=task.subagent)
        else:
            message = whole_text(event.error or event.status)
            yield ui.SubagentErrorEvent(subagent_run_id=task.subagent, message=message, code=event.status)

    def _reply_to(self, event: e.BaseEvent, task: _TaskShown) -> _ReplyShown:
        if (reply := self._replies.get(event.task_id)) is None:
            reply = _ReplyShown(self._id_of(f"{event.task_id}/reply"), event.actor, task.subagent)
            self._replies[event.task_id] = self._messages[reply.id] = task.last_reply = reply
        return reply

    def _write(self, reply: _ReplyShown, text: str) -> Told:
        if not text:
            return
        if not reply.is_writing:
            yield from self._stop_thinking(reply)
            reply.is_writing = True
            yield ui.TextMessageStartEvent(
                message_id=reply.id, role="assistant", name=reply.actor, subagent_run_id=reply.subagent
            )
        reply.text.append(text := whole_text(text))
        yield ui.TextMessageContentEvent(message_id=reply.id, delta=text, subagent_run_id=reply.subagent)

    def _think(self, reply: _ReplyShown, event: e.ThinkingDelta) -> Told:
        if reply.thought_id is None:
            reply.thought_id = self._id_of(f"thought-{event.seq}")
            yield ui.ReasoningStartEvent(message_id=reply.thought_id, subagent_run_id=reply.subagent)
            yield ui.ReasoningMessageStartEvent(message_id=reply.thought_id, subagent_run_id=reply.subagent)
        yield ui.ReasoningMessageContentEvent(
            message_id=reply.thought_id, delta=whole_text(event.text), subagent_run_id=reply.subagent
        )

    def _stop_thinking(self, reply: _ReplyShown) -> Told:
        if (id := reply.thought_id) is not None:
            reply.thought_id = None
            yield ui.ReasoningMessageEndEvent(message_id=id, subagent_run_id=reply.subagent)
            yield ui.ReasoningEndEvent(message_id=id, subagent_run_id=reply.subagent)

    def _write_arguments(self, reply: _ReplyShown, id: str, tool: str, text: str) -> Told:
        if (call := reply.calls.get(id)) is None:
            yield from self._stop_thinking(reply)
            call = reply.calls[id] = self._calls[id] = _CallShown(whole_text(tool), reply.subagent)
            yield ui.ToolCallStartEvent(
                tool_call_id=id, tool_call_name=call.tool, parent_message_id=reply.id, subagent_run_id=call.subagent
            )
        if text and call.is_open:
            call.arguments.append(text := whole_text(text))
            yield ui.ToolCallArgsEvent(tool_call_id=id, delta=text, subagent_run_id=call.subagent)

    def _close(self, reply: _ReplyShown) -> Told:
        yield from self._stop_thinking(reply)
        if reply.is_writing:
            reply.is_writing = False
            yield ui.TextMessageEndEvent(message_id=reply.id, subagent_run_id=reply.subagent)
        for id, call in reply.calls.items():
            if call.is_open:
                if not call.arguments:
                    yield from self._write_arguments(reply, id, call.tool, "{}")
                call.is_open = False
                yield ui.ToolCallEndEvent(tool_call_id=id, subagent_run_id=call.subagent)

    def _take_back(self, path: str) -> Told:
        """A call that starts again, or ends in a refusal, voids what it has streamed."""
        if (reply := self._replies.get(path)) is not None:
            yield from self._close(reply)
            self.must_correct |= bool(reply.text or reply.calls)
            for id in reply.calls:
                self._calls.pop(id, None)
            reply.text, reply.calls = [], {}

    def _finish_reply(self, reply: _ReplyShown, event: e.ModelFinished) -> Told:
        if event.stop_reason == "refusal":
            yield from self._take_back(event.task_id)
        elif not reply.text:
            yield from self._write(reply, event.text)
        yield from self._close(reply)
        if reply.subagent is None:
            self._last_words = "".join(reply.text)

    def _show_call(self, event: e.BaseEvent, task: _TaskShown, id: str, tool: str, arguments: Any) -> Told:
        """The arguments are told here if they were not streamed, or if part of them was lost."""
        id = self._call_ids[event.task_id] = id or self._id_of(event.task_id)
        text = as_json(arguments or {}).decode()
        if (call := self._calls.get(id)) is None:
            reply = task.last_reply or self._reply_to(event, task)
            yield from self._write_arguments(reply, id, tool, text)
            yield from self._close(reply)
        elif arguments is not None and not _is_json("".join(call.arguments)):
            call.arguments, self.must_correct = [text], True

    def _show_result(self, event: e.ToolFinished, task: _TaskShown) -> Told:
        yield from self._show_call(event, task, event.call_id, event.tool, None)
        call_id, id, text = (
            self._call_ids[event.task_id],
            self._id_of(f"{event.task_id}/result"),
            whole_text(event.text),
        )
        self._messages[id] = ui.ToolMessage(
            id=id,
            tool_call_id=call_id,
            content=text,
            error=text if event.is_error else None,
            subagent_run_id=task.subagent,
        )
        yield ui.ToolCallResultEvent(message_id=id, tool_call_id=call_id, content=text, subagent_run_id=task.subagent)


def whole_text(text: str) -> str:
    """Half of a surrogate pair cannot be sent."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
