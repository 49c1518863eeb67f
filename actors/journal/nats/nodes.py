"""What nodes say to each other directly: mail, hints, and whether they live. The servers store none of it."""

from __future__ import annotations

import asyncio
import os
import struct
from collections.abc import Callable, Container
from contextlib import suppress

import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from remit.actors.journal.nats.wire import Wire

_ASKS = 5
# Comes before each piece of a mail: the mail's id, the piece's place, and how many there are.
_PIECE = struct.Struct("!8sII")
_RECEIPT_SECONDS = 0.25


class Nodes:
    """`held` has the addresses of the logs that this node holds."""

    def __init__(self, wire: Wire, node: str, held: Container[str], receive: Callable[[bytes], None]) -> None:
        self._wire, self.node, self._held, self._receive = wire, node, held, receive
        self._silent_until: dict[str, float] = {}
        self._mailbox: Subscription | None = None
        self._pieces: dict[bytes, dict[int, bytes]] = {}

    async def listen(self) -> None:
        wire = self._wire
        await wire.nc.subscribe(wire.subject("live", "holds", self.node), cb=self._say_if_held)
        self._mailbox = await wire.nc.subscribe(wire.subject("live", "mail", self.node), cb=self._take_piece)
        await wire.nc.subscribe(wire.subject("live", "hint", "*"), cb=self._take_hint)
        await wire.retry(wire.nc.flush)

    async def leave(self) -> None:
        """From now on, whoever sends mail here is told that this node has gone."""
        if self._mailbox is not None and self._wire.nc.is_connected:
            with suppress(nats.errors.Error):
                await self._mailbox.unsubscribe()
                for _ in range(2):  # The client's first ping overtakes what it has yet to send.
                    await self._wire.nc.flush(1)

    async def holds(self, node: str, address: str) -> bool:
        return address in self._held if node == self.node else await self._ask(node, address) == b"yes"

    async def is_alive(self, node: str) -> bool:
        return node == self.node or await self._ask(node, "") is not None

    async def _ask(self, node: str, address: str) -> bytes | None:
        """A node has a lease to reply, or half of one if it is not connected."""
        wire, now, tries = self._wire, asyncio.get_running_loop().time, 0
        # A question can be lost with a server, and nobody listens for a node that is moving to another. So ask again.
        while tries < (1 if self._was_just_silent(node) else _ASKS):
            began, reconnects = now(), wire.nc.stats["reconnects"]
            reply = await wire.ask(wire.subject("live", "holds", node), address.encode(), wire.lease / _ASKS)
            if reply is not None:
                self._silent_until.pop(node, None)
                return reply
            await asyncio.sleep(0 if self._was_just_silent(node) else began + wire.lease / _ASKS / 2 - now())
            # Silence counts only while this node is connected.
            await wire.retry(wire.nc.flush)
            tries = tries + 1 if wire.nc.stats["reconnects"] == reconnects else 0
        self._silent_until = {other: end for other, end in self._silent_until.items() if end > now()}
        self._silent_until[node] = now() + wire.lease
        return None

    def _was_just_silent(self, node: str) -> bool:
        """Then the wait for it is not repeated for each of its logs."""
        return self._silent_until.get(node, 0) > asyncio.get_running_loop().time()

    async def _say_if_held(self, question: Msg) -> None:
        self._wire.tell(question.reply, b"yes" if question.data.decode() in self._held else b"no")

    async def send(self, node: str, mail: bytes) -> bool:
        """The client gathers all that is published in one turn of the loop into one write."""
        wire, id = self._wire, os.urandom(8)
        starts = range(0, len(mail) or 1, size := wire.nc.max_payload - _PIECE.size)
        for place, start in enumerate(starts):
            piece = _PIECE.pack(id, place, len(starts)) + mail[start : start + size]
            try:
                await wire.nc.request(wire.subject("live", "mail", node), piece, _RECEIPT_SECONDS)
            except nats.errors.NoRespondersError:
                return False
            except nats.errors.Error:
                continue  # It may only be slow.
        return True

    async def _take_piece(self, message: Msg) -> None:
        self._wire.tell(message.reply, b"")
        with suppress(struct.error):
            id, place, count = _PIECE.unpack_from(message.data)
            if count > 1 and id not in self._pieces:
                asyncio.get_running_loop().call_later(self._wire.patience, self._pieces.pop, id, None)
            (pieces := self._pieces.setdefault(id, {}))[place] = message.data[_PIECE.size :]
            if len(pieces) >= count:
                del self._pieces[id]
                self._receive(b"".join(pieces[place] for place in sorted(pieces)))

    def broadcast(self, mail: bytes) -> None:
        self._wire.tell(self._wire.subject("live", "hint", self.node), mail)

    async def _take_hint(self, message: Msg) -> None:
        if not message.subject.endswith(self.node):
            self._receive(message.data)
