"""Random peer graphs, model behaviour, crashes and cancels, against the invariants in docs/architecture.md."""

import asyncio
import random
import re
from collections import Counter

import pytest

from remit import Agent, Crash, DefinitionError, Handoff, ModelError, Supervision, System, Worker, tool
from remit.testing import FunctionModel, InvalidRequest, ToolCall
from remit.topologies import Peers
from tests.core.helpers import assert_valid, transfer

RESILIENT = Supervision(backoff=0, max_restarts=10_000)


async def dawdle(rng):
    for _ in range(rng.randrange(4)):
        await asyncio.sleep(0)


def random_group(rng, names, effects):
    async def work(ctx):
        effects[ctx.key] += 1
        await dawdle(rng)
        if rng.random() < 0.2:
            raise rng.choice([ValueError, ValueError, Crash])("oops")
        return f"for {ctx.conversation}"

    async def code(contract):
        await dawdle(rng)
        return Handoff(rng.choice(names)) if rng.random() < 0.5 else "from code"

    tools = [work, tool(work, name="serial", serial=True), tool(work, name="risky", approval=True)]
    while True:
        try:
            return Peers(
                "group",
                [Worker(name, code) if rng.random() < 0.2 else Agent(name, tools=tools, max_turns=6) for name in names],
                allowed_handoffs={a: [b for b in names if a != b and rng.random() < 0.6] for a in names},
                max_handoff_depth=rng.randrange(5),
                return_policy={name: rng.choice(["continue", "continue", "return", "finish"]) for name in names},
                final_owner=rng.sample(names, rng.randint(1, len(names))),
                next_turn=rng.choice(["entry", "last_owner"]),
                context=rng.choice(["goal", "conversation", "everything"]),
                supervision=Supervision(rng.choice(["one_for_one", "one_for_all", "rest_for_one"]), 10_000, backoff=0),
            )
        except DefinitionError:
            continue


def random_model(rng, names, faults):
    async def reply(request):
        try:
            assert_valid(request)
        except InvalidRequest as error:
            faults.append(error)
        if len(set(re.findall(r"talk-\d", str(request.messages)))) != 1:
            faults.append(request.messages)
        await dawdle(rng)
        if (roll := rng.random()) < 0.05:
            raise ModelError("down")
        if roll < 0.35:
            return rng.choice(["", " ", "an answer"])
        options = [*map(transfer, [*names, "nobody"]), *map(ToolCall, ["work", "work", "serial", "risky", "unknown"])]
        return rng.choices(options, k=rng.randint(1, 3))

    return FunctionModel(reply)


def check(group, outcome, events):
    rules = group.rules
    owner, depth, open_tasks, ended = None, 0, set(), Counter()
    for event in events:
        if event.kind == "owner_changed":
            move = event.transfer
            assert (move is None) == (owner is None) and open_tasks == {"0"}
            if move is not None:
                assert (move.source, move.target) == (owner, event.owner)
                assert move.move != "handoff" or (
                    move.target in rules.allowed[owner] and rules.policies[owner] != "finish"
                )
                depth += move.move == "handoff"
            owner = event.owner
        elif event.kind == "task_started":
            assert event.task_id == "0" or (event.actor == owner and open_tasks == {"0"})
            open_tasks.add(event.task_id)
        elif event.kind == "task_finished":
            assert event.task_id != "0" or open_tasks == {"0"}
            open_tasks.remove(event.task_id)
            ended[event.task_id] += 1
        elif event.kind in ("model_finished", "tool_started"):
            assert event.actor == owner
    assert not open_tasks and set(ended.values()) <= {1}
    assert outcome.handoff_depth == depth <= rules.max_depth and outcome.current_owner == (owner or "group")
    assert (outcome.final_owner == owner and owner in rules.final_owners) if outcome.ok else outcome.final_owner is None


@pytest.mark.parametrize("seed", range(150))
async def test_invariants(seed):
    rng, effects, faults = random.Random(seed), Counter(), []
    names = [f"p{n}" for n in range(rng.randint(2, 5))]
    group = random_group(rng, names, effects)

    async def talk(conversation):
        for turn in range(4):
            run = system.start(f"turn {turn} of {conversation}", conversation=conversation)
            for _ in range(rng.randrange(30)):
                await asyncio.sleep(0)
            if (roll := rng.random()) < 0.2:
                await run.cancel()
            elif roll < 0.4:
                system.restart(rng.choice([*names, "group"]))
            outcome = await run
            while outcome.status == "waiting":
                question = rng.choice(outcome.waiting)
                approve = question.kind == "approval" and rng.random() < 0.7
                outcome = await (run.cancel() if rng.random() < 0.2 else system.answer(question.id, approve=approve))
            check(group, outcome, await system.journal.events(run.id))
            assert await system.resume(run.id) == outcome

    async with System(group, model=random_model(rng, names, faults), supervision=RESILIENT) as system:
        await asyncio.gather(*(talk(f"talk-{n}") for n in range(3)))
        assert not any(actor.active or actor.mailbox for actor in system.snapshot().actors.values())
    assert not faults and set(effects.values()) <= {1}
    assert asyncio.all_tasks() == {asyncio.current_task()}
