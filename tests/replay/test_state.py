"""`ctx.state`, through waits, restarts and parallel branches."""

import asyncio
import random
import threading
from collections import Counter
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from remit import Agent, CodecError, Hook, RemitError, Worker, tool, workflow
from remit.testing import ScriptedModel, ToolCall
from tests.replay.helpers import on_nats

pytestmark = pytest.mark.usefixtures("warm_runs")


class Profile(BaseModel):
    name: str = ""
    tags: list[str] = []


@dataclass
class Loose:
    n: int = 0


SHOW = Worker("show", lambda contract, ctx: dict(ctx.state))


def handler(fn):
    """Runs `fn(ctx)`, or shows the state if that is the goal."""

    @workflow(members=[SHOW])
    async def root(ctx, contract):
        return await (ctx.delegate(SHOW, "go") if contract.goal == "show" else fn(ctx))

    return root


async def approved(system, goal="go", **options):
    outcome = await system.run(goal, **options)
    while outcome.status == "waiting":
        outcome = await system.answer(outcome.waiting[0].id, approve=True, text="yes")
    return outcome


@tool(approval=True)
def sign() -> str:
    """Sign."""
    return "signed"


async def test_tools_hooks_and_instructions_share_it_through_waits_and_turns(site):
    def add(item: str, ctx) -> str:
        ctx.state.setdefault("cart", []).append(item)
        return "added"

    class Count(Hook):
        def after_model(self, ctx, reply):
            ctx.state["replies"] = ctx.state.get("replies", 0) + 1

    clerk = Agent("clerk", lambda ctx: f"{dict(ctx.state)}", tools=[add, sign], hooks=[Count()], use_history=False)
    script = [ToolCall("add", {"item": "a"}), ToolCall("sign"), ToolCall("add", {"item": "b"}), ToolCall("sign")]
    model = ScriptedModel(clerk=[*script, "Done", "Next", "Other"])
    assert (await approved(await site.deploy(clerk, model=model), conversation="c")).output == "Done"
    system = await site.deploy(clerk, model=model)
    await system.run("go", conversation="c")
    await system.run("go", conversation="other")
    assert [each.system for each in model.requests[-3:]] == ["{}", "{'replies': 5, 'cart': ['a', 'b']}", "{}"]


async def test_a_read_before_a_write_gives_the_same_after_a_wait(site):
    async def flow(ctx):
        before = ctx.state.get("n"), list(ctx.state)
        await ctx.step(lambda: ctx.state.update(n=1, gone=1))
        between = ctx.state["n"], ctx.state.pop("gone")
        await ctx.step(lambda: ctx.state.update(n=2))
        await ctx.ask("On?")
        return before, between, dict(ctx.state)

    assert (await approved(await site.deploy(handler(flow)))).output == ((None, []), (1, 1), {"n": 2})


async def test_a_step_that_is_entered_again_counts_once(site):
    async def flow(ctx):
        async def count():
            ctx.state["n"] = ctx.state.get("n", 0) + 1
            ctx.state["drawn"] = drawn = random.random()
            await ctx.ask("On?", reenter=True)
            return ctx.state["drawn"] == drawn

        return await ctx.step(count), ctx.state["n"]

    assert (await approved(await site.deploy(handler(flow)))).output == (True, 1)


async def test_branches_see_nothing_of_each_other_and_the_last_in_the_list_wins(site):
    async def flow(ctx):
        has_written = asyncio.Event()

        async def first():
            await has_written.wait()
            seen = dict(ctx.state)
            ctx.state.update(who="first", a=1)
            return seen

        async def second():
            ctx.state.update(who="second", b=2)
            has_written.set()
            await ctx.ask("On?")

        ctx.state["who"] = "owner"
        seen, _ = await ctx.gather(first(), second())
        return seen, dict(ctx.state)

    outcome = await approved(await site.deploy(handler(flow)))
    assert outcome.output == ({"who": "owner"}, {"who": "second", "a": 1, "b": 2})
    assert ["ctx.state['who']" in caveat for caveat in outcome.caveats] == [True]


async def test_the_loser_of_a_race_leaves_nothing(site):
    async def flow(ctx):
        has_written = asyncio.Event()

        async def racer(name):
            ctx.state["winner"] = name
            if name == "slow":
                has_written.set()
                await ctx.ask("Never answered")
            await has_written.wait()

        async with ctx.branches() as branches:
            branches.start(racer("fast"))
            branches.start(racer("slow"))
            await branches.next()
        await ctx.ask("On?")
        return ctx.state["winner"]

    assert (await approved(await site.deploy(handler(flow)))).output == "fast"


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_a_run_that_does_not_complete_keeps_what_it_wrote(site, ending):
    async def flow(ctx):
        async def branch():
            await ctx.step(lambda: ctx.state.update(refunded="A-1"))
            await ctx.ask("On?")
            raise ValueError("no")

        await ctx.gather(branch())

    system = await site.deploy(handler(flow))
    waiting = await system.run("go", conversation="c")
    end = system.cancel(waiting.run_id) if ending == "cancelled" else system.answer(waiting.waiting[0].id, text="y")
    assert (await end).status == ending
    assert (await system.run("show", conversation="c")).output == {"refunded": "A-1"}


