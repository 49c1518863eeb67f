"""The runs that are live in this process: launching their drivers, waking them, and shutting them down."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

from remit.actors.core.actor import Actor
from remit.actors.core.hooks import HookChain
from remit.actors.core.services import Services
from remit.actors.core.supervision import ActorTree
from remit.actors.journal.origins import is_pinned
from remit.actors.journal.pacing import a_few_at_a_time
from remit.actors.journal.records import Ended, Record
from remit.actors.journal.store import Fenced, Held, Store
from remit.actors.journal.summary import is_at_rest, submission_in
from remit.actors.runs.alarms import Alarms
from remit.actors.runs.binding import RootHooks
from remit.actors.runs.deps import DepsSource
from remit.actors.runs.driver import RunDriver
from remit.actors.runs.placement import Placement
from remit.actors.runs.requests import DUE, HandedOn, StopRequest, require_same
from remit.actors.runs.shapes import Shapes
from remit.actors.runs.turns import is_queued
from remit.actors.runs.warm import WarmRuns
from remit.protocol.errors import Busy, Closed, NotFound, Overloaded, ReplayError
from remit.protocol.lifecycle import OPEN
from remit.protocol.messages import Failure, Outcome, Question, Submission

if TYPE_CHECKING:
    from remit.actors.runs.conversation import Conversations
    from remit.actors.runs.patience import Patience
    from remit.actors.runs.post import Post
    from remit.actors.runs.suspects import Suspects

logger = logging.getLogger("remit")
# How long shutdown waits for a run that is stuck outside its handlers, as in a `deps` factory.
_ADMISSION_SECONDS = 1.0
_RING_AGAIN_SECONDS = 0.05
MOST_ALARMS = 10_000
"""Past this many sleeping runs a system keeps nothing in memory for each, and asks the store which are due."""


class Taker(Protocol):
    async def take_some(self) -> bool: ...


class LocalRuns:
    """It also holds what all drivers use.

    `hooks` gives those above the actor of this name. `stand_in_for` gives the actor that a compaction, or the run of a
    background tool, starts with.
    """

    # The router sets these, and the system the last two.
    on_moved: Callable[[RunDriver], None]
    cancel: Callable[[str, bool], Awaitable[Outcome | None]]
    serve: Callable[[str, str, Any], Awaitable[Any]]
    take_up_retry: Callable[[RunDriver], Awaitable[None]]
    take_due_runs: Callable[[], None]
    """From now on, take every due run of this system's actors from the store."""
    count_records: Callable[[Sequence[Record], int, int], None]
    """For metrics. It is given a run's log, and from where to where a driver has added to it."""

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
        root_hooks: RootHooks,
        stand_in_for: Callable[[Submission], Awaitable[Actor]],
        max_live: int,
    ) -> None:
        self.services, self.tree, self.store, self.placement = services, tree, store, placement
        self.warm, self.deps, self.shapes = warm, deps, shapes
        self.hooks, self.stand_in_for, self.max_live = hooks, stand_in_for, max_live
        self.root_hooks = root_hooks
        self.live: dict[str, RunDriver] = {}
        self.takers: list[Taker] = []
        """What takes due runs from the store for this process."""
        self._in_background: set[str] = set()
        self._is_drained = False
        self.alarms = Alarms(services, self._on_alarm)
        services.wake_at = self.alarms.set

    @cached_property
    def conversations(self) -> Conversations:
        from remit.actors.runs.conversation import Conversations

        return Conversations(self.store)

    @cached_property
    def post(self) -> Post:
        from remit.actors.runs.post import Post

        return Post(self.store, self.services, self.serve)

    @cached_property
    def suspects(self) -> Suspects:
        from remit.actors.runs.suspects import Suspects

        return Suspects()

    def receive(self, mail: bytes) -> None:
        self.post.receive(mail)

    def patience(self) -> Patience:
        from remit.actors.runs.patience import Patience

        return Patience(self.placement.patience + 2 * self.store.lease)

    async def claim_or_pass_on(self, held: Held, driver: RunDriver, claim: Callable[[], Awaitable[None]]) -> None:
        """A driver has found its run or conversation held."""
        from remit.actors.runs.admission import Admission

        if (sent := driver.submission) is None:
            raise held
        can_cross = driver.given_deps is None and not self.services.models.is_object(sent.model)
        if not can_cross and sent.at is not None and sent.at > self.services.now():
            sent = sent.model_copy(update={"if_busy": "queue"})  # The turns that are under way now are not in its way.
        await Admission(self.store, self.post, self.cancel, sent, can_cross).claim_or_pass_on(
            held, claim, self.patience()
        )

    async def driver_for(self, submission: Submission, deps: Any) -> tuple[RunDriver, bool]:
        """The driver of the run that a submission starts or joins, and whether it was launched for this one."""
        while (driver := self.live.get(submission.run_id)) is not None:
            await driver.opened()
            if driver.error is None and (known := driver.stored_submission) is not None:
                require_same(known, submission, self.services.renamed)
                return driver, False
            await driver.finished()
        return self.launch(submission.run_id, submission, deps), True

    def driver_of(self, run_id: str, deps: Any = None) -> RunDriver:
        """The run's driver. If it has none, one is launched to resume it."""
        if (driver := self.live.get(run_id)) is None:
            return self.launch(run_id, None, deps)
        if driver.given_deps is None:
            driver.given_deps = deps
        return driver

    def resume_unattended(self, run_id: str, even_if_closing: bool = False) -> RunDriver:
        """Resume a run with nobody to hear its outcome. It gets none of the caller's context variables."""
        if (driver := self.live.get(run_id)) is None:
            driver = contextvars.Context().run(self.launch, run_id, None, None, even_if_closing)
            driver.finished().add_done_callback(lambda _: _report(run_id, driver.error))
        driver.must_go_on = True
        return driver

    def in_background(self, run_id: str, work: Coroutine[Any, Any, object]) -> None:
        """Unless something is being done for the run already."""
        if run_id in self._in_background:
            return work.close()
        self._in_background.add(run_id)
        task = self.services.spawn(work)
        task.add_done_callback(lambda _: self._in_background.remove(run_id))
        task.add_done_callback(lambda _: _report(run_id, None if task.cancelled() else task.exception()))

    def launch(self, run_id: str, submission: Submission | None, deps: Any, even_if_closing: bool = False) -> RunDriver:
        if self.services.closing or len(self.live) >= self.max_live:
            self._require_room(submission, even_if_closing)
        driver = self.live[run_id] = RunDriver(self, run_id, submission, deps)
        self.services.pacer.count(len(self.live))
        driver.runner = asyncio.Task(self._drive(driver), loop=self.services.loop, name=run_id)
        return driver

    def _require_room(self, submission: Submission | None, even_if_closing: bool) -> None:
        # What a live run sends on is part of its work, and nobody would send it again.
        is_sent_on = submission is not None and _is_sent_on(submission)
        # With no journal, runs are cancelled at shutdown, which may wake others.
        is_woken = submission is None and (even_if_closing or not self.store.durable)
        if self.services.closing and (self._is_drained or not (is_sent_on or is_woken)):
            raise Closed("the system has shut down. Make a new System.")
        if submission is not None and not is_sent_on:
            raise Overloaded(f"{self.max_live:,} runs are live, which is max_live_runs. Try again later, or raise it.")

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
        if driver.error is not None and driver.has_moved:
            self.on_moved(driver)
            if isinstance(driver.error, HandedOn):
                self.post.hint(DUE)
        driver.finish()
        if driver.outcome is None:
            logger.info("run %s stopped: %s", driver.id, driver.error)
        else:
            logger.debug("run %s is %s, with %s", driver.id, driver.outcome.status, driver.owner)
            self._follow_up(driver, driver.outcome)

    def on_stored(self, records: Sequence[Record], start: int, end: int) -> None:
        """A driver has added to a run's log and released it. No record is reported twice, by any process."""
        self.count_records(records, start, end)
        last = records[end - 1]
        if type(last) is Ended and _is_worth_a_warning(last.outcome, records):
            from remit.actors.runs.failures import log_failure

            log_failure(last.outcome)

    def _follow_up(self, driver: RunDriver, outcome: Outcome) -> None:
        if outcome.status != "waiting":
            self.deps.forget(driver.id)
            self.alarms.cancel(driver.id)
        elif driver.given_deps is not None:
            self.deps.keep(driver.id, driver.given_deps)
        if outcome.waiting:
            self.set_alarms(outcome.waiting)
            if len(self.alarms) > MOST_ALARMS:
                self.alarms.cancel(driver.id)
                self.take_due_runs()
        if driver.conversation is None or (first := driver.conversation.first) is None or self.services.closing:
            return
        # The next message may have parked behind this run, or this one behind a run that has ended meanwhile.
        if outcome.status != "waiting" or (first == driver.id and is_queued(outcome)):
            self.resume_unattended(first)

    def set_alarms(self, questions: Iterable[Question]) -> None:
        for question in questions:
            if question.expires is not None and not self.services.closing:
                self.alarms.set(question.run_id, question.expires)

    def _on_alarm(self, run_id: str, failures: int) -> None:
        """A wait of the run has reached its time. Loading the run ends it."""
        if self.services.closing:
            return
        if (driver := self.live.get(run_id)) is None and len(self.live) < self.max_live:
            woken = self.resume_unattended(run_id)
            woken.finished().add_done_callback(lambda _: self._ring_again_if_failed(woken, failures + 1))
        elif driver is not None and driver.stage is OPEN:
            driver.end_what_expired()
            questions = driver.attempt.log.summary.open_questions.values()
            self.set_alarms(each for each in questions if (each.expires or 0) > self.services.now())
        elif driver is None:
            self.take_due_runs()  # They are taken from the store as there is room.
        else:
            self.alarms.set(run_id, self.services.now() + _RING_AGAIN_SECONDS, failures)

    def _ring_again_if_failed(self, woken: RunDriver, failures: int) -> None:
        """The store or the `deps` factory may be down for a moment, and no taker may be there to find the run."""
        is_settled = woken.error is None or woken.has_moved or isinstance(woken.error, Closed | NotFound | ReplayError)
        if not (is_settled or self.takers or self.services.closing):
            self.alarms.set_again(woken.id, failures)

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

    async def until_idle(self) -> None:
        """A run that ends may have started others."""
        while self.live:
            await asyncio.wait([driver.runner for driver in self.live.values()])

    def _warn_if_background(self, driver: RunDriver) -> None:
        """Other runs have a caller, who is told that the system shut down."""
        if driver.has_log and is_at_rest(driver.log.records):
            return  # It was opened only to refuse a request.
        if (sent := driver.submission) is not None and _is_sent_on(sent) and self.placement.works_here:
            fate = "is left for resume() or recover()" if self.store.durable else "is cancelled"
            advice = "To let it finish, await system.until_idle() first."
            message = "the system is closing, so the background run %s %s. %s"
            logger.warning(message, driver.id, fate, advice, extra={"cut_off": (driver.id, self.store.durable)})

    async def drain(self, seconds: float) -> None:
        """Let runs finish for a while. Then leave them resumable or, with no journal to resume from, cancel them."""
        loop = self.services.loop
        if self.live and seconds > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.until_idle(), seconds)
        for driver in self.live.values():
            self._warn_if_background(driver)
        # An effect that is cut off leaves a question for a person, so those under way get a little longer.
        grace = min(seconds, self.services.cancel_grace)
        stop = StopRequest(
            failure=Failure.assembled({"kind": "cancelled", "message": "cancelled: the system shut down"})
        )
        given_up = inf
        while self.live:
            async for driver in a_few_at_a_time(list(self.live.values())):
                if self.live.get(driver.id) is not driver:
                    continue
                if self.store.durable:
                    driver.leave(grace)
                elif driver.stage is OPEN:
                    driver.take(stop)
                if driver.stage is not OPEN and driver.error is None and loop.time() > given_up:
                    driver.error = driver.shut_down_error()
                    driver.runner.cancel()
            given_up = min(given_up, loop.time() + grace + _ADMISSION_SECONDS)
            if self.live:  # A run that was still being admitted is caught on the next round.
                await asyncio.wait([driver.runner for driver in self.live.values()], timeout=0.05)
        self._is_drained = True
        self.alarms.cancel_all()
        self.warm.drop_all()


def _is_sent_on(submission: Submission) -> bool:
    return submission.origin is not None or submission.is_report


def _is_worth_a_warning(outcome: Outcome, records: Sequence[Record]) -> bool:
    """An escalation is for the run's caller to see, but a report has no caller."""
    if outcome.status == "escalated":
        return submission_in(records).is_report
    return outcome.status == "failed" and not is_pinned(submission_in(records))


def _report(run_id: str, error: BaseException | None) -> None:
    if error is not None and not isinstance(error, Busy | Closed | Fenced | NotFound):
        logger.warning("run %s cannot go on in this process: %s", run_id, error)
