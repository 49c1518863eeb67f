"""One model call: replayed if it is recorded, else budgeted, made and recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import time
from typing import Any

from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.transcript import Transcript
from remit.actors.core.budgets import out_of_budget
from remit.actors.core.context import Context
from remit.actors.core.hook_calls import round_step
from remit.actors.core.waiting import wait_to_start
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step, StepLog
from remit.actors.models.base import DEFAULT_MAX_TOKENS, Model, ModelError, Request, Settings
from remit.protocol.content import Block


async def call_model(
    ctx: Context,
    step: Step,
    transcript: Transcript,
    offer: AgentOffer,
    models: Sequence[Model],
    settings: Settings,
    quiet: bool = False,
    is_draft: bool = False,
) -> r.ModelReplied:
    """The reply of the first of `models` that gives one.

    A `quiet` reply is not streamed, and is not an agent's answer. A draft has yet to pass its hooks, so it is not
    recorded.
    """
    replied = step.last(r.ModelReplied) if step.records else None
    # A recorded reply's thinking is bound to the offer of that time, which may differ from today's.
    transcript.use_offer(replied.offer if replied else offer.digest)
    task = ctx.task
    if replied is None and task.hooks.at_model and not is_draft:
        from remit.actors.agent.model_hooks import call_with_hooks

        replied = await call_with_hooks(ctx, step, transcript, offer, models, settings, is_aside=quiet)
    elif replied is None:
        run, ledger = task.run, task.ledger
        services, log = run.services, run.log
        if log.is_replay:
            log.require_asked(f"{step.id}.g", "before_", "after_", *(() if task.hooks.around_model else ("around",)))
        # At most this many input tokens. Without a limit on tokens or money, nobody needs to know.
        bound = await _most_tokens(transcript, offer, models) if ledger.is_metered else 0
        for model in models:
            if not task.may_start():
                await wait_to_start(task, step)
            held = await ledger.reserve(step, model, bound, settings.max_tokens or DEFAULT_MAX_TOKENS)
            # A call that is cut off may still be billed, and then only its input is known.
            tokens, cost = bound, (model.worst_cost(bound, 0) or 0.0) if held.cost else 0.0
            try:
                step.write(r.ModelCalled, tokens, cost)
                await log.flush()
                began, is_watched = services.loop.time(), log.feed.is_watched
                request = Request(
                    step.actor,
                    run.id,
                    offer.sent,
                    transcript.turns,
                    len(transcript.turns),
                    transcript.memo,
                    settings,
                    held.max_tokens,
                    _announcer(log, r.TextStreamed, step) if is_watched and not quiet else ignore_text,
                    _announcer(log, r.ModelTried, step) if is_watched else ignore_text,
                    None if task.due is None else began + task.due - run.clock.now(),
                )
                complete = services.models.complete
                if transcript.has_media:
                    from remit.actors.agent.media import complete_with_media

                    complete = partial(complete_with_media, complete, ctx, transcript)
                if task.hooks.around_model:
                    work = partial(complete, model, request)
                    reply = await round_step(step.id, task.hooks.around_model, work, ctx, model, request)
                else:
                    reply = await complete(model, request)
                tokens, cost = reply.input_tokens + reply.output_tokens, reply.cost or 0.0
                if services.pacer.engaged:
                    await services.pacer.turn()
                fields: Any = (*reply, services.loop.time() - began, offer.digest, held.lowered_by)
                if is_draft:
                    return r.ModelReplied(step.id, step.actor, time(), *fields)
                replied = step.write(r.ModelReplied, *fields)
                break
            except ModelError as error:
                tokens, cost = 0, 0.0
                step.write(r.ModelFailed, tokens, cost)
                if model is models[-1] or error.too_long:
                    raise
                caveat = log.step(r.CAVEAT, f"{step.id}.f{models.index(model)}", step.actor)
                caveat.once(r.CaveatNoted, f"fell back from {model.name}: {error}")
            finally:
                ledger.settle(held, tokens, cost)
        assert replied is not None
        task.count_replies((replied,))
    if replied.stop_reason == "max_tokens" and replied.lowered_by:
        raise out_of_budget(replied.lowered_by, "the budget left too few tokens to finish the reply. Raise it.")
    return replied


async def _most_tokens(transcript: Transcript, offer: AgentOffer, models: Sequence[Model]) -> int:
    bound = transcript.most_tokens(offer.size)
    if transcript.has_media and (documents := transcript.new_documents()):
        bound += await asyncio.to_thread(_by_pages, documents, models)
    return bound


def _by_pages(documents: Sequence[Block], models: Sequence[Model]) -> int:
    """What to add to a bound that has counted these documents by their bytes."""
    from remit.actors.agent.pdf import most_tokens_of

    return most_tokens_of(documents, models) - sum(len(block["source"]["data"]) for block in documents)


def _announcer(log: StepLog, kind: type[r.TextStreamed | r.ModelTried], step: Step) -> Callable[[str], None]:
    return lambda text: log.announce(kind(step.id, step.actor, time(), text))


def ignore_text(text: str) -> None:
    pass
