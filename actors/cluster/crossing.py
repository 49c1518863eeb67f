"""The sending run's side of one pinned contract: follow it, copy what it records, and pass requests on to it."""

from __future__ import annotations

import asyncio
import copy
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress

from remit.actors.cluster.names import DEFAULT_POOL, PINNED, pool_of
from remit.actors.cluster.pools import Pools
from remit.actors.cluster.shared_budget import BudgetLender
from remit.actors.core.endings import failure_of
from remit.actors.core.task import Task
from remit.actors.core.waiting import wait_for_an_answer, wait_to_start
from remit.actors.journal import records as r
from remit.actors.journal.cluster_records import PinnedSent
from remit.actors.journal.live_call import LiveCall
from remit.actors.journal.records import ROOT, Record
from remit.actors.journal.steps import Step
from remit.actors.journal.voiding import marked
from remit.actors.runs.followed_run import FollowedRun
from remit.actors.runs.requests import AnswerRequest, Receipt, RetryRequest, SteerRequest, StopRequest
from remit.protocol.content import text_of
from remit.protocol.errors import (
    AlreadyAnswered,
    Busy,
    Closed,
    Conflict,
    DeadLetter,
    JournalError,
    NotFound,
    NoWorker,
    RemitError,
)
from remit.protocol.lifecycle import DROPPED
from remit.protocol.messages import Outcome, Submission

_COPIED = (
    r.TaskOpened,
    r.TaskClosed,
    r.OwnerSet,
    r.FellBack,
    r.ModelReplied,
    r.TextRelayed,
    r.ModelBilled,
    r.HostedCalled,
    r.HostedReturned,
    r.SourcesCited,
    r.EffectBegun,
    r.ToolReturned,
    r.ArtifactKept,
    r.CaveatNoted,
    r.Asked,
    r.QuestionDropped,
)


