"""`Hook.on_submit`: what a caller sent is checked, and perhaps changed, before any of it is stored or sent on."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from pydantic_core import from_json

from remit.actors.core.eager import eager_task
from remit.actors.core.endings import CANCELLED, failure_of
from remit.actors.core.hook_calls import HookFailed, through_submit_hooks
from remit.actors.core.hooks import HookChain, HookMethod
from remit.actors.core.stepping import task_if_it_pauses
from remit.actors.journal.records import ROOT
from remit.actors.journal.summary import submission_in
from remit.actors.runs.deferred import DeferredRun
from remit.actors.runs.failures import log_failure
from remit.actors.runs.handle import Run
from remit.actors.runs.open_system import OpenSystem
from remit.actors.runs.submissions import goal_fields
from remit.actors.runs.texts import with_each_text
from remit.protocol.errors import Blocked
from remit.protocol.framing import as_text
from remit.protocol.messages import Failure, Outcome, Status, Submission

_PLAIN_DATA = (dict, list, int, float, bool)


def submit_through_hooks(
    opened: OpenSystem, hooks: HookChain, submission: Submission, deps: Any, is_id_new: bool
) -> Run:
    """Hooks that never wait are through before this returns. What a hook awaits has an asyncio task of its own."""
    # A context variable that a hook sets is for this run, and must not reach the caller's next one.
    variables, methods, vetting = copy_context(), hooks.on_submit, None
    if not (opened.in_submit_hooks and _line_of(submission) in opened.services.shared[__name__]):
        start = eager_task if hooks.awaits_on_submit else task_if_it_pauses
        vetting = start(
            _vetted(methods, submission), loop=opened.services.loop, context=variables, name=submission.run_id
        )
        if vetting.done() and vetting.exception() is None:
            return variables.run(opened.dispatcher.submit, vetting.result(), deps, is_id_new)
    return _submit_later(opened, methods, submission, deps, variables, vetting)


def _line_of(submission: Submission) -> str:
    return submission.conversation or submission.run_id


def _submit_later(
    opened: OpenSystem,
    methods: Sequence[HookMethod],
    submission: Submission,
    deps: Any,
    variables: Context,
    vetting: asyncio.Future[Submission] | None,
) -> Run:
    """`vetting` is the task of the hooks, unless they have yet to begin since an earlier message is in them."""
    services, dispatcher = opened.services, opened.dispatcher
    if __name__ not in services.shared:
        services.shared[__name__] = WeakValueDictionary()
    lines: WeakValueDictionary[str, asyncio.Lock] = services.shared[__name__]
    line = lines.setdefault(_line_of(submission), asyncio.Lock())

    async def submit() -> Run | Outcome:
        # Messages to one conversation keep their order, however long the hooks take over each.
        async with line:
            try:
                vetted = await (vetting or asyncio.Task(_vetted(methods, submission), context=variables))
            except Blocked as refusal:
                if await _is_retry(opened, submission):
                    return variables.run(dispatcher.resume, submission.run_id, deps)
                return _never_started(submission, "escalated", Failure(kind="blocked", message=str(refusal)))
            except HookFailed as error:
                return variables.run(_failed, submission, error)
            return variables.run(dispatcher.submit, vetted, deps)

    cancelled = partial(_never_started, submission, "cancelled", CANCELLED)
    run = DeferredRun(services, dispatcher, submission.run_id, submit(), submitted=True, if_cancelled=cancelled)
    opened.in_submit_hooks[run] = submission
    run.when_checked(partial(opened.in_submit_hooks.pop, run))
    if isinstance(vetting, asyncio.Task):
        run.take_over(vetting)
    return run


def _failed(submission: Submission, error: HookFailed) -> Outcome:
    logging.getLogger("remit").info("run %s: %s", submission.run_id, error, exc_info=error)
    log_failure(outcome := _never_started(submission, "failed", failure_of(error)))
    return outcome


async def _is_retry(opened: OpenSystem, sent: Submission) -> bool:
    """A run that was accepted keeps its outcome, even if its message would be blocked now, as by a spending cap."""
    await opened.dispatcher.until_sent(sent.run_id)
    if not (records := await opened.use_store(opened.store.read("run", sent.run_id))):
        return False
    known = submission_in(records)
    return (known.principal, known.to, known.conversation) == (sent.principal, sent.to, sent.conversation)


async def _vetted(methods: Sequence[HookMethod], submission: Submission) -> Submission:
    text, value, principal = submission.goal, submission.input, submission.principal
    sent = text if value is None else value
    if type(sent) in _PLAIN_DATA:
        goal = await _vetted_data(sent, partial(through_submit_hooks, methods, principal=principal))
    else:
        goal = await through_submit_hooks(methods, sent, principal)
    if goal is text and not submission.history:
        return submission
    changes = {"input": None} | goal_fields(goal)
    if submission.history:
        texts = [await through_submit_hooks(methods, each["content"], principal) for each in submission.history]
        earlier = zip(submission.history, texts, strict=True)
        changes["history"] = tuple(each | {"content": goal_fields(text)["goal"]} for each, text in earlier)
    return submission.model_copy(update=changes)


async def _vetted_data(data: Any, vet: Callable[[str], Awaitable[str]]) -> Any:
    """A client may send data where text is expected. So hooks see each text in it, and then its JSON for the rest."""
    as_sent = as_text(data := await with_each_text(data, vet))
    if (text := await vet(as_sent)) == as_sent:
        return data
    with suppress(ValueError):
        return from_json(text)
    return text


def _never_started(submission: Submission, status: Status, failure: Failure) -> Outcome:
    return Outcome(
        status=status,
        failure=failure,
        error=str(failure),
        run_id=submission.run_id,
        task_id=ROOT,
        actor=submission.to,
        current_owner=submission.to,
        principal=submission.principal,
    )
