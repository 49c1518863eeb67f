"""What pinned actors need of the cluster that carries their contracts."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Literal

from remit.actors.journal.summary import RunSummary
from remit.actors.runs.handle import Run
from remit.protocol.messages import Submission

RequestKind = Literal["submit", "resume", "answer", "steer", "cancel", "room"]


class FollowedRun(Run):
    """The handle on a run elsewhere, whose whole log is read."""

    summary: RunSummary | None = None


class Pools(ABC):
    """A task finds it with `ctx.find(Pools)`."""

    lease: float
    pinned_actors: frozenset[str]
    awaited_room: dict[tuple[str, str], asyncio.Future[Any]]
    """The calls here that wait for room in another run's budget, by their run's id and that of their `RoomAsked`."""

    @abstractmethod
    def follow(self, run_id: str, what: RequestKind, value: Submission | None) -> FollowedRun:
        """Send a request, and follow the run until it ends or waits."""

    @abstractmethod
    async def request(self, run_id: str, what: RequestKind, value: Any) -> int:
        """Have a request recorded and acted on. Gives the place in the log from which to look for the end."""

    @abstractmethod
    async def route(self, run_id: str, what: RequestKind, value: Any) -> bool:
        """Pass a request to whoever holds the run, and wake no worker for it. Says whether it began a run."""

    @abstractmethod
    def freeing_a_place(self, pool: str) -> AbstractContextManager[None]:
        """While a run in `pool` only waits for other work, which may need its place."""
