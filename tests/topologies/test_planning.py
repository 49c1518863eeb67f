"""Orchestrator and PlannerExecutor."""

import asyncio

import pytest

from remit import Agent, Budget, ModelError, ResultUnknown, System, Verdict, Worker
from remit.testing import ScriptedModel, ToolCall, replay
from remit.topologies import Assignment, Decision, Orchestrator, Plan, PlannerExecutor, PlanStep, StepReport
from tests.mcp_client.servers import raw
from tests.topologies.helpers import giving, run, scripted

DONE, PASS = Decision(is_complete=True), Verdict(verdict="pass")
ENDING = {"t-writer": ["answer"], "t-checker": [PASS]}


def step(*tasks):
    return Decision(steps=[list(tasks)])


def task(worker, objective="Do it.", **fields):
    return Assignment(worker=worker, objective=objective, **fields)


def plan(**steps):
    """Each step is `id="executor dependency dependency"`."""
    listed = [(id, *text.split()) for id, text in steps.items()]
    return Plan(steps=[PlanStep(id=id, executor=by, objective=id, depends_on=needs) for id, by, *needs in listed])


async def test_workers_run_together_and_one_worker_s_tasks_share_a_history():
    barrier = asyncio.Barrier(2)

    async def meet(contract):
        await barrier.wait()

    workers = [Worker("x", meet), Worker("y", meet), Agent("a")]
    tasks = step(task("x"), task("a", "First.", acceptance=["short"]), task("y"), task("a", "Second."))
    with ScriptedModel({"t-planner": [tasks, DONE], "a": ["1", "2"], **ENDING}) as model:
        assert (await run(Orchestrator("t", workers), "PRIVATE", model)).output == "answer"
    first, second = (request for request in model.requests if request.agent == "a")
    assert "- short" in first.last_text and "PRIVATE" not in first.last_text
    assert (len(second.messages), second.last_text) == (3, "Second.")


async def test_results_are_summaries_until_opened():
    def write(contract, ctx):
        ctx.publish("table", "ROWS", "the figures")
        return "x" * 5_000 + "END"

    planner = [step(task("w")), Decision(open=["r1"]), step(task("a", inputs=["r1"])), DONE]
    root = Orchestrator("t", [Worker("w", write), Agent("a")])
    _, told = await scripted(root, {"t-planner": planner, "a": ["ok"], **ENDING})
    assert ["END" in text for text in told["t-planner"]] == [False, False, True, False]
    assert "the figures" in told["t-planner"][1] and "ROWS" not in told["t-planner"][1]
    assert "END" in told["a"][0]


async def test_the_planner_hears_of_missing_and_conflicting_results():
    workers = [giving("x", "4"), giving("y", "5"), giving("bad", ValueError("down"))]
    tasks = [task("x", "X", subject="sum"), task("y", "Y", subject="sum"), task("bad")]
    planner = [Decision(steps=[tasks, [task("x", "LATER")]]), DONE]
    outcome, told = await scripted(Orchestrator("t", workers), {"t-planner": planner, **ENDING})
    assert all(part in told["t-planner"][1] for part in ("r1 and r2", "down", 'Not started, after that failure: ["LAT'))
    assert "gave no result" in outcome.caveats[0]


async def test_a_task_is_held_to_its_tools_and_its_share():
    used = []

    def look():
        used.append("look")

    def erase():
        used.append("erase")

    planner = [step(task("a", tools=["look"], budget_share=0.2)), DONE]
    replies = {"t-planner": planner, "a": [ToolCall("erase"), ToolCall("look")], **ENDING}
    root = Orchestrator("t", [Agent("a", tools=[look, erase])])
    outcome, _ = await scripted(root, replies, budget=Budget(model_calls=11))
    assert used == ["look"] and outcome.ok and "model_calls=2" in outcome.caveats[0]


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (step(task("xx")), "no worker 'xx'"),
        (step(task("x", inputs=["r1"])), "no id 'r1'"),
        (step(task("x", tools=["rm"])), "no tool 'rm'"),
        (step(task("x", budget_share=0.6), task("x", budget_share=0.6)), "more than 1"),
        (Decision(steps=[[task("x")], [task("x")]]), "one step at a time"),
        (Decision(), "Give steps"),
    ],
)
async def test_a_bad_decision_is_asked_for_again_and_then_fails(bad, complaint):
    root = Orchestrator("t", [giving("x", 1)], plan_type="iterative")
    outcome, told = await scripted(root, {"t-planner": [bad] * 3})
    assert outcome.status == "failed" and complaint in outcome.error and complaint in told["t-planner"][1]


