"""Calling hooks inside a recorded step, so that a replay runs none again.

All that hooks do round the step `ID` is numbered under `ID.g`, since a replay skips them.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable, iscoroutine
from types import CoroutineType
from typing import Any

from remit.actors.core.effects import snapshot
from remit.actors.core.endings import failure_of
from remit.actors.core.exceptions import Crash, Escalate
from remit.actors.core.hooks import HookMethod
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.stepping import rest_of
from remit.actors.core.waiting import wait_to_start
from remit.actors.journal.records import VALUE, ValueKept
from remit.actors.journal.steps import Step
from remit.protocol.errors import Blocked, CodecError, RemitError, Revise
from remit.protocol.framing import as_json
from remit.protocol.messages import Contract, Handoff


class HookFailed(RemitError):
    """A hook raised, or gave something that it may not. Guards fail closed, so its contract fails."""


def wrong_value(method: HookMethod, value: Any, wanted: str) -> HookFailed:
    return HookFailed(f"{method.label} must return None or {wanted}, not a {type(value).__name__}.")


def raised_by(method: HookMethod, error: BaseException) -> HookFailed:
    return HookFailed(f"{method.label} raised {failure_of(error).message}")


class HookScope(Scope):
    """`shown` holds what a model or tool gave, as tuples of fields, which is not on record yet.

    It is recorded before the hook starts a step, since the hook must be shown the same after a crash or a wait.
    """

    __slots__ = ("has_returned", "made_of", "shown")
    __init__ = object.__init__  # Each call of a hook makes one, and to set its fields there takes half as long.
    above: Scope
    made_of: tuple[Scope, str, HookMethod] | None
    """The caller, the id of its step and the hook. It is `None` once the scope has been set up."""
    shown: Any
    has_returned: bool

    def __getattr__(self, name: str) -> Any:
        """Most hooks only look at what they are shown, so the rest is set up when it is first needed."""
        self.set_up()
        return object.__getattribute__(self, name)

    def set_up(self) -> None:
        if self.made_of is not None:
            (caller, id, method), self.made_of = self.made_of, None
            Scope.__init__(self, caller.run, f"{id}.g.{method.key}", caller.actor_name, caller)
            self.hooks = caller.hooks.without(method.hook)
            self._tell_caller()

    def _tell_caller(self) -> None:
        if self.has_returned:
            self.never_wait_again()  # An asyncio task that the hook left behind must not park the run.
        else:
            self.above.begin_call()

    @property
    def reads_the_world(self) -> bool:
        return False

    def may_start(self) -> bool:
        self.prepare_for_steps()
        return super().may_start()

    def prepare_for_steps(self) -> None:
        if self.shown is not None and not self.only_replays():
            shown, self.shown = self.shown, None
            self.run.log.step(VALUE, f"{self.path}.shown", self.actor_name).once(
                ValueKept, snapshot([*map(list, shown)])
            )


async def call_hook(
    id: str,
    method: HookMethod,
    arguments: tuple[Any, ...],
    shown: Any = None,
    if_it_waits: Callable[[], None] | None = None,
) -> Any:
    """Call one hook for the step `id`. What it delegates to is not bound by it."""
    own, caller = HookScope(), SCOPE.get()
    own.made_of, own.shown, own.has_returned = (caller, id, method), shown, False
    token = SCOPE.set(own)
    try:
        value = method.call(*arguments)
        if type(value) is not CoroutineType:
            if value is None or not isawaitable(value):
                return value
            value = _result_of(value)
        try:
            awaited = value.send(None)
        except StopIteration as done:
            return done.value
        own.set_up()
        return await rest_of(value, awaited, if_it_waits)
    except (Blocked, Revise, Escalate, Crash):
        raise
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and caller.is_being_cancelled():
            raise
        raise raised_by(method, error) from error
    finally:
        own.has_returned = True
        if own.made_of is None:
            own.never_wait_again()
            caller.end_call()
        SCOPE.reset(token)


async def _result_of(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


async def wait_to_call_hooks(id: str) -> None:
    """Like a new step, hooks wait until a replay has caught up, unless they have steps of their own to replay."""
    scope = SCOPE.get()
    if scope.only_replays():
        raise asyncio.CancelledError
    if not scope.run.log.has_hook_steps(id):
        await wait_to_start(scope, scope.run.log.step(VALUE, f"{id}.g", scope.actor_name))


def last_shown(id: str, methods: Sequence[HookMethod]) -> tuple[int, Any] | None:
    """Where an earlier attempt had got to: the place of the last of these hooks that took a step, and what it saw."""
    scope = SCOPE.get()
    for place in reversed(range(len(methods))) if scope.run.log.has_hook_steps(id) else ():
        step = scope.run.log.step(VALUE, f"{id}.g.{methods[place].key}.shown", scope.actor_name)
        if (kept := step.last(ValueKept)) is not None:
            return place, kept.value
    return None


async def recorded_verdict(
    ctx: Any,
    id: str,
    seam: str,
    methods: Sequence[HookMethod],
    value: Any,
    accept: Callable[[HookMethod, Any, Any], Any],
    is_past: bool,
    notes_pass: bool = True,
) -> Any:
    """`value` after these hooks, for a seam whose step records nothing else of it. The verdict outlasts the hooks.

    `accept` checks what a hook gave in place of a value. If the run `is_past` the seam, new hooks are too late.
    A plain pass needs no record where the next record shows that the run is past it.
    """
    scope = SCOPE.get()
    log = scope.run.log
    if log.is_replay and (kept := _verdict_step(scope, id, seam).last(ValueKept)) is not None:
        verdict, given = kept.value
        if verdict in ("blocked", "revise"):
            raise (Blocked if verdict == "blocked" else Revise)(given)
        return value if verdict == "passed" else snapshot(given)
    if is_past:
        return value
    if methods and not scope.may_start():
        await wait_to_call_hooks(id)
    first, result, is_replaced = 0, value, False
    if log.is_replay and (earlier := last_shown(id, methods)) is not None:
        first, (replacement,) = earlier
        result, is_replaced = (snapshot(replacement[0]), True) if replacement else (value, False)
    try:
        for method in methods[first:]:
            mark = mark_of(result)
            given = await call_hook(id, method, (ctx, result), ((result,) if is_replaced else (),))
            if given is not None or (mark is not None and mark_of(result) != mark):
                result, is_replaced = accept(method, result, result if given is None else given), True
    except (Blocked, Revise) as refusal:
        verdict = "blocked" if isinstance(refusal, Blocked) else "revise"
        _verdict_step(scope, id, seam).write(ValueKept, [verdict, str(refusal)])
        raise
    if log.is_replay:
        log.require_asked(f"{id}.g", seam)
    if is_replaced:
        _verdict_step(scope, id, seam).write(ValueKept, ["replaced", snapshot(result)])
    elif methods and notes_pass:
        _verdict_step(scope, id, seam).write(ValueKept, ["passed", None])
    return result


def mark_of(value: Any) -> bytes | None:
    """Tells whether a hook has changed in place what it was shown."""
    if type(value) is Contract or type(value) is Handoff:
        value = value.input  # The rest is frozen.
    if value is None or type(value) is str:
        return None
    from remit.protocol.codec import encode

    try:
        return encode(value)  # Unlike JSON, it has the fields that are excluded.
    except CodecError:
        return as_json(value)


def _verdict_step(scope: Scope, id: str, seam: str) -> Step:
    return scope.run.log.step(VALUE, f"{id}.g.{seam}", scope.actor_name)


async def through_submit_hooks(methods: Sequence[HookMethod], goal: Any, principal: str | None) -> Any:
    """If no method is async, this gives way to the event loop before it awaits anything that one of them gives."""
    for method in methods:
        try:
            given = method.call(goal, principal)
            if method.is_async:
                given = await given
            elif given is not None and isawaitable(given):
                given = await _after_a_turn(given)
            if given is None:
                continue
        except Blocked:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (runner := asyncio.current_task()) and runner.cancelling():
                raise
            raise raised_by(method, error) from error
        if isinstance(goal, str) and not (isinstance(given, str) and given.strip()):
            raise HookFailed(f"{method.label} must return None or a text that is not empty, not {given!r:.40}.")
        if isinstance(given, bool):
            raise HookFailed(f"{method.label} must return None or a goal, not {given}. To refuse one, raise Blocked.")
        goal = given
    return goal


async def _after_a_turn(awaitable: Awaitable[Any]) -> Any:
    try:
        await asyncio.sleep(0)
    except BaseException:
        if iscoroutine(awaitable):
            awaitable.close()
        raise
    return await awaitable
