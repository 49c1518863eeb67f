"""The hooks before and after a tool call. What comes out of them is the call's intent, and its recorded result."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from typing import Any

from remit.actors.agent.answers import TypedAnswer
from remit.actors.agent.approvals import hooks_passed, is_edit
from remit.actors.agent.repeats import may_repeat
from remit.actors.core.around import round_step
from remit.actors.core.context import Context
from remit.actors.core.effects import Effect
from remit.actors.core.hook_calls import HookFailed, call_hook, last_shown, wait_to_call_hooks, wrong_value
from remit.actors.core.hooks import HookMethod
from remit.actors.journal.ids import APPROVAL
from remit.actors.journal.records import EffectBegun
from remit.actors.tools.base import Tool, ToolError
from remit.protocol.content import ToolCall, ToolResult
from remit.protocol.errors import Blocked, Revise
from remit.protocol.framing import as_text
from remit.protocol.messages import Answer

_NESTING = frozenset({list, dict})


def call_of(effect: Effect, call_id: str) -> ToolCall:
    """Its arguments are a copy, so that a hook cannot change the transcript."""
    arguments = {**effect.arguments} if effect.arguments else {}
    for name in arguments:
        if type(arguments[name]) in _NESTING:
            arguments[name] = deepcopy(arguments[name])
    return ToolCall(effect.name, arguments, call_id)


async def before_tool(
    ctx: Context, effect: Effect, call_id: str, id: str, methods: Sequence[HookMethod]
) -> ToolResult | None:
    """Sets the effect's arguments to what the hooks make of them. Gives a result if one stands in for the call."""
    if not effect.caller.may_start():
        await wait_to_call_hooks(id)
    first, call = 0, call_of(effect, call_id)
    if effect.run.log.is_replay and (earlier := last_shown(id, methods)) is not None:
        first, ((arguments,),) = earlier
        call.arguments = deepcopy(arguments)
    for method in methods[first:]:
        if (given := await call_hook(id, method, (ctx, call), ((call.arguments,),))) is None:
            continue
        if isinstance(given, (str, ToolResult)):
            return _as_result(given)
        if not (isinstance(given, ToolCall) and isinstance(given.arguments, dict)):
            raise wrong_value(method, given, "a ToolCall, a text or a ToolResult")
        if given.name != call.name:
            raise HookFailed(f"{method.label} may change a call's arguments, but not its tool.")
        call = ToolCall(call.name, given.arguments, call_id)
    effect.arguments = call.arguments
    return None


async def before_approved_call(ctx: Context, effect: Effect, call_id: str, answer: Answer) -> ToolResult | None:
    """Like `before_tool`. Edited arguments pass all hooks again, and others those that came while the call waited."""
    id, methods = effect.path + APPROVAL, ctx.task.hooks.before_tool
    if effect.is_edited:
        effect.arguments = answer.arguments
        return await before_tool(ctx, effect, call_id, id, methods) if methods else None
    if not (methods and effect.run.log.is_replay):
        return None
    approved, passed = effect.arguments, hooks_passed(effect)
    # Hooks of one class are known only by their places. So if there is one more, any of them may be the new one.
    new = {method.label for method in methods if method.key not in passed}
    given = await before_tool(ctx, effect, call_id, id, [method for method in methods if method.label in new])
    if given is None and effect.arguments != approved:
        raise ToolError(
            "This call did not run, since a new rule changes the arguments that were approved. Make it again."
        )
    return given


async def after_tool(
    ctx: Context, effect: Effect, tool: Tool | None, call_id: str, work: Callable[[], Awaitable[ToolResult]]
) -> ToolResult:
    """What the hooks make of the result of `work`."""
    methods, log = ctx.task.hooks.after_tool, effect.run.log
    if log.is_replay and (earlier := last_shown(effect.path, methods)) is not None:
        first, (fields, *more) = earlier
        result, effect.typed = ToolResult(*fields), TypedAnswer(*more[0]) if more else None
        if (begun := effect.step.last(EffectBegun)) is not None:
            approval = log.summary.answers.get(effect.path + APPROVAL)
            effect.attempt, effect.is_edited = begun.attempt, approval is not None and is_edit(effect, approval)
            if tool is not None and tool.replayed:
                await work()  # For what it adds to histories.
    else:
        first, result = 0, await work()
    call = call_of(effect, call_id)
    try:
        if log.is_replay and effect.caller.only_replays():
            await wait_to_call_hooks(effect.path)
        for method in methods[first:]:
            shown = (result, effect.typed) if effect.typed and effect.typed.text == result.text else (result,)
            if (given := await call_hook(effect.path, method, (ctx, call, result), shown)) is None:
                continue
            if isinstance(given, str):
                result = result._replace(text=given)
            elif isinstance(given, ToolResult):
                result = _as_result(given)._replace(unknown=result.unknown)
            else:
                raise wrong_value(method, given, "a text or a ToolResult")
    except (Blocked, Revise) as refusal:
        result = withheld(effect, tool, refusal, result.unknown)
    except HookFailed as error:
        if effect.attempt:
            raise HookFailed(f"{str(error).rstrip('.')}, after {effect.name} had run") from error.__cause__
        raise
    if log.is_replay:
        log.require_asked(f"{effect.path}.g", "after_")
    return result


def withheld(effect: Effect, tool: Tool | None, refusal: Exception, is_unknown: bool = False) -> ToolResult:
    """The model is not told how the call went, so it needs a person's word to make it again."""
    has_run = bool(effect.attempt) and not may_repeat(tool)
    text = f"{refusal} The call was made, and only its result is withheld." if has_run else str(refusal)
    return ToolResult(text, True, (), has_run or is_unknown, type(refusal).__name__)


def round_tool(ctx: Context, effect: Effect, work: Callable[[], Awaitable[ToolResult]]) -> Awaitable[ToolResult]:
    """Do `work` inside the `around_tool` hooks."""
    given, call = effect.arguments, call_of(effect, effect.call_id)

    def show_arguments_as_run(result: ToolResult) -> None:
        if effect.arguments is not given:  # Another hook or a person has changed them.
            call.arguments = call_of(effect, call.id).arguments

    return round_step(effect.path, ctx.task.hooks.around_tool, work, (ctx, call), ToolResult, show_arguments_as_run)


def _as_result(given: Any) -> ToolResult:
    return ToolResult(given) if isinstance(given, str) else given._replace(text=as_text(given.text))
