"""Effects: tool calls, workers and `ctx.step`. They touch the world, so their intent is on disk before they start.

If an effect's intent is recorded and its result is not, nobody knows how far it got. It is then entered again only if
it is idempotent, or a person says so.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from time import time
from typing import Any

from remit.actors.core.doubts import cut_off
from remit.actors.core.endings import CANCELLED, failure_of
from remit.actors.core.exceptions import Crash, Escalate, LimitReached, OutOfBudget, StepFailed
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.thread_pool import Place
from remit.actors.core.threads import call
from remit.actors.core.waiting import ask, question_at, wait_for_an_answer, wait_to_be_cancelled, wait_to_start
from remit.actors.journal import records as r
from remit.actors.journal.ids import APPROVAL
from remit.actors.journal.steps import Step
from remit.protocol.budget import Budget
from remit.protocol.errors import CodecError, Overloaded, RemitError
from remit.protocol.lifecycle import DROPPED, ENDED, WORKING
from remit.protocol.messages import Answer, Failure

UNDER_WAY = (r.EffectBegun, r.EffectContradicted)


class NotRepeated(RemitError):
    """An effect was interrupted, and a person's word keeps it from being entered again."""

    def __init__(self, message: str, is_in_doubt: bool = True) -> None:
        super().__init__(message)
        self.is_in_doubt = is_in_doubt


class EffectTimedOut(RemitError):
    """An effect was cancelled because its time was up."""


