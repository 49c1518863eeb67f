"""Invariants 6 and 10 under random hooks, with principals who choose the same ids and try each other's questions."""

import asyncio
import random
import re
from contextlib import suppress

import pytest

from remit import Agent, AlreadyAnswered, Blocked, Busy, Conflict, NotFound, ReplayError, Revise, tool
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Chain, Parallel, Peers
from tests.durability.helpers import ticks
from tests.policy.helpers import hook

PRINCIPALS = ("acme", "bolt", None)
SEAMS = ("before_contract", "after_contract", "before_model", "after_model", "before_tool", "after_tool")
DEEDS = ("pass", "pass", "step", "delegate", "ask", "replace", "block", "revise")
SEEDS = {"memory": range(60), "sqlite": range(60, 75)}


def secrets_in(value):
    return set(re.findall(r"secret-(\w+)", repr(value)))


class Town:
    """Each tool call and hook question is for one call, which `shown` and `answered` know by its key."""

    def __init__(self, seed):
        self.random, self.seed = random.Random(seed), seed
        self.paid, self.answered, self.seen = {}, {}, []
        self.checker = Agent("checker", model=FunctionModel(lambda request: "Fine."))

    def root(self):
        shape = random.Random(self.seed)

        @tool(approval=lambda call: call.arguments["cents"] > self.limit)
        async def pay(cents: int, ctx) -> str:
            assert ctx.key not in self.paid, "invariant 8"
            self.paid[ctx.key] = cents
            self.seen.append((ctx.principal, ctx.deps))
            return f"paid {cents}"

        agents = [Agent(name, tools=[pay], model=FunctionModel(self._reply)) for name in "ab"]
        return shape.choice([Chain, Parallel, Peers])("town", agents, hooks=self.hooks())

    def hooks(self):
        pick = self.random.choice
        return [hook(**{(seam := pick(SEAMS)): self._method(seam, pick(DEEDS))}) for _ in range(pick([0, 1, 2]))]

    def _method(self, seam, deed):
        async def method(ctx, shown, *more):
            self.seen.append((ctx.principal, [getattr(shown, "messages", shown), *more]))
            await ticks(self.random.randrange(3))
            if deed == "step":
                await ctx.step(lambda: None, idempotent=True, name="note")
            elif deed == "delegate":
                await ctx.delegate(self.checker, "Check.")
            elif deed == "ask" and seam == "before_tool" and not (await ctx.ask("Allow?", kind="review")).approve:
                raise Blocked("Denied.")
            elif deed == "replace" and seam == "before_tool":
                return ToolCall("pay", {"cents": self.random.randrange(1_000)}) if shown.name == "pay" else None
            elif deed in ("block", "revise") and self.random.random() < 0.15:
                raise (Blocked if deed == "block" else Revise)("No.")
            return None

        return method

    async def _reply(self, request):
        assert len(secrets_in(request.messages)) <= 1, "invariant 6"
        await ticks(self.random.randrange(3))
        if request.messages[-1]["content"][-1]["type"] == "tool_result":
            return f"Done for secret-{min(secrets_in(request.messages))}"
        return ToolCall("pay", {"cents": self.random.randrange(1_000)})

    async def deploy(self, site):
        self.limit = self.random.choice([0, 500, 1_000])
        options = {"hooks": self.hooks(), "max_warm_runs": self.random.choice([0, 100])}
        self.system = await site.deploy(self.root(), deps=lambda principal: f"secret-{principal}", **options)

    async def act(self, principal):
        view, pick = self.system.as_principal(principal), self.random.choice
        with suppress(Conflict, NotFound, Busy, AlreadyAnswered, ReplayError):
            runs = await self.system.journal.runs(status="waiting")
            if runs and self.random.random() < 0.7:
                outcome = await self.system.journal.outcome(pick(runs).id)
                result = outcome and outcome.waiting and await self._answer(view, pick(outcome.waiting), outcome)
            else:
                ids = {"run_id": f"r{self.random.randrange(12)}", "conversation": pick([None, "c0", "c1", "c2"])}
                result = await view.run(f"secret-{principal}", **ids)
            self.seen.append((principal, result))

    async def _answer(self, view, question, outcome):
        approve = self.random.random() < 0.6
        edit = {"cents": 1} if approve and question.kind == "approval" and self.random.random() < 0.3 else None
        run = await view.start_answer(question.id, approve=approve, arguments=edit)
        assert outcome.principal == view.principal, "invariant 6"
        self.answered[question.id] = approve, edit, question
        return await run


@pytest.mark.parametrize(("store", "seed"), [(store, seed) for store, seeds in SEEDS.items() for seed in seeds])
async def test_nothing_crosses_principals_and_answers_bind(site, seed):
    town = Town(seed)
    for _ in range(3):
        await town.deploy(site)
        for _ in range(8):
            await asyncio.gather(*map(town.act, PRINCIPALS))

    assert town.seen
    for principal, seen in town.seen:
        assert secrets_in(seen) <= {str(principal)}, "invariant 6"
    for id, (approve, edit, question) in town.answered.items():
        call = re.match(r"[^:]+:[\d.]+\d", id)[0]
        if not approve:
            assert call not in town.paid, "invariant 10"
        elif question.kind == "approval" and edit is None:
            assert town.paid.get(call) in (None, question.arguments["cents"]), "invariant 10"
