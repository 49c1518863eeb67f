"""Limits the calls in flight to one model endpoint. Runs take turns, and all pause when it is overloaded."""

import asyncio
import sys
from collections import OrderedDict, deque

MIN_WINDOW = 4
_LONG_PAUSE = 2.0


class Limiter:
    """`window` is how many calls may be in flight. Overload halves it, and each finished call widens it by one.

    Callers queue only while `active >= window`. A pause is a window of zero.
    """

    __slots__ = ("_cap", "_queues", "_timer", "active", "paused_until", "window")

    def __init__(self, max_calls: int | None) -> None:
        self.window = self._cap = max_calls or sys.maxsize
        self.active = 0
        self.paused_until = 0.0
        self._queues: OrderedDict[str, deque[asyncio.Future[bool]]] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def enter(self) -> bool:
        """Take a place if one is free."""
        if self.active >= self.window:
            return False
        self.active += 1
        return True

    async def wait(self, run_id: str) -> bool:
        """Queue for a place. Runs take turns, so a wide fan-out cannot starve a single call.

        False, with no place, if the outlook has changed so much that the caller should think again.
        """
        place: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(run_id, deque()).append(place)
        try:
            return await place
        except asyncio.CancelledError:
            if not place.cancelled() and place.result():
                self.leave()
            raise

    def leave(self) -> None:
        self.active -= 1
        if self.window < self._cap and self.window:
            self.window = self.window + 1 if self.active or self._queues else self._cap
        if self._queues:
            self._admit()

    def pause(self, seconds: float) -> None:
        """Start no call for this long, then resume at half the load that was refused."""
        loop = asyncio.get_running_loop()
        if loop.time() + seconds > max(self.paused_until, loop.time()) + _LONG_PAUSE:
            self._send_back()
        self.paused_until = max(self.paused_until, loop.time() + seconds)
        if self._timer is None:
            self.window = 0
            self._timer = loop.call_at(self.paused_until, self._resume, self.paused_until, self.active // 2)

    def lift(self) -> None:
        """End any pause, since the model that caused it is down. Other models of the endpoint may be well."""
        self.close()
        self._timer, self.paused_until, self.window = None, 0.0, self._cap
        self._send_back()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _send_back(self) -> None:
        queues, self._queues = self._queues, OrderedDict()
        for queue in queues.values():
            for place in queue:
                if not place.cancelled():
                    place.set_result(False)

    def _resume(self, due: float, window: int) -> None:
        if self.paused_until > due:
            self._timer = asyncio.get_running_loop().call_at(self.paused_until, self._resume, self.paused_until, window)
            return
        self._timer = None
        self.window = min(self._cap, max(MIN_WINDOW, window)) if self.active or self._queues else self._cap
        self._admit()

    def _admit(self) -> None:
        while self._queues and self.active < self.window:
            run_id, queue = self._queues.popitem(last=False)
            place = queue.popleft()
            if queue:
                self._queues[run_id] = queue
            if not place.cancelled():
                self.active += 1
                place.set_result(True)
