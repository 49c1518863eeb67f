"""Concurrent branches of one task. The order in which they finish is recorded, so a race replays as it ran."""

from __future__ import annotations

import asyncio
import inspect
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

from remit.actors.core.scope import SCOPE, Scope, Wait
from remit.actors.core.slots import Slot, Slots
from remit.actors.core.state_log import OPEN, TRUNK, StateLog
from remit.actors.core.waiting import wait_to_be_cancelled
from remit.actors.journal.garbage import MANY, USUAL, WORKING, space_collections
from remit.actors.journal.records import BRANCHES, CAVEAT, FINISHING_ORDER, BranchesCancelled, BranchTaken, CaveatNoted
from remit.protocol.lifecycle import DROPPED

# A branch that was cancelled replays its recorded steps and stops. This bounds the wait for one that blocks instead.
_REPLAY_SECONDS = 2.0


class Branch(Scope):
    """One finished branch: its `key`, and its `result()`."""

    __slots__ = ("error", "index", "is_gathered", "key", "value")

    def __init__(self, owner: Scope, path: str, index: int, key: Any, is_gathered: bool) -> None:
        Scope.__init__(self, owner.run, path, owner.actor_name, owner)
        self.index, self.key, self.is_gathered = index, key, is_gathered
        self.error: BaseException | None = None
        self.value: Any = None

    def is_past(self, ahead: int = 0) -> bool:
        """A branch's end has no record. It had ended if it was taken, or if the code that gathered it went on."""
        if super().is_past(ahead) or self.run.log.was_taken(self.path):
            return True
        return self.is_gathered and self.above is not None and self.above.is_past()

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Branches:
    """Parallel work whose results are taken as they come.

    `async with ctx.branches() as branches`: `start` work, take each `next` as it finishes.

    Leaving the block cancels what still runs. When all that is left waits for a person, the task waits.
    """

    def __init__(self, owner: Scope, path: str, limit: int | None = None) -> None:
        self._owner, self._path, self._log = owner, path, owner.run.log
        self._slots = Slots(limit) if limit else None
        self._running: dict[int, Branch] = {}
        self._finished: OrderedDict[int, Branch] = OrderedDict()
        self._started = self._taken = self._failed = 0
        self._fail_fast = False
        self._wait: Wait | None = None
        self._step = self._log.step(BRANCHES, path, owner.actor_name)
        cancelled = self._step.last(BranchesCancelled)
        self._cancelled_before = frozenset(cancelled.indexes if cancelled else ())

    def __len__(self) -> int:
        """How many branches have been started and not yet taken."""
        return self._started - self._taken

    @property
    def is_retracing(self) -> bool:
        """Whether the record says which branch `next` gives."""
        return self._log.recorded(f"{self._path}.n{self._taken}") is not None

    def has_room(self, limit: int) -> bool:
        """Whether to start another, with at most `limit` not yet taken. A replay starts those that were started."""
        log, path = self._log, f"{self._path}.{self._started + 1}"
        if log.highest_number(self._path) > self._started or log.was_taken(path):
            return True
        return self._started in self._cancelled_before or (len(self) < limit and not self.is_retracing)

    def start(self, work: Awaitable[Any], key: Any = None) -> None:
        """Run `work` as a branch. `key` comes back with it; by default it is the branch's number, from 0."""
        index, owner = self._started, self._owner
        self._started += 1
        branch = Branch(owner, f"{self._path}.{self._started}", index, index if key is None else key, self._fail_fast)
        if index in self._cancelled_before:
            branch.replay_only = branch.ended_before = True
        elif owner.ended_before:
            branch.ended_before = True
        self._running[index] = branch
        if len(self._running) == MANY:
            space_collections(id(self), WORKING)
        owner.count_branch(1)
        branch.runner = asyncio.Task(self._run(branch, work), loop=owner.run.services.loop, name=branch.path)

    async def _run(self, branch: Branch, work: Awaitable[Any]) -> None:
        SCOPE.set(branch)
        try:
            if self._slots is not None:
                await self._take_slot(branch, self._slots)
            branch.value = await work
        except BaseException as error:
            branch.error = error
            self._failed += isinstance(error, Exception)
            if inspect.iscoroutine(work):
                work.close()
        if self._log.is_replay:
            branch.refuse_if_left_out()
        self._finished[branch.index] = self._running.pop(branch.index)
        if not self._running and self._started >= MANY:
            space_collections(id(self), USUAL)
        # The owner is woken first, so that it never looks as if only waiting branches were left to it.
        if self._wait is not None:
            self._wait.end()
            self._wait = None
        branch.runner = None
        branch.never_wait_again()
        self._owner.count_branch(-1)
        if branch.slot is not None:
            branch.slot.give_back()

    async def _take_slot(self, branch: Branch, slots: Slots) -> None:
        await slots.take()
        branch.slot = Slot(slots, is_held=True)
        if self._failed and self._fail_fast and not self._log.has_steps_under(branch.path):
            # Another has failed, so this one is not started. It waits to be cancelled with the rest.
            await asyncio.Event().wait()

    def _refuse_if_fewer(self) -> None:
        """Call when no more branches will be started."""
        if self._log.is_replay and (left_out := self._log.left_out(self._path, self._started)):
            self._owner.run.abort(self._log.refusal(left_out))

    def _until_one_finishes(self) -> Awaitable[None]:
        self._wait = Wait(self._owner)
        return self._wait.until_ended()

    async def next(self) -> Branch:
        """The next branch to finish."""
        if not len(self):
            raise LookupError("no branch is left. Check `len(branches)` first.")
        branch = await self._take(lambda: next(iter(self._finished), None))
        assert branch is not None
        return branch

    async def _take(self, choose: Callable[[], int | None]) -> Branch | None:
        """The finished branch that `choose` names, now or on record. `None` if all have finished and it names none."""
        owner = self._owner
        step = self._log.step(FINISHING_ORDER, f"{self._path}.n{self._taken}", owner.actor_name)
        recorded = step.last(BranchTaken)
        while (index := recorded.index if recorded else choose()) is None or index not in self._finished:
            if self._running:
                await self._until_one_finishes()
            elif recorded:
                self._log.refuse(f"branch {index} of step {self._path} had finished, and now does not exist")
            else:
                break
        if self._cancelled_before and not recorded:
            await wait_to_be_cancelled(owner)
        if index is None:
            return None
        if not recorded:
            if owner.only_replays() or owner.run.phase is DROPPED:
                raise asyncio.CancelledError
            step.write(BranchTaken, index)
        self._taken += 1
        return self._finished.pop(index)

    async def gather(self, work: Iterable[Awaitable[Any]]) -> list[Any]:
        """All results in the order given. The first failure is raised; only then does order need a record."""
        self._fail_fast = True
        for awaitable in work:
            self.start(awaitable)
        self._refuse_if_fewer()
        if (failed := await self._take(self._first_failed)) is not None:
            failed.result()
            if self._owner.only_replays():
                raise asyncio.CancelledError
            self._log.refuse(f"branch {failed.index} of step {self._path} was taken first, and all are now gathered")
        return [self._finished[index].result() for index in range(self._started)]

    def _first_failed(self) -> int | None:
        if not self._failed:
            return None
        return next(index for index, branch in self._finished.items() if isinstance(branch.error, Exception))

    async def __aenter__(self) -> Self:
        if not self._started:
            self._owner = SCOPE.get()  # It may have been made outside the branch that now runs it.
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        is_cancelled = isinstance(error, asyncio.CancelledError) or self._owner.only_replays()
        try:
            if self._running and self._cancelled_before and not isinstance(error, asyncio.CancelledError):
                await asyncio.wait(
                    [each.runner for each in self._running.values() if each.runner], timeout=_REPLAY_SECONDS
                )
        finally:
            try:
                if self._running:
                    await self._cancel()
            finally:
                if OPEN in self._owner.run.histories:
                    self._join_state(has_failed=error is not None)
        if not is_cancelled:
            self._refuse_if_fewer()

    def _join_state(self, has_failed: bool) -> None:
        """A failure undoes nothing. Else what was not taken, such as the loser of a race, leaves nothing behind."""
        owner = self._owner
        if owner.run.phase is DROPPED:
            return
        left_out = [] if has_failed or self._fail_fast else list(self._finished)
        if contested := StateLog.of(owner.run).join(self._path, left_out, branches_round(owner)[0]):
            text = (
                f"parallel branches or tool calls wrote different values to ctx.state{contested}, and only the last "
                "one's was kept. Give each a key of its own, or use tool(serial=True)"
            )
            self._log.step(CAVEAT, f"{self._path}.c", owner.actor_name).once(CaveatNoted, text)

    async def _cancel(self) -> None:
        run = self._owner.run
        if run.phase is not DROPPED:
            self._step.once(BranchesCancelled, list(self._running))
        for branch in self._running.values():
            branch.replay_only = True
            branch.never_wait_again()
            assert branch.runner is not None
            # A runner that has not begun would never reach its clean-up, so the cancellation queues behind it.
            run.services.loop.call_soon(run.services.cancel, branch.runner)
        was_cancelled = False
        while self._running:
            try:
                await self._until_one_finishes()
            except asyncio.CancelledError:
                was_cancelled = True
        if was_cancelled:
            raise asyncio.CancelledError


def branches_round(scope: Scope | None) -> list[str]:
    """The paths of the branches that it lies in, from the inside out, and then `TRUNK`."""
    paths = []
    while scope is not None:
        if isinstance(scope, Branch):
            paths.append(scope.path)
        scope = scope.above
    return [*paths, TRUNK]
