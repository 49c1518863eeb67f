"""One tool call: checked, approved, run once and journaled. Whatever goes wrong goes back to the model."""

from __future__ import annotations

import asyncio
import logging
import zlib
from typing import Any

from remit.actors.agent.kit import Kit
from remit.actors.core import effects as steps
from remit.actors.core.context import Context
from remit.actors.core.exceptions import Crash, Escalate
from remit.actors.core.scope import SCOPE, Scope
from remit.actors.models.base import Block
from remit.actors.tools.base import ResultUnknown, Tool, ToolError, ToolResult
from remit.protocol.errors import suggest
from remit.protocol.framing import as_json, as_text
from remit.protocol.messages import Media

logger = logging.getLogger("remit")
# A history that all agents of a conversation share: the calls whose result is unknown.
_UNKNOWN = "!unknown"


async def call_tool(ctx: Context, scope: Scope, kit: Kit, call: Block) -> ToolResult:
    task, name, arguments = ctx.task, call["name"], call["input"]
    run, tool = task.run, kit.tools.get(name)
    digest = zlib.crc32(as_json([name, arguments]))
    recorded = run.recall("tool", scope.path, task.actor.name, digest) if run.past else None
    if recorded is not None and not (tool is not None and tool.replayed):
        result = ToolResult(*recorded.value[1:])
    else:
        try:
            if tool is None and ("intent", scope.path) in run.past:
                raise ResultUnknown(f"{name} was interrupted and is no longer on offer. Its result is unknown.")
            if tool is None or tool.native:
                known = [spec["name"] for spec in kit.offer.tools if "name" in spec]
                problem = "You may not use the tool" if name in kit.withheld else "There is no tool"
                raise ToolError(f"{problem} {name!r}. {suggest(name, known)}")
            work, tracer = _run(ctx, scope, tool, arguments, digest), run.runtime.tracer
            result = await (work if tracer is None or recorded else tracer.tool(call, work))
        except ToolError as error:
            unknown = isinstance(error, ResultUnknown) and not (tool is not None and tool.idempotent)
            result = ToolResult(str(error), True, (), unknown)
        except (Escalate, Crash):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_cancelled(ctx):
                if scope.attempt and tool is not None and not (tool.idempotent or tool.replayed):
                    run.history(_UNKNOWN).entries.append(_identity(name, arguments))
                raise
            logger.info("run %s: tool %s raised", run.id, name, exc_info=error)
            result = ToolResult(steps.failure_of(error).message, True)
        if recorded is None:
            run.write("tool", scope.path, task.actor.name, [name, *result], digest)
    if result.unknown:
        run.history(_UNKNOWN).entries.append(_identity(name, arguments))
    if tool is not None and not result.is_error and (kind := tool.evidence or _required_evidence(ctx, name)):
        token = SCOPE.set(Scope(f"{scope.path}.e", False))
        ctx.publish(kind, result.text, f"{name}({as_text(arguments)[:200]})", evidence=True)
        SCOPE.reset(token)
    return result


async def _run(ctx: Context, scope: Scope, tool: Tool, arguments: dict[str, Any], digest: int) -> ToolResult:
    task = ctx.task
    run, parsed = task.run, tool.parse(arguments)
    in_doubt = (
        (run.conversation or _UNKNOWN in run.histories) and not tool.idempotent and _in_doubt(ctx, tool, arguments)
    )
    if tool.approval or in_doubt:
        prompt = f"Run {tool.name}?" + (" An identical call may already have taken effect." if in_doubt else "")
        answer = await steps.ask(
            task, scope, f"{scope.path}.a", kind="approval", prompt=prompt, tool=tool.name, arguments=arguments
        )
        if not answer.approve:
            raise ToolError(f"A person denied this call, and it did not run. {answer.text or ''}".strip())
    if tool.replayed:
        if not run.past or not run.recall("intent", scope.path, task.actor.name, digest):
            steps.check_live(task, scope)
            run.write("intent", scope.path, task.actor.name, [tool.name, arguments, 1], digest)
        token = SCOPE.set(scope)
        try:
            value = await tool.run(ctx, parsed)
        finally:
            SCOPE.reset(token)
    elif (given := await steps.begin_effect(task, scope, tool.name, arguments, digest, tool.idempotent)) is not None:
        if given.approve is False:
            raise ResultUnknown(
                f"The call was interrupted, and a person chose not to repeat it. {given.text or ''}".strip()
            )
        value = given.text
    elif tool.timeout is None:
        value = await steps.perform(task, scope, tool.run, ctx, parsed)
    else:
        try:
            async with asyncio.timeout(tool.timeout) as scope.timeout:
                value = await steps.perform(task, scope, tool.run, ctx, parsed)
        except TimeoutError:
            if not (scope.timeout and scope.timeout.expired()):
                raise
            doubt = "" if tool.idempotent else " Its result is unknown: it may have taken effect."
            raise ResultUnknown(f"{tool.name} timed out after {tool.timeout:g} seconds.{doubt}") from None
    if isinstance(value, ToolResult):
        return value if isinstance(value.text, str) else value._replace(text=as_text(value.text))
    return ToolResult("", media=(value,)) if isinstance(value, Media) else ToolResult(as_text(value))


def _is_cancelled(ctx: Context) -> bool:
    """If not, a `CancelledError` came from something that the tool awaited, and is an error like any other."""
    runner = asyncio.current_task()
    return bool(ctx.task.cut or SCOPE.get().cut or ctx.interrupted or (runner and runner.cancelling()))


def _in_doubt(ctx: Context, tool: Tool, arguments: dict[str, Any]) -> bool:
    unknown = ctx.task.run.history(_UNKNOWN).entries
    return bool(unknown) and _identity(tool.name, arguments) in unknown


def _identity(name: str, arguments: dict[str, Any]) -> int:
    return zlib.crc32(as_json([name, sorted(arguments.items())]))


def _required_evidence(ctx: Context, name: str) -> str | None:
    """This actor, or one above it, may name a tool as the evidence that it requires."""
    task: Any = ctx.task
    while task is not None:
        if name in task.actor.definition.evidence_wanted:
            return name
        task = task.parent
    order = ctx.task.run.submission.order  # A pinned contract is told what those above it want.
    return name if order and name in order["evidence"] else None
