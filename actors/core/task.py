"""The life of one contract: opened, queued, handled, and closed with exactly one outcome."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import time
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from remit.actors.core.actor import Actor
from remit.actors.core.around import ROUND_CONTRACT, round_contract
from remit.actors.core.budgets import Ledger
from remit.actors.core.contract_hooks import (
    answer_hooks,
    has_passed_senders_hooks,
    output_check,
    vetted_contract,
    vetted_handoff,
)
from remit.actors.core.eager import eager_task, is_idle
from remit.actors.core.endings import CANCELLED, ending_for, first_of
from remit.actors.core.exceptions import Crash, TaskFailed
from remit.actors.core.hook_calls import mark_of, recorded_verdict
from remit.actors.core.hooks import NO_HOOKS, HookChain
from remit.actors.core.output import InvalidOutput, Output
from remit.actors.core.run_state import RunState
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.journal.records import ArtifactKept, TaskClosed, TaskOpened, TaskStopped
from remit.actors.journal.steps import Step
from remit.actors.journal.summary import Product
from remit.actors.journal.usage import Paid, paid_in, usage_of
from remit.protocol.errors import RemitError
from remit.protocol.lifecycle import DROPPED, WORKING
from remit.protocol.messages import Contract, Failure, Handoff, Outcome, Status, Transfer
from remit.protocol.schemas import lost_field

if TYPE_CHECKING:
    from remit.actors.core.context import Context
    from remit.actors.core.definition import Definition
    from remit.actors.core.seat import Seat

logger = logging.getLogger("remit")
KEPT_OF_GOAL = 2_000
_NO_CRITERIA: list[str] = []
_NOTHING: Any = object()
_NOT_OUTPUTS = (Handoff, CoroutineType)
_SHALLOW_STACK_FRAMES = 100


def _stack_takes_a_handler() -> bool:
    """One that starts eagerly runs on top of its sender. It must see no exception there, and have room to close."""
    if sys.exception() is not None:
        return False
    try:
        sys._getframe(_SHALLOW_STACK_FRAMES)
    except ValueError:
        return True
    return False


class Task(Scope):
    """A contract and all the state of working on it. Nothing of a run lives on an actor.

    How a task ended is recorded. If it did not complete, its replay goes as far as its records and ends the same way.
    """

    __slots__ = (
        *("actor", "contract", "expected", "grant", "history_key", "parent", "step"),
        *("depth", "due", "evidence_wanted", "ledger", "level", "steerable"),
        *("has_free_wording", "keeps_history", "retries_used", "seat", "temporary_actors", "withheld"),
        *("answers_for", "released", "vetted_early", "_mark_when_vetted"),
        *("closed", "failure", "output", "owner", "replies", "status", "transfers", "vetted"),
        *("_alarm", "_children", "_has_begun", "_is_cancelled", "_variables", "_waiters"),
    )

    ledger: Ledger
    level: int
    """How many delegations deep it is."""
    depth: int
    steerable: bool
    """Whether steering is for this task. It is for the agent in charge, and not for those that it calls."""
    evidence_wanted: tuple[str, ...]
    """The kinds of evidence that it, or a task above it, asks for."""

    def __init__(
        self,
        run: RunState,
        parent: Task | None,
        caller: Scope | None,
        actor: Actor[Definition],
        contract: Contract,
        step: Step,
        expected: Output | None,
        history_key: str,
    ) -> None:
        Scope.__init__(self, run, step.id, actor.name, caller)
        self.parent, self.actor, self.contract, self.step = parent, actor, contract, step
        self.expected, self.history_key = expected, history_key
        definition = actor.definition
        self.grant = contract.grant if definition.role is None else definition.role.own_grant(contract.grant)

        # What it takes over from the task above.
        if self.hooks.around_contract and (sending := ROUND_CONTRACT.get()) and sending[0] is parent:
            self.hooks = self.hooks.without(sending[1])
        if definition.hooks:
            self.hooks = self.hooks.plus(definition.name, definition.hooks)
        if parent is None:
            self.ledger, self.level, self.depth = run.ledger, 0, 0
            self.steerable, self.evidence_wanted = True, definition.evidence_wanted
        else:
            self.ledger, self.level, self.depth = parent.ledger, parent.level + 1, parent.depth
            self.steerable = parent.steerable and self.hooks.unbound is parent.hooks.unbound
            self.evidence_wanted = parent.evidence_wanted + definition.evidence_wanted

        # What its sender may set before it is opened.
        self.due: float | None = None
        """Its deadline, on the run's clock."""
        self.answers_for: Task | None = None
        """Its parent, if that will return this task's output as its own, and has hooks to see it."""
        self.has_free_wording = False
        """Whether a replay may word its goal and context otherwise, since its sender gave a fingerprint for them."""
        self.keeps_history = False
        """Whether a later task may go on with this one's history."""
        self.retries_used = 0
        self.seat: Seat | None = None
        """Set on a peer: its view of the supervisor."""
        self.temporary_actors: dict[Definition, Actor[Definition]] | None = None
        """Actors that were started for this task or one above it, since the system did not define them."""
        self.withheld: Collection[str] = ()
        """The kinds of note and artifact that were taken out of its contract, since its role does not receive them."""

        # How it stands.
        self.closed = self._has_begun = self._is_cancelled = False
        self.status: Status | None = None
        self.output: Any = None
        self.vetted: Any = _NOTHING
        """An output or handoff that its handler has put through the hooks already."""
        self.vetted_early: Any = _NOTHING
        """An output that has passed this task's hooks before a step or a child recorded it, and is not streamed yet."""
        self._mark_when_vetted: bytes | None = None
        self.released: tuple[str, str] | None = None
        """The speaker and text of an output that is streamed only now that it has passed the hooks."""
        self.failure: Failure | None = None
        self.owner: str | None = None
        """Set on a group of peers: who has its contract now. `depth` and `transfers` say how that came about."""
        self.transfers: tuple[Transfer, ...] = ()
        self.replies: list[Paid] = []
        """The model calls that this attempt made under the task. Those of earlier attempts are read from the log."""
        self._alarm: Callable[[], None] | None = None
        self._children: set[Task] | None = None
        self._variables: contextvars.Context | None = contextvars.copy_context()
        self._waiters: tuple[asyncio.Future[None], ...] = ()
        if step.records:
            self._take_recorded_end()

    def only_replays(self) -> bool:
        # A task is stopped by its own `stop`, and not by a mark on a scope above it.
        return self.replay_only

    def may_start(self) -> bool:
        return False if self.ended_before or self.replay_only else self.run.phase is WORKING

    @property
    def reads_the_world(self) -> bool:
        return False

    @property
    def stops_its_own_work(self) -> bool:
        return self.actor.definition.works_outside

    def open(self) -> None:
        """Record the contract, and send it to the actor's mailbox."""
        step, contract = self.step, self.contract
        if not step.records:
            goal, acceptance = contract.goal[:KEPT_OF_GOAL], [*contract.acceptance] or _NO_CRITERIA
            parent_id, sender = contract.parent_id, contract.sender
            step.add(TaskOpened(step.id, step.actor, time(), step.fingerprint, parent_id, sender, goal, acceptance))
        if (parent := self.parent) is not None:
            if parent._children is None:
                parent._children = set()
            parent._children.add(self)
        self.actor.actor_ref.tell(self)

    def _take_recorded_end(self) -> None:
        closed = self.step.last(TaskClosed)
        self.ended_before = closed is not None
        if closed and self.expected and (lost := lost_field(closed.output_fields, self.expected.fields or ())):
            self.run.log.refuse(f"task {self.path} gave a {self.expected.name}, which has no field {lost!r} now")
        end = self.step.last(TaskStopped) or closed
        if end is not None and end.status != "completed":
            self.status, self.failure = end.status, end.failure
        self.replay_only = self.status is not None or (self.above is not None and self.above.only_replays())

    def begin(self, by_sender: bool) -> None:
        """Its sender is about to wait for it. So the handler may start at once, and spare the loop two turns."""
        loop = self.run.services.loop
        is_eager = by_sender and is_idle(loop) and _stack_takes_a_handler() and self.run.may_keep_the_loop()
        start: Any = eager_task if is_eager else asyncio.Task
        runner = start(self._perform(), loop=loop, context=self._variables, name=self.actor_name)
        if not self.closed:
            self.runner = runner

    def interrupt(self, grace: float) -> None:
        self.run.halt(grace)

    def stop_at(self, due: float, status: Status, failure: Failure) -> None:
        self._alarm = lambda: self.stop(status, failure)
        self.run.clock.set_alarm(due, self._alarm)

    def stop(self, status: Status, failure: Failure, *, record: bool = True) -> None:
        """End the task from outside. It closes once its handler and all its descendants have unwound."""
        if self.closed:
            return
        if self.status is None:
            self.status, self.failure = status, self._placed(failure)
            if record and self.run.phase is not DROPPED and not self.ended_before:
                self.step.write(TaskStopped, status, self.failure)
        self.replay_only = True
        self.never_wait_again()
        if self.runner is None:
            self._close()
        elif not self._is_cancelled:
            self._is_cancelled = True
            # A runner that has not begun would never reach its clean-up if it were cancelled. It skips the handler.
            if self._has_begun:
                self.run.services.cancel(self.runner)

    async def _perform(self) -> None:
        self.runner, self._has_begun = asyncio.current_task(self.run.services.loop), True
        SCOPE.set(self)
        crash = None
        try:
            if not self._is_cancelled:
                ctx = self.actor.tree.context_for(self)
                if around := self.hooks.around_contract:
                    work = partial(self._handle_between_hooks, ctx)
                    output = await round_contract(self, around, work, self.expected, ctx, self.contract)
                elif self.hooks.before_contract or (self.step.records and self.run.log.has_hook_steps(self.path)):
                    output = await self._handle_between_hooks(ctx)
                else:
                    output = await self.actor.definition.handle(ctx, self.contract)
                    is_guarded = self.hooks.at_contract and self._needs_vetting(output)
                    output = await self._vetted_output(ctx, output) if is_guarded else self.accept(output)
                if self.status is None:
                    self.output, self.status = output, "completed"
        except BaseException as raised:
            if self.status is None:
                error = first_of(raised)
                crash = error if isinstance(error, Crash) else None
                self._end_with(error)
        if self.step.records and not self.replay_only:
            self._compare_with_record()
        if self._children:
            await self._cancel_children()
        self._close()
        if crash is not None:
            self.actor.crash(crash)

    async def _handle_between_hooks(self, ctx: Context) -> Any:
        if self.hooks.before_contract or self.step.records:
            is_past = bool(self.step.records) and self._had_begun()
            self.contract = await vetted_contract(ctx, self._own_hooks(), self.contract, is_past)
        given = await self.actor.definition.handle(ctx, self.contract)
        return await self._vetted_output(ctx, given) if self._needs_vetting(given) else self.accept(given)

    def _needs_vetting(self, given: Any) -> bool:
        return given is not self.vetted or self.answers_for is not None

    def _own_hooks(self) -> HookChain:
        return NO_HOOKS if self.actor.definition.stands_in else self.hooks

    async def _vetted_output(self, ctx: Context, given: Any) -> Any:
        definition, hooks = self.actor.definition, self._own_hooks()
        is_vetted_early = given is self.vetted_early and self._is_unchanged_since_vetted(given)
        is_vetted, output = given is self.vetted, self.accept(given)
        if isinstance(output, Handoff):
            return output if is_vetted else await vetted_handoff(ctx, hooks, self.path, output, self.ended_before)
        if not is_vetted and (hooks.after_contract or self.step.records):
            if not is_vetted_early:
                methods, accept = () if definition.stands_in else answer_hooks(self), output_check(self.expected)
                output = await recorded_verdict(
                    ctx, self.path, "after_contract", methods, output, accept, self.ended_before, False
                )
            if hooks.holds_output and isinstance(output, str) and not (self.is_held_above or self.ended_before):
                self.released = self.owner or self.actor_name, output
        if self.answers_for is not None and not definition.stands_in and has_passed_senders_hooks(self):
            self.answers_for.note_vetted_early(output)
        return output

    def _is_unchanged_since_vetted(self, output: Any) -> bool:
        """The handler may have changed a final contract's output in place."""
        return self._mark_when_vetted is None or self._mark_when_vetted == mark_of(output)

    def note_vetted_early(self, output: Any) -> Any:
        self.vetted_early, self._mark_when_vetted = output, mark_of(output)
        return output

    @property
    def is_held_above(self) -> bool:
        """Whether its text has yet to pass a hook on a contract above it, and so is not to be streamed."""
        return self.parent is not None and self.parent.hooks.holds_output

    def _had_begun(self) -> bool:
        """Whether an earlier attempt had got past the hooks, to the handler."""
        log, of_hooks = self.run.log, f"{self.path}.g."
        has_asked = any(not asked.step.startswith(of_hooks) for asked in log.questions_under(self.path))
        return self.ended_before or log.has_steps_under(self.path) or has_asked

    def accept(self, output: Any) -> Any:
        """What the handler returned, as the output that its contract asks for."""
        if type(output) is not str and isinstance(output, _NOT_OUTPUTS):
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

    def products(self) -> Sequence[Product]:
        """The artifacts and caveats of this task and those below it."""
        return self.run.log.summary.products(self.path)

    def missing_evidence(self) -> list[str]:
        role = self.actor.definition.role
        if role is None or role.completion is None:
            return []
        made = {record.artifact.kind for record in self.products() if isinstance(record, ArtifactKept)}
        return [kind for kind in role.completion.required_evidence if kind not in made]

    def _end_with(self, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError) and self.is_being_cancelled():
            self.status, failure = "cancelled", CANCELLED
        else:
            self.status, failure = ending_for(error, self.actor.definition.role)
        self.failure = failure if failure.path else self._placed(failure)
        if self.status == "failed" and not isinstance(error, TaskFailed):
            logger.info("run %s: %s", self.run.id, self.failure, exc_info=error)
        # The frames hold this task, and the task would hold them.
        traceback.clear_frames(error.__traceback__)

    def _placed(self, failure: Failure) -> Failure:
        names, task = [self.actor_name], self.parent
        while task is not None:
            names.append(task.actor_name)
            task = task.parent
        return failure.model_copy(update={"task_id": self.path, "path": "/".join(reversed(names))})

    def _compare_with_record(self) -> None:
        """Code that ends early would pass over recorded steps, such as a question that a person denied."""
        log = self.run.log
        if self.ended_before and self.status != "completed":
            self.run.abort(log.refusal(f"task {self.path} had completed, and now ends with: {self.failure}"))
        elif left_out := log.left_out(self.path, self.count):
            ending = "" if self.failure is None else f", since its task now ends with: {self.failure}"
            self.run.abort(log.refusal(left_out + ending))

    async def _cancel_children(self) -> None:
        """These were started in asyncio tasks of the handler's own, and left behind."""
        self.never_wait_again()
        while self._children:
            for child in list(self._children):
                child.stop("cancelled", CANCELLED)
            if self._children:
                await next(iter(self._children)).cancel_and_wait()

    def _close(self) -> None:
        self.closed, self.runner, self._variables = True, None, None
        self.replay_only = True  # An asyncio task that the handler left behind may start nothing.
        run, parent = self.run, self.parent
        if self.is_waiting:
            self.never_wait_again()
        if self._alarm is not None:
            run.clock.cancel_alarm(self._alarm)
            self._alarm = None
        if not self.ended_before and run.phase is not DROPPED:
            if run.log.is_replay:
                run.close_unfinished_tasks(self.path, "cancelled", CANCELLED)
            if self.status == "completed":
                fields = None if self.expected is None else self.expected.fields
                self.step.add(TaskClosed(self.path, self.step.actor, time(), "completed", None, fields, self.released))
            else:
                numbered = self.above.numbered_with(self.path) if self.failure and self.above else 0
                self.step.write(TaskClosed, self.status or "cancelled", self.failure, None, None, numbered)
        if parent is None:
            run.call_driver()
        elif parent._children is not None:
            parent._children.discard(self)
            parent.replies += self.replies
        if not self.keeps_history:
            run.histories.pop(self.history_key, None)
        self.actor.forget(self)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def when_closed(self) -> asyncio.Future[None]:
        waiter: asyncio.Future[None] = self.run.services.loop.create_future()
        if self.closed:
            waiter.set_result(None)
        else:
            self._waiters += (waiter,)
        return waiter

    async def cancel_and_wait(self) -> None:
        """Return only once the task has closed, even if the caller is cancelled, since it may not be left behind."""
        while not self.closed:
            self.stop("cancelled", CANCELLED)
            try:
                await self.when_closed()
            except asyncio.CancelledError:
                continue

    def outcome(self) -> Outcome:
        log = self.run.log
        earlier = paid_in(log.model_records_under(self.path))
        return log.summary.outcome(
            self.status or "cancelled",
            self.failure,
            output=self.output if self.status == "completed" else None,
            task_id=self.path,
            actor=self.actor_name,
            usage=usage_of([*earlier, *self.replies]),
            current_owner=self.owner or self.actor_name,
            handoff_depth=self.depth,
            handoffs=self.transfers,
        )
