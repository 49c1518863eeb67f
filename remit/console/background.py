"""A conversation's background work: which of its runs has something for the person."""

import asyncio
from time import monotonic

from remit.actors.journal.new_ids import work_reported_by
from remit.actors.journal.store import LogEntry
from remit.console.answers import for_a_person
from remit.console.session import Session

_PATIENCE, _QUICK_LOOK, _IDLE_LOOK = 1.0, 0.02, 0.5


def is_report(run_id: str) -> bool:
    """Whether this is the turn in which the outcome of background work reaches its conversation."""
    return work_reported_by(run_id) is not None


class Background:
    """`session.shown` has the runs that need no more attention, and the questions that were left open."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._awaited: set[tuple[str, str, float]] = set()
        self.is_expected = False

    async def is_spawned(self, run_id: str) -> bool:
        return (await self._session.system.journal.submission(run_id)).origin is not None

    async def news(self, *, questions: bool = True) -> str | None:
        """The oldest run with a report to show or a question to ask. Work that has just moved gets a moment to rest."""
        deadline = monotonic() + _PATIENCE
        while True:
            entries = await self._entries()
            for entry in entries:
                if await self._has_news(entry, questions):
                    return entry.id
            moving = {(each.id, each.status, each.updated) for each in entries if each.status != "waiting"}
            if not questions or moving <= self._awaited or monotonic() > deadline:
                self._awaited |= moving if questions else set()
                self.is_expected = bool(entries)
                return None
            await asyncio.sleep(_QUICK_LOOK)

    async def arrival(self) -> None:
        """Return once there is news."""
        while True:
            await asyncio.sleep(_IDLE_LOOK)
            if await self.news():
                return

    async def unshown(self) -> list[str]:
        """The work and the reports whose end has not been shown."""
        return [entry.id for entry in await self._entries()]

    async def _entries(self) -> list[LogEntry]:
        """Oldest first. Work that has ended stays until its report has come."""
        session = self._session
        entries = await session.system.journal.runs(conversation=session.conversation)
        reported = {work_reported_by(entry.id) for entry in entries}
        session.shown |= {entry.id for entry in entries if entry.id in reported and not entry.is_unfinished}
        for entry in entries:
            if not (entry.id in session.shown or is_report(entry.id) or entry.id in session.spawned):
                (session.spawned if await self.is_spawned(entry.id) else session.shown).add(entry.id)
        return [entry for entry in reversed(entries) if entry.id not in session.shown]

    async def _has_news(self, entry: LogEntry, questions: bool) -> bool:
        if entry.status != "waiting":
            return is_report(entry.id) and entry.status != "queued"
        outcome = await self._session.system.journal.outcome(entry.id) if questions else None
        return outcome is not None and any(each.id not in self._session.shown for each in for_a_person(outcome))