class Crossing:
    """The id of the pool's run is fixed, so a replay of the sending run joins it again."""

    def __init__(self, task: Task, step: Step, pools: Pools, submission: Callable[[str], Submission]) -> None:
        self._task, self._step, self._pools, self._submission = task, step, pools, submission
        self._run, self._log, self._router = task.run, task.run.log, pools.router
        self._id = f"{task.run.id}{PINNED}{task.path}"
        self._lender = BudgetLender(task, self._id, pools)
        self._heard_before = task.run.steering_heard(task.history_key)
        self._records_read = self._seq_read = 0
        self._calls: dict[str, LiveCall] = {}
        self._seen: Counter[tuple[str, str]] = Counter()

    async def see_through(self) -> Outcome:
        task, was_sent = self._task, bool(self._step.records)
        if was_sent:
            self._lender.hold_room_lent_earlier()
        try:
            if not task.may_start():
                await wait_to_start(task, self._step)
            self._step.once(PinnedSent, self._id)
            await self._log.flush()
            if was_sent and self._log.summary.retries:
                await self._pass_retry()
            was_sent, pool = True, pool_of(self._run.submission.to)
            with nullcontext() if pool == DEFAULT_POOL else self._pools.freeing_a_place(pool):
                return await self._until_ended()
        except asyncio.CancelledError:
            # A run that is only being moved or restarted leaves the contract running, and joins it again.
            if was_sent and self._run.phase is not DROPPED:
                await self._cancel(wait=True)
            raise
        except (NoWorker, DeadLetter, Busy) as error:
            await self._cancel(wait=False)
            fate = "had begun, and is cancelled" if self._records_read > 1 else "is cancelled"
            failure = failure_of(error).model_copy(update={"message": f"The contract {fate}. Cause: {error}"})
            return Outcome(status="failed", failure=failure, error=failure.message)
        except (JournalError, Closed) as error:
            self._run.abort(error)
            raise asyncio.CancelledError from None
        finally:
            self._lender.close()
            for call in self._calls.values():
                call.close()

    async def _pass_retry(self) -> None:
        """If a retry of the sending run reopened the contract, its run goes on too. The key makes that happen once."""
        request, key, is_reopened = RetryRequest(is_relayed=True), b"", False
        for record, is_void in marked(self._log.stored.records):
            if is_void and record.step.startswith(f"{self._task.path}."):
                self._seen[record.kind, record.step] -= 1  # It was copied, and is not among its step's records.
            elif isinstance(record, r.RetryAsked):
                key = record.key
            elif isinstance(record, r.Retried) and (r.TaskClosed.kind, self._task.path) in map(tuple, record.void):
                request.key, request.is_repeat, is_reopened = key, True, True
        if is_reopened:
            with suppress(Conflict, NotFound):
                await self._router.deliver(self._id, request)

    async def _until_ended(self) -> Outcome:
        summary = self._log.summary
        while (outcome := await self._follow()).status == "waiting":
            # It may also be queued behind another contract. That one's questions have the same steps here as there.
            steps, is_own = [question.step for question in outcome.waiting], outcome.waiting[0].run_id == self._id
            if all(step in summary.open_questions for step in steps):
                await wait_for_an_answer(self._task, steps, drops=is_own)
            for step in steps if is_own else ():
                await self._pass_answer(step)
        return outcome

    async def _pass_answer(self, step: str) -> None:
        if (answer := self._log.summary.answers.get(step)) is not None:
            await self._log.flush()
            with suppress(AlreadyAnswered, NotFound):
                await self._router.deliver(self._id, AnswerRequest(f"{self._id}:{step}", answer, is_relayed=True))

    async def _follow(self) -> Outcome:
        inner = self._router.follow(self._id, self._router.send(self._id, self._submission(self._id)))
        passing = self._run.services.spawn(self._pass_requests(inner))
        try:
            await self._copy_from(inner)
            return await inner
        finally:
            self._run.services.cancel(passing)

    async def _pass_requests(self, inner: FollowedRun) -> None:
        """Steering and answers that come while the contract works take effect at once."""
        outer, answered = self._log.summary, set[str]()
        with suppress(RemitError):
            await inner.begun()
            heard = self._heard_before + (len(inner.summary.steering) if inner.summary else 0)
            while True:
                changed = self._log.feed.changed()
                while self._task.steerable and heard < len(outer.steering):
                    await self._router.deliver(self._id, SteerRequest(outer.steering[heard]))
                    heard += 1
                for step in list(inner.summary.open_questions if inner.summary else ()):
                    if step in outer.answers and step not in answered:
                        answered.add(step)
                        await self._pass_answer(step)
                await changed

    async def _copy_from(self, inner: FollowedRun, is_streamed: bool = True) -> None:
        position = 0
        async for batch in inner.record_batches():
            for seq, record in batch:
                if isinstance(record, r.TRANSIENT):
                    if is_streamed and seq > self._seq_read:
                        self._seq_read = seq
                        self._announce(record)
                elif not isinstance(record, r.Ended) and (position := position + 1) > self._records_read:
                    self._records_read = position
                    self._copy(record)
                    self._lender.see(record)

    def _announce(self, record: Record) -> None:
        """Text takes new seqs in this run. An output that hooks released comes with the record of its task's end."""
        if isinstance(record, r.ModelTried):
            step = self._log.step(r.MODEL_CALL, record.step, record.actor, keyed=True)
            if self._log.feed.is_watched and not (step.last(r.ModelReplied) or step.last(r.TextRelayed)):
                self._calls.setdefault(step.id, LiveCall(self._log, step.id, step.actor)).begin(record.model)
        elif not isinstance(record, r.TextStreamed):
            self._log.announce(record)
        elif record.step in self._calls:
            self._calls[record.step].send(record.text)

    def _copy(self, record: Record) -> None:
        task = self._task
        if isinstance(record, r.SteeringHeard):
            self._run.hear_steering(task.history_key, self._heard_before + record.count)
        if not isinstance(record, _COPIED) or not record.step.startswith(f"{task.path}."):
            return
        assert record.sort is not None
        step = self._log.step(record.sort, record.step, record.actor, keyed=True)
        self._seen[record.kind, record.step] += 1
        if sum(type(each) is type(record) for each in step.records) >= self._seen[record.kind, record.step]:
            return  # An earlier attempt has copied it.
        _step, _actor, _time, *fields = self._as_own(record).values()
        copied = step.write(type(record), *fields)
        if isinstance(copied, r.ModelReplied | r.ModelBilled):
            self._lender.count_reply(copied)

    def _as_own(self, record: Record) -> Record:
        task, record = self._task, copy.copy(record)
        if isinstance(record, r.TaskOpened | r.EffectBegun | r.Asked):
            record.fingerprint = None  # It is compared where the step runs.
        if isinstance(record, r.Asked):
            id = self._run.id + record.question.id.removeprefix(record.question.run_id)
            record.question = record.question.model_copy(update={"id": id})
        elif isinstance(record, r.ModelReplied):
            call = self._calls.pop(record.step, None)
            record.sent = call.sent("" if record.is_quiet else text_of(record.content)) if call else None
        elif isinstance(record, r.TextRelayed):
            record.sent = call.sent(record.text) if (call := self._calls.pop(record.step, None)) else None
        elif isinstance(record, r.TaskOpened) and record.parent_id == ROOT:
            record.parent_id = task.path
        elif isinstance(record, r.OwnerSet) and task.parent is None and record.step.startswith(f"{ROOT}.1.o"):
            record.owns_run = True
        return record

    async def _cancel(self, wait: bool) -> None:
        """If this fails, the contract is cancelled when the sending run ends."""
        await self._log.flush()  # A worker that has lost the run must cancel nothing.
        with suppress(RemitError, TimeoutError):
            if not wait:
                await self._router.deliver(self._id, StopRequest())
                return
            async with asyncio.timeout(self._run.services.cancel_grace + self._pools.lease):
                # Read from its start again, a delta may hold text that has been passed on already.
                await self._copy_from(self._router.follow(self._id, self._send_stop()), is_streamed=False)

    async def _send_stop(self) -> Receipt:
        await self._router.deliver(self._id, stop := StopRequest())
        return Receipt(stop.position)
