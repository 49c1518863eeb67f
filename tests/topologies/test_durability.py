"""Every topology survives a crash after any record, and can wait for several people at once."""

import asyncio

import pytest

from remit import Budget, MemoryStore, SqliteStore, System, Worker, workflow
from tests.topologies.world import PATTERNS, World


async def records_in(path, run_id):
    store = SqliteStore(path)
    await store.open()
    try:
        return await store.read("run", run_id)
    finally:
        await store.close()


async def store_with(records):
    store = MemoryStore()
    log = await store.claim("run", "r")
    for record in records:
        log.append(record)
    await log.release()
    return store


def steps(records, kind):
    return [record.step for record in records if record.kind == kind]


@pytest.mark.parametrize("pattern", PATTERNS)
async def test_a_crash_after_any_record_changes_nothing(pattern, tmp_path):
    world = World()
    root = world.pair(pattern)
    async with System(root, model=world.model, journal=tmp_path / "j.db") as system:
        whole = await system.run("Go.", run_id="r")
    assert whole.ok, whole.error
    records, payments, waits = await records_in(tmp_path / "j.db", "r"), sorted(world.effects), 0
    assert payments
    for length in range(1, len(records)):
        before = records[:length]
        world.effects.clear(), world.requests.clear()
        async with System(root, model=world.model, journal=(store := await store_with(before))) as system:
            outcome = await system.resume("r")
            while outcome.status == "waiting":
                assert outcome.waiting[0].kind == "unknown_effect"
                outcome, waits = await system.answer(outcome.waiting[0].id, text="paid"), waits + 1
            after = await store.read("run", "r")
        assert (outcome.output, outcome.final_owner) == (whole.output, whole.final_owner), (length, outcome.error)
        begun = {f"r:{step}" for step in steps(before, "intent")}
        assert not begun & {key for key, _ in world.effects}
        assert len(set(calls := steps(after, "model"))) == len(calls)
        if pattern != "race":
            assert sorted(world.effects) == [payment for payment in payments if payment[0] not in begun]
            assert len(world.requests) + len(steps(before, "model")) == whole.usage.model_calls
            assert (outcome.usage, sorted(outcome.caveats)) == (whole.usage, sorted(whole.caveats))
    assert waits


TOGETHER = {"parallel", "fan_in", "quorum", "race", "map", "orchestrator", "planner", "maker", "agents", "remembering"}


@pytest.mark.parametrize("pattern", PATTERNS)
async def test_approvals_are_answered_one_by_one_from_new_systems(pattern, tmp_path):
    free = World()
    async with System(free.pair(pattern), model=free.model) as system:
        expected = await system.run("Go.")
    world = World(approval=True)
    root, journal = world.pair(pattern), tmp_path / "j.db"
    async with System(root, model=world.model, journal=journal) as system:
        outcome = await system.run("Go.")
    assert len({question.id for question in outcome.waiting}) == (2 if pattern in TOGETHER else 1)
    approved = 0
    while outcome.status == "waiting":
        assert len(world.effects) == approved
        async with System(root, model=world.model, journal=journal) as system:
            outcome, approved = await system.answer(outcome.waiting[-1].id, approve=True), approved + 1
    assert (outcome.status, outcome.output, outcome.final_owner) == ("completed", expected.output, expected.final_owner)
    assert len(set(world.effects)) == len(world.effects) == approved
    assert len(world.requests) == outcome.usage.model_calls


@pytest.mark.parametrize("seed", range(30))
async def test_a_random_nesting_with_faults_resumes_from_anywhere(seed):
    world, store = World(seed, faults=0.1), MemoryStore()
    root = world.grow(2)
    async with System(root, model=world.model, journal=store) as system:
        whole = await system.run("Go.", run_id="r", budget=Budget(model_calls=world.random.choice([8, 300])))
        records = await store.read("run", "r")
    for length in [len(records) - 1, *world.random.sample(range(1, len(records)), min(5, len(records) - 1))]:
        world.effects.clear(), world.requests.clear()
        async with System(root, model=world.model, journal=await store_with(records[:length])) as system:
            outcome = await system.resume("r")
            while outcome.status == "waiting":
                outcome = await system.answer(outcome.waiting[0].id, text="paid")
        assert not {f"r:{step}" for step in steps(records[:length], "intent")} & {key for key, _ in world.effects}
        if length == len(records) - 1:
            assert (outcome.status, outcome.output, outcome.error) == (whole.status, whole.output, whole.error)
            assert not world.requests and (outcome.caveats, outcome.artifacts) == (whole.caveats, whole.artifacts)


@pytest.mark.parametrize("lag", range(6))
async def test_a_branch_cancelled_as_its_step_finished_leaves_no_more_on_replay(lag):
    async def dawdle(contract):
        for _ in range(contract.input):
            await asyncio.sleep(0)

    worker = Worker("worker", dawdle, idempotent=True)

    @workflow(members=[worker])
    async def race(ctx, contract):
        async def runner(ticks):
            await ctx.delegate(worker, ticks)
            ctx.publish("result", ticks)
            ctx.caveat(f"took {ticks}")

        async with ctx.branches() as branches:
            branches.start(runner(0))
            branches.start(runner(lag))
            await branches.next()
        await ctx.ask("Go on?")

    async with System(race, max_warm_runs=0) as system:
        parked = await system.run("Go.")
        outcome = await system.answer(parked.waiting[0].id, text="Yes.")
    assert outcome.ok and (outcome.artifacts, outcome.caveats) == (parked.artifacts, parked.caveats)
