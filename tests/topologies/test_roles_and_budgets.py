import asyncio

import pytest
from pydantic import BaseModel

from remit import (
    Agent,
    Budget,
    DefinitionError,
    Escalate,
    Grant,
    Media,
    Note,
    Permit,
    Role,
    Settings,
    Worker,
    load_role,
    tool,
    workflow,
)
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from remit.topologies import Chain, Maker, Map, Parallel, Peers, Plan, PlannerExecutor, PlanStep, Router
from tests.topologies.helpers import giving, run, scripted, stuck


def role(**fields):
    return Role(role_id="r", **fields)


@tool(reads=("docs",), writes=())
async def read():
    return "read"


@tool(writes=("docs",))
async def write():
    return "write"


@tool
async def shell():
    return "shell"


def worker(name="a", **options):
    return Agent(name, tools=[read, write, shell], **options)


async def usable(root, before=None):
    """The tools that agent `a` is offered, which must be those that run when it calls them all."""
    calls = [ToolCall(name) for name in ("read", "write", "shell")]
    model = ScriptedModel({"a": [calls, "done"], **(before or {})})
    assert (await run(root, model=model)).ok
    request = [request for request in model.requests if request.agent == "a"][-1]
    ran = [block["content"] for block in request.messages[-1]["content"] if not block.get("is_error")]
    assert ran == [spec["name"] for spec in request.tools if not spec["name"].startswith("transfer_to_")]
    return " ".join(ran)


@pytest.mark.parametrize(
    ("fields", "tools"),
    [
        ({}, "read write shell"),
        ({"may_read": ["*"]}, "read"),
        ({"may_read": ["docs", "write"]}, "read"),
        ({"may_read": ["shell"]}, "shell"),
        ({"may_write": ["docs"]}, "read write"),
        ({"may_write": []}, ""),
        ({"must_not": ["DOCS"]}, "shell"),
        ({"may_write": ["*"], "must_not": ["sh*"]}, "read write"),
    ],
)
async def test_a_role_binds_tools_at_any_depth(fields, tools):
    assert await usable(worker(role=role(**fields))) == tools
    grasping = worker(role=role(may_write=["*"], may_delegate=Permit(may_write=["*"])))
    assert await usable(Chain("top", [Parallel("p", [grasping])], role=role(**fields))) == tools


async def test_a_parent_may_delegate_what_it_may_not_use_but_not_what_it_must_not():
    manager = role(may_read=["agent__*"], may_delegate=Permit(may_write=["*"]), must_not=["shell"])
    boss = Agent("boss", agents=[worker()], role=manager)
    assert await usable(boss, {"boss": [ToolCall("agent__a", {"message": "Go."}), "done"]}) == "read write"


async def test_a_peer_s_ceiling_is_the_task_s():
    desk = Peers("desk", [Agent("front", role=role(may_write=[])), worker()], role=role(must_not=["shell"]))
    assert await usable(desk, {"front": [ToolCall("transfer_to_a", {"reason": "Yours."})]}) == "read write"


async def test_receives_limits_what_a_contract_carries():
    inner = Worker("w", lambda c: [len(c.context), len(c.artifacts), len(c.attachments)], role=role(receives=["spec"]))

    @workflow(members=[inner])
    async def outer(ctx, contract):
        return await ctx.delegate(
            inner,
            "Go.",
            context=[Note(source="x", text="1", kind=kind) for kind in ("spec", "gossip")],
            artifacts=[ctx.publish(kind, "1") for kind in ("spec", "salary")],
            attachments=[Media(media_type="image/png", data=b"1")],
        )

    outcome = await run(outer)
    assert outcome.output == [1, 1, 0] and "attachment, gossip, salary" in outcome.caveats[0]


@pytest.mark.parametrize(
    ("act", "complaint"),
    [(lambda c, ctx: ctx.open(c.artifacts[0]), "may not read"), (lambda c, ctx: ctx.publish("spec", 1), "not write")],
)
async def test_a_role_binds_artifacts(act, complaint):
    steps = [Worker("x", lambda c, ctx: ctx.publish("salary", 1)), Worker("y", act, role=role(may_read=["spec"]))]
    assert complaint in (await run(Chain("t", steps, cumulative=True))).error


