"""One tool call: checked, approved, run once and recorded. Whatever goes wrong goes back to the model."""

from __future__ import annotations

import asyncio
import logging
import zlib
from functools import partial
from typing import Any

from remit.actors.agent.offer import AgentOffer
from remit.actors.core.context import Context, keep_product
from remit.actors.core.effects import Effect, EffectTimedOut, NotRepeated
from remit.actors.core.endings import failure_of
from remit.actors.core.exceptions import Crash, Escalate
from remit.actors.core.hooks import round_step
from remit.actors.core.run_state import RunState
from remit.actors.core.waiting import ask
from remit.actors.journal.records import QUESTION, ArtifactKept, Asked, EffectBegun, ToolReturned
from remit.actors.tools.base import ResultUnknown, Tool, ToolError
from remit.protocol.content import Block, ToolCall, ToolResult
from remit.protocol.errors import suggest
from remit.protocol.framing import as_json, as_text
from remit.protocol.messages import Artifact, Media, Question
from remit.protocol.schemas import fields_in, lost_field

logger = logging.getLogger("remit")
# The key of a history that all agents of a conversation share. It lists the calls whose result is unknown.
_UNKNOWN = "!unknown"


async def call_tool(ctx: Context, effect: Effect, offer: AgentOffer, call: Block) -> ToolResult:
    """`effect` is the step of this call."""
    task, name, arguments = ctx.task, call["name"], call["input"]
    tool = offer.tools.get(name)
    recorded = effect.step.last(ToolReturned) if effect.step.records else None
    if recorded is not None:
        if tool is not None and tool.replayed:
            await _result_of(ctx, effect, offer, tool, arguments)  # For what it adds to histories.
        result = ToolResult(recorded.text, recorded.is_error, tuple(recorded.media), recorded.unknown)
    else:
        if task.hooks.tool:
            work = partial(_result_of, ctx, effect, offer, tool, arguments)
            result = await round_step(effect.path, task.hooks.tool, work, ctx, ToolCall(name, arguments, call["id"]))
        else:
            result = await _result_of(ctx, effect, offer, tool, arguments)
        effect.step.write(ToolReturned, name, result.text, result.is_error, [*result.media], result.unknown)
    if result.unknown:
        task.run.history(_UNKNOWN).entries.append(_identity(name, arguments))
    if tool is not None and not result.is_error and (tool.evidence or name in task.evidence_wanted):
        id, summary = f"{effect.path}.e.1", f"{name}({as_text(arguments)[:200]})"
        evidence = Artifact(
            id=f"{ctx.run_id}:{id}",
            kind=tool.evidence or name,
            author=task.actor_name,
            summary=summary,
            content=result.text,
        )
        keep_product(effect.caller, id, False, ArtifactKept, evidence, True)
    return result


async def _result_of(
    ctx: Context, effect: Effect, offer: AgentOffer, tool: Tool | None, arguments: dict[str, Any]
) -> ToolResult:
    if effect.run.log.is_replay:
        effect.run.log.require_asked(f"{effect.path}.g")
    try:
        if tool is None or tool.native:
            raise _not_offered(effect, offer)
        parsed = tool.parse(arguments)
        if tool.approval or effect.run.log.is_replay or _is_in_doubt(effect.run, tool, arguments):
            await _get_approval(ctx, effect, offer, tool, arguments)
        if tool.replayed:
            value = await effect.replay(tool.run, (ctx, parsed))
        else:
            value = await effect.perform(tool.run, (ctx, parsed), tool.idempotent, tool.timeout)
        if type(value) is str:
            return ToolResult(value)
        if isinstance(value, ToolResult):
            return value if isinstance(value.text, str) else value._replace(text=as_text(value.text))
        return ToolResult("", media=(value,)) if isinstance(value, Media) else ToolResult(as_text(value))
    except (Escalate, Crash):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        may_repeat = tool is not None and (tool.idempotent or tool.replayed)
        if isinstance(error, asyncio.CancelledError) and _is_cancelled(ctx, effect):
            if effect.attempt and not may_repeat:
                ctx.task.run.history(_UNKNOWN).entries.append(_identity(effect.name, arguments))
            raise
        return _error_result(ctx, effect, error, may_repeat)


