"""The supervisor of one run: claim it, wait for its turn, run attempts until it ends or waits, store how."""

from __future__ import annotations

import asyncio
import inspect
from time import time
from typing import TYPE_CHECKING, Any

from remit.actors.delegation import Terms, delegate
from remit.actors.execution import ROOT, Execution
from remit.actors.journal.store import Entry
from remit.actors.models.base import Settings
from remit.actors.task import CANCELLED, Task, outcome_of
from remit.actors.wiring import differences
from remit.protocol.errors import Busy, Closed, CodecError, NotFound, ReplayError
from remit.protocol.messages import Failure, Outcome, Question, Status, Submission

if TYPE_CHECKING:
    from remit.actors.conversation import Conversation


async def drive(run: Execution, submission: Submission | None) -> Outcome:
    """See a run to its outcome. With a submission it is started, unless its id is known; without, resumed."""
    runtime = run.runtime
    if not runtime.is_open:
        await runtime.opened()
    # Entered first, so that messages sent together keep their order however long each claim takes.
    if submission is not None and submission.conversation is not None:
        run.conversation = await runtime.conversations.enter(submission.conversation)
    try:
        run.log = await runtime.store.claim("run", run.id)
        try:
            outcome = await (_revive(run) if run.log.records else _admit(run, submission))
            if outcome is None:
                if run.conversation is not None:
                    outcome = await _take_turn(run, run.conversation)
                outcome = await _store(run, outcome or await _attempts(run))
            return outcome
        finally:
            run.accepting, run.last_event = False, len(run.log.records)
            run.roll_back()
            await run.log.release()
    finally:
        if run.conversation is not None:
            await runtime.conversations.leave(run.conversation)


async def _admit(run: Execution, submission: Submission | None) -> None:
    runtime, conversation = run.runtime, run.conversation
    if submission is None:
        raise NotFound(f"no run has the id {run.id!r}. `remit runs` or `system.journal.runs()` lists them.")
    ahead = list(conversation.pending) if conversation else []
    if ahead and submission.if_busy != "interrupt":
        if questions := await _open_questions(run, ahead[0]):
            raise Busy(
                f"conversation {submission.conversation!r} is waiting for an answer to "
                f"{', '.join(question.id for question in questions)}. Answer first, or pass if_busy='interrupt'."
            )
        if submission.if_busy == "reject":
            raise Busy(f"conversation {submission.conversation!r} is busy with run {ahead[0]}. Send again later.")
    if run.deps is None and runtime.make_deps is not None:
        await _rebuild_deps(run, submission)
    run.write("submitted", ROOT, submission.to, [submission, runtime.stored_shape(submission.to)])
    _describe(run, "running")
    if conversation is not None:
        conversation.enqueue(submission)
    run.accepting = True
    run.notify()
    if submission.if_busy == "interrupt":
        for earlier in reversed(ahead):
            await runtime.runs.cancel(earlier, missing_ok=True)


async def _open_questions(run: Execution, run_id: str) -> tuple[Question, ...]:
    if (live := run.runtime.runs.live.get(run_id)) is not None and live.accepting:
        return ()
    records = await run.runtime.store.read("run", run_id)
    return records[-1].value.waiting if records and records[-1].kind == "parked" else ()


async def _revive(run: Execution) -> Outcome | None:
    """Load a known run. Gives its outcome if there is nothing left to do."""
    runtime, records = run.runtime, run.log.records
    run.load()
    submission = run.submission
    if records[-1].kind == "ended":
        return records[-1].value  # type: ignore[no-any-return]
    if not run.cancelling:
        if changes := differences(runtime.read_shape(records[0].value[1]), runtime.shape(submission.to)):
            raise ReplayError(f"run {run.id} cannot be resumed: {'; '.join(changes)}. Restore that, or cancel the run.")
        if run.deps is None:
            await _rebuild_deps(run, submission)
    if run.conversation is not None and run.conversation.id != submission.conversation:
        joined_by_id, run.conversation = run.conversation, None
        await runtime.conversations.leave(joined_by_id)
    if submission.conversation is not None:
        conversation = run.conversation = run.conversation or await runtime.conversations.enter(submission.conversation)
        if run.id not in conversation.pending:
            # A crash fell between two logs: after the turn was saved, or before the message was queued.
            for record in reversed(conversation.log.records):
                if record.kind == "turn" and record.step == run.id and record.value[1] is not None:
                    return await _store(run, record.value[1], turn_saved=True)
            conversation.enqueue(submission)
    run.accepting = True
    run.notify()
    # Whoever revived the run now writes its answer or cancellation, before the replay begins.
    await asyncio.sleep(0)
    last = records[-1]
    return (
        last.value if last.kind == "parked" and any(q.id.startswith(f"{run.id}:") for q in last.value.waiting) else None
    )


