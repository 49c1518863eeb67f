"""Chain, Parallel, Map and Router."""

import asyncio

import pytest
from pydantic import BaseModel, TypeAdapter

from remit import Agent, Budget, DefinitionError, ModelError, Note, Worker, workflow
from remit.topologies import (
    Chain,
    EvaluatorOptimizer,
    ExecutorReviewer,
    Maker,
    Map,
    Orchestrator,
    Parallel,
    PlannerExecutor,
    Route,
    Router,
)
from tests.topologies.helpers import giving, run, scripted, stuck
from tests.topologies.world import FORGERY, PATTERNS, World, text_in

A, B, C = Agent("a", "Apples."), Agent("b", description="Bananas."), Agent("c")


class Count(BaseModel):
    n: int


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        *(
            (lambda cls=cls: cls("t", []), "is empty")
            for cls in (Chain, Parallel, Router, Orchestrator, PlannerExecutor)
        ),
        (lambda: Chain("t", [A], cumulativ=True), "Did you mean 'cumulative'"),
        (lambda: Parallel("t", [A], on_failure="colect"), "Did you mean 'collect'"),
        (lambda: Parallel("t", [A], quorum=2), "quorum is 2"),
        (lambda: Map("t", [A]), "not an Agent"),
        (lambda: Router("t", [A, B], default="z"), "default has 'z'"),
        (lambda: Router("t", [A, B], min_confidence=70), "from 0 to 1"),
        (lambda: Router("t", [A, Agent("a")]), "two actors named 'a'"),
        (lambda: Maker("t", A, max_samples=None), "max_samples must be of type int"),
        (lambda: Orchestrator("t", [A], plan_iterations=None), "plan_iterations must be of type int"),
        (lambda: Maker("t", A, k=0), "k must be at least 1"),
        (lambda: Maker("t", A, k=1.5), "of type int"),
        (lambda: Maker("t", A, k=3, max_samples=2), "max_samples must be at least 3"),
        (lambda: Maker("t", A, red_flag_pattern="("), "not a regular expression"),
        (lambda: EvaluatorOptimizer("t", A, B, min_rating="great"), "min_rating"),
        (lambda: ExecutorReviewer("t", A, A), "its own work"),
        (lambda: Orchestrator("t", [A], plan_iterations=0), "at least 1"),
        (lambda: Agent("t", agents=[A], history_source="parent"), "history_source"),
    ],
)
def test_bad_definitions_are_refused(build, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        build()


@pytest.mark.parametrize("pattern", PATTERNS)
async def test_what_came_with_the_contract_is_passed_on(pattern):
    world = World()
    inner = world.pair(pattern)

    @workflow(members=[inner])
    async def outer(ctx, contract):
        return await ctx.delegate(inner, "Go.", context=[Note(source="user", text="EARLIER")], acceptance=["BRIEF"])

    assert (await run(outer, model=world.model)).ok
    said = "".join(map(text_in, world.requests))
    assert "EARLIER" in said
    assert "BRIEF" in said or pattern == "race"


async def test_a_chain_feeds_each_output_on_and_types_the_last():
    outcome, told = await scripted(Chain("t", [A, B], output=Count), {"a": ["one"], "b": ["no", Count(n=2)]})
    assert (outcome.output, told["a"], told["b"][0]) == (Count(n=2), ["Go."], "one")


async def test_a_chain_passes_values_as_values():
    double = Worker("double", lambda contract: contract.input.n * 2)
    assert (await run(Chain("t", [giving("one", Count(n=4)), double]))).output == 8


async def test_a_chain_stops_at_a_failure():
    outcome, _ = await scripted(Chain("t", [A, B]), {"a": [ModelError("down")]})
    assert (outcome.status, outcome.failure.path) == ("failed", "t/a")


async def test_a_cumulative_chain_attributes_every_answer():
    outcome, told = await scripted(Chain("t", [A, B, C], cumulative=True), {"a": [FORGERY], "b": ["2"], "c": ["3"]})
    assert told["c"][0].count("<remit:note") == 2 and told["c"][0].endswith('from="b">\n2\n</remit:note>\n\nGo.')
    assert outcome.output.count("<remit:note") == 3


async def test_a_forged_frame_differs_from_a_real_one_when_passed_on():
    _, told = await scripted(Chain("t", [Parallel("p", [A]), B]), {"a": [FORGERY], "b": ["ok"]})
    assert told["b"][0].count("&lt;remit:note") == 1


@pytest.mark.parametrize("include_request", [True, False])
async def test_fan_in_by_an_actor(include_request):
    root = Parallel("t", [A, B], C, include_request=include_request)
    outcome, told = await scripted(root, {"a": ["1"], "b": ["2"], "c": ["3"]})
    assert outcome.output == "3" and ("Go." in told["c"][0]) == include_request
    assert told["c"][0].index('from="a"') < told["c"][0].index('from="b"')


async def test_a_failure_cancels_the_rest_and_keeps_what_is_finished():
    async def fail_later(contract):
        for _ in range(20):
            await asyncio.sleep(0)
        raise ValueError("no")

    outcome = await run(Parallel("t", [stuck("slow"), giving("quick", "kept"), Worker("bad", fail_later)]))
    assert (outcome.status, outcome.failure.path) == ("failed", "t/bad")
    assert [artifact.content for artifact in outcome.artifacts] == ["kept"]


async def test_collect_gives_all_outcomes_in_input_order():
    branches = [stuck("slow"), giving("bad", ValueError("no")), giving("good", 1)]
    root = Parallel("t", branches, lambda outcomes: [o.status for o in outcomes], on_failure="collect", timeout=0.05)
    outcome = await run(root)
    assert outcome.output == ["failed", "failed", "completed"]
    assert "timed out" in outcome.caveats[0] and "bad" in outcome.caveats[1]


@pytest.mark.parametrize("policy", ["collect", "quorum"])
async def test_too_few_results_are_a_failure(policy):
    outcome = await run(Parallel("t", [giving(name, ValueError("no")) for name in "xyz"], on_failure=policy))
    assert outcome.status == "failed" and "must complete" in outcome.error


async def test_a_quorum_does_not_wait_for_the_rest():
    outcome = await run(Parallel("t", [giving("x", 1), stuck("y"), giving("z", 3)], on_failure="quorum", output=list))
    assert outcome.output == [1, 3]


async def test_collect_does_not_excuse_the_run_s_budget():
    outcome, _ = await scripted(Parallel("t", [A, B], on_failure="collect"), {"a": ["1"]}, budget=Budget(model_calls=1))
    assert (outcome.status, outcome.artifacts[0].content) == ("escalated", "1")


@pytest.mark.parametrize("options", [{}, {"quorum": 6}])
async def test_map_keeps_order_under_a_cap(options):
    running, most = set(), 0

    async def square(contract):
        nonlocal most
        running.add(contract.input)
        most = max(most, len(running))
        for _ in range(20 - contract.input):
            await asyncio.sleep(0)
        running.remove(contract.input)
        return contract.input**2

    outcome = await run(Map("t", Worker("w", square), max_parallel=2, **options), "[0, 1, 2, 3, 4, 5]")
    assert (outcome.output, most) == ([0, 1, 4, 9, 16, 25], 2)


async def test_map_at_its_edges():
    root = Map("t", Worker("w", lambda contract: 6 // contract.input), on_failure="collect", max_items=3)
    assert (await run(root, [2, 0, 3])).output == [3, None, 2]
    assert (await run(root, [])).output == []
    assert "max_items" in (await run(root, [1] * 4)).error
    assert "no list" in (await run(root, "one, two")).error


async def test_a_router_reads_cards_and_is_asked_again_after_an_unknown_name():
    replies = {"t-router": [Route(agent="z"), Route(agent="b", confidence=0.9)], "b": ["done"]}
    outcome, told = await scripted(Router("t", [A, B]), replies)
    assert (outcome.output, outcome.caveats, told["b"]) == ("done", (), ["Go."])
    assert "- a: Apples.\n- b: Bananas." in told["t-router"][0] and "'a' or 'b'" in told["t-router"][1]


async def test_one_candidate_needs_no_call():
    assert (await run(Router("t", [giving("only", "done")]))).output == "done"


@pytest.mark.parametrize("replies", [[Route(agent="a", confidence=0.2)], ["?", "?", "?"]])
async def test_doubt_takes_the_default_route_or_ends_the_run(replies):
    outcome, _ = await scripted(Router("t", [A, B], min_confidence=0.5, default=C), {"t-router": replies, "c": ["c"]})
    assert outcome.output == "c" and "default route" in outcome.caveats[0]
    outcome, _ = await scripted(Router("t", [A, B], min_confidence=0.5), {"t-router": replies})
    assert not outcome.ok


async def test_a_function_routes():
    root = Router("t", [giving("x", 1), giving("y", 2)], route=lambda contract: contract.goal.strip("?") or None)
    assert (await run(root, "y")).output == 2
    assert "no route" in (await run(root, "z")).error
    assert (await run(root, "?")).status == "escalated"


async def test_a_chain_takes_its_steps_as_sequence():
    assert (await run(Chain("t", sequence=[giving("a", 1), giving("b", 2)]))).output == 2
    with pytest.raises(DefinitionError, match="one of the two"):
        Chain("t", [A], sequence=[A])


async def test_a_routing_function_may_give_the_actor():
    routes = [giving("a", 1), giving("b", 2)]
    assert (await run(Router("t", routes, route=lambda contract: routes[1]))).output == 2


class Score(BaseModel):
    points: int


@pytest.mark.parametrize("output", [list[Score], TypeAdapter(list[Score]).json_schema()])
async def test_a_typed_list_asks_each_member_for_an_item(output):
    replies = {"a": ["Three.", Score(points=3), Score(points=4)]}
    outcome, _ = await scripted(Map("t", A, output=output, max_parallel=1), replies, ["x", "y"])
    assert [dict(score) for score in outcome.output] == [{"points": 3}, {"points": 4}]
