"""Limits on how many tasks or branches work at once. One that waits for a person gives its slot back meanwhile."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable


class Slots:
    """Like a semaphore. `on_free` is called when a slot is free and nobody waits in `take`."""

    def __init__(self, count: int, on_free: Callable[[], None] | None = None) -> None:
        self._free, self._on_free = count, on_free
        self._waiters: deque[asyncio.Future[None]] = deque()

    def try_take(self) -> bool:
        if not self._free:
            return False
        self._free -= 1
        return True

    async def take(self) -> None:
        if self.try_take():
            return
        self._waiters.append(handed_over := asyncio.get_running_loop().create_future())
        try:
            await handed_over
        except asyncio.CancelledError:
            if not handed_over.cancelled():
                self.give_back()
            raise

    def give_back(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)
                return
        self._free += 1
        if self._on_free is not None:
            self._on_free()


class Slot:
    """One task's or branch's hold on one of the `Slots`."""

    __slots__ = ("_is_held", "_slots", "_taking")

    def __init__(self, slots: Slots, is_held: bool) -> None:
        self._slots, self._is_held = slots, is_held
        self._taking: asyncio.Lock | None = None

    async def take(self) -> None:
        if self._is_held:
            return
        # Several branches below the holder may be woken together, and it needs only one slot.
        self._taking = self._taking or asyncio.Lock()
        async with self._taking:
            if not self._is_held:
                await self._slots.take()
                self._is_held = True

    def give_back(self) -> None:
        if self._is_held:
            self._is_held = False
            self._slots.give_back()
