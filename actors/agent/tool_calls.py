"""One tool call: checked, approved, run once and recorded. Whatever goes wrong goes back to the model."""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from time import time
from typing import Any, NoReturn

from remit.actors.agent.answers import as_typed_answer, keep_typed_answer
from remit.actors.agent.approvals import approval_for, is_edit, refuse_other_meaning
from remit.actors.agent.offer import SEARCH, AgentOffer
from remit.actors.agent.repeats import doubt_any_call, has_timed_out_itself, is_repeat, may_repeat, note_in_doubt
from remit.actors.agent.tool_hooks import after_tool, before_approved_call, before_tool, round_tool, withheld
from remit.actors.core.context import Context, keep_product
from remit.actors.core.edits import with_notice_of_edit
from remit.actors.core.effects import Effect, EffectTimedOut, NotRepeated
from remit.actors.core.endings import failure_of
from remit.actors.core.exceptions import Crash, Escalate
from remit.actors.core.hook_calls import HookFailed
from remit.actors.journal.ids import APPROVAL
from remit.actors.journal.records import (
    MODEL_CALL,
    QUESTION,
    ArtifactKept,
    Asked,
    CaveatNoted,
    EffectBegun,
    StepReturned,
    ToolReturned,
)
from remit.actors.tools.base import ResultUnknown, Tool, ToolError
from remit.protocol.content import ToolResult
from remit.protocol.errors import Blocked, NoJsonForm, RemitError, Revise, suggest
from remit.protocol.framing import as_text
from remit.protocol.messages import Artifact, Media
from remit.protocol.property_names import renamed_keys

logger = logging.getLogger("remit")
_NO_MEDIA: list[Media] = []  # Shared, since each list that a log keeps makes garbage collection slower.


async def call_tool(ctx: Context, effect: Effect, offer: AgentOffer, call_id: str) -> ToolResult:
    """`effect` is the step of this call, and `call_id` the model's name for it."""
    task, name, effect.call_id = ctx.task, effect.name, call_id
    tool, hooks, is_replay = offer.tools.get(name), task.hooks, task.run.log.is_replay
    if tool is not None and tool.real_names:
        effect.arguments = renamed_keys(effect.arguments, tool.real_names)
    is_vetted = is_replay and _take_recorded_arguments(effect)
    if effect.step.records and (recorded := effect.step.last(ToolReturned)) is not None:
        if tool is not None and tool.replayed and effect.step.last(EffectBegun):
            await _result_of(ctx, effect, offer, tool, call_id, True)  # For what it adds to histories.
        spawning = task.run.log.recorded(f"{effect.path}.bg")
        if spawning and (spawned := spawning.last(StepReturned)) and not may_repeat(tool):
            note_in_doubt(effect, tool, spawned.value)
        result = ToolResult(recorded.text, recorded.is_error, tuple(recorded.media), recorded.unknown)
    elif (is_replay or (tool is not None and tool.background)) and _goes_to_background(ctx, effect, tool):
        result = await _spawn_call(ctx, effect, tool)
        effect.step.write(ToolReturned, name, result.text, result.is_error, _NO_MEDIA, False, call_id)
        return result
    else:
        if hooks.at_tool:
            work = partial(_result_of, ctx, effect, offer, tool, call_id, is_vetted)
            work = partial(after_tool, ctx, effect, tool, call_id, work) if hooks.after_tool else work
            try:
                result = await (round_tool(ctx, effect, work) if hooks.around_tool else work())
            except (Blocked, Revise) as refusal:
                result = withheld(effect, tool, refusal)
            except BaseException:
                # The call may have run, and the model will be told only that its result is unknown.
                if effect.attempt and not may_repeat(tool):
                    note_in_doubt(effect, tool)
                raise
        else:
            result = await _result_of(ctx, effect, offer, tool, call_id, is_vetted)
        if effect.typed and effect.typed.text == result.text:
            keep_typed_answer(task, effect.path, effect.typed)
        if effect.is_edited:
            result = result._replace(text=with_notice_of_edit(task.run.log, effect.path, result.text, effect.arguments))
        text, is_error, media, is_unknown, _ = result
        step, files = effect.step, [*media] if media else _NO_MEDIA
        step.add(ToolReturned(step.id, step.actor, time(), name, text, is_error, files, is_unknown, call_id))
    if result.unknown:
        note_in_doubt(effect, tool)
        if not result.is_error:
            caveat = f"went on without the result of {name}: {result.text}"
            keep_product(effect.caller, f"{effect.path}.c", True, CaveatNoted, caveat)
    elif tool is not None and (tool.evidence or name in task.evidence_wanted) and _is_evidence(effect, result):
        id, summary = f"{effect.path}.e.1", f"{name}({as_text(effect.arguments)[:200]})"
        evidence = Artifact(
            id=f"{ctx.run_id}:{id}",
            kind=tool.evidence or name,
            author=task.actor_name,
            summary=summary,
            content=result.text,
        )
        keep_product(effect.caller, id, False, ArtifactKept, evidence, True)
    return result


