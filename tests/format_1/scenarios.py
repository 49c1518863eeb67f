"""The programs whose journals are stored here, and how each was driven until it had to wait.

They stand for code that users have deployed, and the journals name this module's classes. When a test of one fails,
change Remit and not the scenario.
"""

import asyncio
import enum
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from remit import (
    Agent,
    Budget,
    DeadLetter,
    Escalate,
    Handoff,
    McpServer,
    Media,
    ModelError,
    Note,
    Role,
    StepFailed,
    Worker,
    ask_human,
    tool,
    workflow,
)
from remit.testing import FunctionModel, ToolCall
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
from tests.format_1.world import FIRST, LATER, NOTE, PAY, SECOND

CONVERSATION = "c-17"


class Currency(enum.Enum):
    EUR = "EUR"
    NOK = "NOK"


@dataclass(frozen=True)
class Order:
    id: str
    cents: int
    currency: Currency


class PaidOrder(BaseModel):
    text: str
    currency: Currency
    orders: list[Order] = []


# How a journal is written


def start(system, turn, **options):
    return system.start(f"Please see to #{turn}", run_id=turn, conversation=CONVERSATION, **options)


async def complete(system, turn, **options):
    outcome = await start(system, turn, **options)
    while outcome.status == "waiting":
        outcome = await system.answer(outcome.waiting[0].id, approve=True, text="#yes")


async def until(run, kind):
    async for event in run.events():
        if event.kind == kind:
            return
    raise AssertionError(f"run {run.id} ended with no {kind}")


async def one_turn(system, world):
    await start(system, SECOND)


async def two_turns(system, world, **options):
    await complete(system, FIRST, **options)
    return await start(system, SECOND, **options)


async def answer_all_but_the_last(system, world, questions):
    outcome = await two_turns(system, world)
    for _ in range(questions - 1):
        outcome = await system.answer(outcome.waiting[0].id, approve=True, text="#early")


async def open_the_gate_at_the_first_question(system, world):
    await complete(system, FIRST)
    world.shut_gate()
    await until(run := start(system, SECOND), "question_asked")
    world.gate.set()
    await run


async def die_at_the_gate(system, world):
    await complete(system, FIRST)
    world.shut_gate()
    start(system, SECOND)
    await world.at_gate.wait()


@dataclass(frozen=True)
class Scenario:
    name: str
    build: Callable
    """Gives the root definition for a `World`."""
    processes: tuple[Callable, ...] = (two_turns,)
    """What each process did with the journal, one after the other."""
    stores: tuple[str, ...] = ("sqlite", "nats")
    pools: tuple[str, ...] = ()
    remembers: bool = True
    """Whether some agent is sent the conversation's earlier turns."""
    waits_inside_a_tool: bool = False
    """Such a tool has to be entered again, for which Remit may first ask leave."""


SCENARIOS: dict[str, Scenario] = {}


def scenario(*processes, **options):
    def register(build, name=None):
        name = name or build.__name__
        SCENARIOS[name] = Scenario(name, build, processes or (two_turns,), **options)
        return build

    return register


# Topologies. Each takes its name, and the call that its last member makes: `PAY` waits for approval.

TOPOLOGIES = {}


def topology(*processes, **options):
    def register(build):
        TOPOLOGIES[name := build.__name__] = build
        scenario(*processes, **options)(lambda world: build(world, name, PAY), name)
        return build

    return register


def pair(world, name, call):
    return [world.agent(f"{name}-a", NOTE), world.agent(f"{name}-b", call)]


def outputs(outcomes):
    return [outcome.output for outcome in outcomes]


@topology()
def chain(world, name, call):
    return Chain(name, pair(world, name, call))


@topology()
def cumulative_chain(world, name, call):
    return Chain(name, pair(world, name, call), cumulative=True)


@topology()
def parallel(world, name, call):
    return Parallel(name, pair(world, name, call))


@topology()
def fan_in_actor(world, name, call):
    async def broken(contract, ctx):
        world.did("break", ctx)
        raise ValueError("out of order")

    members = [*pair(world, name, NOTE), Worker(f"{name}-broken", broken)]
    return Parallel(name, members, world.agent(f"{name}-in", call), on_failure="collect")


