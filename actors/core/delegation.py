"""Drawing up a contract and seeing it through: permissions narrow, budgets nest, deadlines tighten."""

from __future__ import annotations

import asyncio
from time import time
from typing import TYPE_CHECKING, Any, Literal

from remit.actors.core.actor import Actor
from remit.actors.core.eager import is_idle
from remit.actors.core.exceptions import LimitReached, OutOfBudget, TaskFailed
from remit.actors.core.history import passing_key
from remit.actors.core.output import output_for
from remit.actors.core.run_state import RunState
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.core.task import Task
from remit.actors.core.terms import Terms
from remit.actors.core.waiting import wait_to_be_cancelled, wait_to_start
from remit.actors.journal.records import CAVEAT, CONTRACT, ROOT, VALUE, CaveatNoted, TaskStopped, ValueKept
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.framing import as_text
from remit.protocol.lifecycle import DROPPED
from remit.protocol.messages import Artifact, Carried, Contract, Failure, Outcome, Status
from remit.protocol.roles import EVERYTHING, Role

if TYPE_CHECKING:
    from remit.actors.core.definition import Definition
    from remit.actors.core.seat import Seat

_TERMS = frozenset(Terms.__annotations__)
_CARRIED = frozenset(Carried.model_fields)
# A task that had timed out gets this long to replay its steps, in case it then blocks on something of its own.
_REPLAY_SECONDS = 1.0


async def delegate(
    parent: Task,
    id: str,
    to: Definition | str,
    goal: Any,
    terms: Terms,
    seat: Seat | None = None,
    temporary_actors: dict[Definition, Actor[Definition]] | None = None,
    gives: Literal["task", "outcome", "output"] = "task",
) -> Any:
    """Send a contract, and again while it fails and has retries left. Gives its closed task, or that part of it."""
    run, tree, caller = parent.run, parent.actor.tree, SCOPE.get()
    if parent.level >= (limit := run.services.max_delegation_depth) and not run.log.recorded(id):
        raise LimitReached(f"delegation is {limit} deep, which is max_delegation_depth", reason="delegation_depth")
    temporary_actors = temporary_actors or parent.temporary_actors
    actor = tree.named(to) if isinstance(to, str) else tree.actors.get(to) or (temporary_actors or {}).get(to)
    if actor is None:
        assert not isinstance(to, str)
        async with tree.temporary(to, parent.actor) as started:
            return await delegate(parent, id, to, goal, terms, seat, (temporary_actors or {}) | started, gives)
    failed, first_id = None, id
    while True:
        task = _draw_up(run, parent, caller, id if failed is None else _retry_id(id, failed), actor, goal, terms)
        if not task.step.records and not caller.may_start():
            await wait_to_start(caller, task.step)
        if seat is not None:
            task.seat = seat
            if seat.payload is not None:
                task.contract = task.contract.model_copy(update={"input": seat.payload})
        if temporary_actors is not None:
            task.temporary_actors = temporary_actors
        caller.begin_call()
        try:
            _open(task, terms, failed)
            if not task.closed:
                await task.when_closed()
            elif not (caller.may_start() and is_idle(run.services.loop)):
                await asyncio.sleep(0)  # It ran at once. What it set off, or what fell due meanwhile, comes first.
        except asyncio.CancelledError:
            await task.cancel_and_wait()
            await run.on_cancelled_wait()
            raise
        finally:
            caller.end_call()
        if task.status == "completed":
            if gives != "output":
                return task.outcome() if gives == "outcome" else task
            if task.keeps_history and terms.get("history") is False:
                run.histories.pop(task.history_key, None)  # Only its outcome could have led to it.
            return task.output
        if run.phase is DROPPED:
            raise asyncio.CancelledError  # It was only interrupted, which is no outcome to act on.
        if not caller.only_replays():
            await caller.retake_slots()  # It may have been stopped while it waited.
        if not has_retry_left(task):
            return task if gives == "task" else await _unfinished_outcome(task, first_id, raises=gives == "output")
        failed, id = task, id if failed else task.path


async def _unfinished_outcome(task: Task, id: str, raises: bool) -> Outcome:
    """What a handler gets of the contract that it sent as `id`, if that did not complete."""
    if task.status == "cancelled" and (SCOPE.get().only_replays() or task.step.last(TaskStopped)):
        await wait_to_be_cancelled(SCOPE.get())
    # A shorter id than the contract's is that of the handler's task, or of one above it.
    if task.failure is not None and 0 < len(task.failure.budget_of) < len(id):
        raise OutOfBudget(task.failure)
    if raises:
        raise TaskFailed(task.outcome())
    return task.outcome()


