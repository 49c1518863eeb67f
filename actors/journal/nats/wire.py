"""The connection to NATS: its streams, retries through a change of leader, and values too large for one message.

Nothing here purges a stream. When NATS 2.9 replays a purge of one subject after a crash, it drops all earlier messages
of every subject. The client's `put` and `delete` for objects do purge, so they are not used.
"""

from __future__ import annotations

import asyncio
import inspect
import io
import json
import logging
import os
from base64 import b64decode, urlsafe_b64encode
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from math import inf
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError
from nats.js.object_store import ObjectStore

from remit.protocol.errors import DefinitionError, JournalError, NotFound, Unavailable, suggest

T = TypeVar("T")
logger = logging.getLogger("remit")

_REQUEST_SECONDS = 3.0
_JOIN_SECONDS = 15.0
_ROOM_FOR_HEADERS = 8_192
_CHUNK_BYTES = 128 * 2**10
_GROUP = 64
_NO_PEERS = 10005
_NO_MESSAGE = 10037
_NOT_THERE = (_NO_MESSAGE, 10043, 10057)
_INLINE, _OBJECT = b"i", b"o"
# JetStream's codes for no leader, no quorum, and a duplicate in flight. Other errors do not pass with time.
_PASSING = (None, 10008, 10009, 10118, 10158)