@topology()
def fan_in_function(world, name, call):
    return Parallel(name, pair(world, name, call), world.counted("fan_in", outputs))


@topology(partial(answer_all_but_the_last, questions=2))
def map_over(world, name, call):
    items = world.counted("over", lambda contract: [f"{contract.goal} #one", f"{contract.goal} #two"])
    return Map(name, world.agent(f"{name}-a", call), Agent(f"{name}-in"), over=items)


@topology()
def router_by_model(world, name, call):
    return Router(name, pair(world, name, call), min_confidence=0.5, use_history=True)


@topology()
def router_by_function(world, name, call):
    return Router(name, pair(world, name, call), route=world.counted("route", lambda contract: f"{name}-b"))


@topology()
def orchestrator(world, name, call):
    return Orchestrator(name, pair(world, name, call), use_history=True)


@topology(remembers=False)
def planner_executor(world, name, call):
    accept = world.counted("accept", lambda step, output: ["#rejected"] if step.id == "draft" else True)
    return PlannerExecutor(name, pair(world, name, call), accept=accept)


@topology()
def evaluator_optimizer(world, name, call):
    return EvaluatorOptimizer(name, world.agent(f"{name}-a", call, once_told="#revise"), Agent(f"{name}-judge"))


@topology()
def function_gate(world, name, call):
    gate = world.counted("gate", lambda verdict: verdict.verdict == "pass")
    executor = world.agent(f"{name}-a", call, once_told="#revise")
    return ExecutorReviewer(name, executor, Agent(f"{name}-judge"), acceptance=["in full"], gate=gate)


@topology(partial(answer_all_but_the_last, questions=2), remembers=False)
def maker(world, name, call):
    functions = {
        "match_fn": world.counted("match", lambda output: output.split()[0]),
        "red_flag_validator": world.counted("validate", bool),
    }
    return Maker(name, world.agent(f"{name}-a", call), k=2, max_samples=3, allow_effects=True, **functions)


def handing_over(world, name, call):
    transfer = ToolCall(f"transfer_to_{name}-b", {"reason": ...})
    return [world.agent(f"{name}-a", NOTE, transfer), world.agent(f"{name}-b", call)]


@topology()
def peers(world, name, call):
    rules = {"allowed_handoffs": {f"{name}-a": [f"{name}-b"]}, "final_owner": f"{name}-b", "next_turn": "entry"}
    return Peers(name, handing_over(world, name, call), **rules)


@topology()
def peers_with_a_context_function(world, name, call):
    choose = world.counted("context", lambda notes: [*notes[-1:], Note(source="desk", text="#chosen")])
    return Peers(name, handing_over(world, name, call), context=choose, next_turn="entry")


@topology()
def peers_with_code(world, name, call):
    """The last owner is given the next turn."""
    sorter = Worker(f"{name}-a", world.counted("sort", lambda contract: Handoff(f"{name}-b", "#sorted")))
    return Peers(name, [sorter, world.agent(f"{name}-b", call)])


@topology()
def agents_as_tools(world, name, call):
    calls = [ToolCall(f"agent__{name}-{member}", {"message": ...}) for member in "ab"]
    history = {"history_source": "child", "history_merge_target": "child"}
    return world.agent(name, calls, agents=pair(world, name, call), **history)


@topology()
def agents_told_the_transcript(world, name, call):
    calls = [ToolCall(f"agent__{name}-{member}", {"message": ...}) for member in "ab"]
    history = {"history_source": "orchestrator", "history_merge_target": "orchestrator"}
    return world.agent(name, *calls, agents=pair(world, name, call), **history)


@scenario()
def human_gate(world):
    return ExecutorReviewer("desk", world.agent("clerk", NOTE), Agent("judge"), gate="human")


