"""A model call that the journal has no reply for: each model is tried in turn, with room held in the budget."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.prompt_log import note_change, prompt_of
from remit.actors.agent.transcript import CONTAINER, Transcript
from remit.actors.core.budgets import Reservation
from remit.actors.core.context import Context
from remit.actors.core.exceptions import NoRoomToRetry
from remit.actors.core.waiting import wait_to_start
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import NOBODY, Model, ModelError, Reply, Request, Settings, ignore_text
from remit.protocol.content import text_of
from remit.protocol.errors import DefinitionError
from remit.protocol.framing import without_markup

if TYPE_CHECKING:
    from remit.actors.agent.bills import Bills
    from remit.actors.agent.streaming import Stream

Complete = Callable[[Model, Request], Awaitable[Reply]]


class NewCall:
    """Await `get_reply`, and then `record` it. In between, its `stream` is open, if anybody watches the run."""

    rest: tuple[float, int, str]
    """The fields of the record that follow those of the reply."""
    draft: Reply | None = None
    """The model's reply while hooks hold it, unless an earlier attempt has billed that."""

    def __init__(
        self,
        ctx: Context,
        step: Step,
        transcript: Transcript,
        offer: AgentOffer,
        models: Sequence[Model],
        settings: Settings,
    ) -> None:
        self.ctx, self.step, self.transcript = ctx, step, transcript
        self.task = ctx.task
        self.hooks_id = step.id
        """The hooks before a call are shown each request that is made for it, so each has an id of its own."""
        self.offer, self.models, self.settings = offer, models, settings
        self.remembered = transcript
        """The agent's own, while `transcript` may be a hook's changed copy."""
        self.stream: Stream | None = None
        self.bills_so_far: Bills | None = None
        self.guess = 0, 0.0
        """The tokens and dollars that a try counts for if it is cut off."""

    async def get_reply(self, quiet: bool) -> Reply:
        """That of the first model that gives one. A `quiet` one is not streamed."""
        task, step = self.task, self.step
        run = task.run
        log, services = run.log, run.services
        if self.transcript.offer != self.offer.digest:
            self.transcript.use_offer(self.offer.digest)
        if task.hooks.before_model:
            self.transcript, self.offer, self.settings = await _request_hooks().before_model(
                self.ctx, self.hooks_id, self.transcript, self.offer, self.settings, self.models[0]
            )
        if log.is_replay:
            log.require_asked(f"{self.hooks_id}.g", "before_")
            log.require_asked(f"{step.id}.g", "after_")
        place = 0
        while True:
            model = self.models[place]
            if not task.may_start():
                await wait_to_start(task, step)
            try:
                held = await self._reserve(model)
            except DefinitionError as error:  # No budget can hold for this model, but one may for the next.
                if not (place and self._falls_back(place, ModelError(str(error)))):
                    raise
                place += 1
                continue
            self.bills_so_far = self.stream = reply = None
            tokens, cost = self.guess
            try:
                prompt = prompt_of(run, step.id, self.remembered, self.offer.sent)
                step.add(r.ModelCalled(step.id, step.actor, time(), tokens, cost, prompt))
                if self.transcript is not self.remembered:
                    note_change(run, step, self.remembered.turns, self.transcript.turns)
                if log.stored.is_slow:
                    await log.flush()
                began, request = monotonic(), self._request(model, held.max_tokens, quiet)
                reply = self._accept(await self._send(services.models.complete, model, request), held)
                tokens, cost = reply.input_tokens + reply.output_tokens, reply.cost or 0.0
                if services.pacer.engaged:
                    await services.pacer.turn()
                self.rest = monotonic() - began, self.offer.digest, held.lowered_by
                return reply
            except BaseException as error:
                if self._end_in_failure(error, reply):
                    tokens, cost = 0, 0.0
                if not isinstance(error, NoRoomToRetry):
                    if not self._falls_back(place, error):
                        raise
                    place += 1
            finally:
                task.ledger.settle(held, tokens, cost)

    def record(self, reply: Reply, quiet: bool, is_held: bool = False) -> r.ModelReplied:
        sent = self.stream.call.sent("" if quiet else reply.text) if self.stream else None
        step = self.step
        replied = step.add(r.ModelReplied(step.id, step.actor, time(), *reply, *self.rest, quiet, sent, is_held))
        self.task.replies.append(replied)
        return replied

    def _reserve(self, model: Model) -> Awaitable[Reservation]:
        """Without a limit on tokens or money, nobody needs to know the size of the input."""
        return self.task.ledger.reserve(self.step, model, 0, self.settings.output_limit(model))

    def _request(self, model: Model, max_tokens: int, quiet: bool) -> Request:
        task, transcript, offer = self.task, self.transcript, self.offer.sent
        request = Request(
            self.step.actor,
            task.run.id,
            offer,
            transcript.turns,
            len(transcript.turns),
            transcript.memo,
            self.settings,
            max_tokens,
            ignore_text,
            ignore_text,
            None if task.due is None else task.run.services.loop.time() + task.due - task.run.clock.now(),
            NOBODY,
            self._add_bill,
            transcript.facts.get(CONTAINER) if offer.hosted else None,
            model is not self.models[-1],
        )
        if task.run.log.feed.is_watched:
            self._stream_to_readers(request, quiet)
        return request

    def _stream_to_readers(self, request: Request, quiet: bool) -> None:
        task = self.task
        is_typed = task.expected is not None and task.expected.schema is not None
        self.stream = stream = _stream_class()(task.run.log, self.step, is_typed)
        request.on_attempt, request.on_retry = stream.begin, stream.retrying
        if not quiet:
            request.on_text, request.listener = stream.take, stream

    def _send(self, complete: Complete, model: Model, request: Request) -> Awaitable[Reply]:
        if self.transcript.has_media:
            from remit.actors.agent.media import complete_with_media

            complete = partial(complete_with_media, complete, self.ctx, self.step, self.transcript)
        if self.task.hooks.around_model:
            id = self.hooks_id if model is self.models[0] else f"{self.hooks_id}.f{self.models.index(model)}"
            return _bills().round_call(self, id, complete, model, request)  # type: ignore[no-any-return]
        return complete(model, request)

    def _accept(self, reply: Reply, held: Reservation) -> Reply:
        """The reply as it is to be recorded."""
        if self.stream is not None:
            self.stream.end()
        if self.offer.hidden:
            _request_hooks().note_hidden_calls(self.task.run.log, self.step, reply, self.offer.hidden)
        for block in reply.content:
            if "text" in block and "<" in block["text"]:
                reply = _without_markup(reply)
                break
        if hosted := self.offer.sent.hosted:
            from remit.actors.agent.bills import with_own_fees

            reply = with_own_fees(reply, hosted)
        return reply

    def _end_in_failure(self, error: BaseException, reply: Reply | None) -> bool:
        """Gives whether all that the try used is in its bills, which then take the place of the guess."""
        is_known = isinstance(error, ModelError | NoRoomToRetry)
        if isinstance(error, asyncio.CancelledError):
            if reply is not None:
                self.bills.add(reply)
            is_known = self.bills.count > 0 and self.bills.may_write
        if is_known:
            self.step.write(r.ModelFailed, 0, 0.0, self.stream.call.tries if self.stream else ())
        if self.stream is not None:
            self.stream.call.close()
        return is_known

    def _falls_back(self, place: int, error: BaseException) -> bool:
        """Whether the model after the one at `place` is to be tried. If so, that is recorded."""
        if not isinstance(error, ModelError) or self.models[place] is self.models[-1] or error.too_long:
            return False
        step, name = self.step, self.models[place].name
        step.write(r.FellBack, name, self.models[place + 1].name, str(error))
        caveat = self.task.run.log.step(r.CAVEAT, f"{step.id}.f{place}", step.actor)
        caveat.once(r.CaveatNoted, f"fell back from {name}: {error}")
        return True

    @property
    def bills(self) -> Bills:
        """Those of the current try. Most have none."""
        if self.bills_so_far is None:
            self.bills_so_far = _bills().Bills(self.ctx, self.step)
        return self.bills_so_far

    def _add_bill(self, used: Reply) -> None:
        self.bills.add(used)

    def bill_draft(self) -> None:
        if self.draft is not None:
            self.bills.add_draft(self.draft)


def _without_markup(reply: Reply) -> Reply:
    whole = text_of(reply.content)
    if (clean := without_markup(whole)) == whole:
        return reply
    content = [b | {"text": without_markup(b["text"])} if b["type"] == "text" else b for b in reply.content]
    if text_of(content) != clean:  # A tag was split between blocks, so the first takes all the text.
        texts = iter([clean])
        content = [b | {"text": next(texts, "")} if b["type"] == "text" else b for b in content]
    return reply._replace(content=content)


# Few calls need these. They are cached, since an import statement takes a microsecond.


@cache
def _request_hooks() -> Any:
    from remit.actors.agent import request_hooks

    return request_hooks


@cache
def _stream_class() -> type[Stream]:
    from remit.actors.agent.streaming import Stream

    return Stream


@cache
def _bills() -> Any:
    from remit.actors.agent import bills

    return bills
