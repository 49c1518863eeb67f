"""Topologies nest: a router over a chain that ends in an evaluator-optimizer, and an orchestrator whose workers
are a vote and a fan-out.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

from remit import Agent, System, Verdict, check, graph
from remit.testing import ScriptedModel
from remit.topologies import (
    Assignment,
    Chain,
    Decision,
    Evaluation,
    EvaluatorOptimizer,
    Maker,
    Orchestrator,
    Parallel,
    Route,
    Router,
)

polish = EvaluatorOptimizer("polish", Agent("writer", "Write from the outline."), Agent("editor", "Judge prose."))
writing = Chain("writing", [Agent("outliner", "Outline the piece."), polish], description="Writes prose.")
figure = Maker("figure", Agent("calculator", "Give a number alone."), k=2, description="Works out a figure.")
views = Parallel(
    "views", [Agent("optimist", "Argue for."), Agent("sceptic", "Argue against.")], description="Weighs up."
)
root = Router("studio", [writing, Orchestrator("analysis", [figure, views], description="Analyses a decision.")])
print(check(root), graph(root), sep="\n")

tasks = [Assignment(worker="figure", objective="12 * 350"), Assignment(worker="views", objective="A second shop?")]
model = ScriptedModel(
    {
        "studio-router": [Route(agent="analysis"), Route(agent="writing")],
        "analysis-planner": [Decision(steps=[tasks]), Decision(is_complete=True)],
        "calculator": ["4200", "4200"],
        "optimist": ["More custom."],
        "sceptic": ["More rent."],
        "analysis-writer": ["Open it if it earns over 4,200 a year."],
        "analysis-checker": [Verdict(verdict="pass")],
        "outliner": ["1. News 2. Date"],
        "writer": ["New shop.", "Our second shop opens on Monday."],
        "editor": [Evaluation(rating="POOR", feedback="When?"), Evaluation(rating="GOOD")],
    }
)

with model, System(root, model=model) as system:
    for goal in ("Should we open a second shop, at 350 a month?", "Announce the second shop"):
        outcome = system.run_sync(goal)
        assert outcome.ok, outcome.error
        print(f"{outcome.output} ({outcome.usage.model_calls} model calls)")
