"""What the tasks of one run share during one attempt. The run's driver moves it from phase to phase."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol
from zlib import crc32

from remit.actors.core.budgets import Ledger
from remit.actors.core.clock import RunClock, seconds_worked
from remit.actors.core.history import History, SavedHistories, is_passing
from remit.actors.core.hooks import NO_HOOKS
from remit.actors.core.services import Services
from remit.actors.journal.feed import EventFeed
from remit.actors.journal.records import CAVEAT, ROOT, CaveatNoted, Record, Resumed, SignalSent, TaskClosed
from remit.actors.journal.steps import StepLog
from remit.actors.journal.store import Log
from remit.protocol.lifecycle import DROPPED, HALTING, PARKED, PHASES, READY, WORKING, PhaseMove, after
from remit.protocol.messages import Contract, Failure, Status

if TYPE_CHECKING:
    from remit.actors.core.aftermath import Aftermath
    from remit.actors.core.scope import Wait

_INTERRUPTED = Failure.model_construct(kind="interrupted", message="interrupted")
_NOTHING: Any = {}
_OVERRIDES = frozenset({"model", "settings", "history"})
_STARTS_IN_A_TURN = 16


class RootTask(Protocol):
    closed: bool

    def stop(self, status: Status, failure: Failure, *, record: bool = True) -> None: ...


class RunState:
    """An attempt starts the handlers from the top. One that is dropped is not used again: a new one reads the log."""

    ledger: Ledger
    clock: RunClock
    aftermath: Aftermath | None = None
    outer_contract: Contract | None = None
    """Set by the root of a run that does one contract for another run."""

    def __init__(self, services: Services, stored: Log, feed: EventFeed) -> None:
        # With no cycle between the two, a finished run is freed at once.
        self.services, self.log = services, StepLog(stored, feed, weakref.proxy(self), services.renamed)
        self.submission = self.log.summary.submission
        self.id = self.submission.run_id
        self.has_overrides = not _OVERRIDES.isdisjoint(self.submission.__pydantic_fields_set__)
        """Whether its caller gave its agents a model, settings or earlier messages."""
        self.phase = READY
        self.deps: Any = None
        self.hooks = NO_HOOKS
        """Those that bind its first contract from above."""
        self.conversation: SavedHistories | None = None
        self.histories: dict[str, History] = {}
        self.prompt_parts: dict[tuple[Any, ...], int] | None = None
        """The number of each `Part` that the log has."""
        self.root: RootTask | None = None
        self.error: BaseException | None = None
        """Why the attempt was dropped, if another attempt would not help. The run's caller gets it."""
        self.times_woken = self._starts = 0
        self.effects = 0
        """How many effects have been entered and not left."""
        # Most runs never wait or are steered, and very many may be in flight, so these start as one shared dict.
        self._waits_for_answers: dict[str, list[Wait]] = _NOTHING
        self._steering_heard: dict[str, int] = _NOTHING
        self.argument_checks: dict[str, Callable[[dict[str, Any]], object]] = _NOTHING
        """For each approval that is awaited, what raises if edited arguments do not fit its tool."""
        self._waits_to_start: list[Wait] | None = None
        self._driver: asyncio.Future[None] | None = None

    def _move(self, move: PhaseMove) -> None:
        self.phase = after(PHASES, self.phase, move)

    def start(self, replay: bool) -> None:
        """Call before the root task is opened."""
        log = self.log
        self._move("replay" if replay else "start")
        if replay:
            log.read_past()
            log.hold_writes()
            log.at(ROOT, log.summary.owner).write(Resumed)
        self.clock = RunClock(self.services.loop, seconds_worked(log.stored.records) if replay else 0.0)
        self.ledger = Ledger(self.submission.budget, ROOT, self.services.ledger, log.model_records_under(ROOT))

    def catch_up(self) -> None:
        """The replay has contradicted nothing, so new steps may start."""
        self._move("catch up")
        self.log.release_writes()
        self._release_new_steps()

    def _release_new_steps(self) -> None:
        waits, self._waits_to_start = self._waits_to_start or (), None
        for wait in waits:
            wait.end()

    def park(self) -> None:
        self._move("park")
        self.clock.pause()
        self.log.seal()

    def wake(self) -> None:
        self._move("wake")
        self.times_woken += 1
        self.clock.resume()
        self.log.unseal()
        self._release_new_steps()
        self._pass_on_requests(list(self._waits_for_answers))

    def halt(self, grace: float) -> None:
        """End the attempt at a point from which it can be replayed, giving running effects `grace` seconds."""
        was_working = self.phase is WORKING
        self._move("halt")
        if self.phase is not HALTING or not self.effects or not grace:
            self.drop()
        elif was_working:
            self.services.loop.call_later(grace, self.drop)
            self.call_driver()

    def drop(self) -> None:
        """Cancel the handlers, and record nothing of how their tasks end."""
        self._move("drop")
        if self.phase is DROPPED and self.root is not None:
            self.root.stop("cancelled", _INTERRUPTED, record=False)
        self.call_driver()

    async def on_cancelled_wait(self) -> None:
        """Await this where a handler's wait has been cancelled.

        In a parked run that was the handler's own doing, as with `asyncio.timeout`. It must not go on, since nothing
        would be recorded. So the attempt is dropped, and a second cancellation keeps the timeout from catching it.
        """
        if self.phase in (PARKED, DROPPED):
            self.drop()
            if (runner := asyncio.current_task()) is not None:
                runner.cancel()
                await asyncio.sleep(0)

    def abort(self, error: BaseException) -> None:
        """Drop the attempt, and have `error` raised to the run's caller. The run stays as its log has it."""
        self.error = self.error or error
        self.drop()

    def end(self) -> None:
        """The handlers are over. Any that still runs, as when the loop is stopping, is cancelled."""
        if self.root is not None and not self.root.closed:
            self.drop()
        self._move("end")
        self.log.close()
        self.root = None

    def may_keep_the_loop(self) -> bool:
        """Ask before a task starts. Every so often the answer is no, so that work which never waits lets others run."""
        self._starts += 1
        return self.phase is WORKING and self._starts % _STARTS_IN_A_TURN != 0

    def leave_effect(self) -> None:
        self.effects -= 1
        if self.phase is HALTING and not self.effects:
            self.drop()

    # Requests from outside, and the branches that wait for them.

    def accept(self, record: Record) -> None:
        """Record an answer, a signal, steering or a cancellation. A parked attempt acts on it when it is woken."""
        self.log.append(record)
        if self.phase is not PARKED:
            self._pass_on_requests(list(self._waits_for_answers) if type(record) is SignalSent else [record.step])

    def _pass_on_requests(self, steps: list[str]) -> None:
        summary = self.log.summary
        if summary.stop is not None and self.root is not None:
            self.root.stop(summary.stop.status, summary.stop.failure, record=False)
        for step in steps:
            if step in summary.answers:
                self.end_waits_for(step)

    def end_waits_for(self, step: str) -> None:
        for wait in self._waits_for_answers.get(step, ()):
            wait.end()

    def await_answer(self, step: str, wait: Wait) -> None:
        if self._waits_for_answers is _NOTHING:
            self._waits_for_answers = {}
        self._waits_for_answers.setdefault(step, []).append(wait)

    def stop_awaiting(self, step: str, wait: Wait) -> None:
        self._waits_for_answers[step].remove(wait)
        if not self._waits_for_answers[step]:
            del self._waits_for_answers[step]

    @contextmanager
    def checking_arguments(self, step: str, check: Callable[[dict[str, Any]], object]) -> Iterator[None]:
        if self.argument_checks is _NOTHING:
            self.argument_checks = {}
        self.argument_checks[step] = check
        try:
            yield
        finally:
            del self.argument_checks[step]

    def is_awaited(self, step: str) -> bool:
        return step in self._waits_for_answers

    def await_start(self, wait: Wait) -> None:
        """Hold a new step until the replay has caught up or the run is woken. While the run halts, that is for good."""
        self._waits_to_start = self._waits_to_start or []
        self._waits_to_start.append(wait)

    @property
    def holds_new_steps(self) -> bool:
        return bool(self._waits_to_start)

    def call_driver(self) -> None:
        """Have the driver look at the run: its root has closed or waits, or its phase has changed."""
        if self._driver is not None and not self._driver.done():
            self._driver.set_result(None)

    def driver_called(self) -> asyncio.Future[None]:
        self._driver = self.services.loop.create_future()
        return self._driver

    # What tasks keep.

    def history(self, key: str) -> History:
        if (history := self.histories.get(key)) is None:
            saved = None if self.conversation is None or is_passing(key) else self.conversation
            history = History() if saved is None else saved.check_out(key, self.services, self.histories)
            if history.problem:
                id = f"{ROOT}.lost~{crc32(history.problem.encode()):x}"
                self.log.step(CAVEAT, id, self.submission.to, keyed=True).once(CaveatNoted, history.problem)
            self.histories[key] = history
        return history

    def steering_heard(self, history_key: str) -> int:
        """How many steering messages have been added to this history."""
        return self._steering_heard.get(history_key, 0)

    def hear_steering(self, history_key: str, count: int) -> None:
        if self._steering_heard is _NOTHING:
            self._steering_heard = {}
        self._steering_heard[history_key] = count

    @property
    def has_unheard_steering(self) -> bool:
        steering = self.log.summary.steering
        return bool(steering) and len(steering) > max(self._steering_heard.values(), default=0)

    def close_unfinished_tasks(self, under: str, status: Status, failure: Failure | None) -> None:
        """Record an end for the tasks below `under` that an earlier attempt opened, and that will never be replayed."""
        for step in reversed(self.log.unfinished_under(under)):
            if step.last(TaskClosed) is None:
                step.write(TaskClosed, status, failure, None, None)
