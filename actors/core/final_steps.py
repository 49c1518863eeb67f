"""A step whose result is its contract's output, and so is recorded only as `after_contract` leaves it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from remit.actors.core.contract_hooks import answer_hooks, output_check
from remit.actors.core.effects import keep_result, run_step, snapshot
from remit.actors.core.hook_calls import call_hook, last_shown, mark_of
from remit.actors.journal.records import EFFECT, StepReturned
from remit.protocol.messages import Handoff


async def run_final_step(
    ctx: Any, id: str, name: str, inputs: Any, fn: Callable[..., Any], args: Sequence[Any], idempotent: bool
) -> Any:
    task = ctx.task
    schema = task.expected.schema if task.expected else None
    if not (task.hooks.after_contract or (task.step.records and task.run.log.has_hook_steps(id))):
        return await run_step(id, name, inputs, fn, args, idempotent, False, schema)
    work = partial(run_step, id, name, inputs, fn, args, idempotent, result_schema=schema)
    methods, log = answer_hooks(task), task.run.log
    step = log.step(EFFECT, id, task.actor_name)
    if step.last(StepReturned):
        return task.note_vetted_early(await work())
    if (earlier := last_shown(id, methods)) is not None:
        first, output = earlier[0], snapshot(earlier[1][0][0])
    else:
        log.require_asked(f"{id}.g", "after_")
        first, output = 0, task.accept(await work(is_draft=True))
    for method in () if isinstance(output, Handoff) else methods[first:]:
        mark, given = mark_of(output), await call_hook(id, method, (ctx, output), ((output,),))
        if given is not None or mark_of(output) != mark:
            output = output_check(task.expected)(method, output, output if given is None else given)
    log.require_asked(f"{id}.g", "after_")
    keep_result(step, name, output)
    return task.note_vetted_early(output)
