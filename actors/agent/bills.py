"""What a model call costs besides the reply that is recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter

from remit.actors.core.context import Context
from remit.actors.core.exceptions import NoRoomToRetry
from remit.actors.core.hook_calls import round_step
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import Model, Reply, Request
from remit.protocol.content import Block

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

    async def round_call(self, call: Callable[[], Awaitable[Reply]], model: Model, request: Request) -> Reply:
        """Make the call inside the `around_model` hooks, which may drop its reply or ask for several."""
        ctx = self._ctx
        unpaid: list[Reply] = []
        drafts: list[DraftBill] = []

        async def counted() -> Reply:
            unpaid.append(await call())
            if ctx.task.hooks.may_withhold_call:
                drafts.append(draft := DraftBill(ctx, self._step, unpaid[-1]))
                draft.write_soon()
            return unpaid[-1]

        try:
            reply: Reply = await round_step(self._step.id, ctx.task.hooks.around_model, counted, ctx, model, request)
            for each in unpaid:
                if each is reply or _usage_in(each) == _usage_in(reply):
                    unpaid.remove(each)
                    break
            return reply
        finally:
            for draft in drafts:
                draft.take_back()
            for dropped in unpaid:
                self.add(dropped)


class DraftBill:
    """Bills a reply that its hooks hold, as soon as they wait for anything. Most never do, and so cost no record.

    With no `reply`, the hooks are being shown the one that an earlier attempt billed.
    """

    def __init__(self, ctx: Context, step: Step, reply: Reply | None) -> None:
        self._ctx, self._step, self._reply = ctx, step, reply
        self._bill = step.last(r.ModelBilled) if reply is None else None
        self._soon: asyncio.Handle | None = None

    def write_soon(self) -> None:
        """Call before a hook may wait. If none does, the reply is recorded before this takes effect."""
        self._soon = self._soon or self._ctx.task.run.services.loop.call_soon(self.write)

    def write(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None and _may_write(self._ctx):
            self._bill = self._step.write(r.ModelBilled, 1, *_usage_in(reply))
            self._ctx.task.replies.append(self._bill)

    def take_back(self) -> None:
        """The reply is about to be recorded, with its usage."""
        if self._soon is not None:
            self._soon.cancel()
        if self._bill is not None and self._bill.calls > 0 and _may_write(self._ctx):
            amounts = [amount and -amount for amount in _usage_in(self._bill)]
            self._ctx.task.replies.append(self._step.write(r.ModelBilled, -1, *amounts))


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
