"""Wakes a run when one of its questions expires."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from time import time


class Alarms:
    """Each run has at most one, its earliest. Whoever is woken sets the next."""

    def __init__(self, loop: asyncio.AbstractEventLoop, wake: Callable[[str], None]) -> None:
        self._loop, self._wake = loop, wake
        self._set: dict[str, tuple[float, asyncio.TimerHandle]] = {}

    def set(self, run_id: str, when: float) -> None:
        if run_id not in self._set or when < self._set[run_id][0]:
            self.cancel(run_id)
            # With the caller's context variables, the timer would keep all of its run in memory.
            timer = self._loop.call_later(max(0.0, when - time()), self._ring, run_id, context=contextvars.Context())
            self._set[run_id] = when, timer

    def _ring(self, run_id: str) -> None:
        del self._set[run_id]
        self._wake(run_id)

    def cancel(self, run_id: str) -> None:
        if run_id in self._set:
            self._set.pop(run_id)[1].cancel()

    def cancel_all(self) -> None:
        for run_id in list(self._set):
            self.cancel(run_id)
