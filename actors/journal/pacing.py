"""Keeps the event loop responsive while very many runs are live.

asyncio runs all that is ready before it looks at a socket or a timer again. So when thousands of runs become ready
together, as after one commit, they go on a few at a time.
"""

import asyncio
import gc
from collections import deque
from collections.abc import Sequence

CROWD = 256
_SLICE = 16
# A full garbage collection stops the loop while it walks every live run. This many young ones come between two.
_USUAL_SPACING, _CROWDED_SPACING = 10, 500
_crowded: set["Pacer"] = set()


class Pacer:
    """A queue of futures, of which each turn of the loop resolves a few."""

    engaged = False
    """Whether a run should `await turn()` before it goes on."""
    _releasing = False

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: deque[asyncio.Future[None]] = deque()

    def turn(self) -> asyncio.Future[None]:
        self._waiting.append(future := self._loop.create_future())
        self._keep_releasing()
        return future

    def wake(self, futures: Sequence[asyncio.Future[None]]) -> None:
        """Resolve them now, unless they are a crowd or would overtake one."""
        if self._waiting or len(futures) >= CROWD:
            self._waiting += futures
            self._keep_releasing()
        else:
            _resolve(futures)

    def _keep_releasing(self) -> None:
        if not self._releasing:
            self._releasing = True
            self._loop.call_soon(self._release)

    def count(self, live_runs: int) -> None:
        """Engage from a crowd of runs on, until half as many are left."""
        if live_runs == CROWD:
            self.engaged = True
            _crowded.add(self)
            _space_collections(_USUAL_SPACING, _CROWDED_SPACING)
        elif live_runs == CROWD // 2 and self in _crowded:
            _crowded.remove(self)
            self._keep_releasing()
            if not _crowded:
                _space_collections(_CROWDED_SPACING, _USUAL_SPACING)

    def _release(self) -> None:
        # It ends a turn after the last were woken, so that no newcomer overtakes them.
        if not self._waiting:
            self._releasing, self.engaged = False, self in _crowded
            return
        _resolve([self._waiting.popleft() for _ in range(min(_SLICE, len(self._waiting)))])
        self._loop.call_soon(self._release)


def _resolve(futures: Sequence[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _space_collections(before: int, after: int) -> None:
    """A program that has set a threshold of its own keeps it."""
    young, middle, full = gc.get_threshold()
    if full == before:
        gc.set_threshold(young, middle, after)