@scenario(open_the_gate_at_the_first_question)
def race(world):
    """The loser is waiting for approval when it is cancelled."""

    async def let_the_loser_start(turn):
        await world.called["loser", turn].wait()
        await world.pass_gate()

    async def never_finish(turn):
        if turn == LATER:
            await asyncio.Event().wait()

    world.before_reply |= {"winner": let_the_loser_start, "loser": never_finish}
    loser = world.agent("loser", ToolCall("pay", {"cents": 1}))
    return Chain("desk", [Parallel("race", [loser, Agent("winner")], quorum=1), world.agent("clerk", PAY)])


def then_pay(world, work, *members):
    """A workflow that does `work`, tells an agent who needs approval what came of it, and gives both results."""
    clerk = world.agent("clerk", PAY)

    @workflow(members=[clerk, *members])
    async def desk(ctx, contract):
        found = None if ctx.run_id == LATER else await work(ctx, contract)
        return [found, await ctx.delegate(clerk, contract.goal, history="clerk")]

    return desk


@scenario(one_turn)
def every_topology_before_a_wait(world):
    """A topology's last steps are stored in a waiting run only if the wait comes after it."""
    members = [build(world, name, NOTE) for name, build in TOPOLOGIES.items()]

    async def work(ctx, contract):
        return [await ctx.delegate(member, contract.goal) for member in members]

    return then_pay(world, work, *members)


# What a workflow records


@scenario()
def steps(world, goal="Check #order", cents=4900):
    """The tests pass another `goal` or other `cents`, as a deploy might."""
    checker = Agent("checker")

    async def quote(order, cents, rate, urgent):
        world.did("quote")
        return {"order": order, "cents": round(cents * rate), "urgent": urgent}

    def invoice(order, tags, options):
        world.did("invoice")
        return PaidOrder(text=f"{tags} {options}", currency=order.currency, orders=[order])

    async def decline():
        world.did("decline")
        raise ValueError("the card was declined")

    async def work(ctx, contract):
        order = Order("A-17", 4900, Currency.NOK)
        found = [await ctx.delegate(checker, goal), await ctx.step(quote, "A-17", cents, 1.25, True)]
        found.append(await ctx.step(invoice, order, ["rush"], {"copies": 2}, idempotent=True, name="bill"))
        try:
            await ctx.step(decline)
        except StepFailed as error:
            found.append(str(error))
        return found

    return then_pay(world, work, checker)


@scenario()
def recorded_values(world):
    async def work(ctx, contract):
        values = [ctx.record("then" if world.writing else "now"), ctx.remaining().model_calls]
        objects = [Order("A-17", 1, Currency.EUR), Currency.NOK, PaidOrder(text="paid", currency=Currency.EUR)]
        values += [ctx.record(value) for value in [*objects, (1, 2.5, None), b"\x00\xff"]]
        return values

    return then_pay(world, work)


@scenario()
def artifacts_and_caveats(world):
    @workflow
    async def reader(ctx, contract):
        before = ctx.open(contract.artifacts[0]).content
        await ctx.ask("Go on?", kind="approval")
        return [before, ctx.open(contract.artifacts[0].id).content]

    async def work(ctx, contract):
        plan = ctx.publish("plan", Order("A-17", 4900, Currency.EUR), "The order.")
        ctx.publish("tests", "3 passed", evidence=True)
        ctx.caveat("The rate is yesterday's.")
        return await ctx.delegate(reader, "Read it.", artifacts=[plan])

    return then_pay(world, work, reader)


def asking(world, last):
    """Asks a question of each kind, and one of the kind `last` at the end."""

    async def work(ctx, contract):
        answers = []
        for kind in sorted(["question", "approval", "review"], key=lambda kind: kind == last):
            schema = {"type": "string"} if kind == "question" else None
            answer = await ctx.ask(f"Your {kind}, please.", kind=kind, answer_schema=schema)
            answers.append([kind, answer.approve, answer.text])
        return answers

    return then_pay(world, work)


for kind in ("question", "approval", "review"):
    scenario(partial(answer_all_but_the_last, questions=3))(partial(asking, last=kind), f"ask_for_{kind}")


