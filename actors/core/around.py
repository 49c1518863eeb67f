"""Calling the `around_` hooks, which span a piece of work."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from traceback import walk_tb
from typing import Any, NoReturn

from remit.actors.core.contract_hooks import accept_handoff, output_check
from remit.actors.core.endings import first_of
from remit.actors.core.hook_calls import HookFailed, HookScope, raised_by
from remit.actors.core.hooks import Hook, HookMethod
from remit.actors.core.output import Output
from remit.actors.core.scope import SCOPE, Scope
from remit.protocol.errors import RemitError
from remit.protocol.messages import Handoff

Work = Callable[[], Awaitable[Any]]
_NOT_GIVEN = object()


class _AroundScope(HookScope):
    """Such a hook stands in the middle of a recorded step, from where a replay could not go on. So it may not wait."""

    __slots__ = ("inside", "method")
    method: HookMethod
    inside: tuple[Scope, Work, Callable[[Any], None] | None] | None
    """The scope of the work, the work, and who is told its result. It is `None` once the hook has proceeded."""

    def _tell_caller(self) -> None:
        """It does not count as a call. If it did, the work inside it could never park the run."""

    def prepare_for_steps(self) -> NoReturn:
        seam = self.path.rpartition(".")[2].partition("-")[0]
        others = " or ".join(seam.replace("around", side) for side in ("before", "after"))
        raise HookFailed(f"{seam} may not delegate, ask, wait or take a step. Do that in {others}.")

    async def proceed(self) -> Any:
        if self.inside is None:
            advice = "To have the model try again, raise Revise in after_model or after_tool."
            raise HookFailed(f"{self.method.label} may call `proceed` only once. {advice}")
        (caller, work, take), self.inside = self.inside, None
        token = SCOPE.set(caller)
        try:
            result = await work()
            if take is not None:
                take(result)
            return result
        finally:
            SCOPE.reset(token)


async def round_step(
    id: str,
    seam: Sequence[HookMethod],
    work: Work,
    arguments: tuple[Any, ...],
    gives: type,
    take: Callable[[Any], None] | None,
) -> Any:
    """Do `work` inside the `around_` methods of a seam, each of which is given `arguments`.

    It `gives` a result of that type, of which `take` is told before any hook.
    """
    own, caller, method = _AroundScope(), SCOPE.get(), seam[0]
    if len(seam) > 1:
        work, take = partial(round_step, id, seam[1:], work, arguments, gives, take), None
    own.made_of, own.shown, own.has_returned = (caller, id, method), None, False
    own.method, own.inside = method, (caller, work, take)
    token = SCOPE.set(own)
    try:
        if not isinstance(result := await method.call(*arguments, own.proceed), gives):
            raise _not_passed_on(method, result)
        return result
    except Exception as error:
        _blame_if_own(method, error)
        raise
    finally:
        SCOPE.reset(token)


def _blame_if_own(method: HookMethod, error: Exception) -> None:
    """Name the hook for an exception that did not come out of `proceed`. Remit's own errors keep their meaning."""
    cause = first_of(error)
    frames = (frame for frame, _ in walk_tb(cause.__traceback__))
    if not isinstance(cause, RemitError) and all(frame.f_code is not _AroundScope.proceed.__code__ for frame in frames):
        raise raised_by(method, error) from error


def _not_passed_on(method: HookMethod, result: Any) -> HookFailed:
    return HookFailed(f"{method.label} must return what `await proceed()` gave, not {result!r:.40}.")


ROUND_CONTRACT: ContextVar[tuple[Scope, Hook] | None] = ContextVar("remit_round_contract", default=None)
"""The task and the hook, while the code that runs is an `around_contract`'s own."""


async def round_contract(
    task: Scope, seam: Sequence[HookMethod], work: Work, expected: Output | None, *arguments: Any
) -> Any:
    """Like `round_step`. These hooks are replayed with the handler, so they share its scope."""
    given: Any = _NOT_GIVEN

    async def proceed() -> Any:
        nonlocal given
        token = ROUND_CONTRACT.set(None)
        try:
            given = await (round_contract(task, seam[1:], work, expected, *arguments) if len(seam) > 1 else work())
            return given
        finally:
            ROUND_CONTRACT.reset(token)

    token = ROUND_CONTRACT.set((task, seam[0].hook))
    try:
        if (output := await seam[0].call(*arguments, proceed)) is given:
            return output
        if _is_a_slip(output, given, expected):
            raise _not_passed_on(seam[0], output)
        accept = accept_handoff if isinstance(given, Handoff) else output_check(expected)
        return accept(seam[0], given, output)
    finally:
        ROUND_CONTRACT.reset(token)


def _is_a_slip(output: Any, given: Any, expected: Output | None) -> bool:
    """Whether the hook has lost a handoff, or left out a `return` or an `await`."""
    if isinstance(given, Handoff):
        return not isinstance(output, Handoff)
    if output is None:
        # If `proceed` gave nothing, a declared type decides. Not so `str`, which takes any value as its text.
        return given is not _NOT_GIVEN or expected is None or expected.type is str
    return isawaitable(output)
