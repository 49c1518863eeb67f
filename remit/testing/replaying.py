"""A recorded run as a test of today's code."""

import os
from pathlib import Path
from typing import Any

from remit.actors.core.definition import Definition
from remit.actors.journal import records as r
from remit.actors.journal.journal import Journal
from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.opening import store_for
from remit.actors.journal.records import Record
from remit.actors.journal.store import Log, LogEntry, Shelf, Store
from remit.actors.journal.summary import resting_record
from remit.actors.models.base import Model, Reply, Request
from remit.actors.system import System
from remit.protocol.errors import NotFound, ReplayError
from remit.protocol.messages import Outcome

_STARTS = (r.TaskOpened, r.ModelCalled, r.EffectBegun, r.Asked, r.OwnerSet)


async def replay(
    root: Definition, journal: str | os.PathLike[str] | Store, run_id: str, *, deps: Any = None
) -> Outcome:
    """Run `root`'s handlers against a finished or waiting run's record, and give the outcome that they reach.

    No model, tool or step is called, and the journal is only read. Raises `ReplayError` if the handlers ask for
    something that was not recorded, or leave out something that was.
    """
    records, turns = await _read(journal, run_id)
    if (last := resting_record(records)) is None:
        raise ReplayError(f"run {run_id} is unfinished, so its record stops short. Resume it first.")
    first, *steps = records[: next(n for n, record in enumerate(records) if record is last)]
    assert isinstance(first, r.Submitted)
    submission = first.submission.model_copy(update={"model": None, "has_deps": False, "if_busy": "queue"})
    store = _NoNewSteps()
    await store.fill("run", run_id, [r.Submitted(first.step, first.actor, first.time, submission, first.shape), *steps])
    await store.fill("conversation", submission.conversation or "", turns)
    async with System(root, model=_Absent(), journal=store) as system:
        for name in system.definitions:
            system.use_model(name, _Absent())
        try:
            return await system.resume(run_id, deps=deps)
        except ReplayError as error:
            raise ReplayError(str(error).replace("cannot be resumed", "no longer replays")) from None


async def _read(source: str | os.PathLike[str] | Store, run_id: str) -> tuple[list[Record], list[Record]]:
    """The run's records, and the turns of its conversation that came before it."""
    if not isinstance(source, Store) and not Path(source).expanduser().is_file():
        raise NotFound(f"there is no journal at {os.fspath(source)}")
    async with Journal(store := store_for(source)) as journal:
        first, *_ = records = await journal.records(run_id)
        assert isinstance(first, r.Submitted)
        conversation = first.submission.conversation
        log = await store.read("conversation", conversation) if conversation else []
    turns = [record for record in log if not isinstance(record, r.TurnQueued)]
    return records, turns[: next((n for n, turn in enumerate(turns) if turn.step == run_id), len(turns))]


class _NoNewSteps(MemoryStore):
    """A recorded step writes nothing, and a new one is recorded before it starts. So this is where it is stopped."""

    async def fill(self, shelf: Shelf, id: str, records: list[Record]) -> None:
        log = await super().claim(shelf, id)
        for record in records:
            log.append(record)
        await log.release()

    async def claim(self, shelf: Shelf, id: str) -> Log:
        return _GuardedLog(await super().claim(shelf, id), id)


class _GuardedLog(Log):
    def __init__(self, log: Log, id: str) -> None:
        self._log, self._id, self.records = log, id, log.records

    def append(self, record: Record) -> None:
        if isinstance(record, _STARTS):
            what = f"a call of {record.name}" if isinstance(record, r.EffectBegun) else record.sort
            asked = f"step {record.step}, {what} for {record.actor!r}, is now asked for"
            raise ReplayError(f"run {self._id} no longer replays: {asked}, and was not recorded.")
        self._log.append(record)

    def describe(self, entry: LogEntry) -> None:
        self._log.describe(entry)

    async def flush(self) -> None:
        await self._log.flush()

    async def release(self) -> None:
        await self._log.release()


class _Absent(Model):
    """Stands in for every agent's model, so that none needs a key."""

    async def complete(self, request: Request) -> Reply:
        raise AssertionError("a replay calls no model")

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float:
        return 0.0

    def accepts(self, media_type: str) -> bool:
        return True
