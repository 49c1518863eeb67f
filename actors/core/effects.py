"""Effects and questions: the points where a run touches the world, each journaled so that it happens once."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import inspect
import traceback
import zlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from remit.actors.core.exceptions import Crash, Escalate, LimitReached, OutOfBudget, StepFailed, Suspended
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.waiting import IN_EFFECT, linger, may_linger
from remit.protocol.errors import CodecError, RemitError
from remit.protocol.messages import Answer, Failure, Question

if TYPE_CHECKING:
    from remit.actors.core.task import Task


def digest_of(text: str, before: int = 0) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"), before)


def first_of(error: BaseException) -> BaseException:
    """The error itself, or the first in a group, whose own text says nothing."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
        if isinstance(error, Suspended):
            return RemitError("a task in an asyncio.TaskGroup has to wait, which cancels the others. Use ctx.gather.")
    return error


def failure_of(error: BaseException) -> Failure:
    kind = type(cause := first_of(error)).__name__
    message = str(cause) if isinstance(cause, RemitError) else f"{kind}: {cause}" if str(cause) else kind
    return Failure(kind=kind, message=message, traceback="".join(traceback.format_exception(error)))


def check_live(task: Task, scope: Scope) -> None:
    """Call before starting anything that is not in the journal."""
    if scope.cut or task.cut or task.run.abandoned:
        raise asyncio.CancelledError
    if task.run.halting:
        raise Suspended


async def ask(task: Task, scope: Scope, step: str, **question: Any) -> Answer:
    """The recorded answer to a question. Without one, the task waits."""
    run, name = task.run, task.actor.name
    if ("answer", step) not in run.past:
        check_live(task, scope)
        asked = run.once("question", step, name, Question(id=f"{run.id}:{step}", actor=name, **question))
        if may_linger(task):
            await linger(run, step)
        if ("answer", step) not in run.past:
            raise Suspended((asked,))
    return run.past["answer", step].value  # type: ignore[no-any-return]


async def begin_effect(
    task: Task, scope: Scope, name: str, arguments: dict[str, Any] | None, digest: int, idempotent: bool
) -> Answer | None:
    """Put the intent on disk. If an earlier try left no result, a person's answer may stand in for the effect."""
    run, attempt = task.run, 1
    if run.past and (earlier := run.recall("intent", scope.path, task.actor.name, digest)):
        attempt = earlier.value[2] + 1
        if not idempotent and ("paused", f"{scope.path}.p{attempt - 1}") not in run.past:
            scope.attempt = attempt - 1
            prompt = (
                f"{name} started, and the process stopped before its result was recorded. Check whether it took "
                "effect. Approve to run it again, give its result as text, or decline to treat it as failed."
            )
            step = f"{scope.path}.u{attempt - 1}"
            answer = await ask(task, scope, step, kind="unknown_effect", prompt=prompt, tool=name, arguments=arguments)
            if not answer.approve:
                return answer
    check_live(task, scope)
    run.write("intent", scope.path, task.actor.name, [name, arguments, attempt], digest)
    run.calls += 1
    try:
        await run.flush()
        check_live(task, scope)
    except BaseException:
        _pause(task, scope, attempt)
        raise
    finally:
        run.call_ended()
    scope.attempt = attempt
    return None


async def perform(task: Task, scope: Scope, fn: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Run an effect whose intent is on disk. Steps that it takes are numbered under it."""
    token, flag = SCOPE.set(scope), IN_EFFECT.set(True)
    task.run.effects += 1
    try:
        return await fn(*args)
    except Suspended as wait:
        # One that asks is written to be entered again. One that a restart or shutdown stopped half-way is not.
        if wait.questions:
            _pause(task, scope, scope.attempt)
        raise
    finally:
        SCOPE.reset(token)
        IN_EFFECT.reset(flag)
        task.run.effect_ended()


def _pause(task: Task, scope: Scope, attempt: int) -> None:
    task.run.write("paused", f"{scope.path}.p{attempt}", task.actor.name, None)


async def step(task: Task, scope: Scope, name: str, fn: Callable[..., Any], args: Any, idempotent: bool) -> Any:
    """`fn(*args)`, once. An exception is recorded too, and raised as `StepFailed`."""
    run, actor, digest = task.run, task.actor.name, digest_of(name)
    for argument in args:
        # Other values have no form that is sure to be the same in another process.
        if type(argument) in (str, int, float, bool):
            digest = digest_of(str(argument), digest)
    if run.past:
        if recorded := run.recall("result", scope.path, actor, digest):
            return snapshot(recorded.value)
        if recorded := run.recall("fault", scope.path, actor, digest):
            raise _raised(recorded.value)
        # It may have been asked for outside the branch that now runs it.
        scope.cut |= SCOPE.get().cut
    answer = await begin_effect(task, scope, name, None, digest, idempotent)
    try:
        if answer is None:
            value = await perform(task, scope, call, task, fn, *args)
        elif (value := answer.text) is None or answer.approve is False:
            raise RemitError(f"{name} was interrupted, and a person chose not to run it again. {answer.text or ''}")
        try:
            _conclude(task, "result", scope, snapshot(value), digest)
        except CodecError as error:
            raise CodecError(f"the result of {name} cannot be journaled: {error}") from error
    except Crash:
        raise
    except Exception as error:
        failure = failure_of(error)
        if isinstance(error, OutOfBudget):
            failure = error.failure
        elif isinstance(error, Escalate):
            failure = failure.model_copy(update={"kind": f"{type(error).__name__}:{error.reason}"})
        _conclude(task, "fault", scope, failure, digest)
        raise _raised(failure) from error
    return value


def _conclude(task: Task, kind: str, scope: Scope, value: Any, digest: int) -> None:
    """A step that its handler left behind may end after the run has, and must add nothing to a finished log."""
    if not task.closed:
        task.run.write(kind, scope.path, task.actor.name, value, digest)


def _raised(failure: Failure) -> Exception:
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


async def call(task: Task, fn: Callable[..., Any], *args: Any) -> Any:
    """Call the user's code: on the loop if it is async, else on a thread."""
    if inspect.iscoroutinefunction(fn):
        return await fn(*args)
    runtime = task.run.runtime
    work = runtime.threads.submit(contextvars.copy_context().run, _guarded, fn, *args)
    waited = asyncio.wrap_future(work)
    try:
        result = await asyncio.shield(waited)
    except asyncio.CancelledError:
        scope = SCOPE.get()
        if not work.cancel() and not (scope.timeout and scope.timeout.expired()):
            await asyncio.wait([waited], timeout=runtime.cancel_grace)
            if waited.done() and not waited.exception() and not inspect.isawaitable(waited.result()):
                # It did run, so its result is recorded. The cancellation lands at the next wait.
                asyncio.current_task().cancel()  # type: ignore[union-attr]
                return waited.result()
            if not waited.done() and not task.run.abandoned:
                still = f"{name_of(fn)} is still running on a thread, {runtime.cancel_grace:g} s after being cancelled"
                task.run.once("caveat", f"{scope.path}.c", task.actor.name, still)
        waited.cancel()
        raise
    return await result if inspect.isawaitable(result) else result


def _guarded(fn: Callable[..., Any], *args: Any) -> Any:
    try:
        return fn(*args)
    except (StopIteration, SystemExit) as error:
        # asyncio cannot carry the first, and would stop the loop for the second.
        raise RuntimeError(f"{name_of(fn)} raised {error!r}") from error


def name_of(fn: Any) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
