"""The calls that start, continue and read runs. A `System` has them, and so has one principal's view of it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from remit.actors.core.definition import Definition
from remit.actors.core.effects import snapshot
from remit.actors.core.mailbox import on_loop
from remit.actors.journal.store import ANYONE, Whose
from remit.actors.runs.binding import RootHooks
from remit.actors.runs.handle import Dispatcher, Run, events_from
from remit.actors.runs.open_system import OpenSystem
from remit.actors.runs.submissions import CommonRunOptions, RunOptions, SubmissionRules
from remit.protocol.errors import NotFound
from remit.protocol.generics import Given, Out, OutputType
from remit.protocol.messages import Answer, Outcome, Submission
from remit.protocol.options import Count, Pace, checked
from remit.protocol.times import signal_name

if TYPE_CHECKING:
    from remit.actors.journal.journal import Journal
    from remit.protocol.events import Event

T = TypeVar("T")


class RunCalls(ABC, Generic[Out]):
    _rules: SubmissionRules
    _hooks: RootHooks
    _whose: Whose = ANYONE

    @abstractmethod
    def _open(self, own_thread: bool = False) -> OpenSystem: ...

    @abstractmethod
    def wait(self, work: Awaitable[T]) -> T: ...

    def _call(self, fn: Callable[[], T]) -> T:
        """Call `fn` on the system's loop."""

        async def called() -> T:
            return fn()

        return fn() if on_loop(self._open().services.loop) else self.wait(called())

    def _dispatcher(self, opened: OpenSystem) -> Dispatcher:
        return opened.dispatcher

    def _may_reach(self, principal: str | None) -> bool:
        return True

    def _submission(self, goal: Any, options: RunOptions, opened: OpenSystem) -> Submission:
        return self._rules.submission_for(goal, options, opened.services)

    def _submit(self, opened: OpenSystem, submission: Submission, options: RunOptions) -> Run:
        deps, is_id_new = options.get("deps"), options.get("run_id") is None
        if (hooks := self._hooks.of(submission.to)).on_submit:
            return _submit_through_hooks()(opened, hooks, submission, deps, is_id_new)
        return opened.dispatcher.submit(submission, deps, is_id_new)

    @overload
    async def run(
        self, goal: Any, *, to: None = None, returns: None = None, **options: Unpack[CommonRunOptions]
    ) -> Outcome[Out]: ...
    @overload
    async def run(
        self,
        goal: Any,
        *,
        to: Definition[Given] | str | None,
        returns: None = None,
        **options: Unpack[CommonRunOptions],
    ) -> Outcome[Given]: ...
    @overload
    async def run(
        self,
        goal: Any,
        *,
        to: Definition | str | None = None,
        returns: TypeForm[Given] | OutputType[Given],
        **options: Unpack[CommonRunOptions],
    ) -> Outcome[Given]: ...
    async def run(self, goal: Any, **options: Unpack[RunOptions]) -> Outcome:
        """Run `goal` until it ends or waits. Cancelling this call cancels the run, unless it was joined by id."""
        opened, run = self._open(), self.start(goal, **options)
        run.ignore_events()
        try:
            return await run
        except asyncio.CancelledError:
            if run.started and not opened.services.closing:
                await asyncio.gather(run.cancel(), return_exceptions=True)
            raise

    @overload
    def start(
        self, goal: Any, *, to: None = None, returns: None = None, **options: Unpack[CommonRunOptions]
    ) -> Run[Out]: ...
    @overload
    def start(
        self,
        goal: Any,
        *,
        to: Definition[Given] | str | None,
        returns: None = None,
        **options: Unpack[CommonRunOptions],
    ) -> Run[Given]: ...
    @overload
    def start(
        self,
        goal: Any,
        *,
        to: Definition | str | None = None,
        returns: TypeForm[Given] | OutputType[Given],
        **options: Unpack[CommonRunOptions],
    ) -> Run[Given]: ...
    def start(self, goal: Any, **options: Unpack[RunOptions]) -> Run:
        """Submit a run and return at once. The same request with a known `run_id` joins that run."""
        opened = self._open()
        submission = self._submission(goal, options, opened)
        if on_loop(opened.services.loop):
            return self._submit(opened, submission, options)
        return self._call(lambda: self._submit(opened, submission, options))

    @checked
    async def resume(self, run_id: str, *, deps: Any = None) -> Outcome[Out]:
        """Go on with an unfinished run, repeating nothing that was recorded. A finished run gives its outcome."""
        return await self.start_resume(run_id, deps=deps)

    @checked
    def start_resume(self, run_id: str, *, deps: Any = None) -> Run[Out]:
        """Like `resume`, but gives the `Run` at once."""
        opened = self._open()
        return self._call(lambda: self._dispatcher(opened).resume(run_id, deps))

    @checked
    async def retry(self, run_id: str, *, deps: Any = None) -> Outcome[Out]:
        """Go on with a failed run from the step that failed. Nothing that had finished is repeated."""
        return await (await self.start_retry(run_id, deps=deps))

    @checked
    async def start_retry(self, run_id: str, *, deps: Any = None) -> Run[Out]:
        """Like `retry`, but gives the `Run` as soon as the retry is in the journal."""
        opened = self._open()
        return await opened.services.bridge(self._dispatcher(opened).retry(run_id, deps))

    @checked
    async def answer(
        self,
        id: str,
        *,
        approve: bool | None = None,
        text: str | None = None,
        by: str | None = None,
        on_behalf_of: str | None = None,
        arguments: dict[str, Any] | None = None,
        key: str | None = None,
        deps: Any = None,
    ) -> Outcome[Out]:
        """Answer one of `outcome.waiting`, and go on with its run.

        `by` says who answered, and `on_behalf_of` whom they claim to speak for. `arguments` replace those of the tool
        call that is approved. A second answer with the same `key`, to any question of the run, is `AlreadyAnswered`.
        """
        run = await self.start_answer(
            id, approve=approve, text=text, by=by, on_behalf_of=on_behalf_of, arguments=arguments, key=key, deps=deps
        )
        return await run

    @checked
    async def start_answer(
        self,
        id: str,
        *,
        approve: bool | None = None,
        text: str | None = None,
        by: str | None = None,
        on_behalf_of: str | None = None,
        arguments: dict[str, Any] | None = None,
        key: str | None = None,
        deps: Any = None,
    ) -> Run[Out]:
        """Like `answer`, but gives the `Run` as soon as the answer is in the journal."""
        opened = self._open()
        answer = Answer(approve=approve, text=text, by=by, on_behalf_of=on_behalf_of, arguments=arguments, key=key)
        return await opened.services.bridge(self._dispatcher(opened).answer(id, answer, deps))

    @checked
    async def signal(self, run_id: str, name: str, data: Any = None, *, key: str | None = None) -> None:
        """Give `data` to the run's `ctx.wait_for(name)`, now or when it next asks. Returns once that is on disk.

        The same signal again with the same `key` does nothing. Another one with that key is a `Conflict`.
        """
        opened, name, data = self._open(), signal_name(name), snapshot(data)
        await opened.services.bridge(self._dispatcher(opened).signal(run_id, name, data, key))

    @checked
    async def steer(self, run_id: str, text: str) -> None:
        """Give the run's owner a message before its next model call."""
        opened = self._open()
        await opened.services.bridge(self._dispatcher(opened).steer(run_id, text))

    @checked
    def watch(
        self, run_id: str, *, after: Count = 0, through_waits: bool = False, every: Pace = 0
    ) -> AsyncIterator[Event]:
        """A run's events after the one whose `seq` is given, wherever the run is. It starts nothing.

        They stop once the run has ended or, unless `through_waits`, once it is waiting. `every` is as for `Run.events`.
        """
        from remit.actors.runs.following import Follower

        opened = self._open()
        follower = Follower(opened.runs, run_id, after, self._whose)
        return events_from(opened.services, run_id, follower.batches(through_waits), every)

    @checked
    async def result(self, run_id: str) -> Outcome[Out]:
        """A run's final outcome, through any waits, wherever the run is. It starts nothing."""
        from remit.actors.runs.following import Follower

        opened = self._open()
        return await opened.services.bridge(Follower(opened.runs, run_id, whose=self._whose).final_outcome())

    async def compact(self, conversation: str, /, **options: Unpack[RunOptions]) -> Outcome:
        """Have each agent's older turns summarised, as a run of the conversation. The output names those agents."""
        options.setdefault("principal", await self.journal.principal_of(conversation))
        opened, options["conversation"] = self._open(), conversation
        submission = self._submission("Compact the history.", options, opened)
        submission = submission.model_copy(update={"compact": True})
        return await self._call(lambda: opened.dispatcher.submit(submission, options.get("deps")))

    @checked
    async def next_owner(self, conversation: str, *, to: Definition | str | None = None) -> str:
        """The actor that this conversation's next message would reach, as its finished turns stand."""
        from remit.actors.runs.histories import ByPlace

        try:
            histories = await self.journal.histories(conversation)
        except NotFound:
            histories = {}
        root, placed = self._rules.definition_for(to), ByPlace(histories, self._open().services)
        if histories and root.members() and not placed.get(root.name):
            # A group that is new to the conversation takes up where its last turn ended.
            placed[root.name] = [outcome.current_owner for _, outcome in await self.journal.turns(conversation)]
        return root.next_owner(placed)

    @checked
    async def cancel(self, run_id: str) -> Outcome:
        """Cancel a run: live, waiting, left by a dead process, or still inside `on_submit`."""
        opened = self._open()
        return await opened.services.bridge(self._cancel(opened, run_id))

    async def _cancel(self, opened: OpenSystem, run_id: str) -> Outcome:
        sent = opened.in_submit_hooks.items()
        unsent = [run for run, each in sent if each.run_id == run_id and self._may_reach(each.principal)]
        # One that was just refused has nothing to cancel.
        stopped = await asyncio.gather(*(run.cancel() for run in unsent), return_exceptions=True)
        try:
            outcome = await self._dispatcher(opened).cancel(run_id)  # Those may be retries of a run that is under way.
        except NotFound:
            if (outcome := next((each for each in stopped if isinstance(each, Outcome)), None)) is None:
                raise
        assert outcome is not None
        return outcome

    @overload
    def run_sync(
        self, goal: Any, *, to: None = None, returns: None = None, **options: Unpack[CommonRunOptions]
    ) -> Outcome[Out]: ...
    @overload
    def run_sync(
        self,
        goal: Any,
        *,
        to: Definition[Given] | str | None,
        returns: None = None,
        **options: Unpack[CommonRunOptions],
    ) -> Outcome[Given]: ...
    @overload
    def run_sync(
        self,
        goal: Any,
        *,
        to: Definition | str | None = None,
        returns: TypeForm[Given] | OutputType[Given],
        **options: Unpack[CommonRunOptions],
    ) -> Outcome[Given]: ...
    def run_sync(self, goal: Any, **options: Unpack[RunOptions]) -> Outcome:
        """Like `run`, but blocks, for code that is not async."""
        self._open(own_thread=True)
        return self.wait(self.run(goal, **options))

    @property
    def journal(self) -> Journal:
        """The stored runs and conversations."""
        from remit.actors.journal.journal import Journal

        opened = self._open()
        return Journal(opened.store, opened)


@cache
def _submit_through_hooks() -> Callable[..., Run]:
    """Few programs need it. It is cached, since an import statement takes a microsecond."""
    from remit.actors.runs.submit_hooks import submit_through_hooks

    return submit_through_hooks
