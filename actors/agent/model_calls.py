"""One model call: replayed if it is recorded, else budgeted, made and recorded."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import cache

from remit.actors.agent.new_call import NewCall
from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.transcript import Transcript
from remit.actors.core.budgets import out_of_budget
from remit.actors.core.context import Context
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import Model, Settings
from remit.protocol.content import TRANSFER, text_of


async def call_model(
    ctx: Context,
    step: Step,
    transcript: Transcript,
    offer: AgentOffer,
    models: Sequence[Model],
    settings: Settings,
    quiet: bool = False,
    squeezes: int = 0,
) -> r.ModelReplied:
    """The reply of the first of `models` that gives one. A `quiet` one is not streamed, and is no agent's answer."""
    task = ctx.task
    if step.records and (replied := step.last(r.ModelReplied)) is not None:
        _take_as_recorded(transcript, replied)
    else:
        if (seat := task.seat) is not None and seat.guards and not quiet:
            offer = _without(offer, await seat.closed_targets(ctx, step.id, task.run.log.has_hook_steps(step.id)))
        call = (_metered() if task.ledger.is_metered else NewCall)(ctx, step, transcript, offer, models, settings)
        if squeezes:
            call.hooks_id = f"{step.id}.x{squeezes}"
        if task.hooks.after_reply:
            replied = await _call_for_hooks()(call, quiet)
            if task.run.log.is_replay:  # The hooks may have been shown the draft of an earlier attempt.
                _take_as_recorded(transcript, replied)
        else:
            replied = call.record(await call.get_reply(quiet), quiet)
    if replied.lowered_by and replied.stop_reason == "max_tokens":
        problem = "the budget left too few tokens to finish the reply. Raise it."
        raise out_of_budget(replied.lowered_by, problem, "" if quiet else text_of(replied.content))
    return replied


# Many programs have no hooks, or no limit on tokens. These are cached, since an import statement takes a microsecond.


@cache
def _call_for_hooks() -> Callable[[NewCall, bool], Awaitable[r.ModelReplied]]:
    from remit.actors.agent.model_hooks import call_for_hooks

    return call_for_hooks


@cache
def _metered() -> type[NewCall]:
    from remit.actors.agent.metered_call import MeteredCall

    return MeteredCall


def _take_as_recorded(transcript: Transcript, replied: r.ModelReplied) -> None:
    """A recorded reply's thinking is bound to the offer of that time, which may differ from today's."""
    transcript.use_offer(replied.offer)
    if transcript.logged[0] != replied.step:
        transcript.logged = replied.step, len(transcript.entries), None


def _without(offer: AgentOffer, closed: list[str]) -> AgentOffer:
    """The offer less the handoffs to these targets."""
    if not closed:
        return offer
    sent, names = offer.sent, tuple(TRANSFER + target for target in closed)
    if (narrower := sent.memo.get(names)) is None:
        tools = [spec for spec in sent.tools if spec.get("name") not in names]
        narrower = sent.memo[names] = sent.changed(tools=tools)
    offer = copy.copy(offer)
    offer.sent, offer.digest = narrower, zlib.crc32(" ".join(names).encode(), offer.digest)
    return offer
