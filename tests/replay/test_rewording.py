"""A new wording of Remit's own prompts strands no run."""

import pytest

from tests.format_1.observing import finish, open_system
from tests.format_1.scenarios import SCENARIOS
from tests.format_1.stores import SqliteFile, load
from tests.format_1.world import World as OldWorld
from tests.replay.helpers import approve_all, flow, in_memory
from tests.replay.upheavals import reword_prompts
from tests.topologies.world import PATTERNS, World


@in_memory
@pytest.mark.parametrize("pattern", PATTERNS)
async def test_a_run_goes_on_when_the_prompts_are_reworded_at_every_wait(site, monkeypatch, pattern):
    world = World(approval=True)

    async def deploy():
        topology = world.pair(pattern)

        async def handler(ctx):
            output = await ctx.delegate(topology, "Go.")
            await ctx.ask("Fine?", kind="approval")  # So that the whole of the topology's work is replayed too.
            return output

        return await site.deploy(flow(handler, topology), model=world.model)

    system = await deploy()
    expected = await approve_all(system, await system.run("Go."))
    outcome = await system.run("Go.")
    while outcome.status == "waiting":
        reword_prompts(monkeypatch)
        outcome = await (await deploy()).answer(outcome.waiting[0].id, approve=True)
    assert (outcome.status, outcome.output) == ("completed", expected.output)


@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if "sqlite" in scenario.stores])
async def test_a_run_of_format_1_finishes_under_reworded_prompts(name, tmp_path, monkeypatch):
    scenario, place, expected = SCENARIOS[name], SqliteFile(tmp_path), load("expected")[name]["sqlite"]
    await place.restore(load("sqlite")[name])
    reword_prompts(monkeypatch)
    async with open_system(scenario, world := OldWorld(tmp_path), place) as system:
        finished = await finish(system, scenario, world, expected["read"]["runs"], approve=True)
    assert finished["effects"] == expected["approved"]["effects"]
    for id, result in expected["approved"]["results"].items():
        assert [finished["results"][id][part] for part in ("status", "output")] == [result["status"], result["output"]]
