"""A system as one principal sees it."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar

from remit.actors.journal.summary import submission_in
from remit.actors.runs.calls import RunCalls
from remit.actors.runs.deferred import DeferredRun
from remit.actors.runs.handle import Dispatcher, Run
from remit.actors.runs.open_system import OpenSystem
from remit.actors.runs.requests import run_of, unknown_run
from remit.actors.runs.submissions import RunOptions
from remit.protocol.errors import DefinitionError
from remit.protocol.generics import Out
from remit.protocol.lifecycle import OPENING
from remit.protocol.messages import Answer, Outcome, Submission

if TYPE_CHECKING:
    from remit.actors.journal.journal import Journal

T = TypeVar("T")


class PrincipalView(RunCalls[Out]):
    """What `System.as_principal` gives: the same calls, in which another principal's id is not found."""

    def __init__(self, system: RunCalls[Out], principal: str | None) -> None:
        self._system, self.principal = system, principal
        self._rules, self._hooks, self._whose = system._rules, system._hooks, principal

    def _open(self, own_thread: bool = False) -> OpenSystem:
        return self._system._open(own_thread)

    def wait(self, work: Awaitable[T]) -> T:
        """Block for any of the async calls."""
        return self._system.wait(work)

    def _dispatcher(self, opened: OpenSystem) -> Dispatcher:
        return _ConfinedDispatcher(opened, self.principal)

    def _may_reach(self, principal: str | None) -> bool:
        return principal == self.principal

    def _submission(self, goal: Any, options: RunOptions, opened: OpenSystem) -> Submission:
        if (other := options.get("principal")) not in (None, self.principal):
            raise DefinitionError(f"this view is confined to {self.principal!r}, and cannot run as {other!r}.")
        return super()._submission(goal, options | {"principal": self.principal}, opened)

    @property
    def journal(self) -> Journal:
        """The journal, confined to this principal."""
        return self._system.journal.as_principal(self.principal)


class _ConfinedDispatcher:
    """A submission is checked where it is admitted. Any other request is passed on only for the principal's own run."""

    def __init__(self, opened: OpenSystem, principal: str | None) -> None:
        self._opened, self._all, self._principal = opened, opened.dispatcher, principal

    async def _require_own(self, run_id: str) -> None:
        runs = self._opened.runs
        await runs.services.opened()
        # A run that was just started may not be in the store yet.
        await self._all.until_sent(run_id)
        if (driver := runs.live.get(run_id)) is not None and driver.stage is not OPENING and driver.has_log:
            sent = driver.stored_submission
        else:
            sent = submission_in(records) if (records := await runs.store.read("run", run_id)) else None
        if sent is None or sent.principal != self._principal:
            raise unknown_run(run_id)

    def submit(self, submission: Submission, deps: Any, is_id_new: bool = False) -> Run:
        return self._all.submit(submission, deps, is_id_new)

    def resume(self, run_id: str, deps: Any = None) -> Run:
        async def resume_if_own() -> Run:
            await self._require_own(run_id)
            return self._all.resume(run_id, deps)

        return DeferredRun(self._opened.services, self, run_id, resume_if_own(), submitted=False)

    async def answer(self, question_id: str, answer: Answer, deps: Any = None) -> Run:
        await self._require_own(run_of(question_id))
        return await self._all.answer(question_id, answer, deps)

    async def retry(self, run_id: str, deps: Any = None) -> Run:
        await self._require_own(run_id)
        return await self._all.retry(run_id, deps)

    async def steer(self, run_id: str, text: str) -> None:
        await self._require_own(run_id)
        await self._all.steer(run_id, text)

    async def cancel(self, run_id: str) -> Outcome | None:
        await self._require_own(run_id)
        return await self._all.cancel(run_id)

    async def signal(self, run_id: str, name: str, data: Any, key: str | None = None) -> None:
        await self._require_own(run_id)
        await self._all.signal(run_id, name, data, key)

    async def until_sent(self, run_id: str) -> None:
        await self._all.until_sent(run_id)
