"""How long the fleet's runs stood still after each fault that struck them.

The gap between two of a run's records says too little. The run may have waited for its model before its process was
killed, and the process that took it over may have been killed too. So each process notes what it holds.
"""

import json
import os
from collections import defaultdict
from contextlib import suppress
from functools import wraps
from itertools import pairwise
from pathlib import Path
from time import time
from typing import NamedTuple

from remit.actors.journal.nats.store import NatsLog, NatsStore
from remit.actors.journal.postgres.store import PostgresStore
from remit.actors.journal.postgres.writer import PostgresLog
from remit.actors.journal.sqlite.store import SqliteStore
from remit.actors.journal.sqlite.writer import SqliteLog

LONGEST_TAKEOVER = 15
_AT_REST = ("submitted", "parked", "ended")


def note_claims(folder: Path) -> None:
    """From now on this process writes a line whenever it has claimed or released a log."""
    file, names = os.open(folder / f"{os.getpid()}.claims", os.O_WRONLY | os.O_CREAT | os.O_APPEND), {}

    def note(name, is_held):
        os.write(file, f"{json.dumps([name, is_held])}\n".encode())

    def noting_claim(claim):
        @wraps(claim)
        async def noted(store, *arguments):
            log = await claim(store, *arguments)
            names[id(log)] = name = "/".join(("run", *arguments) if claim.__name__ == "begin" else arguments[:2])
            note(name, True)
            return log

        return noted

    def noting_release(release):
        async def noted(log):
            try:
                await release(log)
            finally:
                with suppress(KeyError):
                    note(names.pop(id(log)), False)

        return noted

    for store, log in ((SqliteStore, SqliteLog), (PostgresStore, PostgresLog), (NatsStore, NatsLog)):
        store.claim, store.begin, store.reclaim = map(noting_claim, (store.claim, store.begin, store.reclaim))
        log.release = noting_release(log.release)


class Pause(NamedTuple):
    """`faults` has the time of each one that struck the run before it went on at `end`."""

    run_id: str
    faults: list[float]
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.faults[0]

    @property
    def longest_takeover(self) -> float:
        """A further fault begins another."""
        return max(after - before for before, after in pairwise([*self.faults, self.end]))


class Timeline:
    """When each process was killed or frozen, and when the store's server was back after a restart."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._restarts = folder, []
        self._stops = defaultdict(list)

    def process_has_stopped(self, pid: int) -> None:
        lines = (self._folder / f"{pid}.claims").read_text().split("\n")[:-1]
        held, now = dict(map(json.loads, lines)), time()
        for name in filter(held.get, held):
            self._stops[name].append(now)

    def server_is_back(self) -> None:
        self._restarts.append(time())

    def pauses_of(self, entry, records) -> list[Pause]:
        stops, pauses = self._stops[f"run/{entry.id}"] + self._stops[f"conversation/{entry.conversation}"], []
        for before, after in pairwise(records):
            struck = [stop for stop in stops if before.time < stop < after.time]
            if before.kind not in _AT_REST and (struck or after.kind == "resumed"):
                # A pause that no stop explains counts in full.
                first = min(struck, default=before.time)
                restarts = [restart for restart in self._restarts if first < restart < after.time]
                pauses.append(Pause(entry.id, sorted({first, *struck, *restarts}), after.time))
        return pauses


def figures_of(pauses: list[Pause]) -> dict[str, float]:
    several = [each for each in pauses if len(each.faults) > 1]
    return {
        "runs that paused": len(pauses),
        "longest takeover, in seconds": _longest(each.longest_takeover for each in pauses),
        "pauses with several faults in a row": len(several),
        "longest of those, in seconds": _longest(each.seconds for each in several),
    }


def _longest(seconds) -> float:
    return round(max(seconds, default=0), 1)
