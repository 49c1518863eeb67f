"""The running form of an `Agent`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from remit.actors.agent.kit import Kit
from remit.actors.agent.loop import Loop
from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.models.base import Model, Settings
from remit.actors.tools.base import Tool
from remit.protocol.errors import DefinitionError

if TYPE_CHECKING:
    from remit.actors.agent.agent import Agent
    from remit.actors.core.actor import Actor
    from remit.actors.core.run_state import Execution

_KITS = 64
_NO_TARGETS: dict[str, str] = {}


class AgentRunner:
    def __init__(self, agent: Agent, actor: Actor) -> None:
        config, resolve = actor.runtime.config, actor.runtime.models.resolve
        try:
            self.models = [
                resolve(spec) for spec in (agent.model or config.model, *(agent.fallback or config.fallback))
            ]
        except DefinitionError as error:
            raise agent.fault(str(error)) from error
        self.agent, self.settings = agent, agent.settings.over(config.settings)
        self.kits: dict[tuple[Any, ...], Kit] = {}

    def choose(self, run: Execution, actor: Actor) -> tuple[list[Model], Settings]:
        models, settings = self.models, self.settings
        if (chosen := run.submission.model) is not None:
            models = [run.runtime.model_named(chosen), *models[1:]]
        elif actor.model is not None:
            models = [actor.model, *models[1:]]
        return models, settings if run.settings is None else run.settings.over(settings)

    async def handle(self, ctx: Context) -> Any:
        agent = self.agent
        task = ctx.task
        run, prepared = task.run, task.actor.resource
        models, settings = prepared.choose(run, task.actor)
        if not models[0].ready:
            await models[0].prepare()
        transcript = Transcript.of(ctx.history)
        if agent.opening and not transcript.turns:
            transcript.note({"restart": agent.opening})  # Not as turns, which other agents would be told of.
        sources: list[Sequence[Tool]] = [agent.tools]
        instruction, toolsets = agent.instruction, agent.toolsets + task.actor.attached
        if toolsets or agent.template.has_placeholders:
            sources += [await toolset.tools(ctx) for toolset in toolsets]
            active = [bool(source) for source in sources[1:]]
            instruction = await agent.template.text_for(ctx, transcript, models[0], toolsets, active)
        targets = task.seat.targets if task.seat else _NO_TARGETS
        key = (instruction, task.grant.permits, task.expected, *targets.items(), *map(id, sources))
        if (kit := prepared.kits.get(key)) is None:
            if len(prepared.kits) >= _KITS:
                del prepared.kits[next(iter(prepared.kits))]
            kit = prepared.kits[key] = Kit(instruction, sources, task.grant, agent.role, targets, task.expected)
        try:
            return await Loop(agent, ctx, transcript, kit, models, settings).run()
        finally:
            if transcript.has_media:
                from remit.actors.agent.media import remember_left_out

                remember_left_out(task, transcript)
