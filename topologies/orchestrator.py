"""A model hands out tasks, reads what comes back, and checks the whole against the goal."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, Unpack

from pydantic import BaseModel, Field

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import LimitReached
from remit.actors.core.options import Options
from remit.actors.models.base import Model, Settings
from remit.protocol.budget import Budget
from remit.protocol.framing import as_text
from remit.protocol.generics import Out
from remit.protocol.messages import Artifact, Contract, Note, Outcome, Verdict
from remit.protocol.options import PositiveCount, checked
from remit.protocol.roles import Permit
from remit.topologies.decisions import (
    TRIES,
    Roster,
    adviser,
    brief,
    by_name,
    confirm_repeats,
    decide,
    tools_under,
    unknown,
)
from remit.topologies.lineups import has_got_past, member_named
from remit.topologies.terms import Calls, carried, demanded, excerpt, keep, may_see, note, request_of

SUMMARY = 500
RECENT = 40
"""How many notes on earlier work the planner is shown again. Without a limit, each iteration would cost more."""
OPEN_ENDED = 20
"""The iterations allowed by `plan_iterations=-1`, which in fast-agent means no limit."""
_PLAN = (
    "You get a request done through workers. Give `steps`, which run in order; the tasks of one step run together. "
    "A worker sees only its task, so give each a clear objective, acceptance criteria and the least context it needs. "
    "You see summaries of results: list ids in `open` to read them in full. Deal with missing and conflicting "
    "results. When the results are enough, set `is_complete`, and list in `open` what the answer must draw on."
)
_WRITE = "Answer the request from the workers' results. Say where a result is missing or in conflict. Invent nothing."
_CHECK = "Check the answer against the request, its acceptance criteria and the results. Pass it only if it meets them."


# One task that an `Orchestrator` hands to a worker.
class Assignment(BaseModel):
    worker: str
    objective: str
    acceptance: list[str] = Field(default_factory=list)
    context: str = ""
    inputs: list[str] = Field(
        default_factory=list, description="Ids of results and artifacts that the worker gets in full."
    )
    tools: list[str] | None = Field(default=None, description="Which of its listed tools it may use. Null for all.")
    budget_share: float | None = Field(default=None, gt=0, le=1, description="Of what is left. Null for an even one.")
    subject: str = Field(default="", description="Give two tasks one subject to be told if their results differ.")


# What an `Orchestrator`'s planner gives in each round. The tasks of one step run together.
class Decision(BaseModel):
    steps: list[list[Assignment]] = Field(default_factory=list)
    open: list[str] = Field(default_factory=list)
    is_complete: bool = False
    memo: str = Field(default="", description="What to remember, as old summaries are dropped. Replaces the last memo.")


@dataclass
class _Board:
    """What is known so far. `items` can be opened by id; results are numbered `r1`, `r2` and so on."""

    request: list[Note]
    notes: list[Note] = field(default_factory=list)
    items: dict[str, Artifact] = field(default_factory=dict)
    subjects: dict[str, Artifact] = field(default_factory=dict)
    in_doubt: dict[str, str] = field(default_factory=dict)
    tasks: int = 0
    shown: int = 0

    def news(self, owner: str) -> list[Note]:
        """The notes that the planner has not had, and the last of those that it has."""
        start, self.shown = max(0, self.shown - RECENT), len(self.notes)
        gap = f"{start} earlier notes are left out. Their results can still be opened by id."
        return [note(owner, gap, "summary"), *self.notes[start:]] if start else self.notes

    def contents(self, ids: Iterable[str]) -> list[Note]:
        known = [id for id in dict.fromkeys(ids) if id in self.items]  # A narrower role may hide one from a replay.
        return [note((item := self.items[id]).author, item.content, item.kind) for id in known]


class Orchestrator(Workflow[Out]):
    """A model hands out tasks to workers, reads their results, and decides what comes next.

    Plans up to `plan_iterations` times: one step each time if `plan_type` is `iterative`, else up to `max_tasks`
    tasks in any number of steps. Its members NAME-planner, NAME-writer and NAME-checker use `model`.
    """

    @checked
    def __init__(
        self,
        name: str,
        workers: Iterable[Definition] = (),
        *,
        agents: Iterable[Definition] = (),
        plan_type: Literal["full", "iterative"] = "full",
        plan_iterations: PositiveCount | Literal[-1] = 5,
        max_tasks: PositiveCount = 20,
        use_history: bool = False,
        model: str | Model | None = None,
        instruction: str = "",
        settings: Settings | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        if workers and agents:
            raise self.fault("agents is another name for workers. Give one of the two.")
        self.workers = by_name(self, "workers", workers or agents)
        plan_iterations = OPEN_ENDED if plan_iterations == -1 else plan_iterations
        self.plan_type, self.plan_iterations, self.max_tasks = plan_type, plan_iterations, max_tasks
        self.use_history = use_history
        pace = " Give one step at a time." if plan_type == "iterative" else ""
        self.planner = adviser(self, "planner", _PLAN + pace, instruction, model, settings)
        self.writer = adviser(self, "writer", _WRITE, instruction, model, settings)
        self.checker = adviser(self, "checker", _CHECK, "", model, settings)
        self._cards = Roster(self, self.workers.values())
        self._tools = {name: tools_under(worker) for name, worker in self.workers.items()}

    def members(self) -> Sequence[Definition]:
        return self.planner, *self.workers.values(), self.writer, self.checker

    def recognises(self, history: Sequence[Any]) -> bool:
        return isinstance(history[-1], Note)

    def most_calls(self, calls: Calls) -> float:
        tasks = self.plan_iterations * self.max_tasks * max(map(calls, self.workers.values()))
        return tasks + self._turns * (TRIES * calls(self.planner) + calls(self.writer) + calls(self.checker))

    @property
    def _turns(self) -> int:
        """Each iteration may be followed by a turn that only reads or answers."""
        return 2 * self.plan_iterations + 1

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        earlier: list[Note] = ctx.history.entries if self.use_history else []
        board = _Board([*earlier, *brief(contract)])
        for ref in contract.artifacts:
            if ctx.grant.may_read(ref.kind):
                board.items[ref.id] = ctx.open(ref)
        opened: list[Note] = []
        memo: list[Note] = []
        left, last = self.plan_iterations, "the planner did not call the work complete"
        for turn in count():
            if turn >= self._turns and not has_got_past(ctx):
                break
            decision = await decide(
                ctx,
                self.planner,
                f"Decide what comes next. Times that you may still hand out tasks: {max(left, 0)}. "
                f"Their results will be numbered in order from r{board.tasks + 1}.",
                Decision,
                lambda decision: self._problems(decision, board),
                **carried(
                    contract, await self._cards.note(ctx), *board.request, *board.news(self.name), *memo, *opened
                ),
            )
            keep(ctx, "plan", decision, f"{sum(map(len, decision.steps))} tasks")
            opened = board.contents(decision.open)
            memo = [note(self.planner.name, decision.memo, "memo")] if decision.memo else memo
            if decision.steps:
                if left <= 0 and not has_got_past(ctx):
                    break
                left -= 1
                await confirm_repeats(ctx, board.in_doubt, (task.worker for step in decision.steps for task in step))
                await self._carry_out(ctx, decision.steps, board)
            elif decision.is_complete:
                answer, verdict = await self._conclude(ctx, board, opened)
                if verdict.verdict == "pass" and not verdict.failed_criteria:
                    earlier += [request_of(contract, "message"), note(self.name, answer, "message")]
                    return answer
                last = f"the answer failed its check: {as_text(verdict)}"
                board.notes += [note(self.writer.name, excerpt(answer, SUMMARY), "rejected answer")]
                board.notes += [note(self.checker.name, verdict, "verdict")]
                if verdict.verdict == "escalate":
                    raise LimitReached(last, reason="review")
        raise LimitReached(f"plan_iterations ({self.plan_iterations}) ran out, and {last}", reason="plan_iterations")

    def _problems(self, decision: Decision, board: _Board) -> Iterator[str]:
        if not (decision.steps or decision.open or decision.is_complete) or not all(decision.steps):
            yield "Give steps that each have a task, or ids to open, or set is_complete."
        if self.plan_type == "iterative" and len(decision.steps) > 1:
            yield "Give one step at a time."
        if sum(map(len, decision.steps)) > self.max_tasks:
            yield f"Give at most {self.max_tasks} tasks at a time."
        yield from (unknown("id", id, board.items) for id in decision.open if id not in board.items)
        ids, number = ChainMap[str, Any]({}, board.items), board.tasks
        for step in decision.steps:
            shares = [task.budget_share for task in step]
            if sum(filter(None, shares)) > 1 + (1e-9 if all(shares) else -1e-9):
                yield "The budget shares of one step add up to more than 1, or leave nothing for a task."
            for task in step:
                yield from (unknown("id", id, ids) for id in task.inputs if id not in ids)
                if not task.objective.strip():
                    yield "A task has no objective."
                if (tools := self._tools.get(task.worker)) is None:
                    yield unknown("worker", task.worker, self.workers)
                else:
                    yield from (unknown("tool", tool, tools) for tool in task.tools or () if tool not in tools)
            ids.update((f"r{(number := number + 1)}", task) for task in step)

    async def _carry_out(self, ctx: Context, steps: list[list[Assignment]], board: _Board) -> None:
        for position, step in enumerate(steps, 1):
            outcomes = await self._run_step(ctx, step, board)
            for task, outcome in zip(step, outcomes, strict=True):
                self._post(ctx, task, outcome, board)
            if position < len(steps) and not all(outcome.ok for outcome in outcomes):
                skipped = [task.objective for later in steps[position:] for task in later]
                board.notes.append(note(self.name, f"Not started, after that failure: {as_text(skipped)}", "missing"))
                return

    async def _run_step(self, ctx: Context, step: list[Assignment], board: _Board) -> list[Outcome]:
        remaining, shares = ctx.remaining(), [task.budget_share for task in step]
        # One even share is held back for the orchestrator's own calls.
        even = max(0.0, 1 - sum(filter(None, shares))) / (shares.count(None) + 1)
        outcomes: dict[int, Outcome] = {}
        queues: dict[str, list[int]] = {}
        for index, task in enumerate(step):
            queues.setdefault(task.worker, []).append(index)

        async def in_order(queue: list[int]) -> None:
            for index in queue:
                task = step[index]
                done = outcomes[index] = await self._assign(ctx, task, remaining.share(shares[index] or even), board)
                if done.ok:
                    keep(ctx, "result", done.output, f"{task.worker}: {excerpt(task.objective)}")

        await ctx.gather(map(in_order, queues.values()))
        return [outcomes[index] for index in range(len(step))]

    async def _assign(self, ctx: Context, task: Assignment, budget: Budget, board: _Board) -> Outcome:
        if (worker := member_named(ctx, self.workers, task.worker)) is None:
            return Outcome(status="failed", error=f"{task.worker} is no longer a worker")
        context = [note(self.planner.name, task.context, "message")] if task.context else []
        inputs = [board.items[id] for id in task.inputs if id in board.items]
        given = [item.id for item in inputs if item.kind == "result" or may_see(ctx, self, worker, item)]
        context += board.contents(given)
        barred = [] if task.tools is None else [tool for tool in tools_under(worker) if tool not in task.tools]
        return await ctx.attempt(
            worker,
            task.objective,
            acceptance=task.acceptance,
            context=context,
            attachments=ctx.contract.attachments,
            permit=Permit(must_not=tuple(barred)) if barred else None,
            budget=budget,
            history="tasks",
            fingerprint=[task.objective, *(item.content for item in inputs if item.kind == "result")],
        )

    def _post(self, ctx: Context, task: Assignment, outcome: Outcome, board: _Board) -> None:
        board.tasks += 1
        id, asked = f"r{board.tasks}", excerpt(task.objective)
        if not outcome.ok:
            done, has_written, _ = ctx.effects_of(outcome)
            worker, trouble = self.workers.get(ctx.current_name(task.worker)), f"{outcome.error}{done}"
            if worker and (has_written or worker.may_have_taken_effect(outcome)):
                board.in_doubt[worker.name] = f"{outcome.status}: {trouble}"
            ctx.caveat(f"task {id} for {task.worker} gave no result: {trouble}")
            board.notes.append(note(self.name, f"{id} ({asked}) is {outcome.status}: {trouble}", "missing"))
            return
        result = board.items[id] = Artifact(id=id, kind="result", author=task.worker, content=outcome.output)
        lines = [f"{id} ({asked}): {excerpt(outcome.output, SUMMARY)}", *(f"Caveat: {c}" for c in outcome.caveats)]
        for artifact in outcome.artifacts:
            if ctx.grant.may_read(artifact.kind):
                board.items[artifact.id] = artifact
                lines.append(f"Artifact {artifact.id} ({artifact.kind}): {excerpt(artifact.summary)}")
        board.notes.append(note(task.worker, "\n".join(lines), "summary"))
        rival = board.subjects.setdefault(task.subject or task.objective, result)
        if _differ(as_text(rival.content), as_text(result.content)):
            board.notes.append(note(self.name, f"{rival.id} and {id} have one subject, and differ.", "conflict"))

    async def _conclude(self, ctx: Context, board: _Board, opened: list[Note]) -> tuple[Any, Verdict]:
        terms = carried(ctx.contract, *board.request, *board.notes, *opened)
        terms["fingerprint"] = [item.content for item in board.items.values() if item.kind == "result"]
        answer = await ctx.delegate(self.writer, "Answer the request.", history=False, **terms, **demanded(ctx))
        terms["context"] += (note(self.writer.name, answer, "answer"),)
        return answer, await ctx.delegate(self.checker, "Check the answer.", returns=Verdict, history=False, **terms)


def _differ(text: str, other: str) -> bool:
    """By more than letter case and white space."""
    return text != other and text.casefold().split() != other.casefold().split()
