"""Chain: each step's output is the next one's goal.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel
from remit.topologies import Chain

root = Chain("post", [Agent("outliner", "Outline the post."), Agent("writer", "Write the post from this outline.")])

model = ScriptedModel(outliner=["1. Why 2. How"], writer=["Actors keep state apart. Here is how."])

with model, System(root, model=model) as system:
    outcome = system.run_sync("A post about actors")
assert outcome.ok, outcome.error
print(outcome.output)
