"""What an agent is offered for one contract: its system prompt, and the tools that its grant and its seat allow."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from remit.actors.agent.exits import escalation_spec, transfer_spec
from remit.actors.models.base import Offer
from remit.actors.tools.base import Tool
from remit.protocol.framing import as_json, as_text
from remit.protocol.ownership import TRANSFER
from remit.protocol.roles import Grant, Role

if TYPE_CHECKING:
    from remit.actors.core.output import Output


class AgentOffer:
    """`tools` are those that it may call, and `sent` is what the model is told. `digest` is a checksum of that.

    It is built once for each distinct set of inputs, so that a turn does no work for each tool.
    """

    __slots__ = ("_wider", "digest", "final", "instruction", "sent", "size", "sources", "tools", "withheld")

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
        self.tools = {name: tool for name, tool in every.items() if grant.allows(name, tool.reads, tool.writes)}
        self.withheld = every.keys() - self.tools.keys()
        self.final = {name for name, tool in self.tools.items() if tool.final}
        specs = [tool.spec for tool in self.tools.values()]
        specs += [transfer_spec(target, why) for target, why in targets.items()]
        if role is not None and role.escalates_when:
            specs.append(escalation_spec(role))
        schema = expected.schema if expected else None
        self._seal(Offer(_system_prompt(instruction, role, schema), specs, schema))

    def _seal(self, offer: Offer) -> None:
        # The digest is journaled, so it leaves out a managed server's address and token.
        specs = [spec | {"server": None} if "server" in spec else spec for spec in offer.tools]
        encoded = as_json([offer.system, specs])
        self.sent, self.digest, self.size = offer, zlib.crc32(encoded), len(encoded)
        self._wider: AgentOffer | None = None

    def including(self, tool: Tool) -> AgentOffer:
        """The same with the runtime's own pager, which needs no grant."""
        if tool.name in self.tools:
            return self
        if self._wider is None:
            wider = copy.copy(self)
            wider.tools = self.tools | {tool.name: tool}
            wider._seal(Offer(self.sent.system, [*self.sent.tools, tool.spec], self.sent.output_schema))
            self._wider = wider
        return self._wider


def _system_prompt(instruction: str, role: Role | None, schema: dict[str, Any] | None) -> str:
    parts = [instruction]
    if role is not None and role.purpose:
        parts.append(f"Your role: {role.purpose}")
    if role is not None and role.completion and role.completion.required_evidence:
        parts.append(f"Your answer counts only with this evidence: {', '.join(role.completion.required_evidence)}.")
    if schema is not None:
        parts.append(f"Give your final answer as JSON alone, fitting this schema:\n{as_text(schema)}")
    return "\n\n".join(part for part in parts if part)
