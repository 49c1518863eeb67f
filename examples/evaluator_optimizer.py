"""EvaluatorOptimizer: a draft is refined until it is rated well enough.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel
from remit.topologies import Evaluation, EvaluatorOptimizer

root = EvaluatorOptimizer(
    "slogan", Agent("writer", "Write slogans."), Agent("editor", "Judge slogans."), min_rating="GOOD"
)

model = ScriptedModel(
    writer=["We sell bread that is good.", "Warm by six."],
    editor=[Evaluation(rating="FAIR", feedback="Flat.", focus_areas=["rhythm"]), Evaluation(rating="GOOD")],
)

with model, System(root, model=model) as system:
    outcome = system.run_sync("A slogan for a bakery")
assert outcome.ok, outcome.error
print(outcome.output)
