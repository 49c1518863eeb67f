"""Random nestings, with model faults, tight budgets, cancellation and two conversations at once."""

import asyncio
import re
from collections import Counter

import pytest

from remit import Budget, MemoryStore, System, check
from remit.testing import check_request
from remit.topologies import Peers
from tests.topologies.world import World, text_in

SIDE_BY_SIDE = {"parallel", "fan_in", "quorum", "race", "agents", "remembering"}
PASSING_BACK = {"evaluator", "reviewer", "planner", "orchestrator", "peers", "remembering"}


@pytest.mark.parametrize("seed", range(120))
async def test_invariants_hold(seed):
    world, store = World(seed, faults=[0, 0.03, 0.15][seed % 3]), MemoryStore()
    root = world.grow(3)
    limit = world.random.choice([5, 25, 300, 300])

    async def converse(name):
        outcomes = []
        for turn in range(2):
            run = system.start(f"secret-{name}", conversation=name, run_id=f"{name}{turn}")
            if world.random.random() < 0.2:
                for _ in range(world.random.randrange(60)):
                    await asyncio.sleep(0)
                await run.cancel()
            outcomes.append(await run)
        return outcomes

    async with System(root, model=world.model, journal=store, budget=Budget(model_calls=limit)) as system:
        ours, theirs = await asyncio.gather(converse("x"), converse("y"))
        assert not any(state.active for state in system.snapshot().actors.values())
        for outcome in (*ours, *theirs):
            records = await store.read("run", outcome.run_id)
            ownership_follows_the_rules(system.definitions, records, outcome)
            every_contract_ends_once_and_before_its_parent(records)
            no_failure_passes_as_an_answer(world, records, outcome)
            calls = sum(request.run_id == outcome.run_id for request in world.requests)
            assert calls <= min(limit, check(root).most_calls or limit)
            if not world.faults and limit == 300 and outcome.status != "cancelled":
                assert outcome.ok or outcome.failure.kind in ("budget", "handoff_depth", "max_rework"), outcome.error
    for _, payer in world.effects:
        assert not any(actor.role for name, actor in system.definitions.items() if payer.startswith(name))
    for request in world.requests:
        check_request({"messages": request.messages, "tools": list(request.tools)})
        nothing_leaks(world, request)
        assert set(re.findall(r'<remit:note [^>]*from="(.*?)"', text_in(request))) <= {"user", *system.definitions}


def ownership_follows_the_rules(actors, records, outcome):
    owners, groups = {}, {}
    for record in records:
        if record.kind == "owner":
            group, rules = record.step.rpartition(".")[0], actors[record.actor].rules
            owner, move, depth = record.owner, record.transfer, record.depth
            assert (move and move.source) == owners.get(group)
            if move and move.move == "handoff":
                assert owner in rules.allowed[move.source] and depth <= rules.max_depth
            owners[group], groups[group] = owner, rules
        elif record.kind == "finished" and record.status == "completed" and isinstance(actors[record.actor], Peers):
            assert owners[record.step] in groups[record.step].final_owners
    assert outcome.current_owner in actors
    assert outcome.final_owner == (outcome.current_owner if outcome.ok else None)


def every_contract_ends_once_and_before_its_parent(records):
    live = set()
    for record in records:
        if record.kind == "opened":
            assert record.parent_id is None or record.parent_id in live
            live.add(record.step)
        elif record.kind == "finished":
            live.remove(record.step)
            assert not any(step.startswith(f"{record.step}.") for step in live)
    assert not live
    assert set(Counter(r.step for r in records if r.kind == "opened").values()) <= {1}


def no_failure_passes_as_an_answer(world, records, outcome):
    assert "BOOM" not in str(outcome.output)
    assert not any("BOOM" in record.goal for record in records if record.kind == "opened")
    assert outcome.ok or (outcome.output is None and outcome.error)
    # The loser of a race is not needed, so nothing falls back when it fails.
    races = tuple(name for name, pattern in world.patterns.items() if pattern == "race")
    ended = [r.status for r in records if r.kind == "finished" and not r.actor.startswith(races)]
    assert outcome.caveats or not outcome.ok or not {"failed", "escalated"} & set(ended)


def nothing_leaks(world, request):
    said, agent = text_in(request), request.agent
    assert set(re.findall(r"secret-(\w+)", said)) <= {request.run_id[0]}
    for depth in range(1, len(agent.partition("-")[0])):
        pattern = world.patterns[agent[:depth]]
        if pattern in SIDE_BY_SIDE:
            assert f"[{agent[:depth]}{1 - int(agent[depth])}" not in said
        if pattern in PASSING_BACK:
            return