async def test_a_failed_check_goes_back_to_the_planner():
    checker = [Verdict(verdict="pass", failed_criteria=["no total"]), PASS]
    replies = {"t-planner": [DONE, step(task("x")), DONE], "t-writer": ["thin", "full"], "t-checker": checker}
    outcome, told = await scripted(Orchestrator("t", [giving("x", 1)]), replies)
    assert outcome.output == "full" and "no total" in told["t-planner"][1]


async def test_iterations_are_bounded_and_results_are_kept():
    root = Orchestrator("t", [giving("x", 1)], plan_iterations=2)
    outcome, _ = await scripted(root, {"t-planner": [step(task("x"))] * 3})
    assert outcome.failure.kind == "plan_iterations"
    assert [artifact.content for artifact in outcome.artifacts if artifact.kind == "result"] == [1, 1]


async def test_a_step_starts_the_moment_that_it_is_ready():
    started = asyncio.Event()

    async def work(contract):
        if contract.goal == "slow":
            await started.wait()
        elif contract.goal == "second":
            started.set()
        return "+".join([*(note.text for note in contract.context if note.kind == "result"), contract.goal])

    steps = plan(slow="w", first="w", second="w first", end="w slow second")
    outcome, _ = await scripted(PlannerExecutor("t", [Worker("w", work)]), {"t-planner": [steps]})
    assert outcome.output == "step slow: slow+step second: step first: first+second+end"


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (plan(one="a two", two="a one"), "cycle"),
        (plan(one="z"), "no executor 'z'"),
        (plan(one="a nil"), "no step 'nil'"),
        (Plan(steps=plan(one="a").steps * 2), "Two steps"),
        (Plan(), "no steps"),
    ],
)
async def test_a_bad_plan_runs_nothing(bad, complaint):
    outcome, told = await scripted(PlannerExecutor("t", [Agent("a")]), {"t-planner": [bad] * 3})
    assert outcome.status == "failed" and complaint in outcome.error and complaint in told["t-planner"][1]


@pytest.mark.parametrize(
    "trouble",
    [
        StepReport(blocker="locked"),
        StepReport(observations="half", unmet_criteria=["whole"]),
        StepReport(observations="WRONG"),
        ModelError("down"),
        "not a report, which would take a second call",
    ],
)
async def test_trouble_brings_a_new_version_that_keeps_finished_steps(trouble):
    root = PlannerExecutor(
        "t",
        [Agent("a"), Agent("b")],
        accept=lambda step, output: ["right"] if output == "WRONG" else [],
        step_budget=Budget(model_calls=1),
    )
    plans = [plan(one="a", two="b one"), plan(one="a", three="b one")]
    replies = {"t-planner": plans, "a": [StepReport(observations="ONE")], "b": [trouble, StepReport(observations="3")]}
    outcome, told = await scripted(root, replies)
    assert outcome.output == "3" and "ONE" in told["b"][1] and "step two: " in told["t-planner"][1]
    assert [a.summary for a in outcome.artifacts if a.kind == "plan"] == ["version 1", "version 2"]


async def test_a_changed_dependency_is_done_again_with_what_was_built_on_it():
    ran = []

    async def work(contract):
        ran.append(contract.goal)
        return StepReport(changed_dependencies=["one"]) if ran[3:] == ["end"] else "ok"

    steps = plan(other="w", one="w other", two="w one", end="w two")
    assert (await run(PlannerExecutor("t", [Worker("w", work)], planner=giving("p", steps)))).ok
    assert ran[4:] == ["one", "two", "end"]


async def test_replanning_is_bounded():
    root = PlannerExecutor("t", [giving("w", StepReport(blocker="locked"))], max_replans=1)
    outcome, _ = await scripted(root, {"t-planner": [plan(one="w")] * 2})
    assert outcome.status == "escalated" and "locked" in outcome.error
    outcome, _ = await scripted(root, {"t-planner": [Plan(impossible="no key")]})
    assert outcome.status == "escalated" and "no key" in outcome.error


async def test_the_last_step_gives_the_typed_output():
    replies = {"t-planner": [plan(one="a", two="a"), plan(one="a", two="a one")], "a": [StepReport(), "[1, 2]"]}
    assert (await scripted(PlannerExecutor("t", [Agent("a")], output=list[int]), replies))[0].output == [1, 2]


async def test_an_orchestrator_that_hits_a_limit_keeps_the_finished_tasks_of_that_step():
    root = Orchestrator("t", agents=[giving("free", "Done."), Agent("a")], plan_iterations=-1)
    outcome, _ = await scripted(root, {"t-planner": [step(task("free"), task("a"))]}, budget=Budget(model_calls=1))
    assert (outcome.status, outcome.failure.kind, root.plan_iterations) == ("escalated", "budget", 20)
    assert [artifact.content for artifact in outcome.artifacts if artifact.kind == "result"] == ["Done."]


