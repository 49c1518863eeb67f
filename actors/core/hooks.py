"""Hooks: code that stands round every contract, model call and tool call. Tracing is one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from remit.actors.models.base import Model, Reply, Request
from remit.protocol.content import ToolCall, ToolResult
from remit.protocol.messages import Contract

if TYPE_CHECKING:
    from remit.actors.core.context import Context

Around = Callable[..., Awaitable[Any]]


class Hook:
    """Subclass it, override what you need, and give it to `System(hooks=)`. Of several, the first is outermost.

    Each `around_` method awaits `proceed` to have the work done, and returns what the work is to have given.
    """

    async def around_contract(self, ctx: Context, contract: Contract, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Like the handler that it stands round, this runs again in a replay."""
        return await proceed()

    async def around_model(
        self, ctx: Context, model: Model, request: Request, proceed: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        """What it returns is recorded, so a replay does not run it again."""
        return await proceed()

    async def around_tool(
        self, ctx: Context, call: ToolCall, proceed: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        """It stands round the checks and the approval too. What it returns is recorded."""
        return await proceed()

    def on_park(self, run_id: str) -> None:
        """Every branch of the run now waits. Calls of `proceed` that are under way stay so, perhaps for days."""

    def on_wake(self, run_id: str) -> None:
        """A parked run goes on where it stood."""


class HookChain:
    """For each seam, the methods that hooks override. An empty seam costs its callers one test."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self.hooks = tuple(hooks)
        self.contract = self._overriding("around_contract")
        self.model = self._overriding("around_model")
        self.tool = self._overriding("around_tool")

    def _overriding(self, name: str) -> tuple[Around, ...]:
        return tuple(getattr(hook, name) for hook in self.hooks if getattr(type(hook), name) is not getattr(Hook, name))


def through(seam: tuple[Around, ...], work: Callable[[], Awaitable[Any]], *arguments: Any) -> Awaitable[Any]:
    """Do `work` inside the hooks of a seam, each of which is given `arguments`."""
    for around in reversed(seam):
        work = partial(around, *arguments, work)
    return work()
