"""Whoever decides what follows a failed contract hears what it had done. No declared write is repeated unasked."""

import pytest

from remit import Agent, ModelError, ResultUnknown, System, ToolSearch, Toolset, Worker, tool
from remit.testing import ScriptedModel, ToolCall, replay
from remit.topologies import (
    Assignment,
    Chain,
    Decision,
    Evaluation,
    EvaluatorOptimizer,
    Maker,
    Orchestrator,
    Peers,
    Plan,
    PlannerExecutor,
    PlanStep,
    StepReport,
)

PAY, DOWN = ToolCall("pay"), ModelError("The model is down.")
NOT_UNDONE = "(it had called pay, and that is not undone)"


def above(kind, clerk):
    """The root, the name of whoever decides in it, and that one's request for work."""
    if kind is Agent:
        return Agent("t", agents=[clerk]), "t", ToolCall("agent__clerk", {"message": "Pay."})
    if kind is Orchestrator:
        return kind("t", [clerk]), "t-planner", Decision(steps=[[Assignment(worker="clerk", objective="Pay.")]])
    return kind("t", [clerk]), "t-planner", Plan(steps=[PlanStep(id="s", executor="clerk", objective="Pay.")])


@pytest.mark.parametrize("kind", [Agent, Orchestrator, PlannerExecutor])
async def test_work_that_failed_after_a_declared_write_is_not_repeated_without_a_persons_word(tmp_path, kind):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", description="Pay.", writes=("ledger",))
    root, decider, order = above(kind, Agent("clerk", tools=[pay]))
    model = ScriptedModel({decider: [order, order, "Not paid again."], "clerk": [PAY, DOWN]})
    options = {"model": model, "journal": tmp_path / "j.db"}
    async with System(root, **options) as system:
        [question] = (await system.run("Go.")).waiting
    async with System(root, **options) as system:
        outcome = await system.answer(question.id, approve=False)
    assert paid == [1] and NOT_UNDONE in outcome.caveats[0]
    assert (await replay(root, options["journal"], outcome.run_id)).status == outcome.status


def refuse():
    raise ValueError("No such account.")


@pytest.mark.parametrize("kind", [Agent, Orchestrator, PlannerExecutor])
@pytest.mark.parametrize(
    ("fn", "options", "is_told"),
    [
        (lambda: "Paid.", {}, True),
        (lambda: "Paid.", {"idempotent": True, "writes": ("ledger",)}, False),
        (lambda: "Paid.", {"writes": ()}, False),
        (refuse, {"writes": ("ledger",)}, False),
    ],
    ids=["undeclared", "idempotent", "reads", "failed"],
)
async def test_the_decider_is_told_of_calls_that_may_have_changed_the_world(kind, fn, options, is_told):
    root, decider, order = above(kind, Agent("clerk", tools=[tool(fn, name="pay", description="Pay.", **options)]))
    model = ScriptedModel({decider: [order, order, DOWN], "clerk": [PAY, DOWN, DOWN]})
    async with System(root, model=model) as system:
        assert not (await system.run("Go.")).waiting
    second = [request for request in model.requests if request.agent == decider][1]
    assert (NOT_UNDONE in second.last_text) == is_told


class Ledger(Toolset):
    def __init__(self, fn):
        self._tools = [tool(fn, name="pay", description="Pay.", writes=("ledger",))]

    async def tools(self, ctx):
        return self._tools


def hang_up():
    raise ResultUnknown("The bank hung up.")


@pytest.mark.parametrize("fn", [lambda: "Paid.", hang_up], ids=["paid", "unknown"])
async def test_a_plan_waits_whether_or_not_the_result_is_known_and_wherever_the_tool_came_from(fn):
    root, decider, order = above(PlannerExecutor, Agent("clerk", tools=[Ledger(fn)]))
    async with System(root, model=ScriptedModel({decider: [order, order], "clerk": [PAY, DOWN]})) as system:
        [question] = (await system.run("Go.")).waiting
    assert NOT_UNDONE in question.prompt


async def test_after_a_blocker_the_planner_is_told_and_decides():
    root, decider, order = above(PlannerExecutor, Agent("clerk", tools=[Ledger(lambda: "Paid.")]))
    reports = [PAY, StepReport(blocker="No receipt."), StepReport(observations="Sent.")]
    model = ScriptedModel({decider: [order, order], "clerk": reports})
    async with System(root, model=model) as system:
        assert (await system.run("Go.")).output == "Sent."
    assert f"No receipt. {NOT_UNDONE}" in model.requests[-2].last_text


