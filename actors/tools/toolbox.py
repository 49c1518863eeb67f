"""The tools of a running agent."""

from collections.abc import Sequence

from remit.actors.models.base import Model
from remit.actors.tools.base import Tool, Toolset


class Toolbox:
    """In an agent's tools and toolsets, `ctx.resource` is one of these. It lasts through the agent's restarts."""

    attached: tuple[Toolset, ...] = ()
    """Toolsets that were given to the agent while it ran."""

    def __init__(self, tools: Sequence[Tool], toolsets: tuple[Toolset, ...]) -> None:
        self.tools, self._defined = tools, toolsets

    @property
    def model(self) -> Model | None:
        """The model that the agent was switched to while it ran, if any."""
        return None

    @property
    def toolsets(self) -> tuple[Toolset, ...]:
        return self._defined + self.attached
