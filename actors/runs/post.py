"""Questions and hints between the systems that share a journal, over the store's mail, which may lose either."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
from collections.abc import Awaitable, Callable
from time import time
from typing import Any, cast
from weakref import WeakValueDictionary

from remit.actors.core.services import Services
from remit.actors.journal.encoding import pack_alone, unpack_alone
from remit.actors.journal.records import Record, record
from remit.actors.journal.store import Store
from remit.protocol import errors
from remit.protocol.errors import JournalError, RemitError

logger = logging.getLogger("remit")
_HINT, _REPLY = "hint", "reply"


@record("mail")
class Mail(Record):
    """Never stored. `step` is a run's id or a hint's topic, and `actor` the sender. A reply has the same `key`."""

    what: str
    key: str
    value: Any
    until: float | None = None
    """When its sender may give up, and tell a caller that it was not done."""


class NotHere(Exception):
    """Raised by a node that was asked about a run and cannot help. The asker looks for the holder again."""


class Post:
    """`serve` gives the reply to a question. It may be given one question twice, and must never give `None`."""

    def __init__(self, store: Store, services: Services, serve: Callable[[str, str, Any], Awaitable[Any]]) -> None:
        self._store, self.services, self._serve = store, services, serve
        self.resend_after = min(2.0, store.lease)
        self.on_hint: dict[str, Callable[[], None]] = {}
        self._awaited_hints: WeakValueDictionary[str, asyncio.Future[None]] = WeakValueDictionary()
        self._awaited_replies: dict[str, asyncio.Future[Any]] = {}
        self._being_served: set[str] = set()

    async def ask(self, node: str | None, what: str, run_id: str, value: Any, until: float | None = None) -> Any:
        """The node's reply, or `None` if it is gone, is silent for a lease, or cannot help. Raises its refusal."""
        store, loop, key = self._store, self.services.loop, os.urandom(12).hex()
        if node is None or (node == store.node and len(store.receivers) < 2):
            return None
        mail, deadline = self._packed(run_id, what, key, value, until), loop.time() + store.lease
        reply = self._awaited_replies[key] = loop.create_future()
        try:
            while not reply.done():
                if loop.time() > deadline or not await self._send(node, mail):
                    return None
                await asyncio.wait([reply], timeout=self.resend_after)
        finally:
            del self._awaited_replies[key]
        given, refusal, why = reply.result()
        if refusal is not None:
            raise vars(errors).get(refusal, RemitError)(why)
        return given

    def hint(self, topic: str) -> None:
        """Tell every node, this one too. Nothing depends on a hint but speed."""
        self._take_hint(topic)
        if self._store.durable:
            self._store.broadcast(self._packed(topic, _HINT, "", None))

    def next_hint(self, topic: str) -> asyncio.Future[None]:
        """Shared by all who wait for the topic, so wait for it with `asyncio.wait`."""
        if (hint := self._awaited_hints.get(topic)) is None:
            hint = self._awaited_hints[topic] = self.services.loop.create_future()
        return hint

    def receive(self, data: bytes) -> None:
        try:
            mail = cast(Mail, unpack_alone(data))
            what = mail.what
        except (JournalError, AttributeError) as error:
            return logger.warning("mail from another process cannot be read: %s", error)
        if what == _HINT:
            self._take_hint(mail.step)
        elif what == _REPLY:
            if (reply := self._awaited_replies.get(mail.key)) is not None and not reply.done():
                reply.set_result(mail.value)
        elif self._store.keeps_claims_while_frozen and mail.until is not None and time() > mail.until:
            logger.warning("run %s: a request is dropped, since its sender has given up waiting", mail.step)
        elif mail.key not in self._awaited_replies and mail.key not in self._being_served:
            self._being_served.add(mail.key)
            contextvars.Context().run(self.services.spawn, self._reply_to(mail))

    def _take_hint(self, topic: str) -> None:
        if (hint := self._awaited_hints.pop(topic, None)) is not None:
            hint.set_result(None)
        if topic in self.on_hint:
            self.on_hint[topic]()

    async def _reply_to(self, mail: Mail) -> None:
        store, given, refusal, why = self._store, None, None, None
        try:
            given = await self._serve(mail.what, mail.step, mail.value)
        except NotHere:
            # If several systems were given one store object, another of them may be about to reply.
            if len(store.receivers) - (mail.actor == store.node) > 1:
                return
        except Exception as error:
            refusal, why = type(error).__name__, str(error)
        finally:
            if refusal is None:
                self._being_served.discard(mail.key)
            else:
                # A copy that crosses the refusal must not be granted, since its sender hears that it was not.
                self.services.loop.call_later(2 * store.lease, self._being_served.discard, mail.key)
        try:
            await self._send(mail.actor, self._packed(mail.step, _REPLY, mail.key, [given, refusal, why]))
        except RemitError as error:
            logger.info("run %s: a reply to another process was lost: %s", mail.step, error)

    def _packed(self, about: str, what: str, key: str, value: Any, until: float | None = None) -> bytes:
        return pack_alone(Mail(about, self._store.node, time(), what, key, value, until))

    async def _send(self, node: str, mail: bytes) -> bool:
        if node != self._store.node:
            return await self._store.send(node, mail)
        self._store.receive(mail)
        return True
