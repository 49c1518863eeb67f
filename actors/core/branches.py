"""Concurrent branches of one task. The order in which they finish is journaled, so a race replays as it ran."""

from __future__ import annotations

import asyncio
import inspect
from collections import OrderedDict
from collections.abc import Awaitable, Iterable
from typing import TYPE_CHECKING, Any, Self

from remit.actors.core.exceptions import Suspended
from remit.actors.core.scope import SCOPE, Scope

if TYPE_CHECKING:
    from remit.actors.core.task import Task

# A cut branch replays its recorded steps and stops. This bounds the wait for one that blocks on something else.
_REPLAY_SECONDS = 2.0


class Branch(Scope):
    """One finished branch: its `key`, and its `result()`."""

    error: BaseException | None = None
    value: Any = None
    runner: asyncio.Task[None]

    def __init__(self, path: str, cut: bool, index: int, key: Any) -> None:
        Scope.__init__(self, path, cut)
        self.index, self.key = index, key

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Branches:
    """`async with ctx.branches() as branches`: `start` work, take each `next` as it finishes.

    Leaving the block cancels what still runs. When all that is left waits for a person, the task waits.
    """

    def __init__(self, task: Task, scope: Scope, limit: int | None = None) -> None:
        self._task, self._scope = task, scope
        self._slots = asyncio.Semaphore(limit) if limit else None
        self._running: dict[int, Branch] = {}
        self._finished: OrderedDict[int, Branch] = OrderedDict()
        self._waiting: dict[int, Branch] = {}
        self._started = self._taken = self._failed = 0
        self._wakeup: asyncio.Future[None] | None = None
        recorded = task.run.past.get(("cut", scope.path))
        self._was_cut = frozenset(recorded.value) if recorded else None
        if self._was_cut:
            task.cut_branches = task.cut_branches or set()
            task.cut_branches.update(f"{scope.path}.{index + 1}" for index in self._was_cut)

    def __len__(self) -> int:
        """How many branches have been started and not yet taken."""
        return self._started - self._taken

    def start(self, work: Awaitable[Any], key: Any = None) -> None:
        """Run `work` as a branch. `key` comes back with it; by default it is the branch's number, from 0."""
        index, self._started = self._started, self._started + 1
        cut = self._scope.cut or (self._was_cut is not None and index in self._was_cut)
        branch = self._running[index] = Branch(self._scope.next_step(), cut, index, index if key is None else key)
        branch.runner = asyncio.Task(self._run(branch, work), loop=self._task.run.runtime.loop)

    async def _run(self, branch: Branch, work: Awaitable[Any]) -> None:
        SCOPE.set(branch)
        try:
            if self._slots is None:
                branch.value = await work
            else:
                async with self._slots:
                    if self._failed and self._fail_fast and not self._task.run.past:
                        # It waits to be cancelled with the rest, so that a replay does not start it either.
                        await asyncio.Event().wait()
                    branch.value = await work
        except BaseException as error:
            branch.error = error
            self._failed += isinstance(error, Exception)
            if inspect.iscoroutine(work):
                work.close()
        del self._running[branch.index], branch.runner
        (self._waiting if isinstance(branch.error, Suspended) else self._finished)[branch.index] = branch
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    _fail_fast = False

    async def _change(self) -> None:
        self._wakeup = self._task.run.runtime.loop.create_future()
        await self._wakeup

    async def next(self) -> Branch:
        """The next branch to finish."""
        if not len(self):
            raise LookupError("no branch is left. Check `len(branches)` first.")
        return await self._take(lambda: next(iter(self._finished), None))  # type: ignore[return-value]

    async def _take(self, choose: Any) -> Branch | None:
        """The finished branch that `choose` names, now or on record. `None` if all have finished and it names none."""
        run, step = self._task.run, f"{self._scope.path}.n{self._taken}"
        recorded = run.past.get(("order", step))
        while (index := recorded.value if recorded else choose()) not in self._finished:
            if self._running:
                await self._change()
            elif self._waiting:
                raise Suspended
            elif recorded:
                run.diverged(f"branch {index} of step {self._scope.path} had finished, and now does not exist")
                raise asyncio.CancelledError
            else:
                return None
        if not recorded:
            if self._scope.cut or self._task.cut or run.abandoned:
                raise asyncio.CancelledError
            run.write("order", step, self._task.actor.name, index)
        self._taken += 1
        return self._finished.pop(index)

    async def gather(self, work: Iterable[Awaitable[Any]]) -> list[Any]:
        """All results in the order given. The first failure is raised; only then does order need a record."""
        self._fail_fast = True
        for awaitable in work:
            self.start(awaitable)

        def first_failed() -> int | None:
            failed = (index for index, branch in self._finished.items() if isinstance(branch.error, Exception))
            return next(failed) if self._failed else None

        if (failed := await self._take(first_failed)) is not None:
            failed.result()
        return [self._finished[index].result() for index in range(self._started)]

    async def __aenter__(self) -> Self:
        # It may have been asked for outside the branch that now runs it.
        self._scope.cut |= SCOPE.get().cut
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if isinstance(error, Suspended):
                while self._running:
                    await self._change()
                waiting = [branch.error for _, branch in sorted(self._waiting.items())]
                error.questions += tuple(q for wait in waiting if isinstance(wait, Suspended) for q in wait.questions)
                return
            if self._running and self._was_cut is not None and not isinstance(error, asyncio.CancelledError):
                await asyncio.wait([branch.runner for branch in self._running.values()], timeout=_REPLAY_SECONDS)
        finally:
            if self._running or (self._waiting and not isinstance(error, Suspended)):
                await self._cancel()

    async def _cancel(self) -> None:
        run = self._task.run
        if not run.abandoned:
            run.once("cut", self._scope.path, self._task.actor.name, [*self._running, *self._waiting])
        for branch in self._running.values():
            branch.cut = True
            # A runner that has not begun would never reach its clean-up, so the cancellation queues behind it.
            run.runtime.loop.call_soon(run.runtime.cancel, branch.runner)
        interrupted = False
        while self._running:
            try:
                await self._change()
            except asyncio.CancelledError:
                interrupted = True
        if interrupted:
            raise asyncio.CancelledError