async def _rebuild_deps(run: Execution, submission: Submission) -> None:
    runtime = run.runtime
    run.deps = runtime.runs.parked_deps.pop(run.id, None)
    if run.deps is None and (make := runtime.make_deps) is not None:
        made = (
            make(submission.principal)
            if inspect.iscoroutinefunction(make)
            else await runtime.loop.run_in_executor(runtime.threads, make, submission.principal)
        )
        run.deps = await made if inspect.isawaitable(made) else made
    if run.deps is None and submission.has_deps:
        raise ReplayError(f"run {run.id} had deps, which are never stored. Pass deps= again, or System(deps=factory).")


async def _take_turn(run: Execution, conversation: Conversation) -> Outcome | None:
    """Wait for the conversation's earlier runs, resuming any that died. Gives an outcome if the turn never comes."""
    runs = run.runtime.runs
    while (stopped := run.past.get(("stopped", ROOT))) is None or next(iter(conversation.pending)) == run.id:
        if run.runtime.closing and run.abandoned:
            raise _shut_down(run)
        if (first := next(iter(conversation.pending))) == run.id:
            return None
        ahead = runs.revive(first)
        await asyncio.wait([ahead.ended(), run.changed()], return_when=asyncio.FIRST_COMPLETED)
        if isinstance(ahead.error, NotFound):
            if first in conversation.pending:
                conversation.commit(first, {}, None)
        elif ahead.done and first in conversation.pending and (outcome := await ahead.result()).status == "waiting":
            return _outcome(run, "waiting", None, None).model_copy(update={"waiting": outcome.waiting})
    return _outcome(run, stopped.value[0], stopped.value[1], None)


async def _attempts(run: Execution) -> Outcome:
    runtime, submission = run.runtime, run.submission
    terms = Terms(budget=submission.budget, attachments=submission.attachments)
    goal = submission.goal if submission.input is None else submission.input
    if submission.settings:
        run.settings = Settings(**submission.settings)
    while True:
        if run.abandoned and runtime.closing and runtime.store.durable:
            raise _shut_down(run)
        run.begin_attempt(replay=len(run.log.records) > 1)
        stopped = run.past.get(("stopped", ROOT))
        if stopped is not None and (("opened", ROOT) not in run.past or not _can_replay(run)):
            return _outcome(run, stopped.value[0], stopped.value[1], None)
        root = None
        try:
            root = await delegate(run, None, ROOT, submission.to, goal, terms)
        except asyncio.CancelledError:
            if run.error is None:
                raise
        finally:
            run.end_attempt()
        if run.error is not None and stopped is not None and isinstance(run.error, ReplayError):
            run.error = None
            return _outcome(run, stopped.value[0], stopped.value[1], None)
        if run.error is not None:
            raise run.error
        assert root is not None
        if run.abandoned and root.failure is not None and root.failure.kind == "interrupted":
            continue
        answered = any(("answer", question.id.rpartition(":")[2]) in run.past for question in root.questions)
        if root.status != "waiting" or (root.questions and not answered and ("stopped", ROOT) not in run.past):
            if root.status != "waiting" and len(run.steering) > max(run.heard.values(), default=0):
                run.once("caveat", f"{ROOT}.s", run.owner, "the run ended before any agent was given the last steering")
            return _outcome(run, root.status or "cancelled", root.failure, root)


def _can_replay(run: Execution) -> bool:
    """A cancelled run is replayed only to keep its histories, so it need not be if that cannot be done."""
    actor = run.runtime.tree.by_name.get(run.submission.to)
    return run.conversation is not None and actor is not None and actor.is_up


def _outcome(run: Execution, status: Status, failure: Failure | None, root: Task | None) -> Outcome:
    return outcome_of(run, ROOT, status, failure, run.charges, run.owner, run.depth, run.transfers, root)


async def _store(run: Execution, outcome: Outcome, turn_saved: bool = False) -> Outcome:
    run.accepting = False
    conversation, final = run.conversation, outcome.status != "waiting"
    try:
        if final and conversation is not None and not turn_saved:
            conversation.commit(run.id, run.histories, outcome)
            await conversation.log.flush()
        run.write("ended" if final else "parked", ROOT, run.owner, outcome)
    except CodecError as error:
        if outcome.output is None:
            raise
        failure = Failure(kind="CodecError", message=f"the output cannot be journaled: {error}")
        return await _store(run, _outcome(run, "failed", failure, None))
    if run.error is not None:
        raise run.error
    _describe(run, outcome.status)
    return outcome


def _describe(run: Execution, status: str) -> None:
    submission, created = run.submission, run.log.records[0].time
    fields: Any = (
        run.id,
        status,
        submission.to,
        run.owner,
        submission.conversation,
        submission.goal[:80],
        created,
        time(),
    )
    run.log.describe(Entry._make(fields))


def _shut_down(run: Execution) -> Closed:
    return Closed(f"the system shut down before run {run.id} ended. Resume it with system.resume({run.id!r}).")


def cancel(run: Execution) -> None:
    run.stop("cancelled", CANCELLED)
