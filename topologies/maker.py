"""Voting until one answer leads by k (MAKER, arXiv:2511.09030)."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Unpack

from pydantic import BaseModel

from remit.actors.agent.agent import Agent
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.exceptions import LimitReached, StepFailed, TaskFailed
from remit.actors.core.options import Options
from remit.protocol.errors import DefinitionError
from remit.protocol.framing import as_text
from remit.protocol.generics import Out
from remit.protocol.messages import Contract
from remit.protocol.options import PositiveCount, checked
from remit.topologies.lineups import as_recorded, next_is
from remit.topologies.terms import Calls, carried, completed, demanded, goal_of, keep, subtree

MatchStrategy = Literal["exact", "normalized", "structured"]


class Tally(BaseModel):
    """A vote, published as an artifact of kind `tally`. `samples` counts the `flagged` and the `failed` too."""

    votes: dict[str, int]
    samples: int
    flagged: int
    failed: int
    converged: bool


class Maker(Workflow[Out]):
    """Samples `worker`, without history, until one answer has `k` votes more than any other.

    `match_fn(output)` gives the key under which a sample votes. A sample is red-flagged, and does not vote, if it is
    too long, does not match `red_flag_pattern` in full, or makes `red_flag_validator(output)` false.
    """

    @checked
    def __init__(
        self,
        name: str,
        worker: Definition,
        *,
        k: PositiveCount = 3,
        max_samples: PositiveCount = 50,
        match_strategy: MatchStrategy = "exact",
        match_fn: Callable[[Any], Any] | None = None,
        red_flag_max_length: PositiveCount | None = None,
        red_flag_max_tokens: PositiveCount | None = None,
        red_flag_pattern: str | re.Pattern[str] | None = None,
        red_flag_validator: Callable[[Any], Any] | None = None,
        allow_effects: bool = False,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.worker = worker
        self.k, self.max_samples, self.match_strategy, self.match_fn = k, max_samples, match_strategy, match_fn
        self.red_flag_max_length, self.red_flag_max_tokens = red_flag_max_length, red_flag_max_tokens
        self.red_flag_validator = red_flag_validator
        if max_samples < k:
            raise self.fault(f"max_samples must be at least {k}, not {max_samples}.")
        try:
            self._pattern = None if red_flag_pattern is None else re.compile(red_flag_pattern)
        except re.error as error:
            raise self.fault(f"red_flag_pattern is not a regular expression: {error}.") from error
        if not allow_effects and (effect := next(_effects(worker), None)):
            raise self.fault(
                f"each sample could repeat the effect of {effect}. "
                "If that is harmless, mark it idempotent=True, or pass allow_effects=True."
            )

    @staticmethod
    def k_min(p: float, s: int, t: float) -> int:
        """The least `k` with which all of `s` steps are right with probability `t`, if a sample is with `p`."""
        if not (0.5 < p <= 1 and s >= 1 and 0 < t < 1):
            raise DefinitionError(f"k_min needs 0.5 < p <= 1, s >= 1 and 0 < t < 1, not p={p}, s={s}, t={t}.")
        return 1 if p == 1 else max(1, math.ceil(math.log(math.expm1(-math.log(t) / s)) / math.log((1 - p) / p)))

    def members(self) -> Sequence[Definition]:
        return (self.worker,)

    def most_calls(self, calls: Calls) -> float:
        return self.max_samples * calls(self.worker)

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        goal, terms = goal_of(contract), carried(contract) | demanded(ctx) | {"history": False}
        votes: dict[str, int] = {}
        outputs: dict[str, Any] = {}
        failures: list[str] = []
        leader = ""
        samples = lead = most = next_most = 0
        while next_is(ctx, "branches", otherwise=lead < self.k and samples < self.max_samples):
            # No fewer than these can decide the vote, so drawing them together wastes none.
            count = min(self.k - lead, self.max_samples - samples)
            if (recorded := ctx.recorded) is not None and recorded.next_branches:
                count = recorded.next_branches if recorded.goes_past_next else max(count, recorded.next_branches)
            samples += count
            for key, output in await ctx.gather([self._sample(ctx, goal, terms) for _ in range(count)]):
                if key is not None:
                    own = votes[key] = votes.get(key, 0) + 1
                    outputs.setdefault(key, output)
                    if own > most:  # It led already, or has broken a tie. Either way the runner-up's count stands.
                        leader, most = key, own
                    elif own > next_most:
                        next_most = own
                elif output is not None:
                    failures.append(output)
            lead = most - next_most
        flagged = samples - sum(votes.values()) - len(failures)
        tally = Tally(votes=votes, samples=samples, flagged=flagged, failed=len(failures), converged=lead >= self.k)
        keep(ctx, "tally", tally, f"a lead of {lead} after {samples} samples")
        if failures:
            ctx.caveat(f"{len(failures)} of {samples} samples failed and did not vote. The first: {failures[0]}")
        if not votes:
            problem = f"none of {samples} samples could vote: {flagged} were red-flagged and {len(failures)} failed"
            raise LimitReached(f"{problem}: {failures[0]}" if failures else problem, reason="no_valid_sample")
        if not lead:
            raise LimitReached(f"the vote is tied after {samples} samples. Raise max_samples.", reason="tie")
        if not tally.converged:
            ctx.caveat(f"converged=False: after {samples} samples the answer leads by {lead}, and k is {self.k}")
        return outputs[leader]

    async def _sample(self, ctx: Context, goal: Any, terms: dict[str, Any]) -> tuple[str | None, Any]:
        """A vote's key and the output; or no key, and the error if the sample or a function that judges it failed."""
        worker = as_recorded(ctx, self.worker)
        try:
            if self.red_flag_max_tokens is None:
                output = await ctx.delegate(worker, goal, **terms)
            else:
                outcome = completed(await ctx.attempt(worker, goal, **terms))
                if outcome.usage.output_tokens > self.red_flag_max_tokens:
                    return None, None
                output = outcome.output
            key = await self._key(ctx, output)
        except (TaskFailed, StepFailed) as error:
            return None, str(error)
        return key, None if key is None else output

    async def _key(self, ctx: Context, output: Any) -> str | None:
        text, validator = as_text(output), self.red_flag_validator
        if self.red_flag_max_length is not None and len(text) > self.red_flag_max_length:
            return None
        if self._pattern is not None and not self._pattern.fullmatch(text.strip()):
            return None
        if validator and not await ctx.step(validator, output, idempotent=True, name="red_flag_validator"):
            return None
        if self.match_fn is not None:
            return as_text(await ctx.step(self.match_fn, output, idempotent=True, name="match_fn"))
        if self.match_strategy == "normalized":
            return " ".join(text.casefold().split())
        if self.match_strategy == "structured":
            try:
                return json.dumps(json.loads(text), sort_keys=True)
            except (ValueError, RecursionError):
                return None
        return text


def _effects(root: Definition) -> Iterator[str]:
    """What under `root` may change the world each time that it runs."""
    for actor in subtree(root):
        if actor.is_unrepeatable:
            yield repr(actor)
        elif isinstance(actor, Agent):
            for tool in actor.declared_tools():
                if not (tool.idempotent or tool.replayed or tool.writes == ()):
                    yield f"the tool {tool.name!r} of {actor.name!r}"
            for toolset in actor.toolsets:
                if not (toolset.declared() or _is_search(toolset)):
                    yield f"the tools of {type(toolset).__name__} in {actor.name!r}, which are not known in advance"


def _is_search(toolset: object) -> bool:
    from remit.actors.agent.tool_search import ToolSearch

    return isinstance(toolset, ToolSearch)
