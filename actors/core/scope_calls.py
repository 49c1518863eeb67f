"""The part of `Context` that needs nothing but the scope whose code is running: branches, and waiting."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar, TypeVarTuple, overload

from remit.actors.core.effects import Effect, snapshot
from remit.actors.core.mailbox import on_loop
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.waiting import ask, question_at
from remit.actors.journal.ids import is_key
from remit.protocol.errors import DefinitionError, RemitError
from remit.protocol.messages import Answer
from remit.protocol.times import seconds_in, signal_name, sleeping_until

T = TypeVar("T")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
T4 = TypeVar("T4")
Ts = TypeVarTuple("Ts")
_KEY_RULE = (
    "Use 2 to 200 ASCII letters, digits, '_' or '-', beginning with a letter, as in 'payment-1'. "
    "One small letter and a number is kept for Remit's own steps."
)

if TYPE_CHECKING:
    from remit.actors.core.branches import Branches

    class Results(tuple[*Ts], list[Any]):  # type: ignore[misc]
        """At run time a plain list. It is also a tuple to a checker, which then knows each item's type."""


class ScopeCalls:
    __slots__ = ()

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
        if len(work) == 1 and (type(work[0]) in (list, map) or not inspect.isawaitable(work[0])):
            awaitables = work[0]
        return _gather_in(self.branches(limit=limit), list(awaitables))

    def branches(self, *, limit: int | None = None) -> Branches:
        """For work that is started and taken bit by bit, with at most `limit` branches working."""
        if limit is not None and limit < 1:
            raise DefinitionError(f"limit must be at least 1, or None for no limit, not {limit!r}.")
        (scope := SCOPE.get()).prepare_for_steps()
        return _branches_class()(scope, scope.next_step(), limit)

    async def ask(
        self,
        prompt: str,
        *,
        kind: Literal["question", "approval", "review"] = "question",
        answer_schema: dict[str, Any] | None = None,
        arguments: dict[str, Any] | None = None,
        parameters: dict[str, Any] | None = None,
        fingerprint: Any = ...,
        reenter: bool = False,
        key: str | None = None,
    ) -> Answer:
        """Ask a person, and wait for the answer, however long that takes.

        The answer is for this prompt alone. Give a `fingerprint` to compare in its place, if its wording may change.
        In a tool or step, `reenter` says that it has done nothing yet that may not be done twice. If the process is
        restarted meanwhile, it is then entered again from its start, with no `unknown_effect` question.
        `arguments` are shown with the prompt. With their JSON schema as `parameters`, an approval may edit them.
        """
        scope, id = SCOPE.get(), self._numbered_in_order() if key is None else keyed_id(key)
        shown: dict[str, Any] = {"kind": kind, "prompt": prompt, "answer_schema": answer_schema}
        if arguments is not None or parameters is not None:
            shown |= {"arguments": snapshot(arguments), "parameters": snapshot(parameters)}
        inputs = tuple(shown.values()) if fingerprint is ... else {"kind": kind, "chosen": fingerprint}
        return await _wait(scope, id, inputs, reenter, **shown)

    async def sleep(self, duration: float | timedelta, *, reason: str = "", reenter: bool = False) -> None:
        """Wait this long, through any restart. Meanwhile the run is `waiting`, on a timer whose prompt gives `reason`.

        `reenter` is as for `ask`.
        """
        scope, id, seconds = SCOPE.get(), self._numbered_in_order(), seconds_in(duration, "ctx.sleep")
        until = scope.run.services.now() + seconds
        prompt = f"{reason} {sleeping_until(until)}".lstrip()
        await _wait(scope, id, "timer", reenter, kind="timer", prompt=prompt, expires=until)

    async def wait_for(self, name: str, *, timeout: float | timedelta | None = None, reenter: bool = False) -> Any:
        """The data of the next signal of this name that `System.signal` sends, or has sent, to the run.

        Raises `TimeoutError` if none has come within `timeout`. `reenter` is as for `ask`.
        """
        scope, id, prompt = SCOPE.get(), self._numbered_in_order(), f"Waiting for the signal {signal_name(name)!r}."
        until = None if timeout is None else scope.run.services.now() + seconds_in(timeout, "ctx.wait_for")
        inputs = f"signal {name}"
        answer = await _wait(scope, id, inputs, reenter, kind="signal", prompt=prompt, signal=name, expires=until)
        if not answer.approve:
            raise TimeoutError(f"the signal {name!r} did not come in time")
        return snapshot(answer.data)

    def patched(self, id: str) -> bool:
        """Whether to take the new way at a change of code. It is false where the run has been past this place."""
        from remit.actors.core.retracing import is_patched

        if not (isinstance(id, str) and is_key(f"patch-{id}") and id):
            raise DefinitionError(f"{id!r:.80} cannot name a patch: use a word of ASCII letters, digits, '_' or '-'.")
        scope = self._scope_in_order()
        return bool(self._on_loop(lambda: is_patched(scope, id), True))

    def _on_loop(self, fn: Callable[[], Any], if_closed: Any = None) -> Any:
        raise NotImplementedError

    def _numbered_in_order(self) -> str:
        """The id of a step that a replay knows only by its number."""
        return self._scope_in_order().next_step()

    def _scope_in_order(self) -> Scope:
        """In an asyncio task of the handler's own making, numbers would depend on timing, and one step could be given
        another's result."""
        scope = SCOPE.get()
        if scope.runner is not None and on_loop(scope.run.services.loop) and scope.runner is not asyncio.current_task():
            raise RemitError(
                "ctx.step, record, ask, patched, sleep and wait_for cannot be replayed "
                "from an asyncio task of your own. Use ctx.gather or ctx.branches in place of asyncio.gather, "
                "TaskGroup and create_task, and asyncio.timeout in place of wait_for."
            )
        return scope


@cache
def _branches_class() -> type[Branches]:
    """Many programs have no branches. It is cached, since an import statement takes a microsecond."""
    from remit.actors.core.branches import Branches

    return Branches


async def _gather_in(branches: Branches, work: list[Awaitable[Any]]) -> list[Any]:
    async with branches:
        return await branches.gather(work)


async def _wait(scope: Scope, id: str, inputs: Any, reenter: bool, **shown: Any) -> Answer:
    step = question_at(scope, id, inputs)
    if not (reenter and isinstance(scope, Effect) and scope.attempt):
        return await ask(scope, step, **shown)
    async with scope.paused():
        return await ask(scope, step, **shown)


def keyed_id(key: str) -> str:
    if not is_key(key):
        raise DefinitionError(f"{key!r:.80} cannot be a key. {_KEY_RULE}")
    return f"{SCOPE.get().path}.{key}"
