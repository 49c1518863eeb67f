"""`ctx.spawn`: work that goes on as a run of its own, within the limits of the task that began it."""

from __future__ import annotations

import asyncio
from datetime import timedelta
from typing import Any, Protocol

from remit.actors.core.actor import Actor
from remit.actors.core.budgets import Ledger, less, out_of_budget
from remit.actors.core.doubts import doubts_of
from remit.actors.core.effects import run_step
from remit.actors.core.hooks import HookChain
from remit.actors.core.run_state import RunState
from remit.actors.core.scope import SCOPE
from remit.actors.core.waiting import wait_to_start
from remit.actors.journal.new_ids import new_id
from remit.actors.journal.records import MODEL_CALL, BudgetGiven
from remit.protocol.budget import Budget
from remit.protocol.errors import Busy, Closed, DefinitionError, JournalError, RemitError, suggest
from remit.protocol.framing import as_text
from remit.protocol.messages import Contract, Origin, Submission
from remit.protocol.times import seconds_in

DEFAULT_SHARE = 0.25
"""How much of what a task has left goes to a run that it spawns, unless it says."""


class Spawner(Protocol):
    """What is needed of the `Task` that spawns."""

    run: RunState
    actor: Actor
    actor_name: str
    contract: Contract
    hooks: HookChain
    ledger: Ledger


async def spawn(
    task: Spawner, id: str, to: str, goal: Any, after: float | timedelta | None, budget: Budget | None, tool: str | None
) -> str:
    """Gives the new run's id. With `tool`, the run is one call of that tool of `to`, and `goal` has its arguments."""
    run, scope, definitions = task.run, SCOPE.get(), task.actor.tree.definitions
    seconds = None if after is None else seconds_in(after, "ctx.spawn")
    if run.outer_contract is not None:
        raise RemitError(f"{task.actor_name!r} runs in a pinned pool, and cannot spawn. Spawn from the actor above it.")
    step = run.log.step(MODEL_CALL, f"{id}.m", task.actor_name)
    if (given := step.last(BudgetGiven)) is None:
        if to not in definitions:
            way_out = "Give it to the System, or give the command a whole file as its target. Then retry the run."
            raise DefinitionError(
                f"only an actor of the System can be spawned, not {to!r}. {suggest(to, definitions)} {way_out}"
            )
        if not scope.may_start():
            await wait_to_start(scope, step)
        share = _share_of(task, budget)
        # Its id is random, so that nobody can take it first.
        given = step.write(BudgetGiven, share, new_id())
        task.ledger.add(share.model_calls or 0, share.tokens or 0, share.cost or 0.0)

    async def send() -> str:
        at = None if seconds is None else run.services.now() + seconds
        try:
            await run.services.start_run(_submission(task, given, to, goal, at, tool), run.deps)
        except (Busy, Closed, JournalError) as error:
            # It may have been accepted, so this is no failure to record. A replay sends it again.
            run.abort(error)
            raise asyncio.CancelledError from None
        return given.run_id

    sent: str = await run_step(id, "spawn", ["spawn", tool or "", goal], send, (), idempotent=True)
    return sent


def _share_of(task: Spawner, asked: Budget | None) -> Budget:
    left, sent = task.ledger.remaining(), task.run.submission
    if sent.to_give is not None:
        left = left.within(_left_to_give(sent.to_give, task.run.ledger))
    share = (asked or Budget()).over(left.share(DEFAULT_SHARE)).within(left)
    if share.model_calls == 0 and sent.reports_to is not None:
        owner = max(task.ledger.chain(), key=lambda each: each.calls == each.budget.model_calls).owner
        raise out_of_budget(owner, "the budget has no model call left to give to a spawned run. Raise it.")
    return share


def _left_to_give(to_give: Budget, spent: Ledger) -> Budget:
    left = less(to_give, spent.calls, spent.tokens, spent.cost)
    for name, has_spent in (("model_calls", True), ("tokens", spent.tokens), ("cost", spent.cost)):
        if has_spent and getattr(left, name) == 0:
            # No escalation, so that an agent can still tell the user.
            raise RemitError(
                "no more background work can be started before the user's next message, since the work that came "
                f"from the last one has used up its share of Budget({name}=)."
            )
    return left


def _submission(
    task: Spawner, given: BudgetGiven, to: str, goal: Any, at: float | None, tool: str | None
) -> Submission:
    parent, role, budget = task.run.submission, task.actor.definition.role, given.budget
    grant = task.contract.grant if tool is not None or role is None else role.delegated_grant(task.contract.grant)
    origin = Origin(
        run_id=parent.run_id,
        conversation=parent.reports_to,
        to=parent.origin.to if parent.origin else parent.to,
        budget=parent.origin.budget if parent.origin else parent.budget,
        grant=grant,
        hooked=tuple(task.hooks.definitions),
        tool=tool,
    )
    # A report has a whole turn's budget. Each counts as a call here, so that one message cannot lead to endless ones.
    to_give = None if origin.conversation is None else less(budget, 1, 0, 0.0)
    text, value = (goal, None) if isinstance(goal, str) else (as_text(goal), goal)
    inherited = {name: getattr(parent, name) for name in ("model", "settings", "principal", "has_deps", "trace")}
    goal_text = text if tool is None else f"{tool}({text})"
    return Submission(
        run_id=given.run_id,
        to=to,
        goal=goal_text,
        input=value,
        budget=budget,
        to_give=to_give,
        at=at,
        origin=origin,
        doubts=tuple(doubts_of(task.run)),
        **inherited,
    )
