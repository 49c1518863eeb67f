"""Waiting is awaiting: for a person's answer, a timer or a signal, and for leave to start a new step."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, NoReturn

from remit.actors.core.scope import Scope, Wait
from remit.actors.journal.fingerprints import fingerprint_of
from remit.actors.journal.new_ids import in_letters
from remit.actors.journal.records import QUESTION, Asked, QuestionDropped
from remit.actors.journal.steps import Step
from remit.protocol.errors import DefinitionError
from remit.protocol.lifecycle import DROPPED, ENDED, HALTING, WORKING
from remit.protocol.messages import Answer, Question

EXPIRED = Answer.assembled({"approve": False, "text": "The approval expired before anyone gave it."})
"""The answer of an approval that has expired."""
TIME_UP = Answer.assembled({})
"""What ends a timer, or a wait for a signal that did not come."""
_MARK_LETTERS = 6


async def wait_to_start(scope: Scope, step: Step) -> None:
    """Return when `scope` may start this new step. If it never may, the scope's code is cancelled."""
    run = scope.run
    while True:
        if run.phase in (DROPPED, ENDED) or scope.only_replays():
            raise asyncio.CancelledError
        if scope.ended_before:
            run.log.refuse(f"step {step.id}, {step.sort} for {step.actor!r}, is now asked for in work that had ended")
        # An effect that is under way may finish while the run halts, so it may take further steps.
        if run.phase is WORKING or (run.phase is HALTING and scope.in_effect):
            return
        run.await_start(wait := Wait(scope))
        await wait.until_ended()
        await scope.retake_slots()


async def wait_to_be_cancelled(scope: Scope) -> NoReturn:
    """The handler itself cancelled this call when it was recorded, as `asyncio.timeout` does, and it will again."""
    if scope.only_replays() or scope.run.phase is DROPPED:
        raise asyncio.CancelledError
    await scope.run.services.loop.create_future()
    raise AssertionError("nothing resolves that future")


def question_at(scope: Scope, id: str, inputs: Any) -> Step:
    """The step of a question. `inputs` are what the answer is for, so an answer to other inputs is never given."""
    log = scope.run.log
    if scope.in_effect:
        # An effect that is entered again reads the world again. A question that has changed is then a new one.
        id = log.free_id(QUESTION, id, scope.actor_name, inputs)
    elif log.is_replay and not scope.only_replays() and (left_out := log.left_out_before(id, scope.count)):
        log.refuse(left_out)
    elif log.has_asked_for(id) and not log.fits(id, inputs):
        raise DefinitionError(f"the key {id.rpartition('.')[2]!r} is given to two questions. Give each its own.")
    return log.step(QUESTION, id, scope.actor_name, inputs, keyed=True)


async def ask(scope: Scope, step: Step, **shown: Any) -> Answer:
    """The answer to the question of this step. `shown` has the fields of the `Question`, if it is a new one."""
    run = scope.run
    if not step.records:
        if not scope.may_start():
            await wait_to_start(scope, step)
        question = Question(id=f"{run.id}:{step.id}", actor=step.actor, **shown)
        step.write(Asked, step.fingerprint, _marked(question, run.submission.principal))
    summary = run.log.summary
    if step.id in summary.open_questions:
        if (expires := summary.open_questions[step.id].expires) is not None:
            run.services.wake_at(run.id, expires)
        await wait_for_an_answer(scope, [step.id])
    if step.id not in summary.answers:
        await wait_to_be_cancelled(scope)
    return summary.answers[step.id]


def _marked(question: Question, principal: str | None) -> Question:
    """A deleted run's id may be used again. So a question's id also says what it asks, and for whom."""
    if not question.needs_person:
        return question
    mark = fingerprint_of([principal, question.kind, question.prompt, question.arguments])[:_MARK_LETTERS]
    return question.model_copy(update={"id": f"{question.id}={in_letters(mark)}"})


async def wait_for_an_answer(scope: Scope, steps: Sequence[str], drops: bool = True) -> None:
    """Wait until one of these open questions is answered or dropped. If this is cancelled, it `drops` them."""
    run, wait = scope.run, Wait(scope)
    for step in steps:
        run.await_answer(step, wait)
    try:
        if scope.only_replays() or run.phase is DROPPED:
            raise asyncio.CancelledError
        await wait.until_ended()
    except asyncio.CancelledError:
        for step in steps:
            run.stop_awaiting(step, wait)
        for step in steps if drops else ():
            question = run.log.summary.open_questions.get(step)
            if question is not None and run.phase is not DROPPED:
                run.log.at(step, question.actor).write(QuestionDropped)
                run.end_waits_for(step)
        raise
    for step in steps:
        run.stop_awaiting(step, wait)
    await scope.retake_slots()
