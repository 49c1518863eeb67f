"""One actor is picked, and does all the work."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, Unpack

from pydantic import BaseModel, Field, create_model

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import LimitReached, TaskFailed
from remit.actors.core.options import Options
from remit.actors.models.base import Model, Settings
from remit.protocol.errors import RemitError, suggest
from remit.protocol.generics import Out
from remit.protocol.messages import Contract
from remit.protocol.options import Fraction, checked
from remit.topologies.decisions import Roster, adviser, brief, by_name
from remit.topologies.terms import Calls, carried, demanded, goal_of

_TASK = "You route requests. Pick the one actor best able to handle the request. Do not handle it yourself."


# A `Router`'s choice of an actor.
class Route(BaseModel):
    agent: str
    confidence: float = Field(default=1.0, ge=0, le=1)
    reasoning: str = Field(default="", description="One short sentence.")


class Router(Workflow[Out]):
    """A model picks one of `agents`, or `route(contract)` does, giving it, its name, a `Route` or `None`.

    With no choice, or one below `min_confidence`, the work goes to `default`. Without that, the router escalates.
    """

    @checked
    def __init__(
        self,
        name: str,
        agents: Iterable[Definition],
        *,
        route: Callable[[Contract], Any] | None = None,
        default: Definition | str | None = None,
        min_confidence: Fraction = 0.0,
        use_history: bool = False,
        model: str | Model | None = None,
        instruction: str = "",
        settings: Settings | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.agents = by_name(self, "agents", agents)
        self.route, self.min_confidence, self.use_history = route, min_confidence, use_history
        if default is not None and not isinstance(default, Definition):
            self.require_choice("default", default, self.agents)
            default = self.agents[default]
        self.default = default
        self.chooser: Definition | None = None
        if route is None and len(self.agents) > 1:
            self.chooser = adviser(self, "router", _TASK, instruction, model, settings)
            self._cards = Roster(self, self.agents.values())
            names: Any = Literal[tuple(self.agents)]
            sure = Field(ge=0, le=1, description="From 0, no actor fits, to 1, certain.")
            self._choice = create_model("Route", __base__=Route, agent=(names, ...), confidence=(float, sure))

    def members(self) -> Sequence[Definition]:
        return [actor for actor in dict.fromkeys([self.chooser, *self.agents.values(), self.default]) if actor]

    def most_calls(self, calls: Calls) -> float:
        routes = [calls(actor) for actor in self.members() if actor is not self.chooser]
        return max(routes) + (calls(self.chooser) if self.chooser else 0)

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        chosen = (await self._route_on_record(ctx) if ctx.recorded else None) or await self._route(ctx, contract)
        terms = carried(contract) | demanded(ctx)
        return await ctx.delegate(chosen, goal_of(contract), history="route", final=True, **terms)

    async def _route_on_record(self, ctx: Context) -> Definition | None:
        """A route that was taken stands, however one would be chosen today."""
        recorded = ctx.recorded
        assert recorded is not None
        choosers = [f"{name}-router" for name in (self.name, *self.former_names)]
        if not (sent := recorded.contracts) or sent[-1].name in choosers:
            return None
        if sent[0].actor is self.chooser:
            with suppress(TaskFailed):
                await self._choose(ctx, ctx.contract)  # For what it adds to the chooser's history.
        recorded.skip_to(sent[-1])
        return sent[-1].actor  # type: ignore[no-any-return]

    async def _route(self, ctx: Context, contract: Contract) -> Definition:
        try:
            route = await self._choose(ctx, contract)
        except TaskFailed as error:
            if self.default is None:
                raise
            return self._fall_back(ctx, f"no route was chosen: {error}")
        if route is None:
            return self._fall_back(ctx, "no route was chosen")
        if route.confidence < self.min_confidence:
            doubt = f"{route.confidence:g} is below min_confidence {self.min_confidence:g}"
            return self._fall_back(ctx, f"confidence in {route.agent} of {doubt}")
        if (chosen := self.agents.get(ctx.current_name(route.agent))) is None:
            return self._fall_back(ctx, f"{route.agent} was chosen, and is no longer a route")
        ctx.progress(f"routed to {chosen.name}, with confidence {route.confidence:g}. {route.reasoning}")
        return chosen

    async def _choose(self, ctx: Context, contract: Contract) -> Route | None:
        sent = (recorded := ctx.recorded) and recorded.next_contract
        if chooser := self.chooser or (sent and sent.has_ended and sent.actor):
            terms = carried(contract, *([await self._cards.note(ctx)] if self.chooser else ()), *brief(contract))
            terms["fingerprint"] = None
            question = "Which actor should handle the request?"
            choice = Route if sent and sent.has_ended else self._choice  # It chose among the routes of that day.
            return await ctx.delegate(chooser, question, returns=choice, history=self.use_history, **terms)  # type: ignore[no-any-return]
        if self.route is None:
            return Route(agent=next(iter(self.agents)))
        choose = self.route

        async def storable_route(contract: Contract) -> Any:
            route = await ctx.call(choose, contract)
            return route.name if isinstance(route, Definition) else route

        if (route := await ctx.step(storable_route, contract, idempotent=True, name="route")) is None:
            return None
        picked = route if isinstance(route, Route) else Route(agent=str(getattr(route, "name", route)))
        if ctx.current_name(picked.agent) not in self.agents:
            raise RemitError(f"route gave {picked.agent!r}, which is no route. {suggest(picked.agent, self.agents)}")
        return picked

    def _fall_back(self, ctx: Context, why: str) -> Definition:
        if self.default is None:
            raise LimitReached(f"{why}, and there is no default route", reason="no_route")
        ctx.caveat(f"took the default route, {self.default.name}, since {why}")
        return self.default
