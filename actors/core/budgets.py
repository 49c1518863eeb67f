"""Budgets at work. A model call reserves room in every budget above it before it starts, and settles after.

A call that was started counts, however it ended. A ledger begins with what the log says was spent under its task, so
nothing is forgotten across a wait or a crash.
"""

from __future__ import annotations

import asyncio
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Protocol

from remit.actors.core.exceptions import OutOfBudget
from remit.actors.journal.records import BudgetGiven, ModelCalled, ModelFailed, Record
from remit.actors.journal.steps import Step
from remit.actors.journal.usage import Paid
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError
from remit.protocol.messages import Failure


class Priced(Protocol):
    """What a budget needs to know of a model."""

    @property
    def name(self) -> str: ...

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float | None: ...


class Reservation:
    """The room that is held for a model call. `lowered_by` is the task whose budget lowered `max_tokens`."""

    __slots__ = ("cost", "lowered_by", "max_tokens", "tokens")

    def __init__(self, max_tokens: int, tokens: int, cost: float, lowered_by: str) -> None:
        self.max_tokens, self.lowered_by = max_tokens, lowered_by
        self.tokens, self.cost = tokens, cost


class Ledger:
    """What the task `owner` and all below it have spent or reserved. `above` is the ledger of the next budget up."""

    __slots__ = (
        "_most_calls",
        "_queue",
        "_refunded",
        "above",
        "budget",
        "calls",
        "cost",
        "in_flight",
        "is_metered",
        "owner",
        "tokens",
    )

    def __init__(self, budget: Budget, owner: str, above: Ledger | None, earlier: Sequence[Record] = ()) -> None:
        self.budget, self.owner, self.above = budget, owner, above
        self.is_metered: bool = budget.tokens is not None or budget.cost is not None or bool(above and above.is_metered)
        self.calls, self.tokens, self.cost = spent_in(earlier) if earlier else (0, 0, 0.0)
        self._most_calls = sys.maxsize if budget.model_calls is None else budget.model_calls
        self.in_flight = 0
        self._queue: asyncio.Lock | None = None
        self._refunded: asyncio.Event | None = None

    def below(self, budget: Budget, owner: str, earlier: Sequence[Record]) -> Ledger:
        """The ledger of a task under this one that has a budget of its own."""
        return Ledger(budget, owner, self, earlier)

    def chain(self) -> Iterator[Ledger]:
        """This ledger, then those above it."""
        ledger: Ledger | None = self
        while ledger is not None:
            yield ledger
            ledger = ledger.above

    def remaining(self) -> Budget:
        return reduce(Budget.within, (less(each.budget, each.calls, each.tokens, each.cost) for each in self.chain()))

    def has_left(self, tokens: int, cost: float) -> bool:
        """Whether this much fits beside what is spent or held."""
        most_tokens, most_cost = self.budget.tokens, self.budget.cost
        if most_tokens is not None and tokens > most_tokens - self.tokens and tokens > 0:
            return False
        if most_cost is not None and cost > most_cost - self.cost and cost > 0:
            return False
        return self.above is None or self.above.has_left(tokens, cost)

    async def wait_for_refunds(self, is_enough: Callable[[], bool]) -> None:
        """Return once there is enough, or no call is in flight that could give tokens or money back."""
        *_, outermost = chain = list(self.chain())
        refunded = outermost._refunded = outermost._refunded or asyncio.Event()
        while any(ledger.is_metered and ledger.in_flight for ledger in chain) and not is_enough():
            refunded.clear()
            await refunded.wait()

    async def reserve(self, call: Step, model: Priced, input_tokens: int, max_tokens: int) -> Reservation:
        """Hold room for one call, with a lower `max_tokens` if need be. Raises `OutOfBudget` if there is none."""
        lowered_by = ""
        ledger: Ledger | None = self
        while ledger is not None:
            may_lack_room = ledger.is_metered or ledger.calls >= ledger._most_calls
            if may_lack_room and ledger._room(model, input_tokens, max_tokens) < max_tokens:
                max_tokens, lowered_by = await ledger._wait_for_room(self, model, input_tokens, max_tokens)
                break
            ledger = ledger.above
        cost = (model.worst_cost(input_tokens, max_tokens) or 0.0) if self.is_metered else 0.0
        # Every model call passes here and through `settle`, so both spare themselves the call of `add`.
        tokens, ledger = input_tokens + max_tokens, self
        while ledger is not None:
            ledger.calls += 1
            ledger.tokens += tokens
            ledger.cost += cost
            ledger.in_flight += 1
            ledger = ledger.above
        return Reservation(max_tokens, tokens, cost, lowered_by)

    def settle(self, held: Reservation, tokens: int, cost: float) -> None:
        """The call has ended, and used this much. The rest of what was held is refunded."""
        tokens, cost = tokens - held.tokens, cost - held.cost
        ledger: Ledger | None = self
        while ledger is not None:
            ledger.tokens += tokens
            ledger.cost += cost
            ledger.in_flight -= 1
            if ledger._refunded is not None:
                ledger._refunded.set()
            ledger = ledger.above

    def add(self, calls: int, tokens: int, cost: float, in_flight: int = 0) -> None:
        """Count what was not reserved here, in this ledger and those above it."""
        for ledger in self.chain():
            ledger.calls += calls
            ledger.tokens += tokens
            ledger.cost += cost
            ledger.in_flight += in_flight

    async def _wait_for_room(self, caller: Ledger, model: Priced, input_tokens: int, wanted: int) -> tuple[int, str]:
        """Calls in flight hold more than they will use. So a call that does not fit waits for their refunds first."""
        *_, outermost = chain = list(caller.chain())
        refunded = outermost._refunded = outermost._refunded or asyncio.Event()
        # One waiter looks at a time, or each refund would wake them all.
        self._queue = self._queue or asyncio.Lock()
        async with self._queue:
            while True:
                rooms = [(ledger._room(model, input_tokens, wanted), ledger) for ledger in chain]
                if not any(room < wanted and ledger.in_flight for room, ledger in rooms):
                    break
                refunded.clear()
                await refunded.wait()
        # Of several that are spent, the outermost is named, since that one ends the most.
        room, tightest = min(reversed(rooms), key=lambda pair: max(0, pair[0]))
        if room <= 0:
            raise out_of_budget(tightest.owner, tightest._why_no_room(input_tokens))
        return room, tightest.owner if room < wanted else ""

    def _why_no_room(self, input_tokens: int) -> str:
        limits = self.budget.model_dump(exclude_none=True, exclude={"seconds"})
        return (
            f"the budget ({', '.join(f'{name}={limit}' for name, limit in limits.items())}) has no room for "
            f"another model call, after {self.calls} calls, {self.tokens} tokens and ${self.cost:.4f}. "
            + (f"Its input could be up to {input_tokens} tokens. " if self.is_metered else "")
            + "Raise it with budget=Budget(...)."
        )

    def _room(self, model: Priced, input_tokens: int, wanted: int) -> int:
        """How many of the `wanted` output tokens fit."""
        if self.calls >= self._most_calls:
            return 0
        if not self.is_metered:
            return wanted
        budget = self.budget
        if budget.tokens is not None:
            wanted = min(wanted, budget.tokens - self.tokens - input_tokens)
        if budget.cost is None or wanted <= 0:
            return wanted
        if (worst := model.worst_cost(input_tokens, wanted)) is None:
            raise DefinitionError(f"model {model.name!r} has no known price, so Budget(cost=) cannot hold. Cap tokens.")
        if worst <= (left := budget.cost - self.cost):
            return wanted
        return bisect_right(range(1, wanted), left, key=lambda output: model.worst_cost(input_tokens, output) or 0.0)


