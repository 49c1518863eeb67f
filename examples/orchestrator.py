"""Orchestrator: a model hands out tasks, and checks the combined result against the goal.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System, Verdict
from remit.testing import ScriptedModel
from remit.topologies import Assignment, Decision, Orchestrator

root = Orchestrator("brief", [Agent("prices", "Look up prices."), Agent("reviews", "Sum up reviews.")])

tasks = [
    Assignment(worker="prices", objective="Price the X200.", acceptance=["in euros"]),
    Assignment(worker="reviews", objective="Sum up reviews of the X200."),
]
model = ScriptedModel(
    {
        "brief-planner": [Decision(steps=[tasks]), Decision(is_complete=True, open=["r1", "r2"])],
        "prices": ["€240"],
        "reviews": ["Sturdy, but loud."],
        "brief-writer": ["At €240 it is worth it, if you can bear the noise."],
        "brief-checker": [Verdict(verdict="pass")],
    }
)

with model, System(root, model=model) as system:
    outcome = system.run_sync("Should I buy the X200?")
assert outcome.ok, outcome.error
print(outcome.output)
