"""Whether a tool call needs a person's approval, and what their answer does to it."""

from __future__ import annotations

from asyncio import CancelledError
from datetime import timedelta
from inspect import isawaitable
from math import isnan
from typing import Any

from remit.actors.agent.repeats import arguments_as_taken, is_repeat, was_denied
from remit.actors.core.context import Context
from remit.actors.core.effects import Effect, snapshot
from remit.actors.core.endings import failure_of
from remit.actors.core.hook_calls import HookFailed
from remit.actors.core.scope import numbered_apart
from remit.actors.core.waiting import EXPIRED, ask
from remit.actors.journal.ids import APPROVAL
from remit.actors.journal.records import QUESTION, VALUE, Asked, EffectBegun, ToolReturned, ValueKept
from remit.actors.journal.steps import Step
from remit.actors.tools.base import Tool, ToolError, needed_by
from remit.protocol.content import ToolCall
from remit.protocol.messages import Answer
from remit.protocol.schemas import fields_in, lost_field


async def approval_for(ctx: Context, effect: Effect, tool: Tool, call_id: str, parsed: Any) -> Answer | None:
    """The approval, or `None` if the call needs none. Raises `ToolError` if it is denied.

    Once a person has been asked, their answer decides, whether or not today's code would ask.
    """
    run = effect.run
    step = run.log.step(QUESTION, effect.path + APPROVAL, effect.actor_name)
    warning = _warning(ctx, effect, tool)
    if step.last(Asked) is None:
        if effect.step.last(ToolReturned) or effect.was_under_way:
            return None
        if not warning:
            is_needed = await _is_needed(ctx, effect, tool, call_id, parsed)
            # An identical call may have been denied or cut off while the condition ran.
            warning = _warning(ctx, effect, tool)
            if not (is_needed or warning):
                return None
        if keys := [method.key for method in effect.hooks.before_tool]:
            _passed_step(effect).write(ValueKept, keys)
    seconds = tool.expires.total_seconds() if isinstance(tool.expires, timedelta) else tool.expires
    with run.checking_arguments(step.id, tool.parse):
        answer = await ask(
            effect.caller,
            step,
            kind="approval",
            prompt=f"Run {tool.name}?{warning}",
            tool=tool.name,
            call_id=call_id,
            arguments=effect.arguments,
            parameters=tool.parameters,
            expires=seconds and run.services.now() + seconds,
        )
    if answer == EXPIRED:
        raise ToolError(f"This call was denied, and it did not run. {answer.text}")
    if not answer.approve:
        raise ToolError(f"A person denied this call, and it did not run. {answer.text or ''}".strip())
    return answer


def _warning(ctx: Context, effect: Effect, tool: Tool) -> str:
    """Why a person is asked whatever the tool's condition says, or "" if there is no such reason."""
    if is_repeat(ctx.task, effect, tool):
        return f" {'An earlier' if tool.replayed else 'An identical'} call may already have taken effect."
    if not effect.step.last(EffectBegun) and was_denied(effect, tool):
        return " An identical call was denied."
    return ""


def hooks_passed(effect: Effect) -> list[str]:
    """The keys of the `before_tool` hooks that the call had passed when a person was asked."""
    return kept.value if (kept := _passed_step(effect).last(ValueKept)) else []


def _passed_step(effect: Effect) -> Step:
    return effect.run.log.step(VALUE, f"{effect.path}.passed~", effect.actor_name, keyed=True)


async def _is_needed(ctx: Context, effect: Effect, tool: Tool, call_id: str, parsed: Any) -> bool:
    if not callable(condition := tool.approval):
        return condition
    # As the tool would get them, so that neither "9000" for a number nor a default gets round the condition.
    given = effect.arguments or {}
    arguments = snapshot(parsed if isinstance(parsed, dict) else given)
    if arguments is parsed:  # They cannot be copied. An iterator among them would be used up by whoever reads it first.
        arguments, parsed = tool.parse(given), tool.parse(given)
    taken = arguments_as_taken(parsed, given)
    if any(_has_nan(taken.get(name)) for name in given):
        raise ToolError(f"Invalid arguments for {tool.name}: NaN is not a number. Give a real one.")
    call = ToolCall(tool.name, arguments, call_id)
    try:
        with numbered_apart(f"{effect.path}.g.approval"):
            is_needed = condition(call, ctx) if len(needed_by(condition)) > 1 else condition(call)
            is_needed = await is_needed if isawaitable(is_needed) else is_needed
    except (Exception, CancelledError) as error:
        if isinstance(error, CancelledError) and effect.is_being_cancelled():
            raise
        raise HookFailed(f"the approval condition of {tool.name} raised {failure_of(error).message}") from error
    if is_needed is None:
        raise HookFailed(f"the approval condition of {tool.name} returned None. It must return True or False.")
    return bool(is_needed)


def _has_nan(value: Any) -> bool:
    """It is neither over a limit nor under one, so it would pass a condition either way."""
    if isinstance(value, dict | list):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and isnan(value)


def is_edit(effect: Effect, answer: Answer) -> bool:
    """A form may send back the arguments that it was shown, which have passed their hooks already."""
    if answer.arguments is None:
        return False
    asked = effect.run.log.step(QUESTION, effect.path + APPROVAL, effect.actor_name).last(Asked)
    return answer.arguments != (asked.question.arguments if asked else effect.arguments)


def refuse_other_meaning(effect: Effect, tool: Tool) -> None:
    """Call before the arguments are parsed, or changed parameters would make an error result of a call that waits."""
    log, arguments = effect.run.log, effect.arguments or {}
    asked = step.last(Asked) if (step := log.recorded(effect.path + APPROVAL)) else None
    is_open = not log.summary.is_denied(asked.step) if asked else effect.step.last(EffectBegun) is not None
    if not is_open or effect.step.last(ToolReturned):
        return
    if effect.ended_before or effect.only_replays():
        return  # Its task was stopped, so the call will never be made.
    required, known = set(tool.parameters.get("required", ())), tool.parameters.get("properties", {})
    has_changed = not required <= arguments.keys() <= known.keys()
    if asked is not None:
        shown = asked.question
        then, today = (fields_in(schema, with_defaults=True) for schema in (shown.parameters, tool.parameters))
        if lost := lost_field(then, today):
            log.refuse(f"step {shown.step} asked to approve {tool.name}, whose parameters have no {lost} now")
        has_changed |= bool(shown.parameters) and shown.parameters != tool.parameters
    try:
        # With the same parameters, what was valid may have gone out of date. That is for the model to hear.
        if has_changed:
            tool.parse(arguments)
    except ToolError as error:
        way_out = "Give a new parameter a default, restore the code, or cancel the run."
        log.refuse(f"step {effect.path} is a call that its tool no longer takes. {str(error).rstrip('.')}", way_out)
