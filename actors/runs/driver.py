"""The supervisor of one run: claim it, wait for its turn, run attempts until it ends or waits, store how."""

from __future__ import annotations

import asyncio
import inspect
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from remit.actors.core.delegation import Terms, delegate
from remit.actors.core.run_state import ROOT, Execution
from remit.actors.core.task import CANCELLED, Task, outcome_of
from remit.actors.core.wiring import differences
from remit.actors.journal.store import Entry
from remit.actors.models.base import Settings
from remit.protocol.errors import Busy, Closed, CodecError, NotFound, ReplayError
from remit.protocol.messages import Failure, Outcome, Status, Submission

if TYPE_CHECKING:
    from remit.actors.runs.conversation import Conversation

_NO_DOOR = nullcontext()


async def drive(run: Execution, submission: Submission | None) -> Outcome:
    """See a run to its outcome. With a submission it is started, unless its id is known; without, resumed."""
    runtime = run.runtime
    if not runtime.is_open:
        await runtime.opened()
    if runtime.pacer.engaged:
        await runtime.pacer.turn()
    if submission is not None and submission.conversation is not None:
        run.conversation = await runtime.conversations.enter(submission.conversation)
    claimed = False
    try:
        async with run.conversation.door if run.conversation else _NO_DOOR:
            run.log, claimed = await runtime.store.claim("run", run.id), True
            if not (known := bool(run.log.records)):
                await _admit(run, submission)
        if known and (outcome := await _revive(run)) is not None:
            # A crash may have kept the last change from the listing.
            _describe(run, _listed_as(outcome))
            return outcome
        if runtime.gate is not None:
            await runtime.gate(run)
        outcome = await _take_turn(run, run.conversation) if run.conversation else None
        return await _store(run, outcome or await _attempts(run))
    finally:
        run.accepting = False
        run.roll_back()
        try:
            if claimed:
                run.last_event = len(run.log.records)
                await run.log.release()
        finally:
            if run.conversation is not None:
                await runtime.conversations.leave(run.conversation)


def amend(run: Execution, kind: str, step: str, actor: str, value: Any) -> None:
    """Record something from outside. The run is listed as running first, so that recovery finds it after a crash."""
    _describe(run, "running")
    run.write(kind, step, actor, value)


def cancel(run: Execution) -> None:
    _describe(run, "running")
    run.stop("cancelled", CANCELLED)


def is_queued(outcome: Outcome) -> bool:
    """Whether a run waits only because an earlier one of its conversation does."""
    return outcome.status == "waiting" and all(q.run_id != outcome.run_id for q in outcome.waiting)


async def _admit(run: Execution, submission: Submission | None) -> None:
    runtime, conversation = run.runtime, run.conversation
    if submission is None:
        raise NotFound(f"no run has the id {run.id!r}. `remit runs` or `system.journal.runs()` lists them.")
    if conversation is not None and submission.if_busy != "interrupt":
        await _refuse_if_busy(run, conversation, submission)
    if run.deps is None and runtime.make_deps is not None and runtime.gate is None:
        await rebuild_deps(run, submission)
    run.write("submitted", ROOT, submission.to, [submission, runtime.stored_shape(submission.to)])
    _describe(run, "running")
    if conversation is not None:
        conversation.enqueue(submission)
    run.accepting = True
    run.notify()


async def _refuse_if_busy(run: Execution, conversation: Conversation, submission: Submission) -> None:
    runtime = run.runtime
    while (first := conversation.first) is not None:
        if (live := runtime.runs.live.get(first)) is None or not live.accepting:
            records = await runtime.store.read("run", first)
            if not records:
                conversation.drop(first)
            if first != conversation.first:
                continue
            if (last := records[-1]).kind == "parked" and not is_queued(last.value):
                raise Busy(
                    f"conversation {conversation.id!r} is waiting for an answer to "
                    f"{', '.join(q.id for q in last.value.waiting)}. "
                    "Answer first, or cancel that run, as if_busy='interrupt' does."
                )
        if submission.if_busy == "reject":
            runtime.runs.wake(first)  # If its process died, nothing else would ever free the conversation.
            raise Busy(f"conversation {conversation.id!r} is busy with run {first}. Send again later.")
        return