async def test_the_planner_s_prompt_stops_growing_and_old_results_can_still_be_opened():
    decisions = [step(task("a", f"Job {number}.")) for number in range(100)]
    decisions[0].memo = "REMEMBER"
    replies = {"t-planner": [*decisions, Decision(open=["r1"]), DONE], "a": ["FIRST", *["later"] * 99], **ENDING}
    outcome, told = await scripted(Orchestrator("t", [Agent("a")], plan_iterations=100), replies)
    *_, before, after = told["t-planner"]
    assert outcome.ok and len(before) < 1.05 * len(told["t-planner"][50])
    assert "REMEMBER" in before and "FIRST" not in before and "FIRST" in after and "FIRST" in told["t-writer"][0]


async def test_shares_must_leave_something_for_each_task():
    replies = {"t-planner": [step(task("a", budget_share=1), task("a")), DONE], **ENDING}
    _, told = await scripted(Orchestrator("t", [Agent("a")]), replies)
    assert "leave nothing for a task" in told["t-planner"][1]


async def test_accept_may_say_yes_or_no():
    root = PlannerExecutor("t", [Agent("a")], accept=lambda step, output: output == "good")
    reports = [StepReport(observations="bad"), StepReport(observations="good")]
    outcome, _ = await scripted(root, {"t-planner": [plan(one="a")] * 2, "a": reports})
    assert outcome.output == "good" and "not accepted" in outcome.caveats[0]


async def test_an_empty_report_is_no_answer():
    root = PlannerExecutor("t", [Agent("a")], max_replans=0)
    outcome, _ = await scripted(root, {"t-planner": [plan(one="a")], "a": [StepReport()]})
    assert outcome.status == "escalated" and "report is empty" in outcome.error


async def test_a_plan_full_of_faults_is_told_the_first_ten():
    broken = plan(**{f"step{number}": f"a stage{number}" for number in range(30)})
    replies = {"t-planner": [broken, plan(one="a")], "a": [StepReport(observations="x")]}
    _, told = await scripted(PlannerExecutor("t", [Agent("a")]), replies)
    assert told["t-planner"][1].count("There is no step") == 10


async def test_a_task_s_tools_also_limit_the_worker_s_mcp_servers(tmp_path):
    tasks = step(task("a", tools=[]), task("a", "Again.", tools=["raw"]))
    with ScriptedModel({"t-planner": [tasks, DONE], "a": ["one", "two"], **ENDING}) as model:
        assert (await run(Orchestrator("t", [Agent("a", mcp=[raw(tmp_path)])]), model=model)).ok
    assert [bool(request.tools) for request in model.requests if request.agent == "a"] == [False, True]


@pytest.mark.parametrize(("approve", "status", "tries"), [(True, "completed", 2), (False, "escalated", 1)])
@pytest.mark.parametrize("kind", [PlannerExecutor, Orchestrator])
@pytest.mark.parametrize("then", [{"name": "pay"}, {"name": "settle", "was": "pay"}], ids=["same", "renamed"])
async def test_work_that_may_have_taken_effect_is_not_planned_again_without_a_persons_word(
    tmp_path, kind, approve, status, tries, then
):
    entered = []

    async def pay(contract):
        entered.append(contract.goal)
        if len(entered) == 1:
            raise ResultUnknown("the bank hung up")
        return "Paid."

    objectives = ["Pay it.", "Pay it, please."]
    if kind is Orchestrator:
        decisions = [*(step(task("pay", each)) for each in objectives), DONE]
    else:
        decisions = [Plan(steps=[PlanStep(id="a", executor="pay", objective=each)]) for each in objectives]
    root = kind("t", [Worker("pay", pay)])
    options = {"model": ScriptedModel({"t-planner": decisions, **ENDING}), "journal": tmp_path / "j.db"}
    async with System(root, **options) as system:
        [question] = (await system.run("go")).waiting
    assert "the bank hung up" in question.prompt and len(entered) == 1
    root = kind("t", [Worker(fn=pay, **then)])
    async with System(root, **options) as system:
        outcome = await system.answer(question.id, approve=approve)
    assert (outcome.status, len(entered)) == (status, tries)
    assert (await replay(root, options["journal"], outcome.run_id)).status == status


async def test_an_accept_function_that_gives_none_accepts_nothing():
    planner = Worker("planner", lambda contract: Plan(steps=[PlanStep(id="a", executor="w", objective="Match.")]))
    root = PlannerExecutor("t", [Worker("w", lambda contract: "Mismatch.")], planner=planner, accept=lambda *_: None)
    async with System(root) as system:
        outcome = await system.run("go")
    assert outcome.status == "failed" and "accept must give True, False or" in outcome.error
