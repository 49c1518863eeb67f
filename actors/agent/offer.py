"""What an agent is offered for one contract: its system prompt, and the tools that its grant and its seat allow."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from remit.actors.agent.transcript import Transcript
from remit.actors.models.base import Offer, without_servers
from remit.actors.tools.base import Tool
from remit.protocol.content import TRANSFER, Block
from remit.protocol.framing import as_json, as_text
from remit.protocol.roles import Grant, Role

if TYPE_CHECKING:
    from remit.actors.core.output import Output

SEARCH = "search_for_tools"
LOADED = "loaded tools"
"""The fact that lists the deferred tools that the model has found."""
_NO_NAMES = frozenset[str]()


class Catalogue(Protocol):
    """The `specs` of the tools that are left out of the prompt, by name, and the `tool` that finds them."""

    specs: dict[str, Block]
    tool: Tool

    def load(self, transcript: Transcript, calls: Sequence[Block], results: Sequence[Block]) -> bool: ...


class SearchWanted(Tool):
    """Stands for the search tool until the grant has said what there is to find."""

    def catalogue_of(self, tools: Mapping[str, Tool]) -> Catalogue | None:
        raise NotImplementedError


class AgentOffer:
    """`tools` are those that it may call, and `sent` is what the model is told. `digest` is a checksum of that.

    It is built once for each distinct set of inputs, so that a turn does no work for each tool.
    """

    __slots__ = (
        *("_wider", "digest", "final", "hidden", "instruction", "search", "sent", "size", "sources", "tools"),
        "withheld",
    )

    def __init__(
        self,
        instruction: str,
        sources: Sequence[Sequence[Tool]],
        grant: Grant,
        role: Role | None,
        targets: Mapping[str, str],
        expected: Output | None,
    ) -> None:
        self.instruction, self.sources = instruction, sources
        every: dict[str, Tool] = {}
        for source in sources:
            for tool in source:
                every.setdefault(tool.name, tool)
        for target in targets:
            every.pop(TRANSFER + target, None)  # A toolset may list such a name only once it has started.
        wanted_search = every.pop(SEARCH) if isinstance(every.get(SEARCH), SearchWanted) else None
        self.tools: dict[str, Tool] = {}
        self.withheld: set[str] = set()
        self.final: set[str] = set()
        for name, tool in every.items():
            if not grant.allows(name, tool.reads, tool.writes):
                self.withheld.add(name)
                continue
            self.tools[name] = tool
            if tool.final:
                self.final.add(name)
        self.hidden = _NO_NAMES
        """The tools that hooks have taken out of `sent`, for one model call."""
        self.search = wanted_search.catalogue_of(self.tools) if isinstance(wanted_search, SearchWanted) else None
        deferred = self.search.specs if self.search else {}
        if self.search:
            self.tools[SEARCH] = self.search.tool
        specs = [tool.spec for name, tool in self.tools.items() if name not in deferred]
        if targets or role is not None:
            specs += _exit_specs(targets, role)
        schema = expected.schema if expected else None
        self._seal(Offer(_system_prompt(instruction, role, schema), specs, schema, deferred=[*deferred.values()]))

    def _seal(self, offer: Offer) -> None:
        encoded = as_json([offer.system, without_servers(offer.tools)])
        self.sent, self.digest, self.size = offer, zlib.crc32(encoded), len(encoded)
        if offer.deferred:
            self.digest = zlib.crc32(as_json(offer.deferred), self.digest)
        self._wider: AgentOffer | None = None

    def including(self, tool: Tool) -> AgentOffer:
        """The same with the runtime's own pager, which needs no grant."""
        if tool.name in self.tools:
            return self
        if self._wider is None:
            wider = copy.copy(self)
            wider.tools = self.tools | {tool.name: tool}
            wider._seal(self.sent.changed(tools=[*self.sent.tools, tool.spec]))
            self._wider = wider
        return self._wider

    def withholding(self, name: str) -> AgentOffer:
        """For a call that is to be refused: the same without that tool."""
        narrower = copy.copy(self)
        narrower.tools, narrower.withheld = {}, {name}
        return narrower

    def loading(self, names: Sequence[str]) -> AgentOffer:
        """The same with these deferred tools shown. The digest stays, since they were on offer all along."""
        specs = [self.search.specs[name] for name in names if name in self.search.specs] if self.search else []
        loaded = copy.copy(self)
        loaded.sent, loaded.size = self.sent.changed(tools=[*self.sent.tools, *specs]), self.size + len(as_json(specs))
        return loaded


def _exit_specs(targets: Mapping[str, str], role: Role | None) -> list[Block]:
    from remit.actors.agent.exits import escalation_spec, transfer_spec

    specs = [transfer_spec(target, why) for target, why in targets.items()]
    return [*specs, escalation_spec(role)] if role is not None and role.escalates_when else specs


def _system_prompt(instruction: str, role: Role | None, schema: dict[str, Any] | None) -> str:
    parts = [instruction]
    if role is not None and role.purpose:
        parts.append(f"Your role: {role.purpose}")
    if role is not None and role.completion and role.completion.required_evidence:
        parts.append(f"Your answer counts only with this evidence: {', '.join(role.completion.required_evidence)}.")
    if schema is not None:
        parts.append(f"Give your final answer as JSON alone, fitting this schema:\n{as_text(schema)}")
    return "\n\n".join(filter(None, parts))
