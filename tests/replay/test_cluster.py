"""Answers in a cluster, where they are stored before any worker has tried its code on them."""

import asyncio

import pytest

from remit import Agent, DeadLetter, ReplayError, tool, workflow
from tests.replay.helpers import calling, first_question, flow, on_nats, only_question

pytestmark = on_nats


@pytest.mark.parametrize("then", ["restore the code", "cancel"])
async def test_an_answer_that_no_worker_can_take_is_returned(site, then):
    def version(cents):
        async def handler(ctx):
            if ctx.contract.goal == "pay":
                await ctx.step(str, cents)
                return (await ctx.ask("Go on?")).text

        return flow(handler)

    waiting = await (await site.deploy(version(5))).run("pay", run_id="r", conversation="c")
    question = only_question(waiting)
    system = await site.deploy(version(500), cluster={"patience": 0.5})
    with pytest.raises(ReplayError, match="other input") as refusal:
        await system.answer(question.id, text="refused")
    assert isinstance(refusal.value, DeadLetter)
    assert [entry.id for entry in await system.journal.runs(status="waiting")] == ["r"]
    assert await system.journal.outcome("r") == waiting

    if then == "cancel":
        assert (await system.cancel("r")).status == "cancelled"
    else:
        system = await site.deploy(version(5))
        assert (await system.answer(question.id, text="taken")).output == "taken"
    assert (await system.run("rest", conversation="c")).ok


@pytest.mark.parametrize("conversation", [None, "c"])
async def test_a_run_that_waits_inside_an_effect_goes_on_in_the_worker_where_it_is_warm(site, conversation):
    """With three workers and six answers, some ticket all but surely goes to another."""
    entered = []

    async def interview(ctx) -> str:
        entered.append(ctx.deps)
        return "".join([(await ctx.ask(f"{number}")).text for number in range(6)])

    agent = Agent("agent", tools=[interview], model=calling("interview"))
    front = await site.deploy(agent, cluster={"work": False})
    for number in range(3):
        await site.add(agent, deps=lambda principal, number=number: number)
    outcome = await front.run("go", conversation=conversation)
    for _ in range(6):
        question = only_question(outcome, "question")
        outcome = await front.answer(question.id, text=question.prompt)
    assert (outcome.output, len(entered)) == ("012345", 1)


async def test_an_effect_is_in_doubt_once_the_worker_where_it_waited_is_gone(site):
    charges = []

    async def checkout(ctx) -> str:
        charges.append(4_900)
        return (await ctx.ask("Which address?")).text

    agent = Agent("agent", tools=[checkout], model=calling("checkout"))
    question = only_question(await (await site.deploy(agent)).run("go"))
    system = await site.deploy(agent)
    only_question(await system.answer(question.id, text="home"), "unknown_effect")
    assert charges == [4_900]


async def test_an_answer_reaches_a_pinned_contract_while_a_sibling_is_still_working(site):
    heard = asyncio.Event()

    @workflow(pool="deploy")
    async def deployer(ctx, contract):
        answer = await ctx.ask("Which host?")
        heard.set()
        return answer.text

    root = flow(lambda ctx: ctx.gather(ctx.delegate(deployer, "go"), ctx.step(heard.wait)), deployer)
    system = await site.deploy(root)
    await site.add(root, cluster={"work": False, "pools": "deploy"})
    id = await first_question(system.start("go"))
    async with asyncio.timeout(20):
        assert (await system.answer(id, text="that")).output == ["that", True]


@pytest.mark.parametrize("approve", [False, True])
async def test_an_answer_binds_a_pinned_actor_that_no_longer_asks(site, approve):
    pushed = []

    async def deploy(approval):
        push = tool(lambda: pushed.append("v2"), name="push", approval=approval)
        agent = Agent("deployer", tools=[push], model=calling("push"), pool="deploy")
        return await site.deploy(agent, cluster={"pools": "deploy"})

    question = only_question(await (await deploy(approval=True)).run("go"))
    assert (await (await deploy(approval=False)).answer(question.id, approve=approve)).ok
    assert pushed == ["v2"] * approve
