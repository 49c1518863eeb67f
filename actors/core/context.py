"""What a handler or a tool can do. Every topology is written on this alone."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, TypeVarTuple, Unpack, overload

from typing_extensions import TypeForm

from remit.actors.core import effects as steps
from remit.actors.core.branches import Branches
from remit.actors.core.delegation import CommonTerms, Terms, delegate
from remit.actors.core.exceptions import OutOfBudget, TaskFailed
from remit.actors.core.mailbox import on_loop
from remit.actors.core.scope import SCOPE, Scope
from remit.protocol.errors import DefinitionError, NotFound, RemitError
from remit.protocol.generics import Deps, Out, OutputType
from remit.protocol.messages import Answer, Artifact, ArtifactRef, Outcome

if TYPE_CHECKING:
    from remit.actors.core.definition import Definition
    from remit.actors.core.history import History
    from remit.actors.core.task import Task
    from remit.protocol.budget import Budget
    from remit.protocol.messages import Contract
    from remit.protocol.roles import Grant

T = TypeVar("T")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
T4 = TypeVar("T4")
Ts = TypeVarTuple("Ts")

if TYPE_CHECKING:

    class Results(tuple[*Ts], list[Any]):  # type: ignore[misc]
        """At run time a plain list. It is also a tuple to a checker, which then knows each item's type."""


