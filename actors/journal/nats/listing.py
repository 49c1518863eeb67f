"""Listing logs by their labels."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from functools import partial
from math import inf
from time import time

from nats.js.api import ConsumerConfig, ConsumerInfo, DeliverPolicy

from remit.actors.journal.format_1.nats_index import index_old_logs
from remit.actors.journal.listings import completed
from remit.actors.journal.nats import labels
from remit.actors.journal.nats.labels import CutEntry, Pointer, Source, key_of, pointer_of, subject_of
from remit.actors.journal.nats.reading import pages
from remit.actors.journal.nats.subject import LogSubject, head_of
from remit.actors.journal.nats.wire import Wire, in_groups
from remit.actors.journal.store import ANYONE, PINNED, Anyone, FullEntry, LogEntry, Query, Shelf, Store, Whose
from remit.actors.journal.usage import Spent, total
from remit.protocol.errors import JournalError, Unavailable

_FIRST_SPAN = 1_024
_POINTERS_AT_ONCE = 64
# How far a server's clock may be behind a worker's, in seconds.
_CLOCK_SKEW = 300


class Lister:
    def __init__(self, store: Store, wire: Wire) -> None:
        self._store, self._wire = store, wire

    async def open(self) -> None:
        self._old_index = await index_old_logs(self._wire, self._scan, self._all_whole)

    async def find(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        if query.limit == 0:
            return []
        if shelf == "conversation" and query.conversation is not None:
            entry = await self._entry(shelf, key_of(query.conversation))
            return query.pick([entry and await self._whole(shelf, entry)])
        chosen = _labels_for(shelf, query)
        if query.limit is None and (chosen == [labels.ALL] or ("completed" in chosen and await self._many_completed())):
            return query.pick(await self._all_whole(shelf, await self._scan(shelf)))
        until = query.updated_by + labels.PROMPTLY + _CLOCK_SKEW
        sources = self._sources(chosen, until) + ([Source(labels.LATE)] if until < time() else [])
        found = await in_groups(partial(self._newest, shelf, query), sources)
        return query.pick({entry.id: entry for entries in found for entry in entries}.values())

    async def inner_logs(self, shelf: Shelf, ids: Collection[str]) -> list[str]:
        found = await in_groups(partial(self._newest, shelf, Query()), self._sources(map(labels.inside, ids)))
        prefixes = tuple(f"{id}{PINNED}" for id in ids)
        return list({entry.id for entries in found for entry in entries if entry.id.startswith(prefixes)})

    async def spent(self, principal: Whose, since: float, without: Collection[str]) -> Spent:
        if isinstance(principal, Anyone):
            recent = [entry for entry in await self._scan("run") if entry.updated >= since and entry.id not in without]
            return total(entry.spent for entry in await self._all_whole("run", recent))
        newest: dict[str, Pointer] = {}
        for source in self._sources([labels.of_principal(principal)]):
            subject, found = subject_of(self._wire, "run", source.label, source.index), dict[str, Pointer]()
            async for page in pages(
                self._wire, self._wire.logs, subject, await self._first_since(subject, since - _CLOCK_SKEW)
            ):
                found |= {each.log: each for each in map(pointer_of, page) if each.spending}
            recent_logs = [log for log, each in found.items() if each.spending[0] >= since]
            newest |= {log: found[log] for log in await source.existing(recent_logs, partial(self._entry, "run"))}
        return total(newest[log].spending[1:] for log in newest.keys() - set(map(key_of, without)))

    def _sources(self, chosen: Iterable[str], until: float = inf) -> list[Source]:
        """Where two of them name a log, the later one is the more recent."""
        return [each for label in set(chosen) for each in (*self._old_index.sources(label), Source(label, until=until))]

    async def _first_since(self, subject: str, since: float) -> int:
        """A sequence before which the subject has only older messages."""
        info = await self._consumer_since(subject, since)
        return (info.delivered.stream_seq if info.delivered else 0) + 1

    async def _many_completed(self) -> bool:
        """Whether reading every head in bulk is quicker than following pointers, which takes four times as long."""
        subjects = [subject_of(self._wire, "run", label) for label in ("completed", labels.ALL)]
        some, every = await in_groups(partial(self._consumer_since, since=0), subjects)
        return 4 * (some.num_pending or 0) > (every.num_pending or 0)

    async def _consumer_since(self, subject: str, since: float) -> ConsumerInfo:
        """Only a consumer can look up a time, or count one subject's messages."""
        wire, start = self._wire, datetime.fromtimestamp(min(max(since, 1), time()), UTC)
        config = ConsumerConfig(filter_subject=subject, inactive_threshold=1, mem_storage=True, num_replicas=1)
        config.deliver_policy, config.opt_start_time = DeliverPolicy.BY_START_TIME, start
        return await wire.retry(partial(wire.js.add_consumer, wire.logs, config))

    async def _newest(self, shelf: Shelf, query: Query, source: Source) -> list[LogEntry]:
        """The matches that a source points to, or at least the newest `limit` of them."""
        found, seen, oldest = list[LogEntry](), set[str](), -inf
        subject = subject_of(self._wire, shelf, source.label, source.index)
        async with aclosing(self._backwards(subject, source.until, query.limit is None)) as groups:
            async for group in groups:
                if query.limit and len(found) >= query.limit:
                    found = query.pick(found)
                    if found[-1].created >= source.latest_creation(group[0]):
                        break
                    oldest = found[-1].created
                fresh: dict[str, list[Pointer]] = {}
                for each in group:
                    if oldest <= each.created <= query.created_by and each.log not in seen:
                        fresh.setdefault(each.log, []).append(each)
                seen.update(fresh)
                found += query.pick(await in_groups(partial(self._follow, shelf, source.label), list(fresh.values())))
        return found

    async def _backwards(self, subject: str, until: float, at_once: bool) -> AsyncGenerator[Sequence[Pointer]]:
        """A stream can only be read forwards, so this reads ever longer spans, each before the last."""
        if (first := await (wire := self._wire).get(seq=1, subject=subject)) is None:
            return
        if until < time():
            end = await self._first_since(subject, until)
        else:
            end = (await wire.retry(partial(wire.js.stream_info, wire.logs))).state.last_seq
        floor, span = first.seq or 1, end if at_once else _FIRST_SPAN
        while end >= floor:
            start, pointers = max(floor, end - span), list[Pointer]()
            async with aclosing(pages(self._wire, self._wire.logs, subject, start)) as found:
                async for page in found:
                    pointers += [each for each in map(pointer_of, page) if each.sequence <= end]
                    if page[-1].metadata.sequence.stream >= end:
                        break
            pointers.reverse()
            for place in range(0, len(pointers), _POINTERS_AT_ONCE):
                yield pointers[place : place + _POINTERS_AT_ONCE]
            end, span = start - 1, 4 * span

    async def _peek(self, shelf: Shelf, key: str) -> LogSubject | None:
        try:
            return await LogSubject.peek(self._wire, shelf, key)
        except Unavailable:
            raise
        except JournalError:
            return None  # One foreign message must not hide all other logs.

    async def _entry(self, shelf: Shelf, key: str) -> LogEntry | None:
        return subject.head.entry if (subject := await self._peek(shelf, key)) else None

    async def _follow(self, shelf: Shelf, label: str, pointers: list[Pointer]) -> LogEntry | None:
        """The entry of the log that these point to. Those that were left behind are removed."""
        if (subject := await self._peek(shelf, pointers[0].log)) is None:
            return None
        entry = subject.head.entry
        lacks_label = isinstance(entry, FullEntry) and label not in subject.head.pointers
        for pointer in pointers:
            if not subject.last or (lacks_label and subject.last > pointer.sequence):
                self._wire.drop(pointer.sequence)
        return entry and await self._whole(shelf, entry)

    async def _all_whole(self, shelf: Shelf, entries: list[LogEntry]) -> list[FullEntry]:
        read = iter(await in_groups(partial(self._whole, shelf), [e for e in entries if type(e) is not FullEntry]))
        return [entry if type(entry) is FullEntry else next(read) for entry in entries]

    async def _whole(self, shelf: Shelf, entry: LogEntry) -> FullEntry:
        return await completed(self._store, shelf, LogEntry(*entry) if isinstance(entry, CutEntry) else entry)

    async def _scan(self, shelf: Shelf) -> list[LogEntry]:
        entries: dict[str, LogEntry | None] = {}
        async for page in pages(self._wire, self._wire.logs, self._wire.subject("log", shelf, "*"), heads=True):
            for message in page:
                with suppress(JournalError):
                    entries[message.subject] = head_of(message.headers).entry
        return list(filter(None, entries.values()))


def _labels_for(shelf: Shelf, query: Query) -> list[str]:
    """Every match has one of these, and few other logs are likely to."""
    if shelf == "run" and query.conversation is not None:
        return [labels.in_conversation(query.conversation)]
    if shelf == "run" and query.asking:
        return [labels.ASKING] if query.principal is ANYONE else [labels.asking_of(query.principal), labels.BARE]
    statuses = None if query.status is None or shelf != "run" else set(query.status)
    if query.principal is not ANYONE and (statuses is None or "completed" in statuses):
        return [labels.of_principal(query.principal), labels.BARE]
    return [labels.ALL] if statuses is None else list(statuses)
