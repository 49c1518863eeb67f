"""Whether new code could go on with the runs that are open."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from remit.actors.cluster.names import DEFAULT_POOL
from remit.actors.cluster.settings import Cluster
from remit.actors.core.definition import Definition
from remit.actors.core.hooks import Hook
from remit.actors.core.wiring import collect
from remit.actors.journal.journal import Journal
from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.opening import existing_store
from remit.actors.journal.records import Ended, Record, TaskOpened
from remit.actors.journal.store import UNFINISHED, Store
from remit.actors.journal.summary import RunSummary, failure_to_retry, is_at_rest, resting_record
from remit.actors.runs.dry_runs import ScratchLog
from remit.actors.runs.retrying import records_of_retry
from remit.protocol.errors import DefinitionError, ReplayError, Unavailable
from remit.rehearsal import Rehearsal, turns_before

AT_ONCE = 64
SECONDS_PER_RUN = 60.0


class RefusedRun(NamedTuple):
    run_id: str
    why: str
    way_out: str


@dataclass(frozen=True)
class RunsReport:
    """What `check_runs` has found.

    Of the `open_runs`, the code would refuse those in `refused`. Of those in `unchecked` nothing can be said.
    """

    open_runs: int = 0
    refused: tuple[RefusedRun, ...] = ()
    unchecked: tuple[RefusedRun, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every open run was checked, and none would be refused."""
        return not (self.refused or self.unchecked)

    def lines(self) -> Iterator[str]:
        """The report, for a person to read."""
        for verdict, runs in (("refused", self.refused), ("unchecked", self.unchecked)):
            yield from (f"{verdict}: run {run.run_id}: {run.why}. {run.way_out}" for run in runs)
        unchecked = f" Unchecked: {len(self.unchecked):,}." if self.unchecked else ""
        yield f"Open runs: {self.open_runs:,}. Would be refused: {len(self.refused):,}.{unchecked}"

    def __str__(self) -> str:
        return "\n".join(self.lines())


async def check_runs(
    root: Definition,
    *others: Definition,
    journal: str | os.PathLike[str] | Store | None = None,
    cluster: str | Cluster | None = None,
    deps: Callable[[str | None], Any] | None = None,
    hooks: Sequence[Hook] = (),
) -> RunsReport:
    """Try every open run against these definitions. The arguments are those that the new `System` would be given.

    No model, tool or step is called, no run is claimed, and nothing is written. A `Store` must be open, and stays so.
    """
    if (journal is None) == (cluster is None):
        raise DefinitionError("check_runs: say where the runs are, with either journal= or cluster=.")
    cluster = Cluster(cluster) if isinstance(cluster, str) else cluster
    store = cluster.store(create=False) if cluster else existing_store(journal or "")
    scratch = cluster and _serving_all(cluster, [root, *others])
    rehearsal = Rehearsal(root, *others, cluster=scratch, deps=deps, hooks=hooks)
    async with nullcontext() if store is journal else Journal(store), rehearsal:
        ids = [entry.id for entry in reversed(await store.entries("run", status=UNFINISHED))]
        checker, left = _Checker(rehearsal, store), iter(ids)

        async def take_turns() -> None:
            for id in left:
                await checker.check(id)

        await asyncio.gather(*(take_turns() for _ in range(AT_ONCE)))
    refused, unchecked = (
        tuple(found[id] for id in ids if id in found) for found in (checker.refused, checker.unchecked)
    )
    return RunsReport(len(ids), refused, unchecked)


def _serving_all(cluster: Cluster, roots: Sequence[Definition]) -> Cluster:
    """One node with every pool's actors, and an empty journal in memory."""
    scratch = copy.copy(cluster)
    scratch.pools = {DEFAULT_POOL, *(each.pool for each in collect(roots).values() if each.pool is not None)}
    vars(scratch).update(retention=None, store=MemoryStore)
    return scratch


class _CaughtUp(Exception):
    """The replay has contradicted nothing, and would now take new steps or wait."""


def _stop_there() -> NoReturn:
    raise _CaughtUp


class _Checker:
    def __init__(self, rehearsal: Rehearsal, store: Store) -> None:
        self._rehearsal, self._store = rehearsal, store
        self.refused: dict[str, RefusedRun] = {}
        self.unchecked: dict[str, RefusedRun] = {}

    async def check(self, id: str) -> None:
        stand_in = _MissingDeps()
        try:
            async with asyncio.timeout(SECONDS_PER_RUN):
                await self._try(await self._store.read("run", id), stand_in)
        except _CaughtUp:
            pass
        except ReplayError as error:
            if stand_in.was_used:
                way_out = "Give the function that makes them: --deps FILE.py:NAME, or deps=."
                self.unchecked[id] = RefusedRun(id, f"its handlers use deps, and without them {error.how}", way_out)
            else:
                self.refused[id] = RefusedRun(id, error.how, error.way_out)
        except Unavailable:
            raise
        except TimeoutError:
            why = f"its replay did not end in {SECONDS_PER_RUN:g} seconds"
            self.unchecked[id] = RefusedRun(id, why, "Have its handlers wait only through ctx.")
        except Exception as error:  # A corrupt log, or the deps of one principal, must not hide the other runs.
            why = f"{type(error).__name__}: {error}".rstrip(".")
            self.unchecked[id] = RefusedRun(id, why, "Put that right, or cancel the run.")

    async def _try(self, records: list[Record], stand_in: _MissingDeps) -> None:
        # It may have ended since it was listed. One that is being stopped ends under any code.
        if not records or isinstance(resting_record(records), Ended):
            return
        if failure_to_retry(records) is not None:  # The worker that takes it up will add these.
            records = [*records, *records_of_retry(records, RunSummary(records), must_reopen_a_failure=False)]
        if RunSummary(records).stop is not None:
            return
        rehearsal = self._rehearsal
        attempt = rehearsal.attempt_at(ScratchLog(records), await turns_before(self._store, records))
        if not any(type(record) is TaskOpened for record in records):
            return
        outcome = await rehearsal.play(attempt, await rehearsal.deps_for(attempt, stand_in), _stop_there)
        if is_at_rest(records) and not outcome.ok:
            raise attempt.log.refusal(f"it waits, and would now end at once with: {outcome.error}")


class _MissingDeps:
    """Most handlers only pass deps on to steps, which are not called. So this stands for them and all their parts."""

    was_used = False

    def _use(self, *_: object, **__: object) -> Self:
        self.was_used = True
        return self

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._use()

    def __iter__(self) -> Iterator[Any]:
        self._use()
        return iter(())

    def __bool__(self) -> bool:
        return self._use() is self

    def __eq__(self, other: object) -> bool:
        return self._use() is other

    def __repr__(self) -> str:
        self._use()
        return "<deps>"

    __hash__ = object.__hash__
    __call__ = __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = _use
