"""A peer can be a whole topology: triage hands off to an orchestrator whose work is reviewed.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System, Verdict
from remit.testing import ScriptedModel, ToolCall
from remit.topologies import Assignment, Decision, ExecutorReviewer, Orchestrator, Peers

inquiry = Orchestrator("inquiry", [Agent("orders", "Look up orders."), Agent("payments", "Look up payments.")])
disputes = ExecutorReviewer(
    "disputes",
    inquiry,
    Agent("auditor", "Check findings against the records."),
    acceptance=["names the amount"],
    description="Looks into disputed charges.",
)
root = Peers(
    "desk",
    [Agent("triage", "Find out what the customer needs."), disputes],
    allowed_handoffs={"triage": ["disputes"]},
    final_owner="disputes",
)

tasks = [
    Assignment(worker="orders", objective="Find order 7."),
    Assignment(worker="payments", objective="List its charges."),
]
model = ScriptedModel(
    {
        "triage": [ToolCall("transfer_to_disputes", {"reason": "A double charge."})],
        "inquiry-planner": [Decision(steps=[tasks]), Decision(is_complete=True)],
        "orders": ["One order, for $40."],
        "payments": ["Two charges of $40."],
        "inquiry-writer": ["You were charged twice, and are owed $40."],
        "inquiry-checker": [Verdict(verdict="pass")],
        "auditor": [Verdict(verdict="pass", evidence_refs=["result"])],
    }
)

with model, System(root, model=model) as system:
    outcome = system.run_sync("I was charged twice for order 7")
assert outcome.ok, outcome.error
print(outcome.output)
print(f"Final owner: {outcome.final_owner}, after {outcome.handoff_depth} handoff")
