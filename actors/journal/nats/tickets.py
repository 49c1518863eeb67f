"""Where JetStream keeps word of the runs that are due, or will be.

A *ticket* stands for a run that nobody holds, as of one message of its log. Any later message makes it stale.
One that is due is in its actor's queue, `work.due.ACTOR`. Any other is in a bucket, `timer.OPENS`, which nobody reads
before that second. The further off its time, the wider its bucket, so there are a few hundred buckets at most.

A *stub*, on `held.NODE`, stands for such a run while a node holds it. Nobody reads it while the node lives.

NATS 2.9 can lose sight of a subject's message when others are removed out of order. So buckets are emptied in order,
and other messages are not looked up by their subject.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from time import time

from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig, Header, RawStreamMsg
from pydantic import BaseModel, Field

from remit.actors.journal.nats.labels import key_of
from remit.actors.journal.nats.reading import pages, pull
from remit.actors.journal.nats.subject import LogSubject
from remit.actors.journal.nats.wire import Wire
from remit.actors.journal.store import due_time

_WIDTHS = [32**power for power in (4, 3, 2, 1)]
_OFFER_SECONDS = 1.0
_NEVER = 1e12
_PAGE = 64
_KEY = "^[0-9a-f]{32}$"


class Stub(BaseModel):
    """`log` is the key of a run's log, and `sequence` that of its last message. It says nothing of any person."""

    log: str = Field(pattern=_KEY)
    sequence: int


class RunTicket(Stub):
    actor: str = Field(pattern=_KEY)
    due: float = Field(ge=0, le=_NEVER)


class DueQueues:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._queues: set[str] = set()

    async def issue(self, subject: LogSubject, not_before: float = 0) -> None:
        """For a log that was just given up, if its run is due or will be."""
        if (entry := subject.head.entry) is not None and (due := due_time(entry)) is not None:
            # A running run is due whatever the clock of the node that last wrote to it.
            due = min(max(0 if entry.status == "running" else due, not_before, 0), _NEVER)
            ticket = RunTicket(log=subject.key, sequence=subject.last, actor=key_of(entry.actor), due=due)
            await self.file(ticket, time(), f"log.{subject.last}")

    async def file(self, ticket: RunTicket, now: float, origin: str) -> None:
        """Nodes that file a ticket with the same `origin` at once leave one copy."""
        wire, opens = self._wire, _opening(ticket.due, now)
        subject = wire.subject("timer", str(opens)) if opens > now else wire.subject("work", "due", ticket.actor)
        headers = {Header.MSG_ID.value: origin}
        await wire.retry(partial(wire.js.publish, subject, ticket.model_dump_json().encode(), headers=headers))

    async def leave_stub(self, node: str, stub: Stub) -> int:
        """Gives its sequence in its stream."""
        wire, body = self._wire, stub.model_dump_json().encode()
        return (await wire.retry(partial(wire.js.publish, wire.subject("held", node), body))).seq

    async def subjects(self, stream: str) -> tuple[list[str], int]:
        """Those that have messages, and the stream's last sequence."""
        state = (await self._wire.retry(partial(self._wire.js.stream_info, stream, ">"))).state
        return list(state.subjects or ()), state.last_seq

    async def messages(self, stream: str, subject: str, last: int) -> AsyncIterator[list[RawStreamMsg]]:
        """A subject's messages as far as the sequence `last`, in order and some at a time."""
        page = list[RawStreamMsg]()
        async with aclosing(self._each(stream, subject if stream == self._wire.timers else ">")) as found:
            async for message in found:
                if (message.seq or 0) > last:
                    break
                if message.subject == subject:
                    page.append(message)
                if len(page) == _PAGE:
                    yield page
                    page = []
        yield page

    async def _each(self, stream: str, subjects: str) -> AsyncGenerator[RawStreamMsg]:
        if stream == self._wire.stubs:  # Most may be those of other nodes, so they are read in bulk.
            async for page in pages(self._wire, stream, subjects):
                for each in page:
                    yield RawStreamMsg(each.subject, each.metadata.sequence.stream, each.data)
            return
        sequence = 0
        while (message := await self._wire.get(stream, seq=sequence + 1, subject=subjects)) is not None:
            sequence = message.seq or 0
            yield message

    async def pull(self, subject: str, count: int) -> list[Msg]:
        """What a queue has ready. Each goes to no other node for a second."""
        wire, name = self._wire, f"due_{subject.rpartition('.')[2]}"
        if name not in self._queues:
            config = ConsumerConfig(
                durable_name=name, filter_subject=subject, ack_wait=_OFFER_SECONDS, max_ack_pending=-1
            )
            await wire.retry(partial(wire.js.add_consumer, wire.work, config))
            self._queues.add(name)
        # What is lost on the way is offered again.
        messages, is_whole = await pull(wire, wire.work, name, count, _OFFER_SECONDS / 4)
        if not is_whole:
            self._queues.discard(name)  # Someone may have deleted the consumer.
        return messages


def _opening(due: float, now: float) -> int:
    """A wide bucket opens one width early, which leaves time to move all that is in it to narrower ones."""
    openings = (int(due // width - 1) * width for width in _WIDTHS)
    return next((opens for opens in openings if opens > now), int(due))
