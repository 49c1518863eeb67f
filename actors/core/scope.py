"""Scopes: the tasks, branches and effects of a run, as a tree.

Each scope numbers its own steps, so that ids do not depend on timing. Each also knows whether it is waiting, which is
when all that it has under way waits for a person. When the root is waiting, the run can park.
"""

from __future__ import annotations

import asyncio
from contextvars import ContextVar

from remit.actors.core.hooks import HookChain
from remit.actors.core.run_state import RunState
from remit.actors.core.slots import Slot
from remit.actors.core.thread_pool import Place
from remit.actors.journal.records import BranchesCancelled
from remit.protocol.lifecycle import DROPPED, WORKING


class Scope:
    __slots__ = (
        "_branches",
        "_calls",
        "_stalled",
        "above",
        "actor_name",
        "count",
        "ended_before",
        "hooks",
        "in_effect",
        "is_waiting",
        "path",
        "replay_only",
        "run",
        "runner",
        "slot",
    )

    def __init__(self, run: RunState, path: str, actor_name: str, above: Scope | None) -> None:
        self.run, self.above = run, above
        self.path, self.actor_name = path, actor_name
        self.hooks: HookChain = run.hooks if above is None else above.hooks
        self.count = 0
        """How many steps it has numbered."""
        self.replay_only = False
        """It was cancelled, now or when it was recorded. It may replay recorded steps, and starts none."""
        self.ended_before = False
        """An earlier attempt recorded its end, so it has nothing new to add."""
        self.in_effect: bool = above is not None and above.in_effect
        """It is an effect, or lies under one."""
        self.is_waiting = False
        self.slot: Slot | None = None
        self.runner: asyncio.Task[None] | None = None
        """The asyncio task in which its code runs, if it has one of its own."""
        # What it has under way: calls that its code awaits, and branches. `_stalled` of these wait for a person.
        self._calls = self._branches = self._stalled = 0

    def next_step(self) -> str:
        self.count += 1
        return f"{self.path}.{self.count}"

    def numbered_with(self, id: str) -> int:
        """How many steps the scope that gave out `id` has numbered. That is this one or, in a branch, one above it."""
        return self.count if self.above is None or id.startswith(f"{self.path}.") else self.above.numbered_with(id)

    def only_replays(self) -> bool:
        return self.replay_only or (self.above is not None and self.above.only_replays())

    def is_being_cancelled(self) -> bool:
        """Ask in its code. If not, a `CancelledError` came from something that it awaited, and is a plain error."""
        runner = asyncio.current_task()
        return self.only_replays() or self.run.phase is DROPPED or bool(runner and runner.cancelling())

    @property
    def has_timed_out(self) -> bool:
        return False

    @property
    def stops_its_own_work(self) -> bool:
        """Whether its code, when it is cancelled, stops what its steps began outside, or says that it could not."""
        return False

    def reserved_place(self) -> Place | None:
        """The place on a thread that was taken for its code, if any. It is given only once."""
        return None

    @property
    def reads_the_world(self) -> bool:
        """Whether its code is an effect's own. If that is entered again, it need not ask for the same steps."""
        return self.above is not None and self.above.reads_the_world

    def refuse_if_left_out(self) -> None:
        """Call when its code has ended. A replay that ends early would pass over steps, such as a denied question."""
        if not self.only_replays() and (left_out := self.run.log.left_out(self.path, self.count)):
            self.run.abort(self.run.log.refusal(left_out))

    def is_past(self, ahead: int = 0) -> bool:
        """Whether an earlier attempt got beyond the place that its code has reached, or one so many steps `ahead`."""
        log, count = self.run.log, self.count + ahead
        if self.ended_before or log.goes_past(self.path, count):
            return True
        return (step := log.recorded(f"{self.path}.{count}")) is not None and step.last(BranchesCancelled) is not None

    def may_start(self) -> bool:
        """Whether a new step can start now. If not, await `wait_to_start` first."""
        return False if self.ended_before or self.only_replays() else self.run.phase is WORKING

    def prepare_for_steps(self) -> None:
        """Its code is about to start a step, or branches that may."""

    def begin_call(self) -> None:
        """Its code now awaits a contract, an effect or a `Wait`."""
        self._calls += 1
        if self._stalled:
            self._review()

    def end_call(self) -> None:
        self._calls -= 1
        if self._stalled:
            self._review()

    def count_branch(self, change: int) -> None:
        self._branches += change
        if self._stalled:
            self._review()

    def count_stalled(self, change: int) -> None:
        self._stalled += change
        self._review()

    def never_wait_again(self) -> None:
        """It is ending or being cancelled, so it counts as working from now on."""
        self._branches += 1
        if self._stalled:
            self._review()

    def _review(self) -> None:
        # With no call under way, its own code is working. With some, its code is taken to be awaiting them.
        is_waiting = self._stalled >= max(1, self._calls) + self._branches
        if is_waiting == self.is_waiting:
            return
        self.is_waiting = is_waiting
        self.on_waiting_changed()
        if self.above is None:
            self.run.call_driver()
        else:
            self.above.count_stalled(1 if is_waiting else -1)

    def on_waiting_changed(self) -> None:
        if self.is_waiting and self.slot is not None:
            self.slot.give_back()

    async def retake_slots(self) -> None:
        """Before its code goes on after a wait. The outermost comes first, as for new work, or two could deadlock."""
        slots, scope = [], self.above
        while scope is not None:
            slots.append(scope.slot)
            scope = scope.above
        for slot in [*reversed(slots), self.slot]:
            if slot is not None:
                await slot.take()


class Wait:
    """A pause in a scope's code. Until `end`, that code counts as waiting."""

    __slots__ = ("_future", "_scope")

    def __init__(self, scope: Scope) -> None:
        self._scope: Scope | None = scope
        self._future = scope.run.services.loop.create_future()

    async def until_ended(self) -> None:
        if (scope := self._scope) is None:
            return
        scope.begin_call()
        scope.count_stalled(1)
        try:
            await self._future
        except asyncio.CancelledError:
            self.end()
            await scope.run.on_cancelled_wait()
            raise
        finally:
            self.end()

    def end(self) -> None:
        """The scope counts as working from here, and not from when it wakes, so that its run cannot park in between."""
        if (scope := self._scope) is not None:
            self._scope = None
            scope.count_stalled(-1)
            scope.end_call()
            if not self._future.done():
                self._future.set_result(None)


SCOPE: ContextVar[Scope] = ContextVar("remit_scope")
"""The scope whose code is running."""


class numbered_apart(Scope):
    """A `with` block for code that a replay may skip. Its steps are numbered under `id`, so that they move no other."""

    __slots__ = ("_token",)
    above: Scope

    def __init__(self, id: str) -> None:
        caller = SCOPE.get()
        Scope.__init__(self, caller.run, id, caller.actor_name, caller)

    def __enter__(self) -> None:
        self._token = SCOPE.set(self)
        self.above.begin_call()

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        self.never_wait_again()
        self.above.end_call()
        SCOPE.reset(self._token)
        del self._token  # It holds the variables of the code round the block.