async def _revive(run: Execution) -> Outcome | None:
    """Load a known run. Gives its outcome if there is nothing to do."""
    runtime, records = run.runtime, run.log.records
    run.load()
    submission = run.submission
    if records[-1].kind == "ended":
        return records[-1].value  # type: ignore[no-any-return]
    if not run.cancelling and ("stopped", ROOT) not in run.past:
        if changes := differences(runtime.read_shape(records[0].value[1]), runtime.shape(submission.to)):
            raise ReplayError(f"run {run.id} cannot be resumed: {'; '.join(changes)}. Restore that, or cancel the run.")
        if run.deps is None and runtime.gate is None:
            await rebuild_deps(run, submission)
    if (saved := await _rejoin_conversation(run)) is not None:
        run.write("ended", ROOT, run.owner, saved)
        return saved
    if run.cancelling:
        cancel(run)
    run.accepting = True
    run.notify()
    # Whoever revived the run now writes an answer or steering, before the replay begins.
    await asyncio.sleep(0)
    if (last := records[-1]).kind == "parked" and not is_queued(last.value):
        return last.value  # type: ignore[no-any-return]
    _describe(run, "running")
    return None


async def _rejoin_conversation(run: Execution) -> Outcome | None:
    """Take the run's place in its conversation again. Gives its outcome if its turn there is over."""
    conversations, id = run.runtime.conversations, run.submission.conversation
    if run.conversation is not None and run.conversation.id != id:
        named_by_joiner, run.conversation = run.conversation, None
        await conversations.leave(named_by_joiner)
    if id is None:
        return None
    conversation = run.conversation = run.conversation or await conversations.enter(id)
    if run.id not in conversation.pending:
        # A crash fell between two logs: after the turn was saved, or before the message was queued.
        if (saved := conversation.outcome_of(run.id, since=run.log.records[0].time)) is not None:
            return saved
        conversation.enqueue(run.submission)
    return None


async def rebuild_deps(run: Execution, submission: Submission) -> None:
    runtime, make = run.runtime, run.runtime.make_deps
    run.deps = runtime.runs.parked_deps.get(run.id)
    if run.deps is None and make is not None:
        made = (
            make(submission.principal)
            if inspect.iscoroutinefunction(make)
            else await runtime.loop.run_in_executor(runtime.threads, make, submission.principal)
        )
        run.deps = await made if inspect.isawaitable(made) else made
    elif run.deps is None and submission.has_deps:
        raise ReplayError(f"run {run.id} had deps, which are never stored. Pass deps= again, or System(deps=factory).")


async def _take_turn(run: Execution, conversation: Conversation) -> Outcome | None:
    """Wait for the conversation's earlier runs, resuming any that died. Gives an outcome if the turn never comes."""
    runs = run.runtime.runs
    if run.submission.if_busy == "interrupt" and ("stopped", ROOT) not in run.past:
        await asyncio.gather(*(runs.cancel(id, missing_ok=True) for id in conversation.ahead_of(run.id)))
    # Each run watches only the one before it, so that the end of a turn wakes one waiter and not all.
    while (before := next(conversation.ahead_of(run.id), None)) is not None:
        if (outcome := _stopped(run)) is not None:
            return outcome
        _check_not_shutting_down(run)
        ahead = runs.wake(before)
        await asyncio.wait([ahead.ended(), run.changed()], return_when=asyncio.FIRST_COMPLETED)
        if not ahead.done or before not in conversation.pending or _stopped(run):
            continue
        _check_not_shutting_down(run)
        if isinstance(ahead.error, ReplayError) and not run.first_event:
            # Its sender is here to be told, and would not expect a refused message to be run later.
            failure = Failure(kind="ReplayError", message=f"an earlier message is in the way: {ahead.error}")
            return _outcome(run, "failed", failure, None)
        if not isinstance(ahead.error, NotFound) and (outcome := await ahead.result()).status == "waiting":
            return _outcome(run, "waiting", None, None).model_copy(update={"waiting": outcome.waiting})
        conversation.drop(before)
    return None


