"""Agents as tools: the parent calls its children at once, and keeps ownership.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System
from remit.testing import ScriptedModel, ToolCall

root = Agent(
    "editor",
    "Get the text translated.",
    agents=[Agent("french", "Translate into French."), Agent("german", "Translate into German.")],
    child_timeout_sec=60,
)

calls = [ToolCall("agent__french", {"message": "Thanks"}), ToolCall("agent__german", {"message": "Thanks"})]
model = ScriptedModel(editor=[calls, "Merci. Danke."], french=["Merci"], german=["Danke"])

with model, System(root, model=model) as system:
    outcome = system.run_sync("Say thanks in French and German")
assert outcome.ok, outcome.error
print(outcome.output)
