"""A user's program, for mypy alone. Each planted slip is marked with the error's code. All else is correct use."""

import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Unpack, assert_type

from pydantic import BaseModel, Field

from remit import (
    Agent,
    Budget,
    Cluster,
    Context,
    Contract,
    Definition,
    Handoff,
    McpServer,
    Options,
    Outcome,
    Run,
    Settings,
    Supervision,
    System,
    Tool,
    Worker,
    Workflow,
    ask_human,
    tool,
    workflow,
)
from remit.topologies import (
    Chain,
    EvaluatorOptimizer,
    ExecutorReviewer,
    Maker,
    Map,
    Orchestrator,
    Parallel,
    Peers,
    PlannerExecutor,
    Router,
)


class Invoice(BaseModel):
    cents: int


@dataclass
class Shop:
    name: str


SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}}


# Tools


@tool
def price(item: str, count: int = 1) -> int:
    return len(item) * count


@tool(approval=True, reads=["orders"], timeout=5)
async def refund(order_id: str, ctx: Context[Shop]) -> str:
    assert_type(ctx.deps, Shop)
    print(ctx.deps.nmae)  # slip: attr-defined
    return order_id


def plain(ctx: Context) -> None:
    assert_type(ctx.deps, Any)


assert_type(price("tea", count=2), int)
assert_type(tool(time.time, name="now")(), float)
tools: list[Tool] = [price, refund, ask_human]
price(3)  # slip: arg-type
price("tea", cuont=2)  # slip: call-arg
price("tea").upper()  # slip: attr-defined
tool(plain, aproval=True)  # slip: call-overload
tool(plain, writes="orders")  # slip: call-overload


# Definitions

writer = Agent("writer", "Write.", tools=[price, refund, plain], max_turns=3, budget=Budget(cost=1), fallback="opus")
biller = Agent("biller", output=Invoice, settings=Settings(effort="low"), agents=[writer])
counter = Worker("counter", lambda contract: len(contract.goal), output=int)
assert_type(writer, Agent[str])
assert_type(biller, Agent[Invoice])
assert_type(biller.replace(max_turns=1), Agent[Invoice])
assert_type(counter, Worker[int])
team = [writer, biller, counter]


def inferred() -> None:
    """Each is assigned first, since an expected type would steer the inference that is under test."""
    nothing = Agent("a", output=None)
    assert_type(nothing, Agent[str])
    many = Agent("a", output=list[Invoice])
    assert_type(many, Agent[list[Invoice]])
    word = Agent("a", output=Literal["yes", "no"])
    assert_type(word, Agent[Literal["yes", "no"]])
    maybe = Agent("a", output=Invoice | None)
    assert_type(maybe, Agent[Invoice | None])
    bounded = Agent("a", output=Annotated[int, Field(ge=0)])
    assert_type(bounded, Agent[int])
    by_schema = Agent("a", output=SCHEMA)
    assert_type(by_schema, Agent[Any])
    inline = Agent("a", output={"type": "string"})
    assert_type(inline, Agent[Any])
    untyped = Worker("w", str)
    assert_type(untyped, Worker[Any])
    either = Worker("w", str, output=Invoice | int)
    assert_type(either, Worker[Invoice | Any])
    loose = Chain("c", [writer, biller, counter])
    assert_type(loose, Chain[Any])
    chain = Chain("c", team, output=Invoice)
    assert_type(chain, Chain[Invoice])
    mapped = Map("m", biller, max_parallel=2, on_failure="collect", output=list[Invoice])
    assert_type(mapped, Map[list[Invoice]])
    named = Workflow("w", output=Invoice, retries=1, writer=writer, helpers=team, by_name={"b": biller})
    assert_type(named, Workflow[Invoice])
    for topology in (
        Parallel("t", [writer, biller], lambda outcomes: outcomes[0].output, output=int),
        Router("t", [writer, biller], default="writer", min_confidence=1, output=int),
        Peers("t", [writer, biller], allowed_handoffs={"writer": ["biller"]}, output=int),
        Orchestrator("t", team, plan_iterations=-1, output=int),
        PlannerExecutor("t", team, output=int),
        EvaluatorOptimizer("t", writer, biller, output=int),
        ExecutorReviewer("t", writer, biller, gate="human", output=int),
        Maker("t", counter, match_strategy="normalized", output=int),
    ):
        assert_type(System(topology).run_sync("Go.").output, int)