@scenario(open_the_gate_at_the_first_question)
def branches(world):
    """One branch is cancelled in a step, and one with a question open."""

    async def work(ctx, contract):
        entered = asyncio.Event()

        async def slow():
            world.did("slow")
            entered.set()
            await asyncio.Event().wait()

        async def quick():
            await entered.wait()
            await world.pass_gate()
            return world.did("quick")

        async def ask():
            return await ctx.ask("Which one?")

        async with ctx.branches() as racing:
            racing.start(ctx.step(slow), "slow")
            racing.start(ask(), "ask")
            racing.start(ctx.step(quick), "quick")
            winner = await racing.next()
        gathered = await ctx.gather(ctx.step(world.counted("double", lambda n: 2 * n), n) for n in (1, 2))
        return [winner.key, winner.result(), gathered]

    return then_pay(world, work)


@scenario()
def timed_out_child(world):
    world.before_reply["sleeper"] = lambda turn: asyncio.Event().wait()
    sleeper = Agent("sleeper")

    async def work(ctx, contract):
        outcome = await ctx.attempt(sleeper, "Hurry.", timeout=0.2)
        return [outcome.status, outcome.failure.kind]

    return then_pay(world, work, sleeper)


@scenario()
def retries(world):
    """The wait is in the second attempt."""
    clerk, tried = world.agent("clerk", PAY), set()

    async def connect(run_id):
        world.did("connect")
        if run_id not in tried:
            tried.add(run_id)
            raise ConnectionError("try again")

    @workflow(members=[clerk], retries=1)
    async def flaky(ctx, contract):
        await ctx.step(connect, ctx.run_id)
        return await ctx.delegate(clerk, contract.goal, history="clerk")

    return Chain("desk", [flaky])


@scenario()
def sub_budgets(world):
    """One budget has run out before the wait. The other runs out after it, if the calls before it are counted."""
    spent, spending = world.agent("spent", NOTE, NOTE), world.agent("spending", NOTE, PAY, NOTE)

    async def work(ctx, contract):
        outcomes = [
            await ctx.attempt(spent, "Go.", budget=Budget(model_calls=1), history=False),
            await ctx.attempt(spending, "Go.", budget=Budget(model_calls=3, tokens=500_000, cost=5), history=False),
        ]
        return [[outcome.status, outcome.failure.kind, outcome.usage.model_calls] for outcome in outcomes]

    return then_pay(world, work, spent, spending)


@scenario(partial(two_turns, budget=Budget(seconds=120)))
def deadlines(world):
    """The journal is older than these limits, whose clocks stand still while the run waits."""
    clerk = world.agent("clerk", NOTE, PAY, budget=Budget(seconds=90))

    @workflow(members=[clerk])
    async def desk(ctx, contract):
        return await ctx.delegate(clerk, contract.goal, timeout=60)

    return desk


# What an agent records


@scenario()
def typed_output(world):
    return world.agent("clerk", ToolCall("no_such_tool"), ToolCall("pay", {"cents": "many"}), PAY, output=PaidOrder)


@scenario()
def asking_a_person(world):
    return world.agent("clerk", NOTE, ToolCall("ask_human", {"question": "Which order?"}), tools=[ask_human])


async def steer(system, world):
    await complete(system, FIRST)
    world.shut_gate()
    run = start(system, SECOND)
    await world.at_gate.wait()
    await run.steer("Mind #steered")
    await until(run, "steered")
    world.gate.set()
    await run


@scenario(steer)
def steering(world):
    world.before_reply["clerk"] = lambda turn: world.pass_gate()
    return world.agent("clerk", NOTE, PAY)


@scenario()
def long_result(world):
    """After the wait, the agent reads a page of the first turn's result."""

    async def export(ctx) -> str:
        """Export the ledger."""
        rows = "row " * 200
        return f"{world.did('export', ctx)} {rows} #middle-{ctx.run_id} {rows} #deep-{ctx.run_id} {rows}"

    middle = ToolCall("read_long_result", {"id": 2, "find": "middle-"})
    deep = ToolCall("read_long_result", {"id": 1, "find": "deep-"})
    return world.agent("clerk", ToolCall("export"), middle, PAY, deep, tools=[export], max_result_chars=1_000)


