"""The simulation on which reruns are played. It asks each run's playback for all that comes from outside."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from remit import Context, Contract, Definition, Hook, Model, Reply, Request, ToolCall, ToolResult
from remit.records import ValueNoted
from remit.testing import SimulatedCall, Simulation
from remit.testing.reruns.playback import Playback


class RerunStage(Simulation):
    def __init__(self, *roots: Definition, hooks: list[Hook], **options: Any) -> None:
        self.playbacks: dict[str, Playback] = {}
        """By the id of the run."""
        super().__init__(*roots, hooks=[StageHand(self.playbacks), *hooks], drain=0, **options)

    async def result_of(self, ctx: Context, call: SimulatedCall) -> Any:
        return await self.playbacks[ctx.run_id].result_of(ctx, call)

    def value_of(self, ctx: Context, noted: ValueNoted) -> Any:
        return self.playbacks[ctx.run_id].recording.value_like(noted)


class StageHand(Hook):
    """The outermost hook. A recorded result has passed its hooks already, so what they make of it again is undone."""

    holds_stream = False

    def __init__(self, playbacks: dict[str, Playback]) -> None:
        self._playbacks = playbacks

    async def around_contract(self, ctx: Context, contract: Contract, proceed: Callable[[], Awaitable[Any]]) -> Any:
        await self._playbacks[ctx.run_id].steer()
        return await proceed()

    async def around_model(
        self, ctx: Context, model: Model, request: Request, proceed: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        await self._playbacks[ctx.run_id].before_model_call(request)
        return await proceed()

    async def around_tool(
        self, ctx: Context, call: ToolCall, proceed: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        result = await proceed()
        return result if result.raised else self._given(ctx) or result

    def after_contract(self, ctx: Context, output: Any) -> Any:
        """A final tool's result has passed through the hooks above, and has become the output since."""
        return None if isinstance(given := self._given(ctx), ToolResult) else given

    def _given(self, ctx: Context) -> Any:
        """The result that was given for the step that this hook guards, if any."""
        guarded = ctx.key.removeprefix(f"{ctx.run_id}:").rpartition(".g.")[0]
        return self._playbacks[ctx.run_id].given.get(guarded)