def less(budget: Budget, calls: int, tokens: int, cost: float) -> Budget:
    """What is left of its calls, tokens and money once this much is spent."""
    spent = {"model_calls": calls, "tokens": tokens, "cost": cost}
    limits = {name: limit for name in spent if (limit := getattr(budget, name)) is not None}
    return Budget(**{name: max(0, limit - spent[name]) for name, limit in limits.items()})


def spent_in(records: Sequence[Record]) -> tuple[int, int, float]:
    """The calls, tokens and dollars in these records of model calls. A call with no end costs what its start says."""
    calls, tokens, cost = 0, 0, 0.0
    started: dict[str, ModelCalled] = {}
    for record in records:
        if type(record) is ModelCalled:
            started[record.step] = record
            calls, tokens, cost = calls + 1, tokens + record.tokens, cost + record.cost
            continue
        if type(record) is BudgetGiven:
            given = record.budget
            calls, tokens, cost = (
                calls + (given.model_calls or 0),
                tokens + (given.tokens or 0),
                cost + (given.cost or 0),
            )
        elif (start := started.pop(record.step, None)) is not None:
            tokens, cost = tokens - start.tokens, cost - start.cost
        if type(record) is ModelFailed:
            tokens, cost = tokens + record.tokens, cost + record.cost
        elif isinstance(record, Paid):
            tokens, cost = tokens + record.input_tokens + record.output_tokens, cost + (record.cost or 0.0)
    return calls, tokens, cost


def out_of_budget(owner: str, problem: str, partial: str = "") -> OutOfBudget:
    return OutOfBudget(Failure(kind="budget", message=problem, budget_of=owner, partial=partial))
