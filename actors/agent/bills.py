"""What a model call costs besides the reply that is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from remit.actors.core.around import round_step
from remit.actors.core.context import Context
from remit.actors.core.exceptions import NoRoomToRetry
from remit.actors.core.stepping import rest_of
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import Model, Reply, Request
from remit.protocol.content import Block

if TYPE_CHECKING:
    from remit.actors.agent.new_call import Complete, NewCall

NO_USAGE = "a reply was cut off or its server reported no usage, so the budget counted a token for each byte"
_usage_in = attrgetter("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cost")


class Bills:
    """Records the tries of one call that were paid for and gave no reply."""

    def __init__(self, ctx: Context, step: Step) -> None:
        self._ctx, self._step, self.count, self._is_overdrawn = ctx, step, 0, False
        self._draft: r.ModelBilled | None = None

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

    def require_room(self) -> None:
        if self._is_overdrawn:
            raise NoRoomToRetry

    def note_overdraft(self, tokens: int, cost: float) -> None:
        """Call with what a reply used beyond the room that was held for it."""
        if not self._ctx.task.ledger.has_left(tokens, cost):
            self._note("y2", "a model call used more than was foreseen, and went over the budget")

    def note_guess(self) -> None:
        self._note("y3", NO_USAGE)

    def _note(self, part: str, caveat: str) -> None:
        """Each sort of caveat has a `part` of its own in ids, so a call gets it only once."""
        if self.may_write:
            id = f"{self._step.id}.{part}"
            self._ctx.task.run.log.step(r.CAVEAT, id, self._step.actor, keyed=True).once(r.CaveatNoted, caveat)

    # A reply that its hooks hold is a draft. It is billed once a hook waits for anything, which most never do.

    def add_draft(self, reply: Reply) -> None:
        if self._draft is None and self.may_write:
            self._draft = self._write(1, _usage_in(reply))

    def take_over_draft(self) -> None:
        """The hooks are being shown the reply that an earlier attempt billed."""
        if (bill := self._step.last(r.ModelBilled)) is not None and bill.calls > 0:
            self._draft = bill

    def take_back_draft(self) -> None:
        """It is about to be recorded, with its usage."""
        if self._draft is not None and self.may_write:
            self._write(-1, [amount and -amount for amount in _usage_in(self._draft)])
            self._draft = None

    def _write(self, calls: int, amounts: Sequence[Any]) -> r.ModelBilled:
        self._ctx.task.replies.append(bill := self._step.write(r.ModelBilled, calls, *amounts))
        return bill


async def round_call(call: NewCall, id: str, complete: Complete, model: Model, request: Request) -> Reply:
    """Make the call inside the `around_model` hooks, which may drop its reply. Their steps lie under `id`."""
    kept, has_returned = None, False

    def take(reply: Reply) -> None:
        if has_returned:  # A hook left this call behind.
            return call.bills.add(reply)
        call.draft = reply
        if not in_hooks.cr_running:  # A hook made the call in an asyncio task of its own, and is waiting.
            call.bill_draft()

    work = partial(complete, model, request)
    in_hooks: Any = round_step(id, call.task.hooks.around_model, work, (call.ctx, model, request), Reply, take)
    try:
        try:
            awaited = in_hooks.send(None)
        except StopIteration as done:
            kept = done.value
        else:
            kept = await rest_of(in_hooks, awaited, call.bill_draft)
        return kept  # type: ignore[no-any-return]
    finally:
        has_returned, draft, call.draft = True, call.draft, None
        if call.bills_so_far:
            call.bills.take_back_draft()
        if draft is not kept and draft is not None and (kept is None or _usage_in(draft) != _usage_in(kept)):
            call.bills.add(draft)


def with_own_fees(reply: Reply, hosted: Sequence[Block]) -> Reply:
    """Add the fees that were given with `HostedTool(fee=)`."""
    called = [block["name"] for block in reply.content if block["type"] == "server_tool_use"]
    fees = sum(spec["fee"] for spec in hosted if "fee" in spec for name in called if is_call_of(spec, name))
    return reply._replace(cost=reply.cost + fees) if fees and reply.cost is not None else reply


def is_call_of(spec: Block, name: str) -> bool:
    """One tool's calls may go by several names, as those of `code_execution` do by `bash_code_execution`."""
    own = spec.get("definition", spec)
    return name == spec.get("name") or name.endswith(own.get("name") or own["type"])
