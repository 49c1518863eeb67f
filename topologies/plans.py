"""A plan as a dependency graph, and what makes one valid."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from pydantic import BaseModel, Field

from remit.topologies.decisions import unknown


# One step of a `Plan`, and the executor that is to do it.
class PlanStep(BaseModel):
    id: str
    executor: str
    objective: str
    depends_on: list[str] = Field(default_factory=list, description="Ids of the steps whose results this one needs.")
    acceptance: list[str] = Field(default_factory=list)


# What the planner of a `PlannerExecutor` gives.
class Plan(BaseModel):
    steps: list[PlanStep] = Field(default_factory=list)
    impossible: str = Field(default="", description="Only if no plan can meet the request: why not.")

    def ends(self) -> list[str]:
        """The steps that no other depends on. Their results are the plan's."""
        needed = {id for step in self.steps for id in step.depends_on}
        return [step.id for step in self.steps if step.id not in needed]

    def problems(self, executors: Collection[str], finished: Mapping[str, PlanStep]) -> Iterator[str]:
        """What stops this plan from running. It may build on `finished` steps, whether or not it repeats them."""
        ids = Counter(step.id for step in self.steps)
        known = {*ids, *finished}
        yield from (f"Two steps have the id {id!r}." for id, count in ids.items() if count > 1)
        if not self.steps:
            yield "The plan has no steps."
        earlier, is_in_order = set[str](), len(ids) == len(self.steps)
        for step in self.steps:
            if not earlier.issuperset(step.depends_on):
                is_in_order = False
                yield from (unknown("step", id, sorted(known)) for id in step.depends_on if id not in known)
            earlier.add(step.id)
            if step.executor not in executors:
                yield unknown("executor", step.executor, executors)
            if not step.objective.strip():
                yield f"Step {step.id!r} has no objective."
            before = finished.get(step.id, step)
            if (before.executor, before.objective) != (step.executor, step.objective):
                yield f"Step {step.id!r} is finished, and cannot be changed. Use a new id."
        if not is_in_order:
            yield from self._cycles()

    def _cycles(self) -> Iterator[str]:
        try:
            TopologicalSorter({step.id: step.depends_on for step in self.steps}).prepare()
        except CycleError as error:
            yield f"The steps form a cycle: {' > '.join(error.args[1])}."


# What an executor of a `PlannerExecutor` says of its step.
class StepReport(BaseModel):
    observations: str = Field(default="", description="The result of the step.")
    blocker: str = Field(default="", description="Only if the step cannot be done: what is in the way.")
    unmet_criteria: list[str] = Field(
        default_factory=list, description="Acceptance criteria that the result does not meet."
    )
    changed_dependencies: list[str] = Field(
        default_factory=list, description="Ids of steps whose results no longer hold."
    )