def desk_with_a_clerk(paid):
    pay = tool(lambda: paid.append(1), name="pay", description="Pay.", writes=("ledger",))
    return Agent("desk", agents=[Agent("clerk", tools=[pay])])


ORDER, REWORDED = (ToolCall("agent__clerk", {"message": text}) for text in ("Pay.", "Try again."))
PLAN = Plan(steps=[PlanStep(id="s", executor="desk", objective="Pay.")])


@pytest.mark.parametrize(
    ("build", "script"),
    [
        (
            lambda desk: EvaluatorOptimizer("t", desk, Agent("judge")),
            {"desk": [ORDER, "It failed.", REWORDED], "judge": [Evaluation(rating="POOR", feedback="Not paid.")]},
        ),
        (
            lambda desk: Peers("t", [desk, Agent("other")]),
            {
                "desk": [ORDER, ToolCall("transfer_to_other", {"reason": "Help."}), REWORDED],
                "other": [ToolCall("transfer_to_desk", {"reason": "Yours."})],
            },
        ),
        (
            lambda desk: PlannerExecutor("t", [desk]),
            {"t-planner": [PLAN, PLAN], "desk": [ORDER, StepReport(blocker="The clerk failed.")]},
        ),
    ],
    ids=["next draft", "handoff and back", "reported as a blocker"],
)
async def test_a_failed_sub_agents_write_is_not_repeated_unasked_in_its_callers_next_contract(build, script):
    root = build(desk_with_a_clerk(paid := []))
    async with System(root, model=ScriptedModel(script, clerk=[PAY, DOWN, PAY, "Paid."])) as system:
        [question] = (await system.run("Go.")).waiting
    assert (question.kind, paid) == ("approval", [1])


async def test_a_step_that_wrote_and_is_not_accepted_is_not_repeated_unasked():
    root = PlannerExecutor("t", [Agent("desk", tools=[Ledger(lambda: "Paid.")])], accept=lambda step, output: False)
    model = ScriptedModel({"t-planner": [PLAN, PLAN], "desk": [PAY, StepReport(observations="Paid.")]})
    async with System(root, model=model) as system:
        [question] = (await system.run("Go.")).waiting
    assert NOT_UNDONE in question.prompt


async def test_a_sub_agents_failure_asks_nothing_of_another_step():
    agent, _, order = above(Agent, Agent("clerk", tools=[Ledger(lambda: "Paid.")]))
    again = ToolCall("agent__clerk", {"message": "Pay the next."})
    model = ScriptedModel(t=[order, "Failed.", again, "Done."], clerk=[PAY, DOWN, "Fine."])
    async with System(Chain("both", [agent, agent]), model=model) as system:
        assert (await system.run("Go.")).output == "Done."


async def test_rewording_a_sub_agents_task_does_not_spare_the_approval_but_the_next_turn_does():
    root, _, order = above(Agent, Agent("clerk", tools=[Ledger(lambda: "Paid.")]))
    reworded = ToolCall("agent__clerk", {"message": "Try again."})
    model = ScriptedModel(t=[order, reworded, "Sorry.", reworded, "Done."], clerk=[PAY, DOWN, "Fine."])
    async with System(root, model=model) as system:
        [question] = (await system.run("Go.", conversation="c")).waiting
        assert (await system.answer(question.id, approve=False)).output == "Sorry."
        assert (await system.run("Now do.", conversation="c")).output == "Done."


async def test_a_worker_that_had_finished_inside_the_failed_step_is_named():
    root, decider, order = above(Agent, Chain("clerk", [Worker("pay", lambda contract: "Paid."), Agent("mail")]))
    model = ScriptedModel({decider: [order, "Sorry."], "mail": [DOWN]})
    async with System(root, model=model) as system:
        await system.run("Go.")
    assert NOT_UNDONE in model.requests[-1].last_text


async def test_a_voter_may_search_among_tools_that_only_read():
    look = tool(lambda: "Seen.", name="look", description="Look.", writes=())
    vote = Maker("vote", Agent("a", tools=[ToolSearch(), look]), k=1)
    async with System(vote, model=ScriptedModel(a=["yes"])) as system:
        assert (await system.run("Go.")).output == "yes"