@dataclass(eq=False, repr=False)
class Wire:
    """Subjects under `NAMESPACE.log`, `.work`, `.timer` and `.held` each have a stream. `.live` is not stored."""

    servers: Sequence[str]
    namespace: str
    replicas: int | None
    lease: float
    patience: float
    create: bool
    client: dict[str, Any]

    def __post_init__(self) -> None:
        names = (f"{self.namespace}_{name}" for name in ("log", "work", "timer", "held"))
        self.logs, self.work, self.timers, self.stubs = names
        self.objects = f"OBJ_{self.namespace}"
        self.erased_from: set[str] = set()
        """The streams whose Raft logs may still have what this node erased."""
        self._outbox: deque[tuple[str, bytes]] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._last_error: Exception | None = None

    def subject(self, *parts: str) -> str:
        return ".".join((self.namespace, *parts))

    async def open(self) -> None:
        known = inspect.signature(Client.connect).parameters
        if unknown := self.client.keys() - known.keys():
            own = ["namespace", "replicas", "retention", "work", "pools", "max_runs", "lease", "patience"]
            raise DefinitionError(f"a cluster has no option {min(unknown)!r}. {suggest(min(unknown), [*own, *known])}")
        self.nc = Client()
        options: dict[str, Any] = {"error_cb": self._note, "reconnect_time_wait": 0.25, "ping_interval": 2}
        options |= {**self.client, "max_reconnect_attempts": 1}
        try:
            await self.nc.connect(list(self.servers), **options)
        except (OSError, ValueError, ImportError, nats.errors.Error) as error:
            places = ", ".join(server.rpartition("@")[2] for server in self.servers)
            raise Unavailable(
                f"cannot connect to NATS at {places}: {self._last_error or error}. "
                "Check that the server is up, and the URL, credentials and TLS options."
            ) from None
        # A wrong address fails at once. A connection that has worked is tried for ever.
        self.nc.options["max_reconnect_attempts"] = self.client.get("max_reconnect_attempts", -1)
        self.js = self.nc.jetstream(timeout=min(_REQUEST_SECONDS, self.patience))
        try:
            await self._declare()
        except BaseException:
            await self.close()
            raise

    async def _note(self, error: Exception) -> None:
        self._last_error = error
        logger.debug("NATS: %r", error)

    async def _declare(self) -> None:
        try:
            await self.js.account_info()
        except (ServiceUnavailableError, TimeoutError) as error:
            if isinstance(error, APIError) and error.err_code != 10008:
                raise JournalError(
                    "JetStream is off on this NATS server or account. Start it with: nats-server -js"
                ) from None
        await self._place(partial(self._stream, self.logs, "log", api.RetentionPolicy.LIMITS))
        await self._place(partial(self._stream, self.work, "work", api.RetentionPolicy.WORK_QUEUE))
        await self._place(partial(self._stream, self.timers, "timer", api.RetentionPolicy.LIMITS))
        await self._place(partial(self._stream, self.stubs, "held", api.RetentionPolicy.LIMITS))
        self._objects: ObjectStore = await self._place(self._bucket)

    async def _place(self, declare: Callable[[], Awaitable[T]]) -> T:
        """A cluster that has just started may not know all its servers yet. One that has too few looks the same."""
        now = asyncio.get_running_loop().time
        deadline = now() + min(_JOIN_SECONDS, self.patience)
        while True:
            try:
                return await self.retry(declare)
            except JournalError as error:
                if not refused_with(error, _NO_PEERS) or now() > deadline:
                    raise
            await asyncio.sleep(0.1)

    async def _stream(self, name: str, subjects: str, retention: api.RetentionPolicy) -> None:
        try:
            await self._set_replicas(name)
        except NotFoundError:
            if not self.create and name == self.logs:
                raise NotFound(
                    f"this cluster has no namespace {self.namespace!r}. Name one with --namespace."
                ) from None
            config = api.StreamConfig(name=name, subjects=[self.subject(subjects, ">")], retention=retention)
            await self.js.add_stream(config, num_replicas=self._replicas, duplicate_window=60)

    async def _bucket(self) -> ObjectStore:
        name = self.namespace
        try:
            await self._set_replicas(self.objects)
        except NotFoundError:
            return await self.js.create_object_store(name, replicas=self._replicas)
        return await self.js.object_store(name)

    @property
    def _replicas(self) -> int:
        """By default three, if that many servers were given or are known to this one."""
        servers = max(len(self.servers), len(self.nc._server_info.get("connect_urls", ())))
        return self.replicas or (3 if servers >= 3 else 1)

    async def _set_replicas(self, stream: str) -> None:
        config = (await self.js.stream_info(stream)).config
        if self.replicas not in (None, config.num_replicas):
            await self.js.update_stream(config, num_replicas=self.replicas)

    async def close(self) -> None:
        if self._sender is not None:
            await asyncio.wait([self._sender])
        with suppress(OSError, nats.errors.Error):
            await self.nc.close()

    async def retry(self, request: Callable[[], Awaitable[T]]) -> T:
        """The result of a request that is safe to repeat. A refusal is a `JournalError`, caused by the server's."""
        loop, pause, tries = asyncio.get_running_loop(), 0.05, 0
        deadline = loop.time() + self.patience
        while True:
            try:
                return await request()
            except (TimeoutError, nats.errors.Error) as error:
                if isinstance(error, APIError) and error.err_code not in _PASSING:
                    raise JournalError(f"NATS refused a request: {error.description}") from error
                # A process that was frozen finds its time up at the first failure, so that one never counts.
                if self.nc.is_closed or ((tries := tries + 1) > 1 and loop.time() > deadline):
                    raise Unavailable(
                        f"NATS gave no answer for {self.patience:g} seconds ({error}). "
                        "Check that most of its servers are up, and this user's permissions."
                    ) from error
            await asyncio.sleep(pause := min(2 * pause, 1.0))

    async def get(self, stream: str = "", *, seq: int = 0, subject: str = "") -> api.RawStreamMsg | None:
        """A message of a stream, by default the journal's, if it is there.

        It is the one at `seq`, or a subject's last, or with both the subject's first from there on.
        """
        which: dict[str, Any] = {"seq": seq} if seq else {}
        if subject:
            which["next_by_subj" if seq else "last_by_subj"] = subject
        reply = await self.retry(partial(self._on_message, "GET", stream or self.logs, which, (_NO_MESSAGE,)))
        return _message_in(reply["message"]) if "message" in reply else None

    async def remove(self, stream: str, sequence: int) -> None:
        """Delete a message that holds nothing to erase, if it is there. The client can only have it overwritten."""
        await self.retry(partial(self._on_message, "DELETE", stream, {"seq": sequence, "no_erase": True}, _NOT_THERE))

    async def _on_message(self, verb: str, stream: str, request: dict[str, Any], harmless: Sequence[int]) -> Any:
        subject, seconds = f"$JS.API.STREAM.MSG.{verb}.{stream}", min(_REQUEST_SECONDS, self.patience)
        reply = json.loads((await self.nc.request(subject, json.dumps(request).encode(), seconds)).data)
        if (error := reply.get("error")) and error.get("err_code") not in harmless:
            APIError.from_error(error)
        return reply

    async def clear(self, stream: str, subjects: str) -> None:
        """Like `remove`, for all the messages on these subjects."""
        sequence = 0
        while message := await self.get(stream, seq=sequence + 1, subject=subjects):
            await self.remove(stream, sequence := message.seq or 0)

    def drop(self, sequence: int) -> None:
        """Like `remove` for the journal, without waiting. The message may stay."""
        self.tell(f"$JS.API.STREAM.MSG.DELETE.{self.logs}", json.dumps({"seq": sequence, "no_erase": True}).encode())

    async def ask(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        """Another node's reply, or `None` if nobody listens or replies."""
        try:
            return (await self.nc.request(subject, data, timeout)).data
        except nats.errors.Error:
            return None

    def tell(self, subject: str, data: bytes) -> None:
        """Send in order, without waiting. It may be lost, so nothing depends on it but speed."""
        self._outbox.append((subject, data))
        self._sender = self._sender or asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._outbox:
            with suppress(nats.errors.Error):
                await self.nc.publish(*self._outbox.popleft())
        self._sender = None

    def fits(self, data: bytes, beside: int = 0) -> bool:
        return len(data) + beside <= self.nc.max_payload - _ROOM_FOR_HEADERS

    async def wrap(self, data: bytes, beside: int = 0) -> bytes:
        """The body of a message that stands for `data`, and has `beside` more bytes in its headers."""
        if self.fits(data, beside):
            return _INLINE + data
        name = os.urandom(16).hex()
        try:
            await self._put(name, data)
        except Unavailable:
            raise
        except JournalError:
            # No log leads to these chunks, so no erasure would find them, and they would keep a full account full.
            await self.erase(self.chunks_of(name), stream=self.objects)
            raise
        return _OBJECT + name.encode()

    @property
    def chunk_bytes(self) -> int:
        return min(_CHUNK_BYTES, self.nc.max_payload // 2)

    def chunks_of(self, nuid: str) -> str:
        return f"$O.{self.namespace}.C.{nuid}"

    def _description_of(self, name: str) -> str:
        return f"$O.{self.namespace}.M.{urlsafe_b64encode(name.encode()).decode()}"

    async def _put(self, name: str, data: bytes) -> None:
        async def publish_once(subject: str, body: bytes, place: int) -> None:
            headers = {api.Header.MSG_ID.value: f"{name}.{place}"}
            await self.retry(partial(self.js.publish, subject, body, headers=headers))

        starts = range(0, len(data), size := self.chunk_bytes)
        for start in starts:
            await publish_once(self.chunks_of(name), data[start : start + size], start)
        info = api.ObjectInfo(name, self.namespace, nuid=name, size=len(data), chunks=len(starts))
        info.digest = f"SHA-256={urlsafe_b64encode(sha256(data).digest()).decode()}"
        await publish_once(self._description_of(name), json.dumps(info.as_dict()).encode(), len(data))

    async def unwrap(self, body: bytes) -> bytes:
        if not body.startswith(_OBJECT):
            return body[1:]

        async def get() -> bytes:
            chunks = io.BytesIO()
            async with asyncio.timeout(self.patience):
                await self._objects.get(body[1:].decode(), chunks)
            return chunks.getvalue()

        return await self.retry(get)

    async def discard(self, body: bytes) -> None:
        """Erase the object behind a body, if it has one."""

        async def delete() -> None:
            with suppress(NotFoundError):
                info = await self._objects.get_info(body[1:].decode())
                await self.erase(self.chunks_of(info.nuid), stream=self.objects)
                await self.clear(self.objects, self._description_of(info.name))

        if body.startswith(_OBJECT):
            await self.retry(delete)

    async def erase(self, subject: str, *, before: float = inf, stream: str = "") -> None:
        """Have the server overwrite a subject's messages, oldest first."""
        sequence = 0
        while message := await self.get(stream, seq=sequence + 1, subject=subject):
            if (sequence := message.seq or 0) >= before:
                return
            if not stream:
                await self.discard(message.data or b"")
            self.erased_from.add(stream or self.logs)
            try:
                await self.retry(partial(self.js.delete_msg, stream or self.logs, sequence))
            except JournalError:
                if await self.get(stream, seq=sequence):  # If not, a try whose reply was lost has erased it.
                    raise


def _message_in(stored: dict[str, Any]) -> api.RawStreamMsg:
    """The client's `get_msg` reads headers with the parser for e-mail, which takes longer than the request."""
    _, *lines = b64decode(stored.get("hdrs", "")).decode(errors="replace").split("\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines if line)}
    return api.RawStreamMsg(stored["subject"], stored["seq"], b64decode(stored.get("data", "")), headers=headers)


async def in_groups(request: Callable[[Any], Awaitable[T]], items: Sequence[Any]) -> list[T]:
    """Many requests, some at a time. None is still under way when a failure is raised."""
    results: list[T] = []
    for start in range(0, len(items), _GROUP):
        for result in await asyncio.gather(*map(request, items[start : start + _GROUP]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


def refused_with(error: JournalError, *codes: int) -> bool:
    return getattr(error.__cause__, "err_code", None) in codes