Agent("a", max_turn=3)  # slip: call-overload
Agent("a", max_turns="3")  # slip: call-overload
Agent("a", history_source="parent")  # slip: call-overload
Agent("a", output=Invoice(cents=1))  # slip: call-overload
Worker("w", str, retries="2")  # slip: arg-type
Chain("c", ["writer"])  # slip: list-item
Map("m", writer, max_paralel=2)  # slip: call-arg
Map("m", writer, on_failure="colect")  # slip: arg-type
Maker("m", writer, match_strategy="normalised")  # slip: arg-type
Workflow("w", retries="2")  # slip: call-overload
Workflow("w", retrys=2)  # slip: call-overload
McpServer("s", url="http://x.example", transport="ws")  # slip: arg-type
Settings(effort="hard")  # slip: arg-type
Supervision(max_restarts=1.5)  # slip: arg-type
Cluster("nats://x.example", lease="5")  # slip: arg-type
System(writer, jornal="runs.db")  # slip: call-arg
wrong: Agent[Invoice] = writer  # slip: assignment


class Draft(Workflow[Invoice]):
    def __init__(self, name: str, rounds: int, **options: Unpack[Options[Invoice]]) -> None:
        super().__init__(name, [biller], **options)

    async def handle(self, ctx: Context[Shop], contract: Contract) -> Invoice:
        return await ctx.delegate(biller, ctx.deps.name)


class Bare(Workflow):
    async def handle(self, ctx: Context, contract: Contract) -> str:
        return await ctx.delegate(writer, contract.goal)


class Mine(Agent):
    def __init__(self, name: str, **options: Unpack[Options]) -> None:
        super().__init__(name, "Be brief.", max_turns=3, **options)


class Inherited(Agent):
    pass


subclassed: list[Definition] = [Bare("b", helper=writer), Mine("m"), Inherited("i"), Inherited("i", output=int)]


# Workflows


def total(cents: int, tax: float = 0.2) -> float:
    return cents * (1 + tax)


async def fetch(order_id: str) -> Invoice:
    return Invoice(cents=len(order_id))


def sync_or_async() -> int | Awaitable[int]:
    return 1


@workflow
async def simple(ctx: Context, contract: Contract) -> int:
    return len(contract.goal)


