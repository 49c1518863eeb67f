"""Effects: tool calls, workers and `ctx.step`. They touch the world, so their intent is on disk before they start.

If an effect's intent is recorded and its result is not, nobody knows how far it got. It is then entered again only if
it is idempotent, or a person says so.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from remit.actors.core.endings import CANCELLED, failure_of
from remit.actors.core.exceptions import Crash, Escalate, LimitReached, OutOfBudget, StepFailed
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.threads import call
from remit.actors.core.waiting import ask, question_at, wait_for_an_answer, wait_to_be_cancelled, wait_to_start
from remit.actors.journal import records as r
from remit.protocol.errors import CodecError, RemitError
from remit.protocol.messages import Answer, Failure


class NotRepeated(RemitError):
    """An effect was interrupted, and a person's word keeps it from being entered again."""


class EffectTimedOut(RemitError):
    """An effect was cancelled because its time was up."""


class Effect(Scope):
    """One effect. Steps that it takes itself are numbered under it."""

    attempt = 0
    """Which try has been entered, from 1. It is 0 if the effect has not been entered."""
    timeout: asyncio.Timeout | None = None
    _seconds_left = 0.0

    def __init__(self, caller: Scope, id: str, name: str, arguments: dict[str, Any] | None, inputs: Any = None) -> None:
        Scope.__init__(self, caller.run, id, caller.actor_name, caller)
        self.caller, self.name, self.arguments = caller, name, arguments
        if caller.ended_before:
            self.ended_before = True
        self.step = caller.run.log.step(r.EFFECT, id, caller.actor_name, inputs)

    async def perform(
        self, fn: Callable[..., Awaitable[Any]], args: Sequence[Any], idempotent: bool, timeout: float | None = None
    ) -> Any:
        """Await `fn(*args)`, or give the text that a person gave in its place. The caller records the result."""
        if self.step.records and (answer := await self._look_into_earlier_try(idempotent)) is not None:
            return answer.text
        await self._begin(self.caller)
        self.in_effect = True
        self.run.effects += 1
        token = self._enter()
        try:
            return await (fn(*args) if timeout is None else self._within(timeout, fn(*args)))
        finally:
            self._leave(token)
            self.run.leave_effect()

    async def replay(self, fn: Callable[..., Awaitable[Any]], args: Sequence[Any]) -> Any:
        """For code that reaches the world only through its context. Like a handler, it runs in every attempt."""
        if not self.step.records:
            if not self.caller.may_start():
                await wait_to_start(self.caller, self.step)
            self.step.write(r.EffectBegun, self.step.fingerprint, self.name, self.arguments, 1)
        if self.step.last(r.ToolReturned):
            self.ended_before = True
        token = self._enter()
        try:
            return await fn(*args)
        finally:
            self._leave(token)
            if not self.only_replays() and (left_out := self.run.log.left_out(self.path, self.count)):
                self.run.log.refuse(left_out)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Nothing of the effect is under way inside this block, so a crash there lets it be entered again unasked."""
        self.step.write(r.EffectPaused)
        yield
        await self._begin(self)

    @property
    def has_timed_out(self) -> bool:
        return self.timeout is not None and self.timeout.expired()

    def on_waiting_changed(self) -> None:
        """A timeout is for the effect's own work, so it stands still while a person is awaited."""
        if self.timeout is None or self.timeout.expired():
            return
        now = self.run.services.loop.time()
        if self.is_waiting:
            self._seconds_left = (self.timeout.when() or now) - now
        self.timeout.reschedule(None if self.is_waiting else now + self._seconds_left)

    async def _within(self, seconds: float, work: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(seconds) as self.timeout:
                return await work
        except TimeoutError:
            if self.has_timed_out:
                raise EffectTimedOut(f"{self.name} timed out after {seconds:g} seconds.") from None
            raise
        finally:
            self.timeout = None

    def _enter(self) -> Any:
        self.caller.begin_call()
        return SCOPE.set(self)

    def _leave(self, token: Any) -> None:
        SCOPE.reset(token)
        self.stop_waiting()
        self.caller.end_call()

    async def _begin(self, scope: Scope) -> None:
        if not scope.may_start():
            await wait_to_start(scope, self.step)
        earlier = self.step.last(r.EffectBegun) if self.step.records else None
        attempt = max(self.attempt, earlier.attempt if earlier else 0) + 1
        self.step.write(r.EffectBegun, self.step.fingerprint, self.name, self.arguments, attempt)
        try:
            await self.run.log.flush()
            if not scope.may_start():
                await wait_to_start(scope, self.step)
        except BaseException:
            self.step.write(r.EffectPaused)
            raise
        self.attempt = attempt

    async def _look_into_earlier_try(self, idempotent: bool) -> Answer | None:
        """Gives the answer that stands in for the effect, or `None` if it is to be entered again."""
        begun, caller, log = self.step.last(r.EffectBegun), self.caller, self.run.log
        if begun is None:
            return None
        is_in_doubt = not idempotent and not isinstance(self.step.records[-1], r.EffectPaused)
        self.attempt = begun.attempt if is_in_doubt else 0
        if caller.ended_before:
            await wait_to_be_cancelled(caller)
        # The questions that it had asked were shown to someone, so they stay open, and their answers are kept for it.
        asked = [record for step in log.steps_under(self.path) if (record := step.last(r.Asked))]
        while still_open := [record.step for record in asked if record.step in log.summary.open_questions]:
            await wait_for_an_answer(caller, still_open)
        answer = self._own_denial(asked)
        if answer is not None:
            refusal = f"A person denied what {self.name} had asked, and it was interrupted, so it was not run again."
        elif not is_in_doubt or (answer := await self._ask_about(begun)).approve:
            return None
        else:
            refusal = f"{self.name} was interrupted, and a person chose not to repeat it."
        self.run.close_unfinished_tasks(self.path, "cancelled", CANCELLED)
        if answer.approve is False:
            raise NotRepeated(f"{refusal} {answer.text or ''}".strip())
        return answer

    def _own_denial(self, asked: list[r.Asked]) -> Answer | None:
        """Its own code is not replayed step by step. Entered again, it might not ask, and do what was denied."""
        for record in asked:
            answer = self.run.log.summary.answers.get(record.step)
            is_own = record.actor == self.actor_name and record.question.kind in ("approval", "review")
            if is_own and answer is not None and answer.approve is False:
                return answer
        return None

    async def _ask_about(self, begun: r.EffectBegun) -> Answer:
        prompt = (
            f"{self.name} started, and was interrupted before its result was recorded. Check whether it took "
            "effect. Approve to run it again, give its result as text, or decline to treat it as failed."
        )
        step = question_at(self.caller, f"{self.path}.u{begun.attempt}", None)
        shown = {"kind": "unknown_effect", "prompt": prompt, "tool": self.name, "arguments": self.arguments}
        return await ask(self.caller, step, **shown)


async def run_step(
    id: str, name: str, inputs: Any, fn: Callable[..., Any], args: Sequence[Any], idempotent: bool
) -> Any:
    """`fn(*args)`, once. An exception is recorded too, and raised as `StepFailed`."""
    effect = Effect(SCOPE.get(), id, name, None, inputs)
    if effect.step.records:
        if returned := effect.step.last(r.StepReturned):
            return snapshot(returned.value)
        if raised := effect.step.last(r.StepRaised):
            raise _error_for(raised.failure)
    try:
        value = await effect.perform(call, (fn, *args), idempotent)
        try:
            effect.step.write(r.StepReturned, snapshot(value))
        except CodecError as error:
            raise CodecError(f"the result of {name} cannot be journaled: {error}") from error
    except Crash:
        raise
    except Exception as error:
        raise _error_for(effect.step.write(r.StepRaised, _failure_for(error)).failure) from error
    return value


def _failure_for(error: Exception) -> Failure:
    """An escalation is recorded with its reason, so that a replay can raise it again."""
    if isinstance(error, OutOfBudget):
        return error.failure
    failure = failure_of(error)
    if isinstance(error, Escalate):
        return failure.model_copy(update={"kind": f"{type(error).__name__}:{error.reason}"})
    return failure


def _error_for(failure: Failure) -> Exception:
    if failure.budget_of:
        return OutOfBudget(failure)
    kind, escalated, reason = failure.kind.partition(":")
    if not escalated:
        return StepFailed(failure)
    return (LimitReached if kind == LimitReached.__name__ else Escalate)(failure.message, reason=reason)


def snapshot(value: Any) -> Any:
    """A copy, so that a handler that changes a result does not change what its replay is given."""
    try:
        return value if isinstance(value, str) else copy.deepcopy(value)
    except (TypeError, copy.Error):
        return value
