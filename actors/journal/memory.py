"""The journal of a system that has none on disk. Records are kept by reference."""

from collections import OrderedDict, deque
from collections.abc import Collection

from remit.actors.journal.records import ArtifactKept, Record, RecordsDropped
from remit.actors.journal.store import UNFINISHED, Log, LogEntry, Shelf, Store
from remit.protocol.errors import Busy, Overloaded

WHOLE_RUNS = 100


class MemoryStore(Store):
    """Keeps the outcomes of the last `finished_runs` finished runs, and all events of the last 100.

    Conversations and waiting runs are never dropped: past their limits, new ones are refused.
    """

    durable = False

    def __init__(self, *, finished_runs: int = 1_000, conversations: int = 100_000, waiting_runs: int = 100_000):
        self._finished_runs = finished_runs
        self._limits: dict[Shelf, int] = {"run": waiting_runs, "conversation": conversations}
        self._logs: dict[Shelf, dict[str, _MemoryLog]] = {"run": {}, "conversation": {}}
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._whole: deque[_MemoryLog] = deque()
        self._held_runs = 0

    async def close(self) -> None:
        for logs in self._logs.values():
            for log in [log for log in logs.values() if log.held]:
                await log.release()

    async def claim(self, shelf: Shelf, id: str) -> Log:
        logs = self._logs[shelf]
        if (log := logs.get(id)) is None:
            if len(logs) - (len(self._finished) + self._held_runs if shelf == "run" else 0) >= self._limits[shelf]:
                kept = "waiting runs" if shelf == "run" else "conversations"
                raise Overloaded(
                    f"{self._limits[shelf]:,} {kept} are in memory, which is the limit. "
                    'Delete some through system.journal, or keep them on disk with journal="file.db".'
                )
            log = logs[id] = _MemoryLog(self, shelf, id)
        if log.held:
            raise Busy(f"{shelf} {id!r} is in use")
        log.held = True
        self._held_runs += shelf == "run"
        return log

    def give_back(self, log: "_MemoryLog") -> None:
        self._held_runs -= log.shelf == "run"
        if not log.records:
            del self._logs[log.shelf][log.id]
        elif log.shelf == "run" and log.entry is not None and log.entry.status not in UNFINISHED:
            self._finished[log.id] = None
            self._whole.append(log)
            if len(self._whole) > WHOLE_RUNS:
                self._whole.popleft().keep_outcome_only()
            if len(self._finished) > self._finished_runs:
                oldest, _ = self._finished.popitem(last=False)
                if not self._logs["run"][oldest].held:
                    del self._logs["run"][oldest]

    async def read(self, shelf: Shelf, id: str) -> list[Record]:
        return list(log.records) if (log := self._logs[shelf].get(id)) else []

    async def entries(
        self,
        shelf: Shelf,
        *,
        status: Collection[str] | None = None,
        conversation: str | None = None,
        limit: int | None = None,
    ) -> list[LogEntry]:
        found = [
            entry
            for log in reversed(self._logs[shelf].values())
            if (entry := log.entry)
            and (status is None or entry.status in status)
            and conversation in (None, entry.conversation)
        ]
        return sorted(found, key=lambda entry: -entry.created)[:limit]

    async def delete(self, shelf: Shelf, ids: Collection[str]) -> None:
        logs = self._logs[shelf]
        for id in ids:
            if id in logs and logs[id].held:
                raise Busy(f"{shelf} {id!r} is in use. Let it finish, or cancel it first.")
        for id in ids:
            logs.pop(id, None)
            if shelf == "run":
                self._finished.pop(id, None)


class _MemoryLog(Log):
    __slots__ = ("entry", "held", "id", "shelf", "store")

    def __init__(self, store: MemoryStore, shelf: Shelf, id: str) -> None:
        self.store, self.shelf, self.id = store, shelf, id
        self.records = []
        self.entry: LogEntry | None = None
        self.held = False

    def append(self, record: Record) -> None:
        self.records.append(record)

    def keep_outcome_only(self) -> None:
        if len(self.records) > 3:
            first, *steps, last = self.records
            artifacts = [record for record in steps if type(record) is ArtifactKept]
            dropped = RecordsDropped(last.step, last.actor, last.time, len(steps) - len(artifacts))
            self.records = [first, dropped, *artifacts, last]

    def describe(self, entry: LogEntry) -> None:
        self.entry = entry

    async def flush(self) -> None:
        """Memory is as durable as it gets already."""

    async def release(self) -> None:
        if self.held:
            self.held = False
            self.store.give_back(self)