def _not_offered(effect: Effect, offer: AgentOffer) -> ToolError:
    name = effect.name
    if effect.step.last(EffectBegun):
        return ResultUnknown(f"{name} was interrupted and is no longer on offer. Its result is unknown.")
    known = [spec["name"] for spec in offer.sent.tools if "name" in spec]
    problem = "You may not use the tool" if name in offer.withheld else "There is no tool"
    return ToolError(f"{problem} {name!r}. {suggest(name, known)}")


def _error_result(ctx: Context, effect: Effect, error: BaseException, may_repeat: bool) -> ToolResult:
    text, raised = str(error), type(error).__name__
    if isinstance(error, EffectTimedOut) and not may_repeat:
        text += " Its result is unknown: it may have taken effect."
    if isinstance(error, ResultUnknown | NotRepeated | EffectTimedOut):
        is_unknown = error.is_in_doubt if isinstance(error, NotRepeated) else not may_repeat
        return ToolResult(text, is_error=True, unknown=is_unknown, raised=raised)
    if not isinstance(error, ToolError):
        logger.info("run %s: tool %s raised", ctx.run_id, effect.name, exc_info=error)
        text = failure_of(error).message
    return ToolResult(text, is_error=True, raised=raised)


async def _get_approval(ctx: Context, effect: Effect, offer: AgentOffer, tool: Tool, arguments: dict[str, Any]) -> None:
    """Once a person has been asked, their answer decides, whether or not today's code would ask."""
    log = effect.run.log
    step = log.step(QUESTION, f"{effect.path}.a", effect.actor_name)
    is_in_doubt = _is_in_doubt(effect.run, tool, arguments)
    has_result = effect.step.last(ToolReturned) is not None
    if not step.records and (has_result or effect.was_under_way or not (tool.approval or is_in_doubt)):
        return
    prompt = f"Run {tool.name}?" + (" An identical call may already have taken effect." if is_in_doubt else "")
    times_woken = effect.run.times_woken
    if (asked := step.last(Asked)) and not (has_result or log.summary.is_denied(step.id)):
        _refuse_other_meaning(effect, asked.question, tool)
    shown = {"prompt": prompt, "tool": tool.name, "arguments": arguments, "parameters": tool.parameters}
    answer = await ask(effect.caller, step, kind="approval", **shown)
    if not answer.approve:
        raise ToolError(f"A person denied this call, and it did not run. {answer.text or ''}".strip())
    if effect.run.times_woken != times_woken:
        offer = await ctx.resource.offer_after_wait(ctx, offer, effect.path)
        if tool.name not in offer.tools:
            raise _not_offered(effect, offer)


def _refuse_other_meaning(effect: Effect, shown: Question, tool: Tool) -> None:
    then, today = (fields_in(schema, with_defaults=True) for schema in (shown.parameters, tool.parameters))
    if lost := lost_field(then, today):
        effect.run.log.refuse(f"step {shown.step} asked to approve {tool.name}, whose parameters have no {lost} now")


def _is_cancelled(ctx: Context, effect: Effect) -> bool:
    """If not, a `CancelledError` came from something that the tool awaited, and is an error like any other."""
    runner = asyncio.current_task()
    return bool(effect.only_replays() or ctx.interrupted or (runner and runner.cancelling()))


def _is_in_doubt(run: RunState, tool: Tool, arguments: dict[str, Any]) -> bool:
    """Whether the same call was made before, with an unknown result."""
    if tool.idempotent or (run.conversation is None and _UNKNOWN not in run.histories):
        return False
    unknown = run.history(_UNKNOWN).entries
    return bool(unknown) and _identity(tool.name, arguments) in unknown


def _identity(name: str, arguments: dict[str, Any]) -> int:
    return zlib.crc32(as_json([name, sorted(arguments.items())]))