ATTACHMENTS = [
    Media(media_type="audio/wav", data=b"RIFF", name="call.wav"),
    Media(media_type="image/gif", data=b"GIF89a\x01\x00\x01\x00", name="dot.gif"),
]


@scenario(partial(two_turns, attachments=ATTACHMENTS))
def media_left_out(world):
    async def listen(ctx) -> Media:
        """Fetch the voice mail."""
        return Media(media_type="audio/ogg", data=world.did("listen", ctx).encode(), name="mail.ogg")

    return world.agent("clerk", ToolCall("listen"), PAY, tools=[listen])


def reading(world, chapters):
    async def chapter(number: int, ctx) -> str:
        """Read a chapter."""
        return f"{world.did(f'chapter-{number}', ctx)} {'word ' * 450}"

    calls = [ToolCall("chapter", {"number": number}) for number in range(chapters)]
    return world.agent("clerk", *calls, PAY, tools=[chapter])


@scenario()
def automatic_compaction(world):
    world.model.context_window = 5_000
    return reading(world, chapters=6)


async def compact_between_turns(system, world):
    await complete(system, FIRST)
    assert (await system.compact(CONVERSATION, run_id="compaction")).output == ["clerk"]
    await start(system, SECOND)


@scenario(compact_between_turns)
def compaction_on_demand(world):
    return reading(world, chapters=2)


@scenario()
def templated_instruction(world):
    """The file has changed since, but a conversation keeps the text that it began with."""
    (world.folder / "rules.md").write_text("#old-rules" if world.writing else "#new-rules")
    instruction = "You are {{agentName}} at {{firm}} on {{currentDate}}. {{file:rules.md}}"
    return world.agent("clerk", PAY, instruction=instruction, placeholders={"firm": "#acme"}, include_root=world.folder)


@scenario()
def model_fallback(world):
    async def unreliable(request):
        if world.writing:
            raise ModelError("the model is down")
        return await world.reply(request)

    return world.agent("clerk", NOTE, PAY, model=FunctionModel(unreliable, name="unreliable"), fallback=[world.model])


@scenario()
def evidence(world):
    """The role is satisfied only by what was done before the wait."""

    @tool(evidence="audit", writes=())
    async def audit(ctx) -> str:
        """Audit the ledger."""
        return world.did("audit", ctx)

    role = Role(role_id="auditor", purpose="Audit.", completion={"required_evidence": ["note", "audit"]})
    auditor = world.agent("auditor", NOTE, ToolCall("audit"), PAY, tools=[audit], role=role)
    return then_pay(world, lambda ctx, contract: ctx.delegate(auditor, contract.goal), auditor)


@scenario(waits_inside_a_tool=True)
def tool_that_asks(world):
    async def book(ctx) -> str:
        """Book a seat."""
        world.did("hold", ctx)
        answer = await ctx.ask("Window or aisle?")
        return "No seat." if answer.approve is False else f"{world.did('pay-seat', ctx)} {answer.text}"

    return world.agent("clerk", ToolCall("book"), tools=[book])


@scenario(waits_inside_a_tool=True)
def tool_that_delegates(world):
    cashier = world.agent("cashier", NOTE, PAY)

    async def order(ctx) -> str:
        """Place an order."""
        return await ctx.delegate(cashier, f"Settle {world.did('order', ctx)}")

    return world.agent("clerk", ToolCall("order"), tools=[order])


@scenario()
def mcp_elicitation(world):
    server = McpServer("box", command=sys.executable, args=["-S", Path(__file__).with_name("box_office.py")])
    return world.agent("clerk", ToolCall("box__book"), mcp=[server])


# The states in which a run can be found


async def queue_a_message(system, world):
    await complete(system, FIRST)
    world.shut_gate()
    ahead = start(system, SECOND)
    await world.at_gate.wait()
    await (behind := start(system, "queued")).accepted()
    world.gate.set()
    await ahead
    await behind


@scenario(queue_a_message)
def queued_message(world):
    world.before_reply["clerk"] = lambda turn: world.pass_gate()
    return world.agent("clerk", PAY)


