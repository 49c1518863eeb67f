"""Actors as the tools of an agent, which keeps ownership."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from remit.actors.agent.conditions import holds_for_call, holds_for_contract
from remit.actors.agent.options import AgentTool, HistorySource, HistoryTarget
from remit.actors.agent.transcript import is_turn, notes_of
from remit.actors.core.output import InvalidOutput, Output, output_for
from remit.actors.tools.base import ResultUnknown, Tool, ToolError, Toolset
from remit.actors.tools.docstrings import docstring_of
from remit.protocol.framing import as_text
from remit.protocol.messages import Note

if TYPE_CHECKING:
    from remit.actors.core.context import Context
    from remit.actors.core.definition import Definition

PREFIX = "agent__"
_KEPT_DESCRIPTIONS = 16
_MESSAGE = {
    "type": "object",
    "properties": {"message": {"type": "string", "description": "The task, with all that is needed to do it."}},
    "required": ["message"],
}


class AgentTools(Toolset):
    """Each call is a contract with a state of its own. What it is told of the past, it gets as attributed notes."""

    def __init__(
        self,
        parent: Definition,
        agents: Iterable[Definition | AgentTool],
        timeout: float | None,
        source: HistorySource,
        target: HistoryTarget,
    ) -> None:
        self._entries = [each if isinstance(each, AgentTool) else AgentTool(each) for each in agents]
        self._agents = parent.require_actors("agents", dict.fromkeys(entry.agent for entry in self._entries))
        self._timeout, self._source, self._target = timeout, source, target
        self._tools = [self._tool_for(entry) for entry in self._entries]
        self._is_conditional = any(entry.when for entry in self._entries)
        self._described_late = [each for each in self._entries if each.agent.is_described_late and not each.description]
        self._described = lru_cache(_KEPT_DESCRIPTIONS)(self._tools_described_as)
        self._subsets: dict[tuple[Tool, ...], tuple[Tool, ...]] = {}

    def members(self) -> Sequence[Definition]:
        return self._agents

    def declared(self) -> Sequence[Tool]:
        return self._tools

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        tools = self._tools
        if self._described_late:
            tools = self._described(tuple([await each.agent.describe(ctx) for each in self._described_late]))
        if not self._is_conditional:
            return tools
        pairs = zip(self._entries, tools, strict=True)
        offered = tuple([tool for entry, tool in pairs if await holds_for_contract(entry.when, ctx, tool.name)])
        return self._subsets.setdefault(offered, offered)

    def _tools_described_as(self, descriptions: tuple[str, ...]) -> list[Tool]:
        about = {each.agent: text for each, text in zip(self._described_late, descriptions, strict=True)}
        return [self._tool_for(entry, about.get(entry.agent, "")) for entry in self._entries]

    def _tool_for(self, entry: AgentTool, described_as: str = "") -> Tool:
        child = entry.agent
        name = PREFIX + child.name if entry.name is None else entry.name
        about = entry.description or described_as or child.description or _documentation_of(child)
        typed = output_for(child.tool_input_schema)
        if typed is not None and (typed.schema or {}).get("type") != "object":
            raise child.fault("tool_input_schema must describe an object: a pydantic model, or such a JSON schema.")
        return Tool(
            name=name,
            description=about or f"Give a task to {child.name}.",
            parameters=typed.schema if typed and typed.schema else _MESSAGE,
            parse=partial(_parse, typed),
            run=partial(self._call, entry, name),
            approval=entry.approval,
            expires=entry.expires,
            # A role's `agent__NAME` allows or bars it under any name.
            reads=() if entry.name is None else (PREFIX + child.name,),
            # It changes nothing itself, and what the child may do is narrowed by the grant.
            writes=(),
            replayed=True,
        )

    async def _call(self, entry: AgentTool, name: str, ctx: Context, goal: Any) -> Any:
        if entry.when is not None and not await holds_for_call(entry.when, ctx, name):
            raise ToolError(f"{name} is no longer on offer, so it was not called.")
        child, parent, key = entry.agent, ctx.contract.receiver, ctx.key
        # The parent's history does not grow during a turn, so its length tells one turn from the next.
        turn = len(ctx.history.entries)
        remembered = PREFIX + child.name
        context: list[Note] = []
        if self._source == "orchestrator":
            context += notes_of(ctx.history.entries, ctx.contract.sender, parent)
        elif self._source == "child":
            # Calls of this turn are left out, or what a call sees would depend on which of them finished first.
            earlier = sorted((e for e in ctx.history_named(remembered).entries if e[0] < turn), key=lambda e: e[:2])
            context += [note for call in earlier for note in call[2]]
        files = ctx.contract.attachments if self._source == "orchestrator" else ()
        # All that it is sent comes from recorded replies, so a replay has nothing to compare.
        outcome = await ctx.attempt(
            child, goal, context=context, attachments=files, timeout=self._timeout, history=False, fingerprint=None
        )
        if not outcome.ok:
            done, has_written, _ = ctx.effects_of(outcome)
            ctx.caveat(f"went on without {child.name}: {outcome.error}{done}")
            problem = f"{child.name} did not complete ({outcome.status}): {outcome.error}{done}"
            if has_written or child.may_have_taken_effect(outcome):
                raise ResultUnknown(f"{problem.rstrip('.')}. Its result is unknown: it may have taken effect.")
            raise ToolError(problem)
        if self._target == "none":
            return as_text(outcome.output)
        turns = [each for each in ctx.history_of(outcome).entries if is_turn(each)]
        working = list(notes_of(turns[1:-1], parent, child.name))
        if self._target == "orchestrator":
            return as_text({"steps": [note.text for note in working], "answer": outcome.output})
        asked, answered = Note(source=parent, text=as_text(goal)), Note(source=child.name, text=as_text(outcome.output))
        ctx.history_named(remembered).entries.append([turn, key, [asked, *working, answered]])
        return answered.text


def _documentation_of(child: Definition) -> str:
    """For an actor that was given no description."""
    fn = getattr(child, "fn", None)
    own = docstring_of(fn) if callable(fn) else getattr(child, "instruction", "")
    return own or (child.role.purpose if child.role else "")


def _parse(typed: Output | None, arguments: dict[str, Any]) -> Any:
    if typed is not None:
        try:
            return typed.check(as_text(arguments))
        except InvalidOutput as error:
            raise ToolError(f"The arguments are {error}") from error
    if not isinstance(message := arguments.get("message"), str) or not message.strip():
        raise ToolError("Give the task as text in `message`.")
    return message
