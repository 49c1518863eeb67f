"""Listing logs without reading them all.

A log is labelled with its conversation, and with each uncommon status, before its head first says so. A label is an
empty message that stays until the log is deleted, so it tells only where to look.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig, DeliverPolicy

from remit.actors.cluster.nats.subject import UNLABELLED, head_of, key_of
from remit.actors.cluster.nats.wire import Wire, in_groups
from remit.actors.journal.store import LogEntry, Shelf
from remit.protocol.errors import JournalError

_MESSAGES_FOR_EACH_LOG = 50


async def list_logs(
    wire: Wire, shelf: Shelf, status: Collection[str] | None, conversation: str | None, limit: int | None
) -> list[LogEntry]:
    def wanted(entries: Collection[LogEntry | None]) -> list[LogEntry]:
        found = [
            entry
            for entry in entries
            if entry and (status is None or entry.status in status) and conversation in (None, entry.conversation)
        ]
        return sorted(found, key=lambda entry: -entry.created)[:limit]

    if conversation is not None:
        return wanted(await _labelled(wire, shelf, [f"in {conversation}"]))
    if status is not None and UNLABELLED.isdisjoint(status):
        return wanted(await _labelled(wire, shelf, status))
    if limit is not None and len(newest := wanted(await _begun_lately(wire, shelf, limit))) == limit:
        return newest
    return wanted([_entry_of(message) for message in (await _scan(wire, wire.subject("log", shelf, "*"))).values()])


async def _labelled(wire: Wire, shelf: Shelf, labels: Collection[str]) -> list[LogEntry | None]:
    subjects = [await _scan(wire, wire.subject("log", shelf, "*", key_of(label))) for label in labels]
    logs = list({subject.rpartition(".")[0] for found in subjects for subject in found})
    return [_entry_of(last) for last in await in_groups(lambda log: wire.get(subject=log), logs) if last is not None]


async def _begun_lately(wire: Wire, shelf: Shelf, limit: int) -> list[LogEntry | None]:
    """The logs that begin near the end of the stream, which are the newest."""
    end = (await wire.retry(partial(wire.js.stream_info, wire.logs))).state.last_seq
    start = max(1, end - _MESSAGES_FOR_EACH_LOG * max(limit, 20))
    begun: dict[str, LogEntry | None] = {}
    for message in await _headers(wire, wire.subject("log", shelf, "*"), DeliverPolicy.BY_START_SEQUENCE, start):
        with suppress(JournalError):
            if not (head := head_of(message.headers)).previous or message.subject in begun:
                begun[message.subject] = head.entry
    return list(begun.values())


def _entry_of(message: Any) -> LogEntry | None:
    with suppress(JournalError):  # One foreign message must not hide all other logs.
        return head_of(message.headers).entry
    return None


async def _scan(wire: Wire, subjects: str) -> dict[str, Msg]:
    return {message.subject: message for message in await _headers(wire, subjects, DeliverPolicy.LAST_PER_SUBJECT)}


async def _headers(wire: Wire, subjects: str, policy: DeliverPolicy, start: int | None = None) -> list[Msg]:
    async def read() -> list[Msg]:
        config, messages = ConsumerConfig(inactive_threshold=5, opt_start_seq=start), list[Msg]()
        reader = await wire.js.subscribe(
            subjects, stream=wire.logs, config=config, ordered_consumer=True, deliver_policy=policy, headers_only=True
        )
        try:
            info = await reader.consumer_info()
            more = bool(info.num_pending or (info.delivered and info.delivered.consumer_seq))
            while more:
                messages.append(await reader.next_msg(wire.cluster.lease))
                more = messages[-1].metadata.num_pending > 0
        finally:
            await reader.unsubscribe()
        return messages

    return await wire.retry(read)
