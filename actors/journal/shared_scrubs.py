"""Scrubs take turns, since each holds up commits, and the statements of one may keep another's rows alive."""

import asyncio
from collections.abc import Awaitable, Callable

from remit.protocol.errors import JournalError


class SharedScrubs:
    """Callers that wait together share one scrub, and its failure. If its caller is cancelled, the next takes over."""

    def __init__(self, scrub: Callable[[], Awaitable[None]]) -> None:
        self._scrub, self._one_at_a_time = scrub, asyncio.Lock()
        self._asked = self._served = 0
        self._error: JournalError | None = None

    async def join(self) -> None:
        """Return after a scrub that began after this call. An earlier one may have missed what was just erased."""
        number = self._asked = self._asked + 1
        async with self._one_at_a_time:
            if number > self._served:
                asked, self._error = self._asked, None
                try:
                    await self._scrub()
                except JournalError as error:
                    self._error = error
                self._served = asked
            if self._error is not None:
                raise self._error
