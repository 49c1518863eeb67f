"""Hooks: code that stands round every contract, model call and tool call. Tracing is one."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from remit.actors.core.scope import SCOPE, numbered_apart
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

    def tell(self, event: Literal["on_park", "on_wake"], run_id: str) -> None:
        """These decide nothing, so one that raises does not keep the run from parking or waking."""
        for hook in self.hooks:
            try:
                getattr(hook, event)(run_id)
            except Exception:
                logging.getLogger("remit").exception("run %s: %s of %r raised", run_id, event, hook)

    def _overriding(self, name: str) -> tuple[Around, ...]:
        return tuple(getattr(hook, name) for hook in self.hooks if getattr(type(hook), name) is not getattr(Hook, name))


def through(seam: tuple[Around, ...], work: Callable[[], Awaitable[Any]], *arguments: Any) -> Awaitable[Any]:
    """Do `work` inside the hooks of a seam, each of which is given `arguments`."""
    for around in reversed(seam):
        work = partial(around, *arguments, work)
    return work()


async def round_step(id: str, seam: tuple[Around, ...], work: Callable[[], Awaitable[Any]], *arguments: Any) -> Any:
    """Like `through`, for a call whose result is recorded at `id`.

    A replay then skips the hooks, so any steps that they take are numbered apart, under the call.
    """
    caller = SCOPE.get()

    async def proceed() -> Any:
        token = SCOPE.set(caller)
        caller.end_call()
        try:
            return await work()
        finally:
            caller.begin_call()
            SCOPE.reset(token)

    with numbered_apart(f"{id}.g"):
        return await through(seam, proceed, *arguments)
