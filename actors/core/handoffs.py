"""The supervisor of a group of peers. It applies the ownership rules, whatever the peers say."""

import asyncio
from itertools import groupby
from typing import Any, Unpack

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.delegation import delegate
from remit.actors.core.exceptions import LimitReached, TaskFailed
from remit.actors.core.scope import SCOPE
from remit.actors.core.seat import Seat
from remit.actors.core.task import Task
from remit.actors.core.terms import Terms
from remit.actors.journal.records import OWNER, OwnerSet
from remit.protocol.errors import RemitError
from remit.protocol.messages import Handoff, Note
from remit.protocol.ownership import Answered, HandedOff, Ownership, Refusal, Rules, reduce


class HandoffSupervisor:
    """Gives the contract to one owner after another until `state.completed`. `notes` are those of the last turn."""

    state: Ownership

    def __init__(self, ctx: Context, rules: Rules, entry: str, *, tool_notes: bool = False) -> None:
        self._task = task = ctx.task
        above: Task | None = task
        while above is not None:
            # Depth is counted along the task path, so an outer group's limit binds this one too.
            if above.seat is not None and above.seat.max_depth < rules.max_depth:
                rules = rules._replace(max_depth=above.seat.max_depth)
            above = above.parent
        self._rules, self._tool_notes = rules, tool_notes
        self._owns_run = task.parent is None or (task.seat is not None and task.seat.owns_run)
        self.notes: list[Note] = []
        self._move_to(Ownership(entry, task.depth))

    async def turn(self, owner: Definition, goal: Any, **terms: Unpack[Terms]) -> Any:
        """Send the current owner its contract and apply what it returns, which is an output or a `Handoff`."""
        task, state = self._task, self.state
        if owner.name != state.owner:
            raise RemitError(f"{state.owner!r} is the owner, not {owner.name!r}")
        seat = Seat(self._rules, state, self._owns_run, self._tool_notes)
        self.notes = seat.notes
        child = await delegate(task, SCOPE.get().next_step(), owner, goal, terms, seat)
        if child.owner is not None:
            # The peer is a group itself, and its handoffs lie on this path.
            state = state._replace(depth=child.depth)
            task.owner, task.depth, task.transfers = child.owner, child.depth, task.transfers + child.transfers
        if child.status != "completed":
            if child.status == "cancelled" and task.replay_only:
                raise asyncio.CancelledError
            raise TaskFailed(child.outcome())
        result = child.output
        event = (
            HandedOff(state.epoch, result.target, result.reason)
            if isinstance(result, Handoff)
            else Answered(state.epoch)
        )
        moved = reduce(self._rules, state, event)
        if isinstance(moved, Refusal):
            if moved.code != "depth":
                raise RemitError(moved.message)
            moves = task.run.log.summary.transfers if self._owns_run else task.transfers
            stops = [name for move in moves for name in (move.source, move.target)] + [state.owner]
            path = " > ".join(name for name, _ in groupby(stops))
            raise LimitReached(
                f"{moved.message}, and {state.owner!r} still hands off to {result.target!r}. Path: {path}",
                reason="handoff_depth",
            )
        if moved.completed:
            self.state = moved
        else:
            self._move_to(moved)
        return result

    def _move_to(self, state: Ownership) -> None:
        task, self.state = self._task, state
        step = task.run.log.step(OWNER, f"{task.path}.o{state.epoch}", task.actor_name)
        if task.replay_only and not step.records:
            raise asyncio.CancelledError
        recorded = step.once(OwnerSet, state.owner, state.transfer, self._owns_run, state.depth)
        if recorded.owner != state.owner:
            task.run.log.refuse(f"step {step.id} made {recorded.owner!r} the owner, and now {state.owner!r}")
        task.owner, task.depth = state.owner, state.depth
        if state.transfer is not None:
            task.transfers += (state.transfer,)
