"""Recorded runs as a dataset of pydantic-evals, and their reruns as its task. It needs the extra `evals`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from remit import DefinitionError, Journal, ReplayError
from remit.extending import missing_extra
from remit.testing import Reruns

try:
    from pydantic_evals import Case, Dataset, increment_eval_metric, set_eval_attribute
    from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext
except ModuleNotFoundError as error:
    raise DefinitionError(missing_extra("scoring", "evals")) from error

Inputs = dict[str, str]


async def dataset(
    journal: Journal, run_ids: Iterable[str], evaluators: Sequence[Evaluator[Any, Any, Any]] = (), name: str = "reruns"
) -> Dataset[Inputs, Any, Any]:
    """A case for each run. Its inputs are `run_id` and `goal`, and its expected output is the recorded one."""
    cases: list[Case[Inputs, Any, Any]] = []
    for id in dict.fromkeys(run_ids):
        old = await journal.log(id)
        inputs = {"run_id": id, "goal": old.submission.goal}
        cases.append(Case(name=id, inputs=inputs, expected_output=old.outcome.output if old.outcome else None))
    return Dataset(name=name, cases=cases, evaluators=evaluators)


def task(reruns: Reruns) -> Callable[[Inputs], Awaitable[Any]]:
    """Gives a rerun's output, and sets the attribute `rerun` to its comparison. One that stops is a failed case."""

    async def rerun(inputs: Inputs) -> Any:
        comparison = await reruns.run(inputs["run_id"])
        if comparison.stopped is not None:
            raise ReplayError(f"the rerun stopped: {comparison.stopped}")
        set_eval_attribute("rerun", comparison.as_data())
        increment_eval_metric("old_cost", comparison.old.usage.cost)
        increment_eval_metric("new_cost", comparison.new.usage.cost)
        return comparison.new.output

    return rerun


@dataclass
class SameCourse(Evaluator[Any, Any, Any]):
    """Asserts that the status, the final owner, the handoff path and the tool calls are those of the recording."""

    def evaluate(self, ctx: EvaluatorContext[Any, Any, Any]) -> EvaluationReason:
        changes = ctx.attributes["rerun"]["changes"]
        return EvaluationReason(not changes, f"changed: {', '.join(changes)}" if changes else None)
