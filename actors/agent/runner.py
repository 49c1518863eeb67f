"""The running form of an `Agent`: what it works out once for each system, and how it takes up a contract."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from remit.actors.agent.instruction import forget_rendering
from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.core.run_state import RunState
from remit.actors.core.scope import numbered_apart
from remit.actors.core.services import Services
from remit.actors.core.task import Task
from remit.actors.core.untold import leave_out_known_results
from remit.actors.models.base import Model, Settings
from remit.actors.tools.base import Tool
from remit.actors.tools.toolbox import Toolbox
from remit.protocol.content import text_of
from remit.protocol.errors import DefinitionError
from remit.protocol.framing import inert

if TYPE_CHECKING:
    from remit.actors.agent.agent import Agent

_KEPT_OFFERS = 64
_NO_TARGETS: dict[str, str] = {}


class AgentRunner(Toolbox):
    def __init__(self, agent: Agent, services: Services) -> None:
        super().__init__(agent.tools, agent.toolsets)
        wanted = (agent.model or services.model, *(agent.fallback or services.fallback))
        try:
            self._models = [services.models.resolve(spec, agent.model) for spec in wanted]
        except DefinitionError as error:
            raise agent.fault(str(error)) from error
        self._agent, self._settings = agent, agent.settings.over(services.settings)
        self.switched = services.models.switched
        self._offers: dict[tuple[Any, ...], AgentOffer] = {}

    @property
    def model(self) -> Model | None:
        return self.switched.get(self._agent)

    def models_for(self, run: RunState) -> tuple[list[Model], Settings]:
        """The model to use in this run, then its fallbacks, and their settings."""
        models, submission = self._models, run.submission
        if submission.model is not None:
            models = [run.services.models.recorded_as(submission.model, self._agent.model), *models[1:]]
        elif self._agent in self.switched:
            models = [self.switched[self._agent], *models[1:]]
        stored = submission.settings
        return models, Settings.restored(stored).over(self._settings) if stored else self._settings

    async def take_up(self, ctx: Context) -> tuple[Transcript, AgentOffer, list[Model], Settings]:
        """What the loop needs for a contract."""
        agent, task = self._agent, ctx.task
        run = task.run
        models, settings = (
            self.models_for(run) if run.has_overrides or self.switched else (self._models, self._settings)
        )
        if not models[0].ready:
            await models[0].prepare()
        transcript = Transcript.of(history := run.history(task.history_key))
        if run.conversation is not None:
            transcript.enter(run.id, history.saved_as or task.history_key)
            if task.contract.context:
                leave_out_known_results(task, partial(_was_sent, transcript))
        if (agent.opening or run.has_overrides) and not transcript.turns:
            self._open(task, transcript)
        sources: list[Sequence[Tool]] = [self.tools]
        instruction, toolsets = agent.instruction, self.toolsets
        if toolsets or agent.template.varies:
            sources += [await toolset.tools(ctx) for toolset in toolsets]
            active = [bool(source) for source in sources[1:]]
            instruction = await agent.template.text_for(ctx, transcript, models[0], toolsets, active)
        elif transcript.facts:
            forget_rendering(transcript)
        return transcript, self._offer_of(task, instruction, sources), models, settings

    def _open(self, task: Task, transcript: Transcript) -> None:
        if opening := self._agent.opening:
            transcript.note({"restart": opening})  # Not as turns, which other agents would be told of.
        if task.run.submission.history:
            from remit.actors.core.earlier import is_first_to_hear

            for message in task.run.submission.history if is_first_to_hear(task) else ():
                transcript.add(message["role"], [{"type": "text", "text": inert(message["content"])}])

    async def offer_after_wait(self, ctx: Context, earlier: AgentOffer, step_id: str) -> AgentOffer:
        """What the toolsets offer now, as a replay would find it: a tool may have been withdrawn meanwhile."""
        return await self.current_offer(ctx, earlier.instruction, step_id) if self.toolsets else earlier

    async def current_offer(self, ctx: Context, instruction: str, step_id: str) -> AgentOffer:
        with numbered_apart(f"{step_id}.l"):
            sources = [self.tools, *[await toolset.tools(ctx) for toolset in self.toolsets]]
        return self._offer_of(ctx.task, instruction, sources)

    def _offer_of(self, task: Task, instruction: str, sources: Sequence[Sequence[Tool]]) -> AgentOffer:
        targets = task.seat.targets if task.seat else _NO_TARGETS
        key: tuple[Any, ...] = (instruction, task.grant.permits, task.expected)
        if targets or len(sources) > 1:
            key += (*targets, *targets.values(), *map(id, sources))
        if (offer := self._offers.get(key)) is None:
            if len(self._offers) >= _KEPT_OFFERS:
                del self._offers[next(iter(self._offers))]
            offer = AgentOffer(instruction, sources, task.grant, self._agent.role, targets, task.expected)
            self._offers[key] = offer
        return offer


def _was_sent(transcript: Transcript, text: str) -> bool:
    return any(turn["role"] == "user" and text in text_of(turn["content"]) for turn in reversed(transcript.turns))
