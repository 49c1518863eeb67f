"""The one interface behind functions, MCP servers, shell, files, skills, human input and sub-agents."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from remit.actors.journal.records import Changes
from remit.protocol.content import Block
from remit.protocol.errors import DefinitionError, RemitError
from remit.protocol.framing import as_text
from remit.protocol.schemas import fields_in

if TYPE_CHECKING:
    from remit.actors.core.context import Context
    from remit.actors.core.definition import Definition

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_COMBINATORS = ("oneOf", "anyOf", "allOf")


class ToolError(RemitError):
    """Raise this in a tool to give the model exactly this text as an error result."""


class ResultUnknown(ToolError):
    """The call may or may not have taken effect. Unless the tool is idempotent, an identical call needs approval."""


class Toolset:
    """A source of tools. Like a definition it is immutable, and may serve many agents and systems."""

    spawns = False
    """Whether its tools delegate to actors that are not among its members, so that their calls cannot be foreseen."""

    def members(self) -> Sequence[Definition]:
        """The actors that these tools need. They are started and supervised with the agent."""
        return ()

    def declared(self) -> Sequence[Tool]:
        """The tools that are known without starting anything."""
        return ()

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The tools on offer now. Asked once a contract and after a wait; give one object while they are the same."""
        return self.declared()

    async def instructions(self, ctx: Context) -> Mapping[str, str]:
        """Text for the system prompt, by placeholder name. Asked once a contract; the model is told of changes."""
        return {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool:
    """One thing that a model can call.

    `parse` checks the model's arguments, before any approval, and gives what `run` takes. `approval` may be a
    condition, `fn(call)` or `fn(call, ctx)`. An approval that is not given within `expires` is a denial.

    `reads` and `writes` name the resources that roles are matched against; `writes=None` means undeclared, and `()`
    read-only. A result is published as an artifact of kind `evidence`, if that is set. A `replayed` tool has no effect
    of its own beyond its calls on the context, so on resume it is run again rather than answered from the journal.
    `native` is a provider-side tool's definition, sent as it is; such a tool is never run here. A successful result of
    a `final` tool is the agent's answer. A `background` call is a run of its own, whose result comes as a later turn.
    `needs_thread` says that `run` is one `ctx.call` of a synchronous function, so it begins once a thread is free.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    run: Callable[[Context, Any], Awaitable[Any]]
    parse: Callable[[dict[str, Any]], Any] = dict
    approval: bool | Callable[..., Any] = False
    expires: float | timedelta | None = None
    idempotent: bool = False
    timeout: float | None = None
    serial: bool = False
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] | None = None
    evidence: str | None = None
    replayed: bool = False
    final: bool = False
    background: bool = False
    native: Block | None = None
    needs_thread: bool = False
    real_names: dict[str, str] = field(init=False, repr=False)
    """The parameters, at any depth, that a model knows by a stand-in, by that stand-in."""
    changes: Changes = field(init=False, repr=False)
    """Whether each call changes the world: `"yes"`, `"no"`, or empty if the tool does not say."""

    def __post_init__(self) -> None:
        from remit.protocol.property_names import stand_ins

        real_names = {stand_in: real for real, stand_in in stand_ins(fields_in(self.parameters)).items()}
        object.__setattr__(self, "real_names", real_names)
        is_harmless, is_declared = self.idempotent or self.writes == (), self.writes or self.approval
        object.__setattr__(self, "changes", "no" if is_harmless else "yes" if is_declared else "")
        if self.native and self.approval:
            raise DefinitionError(
                f"tool {self.name!r}: the provider runs it inside a model call, so it cannot wait for approval. "
                "Give it to an agent of its own, and approve calls to that with AgentTool(agent, approval=True)."
            )
        if self.expires is not None and not self.approval:
            raise DefinitionError(f"tool {self.name!r}: expires limits the wait for approval, so it needs approval=.")
        if self.background and self.final:
            raise DefinitionError(f"tool {self.name!r}: a background tool's result comes later, so it cannot be final.")
        if callable(self.approval):
            _check_condition(self.name, self.approval)
        if not TOOL_NAME.fullmatch(self.name):
            raise DefinitionError(
                f"{self.name!r} cannot name a tool: use 1 to 128 ASCII letters, digits, '_' or '-', or pass name=."
            )

    @property
    def spec(self) -> Block:
        """What a model is told of it, in a form that every provider takes."""
        if self.native:
            return self.native
        description, schema = self.description, self.parameters
        if self.real_names:
            from remit.protocol.property_names import renamed_schema

            schema = renamed_schema(schema, {real: stand_in for stand_in, real in self.real_names.items()})
        # Model APIs refuse these at the top of a schema.
        if rules := {key: schema[key] for key in _COMBINATORS if key in schema}:
            schema = {key: part for key, part in schema.items() if key not in rules}
            description += f"\nThe arguments must also fit: {as_text(rules)}"
        return {"name": self.name, "description": description, "input_schema": schema}


def needed_by(condition: Callable[..., Any]) -> list[str]:
    """The names of the arguments that it must be given by position."""
    parameters = inspect.signature(condition).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]


def _check_condition(name: str, condition: Callable[..., Any]) -> None:
    needed = needed_by(condition)
    if len(needed) > 2 or not inspect.signature(condition).parameters or needed[:1] == ["ctx"]:
        raise DefinitionError(f"tool {name!r}: approval must take (call) or (call, ctx), not ({', '.join(needed)}).")
