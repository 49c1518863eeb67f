"""Drawing up a contract and seeing it through: permissions narrow, budgets nest, deadlines tighten."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from time import time
from typing import TYPE_CHECKING, Any, TypedDict

from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import LimitReached, Suspended
from remit.actors.core.output import output_for
from remit.actors.core.scope import SCOPE
from remit.actors.core.task import Task
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.framing import as_text
from remit.protocol.messages import Artifact, ArtifactRef, Contract, Failure, Media, Note, Status
from remit.protocol.roles import Permit, Role

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.core.handoffs import Seat
    from remit.actors.core.run_state import Execution


class CommonTerms(TypedDict, total=False):
    """What a delegator may add to a goal.

    `returns` is a type or a JSON schema. `permit` narrows the grant. `timeout` fails the contract, where running out of
    `budget` escalates it. `history` says what the actor remembers: by default, what it did at this place in earlier
    turns of the conversation; with a name, all contracts given to it under that name; with `False`, nothing.
    """

    context: Sequence[Note]
    attachments: Sequence[Media]
    artifacts: Sequence[ArtifactRef]
    acceptance: Sequence[str]
    permit: Permit | None
    budget: Budget | None
    timeout: float | None
    history: bool | str


class Terms(CommonTerms, total=False):
    """`returns` stands apart, since the type of `ctx.delegate` depends on whether it is given."""

    returns: Any


_CARRIED = ("context", "attachments", "artifacts", "acceptance")


async def delegate(
    run: Execution,
    parent: Task | None,
    step: str,
    to: Definition | str,
    goal: Any,
    terms: Terms,
    seat: Seat | None = None,
    visitors: dict[Definition, Actor] | None = None,
) -> Task:
    """Send a contract and return its closed task. If that is waiting, so is the caller."""
    tree = run.runtime.tree
    if parent is not None and parent.level >= (limit := run.runtime.max_delegation_depth):
        raise LimitReached(f"delegation is {limit} deep, which is max_delegation_depth", reason="delegation_depth")
    visitors = visitors or (parent.visitors if parent else None)
    actor = tree.named(to) if isinstance(to, str) else tree.actors.get(to) or (visitors or {}).get(to)
    if actor is None:
        assert not isinstance(to, str)
        async with tree.temporary(to, parent.actor if parent else tree.root) as grown:
            return await delegate(run, parent, step, to, goal, terms, seat, (visitors or {}) | grown)
    first = task = _draw_up(run, parent, step, actor, goal, terms)
    for retry in range(1, actor.definition.retries + 2):
        if seat is not None:
            task.seat = seat
        if visitors is not None:
            task.visitors = visitors
        if parent is None:
            run.root = task
        task.open(parent is not None and (parent.cut or SCOPE.get().cut))
        if task.contract.deadline is not None:
            _set_timer(task, terms)
        try:
            await task.when_closed()
        except asyncio.CancelledError:
            await task.wind_down()
            raise
        if task.status != "failed" or retry > actor.definition.retries:
            break
        # A retry lies under the first try's path and ledger, so it cannot reset the budget.
        task = _draw_up(run, parent, f"{step}.r{retry}", actor, goal, terms)
        task.ledger = first.ledger
    if parent is not None and task.status == "waiting":
        parent.must_wait |= SCOPE.get() is parent
        raise Suspended(task.questions)
    return task


def _draw_up(run: Execution, parent: Task | None, step: str, actor: Actor, goal: Any, terms: Terms) -> Task:
    definition, name = actor.definition, actor.name
    fields: dict[str, Any] = {"run_id": run.id, "task_id": step, "sender": "user", "receiver": name, "goal": goal}
    if not isinstance(goal, str):
        fields["input"], fields["goal"] = goal, as_text(goal)
    expected, budget, timeout, permit = definition.declared_output, definition.budget, None, None
    history: bool | str = True
    value: Any
    for term, value in terms.items():
        if term in _CARRIED:
            if value:
                fields[term] = (
                    [ref.ref if isinstance(ref, Artifact) else ref for ref in value] if term == "artifacts" else value
                )
        elif term == "history":
            history = value
        elif term == "returns":
            expected = output_for(value) or expected
        elif term == "budget":
            budget = value.within(budget) if value else budget
        elif term == "timeout":
            timeout = value
        elif term == "permit":
            permit = value
        else:
            raise DefinitionError(f"a contract has no term {term!r}. {suggest(term, Terms.__annotations__)}")
    if definition.max_concurrency is not None:
        _refuse_cycle(parent, actor)
    if definition.role is not None:
        _withhold(run, step, name, definition.role, fields)
    if expected is not None:
        fields["output_schema"] = expected.schema
    deadline = parent.contract.deadline if parent else None
    if budget is not None or timeout is not None:
        fields["budget"] = budget
        if (seconds := _seconds(budget, terms)) is not None:
            left = run.once("value", f"{step}.t", name, run.clock() + seconds) - run.clock()
            deadline = min(deadline or float("inf"), time() + left)
    if deadline is not None:
        fields["deadline"] = deadline

    key = name
    if parent is not None:
        role, grant = parent.actor.definition.role, parent.contract.grant
        if role is not None or permit is not None or grant.permits:
            fields["grant"] = (role.delegated_grant(grant) if role else grant).narrowed(permit)
        fields["sender"], fields["parent_id"] = parent.contract.receiver, parent.path
        place = history if isinstance(history, str) else step[len(parent.path) + 1 :].partition(".r")[0]
        key = f"{parent.history_key}/{place}:{name}" if history else f"~{step}"
    if not definition.remembers:
        key = f"~{step}"
    task = Task(run, parent, actor, Contract.of(fields), expected, key)
    if history is not True or definition.retries or (parent.keeps_history if parent else run.conversation):
        task.keeps_history = True
    if budget is not None and (parent is not None or definition.budget is not None):
        task.ledger = type(task.ledger)(budget, step, task.ledger)
    return task


def _refuse_cycle(task: Task | None, actor: Actor) -> None:
    while task is not None:
        if task.actor is actor:
            raise actor.definition.fault(
                "delegation cycle: it would queue behind a contract that waits for it. Remove max_concurrency."
            )
        task = task.parent


def _withhold(run: Execution, step: str, name: str, role: Role, fields: dict[str, Any]) -> None:
    """Take out what the role does not receive, and say so."""
    withheld = set()
    for field in ("context", "artifacts", "attachments"):
        kinds = [(getattr(item, "kind", "attachment"), item) for item in fields.get(field, ())]
        fields[field] = [item for kind, item in kinds if role.takes(kind)]
        withheld |= {kind for kind, _ in kinds if not role.takes(kind)}
    if withheld:
        run.once(
            "caveat", f"{step}.w", name, f"its role does not receive {', '.join(sorted(withheld))}; that was withheld"
        )


def _seconds(budget: Budget | None, terms: Terms) -> float | None:
    seconds, timeout = budget.seconds if budget else None, terms.get("timeout")
    return seconds if timeout is None else min(timeout, seconds or timeout)


def _set_timer(task: Task, terms: Terms) -> None:
    """Only a task with a limit of its own has a timer. An ancestor's timer stops the rest."""
    run = task.run
    if (seconds := _seconds(task.contract.budget, terms)) is None or task.closed:
        return
    if task.contract.deadline == (task.parent.contract.deadline if task.parent else None):
        return
    status: Status = "failed" if seconds == terms.get("timeout") else "escalated"
    kind, limit = ("timeout", "timeout") if status == "failed" else ("deadline", "Budget(seconds=)")
    failure = Failure(kind=kind, message=f"timed out after {seconds:g} seconds, the deadline set by {limit}")
    # A replay passes through finished work at once, and must not be stopped there by a deadline that it had met.
    if ("finished", task.path) not in run.past or task.cut:
        task.stop_after(max(0.0, (task.contract.deadline or 0.0) - time()) + task.cut, status, failure)
