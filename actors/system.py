"""`System`: the way in, from async code, plain code or any thread."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, TypedDict, Unpack, overload

import pykka

from remit.actors.cluster.settings import Cluster
from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import Crash
from remit.actors.core.mailbox import on_loop
from remit.actors.core.options import Supervision
from remit.actors.core.wiring import collect
from remit.actors.journal.journal import Journal, store_for
from remit.actors.journal.store import Store
from remit.actors.models.base import Model, Settings
from remit.actors.runs.engine import Config, Runtime
from remit.actors.runs.handle import Run
from remit.actors.runs.loop_owner import Host
from remit.protocol.budget import DEFAULT_MODEL_CALLS, Budget
from remit.protocol.errors import Busy, DefinitionError, suggest
from remit.protocol.framing import as_text
from remit.protocol.generics import Given, Out
from remit.protocol.messages import Answer, Contract, Media, Outcome, Submission
from remit.protocol.options import Count, PositiveCount, Seconds, check_options, checked

if TYPE_CHECKING:
    from remit.actors.mcp.control import McpControl

DepsFactory = Annotated[
    Callable[[str | None], Any], "It is called with the run's principal. Pass a value to run(deps=)."
]


class CommonRunOptions(TypedDict, total=False):
    """`model` and `settings` override those of every agent in the run.

    `principal` is stored with the run and given to the system's `deps` factory; `deps` themselves are never stored.
    """

    conversation: str | None
    run_id: str | None
    budget: Budget | None
    deps: Any
    principal: str | None
    attachments: Sequence[Media]
    model: str | Model | None
    settings: Settings | None
    if_busy: Literal["queue", "reject", "interrupt"]


class RunOptions(CommonRunOptions, total=False):
    """`to` names the actor to start with. It stands apart, since the type of the output depends on it."""

    to: str | Definition | None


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


class System(Host, Generic[Out]):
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
        supervision: Supervision | None = None,
        max_live_runs: PositiveCount = 10_000,
        max_model_calls: PositiveCount | None = None,
        max_delegation_depth: Count = 16,
        max_threads: PositiveCount = 256,
        cancel_grace: Seconds = 2.0,
        drain: Seconds = 5.0,
    ) -> None:
        self.root, self.definitions, self.model = root, collect([root, *others]), model
        self._budget = (budget or Budget()).over(Budget(model_calls=DEFAULT_MODEL_CALLS))
        if cluster is not None and journal is not None:
            raise DefinitionError("a cluster keeps its own journal. Pass journal= or cluster=, not both.")
        cluster = Cluster(cluster) if isinstance(cluster, str) else cluster
        config = Config(
            roots=[root, *others],
            store=store_for(journal),
            model=model,
            fallback=[fallback] if isinstance(fallback, str | Model) else fallback,
            settings=settings or Settings(),
            make_deps=deps,
            supervision=supervision or Supervision(),
            max_live_runs=max_live_runs,
            max_model_calls=max_model_calls,
            max_delegation_depth=max_delegation_depth,
            max_threads=max_threads,
            cancel_grace=cancel_grace,
            ask=self._ask,
            system=self,
        )
        super().__init__(partial(Runtime if cluster is None else cluster.runtime, config), drain)

    @overload
    async def run(self, goal: Any, *, to: None = None, **options: Unpack[CommonRunOptions]) -> Outcome[Out]: ...
    @overload
    async def run(
        self, goal: Any, *, to: Definition[Given] | str | None, **options: Unpack[CommonRunOptions]
    ) -> Outcome[Given]: ...
    async def run(self, goal: Any, **options: Unpack[RunOptions]) -> Outcome:
        """Run `goal` until it ends or waits. Cancelling this call cancels the run, unless it was joined by id."""
        run = self.start(goal, **options)
        run.ignore_events()
        try:
            return await run
        except asyncio.CancelledError:
            if run.started and not (self._runtime is None or self._runtime.closing):
                await asyncio.gather(run.cancel(), return_exceptions=True)
            raise

    @overload
    def start(self, goal: Any, *, to: None = None, **options: Unpack[CommonRunOptions]) -> Run[Out]: ...
    @overload
    def start(
        self, goal: Any, *, to: Definition[Given] | str | None, **options: Unpack[CommonRunOptions]
    ) -> Run[Given]: ...
    def start(self, goal: Any, **options: Unpack[RunOptions]) -> Run:
        """Submit a run and return at once. A known `run_id` joins that run."""
        runtime = self._open()
        submission = self._submission(runtime, goal, options)
        if on_loop(runtime.loop):
            return runtime.engine.submit(submission, options.get("deps"))
        return self._call(lambda: runtime.engine.submit(submission, options.get("deps")))

    @checked
    async def resume(self, run_id: str, *, deps: Any = None) -> Outcome[Out]:
        """Go on with an unfinished run, repeating nothing that was recorded. A finished run gives its outcome."""
        return await self.start_resume(run_id, deps=deps)

    @checked
    def start_resume(self, run_id: str, *, deps: Any = None) -> Run[Out]:
        runtime = self._open()
        return self._call(lambda: runtime.engine.resume(run_id, deps))

    @checked
    async def answer(
        self, id: str, *, approve: bool | None = None, text: str | None = None, deps: Any = None
    ) -> Outcome[Out]:
        """Answer one of `outcome.waiting`, and go on with its run."""
        return await (await self.start_answer(id, approve=approve, text=text, deps=deps))

    @checked
    async def start_answer(
        self, id: str, *, approve: bool | None = None, text: str | None = None, deps: Any = None
    ) -> Run[Out]:
        """Like `answer`, but gives the `Run` as soon as the answer is in the journal."""
        runtime = self._open()
        return await runtime.bridge(runtime.engine.answer(id, Answer(approve=approve, text=text), deps))

    async def compact(self, conversation: str, /, **options: Unpack[RunOptions]) -> Outcome:
        """Have each agent's older turns summarised, as a run of the conversation. The output names those agents."""
        await self.journal.histories(conversation)
        runtime, options["conversation"] = self._open(), conversation
        submission = self._submission(runtime, "Compact the history.", options).model_copy(update={"compact": True})
        return await self._call(lambda: runtime.engine.submit(submission, options.get("deps")))

    @checked
    async def cancel(self, run_id: str) -> Outcome:
        """Cancel a run, live, waiting or left by a dead process."""
        runtime = self._open()
        outcome = await runtime.bridge(runtime.engine.cancel(run_id))
        assert outcome is not None
        return outcome

    async def recover(self) -> list[Run]:
        """Resume every run that a dead process left, oldest first. Runs that a live one holds are left alone."""
        entries = await self.journal.runs(status=("running", "queued"))
        runs = [self.start_resume(entry.id) for entry in reversed(entries) if entry.actor in self.definitions]
        taken = await asyncio.gather(*(run.accepted() for run in runs), return_exceptions=True)
        return [run for run, refusal in zip(runs, taken, strict=True) if not isinstance(refusal, Busy)]

    @overload
    def run_sync(self, goal: Any, *, to: None = None, **options: Unpack[CommonRunOptions]) -> Outcome[Out]: ...
    @overload
    def run_sync(
        self, goal: Any, *, to: Definition[Given] | str | None, **options: Unpack[CommonRunOptions]
    ) -> Outcome[Given]: ...
    def run_sync(self, goal: Any, **options: Unpack[RunOptions]) -> Outcome:
        self._open(own_thread=True)
        return self.wait(self.run(goal, **options))

    @property
    def journal(self) -> Journal:
        runtime = self._open()
        return Journal(runtime.store, runtime)

    @property
    def mcp(self) -> McpControl:
        from remit.actors.mcp.control import McpControl

        return McpControl(self._open())

    def ref(self, name: str) -> pykka.ActorRef[Any]:
        """An actor's pykka ref. Ask it a goal or a `Contract` to get an `Outcome`."""
        return self._open().tree.named(name).actor_ref

    def restart(self, name: str, reason: str = "a restart was asked for") -> None:
        """Report an actor as crashed, so that its supervisor restarts it."""
        self.ref(name).tell(Crash(reason))

    def use_model(self, name: str, model: str | Model) -> None:
        """Change an agent's model from its next call on. Its conversations go on."""
        runtime = self._open()
        runtime.tree.named(name).model = runtime.models.resolve(model)

    def snapshot(self) -> Snapshot:
        runtime = self._open()

        def look() -> Snapshot:
            actors = {
                name: ActorState(a.is_up, len(a.mailbox.queue), len(a.mailbox.senders), len(a.active), a.restarts)
                for name, a in runtime.tree.by_name.items()
            }
            owners = {id: run.owner for id, run in runtime.runs.live.items()}
            return Snapshot(actors, owners, len(runtime.conversations.active))

        return self._call(look)

    def _submission(self, runtime: Runtime, goal: Any, options: RunOptions) -> Submission:
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        check_options("run", RunOptions, given)
        if not isinstance(goal, str) and goal is not None:
            given["input"], goal = goal, as_text(goal)
        if not goal or goal.isspace():
            raise DefinitionError("the goal is empty. Say what the run should do.")
        for key in ("run_id", "conversation"):
            if key in given and not (
                isinstance(given[key], str) and 0 < len(given[key]) <= 200 and given[key].isprintable()
            ):
                raise DefinitionError(f"{key} must be 1 to 200 printable characters, not {given[key]!r:.80}.")
        to = given.pop("to", self.root)
        if (to := getattr(to, "name", to)) not in self.definitions:
            raise DefinitionError(f"no actor is named {to!r}. {suggest(str(to), self.definitions)}")
        if "model" in given:
            model = runtime.models.resolve(given["model"])
            if not isinstance(given["model"], str):
                # Only a name can be journaled. Two objects may have the same one, so the runtime gives it its own.
                given["model"] = f"{model.name}@@{id(model):x}"
                runtime.given_models[given["model"]] = model
                if len(runtime.given_models) > 2 * runtime.runs.limit:
                    del runtime.given_models[next(iter(runtime.given_models))]
        if "settings" in given:
            given["settings"] = given["settings"].given()
        if given.pop("deps", None) is not None or runtime.make_deps is not None:
            given["has_deps"] = True
        budget = self._budget
        if "budget" in given:
            budget = given.pop("budget").over(budget)
        return Submission.of({"run_id": os.urandom(8).hex(), "to": to, "goal": goal, "budget": budget} | given)

    async def _ask(self, name: str, message: Any) -> Outcome:
        if isinstance(message, Contract):
            return await self.run(message.goal, to=name, budget=message.budget, attachments=message.attachments)
        return await self.run(message, to=name)
