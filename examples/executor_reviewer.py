"""ExecutorReviewer: the reviewer is code, and the work goes back until it passes.

The model is scripted, so this needs no key. Leave out `model=` to use Claude.
"""

import re

from remit import Agent, Context, Contract, System, Verdict, Worker
from remit.testing import ScriptedModel
from remit.topologies import ExecutorReviewer


def run_tests(contract: Contract, ctx: Context) -> Verdict:
    pattern = contract.context[-1].text
    cases = {"2024": True, "24": False, "20245": False}
    wrong = [f"wrong for {text}" for text, fits in cases.items() if bool(re.fullmatch(pattern, text)) != fits]
    report = ctx.publish("tests", f"{len(wrong)} of {len(cases)} failed", evidence=True)
    return Verdict(verdict="fail" if wrong else "pass", failed_criteria=wrong, evidence_refs=[report.id])


root = ExecutorReviewer(
    "checked",
    Agent("coder", "Give a regular expression and nothing else."),
    Worker("tests", run_tests, idempotent=True),
    required_evidence=["tests"],
)

model = ScriptedModel(coder=[r"\d+", r"\d{4}"])

with model, System(root, model=model) as system:
    outcome = system.run_sync("Match a year of four digits")
assert outcome.ok, outcome.error
print(outcome.output)
