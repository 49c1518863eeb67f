"""`System`: the way in, from async code, plain code or any thread. It is also where the parts are put together."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import pykka

from remit.actors.cluster.settings import Cluster
from remit.actors.core.actor import Actor
from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import Crash
from remit.actors.core.hooks import Hook, HookChain, check_hooks
from remit.actors.core.options import Supervision
from remit.actors.core.scope import SCOPE
from remit.actors.core.services import Services
from remit.actors.core.supervision import ActorTree
from remit.actors.core.thread_pool import ThreadPool
from remit.actors.core.wiring import collect
from remit.actors.journal.opening import store_for
from remit.actors.journal.store import Store
from remit.actors.models.base import Model, Settings
from remit.actors.models.pool import ModelPool
from remit.actors.runs.binding import RootHooks
from remit.actors.runs.calls import RunCalls
from remit.actors.runs.deps import DepsSource
from remit.actors.runs.handle import Run
from remit.actors.runs.local import LocalRuns
from remit.actors.runs.loop_owner import LoopOwner
from remit.actors.runs.open_system import OpenSystem
from remit.actors.runs.placement import Placement
from remit.actors.runs.router import RunRouter
from remit.actors.runs.shapes import Shapes
from remit.actors.runs.submissions import RunOptions, SubmissionRules
from remit.actors.runs.warm import WarmRuns
from remit.protocol.budget import DEFAULT_MODEL_CALLS, Budget
from remit.protocol.errors import DefinitionError, RemitError
from remit.protocol.generics import Out
from remit.protocol.messages import Contract, Outcome, Submission
from remit.protocol.options import Count, PositiveCount, Seconds, check_options, checked

if TYPE_CHECKING:
    from remit.actors.journal.records import Record
    from remit.actors.mcp.control import McpControl
    from remit.actors.runs.handle import Run
    from remit.actors.runs.metrics import Metrics
    from remit.actors.runs.principals import PrincipalView

DepsFactory = Annotated[
    Callable[[str | None], Any], "It is called with the run's principal. Pass a value to run(deps=)."
]


class ActorState(NamedTuple):
    is_up: bool
    mailbox: int
    waiting_senders: int
    active: int
    restarts: int


class Snapshot(NamedTuple):
    """`live_runs` maps each run's id to its current owner."""

    actors: dict[str, ActorState]
    live_runs: dict[str, str]
    conversations: int


