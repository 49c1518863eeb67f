"""One model call: replayed if recorded, else budgeted, made and journaled."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import time
from typing import TYPE_CHECKING

from remit.actors.agent.kit import Kit
from remit.actors.agent.transcript import Transcript
from remit.actors.core.budgets import add, out_of_budget
from remit.actors.core.effects import check_live
from remit.actors.models.base import DEFAULT_MAX_TOKENS, Block, Model, ModelError, Reply, Request, Settings

if TYPE_CHECKING:
    from remit.actors.core.task import Task


async def call_model(
    task: Task,
    step: str,
    transcript: Transcript,
    kit: Kit,
    models: Sequence[Model],
    settings: Settings,
    quiet: bool = False,
) -> Reply:
    """The reply of the first of `models` that gives one. A `quiet` reply is not streamed."""
    run, name = task.run, task.actor.name
    record = run.recall("model", step, name) if run.past else None
    # A recorded reply's thinking is bound to the offer of that time, which may differ from today's.
    transcript.use_offer(record.value[10] if record else kit.digest)
    if record is not None:
        reply = Reply(*record.value[:9])
        add(task.ledger.chain[:-1], 1, reply.input_tokens + reply.output_tokens, reply.cost or 0.0)
    else:
        wanted, ledger, loop = settings.max_tokens or DEFAULT_MAX_TOKENS, task.ledger, run.runtime.loop
        bound = transcript.most_tokens(kit.size) if ledger.metered else 0
        if bound and transcript.has_media and (documents := transcript.new_documents()):
            bound += await asyncio.to_thread(_by_pages, documents, models)
        deadline = task.contract.deadline and loop.time() + task.contract.deadline - time()
        on_text: Callable[[str], None] = _ignore
        on_attempt = on_text
        if run.is_watched:
            on_text = _ignore if quiet else partial(run.announce, "delta", step, name)
            on_attempt = partial(run.announce, "calling", step, name)
        for model in models:
            check_live(task, task)
            turns, memo, complete = transcript.turns, transcript.memo, run.runtime.models.complete
            if transcript.has_media:
                from remit.actors.agent.media import complete_with_media

                complete = partial(complete_with_media, task, transcript)
            max_tokens, held, lowered_by = await ledger.reserve(model, bound, wanted)
            # A call that is cut off may still be billed, and then only its input is known.
            tokens, cost = bound, (model.worst_cost(bound, 0) or 0.0) if held else 0.0
            run.calls += 1
            try:
                await run.flush()
                began = loop.time()
                request = Request(
                    name, run.id, kit.offer, turns, len(turns), memo, settings, max_tokens,
                    on_text, on_attempt, deadline,
                )  # fmt: skip
                work, tracer = complete(model, request), run.runtime.tracer
                reply = await (work if tracer is None else tracer.chat(task, model, request, work))
                tokens, cost = reply.input_tokens + reply.output_tokens, reply.cost or 0.0
                if run.runtime.pacer.engaged:
                    await run.runtime.pacer.turn()
                break
            except ModelError as error:
                tokens, cost = 0, 0.0
                if model is models[-1] or error.too_long:
                    raise
                run.once("caveat", f"{step}.f{models.index(model)}", name, f"fell back from {model.name}: {error}")
            finally:
                run.call_ended()
                ledger.settle(tokens - bound - max_tokens, cost - held)
        record = run.write("model", step, name, [*reply, loop.time() - began, kit.digest, lowered_by])
    task.charges.append(record)
    if reply.stop_reason == "max_tokens" and record.value[11]:
        raise out_of_budget(record.value[11], "the budget left too few tokens to finish the reply. Raise it.")
    return reply


def _by_pages(documents: Sequence[Block], models: Sequence[Model]) -> int:
    """What to add to a bound that has counted these documents by their bytes."""
    from remit.actors.agent.pdf import most_tokens_of

    return most_tokens_of(documents, models) - sum(len(block["source"]["data"]) for block in documents)


def _ignore(text: str) -> None:
    pass
