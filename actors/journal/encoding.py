"""Records as stored bytes: `encode` each as it is appended, `pack` those stored together, `unpack` to read them."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from remit.actors.journal.classes import Resolver, remember
from remit.actors.journal.store import Entry, Record
from remit.protocol import codec
from remit.protocol.errors import CodecError, JournalError

COMPRESS_FROM = 512
_PLAIN, _ZLIB = b"p", b"z"
_CLASS_TAG = msgpack.packb("class")


def encode(item: Record | Entry) -> bytes:
    """A snapshot that later changes to the value do not reach. Raises `CodecError`."""
    data = codec.encode(list(item))
    if _CLASS_TAG in data:
        remember(item[-1])
    return data


def pack(encoded: Sequence[bytes]) -> bytes:
    """One block: a checksum, a method byte, then the items, compressed if that pays."""
    body: bytes = msgpack.Packer(buf_size=1024).pack(encoded)
    if len(body) >= COMPRESS_FROM and len(smaller := zlib.compress(body)) < len(body):
        body = _ZLIB + smaller
    else:
        body = _PLAIN + body
    return zlib.crc32(body).to_bytes(4) + body


def unpack(blocks: Iterable[bytes]) -> list[Record]:
    """The records of these blocks, in order. A value of a class that is not loaded comes back as its fields."""
    resolve = Resolver()
    return [Record(*fields) for block in blocks for fields in _items(block, resolve)]


def unpack_entry(block: bytes) -> Entry:
    return Entry(*_items(block, None)[0])


def _items(block: bytes, resolve: codec.Resolve | None) -> list[Any]:
    if not isinstance(block, bytes) or len(block) < 5 or zlib.crc32(block[4:]).to_bytes(4) != block[:4]:
        raise JournalError("a record is corrupt: it does not match its checksum. Restore a backup, or delete this log.")
    body = zlib.decompress(block[5:]) if block[4:5] == _ZLIB else block[5:]
    try:
        return [codec.decode(data, resolve) for data in msgpack.unpackb(body)]
    except CodecError as error:
        raise JournalError(f"a record cannot be rebuilt; has a class in it changed since? {error}") from error
