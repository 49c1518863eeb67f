"""A system whose runs reach no further than their models. A subclass plays the rest of the world."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import time
from typing import Any, TypeVar

from remit.actors.core.budgets import Ledger, spent_in
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.effects import Effect, error_for, snapshot
from remit.actors.core.exceptions import Escalate, StepFailed
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.scope_calls import keyed_id
from remit.actors.core.task import Task
from remit.actors.core.values import site_of
from remit.actors.core.worker import Worker
from remit.actors.journal.fingerprints import Fingerprint, fits
from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.records import EffectBegun, TaskOpened, ValueNoted
from remit.actors.models import names
from remit.actors.models.base import Model
from remit.actors.runs.open_system import OpenSystem
from remit.actors.runs.requests import AnswerRequest, SteerRequest
from remit.actors.system import System
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError, RemitError
from remit.protocol.messages import Answer, Failure, Outcome, Question, Submission
from remit.protocol.options import checked
from remit.rehearsal import without_pykka_actor

T = TypeVar("T")


class SimulatedCall:
    """A call of a tool, a worker or a step, which a `Simulation` is asked for in place of making it."""

    def __init__(self, effect: Effect, task: Task, args: Sequence[Any]) -> None:
        self._effect, self._task = effect, task
        self.step: str = effect.path
        """Its id in the run's log."""
        self.name: str = effect.name
        """That of the tool, the worker or the step."""
        self.arguments: dict[str, Any] | None = effect.arguments
        """What a model gave a tool. It is `None` for a worker or a step."""
        self.args: Sequence[Any] = args[1:] if effect.arguments is None else ()
        """What the function of a worker or a step would be given."""

    def has_inputs_of(self, step: EffectBegun) -> bool:
        """Whether a replay would take it for that recorded step."""
        return _agree(step.fingerprint, self._effect.step.fingerprint, self._effect.inputs)

    def has_contract_of(self, task: TaskOpened) -> bool:
        """Whether a replay would take the contract that it is made for as that recorded one."""
        own = self._task.contract
        texts = [own.goal if own.input is None else own.input, *(note.text for note in own.context)]
        files = [*own.attachments, *(ref.id for ref in own.artifacts)]
        inputs = {} if self._task.has_free_wording else [*texts, files]
        return _agree(task.fingerprint, self._task.step.fingerprint, inputs)


