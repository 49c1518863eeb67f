"""The tickets that format 1 left on `work.POOL`. Each is exchanged for one of today's."""

import asyncio

from nats.js.api import RawStreamMsg
from pydantic import BaseModel

from remit.actors.journal.nats.labels import key_of
from remit.actors.journal.nats.nodes import Nodes
from remit.actors.journal.nats.subject import LogSubject
from remit.actors.journal.nats.tickets import DueQueues
from remit.actors.journal.nats.wire import Wire


class OldTicket(BaseModel):
    run_id: str


async def renew_old_ticket(wire: Wire, nodes: Nodes, tickets: DueQueues, message: RawStreamMsg) -> None:
    key = key_of(OldTicket.model_validate_json(message.data or b"").run_id)
    while (entry := (subject := await LogSubject.peek(wire, "run", key)).head.entry) is not None:
        head = subject.head._replace(holder=None)
        if entry.status == "queued":  # Only the ticket said that the run's turn had come.
            head = head._replace(entry=entry._replace(status="running"))
        if subject.head.holder is not None and await nodes.holds(subject.head.holder, subject.address):
            await asyncio.sleep(wire.lease)
        elif head == subject.head or await subject.extend(head, b""):
            return await tickets.issue(subject)
