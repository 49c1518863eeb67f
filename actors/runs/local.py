"""The runs that are live in this process: admitting them, finding them again, and passing requests to them."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from time import time
from typing import Any

from remit.actors.core.actor import Actor
from remit.actors.core.hook_calls import through_submit_hooks
from remit.actors.core.hooks import HookChain, HookMethod
from remit.actors.core.services import Services
from remit.actors.core.supervision import ActorTree
from remit.actors.journal.store import Store
from remit.actors.journal.summary import submission_in
from remit.actors.runs.alarms import Alarms
from remit.actors.runs.conversation import Conversations
from remit.actors.runs.deps import DepsSource
from remit.actors.runs.driver import RunDriver
from remit.actors.runs.handle import Run
from remit.actors.runs.local_handle import LocalRun
from remit.actors.runs.placement import Placement
from remit.actors.runs.requests import AnswerRequest, RunRequest, SteerRequest, StopRequest, require_same
from remit.actors.runs.shapes import Shapes
from remit.actors.runs.turns import is_queued
from remit.actors.runs.warm import WarmRuns
from remit.protocol.errors import Busy, Closed, JournalError, NotFound, Overloaded, RemitError, ReplayError
from remit.protocol.lifecycle import CLOSED, OPEN, OPENING
from remit.protocol.messages import Answer, Failure, Outcome, Question, Submission

logger = logging.getLogger("remit")
# How long shutdown waits for a run that is stuck outside its handlers, as in a `deps` factory.
_ADMISSION_SECONDS = 1.0


class LocalRuns:
    """The `Dispatcher` of a system that is not in a cluster. It also holds what all drivers use.

    `hooks` gives those above the actor of this name. `compactor` gives the actor that `System.compact` starts with.
    """

    def __init__(
        self,
        services: Services,
        tree: ActorTree,
        store: Store,
        placement: Placement,
        *,
        warm: WarmRuns,
        deps: DepsSource,
        shapes: Shapes,
        hooks: Callable[[str], HookChain],
        submit_hooks: Callable[[str], Sequence[HookMethod]],
        compactor: Callable[[], Awaitable[Actor]],
        max_live: int,
    ) -> None:
        self.services, self.tree, self.store, self.placement = services, tree, store, placement
        self.conversations, self.warm, self.deps, self.shapes = Conversations(store), warm, deps, shapes
        self.hooks, self.compactor, self.max_live = hooks, compactor, max_live
        self.submit_hooks = submit_hooks
        self.live: dict[str, RunDriver] = {}
        self._is_drained = False
        self.alarms = Alarms(services.loop, self._on_alarm)
        services.wake_at = self.alarms.set

    def submit(self, submission: Submission, deps: Any) -> Run:
        if (driver := self.live.get(submission.run_id)) is None:
            return LocalRun(self._launch(submission.run_id, submission, deps), started=True)
        from remit.actors.runs.deferred import DeferredRun

        async def join_once_known() -> Run:
            while driver.stage not in (OPEN, CLOSED):
                await driver.feed.changed()
            if driver.error is not None or (known := driver.stored_submission) is None:
                return self.submit(submission, deps)
            require_same(known, submission)
            return LocalRun(driver, started=False)

        return DeferredRun(self.services, self, submission.run_id, join_once_known(), submitted=False)

    async def until_sent(self, run_id: str) -> None:
        while (driver := self.live.get(run_id)) is not None and driver.stage is OPENING:
            await driver.feed.changed()

    def resume(self, run_id: str, deps: Any = None) -> Run:
        if (driver := self.live.get(run_id)) is None or driver.stage is not OPENING or driver.submission is None:
            return LocalRun(self.driver_of(run_id, deps), started=False)
        from remit.actors.runs.deferred import DeferredRun

        async def resume_once_sent() -> Run:
            """Somebody's submission is being checked, and a refusal of that is no concern of this caller."""
            await self.until_sent(run_id)
            if (refused := self.live.get(run_id)) is not None and refused.stage is not OPEN:
                await refused.finished()
            return LocalRun(driver if driver.outcome else self.driver_of(run_id, deps), started=False)

        return DeferredRun(self.services, self, run_id, resume_once_sent(), submitted=False)

    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run:
        request = AnswerRequest(question_id, answer, deps)
        driver = await self.request(request.run_id, request, watched=True)
        return LocalRun(driver, started=False, since=request.position)

    async def steer(self, run_id: str, text: str) -> None:
        await self.services.opened()
        await self.until_sent(run_id)
        live = self.live.get(run_id)
        records = live.log.records if live is not None and live.stage is OPEN else await self.store.read("run", run_id)
        if records and (methods := self.submit_hooks((sent := submission_in(records)).to)):
            text = await through_submit_hooks(methods, text, sent.principal)
        await self.request(run_id, SteerRequest(text))

    async def cancel(self, run_id: str, *, missing_ok: bool = False) -> Outcome | None:
        try:
            driver = await self.request(run_id, StopRequest())
        except NotFound:
            if missing_ok:
                return None
            raise
        return await driver.result()

    async def request(self, run_id: str, request: RunRequest, watched: bool = False) -> RunDriver:
        """Return once the request is on disk, with the driver that took it."""
        while True:
            is_ours = run_id not in self.live
            driver = self.driver_of(run_id)
            driver.feed.is_watched |= watched
            taken = driver.take(request)
            # A cancellation goes ahead even if whoever asked for it stops waiting.
            if await (asyncio.shield(taken) if isinstance(request, StopRequest) else taken):
                break
            # An earlier caller's driver may have failed for reasons of its own, such as missing deps.
            if driver.error is not None and is_ours:
                raise driver.error
        if driver.stage is OPEN:
            await driver.log.flush()
            return driver
        await driver.finished()
        if isinstance(driver.error, JournalError) and not isinstance(driver.error, ReplayError):
            raise driver.error
        return driver

    def driver_of(self, run_id: str, deps: Any = None) -> RunDriver:
        """The run's driver. If it has none, one is launched to resume it."""
        if (driver := self.live.get(run_id)) is None:
            return self._launch(run_id, None, deps)
        if driver.given_deps is None:
            driver.given_deps = deps
        return driver

    def resume_unattended(self, run_id: str) -> RunDriver:
        """Resume a run for the sake of its conversation. It gets none of the caller's context variables."""
        if (driver := self.live.get(run_id)) is None:
            driver = contextvars.Context().run(self.driver_of, run_id)
            driver.finished().add_done_callback(lambda _: _report_unattended(driver))
        return driver

    def _launch(self, run_id: str, submission: Submission | None, deps: Any) -> RunDriver:
        # With no journal, runs are cancelled at shutdown, which may wake others. That is over once all have ended.
        if self.services.closing and (submission is not None or self.store.durable or self._is_drained):
            raise Closed("the system has shut down. Make a new System.")
        if submission is not None and len(self.live) >= self.max_live:
            raise Overloaded(f"{self.max_live:,} runs are live, which is max_live_runs. Try again later, or raise it.")
        driver = self.live[run_id] = RunDriver(self, run_id, submission, deps)
        self.services.pacer.count(len(self.live))
        driver.runner = asyncio.Task(self._drive(driver), loop=self.services.loop)
        return driver

    async def _drive(self, driver: RunDriver) -> None:
        try:
            driver.outcome = await driver.drive()
            if driver.id in self.services.at_end and driver.outcome.status != "waiting":
                await self._release_what_it_held(driver.id)
        except asyncio.CancelledError:
            driver.error = driver.error or Closed(f"the event loop stopped before run {driver.id} ended")
        except Exception as error:
            driver.error = error
        del self.live[driver.id], driver.runner
        self.services.pacer.count(len(self.live))
        driver.finish()
        if driver.outcome is None:
            logger.info("run %s stopped: %s", driver.id, driver.error)
        else:
            logger.debug("run %s is %s, with %s", driver.id, driver.outcome.status, driver.owner)
            self._follow_up(driver, driver.outcome)

    def _follow_up(self, driver: RunDriver, outcome: Outcome) -> None:
        if outcome.status != "waiting":
            self.deps.forget(driver.id)
            self.alarms.cancel(driver.id)
        elif driver.given_deps is not None:
            self.deps.keep(driver.id, driver.given_deps)
        if outcome.waiting:
            self.set_alarms(outcome.waiting)
        if driver.conversation is None or (first := driver.conversation.first) is None or self.services.closing:
            return
        # The next message may have parked behind this run, or this one behind a run that has ended meanwhile.
        if outcome.status != "waiting" or (first == driver.id and is_queued(outcome)):
            self.resume_unattended(first)

    def set_alarms(self, questions: Iterable[Question]) -> None:
        for question in questions:
            if question.expires is not None and not self.services.closing:
                self.alarms.set(question.run_id, question.expires)

    def _on_alarm(self, run_id: str) -> None:
        """A question of the run has expired. Loading the run denies it."""
        if self.services.closing:
            return
        if (driver := self.live.get(run_id)) is None:
            self.services.spawn(self._wake(run_id))
        elif driver.stage is OPEN:
            driver.deny_what_expired()
            questions = driver.attempt.log.summary.open_questions.values()
            self.set_alarms(each for each in questions if (each.expires or 0) > time())

    async def _wake(self, run_id: str) -> None:
        try:
            await self.placement.wake(self, run_id)
        except RemitError as error:
            if not isinstance(error, Busy | Closed | NotFound):  # Whoever holds it sees to it.
                logger.warning("an approval of run %s has expired, but the run cannot go on: %s", run_id, error)

    def forget(self, run_id: str) -> None:
        """The run has been deleted."""
        self.warm.drop(run_id)
        self.deps.forget(run_id)
        self.alarms.cancel(run_id)
        if run_id in self.services.at_end:
            self.services.spawn(self._release_what_it_held(run_id))

    async def _release_what_it_held(self, run_id: str) -> None:
        releases = self.services.at_end.pop(run_id, ())
        await asyncio.gather(*(release() for release in releases), return_exceptions=True)

    def stop_all(self, request: StopRequest) -> None:
        for driver in list(self.live.values()):
            if driver.stage is OPEN:
                driver.take(request)

    async def drain(self, seconds: float) -> None:
        """Let runs finish for a while. Then leave them resumable or, with no journal to resume from, cancel them."""
        loop = self.services.loop
        if self.live and seconds > 0:
            await asyncio.wait([driver.runner for driver in self.live.values()], timeout=seconds)
        # An effect that is cut off leaves a question for a person, so those under way get a little longer.
        grace = min(seconds, self.services.cancel_grace)
        given_up = loop.time() + grace + _ADMISSION_SECONDS
        while self.live:
            if not self.store.durable:
                self.stop_all(StopRequest(failure=Failure(kind="cancelled", message="cancelled: the system shut down")))
            for driver in list(self.live.values()):
                if self.store.durable:
                    driver.leave(grace)
                if driver.stage is not OPEN and driver.error is None and loop.time() > given_up:
                    driver.error = driver.shut_down_error()
                    driver.runner.cancel()
            # A run that was still being admitted is caught on the next round.
            await asyncio.wait([driver.runner for driver in self.live.values()], timeout=0.05)
        self._is_drained = True
        self.alarms.cancel_all()
        self.warm.drop_all()


def _report_unattended(driver: RunDriver) -> None:
    if driver.error is not None and not isinstance(driver.error, Busy | Closed | NotFound):
        logger.warning("run %s holds up its conversation: %s", driver.id, driver.error)