class System(LoopOwner, RunCalls[Out]):
    """Checks the definitions, then runs one supervised actor for each.

    `async with` runs them on the current loop, and plain `with` on a thread of their own. Leaving the block gives live
    runs `drain` seconds to end.
    """

    @checked
    def __init__(
        self,
        root: Definition[Out],
        *others: Definition,
        model: str | Model = "sonnet",
        fallback: str | Model | Sequence[str | Model] = (),
        settings: Settings | None = None,
        journal: str | os.PathLike[str] | Store | None = None,
        cluster: str | Cluster | None = None,
        budget: Budget | None = None,
        deps: DepsFactory | None = None,
        hooks: Sequence[Hook] = (),
        supervision: Supervision | None = None,
        max_live_runs: PositiveCount = 10_000,
        max_warm_runs: Count = 1_000,
        max_model_calls: PositiveCount | None = None,
        max_delegation_depth: Count = 16,
        max_threads: PositiveCount = 256,
        cancel_grace: Seconds = 2.0,
        drain: Seconds = 5.0,
    ) -> None:
        self.root, self.model = root, model
        self.definitions: dict[str, Definition] = collect([root, *others])
        """Every actor that it defines, by name."""
        if cluster is not None and journal is not None:
            raise DefinitionError("a cluster keeps its own journal. Pass journal= or cluster=, not both.")
        self.budget = budget = (budget or Budget()).over(Budget(model_calls=DEFAULT_MODEL_CALLS))
        self._rules = SubmissionRules(root, self.definitions, budget, makes_deps=deps is not None)
        self._hooks, self._is_traced = RootHooks(hooks, self.definitions), False
        self._metrics: Metrics | None = None
        if hooks:
            check_hooks("System", hooks)
        local_store, in_cluster = store_for(journal), Cluster(cluster) if isinstance(cluster, str) else cluster

        def assemble() -> OpenSystem:
            roots, store, node = [root, *others], local_store, None
            if in_cluster is not None:
                from remit.actors.cluster.node import ClusterNode

                node = ClusterNode(in_cluster, roots)
                roots, store = node.roots, node.store
            placement = node or Placement()
            services = Services(
                threads=ThreadPool(max_threads),
                models=ModelPool(max_calls=max_model_calls, most_recorded=2 * max_live_runs),
                model=model,
                fallback=[fallback] if isinstance(fallback, str | Model) else fallback,
                settings=settings or Settings(),
                max_delegation_depth=max_delegation_depth,
                cancel_grace=cancel_grace,
            )
            tree = ActorTree(
                roots,
                self.definitions,
                supervision or Supervision(),
                services,
                stand_in=lambda definition: self._to_run(placement.stand_in(definition)),
                start_run=self._run_sent_to_ref,
                give_up=lambda error: opened.give_up(error),
            )
            runs = LocalRuns(
                services,
                tree,
                store,
                placement,
                warm=WarmRuns(max_warm_runs),
                deps=DepsSource(deps, services, max_live_runs),
                shapes=Shapes(tree, placement.pools),
                hooks=self._hooks_above,
                root_hooks=self._hooks,
                stand_in_for=partial(_stand_in_for, tree, {}),
                max_live=max_live_runs,
            )
            services.parts[System], runs.count_records = self, self._count_records
            router = RunRouter(runs)
            if node is not None:
                node.join(runs, router)
            opened = OpenSystem(runs, router)
            self._prepare(opened)
            return opened

        super().__init__(assemble, drain)

    def _prepare(self, opened: OpenSystem) -> None:
        """A subclass may change the parts here, each time that they are put together and before any run."""

    def _to_run(self, definition: Definition) -> Definition:
        """A system that only tries code on recorded runs puts something harmless in its place."""
        return definition

    def _hooks_above(self, name: str) -> HookChain:
        """Tracing and metrics are the outermost hooks, from when the program has a provider for them."""
        if not self._is_traced and _has_tracer_provider():
            from remit.actors.agent.tracing import Tracer

            self._hooks.put_outermost(Tracer())
            self._is_traced = True
        self._look_for_meter()
        return self._hooks.above(name)

    def _look_for_meter(self) -> None:
        if self._metrics is None and _has_meter_provider():
            from remit.actors.runs.metrics import Metrics

            self._metrics = Metrics(list(self.definitions))
            self._hooks.put_outermost(self._metrics)

    def _count_records(self, records: Sequence[Record], start: int, end: int) -> None:
        self._look_for_meter()  # A process may end a run without having begun one.
        if self._metrics is not None:
            self._metrics.count_records(records, start, end)

    def as_principal(self, principal: str | None) -> PrincipalView[Out]:
        """The same calls, confined to the runs and conversations of one principal. None is a principal too."""
        from remit.actors.runs.principals import PrincipalView

        check_options("as_principal", RunOptions, {"principal": principal})
        return PrincipalView(self, principal)

    async def recover(self) -> list[Run]:
        """Resume every run that a dead process left, oldest first. Runs that a live one holds are left alone.

        From then on, for as long as it is open, the system takes every run of its actors that is orphaned or falls due.
        """
        from remit.actors.runs.recovery import recover

        opened = self._open()
        return await opened.use_store(recover(opened, self.definitions))

    async def until_idle(self) -> None:
        """Return once every run in this process has ended or waits, with the background work that those start."""
        opened = self._open()
        scope = SCOPE.get(None)
        if scope is not None and scope.run.services is opened.services and scope.run.id in opened.runs.live:
            raise RemitError(f"run {scope.run.id} would wait for itself. Call until_idle() from outside any run.")
        await opened.services.bridge(opened.until_idle())

    @property
    def mcp(self) -> McpControl[Run[Out]]:
        """Inspects and controls the system's MCP servers."""
        from remit.actors.mcp.control import McpControl

        return McpControl(self._open().tree, self._open().services, self.journal, self.start_answer)

    def ref(self, name: str) -> pykka.ActorRef[Any]:
        """An actor's pykka ref. Ask it a goal or a `Contract` to get an `Outcome`."""
        return self._open().tree.named(name).actor_ref

    def restart(self, name: str, reason: str = "a restart was asked for") -> None:
        """Report an actor as crashed, so that its supervisor restarts it."""
        self.ref(name).tell(Crash(reason))

    def use_model(self, name: str, model: str | Model) -> None:
        """Change an agent's model from its next call on. Its conversations go on."""
        opened = self._open()
        models = opened.services.models
        agent = opened.tree.named(name).definition
        models.switched[agent] = models.resolve(model, getattr(agent, "model", None))

    def snapshot(self) -> Snapshot:
        """The present state of each actor, and the owner of each live run."""
        opened = self._open()

        def look() -> Snapshot:
            actors = {name: _state_of(actor) for name, actor in opened.tree.by_name.items()}
            owners = {id: driver.owner for id, driver in opened.runs.live.items()}
            return Snapshot(actors, owners, len(opened.runs.conversations.active))

        return self._call(look)

    async def _run_sent_to_ref(self, name: str, message: Any) -> Outcome:
        if isinstance(message, Contract):
            return await self.run(message.goal, to=name, budget=message.budget, attachments=message.attachments)
        return await self.run(message, to=name)


def _state_of(actor: Actor) -> ActorState:
    working = sum(not task.is_waiting for task in actor.in_hand)
    return ActorState(actor.is_up, len(actor.mailbox.queue), len(actor.mailbox.senders), working, actor.restarts)


def _has_tracer_provider() -> bool:
    """A program that has not imported OpenTelemetry cannot have one, so it is not imported to find out."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    # Another thread may be half-way through importing it.
    if not hasattr(trace, "get_tracer_provider"):
        return False
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def _has_meter_provider() -> bool:
    metrics: Any = sys.modules.get("opentelemetry.metrics")
    if metrics is None or not hasattr(metrics, "get_meter_provider"):
        return False
    # The stand-in that is given until one is set has no public name. Like the one that does nothing, it is the API's.
    return not type(metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics")


async def _stand_in_for(tree: ActorTree, made: dict[Definition, Definition], sent: Submission) -> Actor:
    from remit.actors.agent.background import BackgroundCall
    from remit.actors.agent.compactor import COMPACTOR

    agent = tree.named(sent.to).definition
    definition = COMPACTOR if sent.compact else made.get(agent) or made.setdefault(agent, BackgroundCall(agent))
    return tree.actors.get(definition) or await tree.adopt(definition, listed=False)
