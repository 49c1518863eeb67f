"""Parallel and Map: several reviewers read each file at once, and a function joins what they find.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel
from remit.topologies import Map, Parallel

review = Parallel(
    "review",
    [Agent("security", "Find security faults."), Agent("style", "Find faults of style.")],
    fan_in=lambda outcomes: {outcome.actor: outcome.output for outcome in outcomes if outcome.ok},
    on_failure="collect",
    timeout=60,
)
root = Map("each-file", review, max_parallel=1)

model = ScriptedModel(security=["None.", "eval of input."], style=["None.", "No docstring."])

with model, System(root, model=model) as system:
    outcome = system.run_sync(["x = 1", "eval(input())"])
assert outcome.ok, outcome.error
print(outcome.output)
