"""Where work is done. The default is all in this process; a cluster plugs in here."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from remit.actors.core.definition import Definition

if TYPE_CHECKING:
    from remit.actors.runs.driver import RunDriver
    from remit.actors.runs.local import LocalRuns


class Placement:
    works_here = True
    """Whether a process that claims a run also works on it. If not, requests are recorded untried."""

    def stand_in(self, definition: Definition) -> Definition:
        """What runs in this process for a definition."""
        return definition

    def shape_of(self, definition: Definition) -> dict[str, Any]:
        """What must stay the same about a definition for an unfinished run to be resumed."""
        return definition.shape()

    async def before_work(self, driver: RunDriver) -> None:
        """Unless `works_here`, this is awaited before a run's handlers start. It raises if they are not to, here."""

    def before_parking(self, driver: RunDriver) -> None:
        """The run is about to be recorded as waiting."""

    async def wake(self, runs: LocalRuns, run_id: str) -> None:
        """Have a run that waits looked at again, with nobody to hear its outcome."""
        await runs.resume(run_id)

    async def open(self) -> None:
        """The store is open and the actors are up."""

    def before_closing(self, drain: float) -> Awaitable[object] | None:
        """What must be done before new calls are refused, if anything."""
        return None

    async def drain(self, seconds: float) -> float:
        """Take no more work. Gives the seconds that live runs are still to be given."""
        return seconds
