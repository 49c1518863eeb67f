"""What a handler or a tool can do. Every topology and toolset is written on this alone."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping, MutableMapping, Sequence
from datetime import timedelta
from functools import partial
from time import time
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple, Unpack, overload

from typing_extensions import TypeForm

from remit.actors.core import threads
from remit.actors.core.delegation import delegate
from remit.actors.core.effects import run_step, snapshot
from remit.actors.core.history import History, passing_key
from remit.actors.core.inputs import inputs_of_step
from remit.actors.core.mailbox import on_loop
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.scope_calls import ScopeCalls, keyed_id
from remit.actors.core.task import Task
from remit.actors.core.terms import CommonTerms, Terms
from remit.actors.journal import records as r
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError, NotFound, RemitError
from remit.protocol.generics import Deps, Out, OutputType
from remit.protocol.lifecycle import DROPPED
from remit.protocol.messages import Artifact, ArtifactRef, Contract, Failure, Outcome
from remit.protocol.roles import Grant

if TYPE_CHECKING:
    from remit.actors.core.definition import Definition
    from remit.actors.core.relays import TextRelay
    from remit.actors.core.retracing import Recorded

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Context(ScopeCalls, Generic[Deps]):
    """What a handler, tool or hook is given as `ctx`.

    A handler is run again when its run is replayed, and recorded steps return at once. So it must reach the world,
    the clock and randomness only through this object.

    Steps are numbered in the order in which they are asked for. `record`, `ask`, `publish` and `caveat` also take a
    `key`, which names the step in place of a number. Such a step moves no other, and happens once for each key.
    """

    __slots__ = ("task",)

    def __init__(self, task: Task) -> None:
        self.task = task
        if task.parent is None and task.run.log.is_replay:
            from remit.actors.core.state_log import restore_state

            restore_state(task.run)

    # What the task has to work with.

    @property
    def contract(self) -> Contract:
        """The piece of work in hand."""
        return self.task.contract

    @property
    def run_id(self) -> str:
        """The id of the run that this work belongs to."""
        return self.task.run.id

    @property
    def conversation(self) -> str | None:
        """The id of the run's conversation, if it has one."""
        return self.task.run.submission.conversation

    @property
    def principal(self) -> str | None:
        """Whose run this is."""
        return self.task.run.submission.principal

    @property
    def earlier_messages(self) -> Sequence[Mapping[str, str]]:
        """What `run(history=)` began the conversation with, if this is that run."""
        return self.task.run.submission.history

    @property
    def deps(self) -> Deps:
        """The objects that your program gave the run. They are never stored."""
        deps: Deps = self.task.run.deps
        return deps

    @property
    def state(self) -> MutableMapping[str, Any]:
        """Shared by the run's handlers, tools and hooks; journaled, and kept with the conversation."""
        from remit.actors.core.state import State

        return State(self.task)

    @property
    def key(self) -> str:
        """Names the current tool call, step or task, and is the same after a resume. Use it as an idempotency key."""
        return f"{self.task.run.id}:{SCOPE.get().path}"

    @property
    def returns(self) -> Any:
        """The type or JSON schema that this contract's output must have, if any."""
        return self.task.expected and self.task.expected.type

    @property
    def grant(self) -> Grant:
        """What this actor may use itself."""
        return self.task.grant

    @property
    def definition(self) -> Definition:
        """The actor that has this contract."""
        return self.task.actor.definition

    @property
    def definitions(self) -> Mapping[str, Definition]:
        """Every actor that the system defines, by name."""
        return self.task.actor.tree.definitions

    def current_name(self, name: str) -> str:
        """Today's name for an actor that a record or a history may know by one in its `was`."""
        return self.task.run.services.renamed.get(name, name)

    @property
    def current_owner(self) -> str:
        """Who has this contract: this actor or, if it is a group, one of its peers."""
        return self.task.owner or self.task.actor_name

    @property
    def history(self) -> History:
        """What this actor remembers at this place in the conversation."""
        return self.task.run.history(self.task.history_key)

    def turns_before_history(self) -> list[tuple[str, list[dict[str, str]]]]:
        """The turns from before this actor had a history: who owned each at its end, and its messages.

        A guard may have stopped one that did not complete, or that left no history here. Such a turn has no messages.
        """
        conversation, found = self.task.run.conversation, []
        for turn in () if conversation is None else conversation.turns_before(self.history):
            owner = self.current_name(turn.outcome.current_owner or "")
            was_heard = turn.outcome.ok and (turn.ended.added or owner != self.task.actor_name)
            found.append((owner, turn.as_messages() if was_heard else []))
        return found

    def history_named(self, name: str) -> History:
        """A further history of this actor, kept as its own is."""
        return self.task.run.history(f"{self.task.history_key}/{name}")

    def history_of(self, outcome: Outcome) -> History:
        """What an actor remembered while it did a contract that was sent to it with `history=False`."""
        return self.task.run.history(passing_key(outcome.task_id))

    @property
    def resource(self) -> Any:
        """What this actor's `start` returned."""
        return self.task.actor.resource

    def resource_of(self, member: Definition) -> Any:
        """What a member's `start` returned."""
        task = self.task
        return (task.actor.tree.actors.get(member) or (task.temporary_actors or {})[member]).resource

    def shared(self, key: Hashable, factory: Callable[[], T]) -> T:
        """One object for each system and key. Its `aclose()`, if it has one, is awaited at shutdown."""
        shared = self.task.run.services.shared
        if key not in shared:
            shared[key] = factory()
        return shared[key]  # type: ignore[no-any-return]

    def find(self, kind: type[T]) -> T:
        """A part of the running system, by its class, as in `ctx.find(System)`."""
        part: T = self.task.run.services.parts[kind]
        return part

    def at_end(self, release: Callable[[], Awaitable[object]]) -> None:
        """Have `release` awaited when the run ends for good, if that is in this process."""
        run = self.task.run
        run.services.at_end.setdefault(run.id, []).append(release)

    # The state of this attempt.

    @property
    def interrupted(self) -> bool:
        """Whether the handler is being cancelled only to be replayed later. Its clean-up should then record nothing."""
        return self.task.run.phase is DROPPED

    @property
    def replayed(self) -> bool:
        """Whether this contract had ended in an earlier attempt, so that its handler only goes through the record."""
        return self.task.ended_before

    @property
    def resumed(self) -> bool:
        """Whether an earlier attempt had taken steps in this contract. Those must be asked for before any new one."""
        return self.task.run.log.has_steps_under(self.task.path)

    @property
    def recorded(self) -> Recorded | None:
        """In a replay, the way that this handler went before. A topology whose rules have changed follows it."""
        if not self.task.run.log.is_replay:
            return None
        from remit.actors.core.retracing import Recorded

        return Recorded(self.task, self.task.actor.tree, self.task.temporary_actors or ())

    @property
    def stopped_by(self) -> Failure | None:
        """Why the handler is being cancelled, if it is: a deadline, say."""
        return self.task.failure

    @property
    def is_watched(self) -> bool:
        """Whether anyone could read this run's progress."""
        return self.task.run.log.feed.is_watched

    # Other actors.

    @overload
    def delegate(
        self, to: Definition[Out] | str, goal: Any, *, returns: None = None, **terms: Unpack[CommonTerms]
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def delegate(
        self, to: Definition | str, goal: Any, *, returns: TypeForm[Out], **terms: Unpack[CommonTerms]
    ) -> Coroutine[Any, Any, Out]: ...
    @overload
    def delegate(
        self, to: Definition | str, goal: Any, *, returns: OutputType | None, **terms: Unpack[CommonTerms]
    ) -> Coroutine[Any, Any, Any]: ...
    def delegate(self, to: Definition | str, goal: Any, **terms: Unpack[Terms]) -> Coroutine[Any, Any, Any]:
        """Have another actor do `goal`, and give its output. Raises `TaskFailed` if it does not complete."""
        return delegate(self.task, SCOPE.get().next_step(), to, goal, terms, gives="output")

    @overload
    def attempt(
        self, to: Definition[Out] | str, goal: Any, *, returns: None = None, **terms: Unpack[CommonTerms]
    ) -> Coroutine[Any, Any, Outcome[Out]]: ...
    @overload
    def attempt(
        self, to: Definition | str, goal: Any, *, returns: TypeForm[Out], **terms: Unpack[CommonTerms]
    ) -> Coroutine[Any, Any, Outcome[Out]]: ...
    @overload
    def attempt(
        self, to: Definition | str, goal: Any, *, returns: OutputType | None, **terms: Unpack[CommonTerms]
    ) -> Coroutine[Any, Any, Outcome[Any]]: ...
    def attempt(self, to: Definition | str, goal: Any, **terms: Unpack[Terms]) -> Coroutine[Any, Any, Outcome]:
        """Like `delegate`, but gives the `Outcome`, unless a budget of this task or above it has run out."""
        return delegate(self.task, SCOPE.get().next_step(), to, goal, terms, gives="outcome")

    def effects_of(self, outcome: Outcome) -> tuple[str, bool, bool]:
        """Words to add to the report of a contract that fell short, if its calls may have changed the world.

        Then whether the tool of one of them says that it does, by `writes` or `approval`, and whether the result of
        one is unknown.
        """
        from remit.actors.core.aftermath import Aftermath

        run = self.task.run
        run.aftermath = run.aftermath or Aftermath()
        return run.aftermath.of(outcome.task_id, run.log.stored.records)

    def spawn(
        self, to: Definition | str, goal: Any, *, after: float | timedelta | None = None, budget: Budget | None = None
    ) -> Coroutine[Any, Any, str]:
        """Start a run of its own, now or `after` a while, and give its id. The conversation hears how it ends.

        Its `budget`, by default a quarter of what this task has left, is taken out of this task's.
        """
        from remit.actors.core.spawning import spawn

        name = to if isinstance(to, str) else to.name
        return spawn(self.task, self._numbered_in_order(), name, goal, after, budget, None)

    # The world.

    @overload
    def step(
        self,
        fn: Callable[[*Ts], Awaitable[T]],
        *args: *Ts,
        idempotent: bool = False,
        name: str | None = None,
        fingerprint: Any = ...,
        final: bool = False,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self,
        fn: Callable[[*Ts], Awaitable[T] | T],
        *args: *Ts,
        idempotent: bool = False,
        name: str | None = None,
        fingerprint: Any = ...,
        final: bool = False,
    ) -> Coroutine[Any, Any, T]: ...
    def step(
        self,
        fn: Callable[[*Ts], Any],
        *args: *Ts,
        idempotent: bool = False,
        name: str | None = None,
        fingerprint: Any = ...,
        final: bool = False,
    ) -> Coroutine[Any, Any, Any]:
        """Call `fn`, sync or async, and journal its result. After a crash in it, only an idempotent one runs again.

        A replay must ask for it with the same name and arguments. Give a `fingerprint` to compare in their place.
        `final` says that the handler will return the result as it is. It passes `after_contract` before it is kept.
        """
        name = name or threads.name_of(fn)
        inputs: Any = {"name": name, "chosen": fingerprint}
        if fingerprint is ...:
            inputs = inputs_of_step(name, fn, args, self.contract, self.deps)
        if final:
            if SCOPE.get() is not self.task:
                raise DefinitionError("only a handler itself can take a final step, and no tool, step or branch.")
            from remit.actors.core.final_steps import run_final_step

            return run_final_step(self, self._numbered_in_order(), name, inputs, fn, args, idempotent)
        return run_step(self._numbered_in_order(), name, inputs, fn, args, idempotent)

    @overload
    def call(self, fn: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> Coroutine[Any, Any, T]: ...
    @overload
    def call(self, fn: Callable[[*Ts], Awaitable[T] | T], *args: *Ts) -> Coroutine[Any, Any, T]: ...
    def call(self, fn: Callable[[*Ts], Any], *args: *Ts) -> Coroutine[Any, Any, Any]:
        """Call a function without blocking the loop, and without journaling it."""
        return threads.call(fn, *args)

    def record(self, value: T, *, key: str | None = None) -> T:
        """Journal a value, as in `ctx.record(time.time())`. A replay gets the first one back.

        Without a `key`, a replay must record the same kinds of value, by the same expressions, in the same order.
        """
        from remit.actors.core.values import keep_in_order, keep_under_key, site_of

        if key is None:
            keep = partial(keep_in_order, SCOPE.get(), self._numbered_in_order(), value, site_of(sys._getframe(1)))
        else:
            keep = partial(keep_under_key, SCOPE.get(), keyed_id(key), value)
        return self._on_loop(keep, value)  # type: ignore[no-any-return]

    def recall(self, key: str) -> Any:
        """What `record` was given under this key, or `None` if it has not been called yet."""
        step = self.task.run.log.step(r.VALUE, keyed_id(key), self.task.actor_name)
        return None if (kept := step.last(r.ValueKept)) is None else snapshot(kept.value)

    def remaining(self) -> Budget:
        """The calls, tokens and money that this task may still spend."""
        return self.record(self.task.ledger.remaining())

    # What the task leaves behind.

    def publish(
        self,
        kind: str,
        content: Any,
        summary: str = "",
        *,
        evidence: bool = False,
        tool_output: bool = False,
        key: str | None = None,
    ) -> ArtifactRef:
        """Keep a product of work. It is in the outcome even if the task fails later.

        A role's `may_write` does not bind `evidence`, nor `tool_output`: a part of a result that a model is not sent.
        """
        task, scope = self.task, SCOPE.get()
        id = f"{scope.path}.{scope.count + 1}" if key is None else keyed_id(key)
        if not (evidence or tool_output or task.grant.may_write(kind) or task.run.log.summary.artifact_at(id)):
            raise RemitError(f"{task.actor_name!r} may not write artifacts of kind {kind!r}. See may_write.")
        if key is None:
            scope.next_step()
        artifact = Artifact(
            id=f"{task.run.id}:{id}", kind=kind, author=task.actor_name, summary=summary, content=content
        )
        self._on_loop(partial(keep_product, scope, id, key is not None, r.ArtifactKept, artifact, evidence))
        return artifact.ref

    def open(self, ref: ArtifactRef | str) -> Artifact:
        """Read an artifact that came with the contract, or was made under it."""
        task, id = self.task, ref if isinstance(ref, str) else ref.id
        kept = task.run.log.summary.artifact_at(id.rpartition(":")[2])
        is_given = any(passed.id == id for passed in task.contract.artifacts)
        if kept is None or kept.artifact.id != id or not (is_given or kept.step.startswith(f"{task.path}.")):
            raise NotFound(f"no artifact {id!r} was passed to this task or made under it")
        artifact = kept.artifact
        if artifact.author != task.actor_name and not task.grant.may_read(artifact.kind):
            raise RemitError(f"{task.actor_name!r} may not read artifacts of kind {artifact.kind!r}. See may_read.")
        return artifact

    def caveat(self, text: str, *, key: str | None = None) -> None:
        """Say that the result is less than was asked for. It shows in every outcome above, the run's included."""
        id = SCOPE.get().next_step() if key is None else keyed_id(key)
        self._on_loop(partial(keep_product, SCOPE.get(), id, key is not None, r.CaveatNoted, text))

    def progress(self, message: str, fraction: float | None = None) -> None:
        """Tell those who read the run's events how far the work has come."""
        made = r.ProgressMade(SCOPE.get().path, self.task.actor_name, time(), message, fraction)
        self._on_loop(partial(self.task.run.log.announce, made))

    def relay(self, source: str) -> TextRelay:
        """Inside a step, `with ctx.relay(source) as text: text.add(piece)` streams text as a model's is streamed."""
        from remit.actors.core.relays import TextRelay

        return TextRelay(self.task.run.log, self.task.actor_name, source, self.task.hooks.holds_output)

    def _on_loop(self, fn: Callable[[], Any], if_closed: Any = None) -> Any:
        """Synchronous tools call from their threads, and may outlast their task."""
        task = self.task
        if task.closed:
            return if_closed
        if not on_loop(loop := task.run.services.loop):
            return asyncio.run_coroutine_threadsafe(self._from_thread(fn, if_closed), loop).result()
        # Clean-up that runs as an attempt is dropped is no part of what a replay will ask for.
        return if_closed if self.interrupted else fn()

    async def _from_thread(self, fn: Callable[[], Any], if_closed: Any) -> Any:
        return self._on_loop(fn, if_closed)


def keep_product(scope: Scope, id: str, keyed: bool, kind: Any, *fields: Any) -> None:
    """Record an artifact or a caveat.

    A branch that was cancelled just as its step finished gets further in a replay. It must leave nothing more behind.
    """
    step = scope.run.log.step(kind.sort, id, scope.actor_name, keyed=keyed)
    if not scope.ended_before:
        step.once(kind, *fields)
