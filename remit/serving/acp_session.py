"""One of an editor's sessions: a conversation, and the turn that is under way in it."""

import asyncio
import base64
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

from acp import Client, RequestError, schema

from remit.actors.journal.new_ids import new_id
from remit.actors.runs.submissions import RunOptions
from remit.actors.system import System
from remit.actors.tools.workspace import LocalWorkspace, Workspace
from remit.actors.tools.workspace.local import STAND_IN
from remit.console.answers import events_after, for_a_person, os_user
from remit.console.words import why_stopped
from remit.protocol.errors import AlreadyAnswered, RemitError
from remit.protocol.events import Event, RunFinished
from remit.protocol.messages import Answer, Media, Outcome, Question
from remit.serving.acp_updates import Update, Updates
from remit.serving.editor import EditorWorkspace
from remit.serving.record import asking, details, record_of, sendable
from remit.text import fenced

_INTERNAL_ERROR, _INVALID_PARAMS = -32603, -32602
_LIMITS = ("budget", "max_turns")
_ALLOW = "allow"


class EditorSession:
    """`notices` are shown at the start of the first turn."""

    def __init__(
        self,
        system: System,
        options: RunOptions,
        editor: Client,
        offered: schema.ClientCapabilities,
        notices: list[str],
    ) -> None:
        self.id = f"acp-{new_id()}"
        self.system, self._editor, self._offered, self._notices = system, editor, offered, notices
        self._options: RunOptions = {**options, "conversation": self.id}
        entry = options.get("to") or system.root
        self._entry = entry if isinstance(entry, str) else entry.name
        self._updates = Updates(self._entry)
        self._turn: asyncio.Task[Outcome] | None = None
        self._unfinished: str | None = None
        self._asked: Question | None = None
        """A question in words, which the user's next message answers."""

    async def prompt(self, blocks: Iterable[Any]) -> schema.PromptResponse:
        if self._turn is not None:
            raise RequestError(_INVALID_PARAMS, "This session is busy. Wait for its turn to end, or cancel it.")
        self._turn = turn = asyncio.create_task(self._take_turn(*_message(blocks)))
        try:
            outcome = await turn
        except RemitError as error:
            raise RequestError(_INTERNAL_ERROR, sendable(str(error))) from error
        except asyncio.CancelledError:
            # Either the turn was cancelled before it began, or this request was.
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            return schema.PromptResponse(stop_reason="cancelled")
        finally:
            self._turn = None
        meta = {"remit": record_of(outcome, self.id, is_operator=True)}
        if outcome.status in ("completed", "waiting", "cancelled"):
            cancelled = outcome.status == "cancelled" or turn.cancelling()
            return schema.PromptResponse(stop_reason="cancelled" if cancelled else "end_turn", field_meta=meta)
        problem = f"There is no answer: the run {outcome.status}. {why_stopped(outcome)}"
        if outcome.failure is None or outcome.failure.kind not in _LIMITS:
            raise RequestError(_INTERNAL_ERROR, sendable(problem), meta)
        await self._send([self._updates.say(problem)])
        return schema.PromptResponse(stop_reason="max_turn_requests", field_meta=meta)

    async def cancel(self) -> None:
        """Ends the turn, and a run that waits for the user's next message."""
        if (turn := self._turn) is not None:
            if not turn.cancelling():
                turn.cancel()
            await asyncio.wait([turn])
        if self._turn in (None, turn) and self._unfinished is not None:
            await self._cancel_run(self._unfinished)

    async def _take_turn(self, text: str, media: list[Media]) -> Outcome:
        STAND_IN.set(self._stand_in)
        try:
            outcome = await self._see_through(text, media)
        except BaseException as error:
            # Whatever went wrong, a run left open would block the conversation.
            if self._unfinished is None:
                raise
            if not isinstance(error, asyncio.CancelledError):
                with suppress(RemitError):
                    await self._cancel_run(self._unfinished)
                raise
            outcome = await self._cancel_run(self._unfinished)
        if outcome.status != "waiting":
            self._unfinished = None
            with suppress(ConnectionError):
                await self._send(self._updates.closing(outcome))
        return outcome

    async def _see_through(self, text: str, media: list[Media]) -> Outcome:
        if (asked := self._asked) is not None:
            self._asked = None
            if media:
                await self._send([self._updates.say("An answer is text alone, so the attachments were left out.")])
            run = await self.system.start_answer(asked.id, text=text, by=os_user())
        else:
            self._updates, notices, self._notices = Updates(self._entry), self._notices, []
            await self._send(map(self._updates.say, notices))
            run = self.system.start(text, **{**self._options, "attachments": media})  # type: ignore[call-overload]
            self._unfinished = run.id
        events = run.events()
        while (outcome := (last := await self._show(events)).outcome).waiting:
            events = events_after(self.system, run.id, last.seq)
            if not (questions := for_a_person(outcome)):
                await self._send([self._updates.say(outcome.waiting[0].prompt)])
                continue
            question = min(questions, key=lambda each: each.kind == "question")
            if question.kind == "question":
                form = details(question)
                await self._send([self._updates.say(asking(question) + (form and f"\n\n{fenced(form)}"))])
                self._asked = question
                break
            if (answer := await self._permission(question)) is None:
                return await self._cancel_run(run.id)
            try:
                events = (await self.system.start_answer(question.id, approve=answer.approve, by=os_user())).events()
            except AlreadyAnswered as error:
                await self._send([self._updates.say(f"Your answer came too late: {error}")])
        return outcome

    async def _show(self, events: AsyncIterator[Event]) -> RunFinished:
        async for event in events:
            await self._send(self._updates.of(event))
        assert event.kind == "run_finished"
        return event

    async def _permission(self, question: Question) -> Answer | None:
        """`None` if the user cancelled the turn instead."""
        update, call = self._updates.prompt_for(question)
        await self._send([update])
        yes = "Run it again" if question.kind == "unknown_effect" else "Approve"
        options = [
            schema.PermissionOption(option_id=_ALLOW, name=yes, kind="allow_once"),
            schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once"),
        ]
        reply = await self._editor.request_permission(session_id=self.id, tool_call=call, options=options)
        if not isinstance(reply.outcome, schema.AllowedOutcome):
            return None
        approved = reply.outcome.option_id == _ALLOW
        await self._send(self._updates.decided(question, approved))
        return Answer(approve=approved)

    async def _cancel_run(self, run_id: str) -> Outcome:
        self._unfinished = self._asked = None
        return await self.system.cancel(run_id)

    def _stand_in(self, local: LocalWorkspace) -> Workspace:
        return EditorWorkspace(local, self._editor, self.id, self._offered, self._show_terminal)

    async def _show_terminal(self, call_id: str, terminal_id: str) -> None:
        await self._send(self._updates.terminal(call_id, terminal_id))

    async def _send(self, updates: Iterable[Update]) -> None:
        for update in list(updates):
            await self._editor.session_update(session_id=self.id, update=update)


def _message(blocks: Iterable[Any]) -> tuple[str, list[Media]]:
    """A link stays a link, for the agent to open with its own tools and within their root."""
    typed, embedded, media = "", [], []
    for block in blocks:
        match getattr(block, "resource", block):
            case schema.TextContentBlock(text=text):
                typed += text
            case schema.ResourceContentBlock(uri=uri):
                typed += f"<{uri}>"
            case schema.TextResourceContents(uri=uri, text=text):
                typed += f"<{uri}>"
                embedded.append(f"Contents of {uri!r}:\n{fenced(text)}")
            case (
                schema.ImageContentBlock(data=data, mime_type=kind)
                | schema.BlobResourceContents(blob=data, mime_type=kind)
            ):
                try:
                    media.append(Media(media_type=kind or "application/octet-stream", data=base64.b64decode(data)))
                except ValueError:
                    raise RequestError(_INVALID_PARAMS, "An attachment is not valid base64.") from None
            case _:
                raise RequestError(_INVALID_PARAMS, f"A message cannot hold {block.type}. Send text, images or files.")
    if not (text := "\n\n".join([typed, *embedded])).strip() and not media:
        raise RequestError(_INVALID_PARAMS, "The message is empty.")
    return text if text.strip() else "See the attachment.", media
