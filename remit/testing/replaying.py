"""A recorded run as a test of today's code."""

import os
from typing import Any

from remit.actors.core.definition import Definition
from remit.actors.journal import records as r
from remit.actors.journal.journal import Journal
from remit.actors.journal.opening import existing_store
from remit.actors.journal.records import Record
from remit.actors.journal.store import Store
from remit.actors.journal.summary import resting_record, submission_in
from remit.actors.runs.dry_runs import ScratchLog
from remit.protocol.errors import ReplayError
from remit.protocol.messages import Outcome
from remit.rehearsal import Rehearsal, turns_before

_STARTS = (r.TaskOpened, r.ModelCalled, r.EffectBegun, r.Asked, r.OwnerSet)


async def replay(
    root: Definition, journal: str | os.PathLike[str] | Store, run_id: str, *, deps: Any = None
) -> Outcome:
    """Run `root`'s handlers against a finished or waiting run's record, and give the outcome that they reach.

    No model, tool or step is called, and the journal is only read. Raises `ReplayError` if the handlers ask for
    something that was not recorded, or leave out something that was.
    """
    async with Journal(store := existing_store(journal)) as source:
        turns = await turns_before(store, records := await source.records(run_id))
    if (last := resting_record(records)) is None:
        raise ReplayError(f"run {run_id} is unfinished, so its record stops short. Resume it first.")
    steps = records[: next(n for n, record in enumerate(records) if record is last)]
    rehearsal = Rehearsal(root)
    rehearsal.lists_tools = True
    async with rehearsal:
        try:
            attempt = rehearsal.attempt_at(_NoNewSteps(steps), turns)
            return await rehearsal.play(attempt, deps, attempt.catch_up)
        except ReplayError as error:
            raise ReplayError(str(error).replace("cannot be resumed", "no longer replays")) from None


class _NoNewSteps(ScratchLog):
    """A recorded step writes nothing, and a new one is recorded before it starts. So this is where it is stopped."""

    def append(self, record: Record) -> None:
        if isinstance(record, _STARTS):
            what = f"a call of {record.name}" if isinstance(record, r.EffectBegun) else record.sort
            asked = f"step {record.step}, {what} for {record.actor!r}, is now asked for"
            run_id = submission_in(self.records).run_id
            raise ReplayError(f"run {run_id} no longer replays: {asked}, and was not recorded.")
        super().append(record)
