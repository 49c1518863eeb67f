"""The runs that are live in this process: admitting them, finding them again, and changing them from outside."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from remit.actors.agent import tracing
from remit.actors.core.run_state import ROOT, Execution
from remit.actors.runs import driver
from remit.actors.runs.handle import LocalRun, Run
from remit.protocol.errors import AlreadyAnswered, Busy, Closed, DefinitionError, NotFound, Overloaded
from remit.protocol.messages import Answer, Failure, Outcome, Question, Submission

if TYPE_CHECKING:
    from remit.actors.runs.engine import Runtime

logger = logging.getLogger("remit")
# How long shutdown waits for a run that is stuck outside its handlers, as in a `deps` factory.
_ADMISSION_SECONDS = 1.0


class Runs:
    """`submit`, `resume`, `answer`, `steer` and `cancel` are all that a `System` asks of whatever runs its work."""

    def __init__(self, runtime: Runtime, limit: int) -> None:
        self._runtime, self.limit = runtime, limit
        self.live: dict[str, Execution] = {}
        self.parked_deps: OrderedDict[str, Any] = OrderedDict()
        self._endings: dict[str, list[Callable[[], Awaitable[object]]]] = {}

    def at_end(self, run_id: str, release: Callable[[], Awaitable[object]]) -> None:
        """For what a tool keeps open while its run waits. Awaited if the run ends for good in this process."""
        self._endings.setdefault(run_id, []).append(release)

    def submit(self, submission: Submission, deps: Any) -> Run:
        if (run := self.live.get(submission.run_id)) is not None:
            return LocalRun(run, started=False)
        run = self._launch(submission.run_id, submission, deps)
        run.submission, run.owner = submission, submission.to
        return LocalRun(run, started=True)

    def resume(self, run_id: str, deps: Any = None) -> Run:
        return LocalRun(self.revive(run_id, deps), started=False)

    def revive(self, run_id: str, deps: Any = None) -> Execution:
        if (run := self.live.get(run_id)) is None:
            return self._launch(run_id, None, deps)
        if run.deps is None:
            run.deps = deps
        return run

    def wake(self, run_id: str) -> Execution:
        """Revive a run for the sake of its conversation. It gets none of the waker's context variables."""
        if (run := self.live.get(run_id)) is None:
            run = contextvars.Context().run(self.revive, run_id)
            run.ended().add_done_callback(lambda _: _report_unattended(run))
        return run

    def _launch(self, run_id: str, submission: Submission | None, deps: Any) -> Execution:
        if self._runtime.closing and (submission is not None or self._runtime.store.durable):
            raise Closed("the system has shut down. Make a new System.")
        if submission is not None and len(self.live) >= self.limit:
            raise Overloaded(f"{self.limit:,} runs are live, which is max_live_runs. Try again later, or raise it.")
        self._runtime.tracer = self._runtime.tracer or tracing.find_tracer()
        run = self.live[run_id] = Execution(self._runtime, run_id)
        self._runtime.pacer.count(len(self.live))
        if deps is not None:
            run.deps = deps
        run.driver = asyncio.Task(self._drive(run, submission), loop=self._runtime.loop)
        return run

    async def _drive(self, run: Execution, submission: Submission | None) -> None:
        try:
            run.outcome = await driver.drive(run, submission)
            if run.id in self._endings and run.outcome.status != "waiting":
                await asyncio.gather(*(release() for release in self._endings.pop(run.id)), return_exceptions=True)
        except asyncio.CancelledError:
            run.error = run.error or Closed(f"the event loop stopped before run {run.id} ended")
        except Exception as error:
            run.error = error
        del self.live[run.id], run.driver
        self._runtime.pacer.count(len(self.live))
        run.done, run.past, run.histories = True, run.past if run.first_event else {}, {}
        run.notify()
        if (outcome := run.outcome) is None:
            logger.info("run %s stopped: %s", run.id, run.error)
            return
        logger.debug("run %s is %s, with %s", run.id, outcome.status, run.owner)
        self._keep_deps(run, outcome)
        first = run.conversation and run.conversation.first
        # The next message may have parked behind this run, or this one behind a run that has ended meanwhile.
        its_turn = outcome.status != "waiting" or (first == run.id and driver.is_queued(outcome))
        if first and its_turn and not self._runtime.closing:
            self.wake(first)

    def _keep_deps(self, run: Execution, outcome: Outcome) -> None:
        """So that an answer in this process needs no deps of its own."""
        if outcome.status != "waiting":
            self.parked_deps.pop(run.id, None)
        elif run.deps is not None:
            self.parked_deps[run.id] = run.deps
            if len(self.parked_deps) > self.limit:
                self.parked_deps.popitem(last=False)

    async def amend(
        self, run_id: str, change: Callable[[Execution], None], deps: Any = None, cancelling: bool = False
    ) -> Execution:
        """Apply `change` to the run once it can take one, or has ended for good."""
        while True:
            ours = run_id not in self.live
            run = self.revive(run_id, deps)
            run.cancelling |= cancelling and ours
            while not run.accepting and not run.done:
                await run.changed()
            if run.accepting or (run.outcome is not None and run.outcome.status != "waiting" and run.first_event):
                break
            if run.error is not None and ours:
                raise run.error
        try:
            change(run)
        except asyncio.CancelledError:
            raise run.error or Closed(f"run {run_id} was interrupted") from None
        if run.accepting:
            await run.log.flush()
        return run

    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run:
        run_id, _, step = question_id.rpartition(":")
        if not run_id:
            raise NotFound(f"{question_id!r} is not the id of a question. Those are in `outcome.waiting`.")
        since = 0

        def record(run: Execution) -> None:
            nonlocal since
            if (asked := run.past.get(("question", step))) is None:
                raise NotFound(f"run {run_id} has asked no question {question_id!r}. See `outcome.waiting`.")
            if ("answer", step) in run.past:
                raise AlreadyAnswered(f"{question_id} has been answered, and the first answer stands.")
            if not run.accepting or ("stopped", ROOT) in run.past:
                raise NotFound(f"run {run_id} has ended, so {question_id} is no longer open.")
            check_answer(asked.value, answer)
            since = len(run.log.records)
            driver.amend(run, "answer", step, asked.actor, answer)

        return LocalRun(await self.amend(run_id, record, deps), started=False, since=since)

    async def steer(self, run_id: str, text: str) -> None:
        def record(run: Execution) -> None:
            if not run.accepting:
                raise Closed(f"run {run_id} has ended and cannot be steered. Send a new message.")
            driver.amend(run, "steer", ROOT, run.owner, text)

        await self.amend(run_id, record)

    async def cancel(self, run_id: str, *, missing_ok: bool = False) -> Outcome | None:
        try:
            run = await self.amend(run_id, lambda run: driver.cancel(run) if run.accepting else None, cancelling=True)
        except NotFound:
            if missing_ok:
                return None
            raise
        return await run.result()

    def stop_all(self, failure: Failure) -> None:
        for run in list(self.live.values()):
            if run.accepting:
                run.stop("cancelled" if failure.kind == "cancelled" else "failed", failure)

    async def drain(self, seconds: float) -> None:
        """Let runs finish for a while. Then leave them resumable or, with no journal to resume from, cancel them."""
        runtime = self._runtime
        if self.live and seconds > 0:
            await asyncio.wait([run.driver for run in self.live.values()], timeout=seconds)
        # An effect that is cut off leaves a question for a person, so those under way get a little longer.
        grace = min(seconds, runtime.cancel_grace)
        given_up = runtime.loop.time() + grace + _ADMISSION_SECONDS
        while self.live:
            if not runtime.store.durable:
                self.stop_all(Failure(kind="cancelled", message="cancelled: the system shut down"))
            for run in list(self.live.values()):
                if runtime.store.durable:
                    run.interrupt(grace)
                    run.notify()
                if not run.accepting and run.error is None and runtime.loop.time() > given_up:
                    run.error = driver.shut_down(run)
                    run.driver.cancel()
            # A run that was still being admitted is caught on the next round.
            await asyncio.wait([run.driver for run in self.live.values()], timeout=0.05)


def _report_unattended(run: Execution) -> None:
    if run.error is not None and not isinstance(run.error, Busy | Closed | NotFound):
        logger.warning("run %s holds up its conversation: %s", run.id, run.error)


def check_answer(question: Question, answer: Answer) -> None:
    if question.kind in ("approval", "review") and answer.approve is None:
        raise DefinitionError(f"{question.id} needs approve=True or approve=False.")
    if question.kind == "question" and answer.text is None and answer.approve is not False:
        raise DefinitionError(f"{question.id} needs text=, or approve=False to decline.")
    says_one_thing = answer.approve is False or bool(answer.approve) == (answer.text is None)
    if question.kind == "unknown_effect" and not says_one_thing:
        raise DefinitionError(
            f"{question.id} needs one of: approve=True to run it again, text= as its result, approve=False."
        )
