"""Budgets at work. A model call reserves against every ancestor's budget before it starts, and settles after."""

from __future__ import annotations

import asyncio
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from remit.actors.core.exceptions import OutOfBudget
from remit.actors.journal.store import Record
from remit.actors.models.base import Model
from remit.protocol.budget import Budget, Usage
from remit.protocol.errors import DefinitionError
from remit.protocol.messages import Failure


class Ledger:
    """What the task `owner` and its subtree have spent or reserved. `chain` is this ledger and its ancestors."""

    __slots__ = ("above", "budget", "calls", "cost", "holds", "metered", "owner", "refund", "tokens", "turnstile")

    def __init__(self, budget: Budget, owner: str, parent: Ledger | None = None) -> None:
        self.budget, self.owner = budget, owner
        self.above: tuple[Ledger, ...] = parent.chain if parent else ()
        self.metered: bool = budget.tokens is not None or budget.cost is not None or bool(parent and parent.metered)
        self.calls = self.tokens = self.holds = 0
        self.cost = 0.0
        self.turnstile: asyncio.Lock | None = None
        self.refund: asyncio.Event | None = None

    @property
    def chain(self) -> tuple[Ledger, ...]:
        return (self, *self.above)

    def remaining(self) -> Budget:
        left = Budget()
        for ledger in self.chain:
            spent = {"model_calls": ledger.calls, "tokens": ledger.tokens, "cost": ledger.cost}
            limits = {name: limit for name in spent if (limit := getattr(ledger.budget, name)) is not None}
            left = left.within(Budget(**{name: max(0, limit - spent[name]) for name, limit in limits.items()}))
        return left

    async def reserve(self, model: Model, input_tokens: int, max_tokens: int) -> tuple[int, float, str]:
        """Hold room for one call. Gives the `max_tokens` that fit, the money held, and whose budget lowered them."""
        lowered_by = ""
        for ledger in (chain := self.chain):
            if ledger._room(model, input_tokens, max_tokens) < max_tokens:
                max_tokens, lowered_by = await ledger._wait_for_room(chain, model, input_tokens, max_tokens)
                break
        cost = (model.worst_cost(input_tokens, max_tokens) or 0.0) if self.metered else 0.0
        add(chain, 1, input_tokens + max_tokens, cost, holds=1)
        return max_tokens, cost, lowered_by

    def settle(self, tokens: int, cost: float) -> None:
        """End a reservation, changing the amounts by the difference between what was used and what was held."""
        add(chain := self.chain, 0, tokens, cost, holds=-1)
        if refund := chain[-1].refund:
            refund.set()

    async def _wait_for_room(
        self, chain: tuple[Ledger, ...], model: Model, input_tokens: int, wanted: int
    ) -> tuple[int, str]:
        # Calls in flight hold more than they will use, so a call that does not fit waits for them before it is cut
        # short or refused. The turnstile lets one waiter look at a time, or each refund would wake them all.
        self.turnstile = self.turnstile or asyncio.Lock()
        refund = chain[-1].refund = chain[-1].refund or asyncio.Event()
        async with self.turnstile:
            while True:
                rooms = [(ledger._room(model, input_tokens, wanted), ledger) for ledger in chain]
                if not any(room < wanted and ledger.holds for room, ledger in rooms):
                    break
                refund.clear()
                await refund.wait()
        # Of several that are spent, the outermost is named, since that one ends the most.
        room, tightest = min(reversed(rooms), key=lambda pair: max(0, pair[0]))
        if room <= 0:
            limits = tightest.budget.model_dump(exclude_none=True, exclude={"seconds"})
            problem = (
                f"the budget ({', '.join(f'{name}={limit}' for name, limit in limits.items())}) has no room for "
                f"another model call, after {tightest.calls} calls, {tightest.tokens} tokens and ${tightest.cost:.4f}. "
                + (f"Its input could be up to {input_tokens} tokens. " if tightest.metered else "")
                + "Raise it with budget=Budget(...)."
            )
            raise out_of_budget(tightest.owner, problem)
        return room, tightest.owner if room < wanted else ""

    def _room(self, model: Model, input_tokens: int, wanted: int) -> int:
        """How many of the `wanted` output tokens fit."""
        budget = self.budget
        if budget.model_calls is not None and self.calls >= budget.model_calls:
            return 0
        if budget.tokens is not None:
            wanted = min(wanted, budget.tokens - self.tokens - input_tokens)
        if budget.cost is None or wanted <= 0:
            return wanted
        if (worst := model.worst_cost(input_tokens, wanted)) is None:
            raise DefinitionError(f"model {model.name!r} has no known price, so Budget(cost=) cannot hold. Cap tokens.")
        if worst <= (left := budget.cost - self.cost):
            return wanted
        return bisect_right(range(1, wanted), left, key=lambda output: model.worst_cost(input_tokens, output) or 0.0)


def out_of_budget(owner: str, problem: str) -> OutOfBudget:
    return OutOfBudget(Failure(kind="budget", message=problem, budget_of=owner))


def add(ledgers: Iterable[Ledger], calls: int, tokens: int, cost: float, holds: int = 0) -> None:
    for ledger in ledgers:
        ledger.calls += calls
        ledger.tokens += tokens
        ledger.cost += cost
        ledger.holds += holds


def usage_of(calls: Iterable[Record]) -> Usage:
    """The sum of `model` records, whole and by actor."""
    by_actor: dict[str, list[Record]] = {}
    for call in (calls := list(calls)):
        by_actor.setdefault(call.actor, []).append(call)
    fields = _sum(calls)
    fields["by_actor"] = {actor: Usage.of(_sum(own)) for actor, own in by_actor.items()}
    return Usage.of(fields)


def _sum(calls: list[Record]) -> dict[str, Any]:
    read = written = from_cache = to_cache = unpriced = 0
    cost = 0.0
    for call in calls:
        value = call.value
        read, written, from_cache, to_cache = (
            read + value[3],
            written + value[4],
            from_cache + value[5],
            to_cache + value[6],
        )
        cost, unpriced = cost + (value[7] or 0.0), unpriced + (value[7] is None)
    return {
        "model_calls": len(calls),
        "input_tokens": read,
        "output_tokens": written,
        "cache_read_tokens": from_cache,
        "cache_write_tokens": to_cache,
        "cost": cost,
        "unpriced_calls": unpriced,
    }