async def _attempts(run: Execution) -> Outcome:
    submission = run.submission
    terms = Terms(budget=submission.budget, attachments=submission.attachments)
    goal = submission.goal if submission.input is None else submission.input
    to: Any = submission.to
    if submission.compact:
        from remit.actors.agent.compactor import COMPACTOR

        to = COMPACTOR
    if submission.settings:
        run.settings = Settings(**submission.settings)
    while True:
        _check_not_shutting_down(run)
        run.begin_attempt(replay := len(run.log.records) > 1)
        if submission.compact and run.conversation and (last := run.conversation.last_outcome):
            run.owner = last.current_owner or run.owner  # Compacting takes the conversation from nobody.
        stopped = _stopped(run)
        if stopped is not None and (run.unsafe or not _can_replay(run)):
            return stopped
        try:
            root = await delegate(run, None, ROOT, to, goal, terms)
        except asyncio.CancelledError:
            if run.error is None:
                raise
        finally:
            run.end_attempt()
        if stopped is not None and isinstance(run.error, ReplayError):
            run.error = None
            return stopped
        if run.error is not None:
            raise run.error
        if replay and stopped is None and _stopped(run) and _can_replay(run):
            # The stop may have cut this replay short, before it had rebuilt the histories.
            continue
        if not _must_try_again(run, root):
            if root.status != "waiting" and len(run.steering) > max(run.heard.values(), default=0):
                run.once("caveat", f"{ROOT}.s", run.owner, "the run ended before any agent was given the last steering")
            return _outcome(run, root.status or "cancelled", root.failure, root)


def _must_try_again(run: Execution, root: Task) -> bool:
    """Whether the attempt was interrupted, or what it waits for came while it unwound."""
    if root.status != "waiting":
        return run.abandoned and root.failure is not None and root.failure.kind == "interrupted"
    answered = any(("answer", question.step) in run.past for question in root.questions)
    return answered or not root.questions or ("stopped", ROOT) in run.past


def _can_replay(run: Execution) -> bool:
    """A cancelled run is replayed only to keep its histories, so it need not be if that cannot be done."""
    known = run.submission.to in run.runtime.tree.by_name
    return run.conversation is not None and ("opened", ROOT) in run.past and known


def _stopped(run: Execution) -> Outcome | None:
    record = run.past.get(("stopped", ROOT))
    return record and _outcome(run, record.value[0], record.value[1], None)


def _check_not_shutting_down(run: Execution) -> None:
    if run.halting and run.runtime.closing and run.runtime.store.durable:
        raise shut_down(run)


def shut_down(run: Execution) -> Closed:
    return Closed(f"the system shut down before run {run.id} ended. Resume it with system.resume({run.id!r}).")


def _outcome(run: Execution, status: Status, failure: Failure | None, root: Task | None) -> Outcome:
    return outcome_of(run, ROOT, status, failure, run.charges, run.owner, run.depth, run.transfers, root)


async def _store(run: Execution, outcome: Outcome) -> Outcome:
    run.accepting = False
    if outcome.status != "waiting" and run.past:
        run.finish_abandoned_tasks("", outcome.status, outcome.failure)
    try:
        await _write_outcome(run, outcome)
    except CodecError as error:
        run.roll_back()
        failure = Failure(kind="CodecError", message=f"the output or a history cannot be journaled: {error}")
        await _write_outcome(run, outcome := _outcome(run, "failed", failure, None))
    if run.error is not None:
        raise run.error
    _describe(run, _listed_as(outcome))
    return outcome


async def _write_outcome(run: Execution, outcome: Outcome) -> None:
    final = outcome.status != "waiting"
    if final and run.conversation is not None:
        run.conversation.commit(run.id, run.histories, outcome)
        # The next run may be adding to them by the time this one lets go.
        run.histories = {}
        await run.conversation.log.flush()
    run.write("ended" if final else "parked", ROOT, run.owner, outcome)


def _listed_as(outcome: Outcome) -> str:
    return "queued" if is_queued(outcome) else outcome.status


def _describe(run: Execution, status: str) -> None:
    sent, records = run.submission, run.log.records
    run.log.describe(
        Entry(run.id, status, sent.to, run.owner, sent.conversation, sent.goal[:80], records[0].time, records[-1].time)
    )
