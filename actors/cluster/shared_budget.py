"""The budget of a pinned contract stays with the run that sent it, which lends it room for one model call at a time.

The contract records `RoomAsked` before a call and `RoomReturned` after it. The sending run reads these as it follows
the contract's log. It reserves and records the call as if it were its own, and replies with the room that there is.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from remit.actors.cluster.pools import Pools, RoomRequest
from remit.actors.core.budgets import Ledger, Priced, Reservation
from remit.actors.core.exceptions import OutOfBudget
from remit.actors.core.run_state import RunState
from remit.actors.core.task import Task
from remit.actors.journal.cluster_records import LOAN, RoomAsked, RoomLent, RoomReturned
from remit.actors.journal.records import MODEL_CALL, ModelCalled, ModelFailed, Record, Resumed
from remit.actors.journal.steps import Step
from remit.actors.journal.usage import Paid
from remit.protocol.budget import Budget
from remit.protocol.errors import RemitError
from remit.protocol.messages import Failure


class _BorrowedRoom(Reservation):
    __slots__ = ("loan",)
    loan: Step


class BorrowingLedger(Ledger):
    """A ledger under a pinned contract. A call that fits it must also be given room by the sending run.

    `left` is what that run had left when it sent the contract.
    """

    def __init__(
        self, budget: Budget, owner: str, above: Ledger, earlier: Sequence[Record], run: RunState, left: Budget
    ) -> None:
        super().__init__(budget, owner, above, earlier)
        self._run, self._left = run, left

    def below(self, budget: Budget, owner: str, earlier: Sequence[Record]) -> Ledger:
        return BorrowingLedger(budget, owner, self, earlier, self._run, self._left)

    def remaining(self) -> Budget:
        return super().remaining().within(self._of_sender().remaining())

    def has_left(self, tokens: int, cost: float) -> bool:
        return super().has_left(tokens, cost) and self._of_sender().has_left(tokens, cost)

    def _of_sender(self) -> Ledger:
        """What others have spent since the contract was sent is not known here."""
        own, sent = self._run.ledger, Ledger(self._left, "", None)
        sent.add(own.calls, own.tokens, own.cost)
        return sent

    async def reserve(self, call: Step, model: Priced, input_tokens: int, max_tokens: int) -> Reservation:
        run, awaited = self._run, self._run.services.parts[Pools].awaited_room
        own = await super().reserve(call, model, input_tokens, max_tokens)
        input_cost = (model.worst_cost(input_tokens, 0) or 0.0) if own.cost else 0.0
        id, per_token = f"{call.id}.b{len(run.log.stored.records)}", (own.cost - input_cost) / own.max_tokens
        held = _BorrowedRoom(own.max_tokens, own.tokens, own.cost, own.lowered_by)
        held.loan = run.log.at(id, call.actor)
        reply = awaited[run.id, id] = run.services.loop.create_future()
        try:
            held.loan.write(RoomAsked, call.id, model.name, input_tokens, input_cost, own.max_tokens, per_token)
            await run.log.flush()
            if isinstance(given := await reply, Failure):
                raise OutOfBudget(given)
        except BaseException:
            self.add(-1, 0, 0.0)
            self.settle(held, 0, 0.0)
            raise
        finally:
            del awaited[run.id, id]
        held.max_tokens, lowered_by = given
        held.lowered_by = lowered_by or held.lowered_by
        return held

    def settle(self, held: Reservation, tokens: int, cost: float) -> None:
        super().settle(held, tokens, cost)
        if isinstance(held, _BorrowedRoom):
            held.loan.write(RoomReturned, tokens, cost)


class _PriceInPool(NamedTuple):
    """Stands in for a model that only the pool has."""

    asked: RoomAsked

    @property
    def name(self) -> str:
        return self.asked.model

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float:
        return self.asked.input_cost + self.asked.cost_per_token * output_tokens


class _LentRoom:
    """`held` is set once the room has been reserved. `work` reserves it, and sends the reply."""

    held: Reservation | None = None
    work: asyncio.Task[None] | None = None
    asked: RoomAsked | None = None

    def __init__(self, call: Step) -> None:
        self.call = call


class BudgetLender:
    """The sending run's side, for one attempt at one contract. The contract is the run `inner_id`."""

    def __init__(self, task: Task, inner_id: str, pools: Pools) -> None:
        self._task, self._log, self._inner_id, self._pools = task, task.run.log, inner_id, pools
        self._open: dict[str, _LentRoom] = {}

    def hold_room_lent_earlier(self) -> None:
        """Calls in a pool go on while the sending run moves. The log has charged them; their refunds are still due."""
        lent = (record for step in self._log.steps_under(self._task.path) if (record := step.last(RoomLent)))
        for record in {record.call: record for record in lent}.values():
            call = self._call(record.call, record.actor)
            if isinstance(started := call.records[-1], ModelCalled):
                loan = self._open[record.step] = _LentRoom(call)
                loan.held = Reservation(record.max_tokens, started.tokens, started.cost, record.lowered_by)
                self._task.ledger.add(0, 0, 0.0, in_flight=1)

    def _call(self, id: str, actor: str) -> Step:
        return self._log.step(MODEL_CALL, id, actor, keyed=True)

    def see(self, record: Record) -> None:
        """Take in the next record of the contract's log, which is read from its start."""
        if isinstance(record, RoomAsked):
            self._take_request(record)
        elif isinstance(record, RoomReturned):
            self._end(record.step, record.tokens, record.cost)
        elif isinstance(record, Resumed):
            # A contract that is replayed has lost the calls that it was making. Only their input is known.
            for id, loan in list(self._open.items()):
                if loan.asked is not None:
                    self._end(id, loan.asked.input_tokens, loan.asked.input_cost)

    def count_reply(self, reply: Paid) -> None:
        """A reply has been copied. One whose loan has ended is from a further pool, and outlived its sender."""
        self._task.replies.append(reply)
        if not any(loan.call.id == reply.step for loan in self._open.values()):
            self._task.ledger.add(0, reply.input_tokens + reply.output_tokens, reply.cost or 0.0)

    def close(self) -> None:
        for loan in self._open.values():
            if loan.work is not None:
                loan.work.cancel()
            if loan.held is not None:
                self._task.ledger.settle(loan.held, loan.held.tokens, loan.held.cost)

    def _take_request(self, asked: RoomAsked) -> None:
        step = self._log.step(LOAN, asked.step, asked.actor)
        if not step.records:
            self._open[asked.step] = _LentRoom(self._call(asked.call, asked.actor))
        if (loan := self._open.get(asked.step)) is not None:
            loan.asked = asked
            loan.work = self._task.run.services.spawn(self._lend(loan, asked, step))

    def _end(self, id: str, tokens: int, cost: float) -> None:
        if (loan := self._open.pop(id, None)) is None:
            return
        if loan.work is not None:
            loan.work.cancel()
        if loan.held is not None:
            if isinstance(loan.call.records[-1], ModelCalled):
                loan.call.write(ModelFailed, tokens, cost)
            self._task.ledger.settle(loan.held, tokens, cost)

    async def _lend(self, loan: _LentRoom, asked: RoomAsked, step: Step) -> None:
        reply: object
        try:
            if loan.held is None:
                if self._task.replay_only:
                    return
                price = _PriceInPool(asked)
                loan.held = await self._task.ledger.reserve(loan.call, price, asked.input_tokens, asked.max_tokens)
                # At the most that it may use, since it goes on even if this run stops.
                loan.call.write(ModelCalled, loan.held.tokens, loan.held.cost)
                step.write(RoomLent, asked.call, loan.held.max_tokens, loan.held.lowered_by)
            reply = [loan.held.max_tokens, loan.held.lowered_by]
        except OutOfBudget as error:
            reply = error.failure
        await self._log.flush()
        try:
            await self._pools.router.deliver(self._inner_id, RoomRequest(asked.step, reply))
        except RemitError as error:
            self._task.run.abort(error)