def open_root(run: RunState, actor: Actor[Definition], goal: Any, terms: Terms, failed: Task | None = None) -> None:
    """Send a run's first contract, or send it again after the try that `failed`."""
    task = run.root = _draw_up(run, None, None, ROOT if failed is None else _retry_id(ROOT, failed), actor, goal, terms)
    _open(task, terms, failed)


def has_retry_left(task: Task) -> bool:
    if task.status != "failed":
        return False
    if task.ended_before:  # What followed stands, however many retries are allowed today.
        if task.run.log.recorded(_retry_id(task.path.rpartition(".")[0] if task.retries_used else task.path, task)):
            return True
        if task.above is not None and task.above.is_past():
            return False
    return task.retries_used < task.actor.definition.retries


def _retry_id(id: str, failed: Task) -> str:
    """A retry lies under the first try's path, so what both spend is counted together."""
    return f"{id}.r{failed.retries_used + 1}"


def _draw_up(
    run: RunState, parent: Task | None, caller: Scope | None, id: str, actor: Actor[Definition], goal: Any, terms: Terms
) -> Task:
    """Make the contract and its task. Nothing is recorded yet."""
    definition, name = actor.definition, actor.name
    fields: dict[str, Any] = {"run_id": run.id, "task_id": id, "sender": "user", "receiver": name, "goal": goal}
    if not isinstance(goal, str):
        fields["input"], fields["goal"] = goal, as_text(goal)
    elif type(goal) is not str:
        fields["goal"] = str.__str__(goal)
    expected, budget, history = definition.declared_output, definition.budget, terms.get("history", True)
    if terms:
        fields |= _carried_by(terms)
        if "returns" in terms:
            expected = output_for(terms["returns"]) or expected
        if asked := terms.get("budget"):
            budget = asked.within(budget)
    sent = fields if definition.role is None else dict(fields)
    withheld = None if definition.role is None else _withhold(definition.role, fields)
    if expected is not None:
        fields["output_schema"] = expected.schema
    if budget is not None:
        fields["budget"] = budget
    if parent is not None:
        if definition.max_concurrency is not None:
            _refuse_cycle(parent, actor)
        role, grant, permit = parent.actor.definition.role, parent.contract.grant, terms.get("permit")
        if role is not None or permit is not None or (grant is not EVERYTHING and grant.permits):
            fields["grant"] = (role.delegated_grant(grant) if role else grant).narrowed(permit)
        fields["sender"], fields["parent_id"] = parent.contract.receiver, parent.path
    elif run.submission.origin is not None:
        fields["grant"] = run.submission.origin.grant
    if not history or not definition.remembers:
        history_key = passing_key(id)
    elif parent is None:
        history_key = name
    else:
        # By default a history is named by the contract's place under its parent, which a retry does not change.
        place = history if isinstance(history, str) else id[len(parent.path) + 1 :].partition(".r")[0]
        history_key = f"{parent.history_key}/{place}:{name}"
    contract, inputs = Contract.assembled(fields), None
    if parent is not None:
        inputs = _inputs_of(contract, terms, parent)
        if withheld and not run.log.fits(id, inputs):
            # Unless the log has what was received, what was sent counts, so that a role may change what it takes.
            inputs = _inputs_of(Contract.assembled(sent), terms, parent)
    if run.log.is_replay and caller is not None and caller.reads_the_world:
        free_id = run.log.free_id(CONTRACT, id, name, inputs)
        if free_id != id:
            return _draw_up(run, parent, caller, free_id, actor, goal, terms)
    task = Task(run, parent, caller, actor, contract, run.log.step(CONTRACT, id, name, inputs), expected, history_key)
    if history is not True or definition.retries or (parent.keeps_history if parent else run.conversation):
        task.keeps_history = True
    if parent is not None and (inputs is None or type(inputs) is dict):
        task.has_free_wording = True
    if withheld:
        task.withheld = withheld
    if task.hooks.after_contract and terms.get("final") and caller is parent:
        task.answers_for = parent
    return task


