"""The budget of a pinned contract stays with the outer run, which lends it room for one model call at a time.

The contract records `borrow` before a call and `repaid` after it. The outer run reserves the room as for a call of its
own, records `loan`, and replies with an `allowance`. What a call used is charged when its record is copied.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from remit.actors.core.budgets import Ledger, add
from remit.actors.core.exceptions import OutOfBudget
from remit.actors.core.run_state import Execution
from remit.actors.core.task import Task
from remit.actors.journal.store import Record
from remit.actors.models.base import Model
from remit.protocol.budget import Budget
from remit.protocol.errors import RemitError
from remit.protocol.messages import Failure

if TYPE_CHECKING:
    from remit.actors.cluster.node import Node

_REPAY: ContextVar[Callable[[], object]] = ContextVar("remit_repay")


class Loans:
    """What one node's runs wait to borrow, and what they had lent when they were interrupted."""

    def __init__(self) -> None:
        self.asked: dict[tuple[str, str], asyncio.Future[Any]] = {}
        self.carried: WeakKeyDictionary[Execution, dict[str, list[Record]]] = WeakKeyDictionary()

    def observe(self, run: Execution, record: Record) -> None:
        if record.kind == "allowance":
            if (asked := self.asked.get((run.id, record.value[0]))) and not asked.done():
                asked.set_result(record.value[1])
        elif record.kind == "resumed":
            self._carry_over(run)
        elif record.kind == "finished" and run in self.carried:
            for loan in self.carried[run].pop(record.step, ()):
                _release(run.ledger, loan)

    def _carry_over(self, run: Execution) -> None:
        """Calls in a pool go on while the outer run moves, so their room is held before any branch is replayed."""
        carried = self.carried[run] = {}
        for (kind, step), loan in run.past.items():
            path = step.rpartition(".")[0]
            if kind == "loan" and ("repaid", step) not in run.past and ("finished", path) not in run.past:
                carried.setdefault(path, []).append(loan)
                add([run.ledger], 1, loan.value[0], loan.value[1], holds=1)


class Borrower(Ledger):
    """A ledger under a pinned contract. A call that fits it must also be given room by the outer run."""

    run: Execution

    def __init__(self, budget: Budget, owner: str, parent: Ledger) -> None:
        super().__init__(budget, owner, parent)
        if isinstance(parent, Borrower):
            self.run = parent.run

    def remaining(self) -> Budget:
        """What others have spent since the contract was sent is not known here."""
        order, own = cast(Any, self.run.submission.order), self.run.ledger
        add([sent := Ledger(order["left"], "")], own.calls, own.tokens, own.cost)
        return super().remaining().within(sent.remaining())

    async def reserve(self, model: Model, input_tokens: int, max_tokens: int) -> tuple[int, float, str]:
        run, asked = self.run, cast("Node", self.run.runtime).loans.asked
        wanted, cost, lowered_by = await super().reserve(model, input_tokens, max_tokens)
        step = f"{cast(Any, run.submission.order)['contract'].task_id}.b{len(run.log.records)}"
        least = (model.worst_cost(input_tokens, 0) or 0.0) if cost else 0.0
        reply = asked[run.id, step] = run.runtime.loop.create_future()
        _REPAY.set(lambda: run.write("repaid", step, "", None))
        try:
            run.write("borrow", step, "", [model.name, least, (cost - least) / wanted, input_tokens, wanted])
            await run.flush()
            if isinstance(allowed := await reply, Failure):
                raise OutOfBudget(allowed)
        except BaseException:
            add(self.chain, -1, 0, 0.0)
            self.settle(-input_tokens - wanted, -cost)
            raise
        finally:
            del asked[run.id, step]
        add(self.chain, 0, allowed[0] - wanted, 0.0)
        return allowed[0], cost, allowed[1] or lowered_by

    def settle(self, tokens: int, cost: float) -> None:
        super().settle(tokens, cost)
        _REPAY.get()()


class _Quote(NamedTuple):
    """Stands in for a model that only the pool has."""

    name: str
    input_cost: float
    cost_per_token: float

    def worst_cost(self, input_tokens: int, max_tokens: int) -> float:
        return self.input_cost + self.cost_per_token * max_tokens


class Lender:
    """The outer run's side, for one attempt at one contract. Each open loan is an asyncio task."""

    def __init__(self, task: Task, inner_id: str) -> None:
        self._task, self._run, self._inner_id = task, task.run, inner_id
        self._node = cast("Node", task.run.runtime)
        self._open: dict[str, asyncio.Task[None]] = {}
        self._borrowed: set[str] = set()
        for loan in self._node.loans.carried.get(task.run, {}).pop(task.path, ()):
            self._adopt(loan)

    def see(self, record: Record) -> None:
        """Take in the next record of the contract's log."""
        if record.kind == "borrow":
            self._borrowed.add(record.step)
            if ("loan", record.step) not in self._run.past:
                self._open[record.step] = self._node.spawn(self._lend(record.step, *record.value))
        elif record.kind in ("repaid", "resumed"):
            # A contract that is replayed has lost the calls that it was making.
            for step in [record.step] if record.kind == "repaid" else list(self._borrowed):
                self._borrowed.discard(step)
                if (holding := self._open.pop(step, None)) is not None:
                    holding.cancel()
                    self._run.write("repaid", step, self._task.actor.name, None)

    def close(self) -> None:
        for holding in self._open.values():
            holding.cancel()

    def _adopt(self, loan: Record) -> None:
        add(self._task.ledger.chain[:-1], 1, loan.value[0], loan.value[1], holds=1)
        holding = self._open[loan.step] = self._node.spawn(self._reply(loan.step, loan.value[2]))
        holding.add_done_callback(lambda _: _release(self._task.ledger, loan))

    async def _lend(self, step: str, name: str, least: float, each: float, input_tokens: int, wanted: int) -> None:
        ledger, model = self._task.ledger, cast(Model, _Quote(name, least, each))
        try:
            max_tokens, cost, lowered_by = await ledger.reserve(model, input_tokens, wanted)
        except OutOfBudget as error:
            return await self._reply(step, error.failure)
        try:
            if not self._task.cut:
                allowed = [max_tokens, lowered_by]
                self._run.write("loan", step, self._task.actor.name, [input_tokens + max_tokens, cost, allowed])
                await self._reply(step, allowed)
        finally:
            add(ledger.chain, -1, 0, 0.0)
            ledger.settle(-input_tokens - max_tokens, -cost)

    async def _reply(self, step: str, allowed: Any) -> None:
        """Ends only by being cancelled, when the loan is repaid."""
        await self._run.flush()
        try:
            await self._node.engine.route(self._inner_id, "allowance", [step, allowed])
        except RemitError as error:
            self._run.give_up(error)
        # The client may swallow a cancellation that comes together with a reply.
        if not cast("asyncio.Task[None]", asyncio.current_task()).cancelling():
            await asyncio.Event().wait()


def _release(ledger: Ledger, loan: Record) -> None:
    add(ledger.chain, -1, 0, 0.0)
    Ledger.settle(ledger, -loan.value[0], -loan.value[1])
