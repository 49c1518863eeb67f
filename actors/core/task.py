"""The life of one contract: opened, queued, handled, closed with exactly one outcome."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import traceback
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from remit.actors.core.budgets import Ledger, usage_of
from remit.actors.core.effects import digest_of, failure_of, first_of
from remit.actors.core.exceptions import Crash, Escalate, LimitReached, OutOfBudget, StepFailed, Suspended, TaskFailed
from remit.actors.core.output import InvalidOutput, Output
from remit.actors.core.scope import SCOPE, Scope
from remit.protocol.errors import RemitError, suggest
from remit.protocol.messages import Contract, Failure, Handoff, Outcome, Question, Status, Transfer

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.core.definition import Definition
    from remit.actors.core.handoffs import Seat
    from remit.actors.core.run_state import Execution
    from remit.actors.journal.store import Record

logger = logging.getLogger("remit")
_TRACED_GOAL = 2_000
_NOT_OUTPUTS = (Handoff, CoroutineType)


class Task(Scope):
    """A contract and all the state of working on it. Nothing of a run lives on an actor.

    How a task ended is recorded. If it did not complete, its replay is cut and ends the same way.
    """

    status: Status | None = None
    output: Any = None
    failure: Failure | None = None
    questions: tuple[Question, ...] = ()
    closed = False
    must_wait = False
    """A contract that it sent, outside any branch, is waiting."""
    keeps_history = False
    """Whether a later task may go on with this one's history."""
    seat: Seat | None = None
    """Set on a peer: its view of the supervisor."""
    owner: str | None = None
    transfers: tuple[Transfer, ...] = ()
    visitors: dict[Definition, Actor] | None = None
    """Actors that were started at run time for this task or an ancestor."""
    children: set[Task] | None = None
    cut_branches: set[str] | None = None
    """In a replay, the paths of its branches that were cancelled."""
    runner: asyncio.Task[None] | None = None
    _started = _cancelled = False
    _timer: asyncio.TimerHandle | None = None
    _waiters: tuple[asyncio.Future[None], ...] = ()

    def __init__(
        self, run: Execution, parent: Task | None, actor: Actor, contract: Contract, expected: Output | None, key: str
    ) -> None:
        Scope.__init__(self, contract.task_id, False)
        self.run, self.parent, self.actor, self.contract, self.expected = run, parent, actor, contract, expected
        self.history_key = key
        self.charges: list[Record] = []
        self.variables: contextvars.Context | None = contextvars.copy_context()
        role = actor.definition.role
        self.grant = contract.grant if role is None else role.own_grant(contract.grant)
        self.level: int = parent.level + 1 if parent else 0
        self.depth: int = parent.depth if parent else 0
        self.ledger: Ledger = parent.ledger if parent else run.ledger
        self.steerable: bool = parent.steerable if parent else True

    def open(self, cut: bool) -> None:
        """Record the contract and put it in the actor's mailbox."""
        run, contract, name = self.run, self.contract, self.actor.name
        digest = digest_of(contract.goal)
        for note in contract.context:
            digest = digest_of(note.text, digest)
        if run.past and run.recall("opened", self.path, name, digest):
            ended = run.past.get(("stopped", self.path)) or run.past.get(("finished", self.path))
            if ended is not None and ended.value[0] != "completed":
                self.status, self.failure = ended.value
            self.cut = cut or self.status is not None
        elif cut:
            raise asyncio.CancelledError
        else:
            traced = [contract.parent_id, contract.sender, contract.goal[:_TRACED_GOAL], [*contract.acceptance]]
            run.write("opened", self.path, name, traced, digest)
        if (parent := self.parent) is not None:
            if parent.children is None:
                parent.children = set()
            parent.children.add(self)
        self.actor.post(self)

    def stop_after(self, seconds: float, status: Status, failure: Failure) -> None:
        self._timer = self.run.runtime.loop.call_later(seconds, self.stop, status, failure)

    def stop(self, status: Status, failure: Failure) -> None:
        """End the task from outside. It closes once its handler and all its descendants have unwound."""
        if self.closed:
            return
        if self.status is None or self.status == "waiting":
            self.status, self.failure = status, self._placed(failure)
            # Recorded ahead of the children's ends, so that a crash in between cannot hide their cause.
            if not self.run.abandoned and ("finished", self.path) not in self.run.past:
                self.run.write("stopped", self.path, self.actor.name, [status, self.failure])
        self.cut = True
        if self.runner is None:
            self._close()
        elif not self._started:
            self._started = self._cancelled = True
        elif not self._cancelled:
            self._cancelled = True
            self.run.runtime.cancel(self.runner)

    async def perform(self) -> None:
        stopped_early, self._started = self._started, True
        SCOPE.set(self)
        crash = None
        try:
            if not stopped_early:
                output = await self.actor.handle(self)
                if self.status is None:
                    self.output, self.status = self._accept(output), "completed"
        except BaseException as error:
            if self.status is None:
                crash = first_of(error) if isinstance(first_of(error), Crash) else None
                self._end_with(first_of(error))
        if self.children:
            await self._outlive_children()
        self._close()
        if crash is not None:
            self.actor.crash(crash)

    def _accept(self, output: Any) -> Any:
        if self.must_wait:
            raise RemitError(
                "it answered while a contract that it sent is waiting. In place of return_exceptions=True or "
                "`except BaseException`, use ctx.gather and ctx.attempt."
            )
        if isinstance(output, _NOT_OUTPUTS):
            if not isinstance(output, Handoff):
                output.close()
                raise RemitError("it returned a coroutine. Put `await` before the call.")
            if self.seat is None:
                raise RemitError(f"it returned a Handoff to {output.target!r}, but it is not a peer. Put it in Peers.")
            return output
        if self.expected is not None:
            output = self.expected.check(output)
        definition = self.actor.definition
        if definition.role is not None:
            if definition.role_output is not None:
                definition.role_output.check(output)
            if missing := self.missing_evidence():
                raise InvalidOutput(f"its role requires evidence that it has not produced: {', '.join(missing)}")
        return output

    def missing_evidence(self) -> list[str]:
        role = self.actor.definition.role
        if role is None or role.completion is None:
            return []
        made = {record.value[0].kind for record in self.run.products(self.path) if record.kind == "artifact"}
        return [kind for kind in role.completion.required_evidence if kind not in made]

    def _end_with(self, error: BaseException) -> None:
        role = self.actor.definition.role
        if isinstance(error, Suspended):
            self.status, self.questions = "waiting", error.questions
        elif isinstance(error, TaskFailed):
            self.status, self.failure = error.outcome.status, error.outcome.failure
        elif isinstance(error, asyncio.CancelledError) and (self.cut or (self.runner and self.runner.cancelling())):
            self.status, self.failure = "cancelled", self._placed(CANCELLED)
        elif isinstance(error, OutOfBudget):
            self.status = "escalated"
            self.failure = error.failure if error.failure.path else self._placed(error.failure)
        elif isinstance(error, Escalate):
            if isinstance(error, LimitReached) or role is None or error.reason in role.escalates_when:
                self.status, failure = "escalated", Failure(kind=error.reason, message=str(error))
            else:
                problem = (
                    f"its role may not escalate for {error.reason!r}. {suggest(error.reason, role.escalates_when)}"
                )
                self.status, failure = "failed", Failure(kind="role", message=f"{problem} It said: {error}")
            self.failure = self._placed(failure)
        else:
            self.status = "failed"
            self.failure = self._placed(error.failure if isinstance(error, StepFailed) else failure_of(error))
            logger.info("run %s: %s", self.run.id, self.failure, exc_info=error)
        # The frames hold this task, and the task would hold them.
        traceback.clear_frames(error.__traceback__)

    def _placed(self, failure: Failure) -> Failure:
        names, task = [self.actor.name], self.parent
        while task is not None:
            names.append(task.actor.name)
            task = task.parent
        return failure.model_copy(update={"task_id": self.path, "path": "/".join(reversed(names))})

    async def _outlive_children(self) -> None:
        """Deal with children that the handler started and left: cancel them, or let them reach a stop if waiting."""
        children = list(self.children or ())
        while self.children:
            if self.status != "waiting":
                for child in list(self.children):
                    child.stop("cancelled", CANCELLED)
            if self.children:
                await next(iter(self.children)).wind_down(stop=False)
        self.questions += tuple(question for child in children for question in child.questions)

    def _close(self) -> None:
        self.closed, self.runner, self.variables = True, None, None
        run, parent = self.run, self.parent
        if self._timer is not None:
            self._timer.cancel()
        if self.status != "waiting" and not run.abandoned:
            ended = run.past.get(("finished", self.path))
            if ended is None:
                if parent is None and run.past:
                    run.finish_abandoned_tasks(f"{self.path}.", "cancelled", CANCELLED)
                run.write("finished", self.path, self.actor.name, [self.status, self.failure])
            elif ended.value[0] != self.status and not self.cut:
                run.diverged(f"task {self.path} had completed, and now ends with: {self.failure}")
        if parent is not None and parent.children is not None:
            parent.children.discard(self)
            parent.charges += self.charges
        if not self.keeps_history:
            run.histories.pop(self.history_key, None)
        self.cut = True  # An asyncio task that the handler left behind may start nothing.
        self.actor.forget(self)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def when_closed(self) -> asyncio.Future[None]:
        waiter: asyncio.Future[None] = self.run.runtime.loop.create_future()
        if self.closed:
            waiter.set_result(None)
        else:
            self._waiters += (waiter,)
        return waiter

    async def wind_down(self, stop: bool = True) -> None:
        """Wait for the task to close. A cancellation meanwhile is passed on to it, since it may not be left behind."""
        while not self.closed:
            if stop:
                self.stop("cancelled", CANCELLED)
            try:
                await self.when_closed()
            except asyncio.CancelledError:
                stop = True

    def outcome(self) -> Outcome:
        owner = self.owner or self.actor.name
        status = self.status or "cancelled"
        return outcome_of(
            self.run, self.path, status, self.failure, self.charges, owner, self.depth, self.transfers, self
        )