class Simulation(System[Any]):
    """A system that runs no tool, worker or step. Subclass it, and say in `result_of` what each gives.

    Handlers, hooks and models work as ever, and MCP servers are started to list their tools. Providers still run
    hosted tools. The journal is in memory, and the clock moves only by `advance`. `total` limits the calls, tokens and
    cost of all its runs together. `options` are those of a `System`.
    """

    TOTAL = "*"
    """The `budget_of` of a failure for which `total` had no room."""

    @checked
    def __init__(
        self,
        root: Definition,
        *others: Definition,
        total: Budget | None = None,
        journal: MemoryStore | None = None,
        **options: Any,
    ) -> None:
        if options.get("cluster") is not None:
            raise DefinitionError("a Simulation takes no cluster=, since its workers would really make the calls.")
        super().__init__(root, *others, journal=journal, **options)
        self._total = total

    async def result_of(self, ctx: Context, call: SimulatedCall) -> Any:
        """What the call gives, or raises. It may use `ctx` as the call could. `StepFailed` is kept as it is."""
        raise RemitError(f"{type(self).__name__} has no result for {call.name}. Give it one in result_of.")

    def value_of(self, ctx: Context, noted: ValueNoted) -> Any:
        """What `ctx.record` is to keep, where your own code calls it. By default that is `noted.value`."""
        return noted.value

    async def submit(self, submission: Submission, *, deps: Any = None) -> Outcome:
        """Like `run`, for a request as a journal has it. It has passed `on_submit`, so that is not called.

        If its `model` names an object of another system, the agents keep their own models.
        """
        opened, model = self._open(), submission.model
        if model is not None and not (names.is_known(model) or opened.services.models.is_object(model)):
            submission = submission.model_copy(update={"model": None})
        (run := self._call(lambda: opened.dispatcher.submit(submission, deps))).ignore_events()
        return await self._past_due_timers(await run)

    async def end_wait(self, question: Question, answer: Answer) -> Outcome:
        """Like `answer`, but it also ends a timer or a wait for a signal, and does not call `on_submit`."""
        opened, request = self._open(), AnswerRequest(question.id, answer, is_relayed=True)
        await opened.services.bridge(opened.dispatcher.deliver(question.run_id, request))
        return await self._past_due_timers(await self.resume(question.run_id))

    async def steer_as_is(self, run_id: str, text: str) -> None:
        """Like `steer`, but it does not call `on_submit`."""
        opened = self._open()
        await opened.services.bridge(opened.dispatcher.deliver(run_id, SteerRequest(text)))

    def name_of(self, model: str | Model) -> str:
        """What to give as a submission's `model`. Raises `DefinitionError` for one that cannot be used."""
        models = self._open().services.models
        resolved = models.resolve(model)
        return model if isinstance(model, str) else models.name_to_record(resolved)

    async def _past_due_timers(self, outcome: Outcome) -> Outcome:
        """A wait of no length ends by itself, so a caller is not shown it."""
        now = self._open().services.now
        while any(each.expires is not None and each.expires <= now() for each in outcome.waiting):
            outcome = await self.resume(outcome.run_id)
        return outcome

    def _to_run(self, definition: Definition) -> Definition:
        return without_pykka_actor(definition) if isinstance(definition, Worker) else definition

    def _prepare(self, opened: OpenSystem) -> None:
        services, start = opened.services, time()
        services.clock, services.in_place_of_effects = lambda: start, self._in_place_of
        services.parts[Simulation], opened.tree.context_for = self, _SimulatedContext
        if self._total is not None:
            services.ledger = Ledger(self._total, self.TOTAL, None)

    async def _in_place_of(self, effect: Effect, args: Sequence[Any]) -> Any:
        run, task = effect.run, _task_round(effect)
        if run.services.ledger is not None and effect.name == "spawn" and effect.arguments is None:
            # No run is started, so the total gets back what was set aside for it.
            set_aside = [each for each in run.log.stored.records if each.step == f"{effect.path}.m"]
            calls, tokens, cost = spent_in(set_aside)
            run.services.ledger.add(-calls, -tokens, -cost)
        try:
            return snapshot(await self.result_of(Context(task), SimulatedCall(effect, task, args)))
        except StepFailed as failed:
            raise _recorded_as(failed.failure) from None


class _SimulatedContext(Context[Any]):
    __slots__ = ()

    @property
    def interrupted(self) -> bool:
        """An actor that works outside began nothing there, so its clean-up must end nothing there."""
        return super().interrupted or self.definition.works_outside

    def record(self, value: T, *, key: str | None = None) -> T:
        caller, scope = sys._getframe(1), SCOPE.get()
        if not caller.f_globals["__name__"].startswith(("remit.actors.", "remit.topologies.")):
            step = f"{scope.path}.{scope.count + 1}" if key is None else keyed_id(key)
            noted = ValueNoted(step, scope.actor_name, time(), value, site_of(caller))
            value = self.find(Simulation).value_of(self, noted)
        return super().record(value, key=key)


def _task_round(scope: Scope) -> Task:
    while not isinstance(scope, Task):
        assert scope.above is not None
        scope = scope.above
    return scope


def _agree(then: Fingerprint | None, today: Fingerprint | None, inputs: Any) -> bool:
    return then is None or not isinstance(today, bytes) or fits(then, today, inputs)


def _recorded_as(failure: Failure) -> Exception:
    """An exception that is recorded with this kind and message. A failure does not keep the class of its own."""
    kind: Callable[[str], Exception] = type(failure.kind, (RemitError,), {})
    return error if isinstance(error := error_for(failure), Escalate) else kind(failure.message)
