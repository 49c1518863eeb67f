"""A run's own clock, on which deadlines are set. It stands still while the run is parked or its process is dead."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from math import inf

from remit.actors.journal.records import Parked, Record, Resumed

Alarm = Callable[[], None]


class RunClock:
    __slots__ = ("_alarms", "_loop", "_paused_at", "_zero")

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self._loop, self._zero, self._paused_at = loop, loop.time() - seconds, 0.0
        self._alarms: dict[Alarm, tuple[float, asyncio.TimerHandle]] | None = None

    def now(self) -> float:
        """Seconds of work so far."""
        return self._loop.time() - self._zero

    def set_alarm(self, due: float, alarm: Alarm) -> None:
        if self._alarms is None:
            self._alarms = {}
        self._alarms[alarm] = due, self._loop.call_at(self._zero + due, alarm, context=contextvars.Context())

    def cancel_alarm(self, alarm: Alarm) -> None:
        if self._alarms is not None:
            self._alarms.pop(alarm)[1].cancel()

    def pause(self) -> None:
        self._paused_at = self.now()
        for _, timer in (self._alarms or {}).values():
            timer.cancel()

    def resume(self) -> None:
        self._zero = self._loop.time() - self._paused_at
        for alarm, (due, _) in list((self._alarms or {}).items()):
            self.set_alarm(due, alarm)


def seconds_worked(records: Iterable[Record]) -> float:
    """The time between the handlers' own records, less the gaps before a resume and after a parking."""
    seconds, last = 0.0, inf
    for record in records:
        if not record.from_outside:
            kind, time = type(record), record.time
            if time > last and kind is not Resumed:
                seconds += time - last
            last = inf if kind is Parked else time
    return seconds
