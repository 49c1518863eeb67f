"""An actor that is pinned to a pool. Each of its contracts is a run of its own there, so it is durable in the same way.

`Proxy` stands in for the actor, and `Host` is the root of that run. Steps have the same paths on both sides, so the
proxy can copy what happens into the outer run, where usage, artifacts, caveats and questions then are as if local.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from time import time
from typing import TYPE_CHECKING, Any, cast

from remit.actors.cluster.loans import Borrower, Lender
from remit.actors.cluster.settings import PINNED, checked_name, pool_of
from remit.actors.cluster.watch import RemoteRun
from remit.actors.core.budgets import add
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.delegation import Terms, delegate
from remit.actors.core.effects import check_live, failure_of, snapshot
from remit.actors.core.exceptions import Suspended, TaskFailed
from remit.actors.core.handoffs import Seat
from remit.actors.core.run_state import ROOT
from remit.actors.core.task import Task
from remit.actors.core.waiting import linger, may_linger
from remit.actors.journal.store import Record
from remit.protocol.budget import Budget
from remit.protocol.errors import (
    AlreadyAnswered,
    Busy,
    Closed,
    DeadLetter,
    JournalError,
    NoWorker,
    RemitError,
)
from remit.protocol.messages import Contract, Outcome, Submission
from remit.protocol.ownership import Ownership, Rules

if TYPE_CHECKING:
    from remit.actors.cluster.node import Node

_COPIED = frozenset({"opened", "finished", "owner", "model", "intent", "tool", "artifact", "caveat", "question"})


class Host(Definition):
    """Named `ACTOR@POOL`. It takes the place of the task that sent the contract."""

    def __init__(self, pinned: Definition) -> None:
        super().__init__(pinned.name)
        self.serves = checked_name("pool", pinned.pool or "")
        self.name, self._actor = f"{pinned.name}@{self.serves}", copy.copy(pinned)
        vars(self._actor)["pool"] = None

    def members(self) -> Sequence[Definition]:
        return [self._actor]

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        task, run = ctx.task, ctx.task.run
        order: Any = run.submission.order
        sent: Contract = order["contract"]
        task.contract = contract.model_copy(update={"receiver": sent.sender, "grant": sent.grant})
        task.depth, task.level = order["depth"], order["level"] - 1
        for budget, owner in order["budgets"]:
            task.ledger = borrower = Borrower(budget, owner, task.ledger)
            borrower.run = run
        if order["max_depth"] is not None:
            task.seat = Seat(Rules({}, {}, (), order["max_depth"]), Ownership(""), False, False)
        for step, (artifact, is_evidence) in order["artifacts"].items():
            run.once("artifact", step, artifact.author, [artifact, is_evidence])
        terms = Terms(
            history="pinned",
            returns=str if order["returns"] == "text" else order["returns"],
            context=sent.context,
            attachments=sent.attachments,
            artifacts=sent.artifacts,
            acceptance=sent.acceptance,
        )
        seat = order["seat"] and Seat(*order["seat"])
        goal = sent.goal if sent.input is None else sent.input
        child = await delegate(run, task, f"{sent.task_id}.1", self._actor, goal, terms, seat)
        if child.status != "completed":
            raise TaskFailed(child.outcome())
        return [child.output, child.owner, child.depth, child.transfers, seat.notes if seat else []]


class Proxy(Definition):
    def __init__(self, pinned: Definition) -> None:
        super().__init__(pinned.name, budget=pinned.budget)
        self.declared_output, self.host = pinned.declared_output, f"{pinned.name}@{pinned.pool}"

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        task, run = ctx.task, ctx.task.run
        if not (recorded := run.past.get(("result", task.path))):
            with closing((crossing := _Crossing(task, self)).lender):
                outcome = await crossing.see_through()
            ended = Outcome(status=outcome.status, output=outcome.output, failure=outcome.failure, error=outcome.error)
            calls, heard = [call.step for call in task.charges], run.heard.get(task.history_key, 0)
            recorded = run.write("result", task.path, self.name, [ended, calls, heard])
        else:
            run.heard[task.history_key] = recorded.value[2]
            for step in recorded.value[1]:
                _charge(task, run.past["model", step], replayed=True)
        if not (outcome := snapshot(recorded.value[0])).ok:
            raise TaskFailed(outcome)
        output, task.owner, task.depth, task.transfers, notes = outcome.output
        if task.seat is not None:
            task.seat.notes += notes
        return output


class _Crossing:
    """One attempt of the outer run at one pinned contract. The inner run's id is fixed, so a replay joins it."""

    def __init__(self, task: Task, proxy: Proxy) -> None:
        self.task, self.run, self.proxy = task, task.run, proxy
        self.node, self.id = cast("Node", task.run.runtime), f"{task.run.id}{PINNED}{task.path}"
        self.copied, self.heard = 0, task.run.heard.get(task.history_key, 0)
        self.lender = Lender(task, self.id)
        if ("pinned", task.path) in self.run.past:
            for call in self.run.charges:
                if call.step.startswith(f"{task.path}."):
                    _charge(task, call, replayed=True)

    async def see_through(self) -> Outcome:
        task, run = self.task, self.run
        if self.proxy.name not in self.node.hosts:
            raise self.proxy.fault("it is pinned to a pool, so it must be among the definitions of the System.")
        was_sent = ("pinned", task.path) in run.past
        try:
            check_live(task, task)
            run.once("pinned", task.path, self.proxy.name, self.id)
            await run.flush()
            was_sent = True
            with self.node.tickets.lend_room(pool_of(run.submission.to)) if run.submission.order else nullcontext():
                return await self._exchange()
        except asyncio.CancelledError:
            # A run that is only being moved or restarted leaves the contract running, and joins it again.
            if was_sent and not run.abandoned:
                await self._cancel(wait=True)
            raise
        except (NoWorker, DeadLetter, Busy) as error:
            await self._cancel(wait=False)
            fate = "The contract had begun, and is cancelled." if self.copied > 1 else "The contract is cancelled."
            failure = failure_of(error).model_copy(update={"message": f"{fate} Cause: {error}"})
            return Outcome(status="failed", failure=failure, error=failure.message)
        except (JournalError, Closed) as error:
            run.give_up(error)

    async def _exchange(self) -> Outcome:
        run, engine = self.run, self.node.engine
        while True:
            outcome = await self._follow(engine.start(self._submission()))
            if outcome.status != "waiting":
                return outcome
            # It may also be queued behind another contract's questions, which that one's proxy reports.
            steps = [question.step for question in outcome.waiting if question.run_id == self.id]
            if steps and may_linger(self.task):
                await linger(run, steps[0])
            if not (answered := [step for step in steps if ("answer", step) in run.past]):
                raise Suspended(tuple(run.past["question", step].value for step in steps))
            for step in answered:
                with suppress(AlreadyAnswered):
                    await engine.request(self.id, "answer", [f"{self.id}:{step}", run.past["answer", step].value])

    async def _follow(self, inner: RemoteRun) -> Outcome:
        steering = self.node.spawn(self._steer(inner))
        self.run.calls += 1
        try:
            await self._copy_from(inner)
            return await inner
        finally:
            self.run.call_ended()
            self.node.cancel(steering)

    async def _copy_from(self, inner: RemoteRun) -> None:
        stored = 0
        async for batch in inner._batches():
            for record in batch:
                if record.kind in ("calling", "delta", "progress"):
                    self.run.announce(record.kind, record.step, record.actor, record.value)
                elif record.kind not in ("parked", "ended") and (stored := stored + 1) > self.copied:
                    self.copied = stored
                    self._copy(record)
                    self.lender.see(record)

    def _copy(self, record: Record) -> None:
        task, run, (kind, step, actor, _, digest, value) = self.task, self.run, record
        if kind == "heard":
            run.heard[task.history_key] = self.heard + value
        if kind not in _COPIED or not step.startswith(f"{task.path}."):
            return
        if kind == "question":
            value = value.model_copy(update={"id": f"{run.id}:{step}"})
        elif kind == "opened" and value[0] == ROOT:
            value = [task.path, *value[1:]]
        elif kind == "owner" and task.parent is None and step.startswith(f"{ROOT}.1.o"):
            value = [*value[:2], True, *value[3:]]
        if (kind, step) not in run.past:
            copied = run.write(kind, step, actor, value, digest)
            if kind == "model":
                _charge(task, copied, replayed=False)

    async def _steer(self, inner: RemoteRun) -> None:
        """Pass on the steering that this actor has not had."""
        with suppress(RemitError):
            await inner.accepted()
            index = self.heard + sum(record.kind == "steer" for record in inner.records)
            while self.task.steerable:
                if index < len(self.run.steering):
                    await self.node.engine.steer(self.id, self.run.steering[index])
                    index += 1
                else:
                    await self.run.changed()

    async def _cancel(self, wait: bool) -> None:
        """If this fails, the contract is cancelled when the outer run ends."""
        await self.run.flush()  # A worker that has lost the run must cancel nothing.
        with suppress(RemitError, TimeoutError):
            if not wait:
                await self.node.engine.request(self.id, "cancel", None)
                return
            async with asyncio.timeout(self.node.cancel_grace + self.node.cluster.lease):
                await self._copy_from(RemoteRun(self.node, self.id, "cancel", None))

    def _submission(self) -> Submission:
        task, outer, contract = self.task, self.run.submission, self.task.contract
        seat, expected, above = task.seat, task.expected, cast("Task | None", task)
        limits, evidence = [], [*outer.order["evidence"]] if outer.order else []
        while above is not None:
            limits += [above.seat.max_depth] if above.seat else []
            evidence += above.actor.definition.evidence_wanted
            above = above.parent
        passed = (self.run.past.get(("artifact", ref.id.rpartition(":")[2])) for ref in contract.artifacts)
        order = {
            "contract": contract,
            "budgets": [[ledger.budget, ledger.owner] for ledger in reversed(task.ledger.chain)],
            "left": task.ledger.remaining(),
            "evidence": evidence,
            "returns": None
            if expected is None or expected is self.proxy.declared_output
            else expected.schema or "text",
            "artifacts": {record.step: record.value for record in passed if record is not None},
            "seat": seat and [seat.rules, seat.state, seat.owns_run, seat.wants_tool_notes],
            "max_depth": min(limits, default=None),
            "depth": task.depth,
            "level": task.level,
        }
        # The actor's history at this place is a conversation of its own.
        history = f"{outer.conversation or PINNED + outer.run_id}{PINNED}{task.history_key}"
        return outer.model_copy(
            update={
                "run_id": self.id,
                "to": self.proxy.host,
                "goal": contract.goal,
                "input": None,
                "attachments": (),
                "conversation": history if task.keeps_history and task.history_key[0] != "~" else None,
                "if_busy": "queue",
                "budget": Budget(seconds=contract.deadline and max(contract.deadline - time(), 0.001)),
                "order": order,
            }
        )


def _charge(task: Task, call: Record, replayed: bool) -> None:
    """The run's own ledger has had a replayed call since the attempt began."""
    chain = task.ledger.chain
    add(chain[:-1] if replayed else chain, 1, call.value[3] + call.value[4], call.value[7] or 0.0)
    task.charges.append(call)
