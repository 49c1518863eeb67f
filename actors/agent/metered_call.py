"""What a model call does besides, under a budget of tokens or money."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Coroutine, Sequence
from functools import partial
from typing import Any

from remit.actors.agent.new_call import Complete, NewCall
from remit.actors.agent.unreported import UnreportedUsage
from remit.actors.core.budgets import Reservation
from remit.actors.models.base import Model, ModelError, Reply, Request, Trouble
from remit.protocol.content import Block

_MARGIN, _MARGIN_TOKENS = 1.02, 16
_MOST_ADDED_TOKENS = 1_000
"""What a provider may put in a prompt by itself, such as how to call tools. Only a count or a reply shows it."""
_ROOM_FOR_EACH_GUESSED_TOKEN = 4
"""With this much room for the reply, a count could add at most a quarter to it."""
_RELEASE_DATE = re.compile(r"-\d{4}-?\d\d-?\d\d$")


class MeteredCall(NewCall):
    _troubled: Model | None = None
    _trouble: Trouble
    """That of the model `_troubled`. It outlasts a request, so that to ask for room again gives no new attempts."""

    def get_reply(self, quiet: bool) -> Coroutine[Any, Any, Reply]:
        return self._reply_with_hosted_tools(quiet) if self.offer.sent.hosted else super().get_reply(quiet)

    async def _reply_with_hosted_tools(self, quiet: bool) -> Reply:
        from remit.actors.agent.hosted_budget import capped

        ledger, bound = self.task.ledger, await self._most_input_tokens(self.models[0])
        self.offer = await capped(self.offer, ledger, self.models[0], bound, self.settings)
        return await super().get_reply(quiet)

    async def _reserve(self, model: Model) -> Reservation:
        ledger, wanted = self.task.ledger, self.settings.output_limit(model)
        bound = await self._most_input_tokens(model)
        if hosted := self.offer.sent.hosted:
            from remit.actors.agent.hosted_budget import reserve_rounds

            held = await reserve_rounds(ledger, self.step, model, hosted, bound, wanted)
        else:
            if self._is_worth_counting(model, bound, wanted):
                bound = await self._counted(model, bound, wanted)
            held = await ledger.reserve(self.step, model, bound, wanted)
        # A call that is cut off may still be billed, and then only its input is known.
        self.guess = bound, (model.worst_cost(bound, 0) or 0.0) if held.cost else 0.0
        return held

    async def _most_input_tokens(self, model: Model) -> int:
        if self.transcript.tokens and not self._was_counted_by(model):
            self.transcript.measured(0, "")  # Another model may make many more tokens of the same text.
        bound = self.transcript.most_tokens(self.offer.size)
        if self.transcript.has_media and (documents := self.transcript.new_documents()):
            bound += await asyncio.to_thread(_by_pages, documents, self.models)
        return bound

    def _was_counted_by(self, model: Model) -> bool:
        """A reply may add a date to its model's name. Any other name is known only once the model has used it."""
        name = self.transcript.counted_by
        answers_as = self.transcript.memo.get((MeteredCall, model.name))
        return name in (model.name, answers_as) or _RELEASE_DATE.sub("", name) == model.name

    def _is_worth_counting(self, model: Model, bound: int, wanted: int) -> bool:
        """A count costs a request, so it is asked for only if it could make a difference."""
        task = self.task
        if task.hooks.may_withhold_call:
            return False
        if measured := self.transcript.tokens:
            wanted = min(wanted, (bound - measured) * _ROOM_FOR_EACH_GUESSED_TOKEN)
        else:
            bound += _MOST_ADDED_TOKENS
        return not task.ledger.has_left(bound + wanted, model.worst_cost(bound, wanted) or 0.0)

    async def _counted(self, model: Model, bound: int, wanted: int) -> int:
        """A tighter bound, if the model can give one. Providers call their count an estimate, so it gets a margin."""
        request = self._request(model, wanted, quiet=True)
        if self.transcript.has_media:
            from remit.actors.agent.media import view_for

            request = view_for(model, self.transcript).of(self.ctx, self.transcript, request)
        count = await self.task.run.services.models.count_tokens(model, request)
        return bound if count is None else max(count, min(bound, int(count * _MARGIN) + _MARGIN_TOKENS))

    def _send(self, complete: Complete, model: Model, request: Request) -> Awaitable[Reply]:
        if model is not self._troubled:
            self._troubled, self._trouble = model, Trouble()
        request.trouble = self._trouble
        unreported = UnreportedUsage(self, model, request)
        return super()._send(partial(self._with_usage, complete, unreported), model, request)

    async def _with_usage(
        self, complete: Complete, unreported: UnreportedUsage, model: Model, request: Request
    ) -> Reply:
        try:
            reply = await complete(model, request)
        except ModelError:
            unreported.bill_broken_try()
            raise
        self.transcript.memo.setdefault((MeteredCall, model.name), reply.model)
        return unreported.filled_in(reply)

    def _accept(self, reply: Reply, held: Reservation) -> Reply:
        reply = super()._accept(reply, held)
        tokens, cost = reply.input_tokens + reply.output_tokens, reply.cost or 0.0
        if tokens > held.tokens or cost > held.cost:
            self.bills.note_overdraft(tokens - held.tokens, cost - held.cost)
        return reply


def _by_pages(documents: Sequence[Block], models: Sequence[Model]) -> int:
    """What to add to a bound that has counted these documents by their bytes."""
    from remit.actors.agent.pdf import most_tokens_of

    return most_tokens_of(documents, models) - sum(len(block["source"]["data"]) for block in documents)
