"""The supervisor of a group of peers. It applies the ownership rules, whatever the peers say."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from itertools import groupby
from typing import Any, Unpack

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.delegation import Terms, delegate
from remit.actors.core.exceptions import LimitReached, TaskFailed
from remit.actors.core.scope import SCOPE
from remit.actors.core.task import Task
from remit.protocol.errors import RemitError
from remit.protocol.messages import Handoff, Note
from remit.protocol.ownership import Answered, HandedOff, Ownership, Refusal, Rules, reduce, refuse_handoff, targets_of


class Seat:
    """A peer's view of its supervisor for one turn. An agent adds to `notes` what it said and did on the way."""

    __slots__ = ("notes", "owns_run", "rules", "state", "wants_tool_notes")

    def __init__(self, rules: Rules, state: Ownership, owns_run: bool, wants_tool_notes: bool) -> None:
        self.rules, self.state = rules, state
        self.owns_run, self.wants_tool_notes = owns_run, wants_tool_notes
        self.notes: list[Note] = []

    @property
    def targets(self) -> Mapping[str, str]:
        return targets_of(self.rules, self.state.owner)

    @property
    def max_depth(self) -> int:
        return self.rules.max_depth

    def refusal(self, target: str) -> Refusal | None:
        return refuse_handoff(self.rules, self.state, target)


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
        child = await delegate(task.run, task, SCOPE.get().next_step(), owner, goal, terms, seat)
        if child.owner is not None:
            # The peer is a group itself, and its handoffs lie on this path.
            state = state._replace(depth=child.depth)
            task.owner, task.depth, task.transfers = child.owner, child.depth, task.transfers + child.transfers
        if child.status != "completed":
            raise asyncio.CancelledError if child.status == "cancelled" and task.cut else TaskFailed(child.outcome())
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
            moves = task.run.transfers if self._owns_run else task.transfers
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
        step = f"{task.path}.o{state.epoch}"
        if task.cut and ("owner", step) not in task.run.past:
            raise asyncio.CancelledError
        task.run.once("owner", step, task.actor.name, [state.owner, state.transfer, self._owns_run, state.depth])
        task.owner, task.depth = state.owner, state.depth
        if state.transfer is not None:
            task.transfers += (state.transfer,)