async def end_in_every_way(system, world):
    await complete(system, FIRST)
    await start(system, "cancelled-waiting")
    await system.cancel("cancelled-waiting")
    world.shut_gate()
    working = start(system, "cancelled-working")
    await world.at_gate.wait()
    await working.cancel()
    world.gate.set()
    for turn in ("failed", "raised", "escalated", SECOND):
        await start(system, turn)


@scenario(end_in_every_way)
def cancelled_and_failed_runs(world):
    world.before_reply["clerk"] = lambda turn: world.pass_gate()

    async def work(ctx, contract):
        ctx.publish("draft", contract.goal)
        if ctx.run_id == "raised":
            raise KeyError("A-17")
        if ctx.run_id == "escalated":
            raise Escalate("This needs a manager.")

    return then_pay(world, work)


async def approve_one_and_deny_one(system, world):
    first, second, _ = (await two_turns(system, world)).waiting
    await system.answer(first.id, approve=True)
    await system.answer(second.id, approve=False, text="#too-much")


@scenario(approve_one_and_deny_one)
def partly_answered(world):
    return world.agent("clerk", [ToolCall("pay", {"cents": cents}) for cents in (100, 200, 300)])


async def start_without_a_conversation(system, world):
    await system.run("Please see to #second", run_id=SECOND, principal="ann")


@scenario(start_without_a_conversation, remembers=False)
def no_conversation(world):
    async def whoami(ctx) -> str:
        """Say whom the deps were made for."""
        return world.did(ctx.deps)

    world.system_options["deps"] = lambda principal: f"deps-of-{principal}"
    return world.agent("clerk", PAY, ToolCall("whoami"), tools=[whoami])


def shipping(world, idempotent=False):
    @tool(idempotent=idempotent)
    async def ship(ctx) -> str:
        """Ship the order."""
        world.did(f"ship with the key {ctx.key}")
        await world.pass_gate()
        return "#shipped"

    return world.agent("clerk", NOTE, ToolCall("ship"), tools=[ship])


async def resume(system, world):
    await system.resume(SECOND)


scenario(die_at_the_gate)(shipping, "died_in_an_effect")
scenario(die_at_the_gate)(partial(shipping, idempotent=True), "died_in_an_idempotent_effect")
scenario(die_at_the_gate, resume)(shipping, "unknown_effect")


# Only in a cluster


@scenario(partial(two_turns, budget=Budget(model_calls=4)), stores=("nats",), pools=("deploy",))
def pinned_and_waiting(world):
    """The budget has room for exactly the calls that are made."""
    return Chain("desk", [Agent("triage"), world.agent("deployer", NOTE, PAY, pool="deploy")])


@scenario(stores=("nats",), pools=("deploy",))
def pinned_before_a_wait(world):
    scribe = world.agent("scribe", NOTE)

    @workflow(members=[scribe], pool="deploy")
    async def deployer(ctx, contract):
        ctx.publish("log", ctx.open(contract.artifacts[0]).content)
        ctx.caveat("One host was skipped.")
        return PaidOrder(text=await ctx.delegate(scribe, contract.goal), currency=Currency.EUR)

    async def work(ctx, contract):
        return await ctx.delegate(deployer, contract.goal, returns=PaidOrder, artifacts=[ctx.publish("plan", "v2")])

    return then_pay(world, work, deployer)


async def leave_a_dead_letter(system, world):
    await complete(system, FIRST)
    with suppress(DeadLetter):
        await start(system, SECOND, principal="unknown")


@scenario(leave_a_dead_letter, stores=("nats",))
def dead_letter(world):
    def deps(principal):
        if principal and world.writing:
            raise LookupError(f"no such tenant: {principal}")

    world.system_options["deps"] = deps
    return world.agent("clerk", PAY)


@scenario(stores=("nats",))
def value_in_the_object_store(world):
    """Random bytes do not compress, so these exceed the message limit of the server that they were written to."""

    async def scan():
        world.did("scan")
        return random.Random(0).randbytes(5_000)

    return then_pay(world, lambda ctx, contract: ctx.step(scan))
