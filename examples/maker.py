"""Maker: samples vote until one answer leads by k.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel
from remit.topologies import Maker

k = Maker.k_min(p=0.9, s=1, t=0.99)
root = Maker("vote", Agent("solver", "Answer with a number alone."), k=k, red_flag_pattern=r"\d+")

model = ScriptedModel(solver=["391", "381", "Let me think...", "391", "391", "391"])

with model, System(root, model=model) as system:
    outcome = system.run_sync("17 * 23")
assert outcome.ok, outcome.error
print(outcome.output)
print(outcome.artifacts[-1].content)
