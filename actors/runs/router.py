"""The one way to reach a run: through its driver here or, if another node holds its log, through that node."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from remit.actors.core.hook_calls import through_submit_hooks
from remit.actors.journal.store import Fenced, Held
from remit.actors.journal.summary import submission_in
from remit.actors.runs.driver import RunDriver
from remit.actors.runs.handle import Run
from remit.actors.runs.local import LocalRuns
from remit.actors.runs.local_handle import LocalRun
from remit.actors.runs.requests import (
    AnswerRequest,
    HandedOn,
    Receipt,
    RetryRequest,
    RunRequest,
    SignalRequest,
    SteerRequest,
    StopRequest,
    run_of,
)
from remit.protocol.errors import Closed, Conflict, DefinitionError, JournalError, NotFound, ReplayError
from remit.protocol.lifecycle import CLOSED, OPEN, OPENING
from remit.protocol.messages import Answer, Outcome, Submission

if TYPE_CHECKING:
    from remit.actors.runs.followed_run import FollowedRun
    from remit.actors.runs.neighbours import Neighbours


class RunRouter:
    """The `Dispatcher` of an open system."""

    def __init__(self, runs: LocalRuns) -> None:
        self._runs, self._services = runs, runs.services
        runs.on_moved, runs.cancel = self._go_on_elsewhere, self.cancel
        runs.take_up_retry = _take_up_retry
        runs.services.start_run = self._start_for_a_run
        runs.serve = lambda *question: self._neighbours.serve(*question)

    @cached_property
    def _neighbours(self) -> Neighbours:
        from remit.actors.runs.neighbours import Neighbours

        return Neighbours(self._runs, self.deliver)

    def submit(self, submission: Submission, deps: Any, is_id_new: bool = False) -> Run:
        runs = self._runs
        if not runs.placement.works_here:
            submission = runs.placement.to_send(submission, deps)
        if submission.run_id not in runs.live:
            launched = runs.launch(submission.run_id, submission, deps)
            launched.is_id_new = is_id_new
            return LocalRun(self, launched, started=True)

        async def join_once_known() -> Run:
            driver, is_new = await runs.driver_for(submission, deps)
            return self.handle_on(driver, started=is_new)

        return self._deferred(submission.run_id, join_once_known())

    def resume(self, run_id: str, deps: Any = None) -> Run:
        runs = self._runs
        runs.placement.check_request(run_id, deps)
        if (driver := runs.live.get(run_id)) is None or driver.stage is not OPENING or driver.submission is None:
            return self.handle_on(runs.driver_of(run_id, deps))

        async def resume_once_sent() -> Run:
            """Somebody's submission is being checked, and a refusal of that is no concern of this caller."""
            await self.until_sent(run_id)
            if (refused := runs.live.get(run_id)) is not None and refused.stage is not OPEN:
                await refused.finished()
            return self.handle_on(driver if driver.outcome else runs.driver_of(run_id, deps))

        return self._deferred(run_id, resume_once_sent())

    async def until_sent(self, run_id: str) -> None:
        while (driver := self._runs.live.get(run_id)) is not None and driver.stage is OPENING:
            await driver.opened()

    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run:
        if answer.text and answer.text.strip() and self._runs.root_hooks.has_on_submit:
            answer = answer.model_copy(update={"text": await self._vetted(run_of(question_id), answer.text)})
        request = AnswerRequest(question_id, answer)
        self._runs.placement.check_request(request.run_id, deps, is_new=True)
        request.deps = deps
        return await self.request(request.run_id, request)

    async def retry(self, run_id: str, deps: Any = None) -> Run:
        self._runs.placement.check_request(run_id, deps, is_new=True)
        request = RetryRequest()
        request.deps = deps
        await self.until_sent(run_id)
        if (driver := await self.deliver(run_id, request, watched=True)) is None:
            return self.follow(run_id, Receipt(request.position), is_answer=True, deps=deps)
        return self.handle_on(driver)

    async def steer(self, run_id: str, text: str) -> None:
        if not text.strip():
            raise DefinitionError("there is nothing to steer with: the text is empty")
        await self.deliver(run_id, SteerRequest(await self._vetted(run_id, text)))

    async def signal(self, run_id: str, name: str, data: Any, key: str | None = None) -> None:
        # The key is made first, since a hook may not give the same data twice.
        request_key = None if key is None else SignalRequest.key_for(key, name, data)
        if self._runs.root_hooks.has_on_submit:
            data = await self._vetted(run_id, data)
        await self.deliver(run_id, SignalRequest(name, data, request_key))

    async def _vetted(self, run_id: str, sent: Any) -> Any:
        """What is sent to a run that has begun, once each text in it has passed that run's `on_submit` hooks."""
        runs = self._runs
        await self._services.opened()
        await self.until_sent(run_id)
        if not runs.root_hooks.has_on_submit:
            return sent
        live = runs.live.get(run_id)
        records = live.log.records if live is not None and live.stage is OPEN else await runs.store.read("run", run_id)
        if records and (methods := runs.root_hooks.on_submit((run := submission_in(records)).to)):
            from remit.actors.runs.texts import with_each_text

            sent = await with_each_text(sent, lambda text: through_submit_hooks(methods, text, run.principal))
        return sent

    async def cancel(self, run_id: str, missing_ok: bool = False) -> Outcome | None:
        # It goes ahead even if whoever asked for it stops waiting.
        sending = self._services.spawn(self.request(run_id, StopRequest()))
        try:
            run = await asyncio.shield(sending)
        except NotFound:
            if missing_ok:
                return None
            raise
        return await run

    async def request(self, run_id: str, request: RunRequest) -> Run:
        """Have a request recorded. Gives the handle on what follows."""
        driver = await self.deliver(run_id, request, watched=True)
        if driver is None:
            return self.follow(run_id, Receipt(request.position), is_answer=True, deps=request.deps)
        return self.handle_on(driver, since=request.position)

    async def deliver(self, run_id: str, request: RunRequest, watched: bool = False) -> RunDriver | None:
        """Return once the request is on disk, with the driver that took it if that is in this process."""
        runs, patience = self._runs, None
        while True:
            is_ours = run_id not in runs.live
            driver = runs.driver_of(run_id)
            driver.feed.is_watched |= watched
            try:
                if await driver.take(request):
                    await driver.stored()
                    return driver
            except Fenced:
                request.is_repeat = True
                await driver.finished()
            if isinstance(held := driver.error, Held):
                patience = patience or runs.patience()
                if await self._neighbours.forward(held, run_id, request, patience.until):
                    return None
                await patience.pause(held)
            # An earlier caller's driver may have failed for reasons of its own, such as missing deps.
            elif driver.error is not None and is_ours and not isinstance(driver.error, Fenced | HandedOn):
                raise driver.error

    def follow(self, run_id: str, receipt: Receipt | Coroutine[Any, Any, Receipt], **options: Any) -> FollowedRun:
        from remit.actors.runs.followed_run import FollowedRun

        return FollowedRun(self._runs, self, run_id, receipt, **options)

    async def send(self, run_id: str, submission: Submission | None) -> Receipt:
        """Submit or resume a run, wherever it is, with no handle on it."""
        return await self._neighbours.send(run_id, submission)

    async def _start_for_a_run(self, submission: Submission, deps: Any) -> None:
        """It gets none of the sender's context variables, and its deps only if nothing else can make them."""
        runs, id = self._runs, submission.run_id
        sending = self._neighbours.send(id, submission, None if runs.deps.factory else deps)
        try:
            await asyncio.shield(contextvars.Context().run(self._services.spawn, sending))
        except Exception as error:
            is_store_failing = isinstance(error, JournalError) and not isinstance(error, ReplayError)
            if is_store_failing or isinstance(error, Closed | Conflict) or not await runs.store.read("run", id):
                raise
            # It has been accepted, by this try or an earlier one. That it cannot go on yet is no fault of the sender.
            runs.alarms.set(id, self._services.now())

    def handle_on(self, driver: RunDriver, started: bool = False, since: int | None = None) -> Run:
        handle = LocalRun(self, driver, started, since)
        if driver.stage is CLOSED and driver.moved is None and driver.has_moved:
            self._go_on_elsewhere(driver)
        return handle

    def _go_on_elsewhere(self, driver: RunDriver) -> None:
        """The driver has finished without an outcome, since the run is for another node."""
        receipt: Receipt | Coroutine[Any, Any, Receipt]
        if isinstance(driver.error, HandedOn):
            receipt = driver.error.receipt
        elif driver.has_handle:
            receipt = self._neighbours.send_again(driver)
        else:
            if driver.must_go_on:
                self._runs.in_background(driver.id, self._neighbours.send_again(driver))
            return
        if driver.has_handle:
            driver.moved = self.follow(driver.id, receipt, owner=driver.owner, deps=driver.given_deps)

    def _deferred(self, run_id: str, check: Coroutine[Any, Any, Run]) -> Run:
        from remit.actors.runs.deferred import DeferredRun

        return DeferredRun(self._services, self, run_id, check, submitted=False)


async def _take_up_retry(driver: RunDriver) -> None:
    from remit.actors.runs.retrying import take_up_retry

    await take_up_retry(driver)
