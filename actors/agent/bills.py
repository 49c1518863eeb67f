"""What a model call costs besides the reply that is recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from remit.actors.core.context import Context
from remit.actors.core.exceptions import NoRoomToRetry
from remit.actors.core.hook_calls import round_step
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import Model, Reply, Request
from remit.protocol.content import Block

if TYPE_CHECKING:
    from remit.actors.agent.new_call import Complete, NewCall

_usage_in = attrgetter("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cost")


class Bills:
    """Records the tries of one call that were paid for and gave no reply."""

    def __init__(self, ctx: Context, step: Step) -> None:
        self._ctx, self._step, self.count, self._is_overdrawn = ctx, step, 0, False

    @property
    def may_write(self) -> bool:
        return _may_write(self._ctx)

    def add(self, used: Reply) -> None:
        if not self.may_write:
            return
        task, tokens, cost = self._ctx.task, used.input_tokens + used.output_tokens, used.cost or 0.0
        step = task.run.log.step(r.MODEL_CALL, f"{self._step.id}.m1", self._step.actor)
        task.replies.append(step.write(r.ModelBilled, 1, *_usage_in(used)))
        self.count += 1
        self._is_overdrawn = task.ledger.is_metered and not task.ledger.has_left(tokens, cost)
        task.ledger.add(0, tokens, cost)

    def require_room(self, on_attempt: Callable[[str], None], model: str) -> None:
        if self._is_overdrawn:
            raise NoRoomToRetry
        on_attempt(model)

    def note_overdraft(self, tokens: int, cost: float) -> None:
        """Call with what a reply used beyond the room that was held for it."""
        task = self._ctx.task
        if not task.ledger.has_left(tokens, cost):
            caveat = task.run.log.step(r.CAVEAT, f"{self._step.id}.y2", self._step.actor)
            caveat.once(r.CaveatNoted, "a model call used more than was foreseen, and went over the budget")


async def round_call(call: NewCall, complete: Complete, model: Model, request: Request) -> Reply:
    """Make the call inside the `around_model` hooks, which may drop its reply or ask for several."""
    hooks, drafts, kept = call.task.hooks, Drafts(call), None
    take = drafts.hold if hooks.may_withhold_call else drafts.replies.append
    try:
        work = partial(complete, model, request)
        kept = await round_step(call.step.id, hooks.around_model, work, (call.ctx, model, request), take)
        return kept  # type: ignore[no-any-return]
    finally:
        drafts.take_back()
        for reply in drafts.replies:
            if kept is not None and (reply is kept or _usage_in(reply) == _usage_in(kept)):
                kept = None
            else:
                call.bills.add(reply)


class Drafts:
    """The replies of a call that its hooks hold. They are billed as soon as a hook waits for anything.

    Most hooks never do, and so cost no record.
    """

    __slots__ = ("_bills", "_call", "_soon", "replies")

    def __init__(self, call: NewCall) -> None:
        self._call = call
        self.replies: list[Reply] = []
        self._bills: tuple[r.ModelBilled, ...] = ()
        self._soon: asyncio.Handle | None = None

    def take_over(self) -> None:
        """The hooks are being shown the reply that an earlier attempt billed."""
        if (bill := self._call.step.last(r.ModelBilled)) is not None and bill.calls > 0:
            self._bills = (bill,)

    def hold(self, reply: Reply | None = None) -> None:
        """Call before a hook may wait. If none does, the reply is recorded before this takes effect."""
        if reply is not None:
            self.replies.append(reply)
        self._soon = self._soon or self._call.task.run.services.loop.call_soon(self.bill)

    def bill(self) -> None:
        self._soon = None
        if _may_write(self._call.ctx):
            self._bills += tuple(self._write(1, _usage_in(reply)) for reply in self.replies[len(self._bills) :])

    def take_back(self) -> None:
        """The replies are about to be recorded, with their usage."""
        if self._soon is not None:
            self._soon.cancel()
        if self._bills and _may_write(self._call.ctx):
            for bill in self._bills:
                self._write(-1, [amount and -amount for amount in _usage_in(bill)])
            self._bills = ()

    def _write(self, calls: int, amounts: Sequence[Any]) -> r.ModelBilled:
        self._call.task.replies.append(bill := self._call.step.write(r.ModelBilled, calls, *amounts))
        return bill


def _may_write(ctx: Context) -> bool:
    return not (ctx.task.closed or ctx.interrupted)


def with_own_fees(reply: Reply, hosted: Sequence[Block]) -> Reply:
    """Add the fees that were given with `HostedTool(fee=)`."""
    called = [block["name"] for block in reply.content if block["type"] == "server_tool_use"]
    fees = sum(spec["fee"] for spec in hosted if "fee" in spec for name in called if is_call_of(spec, name))
    return reply._replace(cost=reply.cost + fees) if fees and reply.cost is not None else reply


def is_call_of(spec: Block, name: str) -> bool:
    """One tool's calls may go by several names, as those of `code_execution` do by `bash_code_execution`."""
    own = spec.get("definition", spec)
    return name == spec.get("name") or name.endswith(own.get("name") or own["type"])
