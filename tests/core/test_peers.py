import pytest

from remit import Agent, DefinitionError, Handoff, Note, System, Worker, workflow
from remit.testing import ScriptedModel, ToolCall
from remit.topologies import Peers
from tests.core.helpers import Gate, assert_valid, results, transfer


def lookup():
    return "secret row"


def desk(**options):
    options.setdefault("allowed_handoffs", {"a": {"b": "for billing"}, "b": ["a", "c"], "c": ["a"]})
    return Peers("desk", [Agent(name, tools=[lookup]) for name in "abc"], **options)


async def play(peers, *goals, **replies):
    with ScriptedModel(replies) as model:
        async with System(peers, model=model) as system:
            outcomes = [await system.run(goal, conversation="c") for goal in goals or ["help me"]]
    for request in model.requests:
        assert_valid(request)
    return outcomes[-1], model.requests


def moves(outcome):
    return [(move.source, move.move, move.target) for move in outcome.handoffs]


async def test_a_handoff_moves_ownership():
    outcome, (first, second) = await play(desk(), a=[transfer("b", "a charge")], b=["fixed"])
    assert (outcome.output, outcome.final_owner, outcome.handoff_depth) == ("fixed", "b", 1)
    assert outcome.handoffs[0].reason == "a charge" and set(outcome.usage.by_actor) == {"a", "b"}
    assert [spec["name"] for spec in first.tools] == ["lookup", "transfer_to_b"]
    assert "for billing" in first.tools[1]["description"]
    assert first.last_text == "help me" and "a charge" in second.last_text and second.last_text.endswith("help me")


async def test_any_other_target_is_refused():
    outcome, requests = await play(desk(), a=[transfer("c"), "myself, then"])
    assert results(requests[1])[0]["is_error"] and "may not hand off to 'c'" in requests[1].last_text
    assert (outcome.final_owner, outcome.handoffs) == ("a", ())


@pytest.mark.parametrize("insists", [False, True])
async def test_at_the_depth_limit_the_owner_is_told_once(insists):
    last = transfer("b") if insists else "my best"
    outcome, requests = await play(desk(max_handoff_depth=2), a=[transfer("b"), transfer("b"), last], b=[transfer("a")])
    assert "limit of 2 handoffs" in requests[-1].last_text and requests[-1].tools == requests[0].tools
    assert (outcome.current_owner, outcome.handoff_depth) == ("a", 2)
    if insists:
        assert (outcome.status, outcome.final_owner) == ("escalated", None) and "Path: a > b > a" in outcome.error
    else:
        assert outcome.output == "my best"


async def test_return_goes_back_to_the_sender_without_an_edge_or_depth():
    peers = desk(allowed_handoffs={"a": ["b"]}, return_policy={"b": "return"}, context="goal")
    outcome, requests = await play(peers, a=[transfer("b"), "so: 42"], b=["42"])
    assert moves(outcome) == [("a", "handoff", "b"), ("b", "return", "a")] and outcome.handoff_depth == 1
    assert '<remit:note kind="result" from="b">\n42\n' in requests[-1].last_text


async def test_finish_may_not_hand_on():
    outcome, requests = await play(desk(return_policy="finish"), a=[transfer("b")], b=[transfer("a"), "done"])
    assert [spec["name"] for spec in requests[1].tools] == ["lookup"] and outcome.final_owner == "b"


async def test_a_proposal_goes_to_the_most_recent_final_owner_else_the_first():
    outcome, _ = await play(desk(final_owner=["c", "b"]), a=["idea"], c=["approved"])
    assert (moves(outcome), outcome.output, outcome.handoff_depth) == ([("a", "proposal", "c")], "approved", 0)
    outcome, _ = await play(desk(final_owner=["c", "b"]), a=[transfer("b"), "idea"], b=[transfer("a"), "approved"])
    assert moves(outcome)[-1] == ("a", "proposal", "b") and outcome.final_owner == "b"


async def test_the_next_message_goes_to_the_last_owner_or_the_entry():
    outcome, requests = await play(desk(), "one", "two", a=[transfer("b")], b=["first", "second"])
    assert (outcome.final_owner, outcome.handoff_depth, requests[-1].last_text) == ("b", 0, "two")
    outcome, requests = await play(desk(next_turn="entry"), "one", "two", a=[transfer("b"), "second"], b=["first"])
    assert outcome.final_owner == "a" and 'from="b">\nfirst' in requests[-1].last_text


