"""Requests to a server on behalf of a tool call or a person."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import mcp_types as types

from remit.actors.core.exceptions import Suspended
from remit.actors.core.scope import SCOPE
from remit.actors.mcp import questions
from remit.actors.mcp.connection import Connection, NotSent
from remit.actors.mcp.questions import OpenCall
from remit.actors.tools.base import ResultUnknown

if TYPE_CHECKING:
    from remit.actors.core.context import Context
    from remit.actors.mcp.link import Headers, Link

MAX_ROUNDS = 10
PARKED_SECONDS = 24 * 3600


async def fetch(link: Link, headers: Headers, method: str, *args: Any) -> Any:
    """Read a resource or a prompt."""

    async def attempt() -> Any:
        connection = await link.connection(headers)
        with connection.switchboard.serving(OpenCall()):
            return await connection.request(getattr(connection.client, method), *args)

    try:
        async with asyncio.timeout(link.server.timeout):
            return await _persisting(attempt, True)
    except TimeoutError:
        raise link.error(f"it did not answer within {link.server.timeout:g} seconds (timeout).") from None


async def call_tool(
    ctx: Context, link: Link, headers: Headers, name: str, arguments: dict[str, Any], idempotent: bool
) -> types.CallToolResult:
    """Entered again after each answer from a person."""

    async def attempt() -> types.CallToolResult:
        if link.parked and (call := link.parked.pop(ctx.key, None)):
            return await _follow(ctx, link, call)
        scope, past = SCOPE.get(), ctx.task.run.past
        was_open = ("value", f"{scope.path}.open") in past and ("paused", f"{scope.path}.p{scope.attempt - 1}") in past
        if was_open and not idempotent:
            raise ResultUnknown(
                str(link.error("the call was lost while it waited for a person. The result is unknown."))
            )
        connection = await link.connection(headers)
        call = OpenCall(ctx, may_ask=not connection.is_stateless)
        send = partial(_send, connection, call, scope.path, name, arguments)
        if connection.is_stateless:
            return await _in_rounds(ctx, link, send)
        # In a task of its own, since the call stays open while the run waits.
        call.work, call.connection = link.spawn(send), connection
        return await _follow(ctx, link, call)

    return await _persisting(attempt, idempotent)  # type: ignore[no-any-return]


async def _persisting(attempt: Callable[[], Awaitable[Any]], repeatable: bool) -> Any:
    try:
        return await attempt()
    except (NotSent, ResultUnknown) as error:
        if not (repeatable or isinstance(error, NotSent)):
            raise
    return await attempt()


async def _send(
    connection: Connection, call: OpenCall, step: str, name: str, arguments: dict[str, Any], **answers: Any
) -> Any:
    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        if call.ctx is not None:
            task, fraction = call.ctx.task, progress / total if total else None
            task.run.announce("progress", step, task.actor.name, [message or name, fraction])

    try:
        with connection.switchboard.serving(call):
            send = connection.client.session.call_tool
            progress = on_progress if call.ctx is not None and call.ctx.task.run.is_watched else None
            result = await connection.request(
                send, name, arguments, progress_callback=progress, allow_input_required=True, **answers
            )
    finally:
        call.stirred.set()
    if isinstance(result, types.CallToolResult) and result.is_error:
        for block in result.content:
            if isinstance(block, types.TextContent):
                block.text = connection.redacted(block.text)
    return result


async def _follow(ctx: Context, link: Link, call: OpenCall) -> types.CallToolResult:
    """The handshake protocol: the server asks in the middle of the call."""
    call.ctx = ctx
    call.unpark()
    try:
        while not call.work.done():
            if call.question is not None and not call.question[1].done():
                params, reply = call.question
                reply.set_result(await questions.ask(ctx, link.server.name, str(call.answered), params))
                call.question, call.answered = None, call.answered + 1
            await call.stirred.wait()
            call.stirred.clear()
    except Suspended:
        run, key = ctx.task.run, ctx.key
        run.once("value", f"{SCOPE.get().path}.open", ctx.task.actor.name, None)
        run.runtime.runs.at_end(run.id, partial(_hang_up, link, key))
        call.ctx, link.parked[key] = None, call
        call.expiry = run.runtime.loop.call_later(PARKED_SECONDS, link.spawn, _hang_up, link, key)
        # If it fails meanwhile and nobody comes back, that is nothing to log.
        call.work.add_done_callback(lambda work: work.cancelled() or work.exception())
        raise
    except BaseException:
        call.work.cancel()
        call.connection.stale = True  # Now, since the next call may come before that task has unwound.
        raise
    return call.work.result()


async def _hang_up(link: Link, key: str) -> None:
    if (call := link.parked.pop(key, None)) is not None:
        call.unpark()
        call.work.cancel()
        await asyncio.wait([call.work])


async def _in_rounds(ctx: Context, link: Link, send: Callable[..., Awaitable[Any]]) -> types.CallToolResult:
    """The stateless protocol: the server returns its questions. They are journaled, so any process can go on."""
    run, answers = ctx.task.run, dict[str, Any]()
    for number in range(MAX_ROUNDS):
        step = f"{SCOPE.get().path}.i{number}"
        if (recorded := run.past.get(("value", step))) is not None:
            result = types.InputRequiredResult.model_validate_json(recorded.value)
        elif isinstance(result := await send(**answers), types.CallToolResult):
            return result
        else:
            run.write("value", step, ctx.task.actor.name, result.model_dump_json(by_alias=True, exclude_none=True))
        responses = {}
        for index, (key, request) in enumerate((result.input_requests or {}).items()):
            if not isinstance(request, types.ElicitRequest):
                raise link.error(f"it asked for {request.method}, which this client does not offer.")
            responses[key] = await questions.ask(ctx, link.server.name, f"{number}-{index}", request.params)
        if not responses:
            await asyncio.sleep(0.05 * 2**number)
        answers = {"input_responses": responses or None, "request_state": result.request_state}
    raise link.error(f"it asked for more input {MAX_ROUNDS} times without finishing the call.")