class Finding(BaseModel):
    text: str


async def test_completion_demands_its_schema_and_evidence():
    strict = role(completion={"schema": Finding, "required_evidence": ["read"]})
    found = Finding(text="x")
    outcome, told = await scripted(worker(role=strict), {"a": ["words", found, ToolCall("read"), found]})
    assert outcome.output == {"text": "x"} and outcome.evidence_refs and "required evidence" in told["a"][2]
    assert "evidence" in (await run(giving("w", found, role=strict))).error
    outcome, _ = await scripted(Chain("t", [worker()], role=strict), {"a": [ToolCall("read"), found]})
    assert outcome.ok


async def test_only_listed_reasons_escalate():
    wary = role(escalates_when=["fraud"])
    replies = [ToolCall("escalate", {"reason": reason, "detail": "odd"}) for reason in ("boredom", "fraud")]
    outcome, told = await scripted(Agent("a", role=wary), {"a": replies})
    assert (outcome.status, outcome.failure.kind) == ("escalated", "fraud") and "may not escalate" in told["a"][1]
    assert (await run(giving("w", Escalate("no", reason="boredom"), role=wary))).status == "failed"


ROLE = "role_id: checker\n\nmay_read: [docs]\ncompletion:\n  required_evidence:\n    - read\n"


def test_a_role_from_a_file_as_people_save_it(tmp_path):
    (path := tmp_path / "role.YAML").write_text(ROLE, encoding="utf-8-sig", newline="\r\n")
    assert load_role(path) == Role(role_id="checker", may_read=["docs"], completion={"required_evidence": ["read"]})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (ROLE.replace("may_read", "may_raed"), r"role.yaml:3: .*Did you mean 'may_read'"),
        (ROLE.replace("required_", "require_"), r"role.yaml:5: .*Did you mean 'required_evidence'"),
        (ROLE.replace("[docs]", "docs"), r"role.yaml:3: may_read"),
        ("purpose: none\n", "role_id"),
    ],
)
def test_a_bad_role_file_names_the_line(text, complaint, tmp_path):
    (path := tmp_path / "role.yaml").write_text(text)
    with pytest.raises(DefinitionError, match=complaint):
        load_role(path)


def wordy(price=(1_000, 1_000)):
    async def reply(request):
        await asyncio.sleep(0)
        return "word " * 40

    return FunctionModel(reply, price=price)


WIDE = Map("wide", Agent("a", settings=Settings(max_tokens=500)))


@pytest.mark.parametrize(("field", "limit"), [("model_calls", 17), ("tokens", 2_000), ("cost", 2.0)])
@pytest.mark.parametrize("on_subtree", [False, True])
async def test_a_wide_fan_out_cannot_overshoot(field, limit, on_subtree):
    budget = Budget(**{field: limit})
    root = Chain("t", [WIDE.replace(budget=budget) if on_subtree else WIDE])
    outcome = await run(root, ["Go."] * 200, wordy(), budget=None if on_subtree else budget)
    assert (outcome.status, outcome.failure.kind, outcome.current_owner) == ("escalated", "budget", "t")
    assert 0.9 * limit <= getattr(outcome.usage, field) <= limit
    assert outcome.usage.model_calls - 1 <= len(outcome.artifacts) <= outcome.usage.model_calls


@pytest.mark.parametrize("budget", [Budget(tokens=2_800), Budget(cost=2.8), Budget(model_calls=50)])
async def test_reservations_do_not_starve_a_run_that_fits(budget):
    outcome = await run(WIDE, ["Go."] * 50, wordy(), budget=budget)
    assert outcome.ok and outcome.usage.tokens == 2_600


async def test_one_subtree_s_budget_does_not_end_its_sibling():
    root = Parallel("t", [Chain("c", [Agent("poor", budget=Budget(model_calls=0))]), Agent("a")], on_failure="collect")
    outcome = await run(root, model=wordy())
    assert outcome.ok and "model_calls=0" in outcome.caveats[0]


