"""A system as MCP tools: one for each served actor, and three for a run that waits.

A stateless connection says nothing of who is calling, so a conversation belongs to whoever holds its secret handle. The
journal knows it only by a hash of that handle, and runs and questions are reached only through their conversation.
Each call is also confined to its client, as a principal.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from remit.actors.core.definition import Definition
from remit.actors.journal.new_ids import new_id
from remit.actors.models.base import Model
from remit.actors.runs.handle import Run
from remit.actors.system import System
from remit.console.answers import for_a_person, os_user
from remit.protocol.errors import AlreadyAnswered, Busy, DefinitionError, NotFound, RemitError, suggest
from remit.protocol.events import Event
from remit.protocol.framing import as_text
from remit.protocol.messages import Answer, Outcome, Question
from remit.serving.mcp_questions import answer_from, form_for, shows_forms
from remit.serving.record import RunRecord, anyone_may_decline, asking, details, needs_a_person, record_of
from remit.text import one_line

ANSWER, RESUME, CANCEL = "remit_answer", "remit_resume", "remit_cancel"
# Stateless clients give up after ten forms in one call, and would never learn the conversation's handle.
_MAX_FORMS = 8
_RUNS_LOOKED_AT = 100

Result = types.CallToolResult | types.InputRequiredResult


# Clients see each subclass's title in its tool's input schema, and would see a docstring there too.
class _Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _TaskArguments(_Arguments, title="Message"):
    message: str = Field(description="The task, with all that is needed to do it.")
    conversation: str | None = Field(None, description="From an earlier result, to go on from it. Else leave it out.")


class _ConversationArguments(_Arguments, title="Conversation"):
    conversation: str = Field(description="From the result that said the run is waiting.")


class _AnswerArguments(_ConversationArguments, title="Reply"):
    question_id: str
    text: str | None = Field(None, description="The answer, or why you decline.")
    approve: bool | None = Field(None, description="False declines.")


class _Paused(BaseModel):
    """What a stateless client sends back with a filled-in form."""

    conversation: str
    forms: int


_OWN_TOOLS: dict[str, tuple[type[_Arguments], str]] = {
    ANSWER: (_AnswerArguments, "Answer or decline a question that a run is waiting for, and go on with the run."),
    RESUME: (
        _ConversationArguments,
        "Get the result of a conversation's last run. If it still waits, its user is asked again.",
    ),
    CANCEL: (
        _ConversationArguments,
        "Cancel a conversation's unfinished run, so that the conversation takes messages again.",
    ),
}


def mcp_server(
    system: System,
    actors: Iterable[Definition | str] = (),
    *,
    model: str | Model | None = None,
    caller_approves: bool = False,
) -> Server[Any]:
    """An MCP server with a tool for each of `actors`, or for the system's root. `model` overrides every agent's.

    Approvals go to a person, as forms. With `caller_approves` the calling model or program may give them too.
    """
    names = [each if isinstance(each, str) else each.name for each in actors] or [system.root.name]
    tools: dict[str, tuple[type[_Arguments], str]] = {}
    for name in names:
        if name not in system.definitions:
            raise DefinitionError(f"no actor is named {name!r}. {suggest(name, system.definitions)}")
        if name in _OWN_TOOLS:
            raise DefinitionError(f"the server has a tool of its own named {name!r}. Rename the actor.")
        tools[name] = _TaskArguments, system.definitions[name].description or f"Give a task to {name}."
    tools |= _OWN_TOOLS
    record = RunRecord.model_json_schema()
    listed = [
        types.Tool(name=name, description=purpose, input_schema=shape.model_json_schema(), output_schema=record)
        for name, (shape, purpose) in tools.items()
    ]

    async def list_tools(ctx: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Result:
        if params.name not in tools:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r}. {suggest(params.name, tools)}")
        try:
            arguments = tools[params.name][0].model_validate(params.arguments or {})
            paused = _Paused.model_validate_json(params.request_state) if params.request_state else None
        except ValidationError as error:
            first = error.errors()[0]
            return _refusal(f"{'.'.join(map(str, first['loc'])) or 'requestState'}: {first['msg']}.")
        try:
            return await _Call(system, ctx, names, model, caller_approves).make(params, arguments, paused)
        except RemitError as error:
            return _refusal(str(error))

    schemas = {tool.name: tool.input_schema for tool in listed}
    return Server(
        names[0],
        version=version("remit"),
        get_tool_input_schema=schemas.get,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


class _Call:
    """One `tools/call`, from its start to a result or a form."""

    def __init__(
        self,
        system: System,
        ctx: ServerRequestContext[Any],
        served: list[str],
        model: str | Model | None,
        caller_approves: bool,
    ) -> None:
        self._root, self._ctx, self._served, self._model = system.root.name, ctx, served, model
        self._caller_approves = caller_approves
        user = ctx.request.scope.get("user") if ctx.request is not None else None
        self._client = user.username if isinstance(user, AuthenticatedUser) else None
        self._system = system.as_principal(self._client)
        self._handle, self._run_id = new_id(32), ""
        self._steps = count(1)

    @property
    def _conversation(self) -> str:
        """Ids are one space for all principals, so the client is part of it."""
        owner = json.dumps([self._root, self._client, self._handle])
        return f"mcp-{hashlib.sha256(owner.encode()).hexdigest()[:32]}"

    async def make(self, params: types.CallToolRequestParams, arguments: Any, paused: _Paused | None) -> Result:
        try:
            if paused is not None:
                return await self._take_form(paused, params.input_responses or {})
            if isinstance(arguments, _TaskArguments):
                return await self._settle(await self._start(params.name, arguments))
            run_id = await self._last_run(arguments.conversation)
            if params.name == CANCEL:
                return self._result(await self._system.cancel(run_id), cancelling=True)
            if isinstance(arguments, _AnswerArguments):
                return await self._settle(await self._take_reply(run_id, arguments))
            return await self._settle(await self._follow(self._system.start_resume(run_id)))
        except anyio.get_cancelled_exc_class():
            if self._run_id:
                with anyio.CancelScope(shield=True), suppress(RemitError):
                    await self._system.cancel(self._run_id)
            raise

    async def _start(self, actor: str, given: _TaskArguments) -> Outcome:
        if given.conversation:
            await self._open(given.conversation)
        run = self._system.start(
            given.message,
            to=actor,
            conversation=self._conversation,
            model=self._model,
            if_busy="reject",
        )
        try:
            return await self._follow(run)
        except Busy:
            raise Busy(f"This conversation has an unfinished run. Use {RESUME}, {ANSWER} or {CANCEL} first.") from None

    async def _open(self, handle: str) -> str | None:
        """Take up a conversation that this server gave out.

        Gives the id of its last run. If that has ended, background work that waits for a person comes first.
        """
        self._handle, journal = handle, self._system.journal
        if runs := await journal.runs(conversation=self._conversation, limit=_RUNS_LOOKED_AT):
            if not any(run.actor in self._served for run in runs):
                return None
            for run in () if runs[0].is_unfinished else runs:
                if run.status == "waiting" and (outcome := await journal.outcome(run.id)) and for_a_person(outcome):
                    return run.id
            return runs[0].id
        try:
            await journal.histories(self._conversation)
        except NotFound:
            raise NotFound(
                "There is no such conversation. Pass the one from an earlier result, or none to start a new one."
            ) from None
        return None

    async def _last_run(self, handle: str) -> str:
        if (run_id := await self._open(handle)) is None:
            raise NotFound("This conversation has no run to go on with. Send it a message.")
        return run_id

    async def _open_questions(self, run_id: str) -> dict[str, Question]:
        outcome = await self._system.journal.outcome(run_id)
        return {question.id: question for question in outcome.waiting} if outcome else {}

    async def _take_reply(self, run_id: str, reply: _AnswerArguments) -> Outcome:
        if (question := (await self._open_questions(run_id)).get(reply.question_id)) is None:
            raise NotFound(f"This conversation has no such open question. {RESUME} says what it waits for.")
        if not (self._caller_may_answer(question) or (reply.approve is False and anyone_may_decline(question))):
            raise RemitError(f"Only a person can answer this. {self._way_on(question)}")
        return await self._answer(question, Answer(approve=reply.approve, text=reply.text), "caller")

    async def _take_form(self, paused: _Paused, replies: types.InputResponses) -> Result:
        run_id = await self._last_run(paused.conversation)
        for id, question in (await self._open_questions(run_id)).items():
            if id in replies:
                if (answer := answer_from(question, replies[id])) is None:
                    return self._result(await self._system.resume(run_id))
                return await self._settle(await self._answer(question, answer), paused.forms)
        return await self._settle(await self._follow(self._system.start_resume(run_id)), paused.forms)

    async def _answer(self, question: Question, answer: Answer, way: str = "form") -> Outcome:
        """`way` tells a person's form from the calling model or program, since both come with the same token."""
        who = self._client or (os_user() if self._ctx.request is None else "anonymous")
        self._run_id = question.run_id
        try:
            run = await self._system.start_answer(
                question.id, approve=answer.approve, text=answer.text, by=f"{who} (MCP {way})"
            )
        except AlreadyAnswered:
            run = self._system.start_resume(self._run_id)
        return await self._follow(run)

    async def _follow(self, run: Run) -> Outcome:
        self._run_id = run.id
        if (self._ctx.meta or {}).get("progress_token") is not None:
            async for event in run.events():
                if news := _news(event):
                    await self._ctx.session.report_progress(next(self._steps), message=one_line(news, 200))
        return await run

    async def _settle(self, outcome: Outcome, forms: int = 0) -> Result:
        """Put the run's questions to the client's user for as long as they are answered."""
        ctx = self._ctx
        while for_a_person(outcome) and shows_forms(ctx) and forms < _MAX_FORMS:
            form = form_for(question := for_a_person(outcome)[0])
            if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return types.InputRequiredResult(
                    input_requests={question.id: types.ElicitRequest(params=form)},
                    request_state=_Paused(conversation=self._handle, forms=forms + 1).model_dump_json(),
                )
            try:
                reply = await ctx.session.elicit_form(form.message, form.requested_schema, ctx.request_id)
            except (MCPError, ValidationError):
                break
            if (answer := answer_from(question, reply)) is None:
                break
            outcome = await self._answer(question, answer)
        return self._result(outcome)

    def _result(self, outcome: Outcome, cancelling: bool = False) -> types.CallToolResult:
        """Many clients show their model the text alone, so the text says all that it needs to go on."""
        record = record_of(outcome, self._handle, is_operator=self._client is None)
        if outcome.ok:
            text = "" if record["output"] is None else as_text(record["output"])
        else:
            text = f"There is no answer: the run's status is {outcome.status}. {record['error'] or ''}".strip()
            for question in outcome.waiting:
                text += "\n\n" + "\n".join(filter(None, [asking(question), details(question), self._way_on(question)]))
        notes = [*(f"Caveat: {caveat}" for caveat in record["caveats"]), f"conversation: {self._handle}"]
        return types.CallToolResult(
            content=[types.TextContent(text=part) for part in (text, "\n".join(notes)) if part],
            structured_content=record,
            is_error=not (outcome.ok or (cancelling and outcome.status == "cancelled")),
        )

    def _caller_may_answer(self, question: Question) -> bool:
        return self._caller_approves or not needs_a_person(question)

    def _way_on(self, question: Question) -> str:
        if not question.needs_person:
            return f"It needs no answer. Call {RESUME} later for the result."
        if self._caller_may_answer(question):
            return f"Call {ANSWER} with question_id {question.id}."
        person = (
            f"To ask your user, call {RESUME}."
            if shows_forms(self._ctx)
            else f"A person must run `remit answer TARGET {question.id}` on the server; then call {RESUME}."
        )
        if not anyone_may_decline(question):
            return person
        return f"{person} To decline, call {ANSWER} with question_id {question.id} and approve false."


def _refusal(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=one_line(text, 2000))], is_error=True)


def _news(event: Event) -> str | None:
    match event.kind:
        case "owner_changed" if event.transfer:
            return f"{event.transfer.source} → {event.owner}"
        case "model_started":
            return f"{event.actor} is thinking"
        case "task_started":
            return f"{event.actor} started"
        case "tool_started":
            return f"{event.actor} calls {event.tool}"
        case "progress":
            return f"{event.actor}: {event.message}"
    return None