CANCELLED = Failure.model_construct(kind="cancelled", message="cancelled")


def outcome_of(
    run: Execution,
    path: str,
    status: Status,
    failure: Failure | None,
    charges: list[Record],
    owner: str,
    depth: int,
    transfers: tuple[Transfer, ...],
    task: Task | None,
) -> Outcome:
    completed = status == "completed"
    fields: dict[str, Any] = {}
    if products := run.products(path):
        made = [record.value for record in products if record.kind == "artifact"]
        fields["artifacts"] = [artifact for artifact, _ in made]
        fields["evidence_refs"] = [artifact.id for artifact, is_evidence in made if is_evidence]
        fields["caveats"] = [f"{record.actor}: {record.value}" for record in products if record.kind == "caveat"]
    if failure is not None:
        fields["failure"], fields["error"] = failure, str(failure)
    if status == "waiting" and task is not None:
        fields["waiting"] = list({question.id: question for question in task.questions}.values())
    return Outcome(
        status=status,
        output=task.output if completed and task else None,
        usage=usage_of(charges),
        run_id=run.id,
        task_id=path,
        actor=task.actor.name if task else run.submission.to,
        current_owner=owner,
        final_owner=owner if completed else None,
        handoff_depth=depth,
        handoffs=transfers,
        **fields,
    )
