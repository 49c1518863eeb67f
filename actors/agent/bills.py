"""What a model call costs besides the reply that is recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from remit.actors.core.around import round_step
from remit.actors.core.context import Context
from remit.actors.core.exceptions import NoRoomToRetry
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import Model, Reply, Request
from remit.protocol.content import Block

if TYPE_CHECKING:
    from remit.actors.agent.new_call import NewCall

_usage_in = attrgetter("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cost")


class Bills:
    """Records the tries of one call that were paid for and gave no reply."""

    def __init__(self, ctx: Context, step: Step) -> None:
        self._ctx, self._step, self.count, self._is_overdrawn = ctx, step, 0, False
        self._drafts: tuple[r.ModelBilled, ...] = ()

    @property
    def may_write(self) -> bool:
        return not (self._ctx.task.closed or self._ctx.interrupted)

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

    # A reply that its hooks hold is a draft. It is billed once a hook waits for anything, which most never do.

    def add_drafts(self, replies: Sequence[Reply]) -> None:
        """Those that are not billed yet."""
        if self.may_write:
            self._drafts += tuple(self._write(1, _usage_in(reply)) for reply in replies[len(self._drafts) :])

    def take_over_draft(self, reply: Reply) -> None:
        """The hooks are being shown a reply that an earlier attempt got, and may have billed."""
        bills = [each for each in self._step.records if isinstance(each, r.ModelBilled)]
        standing = [*takewhile(lambda bill: bill.calls > 0, reversed(bills))]
        self._drafts += tuple(bill for bill in standing if _usage_in(bill) == _usage_in(reply))[:1]

    def take_back_drafts(self) -> None:
        """They are about to be recorded, with their usage."""
        if self.may_write:
            for bill in self._drafts:
                self._write(-1, [amount and -amount for amount in _usage_in(bill)])
            self._drafts = ()

    def _write(self, calls: int, amounts: Sequence[Any]) -> r.ModelBilled:
        self._ctx.task.replies.append(bill := self._step.write(r.ModelBilled, calls, *amounts))
        return bill


class SpannedCall:
    """One model's call inside the `around_model` hooks, which may drop its reply or ask for several."""

    gives = Reply

    def __init__(self, call: NewCall, work: Callable[[], Awaitable[Reply]]) -> None:
        self._call, self.work, self._has_returned = call, work, False
        self._drafts: list[Reply] = []
        self._billing: list[asyncio.Handle] = []

    async def get_reply(self, model: Model, request: Request) -> Reply:
        call, kept = self._call, None
        try:
            kept = await round_step(call.step.id, call.task.hooks.around_model, self, (call.ctx, model, request))
            return kept  # type: ignore[no-any-return]
        finally:
            self._has_returned = True
            for scheduled in self._billing:
                scheduled.cancel()
            if call.has_bills:
                call.bills.take_back_drafts()
            for reply in self._drafts:
                if kept is not None and (reply is kept or _usage_in(reply) == _usage_in(kept)):
                    kept = None
                else:
                    call.bills.add(reply)

    def take(self, reply: Reply) -> None:
        call = self._call
        if self._has_returned:  # A hook left this call behind.
            call.bills.add(reply)
            return
        self._drafts.append(reply)
        if call.task.hooks.may_withhold_call:
            self._billing.append(call.task.run.services.loop.call_soon(call.bill_drafts, self._drafts))

    async def take_over(self, reply: Reply) -> None:
        self._call.bill_drafts(self._drafts)
        self._call.bills.take_over_draft(reply)
        self.take(reply)


def with_own_fees(reply: Reply, hosted: Sequence[Block]) -> Reply:
    """Add the fees that were given with `HostedTool(fee=)`."""
    called = [block["name"] for block in reply.content if block["type"] == "server_tool_use"]
    fees = sum(spec["fee"] for spec in hosted if "fee" in spec for name in called if is_call_of(spec, name))
    return reply._replace(cost=reply.cost + fees) if fees and reply.cost is not None else reply


def is_call_of(spec: Block, name: str) -> bool:
    """One tool's calls may go by several names, as those of `code_execution` do by `bash_code_execution`."""
    own = spec.get("definition", spec)
    return name == spec.get("name") or name.endswith(own.get("name") or own["type"])
