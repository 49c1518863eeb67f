import pytest

from remit import Agent, Budget, McpServer, Role, Smart, check, graph, pathways, tool, workflow
from remit.demos import desk as demo
from remit.topologies import Chain, EvaluatorOptimizer, ExecutorReviewer, Maker, Map, Parallel, Peers, Router
from tests.policy.helpers import hook
from tests.topologies.helpers import giving

A, B = Agent("a", max_turns=1), Agent("b", max_turns=2)


@tool
def pay():
    """Pay."""


@workflow(members=[A])
async def custom(ctx, contract):
    return await ctx.delegate(A, "Go.")


def role(**fields):
    return Role(role_id="r", **fields)


@pytest.mark.parametrize(
    ("root", "most"),
    [
        (giving("w", 1), 0),
        (Agent("t", tools=[pay]), 100),
        (Agent("t", mcp=[McpServer("absent", command="no-such-program")], max_turns=7), 7),
        (Chain("t", [A, B, A], retries=1), 8),
        (Parallel("t", [A], B), 3),
        (Map("t", A, B, max_items=10), 12),
        (Router("t", [A, B]), 5),
        (Maker("t", EvaluatorOptimizer("e", A, B)), 600),
        (Maker("t", A, budget=Budget(model_calls=9)), 9),
        (Chain("t", [custom]), None),
        (Agent("t", agents=[A]), None),
        (Agent("t", tools=[Smart()]), None),
        (Peers("t", [A, B], max_handoff_depth=2), 6),
        (Peers("t", [A, B], max_handoff_depth=2, return_policy="return", final_owner="a"), 20),
    ],
)
def test_most_calls(root, most):
    report = check(root)
    assert (report.most_calls, report.ok) == (most, True)


@pytest.mark.parametrize(
    ("root", "fault"),
    [
        (Chain("t", [A, Agent("a")]), "two actors are named 'a'"),
        (Agent("t", agents=[A], role=role(may_read=["docs"])), "cannot use 'agent__a'"),
        (Chain("t", [Agent("x", tools=[pay], role=role(may_write=["pay"]))], role=role(must_not=["pay"])), "above it"),
        (Agent("t", tools=[pay], role=role(must_not=["pay"], completion={"required_evidence": ["pay"]})), "evidence"),
        (ExecutorReviewer("t", A, B, required_evidence=["tests"]), "evidence of kind 'tests'"),
    ],
)
def test_faults(root, fault):
    report = check(root)
    assert not report.ok and fault in report.faults[0] and f"fault: {report.faults[0]}" in str(report)


@pytest.mark.parametrize(
    ("root", "warning"),
    [
        (Agent("t", tools=[pay], role=role(must_not=["pya"])), "bars nothing"),
        (ExecutorReviewer("t", A, Agent("x", tools=[pay])), "writes=()"),
        (Peers("t", [A, B], allowed_handoffs={}), "no handoff leads to 'b'"),
        (Peers("t", [Agent("x", hooks=[hook(on_submit=lambda goal, principal: None)]), B]), "put the hook on 't'"),
        (Maker("t", Maker("m", A)), "more model calls than the budget allows"),
    ],
)
def test_warnings(root, warning):
    report = check(root)
    assert report.ok and warning in report.warnings[0]


def test_the_graph_shows_handoffs_and_final_owners_and_keeps_text_as_text():
    reason = 'say "hi"|<b>\n%% `x` #1; end'
    peers = [Agent("end"), Chain("back_office", [A])]
    desk = Peers(
        "desk", peers, allowed_handoffs={"end": {"back_office": reason}}, return_policy="return", final_owner="end"
    )
    assert graph(desk).splitlines() == [
        "flowchart TD",
        '  n0["desk<br/>Peers"]',
        '  n1[["end<br/>Agent, final owner"]]',
        '  n2["back_office<br/>Chain"]',
        '  n3["a<br/>Agent"]',
        '  n0 -->|"entry"| n1',
        '  n1 ==>|"say #34;hi#34;#124;#60;b#62; #37;#37; #96;x#96; #35;1#59; end"| n2',
        '  n2 -.->|"returns"| n1',
        '  n2 -->|"step 1"| n3',
    ]


def test_the_graph_keeps_an_edge_whose_reason_looks_like_a_statement():
    desk = Peers("desk", [A, B], allowed_handoffs={"a": {"b": "direction LR\x1b"}})
    assert 'n1 ==>|"direction#32;LR"| n2' in graph(desk)


def test_compaction_is_counted_where_it_is_on():
    report = check(Chain("t", [A, Agent("x", max_turns=1, compact_at=None), B.replace(budget=Budget(model_calls=5))]))
    assert (report.most_calls, report.with_compaction) == (4, 10) and "compaction can make that 10" in str(report)


def test_the_shipped_desk_draws_no_warning():
    report = check(demo.desk)
    assert (report.warnings, report.most_calls) == ((), 500)


def test_pathways_are_the_arrows_of_the_graph_as_data():
    desk = Peers("desk", [Agent("triage"), Agent("till")], allowed_handoffs={"triage": {"till": "Money."}})
    assert pathways(Chain("line", [desk])) == [
        ("line", "desk", "delegation", "step 1"),
        ("desk", "triage", "delegation", "entry"),
        ("triage", "till", "handoff", "Money."),
    ]
