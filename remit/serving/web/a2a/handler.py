"""The SDK's request handler, over the journal. It keeps nothing, so any process serves any task."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length

from remit import Budget
from remit.serving.web.a2a.listing import list_tasks
from remit.serving.web.a2a.messages import answer_run, check_message, start_run
from remit.serving.web.a2a.tasks import RunAsTask, read_run
from remit.serving.web.a2a.updates import Update, is_settled, updates_of
from remit.serving.web.refusals import refusal_for
from remit.serving.web.visits import VISIT, Visit

REQUEST_SCOPE = "remit.scope"
"""Where a call's context has the scope of its request."""
REFUSAL = "remit.refusal"
"""Where that scope gets a refusal that A2A leaves to HTTP."""
_ERRORS: dict[int, type[errors.A2AError]] = {
    404: errors.TaskNotFoundError,
    409: errors.UnsupportedOperationError,
    422: errors.InvalidParamsError,
}


@contextmanager
def _visiting(context: ServerCallContext) -> Iterator[Visit]:
    """The SDK would tell the caller the text of any exception."""
    scope = context.state[REQUEST_SCOPE]
    try:
        yield scope[VISIT]
    except errors.A2AError:
        raise
    except Exception as error:
        refusal = refusal_for(error)
        if refusal.status in (403, 503):
            scope[REFUSAL] = refusal
            raise errors.UnsupportedOperationError(refusal.reason) from None
        raise _ERRORS.get(refusal.status, errors.InternalError)(refusal.reason) from None


class JournalHandler(RequestHandler):
    """`budget` is the system's, which a caller's deadline may only narrow."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    async def _take(self, visit: Visit, request: types.SendMessageRequest) -> RunAsTask:
        message = request.message
        check_message(message)
        validate_history_length(request.configuration)
        if request.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if message.task_id:
            await answer_run(visit, message, await read_run(visit, message.task_id))
            return await read_run(visit, message.task_id)
        return await read_run(visit, (await start_run(visit, message, self._budget)).id)

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        with _visiting(context) as visit:
            if waits := not params.configuration.return_immediately:
                visit.reserve_stream()
            run = await self._take(visit, params)
            if waits and not is_settled(run.outcome):
                async for event in visit.system.watch(run.id, after=run.last.seq, through_waits=True):
                    if event.kind == "run_finished" and is_settled(event.outcome):
                        run = await read_run(visit, run.id, until=event.seq)
                        break
            return apply_history_length(run.task(), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[types.Task | Update, None]:
        with _visiting(context) as visit:
            visit.reserve_stream()
            run = await self._take(visit, params)
            yield apply_history_length(run.task(), params.configuration)
            if not is_settled(run.outcome):
                async with aclosing(updates_of(visit, run)) as updates:
                    async for update in updates:
                        yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[types.Task | Update, None]:
        """A task that needs input is followed on, since someone else may give it."""
        with _visiting(context) as visit:
            visit.reserve_stream()
            if (run := await read_run(visit, params.id)).has_ended:
                raise errors.UnsupportedOperationError("The task has ended. Read it with GetTask.")
            yield run.task()
            async with aclosing(updates_of(visit, run)) as updates:
                async for update in updates:
                    yield update

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with _visiting(context) as visit:
            validate_history_length(params)
            return apply_history_length((await read_run(visit, params.id)).task(), params)

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with _visiting(context) as visit:
            return await list_tasks(visit, params)

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _visiting(context) as visit:
            if (await visit.system.cancel(params.id)).status != "cancelled":
                raise errors.TaskNotCancelableError("The task has ended.")
            return (await read_run(visit, params.id)).task()

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has only its public card.")

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push