def _carried_by(terms: Any) -> dict[str, Any]:
    if not _TERMS.issuperset(terms):
        term = next(term for term in terms if term not in _TERMS)
        raise DefinitionError(f"a contract has no term {term!r}. {suggest(term, Terms.__annotations__)}")
    fields = {}
    for term, value in terms.items():
        if term in _CARRIED and value:
            fields[term] = value
    if "artifacts" in fields:
        fields["artifacts"] = [ref.ref if isinstance(ref, Artifact) else ref for ref in fields["artifacts"]]
    if fields:
        checked = Carried.__pydantic_validator__.validate_python(fields).__dict__
        for term in fields:
            fields[term] = checked[term]
    return fields


def _inputs_of(contract: Contract, terms: Terms, parent: Task) -> Any:
    """What a replay must send again. It is a dict or `None` if some of the contract's text is left out of it."""
    if "fingerprint" in terms:
        return None if terms["fingerprint"] is None else {"chosen": terms["fingerprint"]}
    is_bare = contract.input is None and not (
        terms and (contract.context or contract.attachments or contract.artifacts)
    )
    if is_bare and not parent.has_free_wording:
        return contract.goal
    goal = contract.goal if contract.input is None else contract.input
    texts = [goal, *[note.text for note in contract.context]]
    files = [*contract.attachments, *(ref.id for ref in contract.artifacts)]
    if not parent.has_free_wording:
        return [*texts, files]
    # Wording that is free to change in the parent's contract stays so when it is passed on.
    free = {parent.contract.goal, *(note.text for note in parent.contract.context)}
    return {"own": [None if type(text) is str and text in free else text for text in texts], "files": files}


def _refuse_cycle(task: Task | None, actor: Actor[Definition]) -> None:
    while task is not None:
        if task.actor is actor:
            raise actor.definition.fault(
                "delegation cycle: it would queue behind a contract that waits for it. Remove max_concurrency."
            )
        task = task.parent


def _withhold(role: Role, fields: dict[str, Any]) -> set[str]:
    """Take out what the role does not receive. Gives the kinds that were taken out."""
    withheld = set()
    for field in ("context", "artifacts", "attachments"):
        kinds = [(getattr(item, "kind", "attachment"), item) for item in fields.get(field, ())]
        fields[field] = tuple(item for kind, item in kinds if role.takes(kind))
        withheld |= {kind for kind, _ in kinds if not role.takes(kind)}
    return withheld


def _open(task: Task, terms: Terms, failed: Task | None) -> None:
    """Set the task's limits, and send it."""
    log, parent, budget = task.run.log, task.parent, task.contract.budget
    if task.withheld:
        text = f"its role does not receive {', '.join(sorted(task.withheld))}; that was withheld"
        log.step(CAVEAT, f"{task.path}.w", task.actor_name).once(CaveatNoted, text)
    if failed is not None:
        task.ledger, task.retries_used = failed.ledger, failed.retries_used + 1
    elif budget is not None and (parent is not None or task.actor.definition.budget is not None):
        task.ledger = task.ledger.below(budget, task.path, log.model_records_under(task.path))
    if (budget and budget.seconds is not None) or "timeout" in terms or (parent and parent.due is not None):
        _set_deadline(task, budget, terms.get("timeout"))
    task.open()


def _set_deadline(task: Task, budget: Budget | None, timeout: float | None) -> None:
    run, inherited = task.run, task.parent.due if task.parent else None
    limits = [limit for limit in (timeout, budget.seconds if budget else None) if limit is not None]
    task.due = inherited
    if limits:
        own = run.log.step(VALUE, f"{task.path}.t", task.actor_name).once(ValueKept, run.clock.now() + min(limits))
        task.due = own.value if inherited is None else min(inherited, own.value)
    if (due := task.due) is None:
        return
    task.contract = Contract.assembled(vars(task.contract) | {"deadline": time() + due - run.clock.now()})
    if due == inherited:
        return  # The alarm of the task above stops this one too.
    status: Status = "failed" if min(limits) == timeout else "escalated"
    kind, limit = ("timeout", "timeout") if status == "failed" else ("deadline", "Budget(seconds=)")
    failure = Failure(kind=kind, message=f"timed out after {min(limits):g} seconds, the deadline set by {limit}")
    if task.replay_only:
        task.stop_at(max(due, run.clock.now()) + _REPLAY_SECONDS, status, failure)
    elif not task.ended_before:  # A replay passes through finished work, which had met its deadline.
        task.stop_at(due, status, failure)
