"""`Agent`: a model with an instruction and tools, as an actor."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

from typing_extensions import TypeForm

from remit.actors.agent.instruction import Instruction, Template
from remit.actors.agent.loop import Loop
from remit.actors.agent.options import AgentOptions, AgentTool, HistorySource, HistoryTarget, ResultChars, WindowShare
from remit.actors.agent.paging import PAGER
from remit.actors.agent.runner import AgentRunner
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.options import Options
from remit.actors.models.base import Model, Settings
from remit.actors.tools.base import Tool, Toolset
from remit.protocol.content import ESCALATE
from remit.protocol.errors import DefinitionError
from remit.protocol.generics import Out, OutputType
from remit.protocol.messages import Contract
from remit.protocol.options import Count, PositiveCount, PositiveSeconds, checked_except

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.mcp.server import Servers


class Agent(Definition[Out]):
    """A model with an instruction and tools, which it calls in a loop until it answers or hands off.

    `tools` takes functions, tools and toolsets. An answer that fails `output` is sent back `output_retries` times.

    `max_parallel` caps the tool calls of one turn that run together. `fallback` models are tried in order when the
    model fails. The instruction includes files only from `include_root`, by default the current folder, and
    `placeholders` adds to what it can name. A tool result over `max_result_chars` is paged, and the history is
    compacted when it fills the share `compact_at` of the context window; `None` turns either off. With
    `use_history=False` each contract starts with a new transcript. Each transcript begins with `messages`, which are
    `{"role": "user" or "assistant", "content": text}`.

    `instruction` may be a function of the context, which is called for each contract. The attribute is then empty.
    """

    reads_input = False

    @overload
    def __init__(
        self: Agent[str],
        name: str,
        instruction: Instruction = "",
        *,
        output: None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, instruction: Instruction = "", *, output: TypeForm[Out], **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any],
        name: str,
        instruction: Instruction = "",
        *,
        output: OutputType | None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @checked_except("tools", "mcp", "messages")
    def __init__(
        self,
        name: str,
        instruction: Instruction = "",
        *,
        model: str | Model | None = None,
        fallback: str | Model | Sequence[str | Model] | None = None,
        settings: Settings | None = None,
        tools: Iterable[Callable[..., Any] | Tool | Toolset] = (),
        mcp: Servers = (),
        agents: Iterable[Definition | AgentTool] | None = (),
        child_timeout_sec: PositiveSeconds | None = 3_600,
        history_source: HistorySource = "none",
        history_merge_target: HistoryTarget = "none",
        max_turns: PositiveCount = 100,
        output_retries: Count = 2,
        max_parallel: PositiveCount | None = 100,
        include_root: str | os.PathLike[str] | None = None,
        placeholders: Mapping[str, object] | None = None,
        max_result_chars: ResultChars | None = 50_000,
        compact_at: WindowShare | None = 0.8,
        use_history: bool = True,
        messages: Sequence[Mapping[str, str]] = (),
        **options: Unpack[Options[Out]],
    ) -> None:
        if "max_display_instances" in options:
            why = "it only shapes fast-agent's display. Remove it; max_parallel limits the calls that run at once."
            raise DefinitionError(f"Agent({name!r}): there is no option 'max_display_instances': {why}")
        super().__init__(name, **options)
        # What these lists hold is checked below, as each item is put to use.
        for option, listed in (("tools", tools), ("messages", messages)):
            if isinstance(listed, str) or not isinstance(listed, Iterable):
                raise self.fault(f"{option} must be a list, not {listed!r:.80}.")
        self.instruction = instruction if isinstance(instruction, str) else ""
        self.model, self.settings = model, settings or Settings()
        self.remembers, self.opening = use_history, [self._as_turn(message) for message in messages]
        if self.opening and self.opening[0]["role"] != "user":
            raise self.fault("messages must begin with one from the user.")
        self.fallback = [fallback] if isinstance(fallback, str | Model) else fallback
        self.max_turns, self.output_retries, self.max_parallel = max_turns, output_retries, max_parallel
        self.max_result_chars, self.compact_at = max_result_chars, compact_at
        self.template = Template(self, instruction, include_root, placeholders or {})
        given = list(tools)
        # What an agent does not use is not imported, here and below.
        if mcp:
            from remit.actors.mcp.server import toolsets_of

            given += toolsets_of(self, mcp)
        if agents:
            from remit.actors.agent.agent_tools import AgentTools

            given.append(AgentTools(self, agents, child_timeout_sec, history_source, history_merge_target))
        self.toolsets = tuple(item for item in given if isinstance(item, Toolset))
        self.tools = tuple(self._as_tool(item) for item in given if not isinstance(item, Toolset))
        for taken, count in Counter(declared.name for declared in self.declared_tools()).items():
            if count > 1:
                raise self.fault(f"two tools are named {taken!r}. {self._way_out(taken)}")
            escalates = taken == ESCALATE and self.role and self.role.escalates_when
            if taken == PAGER.name or escalates:
                raise self.fault(f"the tool name {taken!r} is kept for the runtime. Rename it with tool(name=).")

    def _way_out(self, taken: str) -> str:
        if any(each.name == taken for each in self.tools):
            return "Rename one with tool(name=)."
        if any(each.name == taken and toolset.members() for toolset in self.toolsets for each in toolset.declared()):
            return "Rename one with AgentTool(name=)."
        return (
            "An agent takes one toolset of each kind. Give one Files or Shell a root that holds both folders, or one "
            "Skills all the paths; or give the other to a second agent, in agents=."
        )

    def _as_turn(self, message: Any) -> dict[str, Any]:
        role, text = (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
        if role not in ("user", "assistant") or not (isinstance(text, str) and text.strip()):
            raise self.fault(f"each of messages needs a role, user or assistant, and text as content: {message!r:.80}")
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def _as_tool(self, item: Callable[..., Any] | Tool) -> Tool:
        if isinstance(item, Tool):
            return item
        if isinstance(item, type) and issubclass(item, Toolset):
            raise self.fault(f"tools holds the class {item.__name__}. Write {item.__name__}(...).")
        if not callable(item):
            advice = "Actors go in agents=, and MCP servers in mcp=."
            raise self.fault(f"tools holds {item!r}, which is not a function, tool or toolset. {advice}")
        from remit.actors.tools.function import tool

        try:
            return tool(item)
        except DefinitionError as error:
            raise self.fault(str(error)) from error

    def declared_tools(self) -> list[Tool]:
        """Its tools, as far as they are known without a run."""
        return [*self.tools, *(declared for toolset in self.toolsets for declared in toolset.declared())]

    def members(self) -> Sequence[Definition]:
        return [member for toolset in self.toolsets for member in toolset.members()]

    def recognises(self, history: Sequence[Any]) -> bool:
        return isinstance(history[0], dict)

    def most_calls(self, calls: Callable[[Definition], float]) -> float:
        # One turn may call a member any number of times.
        if any(map(calls, self.members())) or any(toolset.spawns for toolset in self.toolsets):
            return float("inf")
        if self.tools or self.toolsets or (self.role and self.role.escalates_when):
            return self.max_turns
        return min(self.max_turns, 1 + self.output_retries)

    async def start(self, actor: Actor) -> AgentRunner:
        return actor.resource or AgentRunner(self, actor.services)

    def handle(self, ctx: Context, contract: Contract) -> Coroutine[Any, Any, Any]:
        return Loop(self, ctx).run()
