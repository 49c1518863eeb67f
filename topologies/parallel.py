"""Fan-out and fan-in: several actors on one goal, or one actor on each item of a list."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, Unpack, get_args, get_origin

from pydantic_core import from_json

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import TaskFailed
from remit.actors.core.options import Options
from remit.protocol.errors import RemitError
from remit.protocol.framing import as_text, frame
from remit.protocol.generics import Out
from remit.protocol.messages import Contract, Outcome
from remit.protocol.options import PositiveCount, PositiveSeconds, checked
from remit.topologies.lineups import as_recorded, branches_begun, has_got_past, side_by_side
from remit.topologies.terms import (
    Calls,
    KeptOnFailure,
    carried,
    demanded,
    excerpt,
    goal_of,
    note,
    request_of,
    wants_text,
)

OnFailure = Literal["fail_fast", "collect", "quorum"]
FanIn = Definition | Callable[[list[Outcome]], Any]
Job = tuple[Definition, str, Any]
"""An actor, the name that it goes by in the result, and its goal."""


class Parallel(Workflow[Out]):
    """Gives the goal to all of `fan_out` at once. `fan_in` is an actor, or a function of the outcomes in input order.

    `on_failure`: `fail_fast` cancels the rest; `collect` goes on with those that completed; `quorum` goes on as soon
    as `quorum` have completed (by default a majority). `timeout` is in seconds, for each branch.
    """

    @checked
    def __init__(
        self,
        name: str,
        fan_out: Iterable[Definition],
        fan_in: FanIn | None = None,
        *,
        include_request: bool = True,
        max_parallel: PositiveCount | None = None,
        timeout: PositiveSeconds | None = None,
        on_failure: OnFailure | None = None,
        quorum: PositiveCount | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.fan_out, self.fan_in = self.require_actors("fan_out", fan_out), fan_in
        self.include_request, self.max_parallel, self.timeout = include_request, max_parallel, timeout
        self.on_failure, self.quorum = on_failure or ("fail_fast" if quorum is None else "quorum"), quorum
        if quorum is not None and self.on_failure != "quorum":
            raise self.fault(f"quorum has no effect with on_failure={on_failure!r}. Leave one of them out.")
        if quorum is not None and quorum > self.width():
            raise self.fault(f"quorum is {quorum}, but there are at most {self.width()} branches. Lower it.")

    def width(self) -> int:
        return len(self.fan_out)

    def members(self) -> Sequence[Definition]:
        return (*self.fan_out, self.fan_in) if isinstance(self.fan_in, Definition) else self.fan_out

    def sends_once_to(self, member: str) -> bool:
        return sum(actor.name == member for actor in self.fan_out) == 1

    def most_calls(self, calls: Calls) -> float:
        return sum(map(calls, self.members()))

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        goal = goal_of(contract)
        if ctx.recorded is None:
            return await self._spread(ctx, contract, [(actor, actor.name, goal) for actor in self.fan_out])
        return await self._spread(ctx, contract, [(*branch, goal) for branch in side_by_side(ctx, self.fan_out)])

    async def _spread(self, ctx: Context, contract: Contract, jobs: list[Job]) -> Any:
        terms = carried(contract)
        if self.timeout is not None:
            terms["timeout"] = self.timeout
        if self.fan_in is None and contract.acceptance:
            terms["acceptance"] = contract.acceptance
        outputs: dict[int, Any] = {}
        outcomes: dict[int, Outcome] = {}
        tolerant = self.on_failure != "fail_fast"
        item = _item_of(ctx.returns) if self.fan_in is None else None

        async def branch(index: int) -> Outcome | None:
            actor, _, goal = jobs[index]
            own = terms if item is None or actor.declared_output else terms | {"returns": item}
            if self.fan_in is None and not tolerant:
                outputs[index] = await ctx.delegate(actor, goal, **own)
                return None
            outcome = outcomes[index] = await ctx.attempt(actor, goal, **own)
            if outcome.ok:
                outputs[index] = outcome.output
            elif not tolerant:
                raise TaskFailed(outcome)
            return outcome

        with KeptOnFailure(ctx, outputs, lambda index: jobs[index][0]):
            if self.on_failure == "quorum":
                outcomes = await self._until_quorum(ctx, branch, len(jobs))
                for index in outputs.keys() - outcomes.keys():
                    del outputs[index]
            else:
                await ctx.gather(map(branch, range(len(jobs))), limit=self.max_parallel)
            if tolerant:
                self._excuse(ctx, outcomes, len(jobs))
            if self.fan_in is None:
                return self._joined(ctx, jobs, outputs)
            return await self._fan_in(ctx, contract, self.fan_in, [outcomes[index] for index in sorted(outcomes)])

    def _needed(self, branches: int) -> int:
        return self.quorum or branches // 2 + 1 if self.on_failure == "quorum" else min(1, branches)

    async def _until_quorum(self, ctx: Context, branch: Callable[[int], Any], count: int) -> dict[int, Outcome]:
        taken: dict[int, Outcome] = {}
        lacking, started = self._needed(count), 0
        async with ctx.branches() as branches:
            while branches.is_retracing or (0 < lacking <= count - len(taken) and not has_got_past(ctx)):
                while started < count and branches.has_room(self.max_parallel or count):
                    branches.start(branch(started))
                    started += 1
                finished = await branches.next()
                taken[finished.key] = finished.result()
                lacking -= taken[finished.key].ok
            while started < count and branches.has_room(0):  # These were begun under a higher quorum.
                branches.start(branch(started))
                started += 1
        return taken

    def _excuse(self, ctx: Context, outcomes: dict[int, Outcome], count: int) -> None:
        """Go on without the branches that did not complete, if enough did."""
        failed = [outcome for _, outcome in sorted(outcomes.items()) if not outcome.ok]
        if len(outcomes) - len(failed) < (needed := self._needed(count)) and not _had_enough(ctx):
            why = f" The first failure: {failed[0].error}" if failed else ""
            raise RemitError(f"{needed} of {count} branches must complete, and {len(failed)} did not.{why}")
        for outcome in failed:
            ctx.caveat(f"went on without {outcome.actor}: {outcome.error}")

    def _joined(self, ctx: Context, jobs: list[Job], outputs: dict[int, Any]) -> Any:
        if wants_text(ctx):
            return "\n\n".join([frame("result", jobs[i][1], as_text(outputs[i])) for i in sorted(outputs)])
        return [outputs[index] for index in sorted(outputs)]

    async def _fan_in(self, ctx: Context, contract: Contract, fan_in: FanIn, outcomes: list[Outcome]) -> Any:
        results = [outcome.output for outcome in outcomes]
        if not isinstance(fan_in, Definition):
            return await ctx.step(fan_in, outcomes, idempotent=True, name="fan_in", fingerprint=results)
        notes = [note(o.actor, o.output) if o.ok else note(self.name, o.error, "missing") for o in outcomes]
        made = [artifact for outcome in outcomes if outcome.ok for artifact in outcome.artifacts]
        if self.include_request:
            terms = carried(contract, request_of(contract), *notes, artifacts=made)
        else:
            terms = {"context": notes, "artifacts": made}
        terms["fingerprint"] = results
        return await ctx.delegate(
            as_recorded(ctx, fan_in), "Combine these results.", history="fan_in", final=True, **terms, **demanded(ctx)
        )


class Map(Parallel[Out]):
    """Gives each item of a list to `worker`, with the options of `Parallel`. With no `fan_in` the result is a list.

    The list is the goal, as a value or in JSON, or what `over(contract)` returns.
    """

    @checked
    def __init__(
        self,
        name: str,
        worker: Definition,
        fan_in: FanIn | None = None,
        *,
        over: Callable[[Contract], Any] | None = None,
        max_items: PositiveCount = 1_000,
        include_request: bool = True,
        max_parallel: PositiveCount | None = None,
        timeout: PositiveSeconds | None = None,
        on_failure: OnFailure | None = None,
        quorum: PositiveCount | None = None,
        **options: Unpack[Options[Out]],
    ) -> None:
        self.over, self.max_items = over, max_items
        super().__init__(
            name,
            [worker],
            fan_in,
            include_request=include_request,
            max_parallel=max_parallel,
            timeout=timeout,
            on_failure=on_failure,
            quorum=quorum,
            **options,
        )

    def width(self) -> int:
        return self.max_items

    def sends_once_to(self, member: str) -> bool:
        return False

    def most_calls(self, calls: Calls) -> float:
        return calls(self.fan_out[0]) * self.max_items + sum(map(calls, self.members()[1:]))

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        items = await ctx.step(self.over, contract, idempotent=True, name="over") if self.over else goal_of(contract)
        if isinstance(items, str):
            with suppress(ValueError):
                items = from_json(items)
        if not isinstance(items, list | tuple):
            raise RemitError(f"there is no list to map over in {excerpt(items, 80)!r}. Send a list, or pass over=.")
        if len(items) > self.max_items and not has_got_past(ctx):
            raise RemitError(f"the list has {len(items)} items, and max_items is {self.max_items}. Raise it.")
        begun, worker = branches_begun(ctx), self.fan_out[0]
        jobs = [(begun[index].actor if index in begun else worker, "", item) for index, item in enumerate(items)]
        return await self._spread(ctx, contract, jobs)

    def _joined(self, ctx: Context, jobs: list[Job], outputs: dict[int, Any]) -> Any:
        """An item that gave nothing leaves `None`, so that each result keeps its item's place."""
        if len(outputs) < len(jobs) and isinstance(item := _item_of(ctx.returns), type) and item is not object:
            problem = f"an item that gave nothing leaves None in the list, which {item.__name__} does not allow"
            raise RemitError(f"{problem}. Declare the output as list[{item.__name__} | None].")
        return [outputs.get(index) for index in range(len(jobs))]


def _had_enough(ctx: Context) -> bool:
    """Whether an earlier attempt went on with the branches that it had. A value is recorded next only on failure."""
    recorded = ctx.recorded
    return recorded is not None and recorded.goes_on and (ctx.replayed or recorded.next_sort not in (None, "value"))


def _item_of(returns: Any) -> Any:
    """What each branch must give for their list to be a `returns`, which is a type or a JSON schema."""
    if isinstance(returns, dict):
        item, shared = returns.get("items"), {key: returns[key] for key in ("$defs", "definitions") if key in returns}
        return shared | item if item and isinstance(item, dict) else None
    return next((item for item in get_args(returns) if item is not Any), None) if get_origin(returns) is list else None