def _is_evidence(effect: Effect, result: ToolResult) -> bool:
    return not (result.is_error or (effect.run.log.is_replay and _was_spawned(effect)))


def _was_spawned(effect: Effect) -> bool:
    return bool(effect.run.log.step(MODEL_CALL, f"{effect.path}.bg.m", effect.actor_name).records)


def _goes_to_background(ctx: Context, effect: Effect, tool: Tool | None) -> bool:
    """What an earlier attempt began stands, whatever the tool is now."""
    log = effect.run.log
    if log.is_replay and _was_spawned(effect):
        return True
    if tool is None or not tool.background or ctx.definition.stands_in:
        return False
    return not (log.is_replay and (effect.step.records or log.questions_under(effect.path)))


async def _spawn_call(ctx: Context, effect: Effect, tool: Tool | None) -> ToolResult:
    """Its hooks and its approval are left to the new run."""
    from remit.actors.core.spawning import spawn

    arguments = effect.arguments or {}
    try:
        if tool is not None and not _was_spawned(effect):
            tool.parse(arguments)
        id = await spawn(ctx.task, f"{effect.path}.bg", effect.actor_name, arguments, None, None, effect.name)
    except (ToolError, RemitError) as error:
        if isinstance(error, Escalate):
            raise
        return _error_result(ctx, effect, tool, error)
    except asyncio.CancelledError:
        if not may_repeat(tool):
            note_in_doubt(effect, tool)  # The run may have been accepted.
        raise
    if not may_repeat(tool):
        note_in_doubt(effect, tool, id)
    later = (
        "Its result will come in a later message."
        if ctx.task.run.submission.reports_to
        else "You will not see its result."
    )
    return ToolResult(f"It is pending, as the background work {id}, and has not taken effect yet. {later}")


def _take_recorded_arguments(effect: Effect) -> bool:
    """A call that was begun or shown to a person has passed its hooks, and keeps the arguments that they gave it."""
    if (begun := effect.step.last(EffectBegun)) is not None:
        effect.arguments = begun.arguments
    elif asked := effect.run.log.step(QUESTION, effect.path + APPROVAL, effect.actor_name).last(Asked):
        effect.arguments = asked.question.arguments
    else:
        return False
    return True


