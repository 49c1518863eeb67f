"""Records as stored bytes.

Each record is encoded as it is appended. Those that are stored together are packed into a block: a checksum, a method
byte, and then a list of the format's number and the records, compressed if that pays. In a long log a block may be
chained, which is compressed with the end of the chained blocks before it as zlib's dictionary.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgpack

from remit.actors.journal import cluster_records, origins  # noqa: F401  Any reader must know their kinds of record.
from remit.actors.journal.classes import Resolver, remember
from remit.actors.journal.records import KINDS, Record, Unreadable
from remit.actors.journal.store import FullEntry, LogEntry
from remit.protocol import codec
from remit.protocol.errors import CodecError, JournalError

if TYPE_CHECKING:
    from remit.actors.journal.format_1.records import Format1Reader

FORMAT = 2
COMPRESS_FROM = 1_024
_FORMAT_ITEM = bytes([FORMAT])
_PLAIN, _ZLIB, _CHAINED = b"p", b"z", b"c"
# A shorter log would gain little for the time and the memory that chaining takes.
_CHAIN_FROM = 16_384
_DICTIONARY_BYTES = 8_192
_ZLIB_HEADER_BYTES, _ADLER_BYTES = 2, 4
_RESTORE = "Restore a backup, or delete this log."
_CLASS_TAG = msgpack.packb("class")


class _CopyingDecoder(codec.Decoder):
    def _array(self, items: list[Any]) -> Any:
        # In a set or as a key an object has to be rebuilt, since a list has no hash.
        if len(items) > 3 and items[1] == "class" and not self._needs_classes:
            return items
        return super()._array(items)


class LogCodec:
    """Encodes and decodes the records of one log, in order. A large value that recurs in the log is stored once.

    With `to_copy`, a user's objects are not rebuilt, and are encoded again just as they were stored.
    """

    __slots__ = ("_decoder", "_dictionary", "_format_1", "_large", "_last_checksum", "_size")

    def __init__(self, to_copy: bool = False) -> None:
        self._decoder = _CopyingDecoder if to_copy else codec.Decoder
        self._large: codec.LargeValues | None = None
        self._format_1: Format1Reader | None = None
        self._dictionary, self._last_checksum = bytearray(), b""
        self._size = 0

    def encode(self, record: Record) -> bytes:
        """A snapshot that later changes to the record's values do not reach. Raises `CodecError`."""
        fields = [record.kind, *type(record).values_of(record)]
        data = codec.encode(fields)
        if data.find(_CLASS_TAG) >= 0:  # `in` first tries its operand as a number, which takes longer than the search.
            remember(fields)
        if len(data) < codec.LARGE:
            return data
        self._large = self._large or codec.LargeValues()
        return self._large.encode(fields)

    def pack(self, encoded: Sequence[bytes]) -> bytes:
        """The log's next block. If it is lost, no later one may be stored, since those could not be read."""
        if self._size < _CHAIN_FROM:
            block = pack(encoded)
        else:
            body, compressor = _body([_FORMAT_ITEM, *encoded]), zlib.compressobj(zdict=self._dictionary)
            block = _with_checksum(_CHAINED + compressor.compress(body) + compressor.flush())
            self._extend_dictionary(body)
        self._count(block)
        return block

    def ends_with(self, block: bytes) -> bool:
        """Whether this is the last block that it packed or decoded."""
        return block[:4] == self._last_checksum

    def _unpack(self, block: bytes) -> list[bytes]:
        body = _body_in(block, self._dictionary)
        if block[4:5] == _CHAINED:
            self._extend_dictionary(body)
        self._count(block)
        items: list[bytes] = msgpack.unpackb(body)
        return items

    def _extend_dictionary(self, body: bytes) -> None:
        self._dictionary += body[-_DICTIONARY_BYTES:]
        del self._dictionary[:-_DICTIONARY_BYTES]

    def _count(self, block: bytes) -> None:
        self._size, self._last_checksum = self._size + len(block), block[:4]

    def decode(self, blocks: Iterable[bytes]) -> list[Record]:
        """The records of the log's next blocks. A value of a class that is not loaded comes back as its fields."""
        self._large = self._large or codec.LargeValues()
        resolve, records = Resolver(), list[Record]()
        decoder = self._decoder(resolve, self._large)
        try:
            for block in blocks:
                first, *items = self._unpack(block)
                if first == _FORMAT_ITEM:
                    for data in items:
                        fields = decoder.decode(data)
                        if (kind := fields.pop(0)) not in KINDS:
                            raise JournalError(f"it has a record of the unknown kind {kind!r}. Upgrade Remit.")
                        records.append(KINDS[kind](*fields))
                        if decoder.misfits:
                            _note_misfits(records, decoder)
                elif first[0] > FORMAT:
                    raise JournalError(f"it has format {first[0]}, and this Remit reads {FORMAT}. Upgrade Remit.")
                else:
                    records += self._decode_format_1([first, *items], resolve)
        except CodecError as error:
            raise JournalError(f"a record cannot be rebuilt: {error}") from error
        return records

    def _decode_format_1(self, items: list[bytes], resolve: Resolver) -> Iterable[Record]:
        from remit.actors.journal.format_1.records import Format1Reader

        reader = self._format_1 = self._format_1 or Format1Reader()
        decoder = reader.decoder(self._decoder, resolve)
        for data in items:
            records = reader.upgrade(*decoder.decode(data))
            _note_misfits(records, decoder)
            yield from records