async def test_changes_in_place_are_kept_at_any_depth(site):
    async def flow(ctx):
        def change():
            ctx.state.update(orders={}, profile=Profile(), seen={1})
            orders = ctx.state["orders"]
            orders.setdefault("A", []).append({"lines": []})
            orders["A"][0]["lines"] += ["x"]
            ctx.state["orders"] = orders
            orders["B"] = ([],)
            orders["B"][0].append(1)
            ctx.state["profile"].name = "Dana"
            ctx.state["profile"].tags.append("vip")
            ctx.state["seen"].add(2)

        await ctx.step(change)
        await ctx.ask("On?")
        return ctx.state["orders"]

    system = await site.deploy(handler(flow))
    (await approved(system, conversation="c")).output.clear()
    system = await site.deploy(handler(flow))
    assert (await system.run("show", conversation="c")).output == {
        "orders": {"A": [{"lines": ["x"]}], "B": ([1],)},
        "profile": Profile(name="Dana", tags=["vip"]),
        "seen": {1, 2},
    }


async def test_an_outdated_value_cannot_undo_a_later_write(site):
    async def flow(ctx):
        cart = ctx.state.setdefault("cart", [])
        await ctx.step(lambda: ctx.state["cart"].append("a"))
        with pytest.raises(RemitError, match="Read it again"):
            cart.append("b")
        await ctx.ask("On?")
        return ctx.state["cart"]

    assert (await approved(await site.deploy(handler(flow)))).output == ["a"]


async def test_a_value_that_was_returned_is_no_longer_the_state(site):
    async def flow(ctx):
        ctx.state["cart"] = ["a"]
        (await ctx.step(lambda: ctx.state["cart"])).append("b")
        await ctx.ask("On?")
        return ctx.state["cart"]

    assert (await approved(await site.deploy(handler(flow)))).output == ["a"]


@on_nats
async def test_a_pinned_actor_is_told_that_it_has_no_state(site):
    system = await site.deploy(SHOW.replace(pool="gpu"))
    await site.add(SHOW.replace(pool="gpu"), cluster={"pools": "gpu"})
    assert "pinned pool" in (await system.run("go")).error


@pytest.mark.parametrize("value", [threading.Lock(), Loose(), Counter()], ids=lambda value: type(value).__name__)
async def test_a_value_that_cannot_be_stored_changes_nothing(site, value):
    async def flow(ctx):
        held = ctx.state.setdefault("held", [1])
        with pytest.raises(CodecError, match=rf"state\['held'\].*{type(value).__name__}"):
            ctx.state["held"] = value
        with pytest.raises(CodecError, match=rf"state\['held'\].*{type(value).__name__}"):
            held.append(value)
        with pytest.raises(CodecError, match="must be a text"):
            ctx.state[1] = 1
        return held, dict(ctx.state)

    assert (await approved(await site.deploy(handler(flow)))).output == ([1], {"held": [1]})


def program(rng, depth=0):
    kinds = ["write", "append", "delete", "read", "read", "ask"] + ["step", "call", "gather"] * (depth < 3)
    steps = []
    for _ in range(rng.randint(2, 5)):
        kind = rng.choice(kinds)
        if kind == "step":
            steps.append((kind, [each for each in program(rng, 3) if each[0] != "ask"]))
        elif kind in ("call", "gather"):
            steps.append((kind, [program(rng, depth + 1) for _ in range(1 if kind == "call" else rng.randint(2, 3))]))
        else:
            steps.append((kind, (rng.choice("abc"), rng.randrange(1_000))))
    return steps


def act(state, kind, key, number):
    if kind == "write":
        state[key] = [number]
    elif kind == "append":
        state.setdefault(key, []).append(number)
    elif kind == "delete":
        state.pop(key, None)
    return [{name: list(state[name]) for name in sorted(state)}] if kind == "read" else []


def expected_of(steps, state, written):
    """The rule, on plain dicts."""
    seen = []
    for kind, detail in steps:
        if kind in ("step", "call"):
            seen += expected_of(detail if kind == "step" else detail[0], state, written)
        elif kind == "gather":
            branches = [({key: list(value) for key, value in state.items()}, set()) for _ in detail]
            for inner, (own, keys) in zip(detail, branches, strict=True):
                seen += expected_of(inner, own, keys)
                written |= keys
                for key in keys:
                    state.update({key: own[key]}) if key in own else state.pop(key, None)
        else:
            if kind in ("write", "append") or (kind == "delete" and detail[0] in state):
                written.add(detail[0])
            seen += act(state, kind, *detail)
    return seen


@pytest.mark.parametrize("seed", range(12))
async def test_any_program_reads_what_the_rule_says(site, seed):
    rng, timing = random.Random(seed), random.Random(seed)

    async def perform(ctx, steps):
        seen = []
        for kind, detail in steps:
            for _ in range(timing.randrange(4)):
                await asyncio.sleep(0)
            if kind == "step":
                seen += await ctx.step(lambda inner: [s for k, d in inner for s in act(ctx.state, k, *d)], detail)
            elif kind == "call":
                seen += await ctx.delegate("root", detail[0])
            elif kind == "gather":
                seen += [each for found in await ctx.gather(perform(ctx, inner) for inner in detail) for each in found]
            elif kind == "ask":
                await ctx.ask(f"Seen {seen}?")
            else:
                seen += act(ctx.state, kind, *detail)
        return seen

    @workflow
    async def root(ctx, contract):
        return await perform(ctx, contract.input)

    state, system = {}, await site.deploy(root)
    for _ in range(2):
        steps = [*program(rng), ("read", ("a", 0))]
        outcome = await system.run(steps, conversation="c")
        while outcome.status == "waiting":
            if rng.random() < 0.2:
                system = await site.deploy(root)
            outcome = await system.answer(rng.choice(outcome.waiting).id, text="yes")
        assert outcome.output == expected_of(steps, state, set()), outcome.error
