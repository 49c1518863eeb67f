"""A recorded run as a test of today's code."""

import os
from pathlib import Path
from typing import Any

from remit.actors.core.definition import Definition
from remit.actors.core.run_state import Execution
from remit.actors.journal.journal import Journal
from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.store import Record, Shelf, Store
from remit.actors.models.base import Model, Reply, Request
from remit.actors.system import System
from remit.protocol.errors import NotFound, ReplayError
from remit.protocol.messages import Outcome

_STEPS = {"opened": "a contract", "model": "a model call", "tool": "a tool call", "result": "a step", "fault": "a step"}
_NEW = {"opened": "a contract", "calling": "a model call", "question": "a question", "owner": "a change of owner"}
_EFFECTS = ("tool", "result", "fault")


async def replay(
    root: Definition, journal: str | os.PathLike[str] | Store, run_id: str, *, deps: Any = None
) -> Outcome:
    """Run `root`'s handlers against a finished or waiting run's record, and give the outcome that they reach.

    No model, tool or step is called, and the journal is only read. Raises `ReplayError` if the handlers ask for
    something that was not recorded, or leave out something that was.
    """
    (first, *records), turns = await _read(journal, run_id)
    if not records or records.pop().kind not in ("parked", "ended"):
        raise ReplayError(f"run {run_id} is unfinished, so its record stops short. Resume it first.")
    submission = first.value[0].model_copy(update={"model": None, "has_deps": False, "if_busy": "queue"})
    store = MemoryStore()
    await _fill(store, "run", run_id, [first._replace(value=[submission, *first.value[1:]]), *records])
    await _fill(store, "conversation", submission.conversation or "", turns)
    async with System(root, model=_Absent(), journal=store) as system:
        for name in system.definitions:
            system.use_model(name, _Absent())
        runtime, asked = system._open(), set[tuple[str, str]]()
        runtime.observer = _refuse_new_steps
        run = runtime.runs.revive(run_id, deps)
        run.recalled = asked
        try:
            outcome = await run.result()
        except ReplayError as error:
            raise ReplayError(str(error).replace("cannot be resumed", "no longer replays")) from None
    if (left := _left_out(records, asked)) is not None:
        raise ReplayError(
            f"run {run_id} no longer replays: step {left.step}, {_STEPS[left.kind]} of {left.actor!r}, was recorded "
            "and is now left out."
        )
    return outcome


async def _read(source: str | os.PathLike[str] | Store, run_id: str) -> tuple[list[Record], list[Record]]:
    """The run's records, and the turns of its conversation that came before it."""
    if not isinstance(source, Store) and not Path(source).expanduser().is_file():
        raise NotFound(f"there is no journal at {os.fspath(source)}")
    async with Journal(source) as journal:
        records = await journal.records(run_id)
        conversation = records[0].value[0].conversation
        log = await journal._store.read("conversation", conversation) if conversation else []
    turns = [record for record in log if record.kind == "turn"]
    earlier = turns[: next((n for n, turn in enumerate(turns) if turn.step == run_id), len(turns))]
    return records, earlier


async def _fill(store: Store, shelf: Shelf, id: str, records: list[Record]) -> None:
    log = await store.claim(shelf, id)
    for record in records:
        log.append(record)
    await log.release()


def _refuse_new_steps(run: Execution, record: Record) -> None:
    """A recorded step writes nothing. A new one is announced before it starts, and is stopped here."""
    if what := f"a call of {record.value[0]}" if record.kind == "intent" else _NEW.get(record.kind):
        asked = f"step {record.step}, {what} for {record.actor!r}, is now asked for"
        run.give_up(ReplayError(f"run {run.id} no longer replays: {asked}, and was not recorded."))


def _left_out(records: list[Record], asked: set[tuple[str, str]]) -> Record | None:
    """The first step that was not asked for. What lies inside an effect, or was cut short, need not be."""
    closed = {r.step for r in records if r.kind in (*_EFFECTS, "cut", "stopped")}
    closed |= {r.step for r in records if r.kind == "finished" and r.value[0] != "completed"}
    for record in records:
        # A tool record without a digest is a refused handoff, which has no effect to look up.
        if (
            record.kind in _STEPS
            and (record.kind, record.step) not in asked
            and (record.digest or record.kind != "tool")
        ):
            parts = record.step.split(".")
            if record.step != "0" and closed.isdisjoint(".".join(parts[:end]) for end in range(1, len(parts))):
                return record
    return None


class _Absent(Model):
    """Stands in for every agent's model, so that none needs a key."""

    async def complete(self, request: Request) -> Reply:
        raise AssertionError("a replay calls no model")

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float:
        return 0.0

    def accepts(self, media_type: str) -> bool:
        return True