class Context(Generic[Deps]):
    """A handler is run again on resume, and recorded steps return at once. So it must reach the world, the clock and
    randomness only through this object."""

    __slots__ = ("task",)

    def __init__(self, task: Task) -> None:
        self.task = task

    @property
    def contract(self) -> Contract:
        return self.task.contract

    @property
    def run_id(self) -> str:
        return self.task.run.id

    @property
    def conversation(self) -> str | None:
        return self.task.run.submission.conversation

    @property
    def deps(self) -> Deps:
        deps: Deps = self.task.run.deps
        return deps

    @property
    def key(self) -> str:
        """Names the current tool call, step or task, and is the same after a resume. Use it as an idempotency key."""
        return f"{self.task.run.id}:{SCOPE.get().path}"

    @property
    def interrupted(self) -> bool:
        """Whether the handler is being unwound only to be replayed later. Its clean-up should then record nothing."""
        return self.task.run.abandoned

    @property
    def returns(self) -> Any:
        """The type or JSON schema that this contract's output must have, if any."""
        return self.task.expected and self.task.expected.type

    @property
    def grant(self) -> Grant:
        """What this actor may use itself."""
        return self.task.grant

    @property
    def history(self) -> History:
        return self.task.run.history(self.task.history_key)

    @property
    def resource(self) -> Any:
        """What this actor's `start` returned."""
        return self.task.actor.resource

    def resource_of(self, member: Definition) -> Any:
        """What a member's `start` returned."""
        return (self.task.run.runtime.tree.actors.get(member) or (self.task.visitors or {})[member]).resource

    def shared(self, key: Hashable, factory: Callable[[], T]) -> T:
        """One object for each system and key. Its `aclose()`, if it has one, is awaited at shutdown."""
        shared = self.task.run.runtime.shared
        if key not in shared:
            shared[key] = factory()
        return shared[key]  # type: ignore[no-any-return]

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
        return self._send(SCOPE.get().next_step(), to, goal, terms, False)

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
        return self._send(SCOPE.get().next_step(), to, goal, terms, True)

    async def _send(self, step: str, to: Definition | str, goal: Any, terms: Terms, whole: bool) -> Any:
        child = await delegate(self.task.run, self.task, step, to, goal, terms)
        if child.status == "cancelled":
            if self.task.cut or SCOPE.get().cut:
                raise asyncio.CancelledError
            if ("stopped", child.path) in self.task.run.past:
                # The handler had cancelled this call, as `asyncio.timeout` does, and its replay will again.
                await self.task.when_closed()
                raise asyncio.CancelledError
        if child.failure is not None and 0 < len(child.failure.budget_of) < len(step):
            raise OutOfBudget(child.failure)
        if whole:
            return child.outcome()
        if child.status != "completed":
            raise TaskFailed(child.outcome())
        return child.output

    @overload
    def gather(
        self, work: Iterable[Awaitable[T]] | Awaitable[T], /, *, limit: int | None = None
    ) -> Coroutine[Any, Any, list[T]]: ...
    @overload
    def gather(
        self, a: Awaitable[T], b: Awaitable[T2], /, *, limit: int | None = None
    ) -> Coroutine[Any, Any, Results[T, T2]]: ...
    @overload
    def gather(
        self, a: Awaitable[T], b: Awaitable[T2], c: Awaitable[T3], /, *, limit: int | None = None
    ) -> Coroutine[Any, Any, Results[T, T2, T3]]: ...
    @overload
    def gather(
        self, a: Awaitable[T], b: Awaitable[T2], c: Awaitable[T3], d: Awaitable[T4], /, *, limit: int | None = None
    ) -> Coroutine[Any, Any, Results[T, T2, T3, T4]]: ...
    @overload
    def gather(
        self,
        a: Awaitable[Any],
        b: Awaitable[Any],
        c: Awaitable[Any],
        d: Awaitable[Any],
        e: Awaitable[Any],
        /,
        *more: Awaitable[Any],
        limit: int | None = None,
    ) -> Coroutine[Any, Any, list[Any]]: ...
    def gather(self, *work: Any, limit: int | None = None) -> Coroutine[Any, Any, list[Any]]:
        """Await several things at once, given one by one or as an iterable. The first failure cancels the rest."""
        awaitables: Iterable[Awaitable[Any]] = work
        if len(work) == 1 and not inspect.isawaitable(work[0]):
            awaitables = work[0]
        return _gather(self.branches(limit=limit), list(awaitables))

    def branches(self, *, limit: int | None = None) -> Branches:
        """For work that is started and taken bit by bit, with at most `limit` branches running."""
        if limit is not None and limit < 1:
            raise DefinitionError(f"limit must be at least 1, or None for no limit, not {limit!r}.")
        return Branches(self.task, SCOPE.get().nested(), limit)

    @overload
    def step(
        self, fn: Callable[[*Ts], Awaitable[T]], *args: *Ts, idempotent: bool = False, name: str | None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, fn: Callable[[*Ts], Awaitable[T] | T], *args: *Ts, idempotent: bool = False, name: str | None = None
    ) -> Coroutine[Any, Any, T]: ...
    def step(
        self, fn: Callable[[*Ts], Any], *args: *Ts, idempotent: bool = False, name: str | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Call `fn`, sync or async, and journal its result. After a crash in it, only an idempotent one runs again."""
        return steps.step(self.task, self._ordered().nested(), name or steps.name_of(fn), fn, args, idempotent)

    def record(self, value: T) -> T:
        """Journal a value, as in `ctx.record(time.time())`. A replay gets the first one back."""
        task, step = self.task, self._ordered().next_step()
        recorded = self._on_loop(task.run.once, "value", step, task.actor.name, steps.snapshot(value))
        return steps.snapshot(recorded)  # type: ignore[no-any-return]

    @overload
    def call(self, fn: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> Coroutine[Any, Any, T]: ...
    @overload
    def call(self, fn: Callable[[*Ts], Awaitable[T] | T], *args: *Ts) -> Coroutine[Any, Any, T]: ...
    def call(self, fn: Callable[[*Ts], Any], *args: *Ts) -> Coroutine[Any, Any, Any]:
        """Call a function without blocking the loop, and without journaling it."""
        return steps.call(self.task, fn, *args)

    def remaining(self) -> Budget:
        """The calls, tokens and money that this task may still spend."""
        return self.record(self.task.ledger.remaining())

    async def ask(
        self,
        prompt: str,
        *,
        kind: Literal["question", "approval", "review"] = "question",
        answer_schema: dict[str, Any] | None = None,
    ) -> Answer:
        """Ask a person. The run waits, holding no task; a tool that asks is run again from its start once answered."""
        scope = self._ordered()
        return await steps.ask(
            self.task, scope, scope.next_step(), kind=kind, prompt=prompt, answer_schema=answer_schema
        )

    def publish(self, kind: str, content: Any, summary: str = "", *, evidence: bool = False) -> ArtifactRef:
        """Keep a product of work. It is in the outcome even if the task fails later."""
        if not evidence and not self.task.grant.may_write(kind):
            raise RemitError(f"{self.task.actor.name!r} may not write artifacts of kind {kind!r}. See may_write.")
        step, task = SCOPE.get().next_step(), self.task
        artifact = Artifact(
            id=f"{task.run.id}:{step}", kind=kind, author=task.actor.name, summary=summary, content=content
        )
        self._leave("artifact", step, [artifact, evidence])
        return artifact.ref

    def open(self, ref: ArtifactRef | str) -> Artifact:
        """Read an artifact that came with the contract, or was made under it."""
        task, id = self.task, ref if isinstance(ref, str) else ref.id
        record = task.run.past.get(("artifact", id.rpartition(":")[2]))
        given = any(passed.id == id for passed in task.contract.artifacts)
        if record is None or record.value[0].id != id or not (given or record.step.startswith(f"{task.path}.")):
            raise NotFound(f"no artifact {id!r} was passed to this task or made under it")
        artifact: Artifact = record.value[0]
        if artifact.author != task.actor.name and not task.grant.may_read(artifact.kind):
            raise RemitError(f"{task.actor.name!r} may not read artifacts of kind {artifact.kind!r}. See may_read.")
        return artifact

    def caveat(self, text: str) -> None:
        """Say that the result is less than was asked for. It shows in every outcome above, the run's included."""
        self._leave("caveat", SCOPE.get().next_step(), text)

    def progress(self, message: str, fraction: float | None = None) -> None:
        self._on_loop(self.task.run.announce, "progress", SCOPE.get().path, self.task.actor.name, [message, fraction])

    def _leave(self, kind: str, step: str, value: Any) -> None:
        """Work that was cancelled as a step finished gets further in a replay, and must leave nothing more behind."""
        task, path = self.task, step
        while task.cut_branches and path and path not in task.cut_branches:
            path = path.rpartition(".")[0]
        if path not in (task.cut_branches or ()) and ("finished", task.path) not in task.run.past:
            self._on_loop(task.run.once, kind, step, task.actor.name, value)

    def _ordered(self) -> Scope:
        """The scope, for a step that a replay knows only by its number. In a task of the handler's own making that
        would depend on timing, and one step could be given another's result."""
        scope = SCOPE.get()
        runner = getattr(scope, "runner", False)
        if runner is not False and on_loop(self.task.run.runtime.loop) and runner is not asyncio.current_task():
            raise RemitError(
                "ctx.step, ctx.record and ctx.ask cannot be replayed from an asyncio task of your own. "
                "Use ctx.gather or ctx.branches in place of asyncio.gather, TaskGroup and create_task, "
                "and asyncio.timeout in place of wait_for."
            )
        return scope

    def _on_loop(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Synchronous tools call from their threads, and may outlast their task. Then `args[-1]` comes back."""

        def unless_closed() -> Any:
            return args[-1] if self.task.closed else fn(*args)

        async def hop() -> Any:
            return unless_closed()

        if self.task.closed or on_loop(loop := self.task.run.runtime.loop):
            return unless_closed()
        return asyncio.run_coroutine_threadsafe(hop(), loop).result()


async def _gather(branches: Branches, work: list[Awaitable[Any]]) -> list[Any]:
    async with branches:
        return await branches.gather(work)
