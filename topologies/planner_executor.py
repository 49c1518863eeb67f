"""A model plans once, a scheduler runs the plan, and the model is asked again only when the plan breaks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import count
from typing import Any, NamedTuple, Unpack

from remit.actors.agent.agent import Agent
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import LimitReached
from remit.actors.core.options import Options
from remit.actors.models.base import Model, Settings
from remit.protocol.budget import Budget
from remit.protocol.framing import as_text
from remit.protocol.generics import Out
from remit.protocol.messages import Artifact, Contract, Note, Outcome
from remit.protocol.options import Count, PositiveCount, checked
from remit.topologies.decisions import TRIES, Roster, adviser, brief, by_name, confirm_repeats, decide
from remit.topologies.lineups import has_got_past, member_named
from remit.topologies.plans import Plan, PlanStep, StepReport
from remit.topologies.terms import Calls, carried, excerpt, framed, keep, note, request_of, wants_text

_TASK = (
    "You plan how executors will meet a request. A step starts as soon as those that it depends on are finished, and "
    "is given their results, so name only real dependencies. End with one step whose result answers the request. "
    "When you plan again, finished steps are kept: depend on them by id."
)


class _Result(NamedTuple):
    step: PlanStep
    output: Any
    artifacts: Sequence[Artifact] = ()
    trouble: str = ""
    stale: Sequence[str] = ()
    is_in_doubt: bool = False


class PlannerExecutor(Workflow[Out]):
    """A planner lays out steps in advance, and executors carry them out.

    The result is that of the plan's last step. Each version of the plan is an artifact of kind `plan`.

    `planner` replaces the model with any actor that gives a `Plan`. `accept(step, output)` is true or false, or gives
    the criteria that a result fails. `step_budget` holds for each step.
    """

    @checked
    def __init__(
        self,
        name: str,
        executors: Iterable[Definition],
        *,
        planner: Definition | None = None,
        accept: Callable[[PlanStep, Any], Any] | None = None,
        step_budget: Budget | None = None,
        max_replans: Count = 3,
        max_steps: PositiveCount = 50,
        max_parallel: PositiveCount | None = None,
        model: str | Model | None = None,
        instruction: str = "",
        settings: Settings | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.executors = by_name(self, "executors", executors)
        self.accept, self.step_budget = accept, step_budget
        self.max_replans, self.max_steps, self.max_parallel = max_replans, max_steps, max_parallel
        if planner is not None and (model or instruction or settings):
            raise self.fault("model, instruction and settings have no effect with planner=. Set them on the planner.")
        self.planner = planner or adviser(self, "planner", _TASK, instruction, model, settings)
        self._cards = Roster(self, self.executors.values())

    def members(self) -> Sequence[Definition]:
        return self.planner, *self.executors.values()

    def most_calls(self, calls: Calls) -> float:
        step = max(map(calls, self.executors.values()))
        if self.step_budget is not None and self.step_budget.model_calls is not None:
            step = min(step, self.step_budget.model_calls)
        return (1 + self.max_replans) * (TRIES * calls(self.planner) + self.max_steps * step)

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        finished: dict[str, _Result] = {}
        news: list[Note] = []
        in_doubt: dict[str, str] = {}
        for version in count(1):
            kept = [note(r.step.executor, f"{id}: {excerpt(r.output, 500)}", "finished") for id, r in finished.items()]
            plan = await decide(
                ctx,
                self.planner,
                f"Give version {version} of the plan.",
                Plan,
                lambda plan: self._problems(ctx, plan, finished),
                **carried(contract, await self._cards.note(ctx), *brief(contract), *kept, *news),
            )
            if plan.impossible:
                raise LimitReached(f"{self.planner.name} has no plan: {plan.impossible}", reason="no_plan")
            keep(ctx, "plan", plan, f"version {version}")
            await confirm_repeats(ctx, in_doubt, (step.executor for step in plan.steps if step.id not in finished))
            if not (broken := await self._run(ctx, plan, finished)):
                ends = [finished[id] for id in plan.ends()]
                return ends[0].output if len(ends) == 1 else framed(note(r.step.executor, r.output) for r in ends)
            troubles = [note(r.step.executor, f"step {r.step.id}: {r.trouble}", "trouble") for r in broken]
            why = "; ".join(trouble.text for trouble in troubles)
            ctx.caveat(f"version {version} of the plan broke at {why}")
            in_doubt |= {ctx.current_name(r.step.executor): r.trouble for r in broken if r.is_in_doubt}
            _forget(finished, {id for result in broken for id in result.stale})
            news = [*(n for n in news if n.kind == "trouble"), note(self.planner.name, plan, "plan"), *troubles]
            if version > self.max_replans and not has_got_past(ctx):
                break
        raise LimitReached(f"max_replans ({self.max_replans}) ran out at {why}", reason="max_replans")

    def _problems(self, ctx: Context, plan: Plan, finished: dict[str, _Result]) -> Iterator[str]:
        if plan.impossible:
            return
        if len(plan.steps) > self.max_steps:
            yield f"Give at most {self.max_steps} steps."
        yield from plan.problems(self.executors, {id: result.step for id, result in finished.items()})
        if not wants_text(ctx) and len(plan.ends()) > 1:
            yield "End with one step that gives the answer, and that depends on the other last steps."

    async def _run(self, ctx: Context, plan: Plan, finished: dict[str, _Result]) -> list[_Result]:
        """Run what is not yet `finished`, and give the steps that broke. After one does, no more start."""
        steps = {step.id: step for step in plan.steps if step.id not in finished}
        order = TopologicalSorter({id: [d for d in step.depends_on if d in steps] for id, step in steps.items()})
        order.prepare()
        ends, request = plan.ends(), request_of(ctx.contract)
        ready: deque[str] = deque()
        broken: list[_Result] = []
        async with ctx.branches() as branches:
            while True:
                ready += order.get_ready()
                while ready and not broken and branches.has_room(self.max_parallel or len(steps)):
                    step = steps[ready.popleft()]
                    needs = [finished[id] for id in dict.fromkeys(step.depends_on)]
                    branches.start(self._execute(ctx, request, step, needs, ends == [step.id]))
                if not len(branches):
                    return broken
                result: _Result = (await branches.next()).result()
                if result.trouble:
                    broken.append(result)
                else:
                    finished[result.step.id] = result
                    order.done(result.step.id)

    async def _execute(
        self, ctx: Context, request: Note, step: PlanStep, needs: list[_Result], is_last: bool
    ) -> _Result:
        if (executor := member_named(ctx, self.executors, step.executor)) is None:
            return _Result(step, None, trouble=f"{step.executor} is no longer an executor")
        contract = ctx.contract
        notes, compared = [request], [step.objective]
        artifacts: list[Artifact] = []
        for need in needs:
            notes.append(note(need.step.executor, f"step {need.step.id}: {as_text(need.output)}"))
            artifacts += need.artifacts
            compared.append(need.output)
        terms = carried(contract, *notes, artifacts=artifacts)
        if is_last and not wants_text(ctx):
            terms["returns"] = ctx.returns
        elif (isinstance(executor, Agent) and executor.declared_output is None) or _had_reported(ctx):
            terms["returns"] = StepReport
        terms["fingerprint"] = compared
        terms["acceptance"] = [*step.acceptance, *(contract.acceptance if is_last else ())]
        outcome = await ctx.attempt(executor, step.objective, budget=self.step_budget, history=False, **terms)
        result = await self._judge(ctx, step, outcome, is_last)
        if not result.trouble:
            return result
        done, has_written, has_unknown_result = ctx.effects_of(outcome)
        # The planner can go on from an executor's own account of what is left to do, if that executor could know.
        is_accounted_for = (
            isinstance(outcome.output, StepReport) and _trouble(outcome.output) and not has_unknown_result
        )
        is_in_doubt = (has_written and not is_accounted_for) or executor.may_have_taken_effect(outcome)
        return result._replace(trouble=result.trouble + done, is_in_doubt=is_in_doubt)

    async def _judge(self, ctx: Context, step: PlanStep, outcome: Outcome, is_last: bool) -> _Result:
        output = outcome.output
        if not outcome.ok:
            return _Result(step, None, trouble=f"{outcome.status}: {outcome.error}")
        if isinstance(output, StepReport):
            if trouble := _trouble(output):
                return _Result(step, None, trouble=trouble, stale=output.changed_dependencies)
            if not (output := output.observations).strip() and is_last and not outcome.artifacts:
                return _Result(step, None, trouble="its report is empty, so there is no answer")
        unmet = self.accept and await ctx.step(self.accept, step, output, idempotent=True, name="accept")
        if unmet is None and self.accept and not has_got_past(ctx):
            raise self.fault("accept must give True, False or the criteria that a result fails, not None.")
        if unmet is False:
            return _Result(step, None, trouble=f"its result was not accepted: {excerpt(output)}")
        if unmet and unmet is not True:
            return _Result(step, None, trouble=f"unmet criteria: {as_text(unmet)}")
        keep(ctx, "result", output, f"step {step.id} by {step.executor}")
        return _Result(step, output, outcome.artifacts)


def _had_reported(ctx: Context) -> bool:
    """Whether the next contract is on record as one that gave a report. Its executor may be gone."""
    sent = recorded.next_contract if (recorded := ctx.recorded) else None
    return sent is not None and "unmet_criteria" in sent.output_fields


def _trouble(report: StepReport) -> str:
    parts = []
    for name, value in vars(report).items():
        if value and name != "observations":
            parts.append(f"{name.replace('_', ' ')}: {as_text(value)}")
    return ", ".join(parts)


def _forget(finished: dict[str, _Result], stale: set[str]) -> None:
    """Drop the results that no longer hold, and all that were built on them. Dependencies finished first."""
    for id, result in list(finished.items()):
        if id in stale or stale.intersection(result.step.depends_on):
            stale.add(id)
            del finished[id]
