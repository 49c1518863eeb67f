"""Work that counts only once someone else has checked it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, Literal, Unpack

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import LimitReached
from remit.actors.core.options import Options
from remit.protocol.framing import as_text
from remit.protocol.generics import Out
from remit.protocol.messages import Contract, Note, Outcome, Verdict
from remit.protocol.options import Count, Fraction, checked
from remit.protocol.roles import PatternKind, Permit, is_for_artifacts
from remit.topologies.lineups import as_recorded, has_got_past
from remit.topologies.terms import (
    Calls,
    carried,
    completed,
    excerpt,
    goal_of,
    keep,
    may_see,
    note,
    request_of,
    require_received,
)

_REQUIREMENT, _WORK, _VERDICT, _INSTRUCTION = map(PatternKind, ("requirement", "work", "verdict", "instruction"))
_NOTES = frozenset({_REQUIREMENT, _WORK})
_REVIEW = (
    "Review the work against the requirement and its acceptance criteria. Go by the evidence, not by what the work "
    "claims. In evidence_refs, give the id or kind of each artifact that you relied on."
)
_REWORK = "The work was not accepted. Put right what the review found, and give the whole result again."


class ExecutorReviewer(Workflow[Out]):
    """One actor does the work, and another reviews it before it goes out.

    The reviewer gets the requirement, the artifacts and, as its last note, the work. It may read but not write.

    Its `Verdict` is checked, and then `gate` decides: by default a pass that stands up is accepted; a function of the
    checked verdict gives true or false; with `"human"` a person is asked.
    """

    @checked
    def __init__(
        self,
        name: str,
        executor: Definition,
        reviewer: Definition,
        *,
        acceptance: str | Iterable[str] = (),
        required_evidence: str | Iterable[str] = (),
        min_confidence: Fraction = 0.0,
        max_rework: Count = 2,
        gate: Callable[[Verdict], Any] | Literal["human"] | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.executor, self.reviewer = executor, reviewer
        if executor is reviewer:
            raise self.fault(f"{executor.name!r} cannot review its own work. Give it another actor as reviewer.")
        self.acceptance, self.required_evidence = _listed(acceptance), _listed(required_evidence)
        self.evidence_wanted += self.required_evidence
        self.min_confidence, self.max_rework, self.gate = min_confidence, max_rework, gate
        require_received(self, reviewer, "requirement", "work")
        require_received(self, executor, *(("work", "verdict", "instruction") if max_rework else ()))
        # A role that lists a tool under may_read vouches that it only reads.
        vouched = (reviewer.role.may_read or ()) if reviewer.role else ()
        own_kinds = filter(is_for_artifacts, (reviewer.role.may_write or ()) if reviewer.role else ())
        self.review_permit = Permit(may_read=("*", *vouched), may_write=("review", *own_kinds))

    def members(self) -> Sequence[Definition]:
        return self.executor, self.reviewer

    def most_calls(self, calls: Calls) -> float:
        return (1 + self.max_rework) * (calls(self.executor) + calls(self.reviewer))

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        acceptance = (*contract.acceptance, *self.acceptance)
        terms, rework = carried(contract), note(self.name, _REWORK, _INSTRUCTION)
        for number in count(1):
            executor = as_recorded(ctx, self.executor)
            sent = ctx.attempt(
                executor, goal_of(contract), returns=ctx.returns, acceptance=acceptance, history="work", **terms
            )
            done = completed(await sent)
            work = note(self.executor.name, done.output, _WORK)
            keep(ctx, "work", done.output, f"try {number} by {self.executor.name}")
            verdict = await self._review(ctx, done, work, acceptance)
            keep(ctx, "verdict", verdict, f"try {number}: {verdict.verdict}")
            accepted, remarks = await self._decide(ctx, verdict, work)
            if accepted:
                if verdict.verdict != "pass":
                    ctx.caveat(f"the gate accepted work that did not pass review: {_reasons(verdict)}")
                return done.output
            if verdict.verdict == "escalate" and self.gate != "human" and not has_got_past(ctx):
                raise LimitReached(f"{self.reviewer.name} escalated: {_reasons(verdict)}", reason="review")
            terms = carried(contract, work, note(self.reviewer.name, verdict, _VERDICT), *remarks, rework)
            terms["fingerprint"] = [done.output]
            if number > self.max_rework and not has_got_past(ctx):
                break
        why = "; ".join([_reasons(verdict), *(remark.text for remark in remarks)])
        raise LimitReached(f"not accepted after {self.max_rework} reworks (max_rework): {why}", reason="max_rework")

    async def _review(self, ctx: Context, done: Outcome, work: Note, acceptance: Sequence[str]) -> Verdict:
        # A plan is the executor's reasoning, which must not sway the review.
        made = [a for a in done.artifacts if a.kind != "plan" and may_see(ctx, self, self.reviewer, a)]
        contents = [note(artifact.author, artifact.content, artifact.kind) for artifact in made]
        terms = carried(ctx.contract, request_of(ctx.contract, _REQUIREMENT), *contents, work, artifacts=made)
        terms.update(returns=Verdict, acceptance=acceptance, permit=self.review_permit, history=False)
        terms["fingerprint"] = [done.output]
        review = completed(await ctx.attempt(as_recorded(ctx, self.reviewer), _REVIEW, **terms))
        verdict: Verdict = review.output
        if verdict.verdict != "pass":
            return verdict
        products = (*done.artifacts, *review.artifacts)
        proven = {a.kind for a in products if a.id in done.evidence_refs or a.id in review.evidence_refs}
        citable = {name for a in (*ctx.contract.artifacts, *products) for name in (a.id, a.kind)} | _NOTES
        objections = [*verdict.failed_criteria]
        objections += [f"there is no evidence of kind {k!r}" for k in self.required_evidence if k not in proven]
        if invented := [ref for ref in verdict.evidence_refs if ref not in citable]:
            doubt = f"the review cites evidence that does not exist: {', '.join(invented)}"
            if self.required_evidence:
                objections.append(doubt)
            else:
                ctx.caveat(doubt)
        if verdict.confidence < self.min_confidence:
            objections.append(f"confidence of {verdict.confidence:g} is below {self.min_confidence:g}")
        return (
            verdict.model_copy(update={"verdict": "fail", "failed_criteria": (*objections,)}) if objections else verdict
        )

    async def _decide(self, ctx: Context, verdict: Verdict, work: Note) -> tuple[bool, list[Note]]:
        if (recorded := ctx.recorded) is not None and recorded.goes_on and recorded.next_sort in (None, "contract"):
            return recorded.next_sort is None, []  # It was decided without a gate, by the rules of that day.
        if self.gate is None:
            return verdict.verdict == "pass", []
        # Without the failed criteria, to which this topology adds objections in its own words.
        judged = [work.text, verdict.verdict, verdict.feedback]
        if callable(self.gate):
            accepted = await ctx.step(self.gate, verdict, idempotent=True, name="gate", fingerprint=judged)
            if not isinstance(accepted, bool):
                # "fail", or a failing verdict, would count as true.
                raise self.fault(f"gate must give True or False, not {excerpt(accepted)!r}.")
            return accepted, [] if accepted else [note(self.name, "the gate refused it", _VERDICT)]
        prompt = f"Accept this work by {work.source}?\nReview: {as_text(verdict)}\nWork: {excerpt(work.text, 4_000)}"
        answer = await ctx.ask(prompt, kind="review", fingerprint=judged)
        return bool(answer.approve), [note("user", answer.text or "a person refused it", _VERDICT)]


def _listed(items: Iterable[str]) -> tuple[str, ...]:
    return (items,) if isinstance(items, str) else tuple(items)


def _reasons(verdict: Verdict) -> str:
    return "; ".join(filter(None, [*verdict.failed_criteria, verdict.feedback])) or f"the verdict is {verdict.verdict}"