def _note_misfits(records: list[Record], decoder: codec.Decoder) -> None:
    if decoder.misfits and records:
        last = records[-1]
        records.append(Unreadable(last.step, last.actor, last.time, decoder.misfits[0]))
    decoder.misfits.clear()


def pack(encoded: Sequence[bytes]) -> bytes:
    """One block of encoded records."""
    return _block([_FORMAT_ITEM, *encoded])


def pack_alone(record: Record) -> bytes:
    """A block that belongs to no log, as for a message between processes."""
    return pack([LogCodec().encode(record)])


def unpack_alone(block: bytes) -> Record:
    return LogCodec().decode([block])[0]


def pack_entry(entry: LogEntry) -> bytes:
    """An entry of a listing as one block."""
    return _block([codec.encode(fields_of(entry))])


def unpack_entry(block: bytes) -> LogEntry:
    """Undoes `pack_entry`."""
    return entry_of(codec.decode(msgpack.unpackb(_body_in(block))[0], Resolver()))


def fields_of(entry: LogEntry) -> list[Any]:
    if not isinstance(entry, FullEntry):
        return list(entry)
    return [*entry, list(entry.spent), list(entry.asked), entry.due, *entry.deaths]


def entry_of(fields: Sequence[Any]) -> LogEntry:
    if len(fields) <= len(LogEntry._fields):
        return LogEntry(*fields)
    entry = FullEntry(*fields[:-5])
    entry.spent, entry.asked, entry.due, deaths, length = fields[-5:]
    entry.deaths = deaths, length
    return entry


def _body(items: Sequence[bytes]) -> bytes:
    body: bytes = msgpack.Packer(buf_size=1024).pack(items)
    return body


def _block(items: Sequence[bytes]) -> bytes:
    body = _body(items)
    if len(body) >= COMPRESS_FROM and len(smaller := zlib.compress(body)) < len(body):
        return _with_checksum(_ZLIB + smaller)
    return _with_checksum(_PLAIN + body)


def _with_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4) + data


def _body_in(block: bytes, dictionary: bytes | bytearray = b"") -> bytes:
    if not isinstance(block, bytes) or len(block) < 5 or zlib.crc32(block[4:]).to_bytes(4) != block[:4]:
        raise JournalError(f"a record is corrupt: it does not match its checksum. {_RESTORE}")
    if (method := block[4:5]) == _PLAIN:
        return block[5:]
    try:
        return _inflated(block[5:], dictionary if method == _CHAINED else b"")
    except zlib.error as error:
        raise JournalError(f"a record is corrupt: it does not follow from those before it. {_RESTORE}") from error


def _inflated(stream: bytes, dictionary: bytes | bytearray) -> bytes:
    """zlib's header is passed over, since to check the dictionary against it takes four times as long as the rest."""
    start = _ZLIB_HEADER_BYTES + (_ADLER_BYTES if dictionary else 0)
    body = zlib.decompressobj(-zlib.MAX_WBITS, dictionary).decompress(stream[start:])
    if not stream.endswith(zlib.adler32(body).to_bytes(_ADLER_BYTES)):
        raise zlib.error("incorrect data check")
    return body