async def _result_of(
    ctx: Context, effect: Effect, offer: AgentOffer, tool: Tool | None, call_id: str, is_vetted: bool
) -> ToolResult:
    """In this order: hooks, the offer, validation, approval, the call."""
    run, hooks, is_replay = effect.run, effect.hooks, effect.run.log.is_replay
    try:
        methods = () if is_vetted else hooks.before_tool
        if methods and (given := await before_tool(ctx, effect, call_id, effect.path, methods)):
            return given
        if is_replay:
            gone = (() if hooks.after_tool else ("after_",)) + (() if is_vetted else ("before_",))
            run.log.require_asked(f"{effect.path}.g", *gone)
        if tool is None and (begun := effect.step.last(EffectBegun)) and begun.attempt and effect.was_under_way:
            # It may have been renamed, and then the model could repeat it under its new name.
            effect.is_gone = True
            return ToolResult(await effect.perform(_refuse_repeat, (effect.name,), idempotent=False))
        if tool is None or tool.native:
            raise _not_offered(effect, offer)
        if is_replay:
            refuse_other_meaning(effect, tool)
        parsed = tool.parse(effect.arguments or {})
        if tool.approval or is_replay or run.log.summary.denied or is_repeat(ctx.task, effect, tool):
            times_woken, answer = run.times_woken, await approval_for(ctx, effect, tool, call_id, parsed)
            if run.times_woken != times_woken:
                offer = await ctx.resource.offer_after_wait(ctx, offer, effect.path)
                if tool.name not in offer.tools:
                    raise _not_offered(effect, offer)
            effect.is_edited = answer is not None and is_edit(effect, answer)
            if answer is not None and not effect.step.last(EffectBegun):
                if given := await before_approved_call(ctx, effect, call_id, answer):
                    return given
                if effect.is_edited:
                    parsed = tool.parse(effect.arguments or {})
        if tool.replayed:
            value = await effect.replay(tool.run, (ctx, parsed))
        else:
            effect.changes = tool.changes
            value = await effect.perform(tool.run, (ctx, parsed), tool.idempotent, tool.timeout, tool.needs_thread)
        if type(value) is str:
            return ToolResult(value)
        result = _as_result(effect, value)
        if tool.final:
            effect.typed = as_typed_answer(ctx.task, result.text, value)
        return result
    except (Escalate, Crash, HookFailed):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and effect.is_being_cancelled():
            if effect.attempt and not may_repeat(tool):
                note_in_doubt(effect, tool)
            raise
        return _error_result(ctx, effect, tool, error)


def _as_result(effect: Effect, value: Any) -> ToolResult:
    """A value that cannot be shown is no error of the call. It counts as unknown, so a repeat needs approval."""
    try:
        if isinstance(value, ToolResult):
            return value if isinstance(value.text, str) else value._replace(text=as_text(value.text))
        return ToolResult("", media=(value,)) if isinstance(value, Media) else ToolResult(as_text(value))
    except Exception as error:  # Writing a value may run its own code.
        why = str(error) if isinstance(error, NoJsonForm) else failure_of(error).message
        logger.warning("run %s: the result of tool %s cannot be shown: %s", effect.run.id, effect.name, why)
        text = f"The call did run, so do not make it again. Only its result cannot be shown, since {why}"
        return ToolResult(text, unknown=True)


def _not_offered(effect: Effect, offer: AgentOffer) -> ToolError:
    name = effect.name
    if effect.step.last(EffectBegun):
        return ResultUnknown(f"{name} was interrupted and is no longer on offer. Its result is unknown.")
    known = [spec["name"] for spec in offer.sent.tools if "name" in spec]
    if offer.search and name in offer.search.specs and name not in known:
        return ToolError(f"The tool {name!r} is not loaded. Only one that {SEARCH} has found can be called.")
    problem = "You may not use the tool" if name in offer.withheld else "There is no tool"
    # A suggestion could name a tool that a hook keeps from the model.
    return ToolError(f"{problem} {name!r}." + ("" if effect.hooks.before_model else f" {suggest(name, known)}"))


async def _refuse_repeat(name: str) -> NoReturn:
    raise ToolError(f"{name} was interrupted, and was not run again, since it is no longer on offer.")


def _error_result(ctx: Context, effect: Effect, tool: Tool | None, error: BaseException) -> ToolResult:
    text, raised, is_late = str(error), type(error).__name__, isinstance(error, EffectTimedOut)
    if isinstance(error, ResultUnknown | NotRepeated):
        if tool is not None and tool.replayed:
            doubt_any_call(ctx.task, tool)
        is_unknown = error.is_in_doubt if isinstance(error, NotRepeated) else not (tool and tool.idempotent)
        return ToolResult(text, is_error=True, unknown=is_unknown, raised=raised)
    if not isinstance(error, ToolError | Blocked | Revise | EffectTimedOut):
        logger.info("run %s: tool %s raised", ctx.run_id, effect.name, exc_info=error)
        text, is_late = failure_of(error).message, effect.attempt > 0 and has_timed_out_itself(tool, error)
    if is_late and not may_repeat(tool):
        text = f"{text.rstrip('.')}. Its result is unknown: it may have taken effect."
        return ToolResult(text, is_error=True, unknown=True, raised=raised)
    return ToolResult(text, is_error=True, raised=raised)