class Effect(Scope):
    """One effect. Steps that it takes itself are numbered under it."""

    __slots__ = (
        *("arguments", "attempt", "call_id", "caller", "inputs", "is_edited", "name", "step", "timeout"),
        *("changes", "is_gone", "result_schema", "typed"),
        *("_is_paused", "_place", "_seconds_left"),
    )

    def __init__(self, caller: Scope, id: str, name: str, arguments: dict[str, Any] | None, inputs: Any = None) -> None:
        Scope.__init__(self, caller.run, id, caller.actor_name, caller)
        self.name, self.arguments, self.inputs = name, arguments, inputs
        self.caller, self.ended_before = caller, caller.ended_before
        self.attempt = 0
        """Which try has been entered, from 1. It is 0 if the effect has not been entered."""
        self.call_id = ""
        """The model's name for it, if it is a tool call."""
        self.changes: r.Changes = ""
        self.is_edited = False
        """Whether a person changed its arguments."""
        self.is_gone = False
        """Whether today's code lacks what an earlier attempt called, so that it cannot be entered again."""
        self.typed: Any = None
        """What a final tool gave, if that is of its agent's output type."""
        self.result_schema: dict[str, Any] | None = None
        """What a result must fit that a person gives in its place."""
        self._is_paused = False
        self.timeout: asyncio.Timeout | None = None
        self._seconds_left = 0.0
        self._place: Place | None = None
        self.step = caller.run.log.step(r.EFFECT, id, caller.actor_name, inputs)

    async def perform(
        self,
        fn: Callable[..., Awaitable[Any]],
        args: Sequence[Any],
        idempotent: bool,
        timeout: float | None = None,
        needs_thread: bool = False,
    ) -> Any:
        """Await `fn(*args)`, or give the text that a person gave in its place. The caller records the result.

        One that `needs_thread` has it before its intent is recorded, so it is never in doubt while it only queues.
        """
        if self.step.records and (answer := await self._look_into_earlier_try(idempotent)) is not None:
            return answer.text
        run, caller = self.run, self.caller
        if run.services.in_place_of_effects is not None:
            fn, args = run.services.in_place_of_effects, (self, args)
        if needs_thread:
            if not caller.may_start():
                await wait_to_start(caller, self.step)
            self._place = run.services.threads.take(self.name) or await self._queue_for_thread(timeout)
        token = None
        try:
            if not caller.may_start():
                await wait_to_start(caller, self.step)
            attempt = self._write_intent()
            if run.log.stored.is_slow or run.phase is not WORKING:
                await self._until_intent_stands(caller)
            self.attempt = attempt
            self.in_effect = True
            run.effects += 1
            caller.begin_call()
            token = SCOPE.set(self)
            return await (fn(*args) if timeout is None else self._within(timeout, fn(*args)))
        except asyncio.CancelledError:
            if token is not None and not (idempotent or self._is_paused) and caller.only_replays():
                self._note_cut_off()
            raise
        finally:
            if needs_thread and (unused := self.reserved_place()):
                run.services.threads.give_back(unused)
            if token is not None:
                self._leave(token)
                run.leave_effect()

    def _note_cut_off(self) -> None:
        """Its task or branch was stopped, so nobody will be asked whether it took effect."""
        if self.run.phase not in (DROPPED, ENDED) and not self.caller.stops_its_own_work:
            caveat = self.run.log.step(r.CAVEAT, f"{self.path}.c", self.actor_name, keyed=True)
            caveat.once(r.CaveatNoted, cut_off(self.name))

    async def _queue_for_thread(self, seconds: float | None) -> Place:
        self.caller.begin_call()
        try:
            async with asyncio.timeout(seconds):
                return await self.run.services.threads.wait_for_place(self.name)
        except TimeoutError:
            cause = f"no thread was free for {seconds:g} seconds. Try again later, or raise max_threads"
            raise Overloaded(f"{self.name} was not started, since {cause}.") from None
        finally:
            self.caller.end_call()

    def reserved_place(self) -> Place | None:
        place, self._place = self._place, None
        return place

    async def replay(self, fn: Callable[..., Awaitable[Any]], args: Sequence[Any]) -> Any:
        """For code that reaches the world only through its context. Like a handler, it runs in every attempt."""
        if not self.step.records:
            if not self.caller.may_start():
                await wait_to_start(self.caller, self.step)
            self.step.write(r.EffectBegun, self.step.fingerprint, self.name, self.arguments, 0, self.call_id)
        if self.step.last(r.ToolReturned):
            self.ended_before = True
        self.caller.begin_call()
        token = SCOPE.set(self)
        try:
            return await fn(*args)
        finally:
            self._leave(token)
            if self.run.log.is_replay:
                self.refuse_if_left_out()
            if self.run.phase is DROPPED:
                raise asyncio.CancelledError

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Nothing of the effect is under way inside this block, so a crash there lets it be entered again unasked."""
        self.step.write(r.EffectPaused)
        self._is_paused = True
        try:
            yield
        finally:
            # Its code may catch what is raised, and go on.
            if not self.may_start():
                await wait_to_start(self, self.step)
            attempt = self._write_intent()
            await self._until_intent_stands(self)
            self.attempt, self._is_paused = attempt, False

    @property
    def was_under_way(self) -> bool:
        """Whether an earlier attempt was interrupted in the middle of it."""
        return bool(self.step.records) and isinstance(self.step.records[-1], UNDER_WAY)

    @property
    def reads_the_world(self) -> bool:
        return self.attempt > 0 or self.caller.reads_the_world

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

    def _leave(self, token: Any) -> None:
        SCOPE.reset(token)
        self.never_wait_again()
        self.caller.end_call()

    def _write_intent(self) -> int:
        """Gives the number of the try."""
        step, attempt = self.step, self.attempt + 1
        if step.records and (earlier := step.last(r.EffectBegun)):
            attempt = max(attempt, earlier.attempt + 1)
        name, given, call = self.name, self.arguments, self.call_id
        step.add(r.EffectBegun(step.id, step.actor, time(), step.fingerprint, name, given, attempt, call, self.changes))
        return attempt

    async def _until_intent_stands(self, scope: Scope) -> None:
        """Return once it is on disk and the effect may still start. If not, record that the effect was not entered."""
        try:
            await self.run.log.flush()
            if not scope.may_start():
                await wait_to_start(scope, self.step)
        except BaseException:
            self.step.write(r.EffectPaused)
            raise

    async def _look_into_earlier_try(self, idempotent: bool) -> Answer | None:
        """Gives the answer that stands in for the effect, or `None` if it is to be entered again."""
        begun, caller = self.step.last(r.EffectBegun), self.caller
        if begun is None:
            return None
        is_paused = not self.was_under_way
        is_in_doubt = not (idempotent or is_paused) or isinstance(self.step.records[-1], r.EffectContradicted)
        self.attempt = begun.attempt if is_in_doubt else 0
        if caller.ended_before:
            await wait_to_be_cancelled(caller)
        try:
            return await self._word_on(begun, is_paused, is_in_doubt)
        except asyncio.CancelledError:
            if is_in_doubt and caller.only_replays():
                self._note_cut_off()
            raise

    async def _word_on(self, begun: r.EffectBegun, is_paused: bool, is_in_doubt: bool) -> Answer | None:
        """What people have said, or now say, of an interrupted try."""
        caller, log = self.caller, self.run.log
        # The questions that it had asked were shown to someone, so they stay open, and their answers are kept for it.
        asked = log.questions_under(self.path)
        while still_open := [record.step for record in asked if record.step in log.summary.open_questions]:
            await wait_for_an_answer(caller, still_open)
        answer = self._denial_among(asked, is_paused)
        if answer is not None:
            refusal = f"A person denied what {self.name} had asked, and it was interrupted, so it was not run again."
        elif not is_in_doubt or (answer := await self._ask_about(begun, asked)).approve:
            return None
        else:
            refusal = f"{self.name} was interrupted, and a person chose not to repeat it."
        self.run.close_unfinished_tasks(self.path, "cancelled", CANCELLED)
        if answer.approve is False:
            raise NotRepeated(f"{refusal} {answer.text or ''}".strip(), is_in_doubt)
        return answer

    def _denial_among(self, asked: Sequence[r.Asked], is_paused: bool) -> Answer | None:
        """Its own code is not replayed step by step. Entered again, it might not ask, and do what was denied.

        One that paused to ask for information is entered to hear that this was declined.
        """
        summary = self.run.log.summary
        binding = ("approval", "review") if is_paused else ("approval", "review", "question")
        denied = (each.step for each in asked if each.question.kind in binding and summary.is_denied(each.step))
        return summary.answers.get(next(denied, ""))

    async def _ask_about(self, begun: r.EffectBegun, asked: Sequence[r.Asked]) -> Answer:
        approved = "if it did not (it is no longer on offer, so it will not run)" if self.is_gone else "to run it again"
        prompt = (
            f"{self.name} started, and was interrupted before its result was recorded. Check whether it took "
            f"effect. Approve {approved}, give its result as text, or decline to treat it as failed."
        )
        if self.arguments is None:  # A step's are not stored, since they may hold secrets.
            prompt += f" Its ctx.key was {self.run.id}:{self.path}."
        if any(each.question.kind != "unknown_effect" and each.step != self.path + APPROVAL for each in asked):
            prompt += " It had waited for a person. Run again, it first repeats what it did before that."
        if isinstance(stopped := self.step.records[-1], r.EffectContradicted):
            prompt += f" Restore the code before you approve, since in the last try {stopped.how}."
        step = question_at(self.caller, f"{self.path}.u{begun.attempt}", None)
        shown = {"kind": "unknown_effect", "prompt": prompt, "tool": self.name, "arguments": self.arguments}
        return await ask(self.caller, step, **shown, call_id=self.call_id or None, answer_schema=self.result_schema)


async def run_step(
    id: str,
    name: str,
    inputs: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    idempotent: bool,
    is_draft: bool = False,
    result_schema: dict[str, Any] | None = None,
) -> Any:
    """`fn(*args)`, once. An exception is recorded too, and raised as `StepFailed`. The caller records a draft."""
    caller = SCOPE.get()
    if caller.run.log.is_replay and caller.reads_the_world:
        id = caller.run.log.free_id(r.EFFECT, id, caller.actor_name, inputs)
    effect = Effect(caller, id, name, None, inputs)
    effect.changes = "no" if idempotent else ""
    if effect.step.records:
        effect.result_schema = result_schema
        if returned := effect.step.last(r.StepReturned):
            return snapshot(returned.value)
        if raised := effect.step.last(r.StepRaised):
            raise error_for(raised.failure)
        if effect.step.last(r.StepAbandoned):
            await wait_to_be_cancelled(caller)
    try:
        value = await effect.perform(call, (fn, *args), idempotent, None, not inspect.iscoroutinefunction(fn))
        if not is_draft:
            keep_result(effect.step, name, value)
    except Crash:
        raise
    except asyncio.CancelledError:
        if (runner := asyncio.current_task()) is not None and runner.cancelling() and not caller.only_replays():
            # Not at once: a loop that is stopping cancels all its tasks, and the attempt is dropped by then.
            caller.run.services.loop.call_soon(_note_abandoned, effect)
        raise
    except Exception as error:
        raised = effect.step.write(r.StepRaised, _failure_for(error), caller.numbered_with(id))
        raise error_for(raised.failure) from error
    return value


def keep_result(step: Step, name: str, value: Any) -> None:
    try:
        step.write(r.StepReturned, snapshot(value))
    except CodecError as error:
        raise CodecError(f"the result of {name} cannot be journaled: {error}") from error


def _note_abandoned(effect: Effect) -> None:
    if effect.run.phase is not DROPPED:
        effect.step.write(r.StepAbandoned)


def _failure_for(error: Exception) -> Failure:
    """An escalation is recorded with its reason, so that a replay can raise it again."""
    if isinstance(error, OutOfBudget):
        return error.failure
    failure = failure_of(error)
    if isinstance(error, Escalate):
        return failure.model_copy(update={"kind": f"{type(error).__name__}:{error.reason}"})
    return failure


def error_for(failure: Failure) -> Exception:
    if failure.budget_of:
        return OutOfBudget(failure)
    kind, escalated, reason = failure.kind.partition(":")
    if not escalated:
        return StepFailed(failure)
    return (LimitReached if kind == LimitReached.__name__ else Escalate)(failure.message, reason=reason)


def snapshot(value: Any) -> Any:
    """A copy, so that a handler that changes a result does not change what its replay is given."""
    if isinstance(value, str) or type(value) is Budget:  # Nothing in these can change.
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, copy.Error):
        return value
