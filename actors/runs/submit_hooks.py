"""`Hook.on_submit`: what a caller sent is checked, and perhaps changed, before any of it is stored or sent on."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from inspect import isawaitable
from typing import Any
from weakref import WeakValueDictionary

from remit.actors.core.endings import failure_of
from remit.actors.core.hook_calls import HookFailed
from remit.actors.core.hooks import HookMethod
from remit.actors.core.services import Services
from remit.actors.journal.records import ROOT
from remit.actors.runs.deferred import DeferredRun
from remit.actors.runs.handle import Dispatcher, Run
from remit.actors.runs.submissions import goal_fields
from remit.protocol.errors import Blocked
from remit.protocol.messages import Failure, Outcome, Status, Submission


def submit_through_hooks(
    services: Services, dispatcher: Dispatcher, methods: Sequence[HookMethod], submission: Submission, deps: Any
) -> Run:
    lines: WeakValueDictionary[str, asyncio.Lock] = services.shared.setdefault(__name__, WeakValueDictionary())

    async def submit() -> Run | Outcome:
        # Messages to one conversation keep their order, however long the hooks take over each.
        async with lines.setdefault(submission.conversation or submission.run_id, asyncio.Lock()):
            try:
                vetted = await _vetted(methods, submission)
            except Blocked as refusal:
                return _never_started(submission, "escalated", Failure(kind="blocked", message=str(refusal)))
            except HookFailed as error:
                logging.getLogger("remit").info("run %s: %s", submission.run_id, error, exc_info=error)
                return _never_started(submission, "failed", failure_of(error))
            return dispatcher.submit(vetted, deps)

    return DeferredRun(services, dispatcher, submission.run_id, submit(), submitted=True)


async def _vetted(methods: Sequence[HookMethod], submission: Submission) -> Submission:
    goal = submission.goal if submission.input is None else submission.input
    changes = {"input": None} | goal_fields(await _through(methods, goal, submission.principal))
    changes["history"] = tuple(
        [
            message
            | {"content": goal_fields(await _through(methods, message["content"], submission.principal))["goal"]}
            for message in submission.history
        ]
    )
    return submission.model_copy(update=changes)


async def _through(methods: Sequence[HookMethod], goal: Any, principal: str | None) -> Any:
    for method in methods:
        try:
            given = method.call(goal, principal)
            if (given := await given if isawaitable(given) else given) is None:
                continue
        except Blocked:
            raise
        except Exception as error:
            raise HookFailed(f"{method.label} raised {failure_of(error).message}") from error
        if isinstance(goal, str) and not (isinstance(given, str) and given.strip()):
            raise HookFailed(f"{method.label} must return None or a text that is not empty, not {given!r:.40}.")
        goal = given
    return goal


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
