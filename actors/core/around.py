"""Calling the `around_` hooks, which span a piece of work."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from remit.actors.core.effects import snapshot
from remit.actors.core.hook_calls import HookFailed, HookScope
from remit.actors.core.hooks import Hook, HookMethod
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.journal.records import VALUE, ValueKept
from remit.actors.journal.steps import Step

Work = Callable[[], Awaitable[Any]]


class Spanned(Protocol):
    """A model call or a tool call, as its `around_` hooks need it."""

    gives: Any
    """The named tuple that is its result."""

    def work(self) -> Awaitable[Any]: ...

    def take(self, result: Any) -> None:
        """Is told of each result of `work`."""

    async def take_over(self, result: Any) -> None:
        """Is told of each result that an earlier attempt got, and that a hook is now given again."""


class _AroundScope(HookScope):
    """A hook may take steps while `proceed` is under way. They are then a branch, so that both must wait to park.

    Before it takes one, what `proceed` has given it is recorded, so that a crash or a wait does not repeat the work.
    """

    __slots__ = ("_is_branch", "proceeding", "proceeds", "unrecorded")
    _is_branch: bool
    proceeds: int
    """How many calls of `proceed` have begun."""
    proceeding: int
    """How many are under way."""
    unrecorded: dict[int, Any]
    """Their results, by the number of the call."""

    def result_step(self, number: int) -> Step:
        return self.run.log.step(VALUE, f"{self.path}.shown{number}", self.actor_name)

    def record_results(self) -> None:
        while self.unrecorded and not (hasattr(self, "has_returned") or self.only_replays()):
            number, result = self.unrecorded.popitem()
            self.result_step(number).once(ValueKept, snapshot([*result]))

    def may_start(self) -> bool:
        self.record_results()
        return super().may_start()

    def begin_call(self) -> None:
        super().begin_call()
        self.count_as_branch()

    def end_call(self) -> None:
        super().end_call()
        self.count_as_branch()

    def count_branch(self, change: int) -> None:
        super().count_branch(change)
        self.count_as_branch()

    def count_as_branch(self) -> None:
        is_busy = bool(self._calls or self._branches)
        if is_busy:
            self.record_results()
        is_branch = is_busy and self.proceeding > 0
        if is_branch != getattr(self, "_is_branch", False) and self.above is not None:
            self._is_branch = is_branch
            self.above.count_branch(1 if is_branch else -1)


async def round_step(id: str, seam: Sequence[HookMethod], call: Spanned, arguments: Sequence[Any]) -> Any:
    """Make the `call` inside the `around_` methods of a seam, each of which is given `arguments`.

    Its result is recorded at `id`, and its caller has nothing else under way.
    """
    caller = SCOPE.get()

    async def proceed() -> Any:
        own.proceeds = number = own.proceeds + 1
        token = SCOPE.set(caller)
        own.proceeding += 1
        if own.made_of is None:
            own.count_as_branch()
        try:
            log = caller.run.log
            if log.is_replay and log.has_hook_steps(id) and (kept := own.result_step(number).last(ValueKept)):
                await call.take_over(result := call.gives(*snapshot(kept.value)))
                return result
            if len(seam) > 1:
                result = await round_step(id, seam[1:], call, arguments)
            else:
                call.take(result := await call.work())
            own.unrecorded[number] = result
            return result
        finally:
            own.proceeding -= 1
            if own.made_of is None:
                own.count_as_branch()
            SCOPE.reset(token)

    token = SCOPE.set(own := _AroundScope(caller, id, seam[0], None))
    own.proceeds, own.proceeding, own.unrecorded = 0, 0, {}
    try:
        if not isinstance(result := await seam[0].call(*arguments, proceed), call.gives):
            raise _not_passed_on(seam[0], result)
        return result
    finally:
        own.has_returned = True
        if own.made_of is None:
            own.never_wait_again()
        SCOPE.reset(token)


def _not_passed_on(method: HookMethod, result: Any) -> HookFailed:
    return HookFailed(f"{method.label} must return what `await proceed()` gave, not {result!r:.40}.")


ROUND_CONTRACT: ContextVar[tuple[Scope, Hook] | None] = ContextVar("remit_round_contract", default=None)
"""The task and the hook, while the code that runs is an `around_contract`'s own."""


async def round_contract(task: Scope, seam: Sequence[HookMethod], work: Work, *arguments: Any) -> Any:
    """Like `round_step`. These hooks are replayed with the handler, so they share its scope."""
    given = None

    async def proceed() -> Any:
        nonlocal given
        token = ROUND_CONTRACT.set(None)
        try:
            given = await (round_contract(task, seam[1:], work, *arguments) if len(seam) > 1 else work())
            return given
        finally:
            ROUND_CONTRACT.reset(token)

    token = ROUND_CONTRACT.set((task, seam[0].hook))
    try:
        if (output := await seam[0].call(*arguments, proceed)) is None and given is not None:
            raise _not_passed_on(seam[0], None)
        return output
    finally:
        ROUND_CONTRACT.reset(token)