@pytest.mark.parametrize(
    ("context", "told"),
    [
        ("goal", []),
        ("conversation", ["earlier", "answered", "checking", "because"]),
        ("everything", ["earlier", "answered", "checking", "secret row", "because"]),
        (lambda notes: [note for note in notes if note.kind == "tool"], ["secret row"]),
    ],
)
async def test_what_travels_is_chosen_apart(context, told):
    replies = ["answered", ["checking", ToolCall("lookup")], transfer("b", "because")]
    _, requests = await play(desk(context=context), "earlier", "now", a=replies, b=["ok"])
    words = ["earlier", "answered", "checking", "secret row", "because"]
    assert [word for word in words if word in requests[-1].last_text] == told and len(requests[-1].messages) == 1


async def test_tools_run_first_and_only_the_first_handoff_counts():
    calls = [transfer("nobody"), transfer("c"), ToolCall("lookup"), transfer("a")]
    outcome, requests = await play(desk(), a=[transfer("b"), transfer("b")], b=[calls, "end"], c=[transfer("a")])
    answers = requests[-1].messages[2]["content"]
    assert [block.get("is_error", False) for block in answers] == [True, False, False, True]
    assert answers[2]["content"] == "secret row" and moves(outcome)[1] == ("b", "handoff", "c")


async def test_code_hands_off_and_the_owner_can_be_read_at_any_time():
    gate = Gate()
    first = Worker("first", lambda contract: Handoff(contract.goal, "why", context=[Note(source="first", text="x")]))
    async with System(Peers("desk", [first, gate.worker()])) as system:
        run = system.start("gate")
        await gate.arrived.get()
        assert run.current_owner == "gate" and system.snapshot().live_runs == {run.id: "gate"}
        gate.opened.set()
        assert (await run).final_owner == "gate"
        refused = await system.run("gat")
    assert (refused.status, refused.current_owner) == ("failed", "first") and "Did you mean 'gate'" in refused.error


def relay(name, target=None):
    return Worker(name, lambda contract: Handoff(target) if target else f"{name} did it")


async def test_depth_runs_through_nested_groups():
    inner = Peers("inner", [relay("x", "y"), relay("y")])
    async with System(Peers("outer", [relay("a", "inner"), inner])) as system:
        outcome = await system.run("go")
    assert (outcome.final_owner, outcome.handoff_depth, len(outcome.handoffs)) == ("y", 2, 2)
    async with System(Peers("outer", [relay("a", "inner"), inner], max_handoff_depth=1)) as system:
        outcome = await system.run("go")
    assert (outcome.status, outcome.current_owner) == ("escalated", "x") and "Path: a > inner > x" in outcome.error


async def test_a_group_that_was_delegated_to_owns_only_that_contract():
    group = Peers("group", [relay("x", "y"), relay("y")])

    @workflow(members=[group])
    async def boss(ctx, contract):
        return (await ctx.attempt(group, "go")).final_owner

    async with System(boss) as system:
        outcome = await system.run("go")
    assert (outcome.output, outcome.final_owner, outcome.handoffs) == ("y", "boss", ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_handoffs": {"a": ["bb"]}}, r"Peers\('desk'\): allowed_handoffs\['a'\] has 'bb'.*Did you mean 'b'"),
        ({"final_owner": "cc"}, "final_owner has 'cc'"),
        ({"allowed_handoffs": {"a": ["b", "c"]}, "final_owner": ["b"]}, "'c' has no way to a final owner"),
        ({"return_policy": {"b": "finish"}, "final_owner": ["a"]}, "'finish' but is no final_owner"),
        ({"return_policy": "retrun"}, "Did you mean 'return'"),
        ({"max_handoff_depth": None}, "whole number"),
        ({"allowed_handoffs": {"a": ["a"]}}, "itself"),
    ],
)
def test_bad_wiring_is_refused(options, message):
    with pytest.raises(DefinitionError, match=message):
        desk(**options)
