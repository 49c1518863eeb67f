"""Router: one specialist is picked, with a default for when the choice is in doubt.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel
from remit.topologies import Route, Router

root = Router(
    "desk",
    [Agent("billing", description="Invoices and refunds."), Agent("technical", description="Faults and set-up.")],
    min_confidence=0.6,
    default=Agent("general", "Help as best you can."),
)

model = ScriptedModel(
    {"desk-router": [Route(agent="billing", confidence=0.9, reasoning="A charge.")], "billing": ["It is refunded."]}
)

with model, System(root, model=model) as system:
    outcome = system.run_sync("I was charged twice")
assert outcome.ok, outcome.error
print(outcome.output)