async def test_a_member_s_own_budget_does_not_hide_that_the_run_s_is_spent():
    root = Parallel("t", [Agent(name, budget=Budget(model_calls=9)) for name in "ab"], on_failure="collect")
    assert (await run(root, model=wordy(), budget=Budget(model_calls=1))).status == "escalated"


async def test_a_child_cannot_raise_its_budget():
    root = Chain("t", [Agent("a", budget=Budget(model_calls=9), retries=3)], budget=Budget(model_calls=0))
    assert (await run(root)).failure.kind == "budget"


async def test_an_unpriced_model_under_a_money_cap_is_an_error():
    outcome = await run(Agent("a"), model=wordy(price=None), budget=Budget(cost=1))
    assert outcome.status == "failed" and "no known price" in outcome.error and not outcome.usage.model_calls


@pytest.mark.parametrize("on_subtree", [False, True])
async def test_time_runs_out_and_finished_work_is_kept(on_subtree):
    budget = Budget(seconds=0.2)
    root = Chain("t", [Parallel("p", [Agent("a"), stuck("slow")], budget=budget if on_subtree else None)])
    outcome = await run(root, model=wordy(), budget=None if on_subtree else budget)
    assert (outcome.status, outcome.failure.kind, outcome.usage.model_calls) == ("escalated", "deadline", 1)
    assert [artifact.kind for artifact in outcome.artifacts] == ["result"]


OWN = Budget(model_calls=9)
FREE, PAID = giving("free", "Done."), Agent("paid", budget=OWN)


def free_planner(**options):
    steps = [PlanStep(id="one", executor="paid", objective="Go.")]
    return PlannerExecutor("t", [PAID], planner=giving("planner", Plan(steps=steps)), **options)


async def consult(contract, ctx):
    return (await ctx.attempt(PAID, "Go.")).status


@pytest.mark.parametrize(
    "tolerant",
    [
        Parallel("t", [FREE, PAID], on_failure="collect"),
        Router("t", [Agent("a"), Agent("b")], default=FREE),
        Maker("t", PAID),
        free_planner(),
        free_planner(step_budget=OWN),
        Worker("t", consult),
    ],
)
@pytest.mark.parametrize("budget", [Budget(tokens=5), Budget(cost=0.001), Budget(model_calls=0)])
async def test_no_fallback_makes_up_for_the_run_s_budget(tolerant, budget):
    outcome = await run(tolerant, model=wordy(), budget=budget)
    assert (outcome.status, outcome.failure.kind, outcome.failure.budget_of) == ("escalated", "budget", "0")


async def test_a_reply_cut_short_by_the_run_s_budget_is_not_blamed_on_the_member_s():
    root = Parallel("t", [FREE, PAID], on_failure="collect")
    outcome = await run(root, model=FunctionModel(lambda request: "word " * 400), budget=Budget(tokens=300))
    assert (outcome.status, outcome.usage.model_calls) == ("escalated", 1) and "too few tokens" in outcome.error


async def test_a_spent_budget_ends_its_own_subtree_and_no_more():
    inner = Parallel("inner", [giving("other", 1), PAID], on_failure="collect", budget=Budget(tokens=5))
    outcome = await run(Parallel("t", [FREE, inner], on_failure="collect"), model=wordy())
    assert outcome.ok and "went on without inner" in outcome.caveats[0]


async def test_a_chain_that_hits_a_limit_keeps_its_finished_steps():
    outcome = await run(Chain("t", [FREE, PAID]), model=wordy(), budget=Budget(model_calls=0))
    assert (outcome.status, [artifact.content for artifact in outcome.artifacts]) == ("escalated", ["Done."])


def test_the_artifact_prefix_is_for_artifacts_alone():
    writer = role(may_read=["artifact:plan"], may_write=["artifact:*_review"], must_not=["Artifact:secret_*"])
    grant = writer.own_grant(Grant())
    assert grant.may_write("code_review") and grant.may_read("code_review") and grant.may_read("plan")
    assert not (grant.may_write("plan") or grant.may_read("secret_review") or grant.allows("code_review"))
