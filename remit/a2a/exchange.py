"""The calls that one contract makes to a remote agent. Nothing here is journaled."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TypeVar, cast

from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    SendMessageRequest,
    StreamResponse,
    SubscribeToTaskRequest,
    Task,
)

from remit import Context, RemitError, TextRelay
from remit.a2a.link import HeadersSource, Reached, RemoteError, RemoteLink, without_secrets
from remit.a2a.remote_task import RemoteTask, TaskStanding
from remit.a2a.wire import words_in

T = TypeVar("T")
Events = AsyncGenerator[StreamResponse, None]
SOURCE = "a2a"
"""What stands for the model in events."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_SILENT_SECONDS = 300.0
"""A stream that is silent for this long may be dead, and is opened again."""
_NAMING_SECONDS = 1.5
_SEARCH_PAUSES, _SEARCHED_PAGES = (0.0, 0.3, 1.0), 10


class RemoteExchange:
    def __init__(self, ctx: Context, link: RemoteLink, headers: HeadersSource) -> None:
        self._ctx, self._link, self._headers = ctx, link, headers
        self.url, self.task = link.url, RemoteTask()
        self.unconfirmed: Message | None = None
        """A message that has gone out, if it is not known what became of it."""
        self.answered = ""
        """The stamp of the question that is being answered. The agent may be slow to take it down."""
        self._events: Events | None = None
        self._sending: asyncio.Task[None] | None = None
        self._reached: Reached

    async def reach(self) -> Reached:
        async def once() -> Reached:
            self._reached = await self._link.reach(await self._headers())
            return self._reached

        return await self._patiently(once)

    async def _patiently(self, call: Callable[[], Awaitable[T]], *, may_repeat: bool = True) -> T:
        until, pause = monotonic() + self._link.timeout, _FIRST_PAUSE
        while True:
            try:
                return await call()
            except RemoteError as error:
                if not error.may_pass or (error.is_in_doubt and not may_repeat) or monotonic() + pause > until:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _request(self, call: Callable[[Reached], Awaitable[T]]) -> T:
        """For a call that is quick, and does no harm if it is repeated."""

        async def once() -> T:
            self._reached = agent = await self._link.reach(await self._headers())
            with self._link.calling(agent.headers):
                async with asyncio.timeout(self._link.timeout):
                    return await call(agent)

        return await self._patiently(once)

    async def refresh(self) -> Task:
        request = GetTaskRequest(id=self.task.id)
        whole = await self._request(lambda agent: agent.client.get_task(request, context=agent.call))
        self.task.take_whole(whole)
        return whole

    def standing(self) -> TaskStanding:
        standing = self.task.standing(self._reached.is_remit)
        if standing["state"] == "failed":
            standing["words"] = without_secrets(standing["words"], self._reached.headers)
        return standing

    # Sending.

    async def send(self, message: Message, *, may_repeat: bool) -> None:
        """Return once the agent has shown that it has the message. The stream of its reply is left for `follow`."""
        agent = await self.reach()

        async def once() -> None:
            # If the contract is cancelled now, the reply is still needed, to learn which task to cancel.
            self._sending = asyncio.create_task(self._send_once(agent, message))
            await asyncio.shield(self._sending)

        try:
            await self._patiently(once, may_repeat=may_repeat)
        except RemoteError as error:
            self._events = None
            if not error.is_in_doubt:
                raise
            if not await self.has_received(message):
                problem = f"{error} It may have received the message, which was not sent again."
                raise RemoteError(problem, may_pass=may_repeat and error.may_pass) from None

    async def _send_once(self, agent: Reached, message: Message) -> None:
        self._events = cast(Events, agent.client.send_message(SendMessageRequest(message=message), context=agent.call))
        was_in_doubt, self.unconfirmed = self.unconfirmed, message
        try:
            with self._link.calling(agent.headers):
                first = await anext(self._events, None)
        except RemoteError as error:
            self.unconfirmed = message if error.is_in_doubt else was_in_doubt
            raise
        if first is None or first.WhichOneof("payload") is None:
            raise RemoteError(f"the agent at {self.url} sent an empty reply.", may_pass=True, is_in_doubt=True)
        self.task.take(first)
        self.unconfirmed = None

    async def has_received(self, message: Message) -> bool:
        """Look for a trace of the message, and take up its task. It may have arrived even if none is found."""
        with suppress(RemitError):
            for pause in _SEARCH_PAUSES:
                await asyncio.sleep(pause)
                if await (self._shows_answer(message) if message.task_id else self._finds_task(message)):
                    self.unconfirmed = None
                    return True
        return False

    async def _shows_answer(self, message: Message) -> bool:
        """Not every agent keeps answers in its history, but a task that has moved on needs none."""
        return _holds(await self.refresh(), message) or not self.task.is_asking or self.task.stamp != self.answered

    async def _finds_task(self, message: Message) -> bool:
        listing = ListTasksRequest(context_id=message.context_id, page_size=100)
        for _ in range(_SEARCHED_PAGES):
            page = await self._request(lambda agent: agent.client.list_tasks(listing, context=agent.call))
            if found := [task for task in page.tasks if _holds(task, message)]:
                self.task.id = found[0].id
                await self.refresh()
                return True
            if not page.next_page_token:
                break
            listing.page_token = page.next_page_token
        return False

    # Following.

    async def follow(self) -> TaskStanding:
        """Until the task ends, or asks something new."""
        task, pause, patient_until = self.task, _FIRST_PAUSE, monotonic() + self._link.timeout

        def is_settled() -> bool:
            is_stale = self.answered and task.stamp == self.answered and monotonic() < patient_until
            return task.has_ended or (task.is_asking and not is_stale)

        with self._ctx.relay(SOURCE) as relay:
            if self._events is not None:
                relay.replace(task.text)
                # The reply to an answer may begin with the task as it was, so only a new status counts as a question.
                await self._read(relay, lambda event: task.has_ended or (_is_status(event) and task.is_asking))
            else:
                await self.refresh()
            while not is_settled():
                relay.replace(task.text)
                if (agent := self._reached).streams and not task.is_asking:
                    request = SubscribeToTaskRequest(id=task.id)
                    self._events = cast(Events, agent.client.subscribe(request, context=agent.call))
                    await self._read(relay, lambda event: is_settled())
                if not is_settled():
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    await self.refresh()
            standing = self.standing()
            relay.replace(standing["output"] if isinstance(standing["output"], str) else task.text)
        return standing

    async def _read(self, relay: TextRelay, is_last: Callable[[StreamResponse], bool]) -> None:
        """If the stream breaks, the task is left as far as it is known."""
        assert self._events is not None
        loop = asyncio.get_running_loop()
        try:
            with suppress(RemoteError), self._link.calling(self._reached.headers):
                async with asyncio.timeout(_SILENT_SECONDS) as silence:
                    while not self.task.has_ended and (event := await anext(self._events, None)) is not None:
                        silence.reschedule(loop.time() + _SILENT_SECONDS)
                        self._show(relay, event)
                        if is_last(event):
                            break
        finally:
            await self.close()

    def _show(self, relay: TextRelay, event: StreamResponse) -> None:
        task = self.task
        if (added := task.take(event)) is None:
            relay.replace(task.text)
        else:
            relay.add(added)
        if _is_status(event) and not (task.has_ended or task.is_asking) and task.status.message.parts:
            self._ctx.progress(words_in(task.status.message.parts))

    # Stopping.

    async def cancel(self) -> None:
        """Raises `RemoteError` unless the task is known to have ended."""
        if self._sending is not None and not self.task.id:
            await asyncio.wait([self._sending], timeout=_NAMING_SECONDS)
        if self.unconfirmed is not None and not self.task.id and not await self.has_received(self.unconfirmed):
            raise RemoteError("the agent had not named it yet")
        if self.task.id and not self.task.has_ended:
            request = CancelTaskRequest(id=self.task.id)
            try:
                await self._request(lambda agent: agent.client.cancel_task(request, context=agent.call))
            except RemoteError:
                await self.refresh()
                if not self.task.has_ended:
                    raise

    async def close(self) -> None:
        sending, events, self._sending, self._events = self._sending, self._events, None, None
        if sending is not None and sending.cancel():
            await asyncio.gather(sending, return_exceptions=True)
        if events is not None:
            await events.aclose()


def _is_status(event: StreamResponse) -> bool:
    return bool(event.HasField("status_update"))


def _holds(task: Task, message: Message) -> bool:
    return any(each.message_id == message.message_id for each in task.history)
