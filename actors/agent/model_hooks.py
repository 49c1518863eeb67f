"""The hooks after a model call. Only what comes out of them is recorded, streamed and remembered.

An agent's answer is the text of a reply, so `after_contract` is called here too, before that reply is recorded.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from remit.actors.agent.answers import TypedAnswer, as_typed_answer, keep_typed_answer
from remit.actors.agent.stop_reasons import BLOCKED, HOOK_FAILED, PAUSED, REVISE, answer_in, is_answer
from remit.actors.agent.transcript import THINKING
from remit.actors.core.contract_hooks import answer_hooks, output_check
from remit.actors.core.effects import snapshot
from remit.actors.core.hook_calls import HookFailed, call_hook, last_shown, mark_of, wait_to_call_hooks, wrong_value
from remit.actors.core.hooks import HookMethod
from remit.actors.core.output import InvalidOutput, SchemaOutput
from remit.actors.core.task import Task
from remit.actors.journal import records as r
from remit.actors.models.base import ModelError, Reply
from remit.actors.models.pool import checked_reply
from remit.protocol.content import text_of
from remit.protocol.errors import Blocked, Revise
from remit.protocol.framing import as_text

if TYPE_CHECKING:
    from remit.actors.agent.new_call import NewCall

_WITHHELD_AS = {Blocked: BLOCKED, Revise: REVISE, HookFailed: HOOK_FAILED}
_AT_WORK = ("tool_use", *PAUSED)


async def call_for_hooks(call: NewCall, is_aside: bool) -> r.ModelReplied:
    """Get a draft of the reply, and record what the hooks make of it."""
    task, id = call.task, call.step.id
    hooks, log = task.hooks, task.run.log
    on_reply = hooks.after_model
    on_answer = () if is_aside else answer_hooks(task) if task.answers_for else hooks.after_contract
    if log.is_replay and (earlier := last_shown(id, on_reply + on_answer)) is not None:
        passed, (fields, call.rest, *more) = earlier
        on_answer = on_answer[max(0, passed - len(on_reply)) :]  # Those that it has passed are not called again.
        on_reply = on_reply[passed:]
        reply, typed = Reply(*fields), TypedAnswer(*more[0]) if more else None
        call.bills.take_over_draft()
    else:
        typed = None
        reply = call.draft = await call.get_reply(is_aside or hooks.holds_stream)

    try:
        try:
            if not task.may_start():
                call.bill_draft()
                await wait_to_call_hooks(id)
            for method in on_reply:
                shown: tuple[Any, ...] = reply, call.rest
                if (given := await call_hook(id, method, (call.ctx, reply), shown, call.bill_draft)) is not None:
                    reply = _replaced(method, reply, given)
            if on_answer and is_answer(reply.stop_reason, reply.content):
                for method in on_answer:
                    shown = (reply, call.rest, typed) if typed else (reply, call.rest)
                    if task.expected is None:
                        output, mark = text_of(reply.content), None
                    else:
                        reply, output = (reply, snapshot(typed.value)) if typed else _typed(task, reply)
                        mark = mark_of(output)
                    given = await call_hook(id, method, (call.ctx, output), shown, call.bill_draft)
                    if given is not None or (mark is not None and mark_of(output) != mark):
                        vetted = output_check(task.expected)(method, output, output if given is None else given)
                        reply = _with_text(reply, text := as_text(vetted))
                        typed = as_typed_answer(task, text, vetted)
            elif on_answer and reply.stop_reason not in _AT_WORK:
                reply = reply._replace(content=[])  # What is neither an answer nor a step to one passes no guard.
        except (Blocked, Revise, HookFailed) as refusal:
            reason = next(reason for kind, reason in _WITHHELD_AS.items() if isinstance(refusal, kind))
            reply = reply._replace(content=[], stop_reason=reason, detail=str(refusal))
        except asyncio.CancelledError:
            if not call.ctx.interrupted:  # What the call used is counted all the same.
                _record(call, reply._replace(content=[], stop_reason=HOOK_FAILED, detail="cancelled"), is_aside)
            raise
        if log.is_replay:
            log.require_asked(f"{id}.g", "after_")
        if typed and reply.content:
            keep_typed_answer(task, id, typed)
        return _record(call, reply, is_aside)
    except BaseException as error:
        if isinstance(error, Exception):
            call.bill_draft()
        if call.stream is not None:
            call.stream.call.close()
        raise


def _record(call: NewCall, reply: Reply, is_aside: bool) -> r.ModelReplied:
    """Under `after_contract` only an answer is streamed, and only in the outermost contract that the hook binds."""
    task = call.task
    is_withheld = task.hooks.holds_output and (task.is_held_above or not is_answer(reply.stop_reason, reply.content))
    if call.bills_so_far:
        call.bills.take_back_draft()
    return call.record(reply, is_aside or is_withheld, is_withheld)


def _replaced(method: HookMethod, reply: Reply, given: Any) -> Reply:
    if isinstance(given, str):
        return reply if given == reply.text else _with_text(reply, given)
    if not isinstance(given, Reply):
        raise wrong_value(method, given, "a text or a Reply")
    try:
        checked_reply(given, method.label)
    except ModelError as error:
        raise HookFailed(str(error)) from None
    return reply._replace(content=given.content, stop_reason=given.stop_reason)  # What was used stays as it was.


def _typed(task: Task, reply: Reply) -> tuple[Reply, Any]:
    """The reply with no text but its answer, since the rest would pass no guard; and that answer's value."""
    expected = task.expected
    assert expected is not None
    answer = answer_in(reply.content, expected)
    try:
        return reply if answer == reply.text else _with_text(reply, answer), expected.check(answer)
    except InvalidOutput as error:
        # An error from a JSON schema quotes the answer, which has passed no guard.
        problem = "not valid by its schema" if isinstance(expected, SchemaOutput) else error
        raise Revise(f"Your answer is {problem}. Put that right and answer again.") from error


def _with_text(reply: Reply, text: str) -> Reply:
    """The text takes the place of all the text blocks."""
    # A paused reply is sent back to be continued, and may not end in text.
    is_paused, kinds = reply.stop_reason in PAUSED, [block["type"] for block in reply.content]
    starts = {*kinds} - {*THINKING, "compaction"} if is_paused else {"text", "tool_use"}
    first = next((place for place, kind in enumerate(kinds) if kind in starts), len(kinds))
    before, after = reply.content[:first], reply.content[first:]
    # Later thinking is bound to the old text. The new text follows what the provider's own tools have finished.
    others = [block for block in after if block["type"] not in ("text", "tool_use", *THINKING)]
    calls, said = [block for block in after if block["type"] == "tool_use"], {"type": "text", "text": text}
    return reply._replace(content=[*before, *([said, *others] if is_paused else [*others, said]), *calls])
