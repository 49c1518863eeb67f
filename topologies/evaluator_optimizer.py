"""Draft, rate, refine."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal, Unpack, get_args

from pydantic import BaseModel, Field

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import TaskFailed
from remit.actors.core.options import Options
from remit.protocol.generics import Out
from remit.protocol.messages import Contract
from remit.protocol.options import Count, checked
from remit.protocol.roles import PatternKind
from remit.topologies.decisions import brief
from remit.topologies.lineups import as_recorded, next_is
from remit.topologies.terms import Calls, carried, demanded, essential, goal_of, keep, note, require_received

Rating = Literal["POOR", "FAIR", "GOOD", "EXCELLENT"]
RATINGS: tuple[str, ...] = get_args(Rating)
_DRAFT, _FEEDBACK, _INSTRUCTION = map(PatternKind, ("draft", "feedback", "instruction"))
_RATE = "Rate how well the draft meets the request, and say what would improve it."
_REFINE = "Write a better draft that deals with the feedback. Give the whole draft and nothing else."


# What the evaluator of an `EvaluatorOptimizer` says of a draft.
class Evaluation(BaseModel):
    rating: Rating
    feedback: str = ""
    focus_areas: list[str] = Field(default_factory=list)
    needs_improvement: bool = Field(default=True, description="False if another draft would be no better.")


class EvaluatorOptimizer(Workflow[Out]):
    """One actor writes drafts, and another rates them and gives feedback.

    Refines until a draft is rated `min_rating`. Failing that, the result is the best draft, with a caveat.

    The evaluator gets the draft as the last note of its contract, and gives an `Evaluation`. With
    `needs_improvement=False` that draft is the result, with a caveat if it is rated below `min_rating`.
    """

    @checked
    def __init__(
        self,
        name: str,
        generator: Definition,
        evaluator: Definition,
        *,
        min_rating: str = "GOOD",
        max_refinements: Count = 3,
        refinement_instruction: str | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.generator, self.evaluator = generator, evaluator
        self.min_rating, self.max_refinements = str(min_rating).upper(), max_refinements
        self.refinement_instruction = refinement_instruction or _REFINE
        self.require_choice("min_rating", self.min_rating, RATINGS)
        require_received(self, evaluator, "request", "draft")
        require_received(self, generator, *(("draft", "feedback", "instruction") if max_refinements else ()))

    def members(self) -> Sequence[Definition]:
        return self.generator, self.evaluator

    def most_calls(self, calls: Calls) -> float:
        return (1 + self.max_refinements) * (calls(self.generator) + calls(self.evaluator))

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        best, best_rank = None, -1
        terms, goal, demands = carried(contract), goal_of(contract), demanded(ctx)
        request, advice = essential(*brief(contract)), note(self.name, self.refinement_instruction, _INSTRUCTION)
        for number in count(1):
            try:
                draft = await ctx.delegate(as_recorded(ctx, self.generator), goal, history="drafts", **terms, **demands)
                keep(ctx, "draft", draft, f"draft {number} by {self.generator.name}")
                shown = note(self.generator.name, draft, _DRAFT)
                terms = carried(contract, *request, shown)
                terms["fingerprint"] = [draft]
                evaluator = as_recorded(ctx, self.evaluator)
                evaluation = await ctx.delegate(evaluator, _RATE, returns=Evaluation, history=False, **terms)
            except TaskFailed as error:
                if best_rank < 0:
                    raise
                ctx.caveat(f"refinement stopped early: {error}")
                break
            rank, recorded = RATINGS.index(evaluation.rating), ctx.recorded
            # A draft that fell short of that day's rating was followed by another, or by a caveat.
            if recorded.next_sort is None if recorded and recorded.goes_on else rank >= RATINGS.index(self.min_rating):
                return draft
            if not evaluation.needs_improvement:
                rated = f"rated {evaluation.rating}, below min_rating {self.min_rating}"
                ctx.caveat(f"the draft is {rated}, and {self.evaluator.name} asked for no other")
                return draft
            if rank >= best_rank:
                best, best_rank = draft, rank
            if not next_is(ctx, "contract", otherwise=number <= self.max_refinements):
                break
            terms = carried(contract, shown, note(self.evaluator.name, evaluation, _FEEDBACK), advice)
            terms["fingerprint"] = [draft, evaluation.rating, evaluation.feedback, *evaluation.focus_areas]
        ctx.caveat(f"the best draft is rated {RATINGS[best_rank]}, below min_rating {self.min_rating}")
        return best