@workflow(members=team, retries=1)
async def billing(ctx: Context[Shop], contract: Contract) -> Invoice | Handoff:
    invoice = await ctx.delegate(biller, "Bill.", timeout=5)
    assert_type(invoice, Invoice)
    demanded = await ctx.delegate(writer, "Bill.", returns=list[Invoice])
    assert_type(demanded, list[Invoice])
    word = await ctx.delegate("writer", "Well?", returns=Literal["yes", "no"])
    assert_type(word, Literal["yes", "no"])
    by_name = await ctx.delegate("writer", "Write.")
    assert_type(by_name, Any)
    by_schema = await ctx.delegate(writer, "Bill.", returns=SCHEMA)
    assert_type(by_schema, Any)
    passed_on = await ctx.delegate(writer, "Bill.", returns=ctx.returns)
    assert_type(passed_on, Any)
    tried = await ctx.attempt(counter, "Count.")
    assert_type(tried, Outcome[int])
    print((await ctx.delegate(biller, "Bill.")).cent)  # slip: attr-defined
    print((await ctx.delegate(writer, "Count.", returns=int)).upper())  # slip: attr-defined
    print((await ctx.attempt(writer, "Bill.", returns=Invoice)).output.total)  # slip: attr-defined
    await ctx.delegate(writer, "Write.", timout=5)  # slip: call-overload
    await ctx.delegate(price, "Write.")  # slip: call-overload

    assert_type(await ctx.step(total, 100), float)
    assert_type(await ctx.step(total, 100, 0.1, idempotent=True, name="total"), float)
    assert_type(await ctx.step(fetch, "A-1"), Invoice)
    assert_type(await ctx.step(lambda: fetch("A-1")), Invoice)
    assert_type(await ctx.step(partial(total, tax=0), 100), float)
    assert_type(await ctx.step(price, "tea"), int)
    assert_type(await ctx.call(fetch, "A-1"), Invoice)
    either = await ctx.step(sync_or_async)
    assert_type(either, int)
    assert_type(ctx.record(time.time()), float)
    await ctx.step(total, "100")  # slip: arg-type
    await ctx.step(fetch, 1)  # slip: arg-type
    print((await ctx.step(fetch, "A-1")).cent)  # slip: attr-defined
    ctx.record(time.time()).upper()  # slip: attr-defined

    texts = await ctx.gather((ctx.delegate(writer, title) for title in "ab"), limit=2)
    assert_type(texts, list[str])
    starred = await ctx.gather(*[ctx.delegate(writer, title) for title in "ab"])
    print(", ".join(starred))
    text, bill = await ctx.gather(ctx.delegate(writer, "Write."), ctx.delegate(biller, "Bill."))
    assert_type(text, str)
    assert_type(bill, Invoice)
    both: list[str] = await ctx.gather(ctx.delegate(writer, "One."), ctx.delegate(writer, "Two."))
    print(", ".join(both))
    print(texts[0].cents)  # slip: attr-defined
    await ctx.gather(fetch, fetch)  # slip: call-overload
    return invoice if text else Handoff("writer")


@workflow(output=Invoice)
async def parsed(ctx: Context, contract: Contract) -> str:
    return '{"cents": 1}'


assert_type(simple, Workflow[int])
assert_type(billing, Workflow[Invoice])
assert_type(parsed, Workflow[Invoice])
workflow(retrys=1)  # slip: call-overload
workflow(total)  # slip: arg-type


# Systems


async def main() -> None:
    async with System(biller, writer, journal="runs.db", deps=lambda principal: Shop("acme")) as system:
        assert_type(system, System[Invoice])
        outcome = await system.run("Bill.", conversation="c")
        assert_type(outcome, Outcome[Invoice])
        assert_type(outcome.output, Invoice)
        run = system.start("Bill.")
        assert_type(run, Run[Invoice])
        assert_type(await run, Outcome[Invoice])
        assert_type(await system.resume("r"), Outcome[Invoice])
        assert_type(await system.answer("r:0", approve=True), Outcome[Invoice])
        other = await system.run("Write.", to=writer)
        assert_type(other, Outcome[str])
        by_name = await system.run("Write.", to="writer")
        assert_type(by_name, Outcome[Any])
        print(outcome.output.cent)  # slip: attr-defined
        print((await system.start("Write.", to=writer)).output.cents)  # slip: attr-defined
        await system.run("Bill.", convesation="c")  # slip: call-overload
        await system.answer("r:0", approve="yes")  # slip: arg-type
        bare(biller, system, run, outcome, team)


def blocking() -> int:
    with System(Draft("draft", rounds=2)) as system:
        assert_type(system.wait(system.resume("r")).output, Invoice)
        assert_type(system.run_sync("Bill.").output, Invoice)
    return System(Agent("a")).run_sync("Write.").output  # slip: return-value


def bare(agent: Agent, system: System, run: Run, outcome: Outcome, actors: Sequence[Definition]) -> None:
    assert_type(agent, Agent[Any])
    assert_type(system, System[Any])
    assert_type(run, Run[Any])
    assert_type(outcome.output, Any)
    print(Outcome(status="failed"), Outcome(status="completed", output=3))
