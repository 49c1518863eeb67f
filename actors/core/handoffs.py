"""The supervisor of a group of peers. It applies the ownership rules, whatever the peers say."""

import asyncio
from collections.abc import Mapping
from itertools import groupby
from typing import Any, Unpack

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.delegation import delegate
from remit.actors.core.effects import snapshot
from remit.actors.core.exceptions import LimitReached, TaskFailed
from remit.actors.core.output import InvalidOutput
from remit.actors.core.scope import SCOPE
from remit.actors.core.seat import NO_GUARDS, Seat, checked_payload
from remit.actors.core.task import Task
from remit.actors.core.terms import Terms
from remit.actors.journal.records import OWNER, OwnerSet
from remit.protocol.errors import RemitError
from remit.protocol.messages import Handoff, Note
from remit.protocol.ownership import Answered, Guard, HandedOff, Ownership, Refusal, Rules, reduce


class HandoffSupervisor:
    """Gives the contract to one owner after another until `state.completed`. `notes` are those of the last turn.

    `payload` is what the current owner was handed. `guards` are by source and target.
    """

    state: Ownership

    def __init__(
        self,
        ctx: Context,
        rules: Rules,
        entry: str,
        *,
        tool_notes: bool = False,
        guards: Mapping[str, Mapping[str, Guard]] = NO_GUARDS,
    ) -> None:
        self._ctx, self._guards = ctx, guards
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
        # What a group was handed goes to the peer who takes it up.
        self.payload: Any = None if task.seat is None or task.seat.payload is None else task.contract.input

    @property
    def is_first_to_hear(self) -> bool:
        """Whether the user's message came down to this group as it is: not by an agent's tool, a hook or a handoff."""
        from remit.actors.core.earlier import is_first_to_hear

        return is_first_to_hear(self._task)

    async def turn(self, owner: Definition, goal: Any, **terms: Unpack[Terms]) -> Any:
        """Send the current owner its contract and apply what it returns, which is an output or a `Handoff`."""
        task, state = self._task, self.state
        if owner.name != state.owner:
            raise RemitError(f"{state.owner!r} is the owner, not {owner.name!r}")
        guards = self._guards.get(state.owner, NO_GUARDS)
        seat = Seat(self._rules, state, self._owns_run, self._tool_notes, self.payload, guards)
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
        payload = None
        event: HandedOff | Answered
        if isinstance(result, Handoff):
            if (guards or result.input is not None) and seat.refusal(result.target) is None:
                payload = await self._admit(seat, result)
            event = HandedOff(state.epoch, result.target, result.reason, payload)
        else:
            event = Answered(state.epoch)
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
            # The new owner gets a copy, so that what it does to that is not in the ownership record.
            self.payload = None if payload is None else snapshot(payload)
        return result

    async def _admit(self, seat: Seat, handoff: Handoff) -> Any:
        """Hold a handoff to the guard of its edge. Gives its payload, as the type that the edge asks for."""
        task, source, target = self._task, seat.state.owner, handoff.target
        id = f"{task.path}.o{seat.state.epoch + 1}"
        payload = seat.guards[target].payload if target in seat.guards else None
        if (recorded := task.run.log.step(OWNER, id, task.actor_name).last(OwnerSet)) is not None:
            # It has taken place, so a newer guard is too late.
            given = recorded.transfer and recorded.transfer.input
            try:
                return given if given is None or payload is None else payload.check(given)
            except InvalidOutput as error:
                task.run.log.refuse(f"step {id} handed {target!r} an input that is now {error}")
        is_cleared = seat.cleared is not None and seat.cleared[0] == target
        if not is_cleared and not await seat.is_open(self._ctx, id, target, is_past=False):
            raise RemitError(f"{source!r} may not hand off to {target!r} now: the condition (when=) does not hold")
        if payload is None:
            if handoff.input is not None:
                raise RemitError(
                    f"{source!r} gave {target!r} an input, and that edge takes none. Declare it with Edge(input=...)."
                )
            return None
        if is_cleared and seat.cleared is not None and seat.cleared[1] is handoff.input:
            return handoff.input
        try:
            return snapshot(checked_payload(payload, handoff.input))
        except InvalidOutput as error:
            raise InvalidOutput(
                f"the input that {source!r} hands to {target!r} is {error}. Give one as Handoff(..., input=)."
            ) from error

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
