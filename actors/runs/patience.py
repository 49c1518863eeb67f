"""Pauses between tries at a log that another node holds."""

import asyncio
import random
from time import time

from remit.actors.journal.store import Held
from remit.protocol.errors import Busy


class Patience:
    """The pauses grow, and are random so that two nodes that want each other's logs do not keep meeting."""

    def __init__(self, seconds: float) -> None:
        self._now, self._pause = asyncio.get_running_loop().time, 0.002
        self._seconds, self._deadline = seconds, self._now() + seconds

    def renew(self) -> None:
        self._deadline = self._now() + self._seconds

    @property
    def until(self) -> float:
        """When it runs out, in seconds since the epoch."""
        return time() + self._deadline - self._now()

    async def pause(self, held: Held) -> None:
        if self._now() > self._deadline:
            raise Busy(
                f"the process that holds {held.shelf} {held.id!r} has taken no request for {self._seconds:g} seconds. "
                "Check whether it is frozen, and try again. If it froze while it took this one, that may yet be done."
            )
        self._pause = min(2 * self._pause, 0.25)
        await asyncio.sleep(random.uniform(0, self._pause))
