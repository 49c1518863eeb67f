"""Claims on logs, as locks on side files that stay empty. The kernel drops them the moment a process dies.

A lock says two things, by where it starts and by its length. Each node locks a *seat* in one file, and the length of
that lock is a random number; the two are its name. A claim starts at the hash of its log, and its length tells whose
seat it is.
"""

import errno
import fcntl
import os
import struct
import sys
import threading
from contextlib import ExitStack
from hashlib import blake2b
from itertools import count
from pathlib import Path

from remit.protocol.errors import JournalError

# The kernel searches a file's locks one by one, so they are spread over several.
_FILES = 16
_SEAT_BITS = 44
# The length of a claim from seat 0. A shorter lock names nobody.
_SHORTEST_CLAIM = 2
_END = 2**63 - 1
# The bytes on which SQLite shows that a file is in use: suffix, start, length.
_IN_USE = (("", 0x4000_0002, 510), ("-shm", 128, 1))
# The stores of a process share one set of descriptors for each journal, and settle among themselves who holds what.
_guard = threading.Lock()
_open: dict[tuple[int, int], "Claims"] = {}
_open_in_parent: set[tuple[int, int]] = set()

# A classic lock is dropped when its process closes any descriptor of the file, as copying the folder does.
# Linux has a kind that belongs to one descriptor.
if sys.platform == "linux":
    _FLOCK = struct.Struct("hhqqi4x")

    def _lock(descriptor: int, kind: int, start: int, length: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _lock_within(descriptor: int, start: int, length: int) -> tuple[int, int] | None:
        """The start and length of one of the locks that other processes have there."""
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0))
        kind, _, start, length, _ = _FLOCK.unpack(found)
        return None if kind == fcntl.F_UNLCK else (start, length)

else:
    _FLOCK = struct.Struct("qqihh")

    def _lock(descriptor: int, kind: int, start: int, length: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_SETLK, _FLOCK.pack(start, length, 0, kind, os.SEEK_SET))

    def _lock_within(descriptor: int, start: int, length: int) -> tuple[int, int] | None:
        found = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(start, length, 0, fcntl.F_WRLCK, os.SEEK_SET))
        start, length, _, kind, _ = _FLOCK.unpack(found)
        return None if kind == fcntl.F_UNLCK else (start, length)


def _try_lock(descriptor: int, start: int, length: int) -> bool:
    try:
        _lock(descriptor, fcntl.F_WRLCK, start, length)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


class Claims:
    def __init__(self, journal: Path, identity: tuple[int, int]) -> None:
        self._identity = identity
        self._held: dict[int, str] = {}
        self._seats: dict[str, int] = {}
        self._users = 0
        self.folder = folder = Path(f"{journal}-locks")
        folder.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as closing:

            def opened(path: Path | str, flags: int) -> int:
                closing.callback(os.close, descriptor := os.open(path, flags, 0o600))
                return descriptor

            self._files = [opened(folder / str(number), os.O_RDWR | os.O_CREAT) for number in range(_FILES)]
            self._seats_file = opened(folder / "nodes", os.O_RDWR | os.O_CREAT)
            # For the scrubber, which could not close a descriptor of its own without dropping SQLite's locks.
            self.journal_file = opened(journal, os.O_RDWR if os.access(journal, os.W_OK) else os.O_RDONLY)
            # SQLite's own locks are classic. Without them, another process would take itself for the journal's last
            # user, and delete the WAL that this one goes on writing to. So they are doubled.
            self._doubles = []
            for suffix, start, length in _IN_USE if sys.platform == "linux" else ():
                self._doubles.append(descriptor := opened(f"{journal}{suffix}", os.O_RDONLY))
                _lock(descriptor, fcntl.F_RDLCK, start, length)
            self._closing = closing.pop_all()

    @staticmethod
    def open(journal: Path) -> "Claims":
        """Call while connected to the journal."""
        identity = _identity_of(journal)
        claims = _open[identity] = _open.get(identity) or Claims(journal, identity)
        claims._users += 1
        return claims

    def leave(self) -> ExitStack:
        """Disconnect from the journal inside this block, so that the last user's SQLite can tidy up."""
        self._users -= 1
        if self._users:
            return ExitStack()
        del _open[self._identity]
        for descriptor in self._doubles:
            _lock(descriptor, fcntl.F_UNLCK, 0, 0)
        return self._closing

    # Nodes.

    def add_node(self) -> str:
        length = 1 + int.from_bytes(os.urandom(5))
        with _guard:
            free = (seat for seat in count() if seat not in self._seats.values())
            seat = next(seat for seat in free if _try_lock(self._seats_file, seat << _SEAT_BITS, length))
            self._seats[node := _name(seat << _SEAT_BITS, length)] = seat
        return node

    def remove_node(self, node: str) -> None:
        with _guard:
            _lock(self._seats_file, fcntl.F_UNLCK, self._seats.pop(node) << _SEAT_BITS, 1 << _SEAT_BITS)

    def nodes(self) -> list[str]:
        """The live ones."""
        nodes, unsearched = list(self._seats), [(0, _END)]
        while unsearched:
            start, end = unsearched.pop()
            if start < end and (found := _lock_within(self._seats_file, start, end - start)):
                nodes.append(_name(*found))
                unsearched += (start, found[0]), (sum(found), end)
        return nodes

    def is_live(self, node: str) -> bool:
        seat = node.partition("-")[0]
        return node in self._seats or (seat.isdecimal() and len(seat) < 6 and self._node_at(int(seat)) == node)

    def _node_at(self, seat: int) -> str | None:
        """Only of another process."""
        found = _lock_within(self._seats_file, seat << _SEAT_BITS, 1)
        return _name(*found) if found else None

    # Claims.

    def take(self, key: bytes, node: str) -> int | None:
        """The lock, to `drop` later, or None if the key is held."""
        offset, length = _offset(key), _SHORTEST_CLAIM + self._seats[node]
        with _guard:
            if offset in self._held or not _try_lock(self._files[offset % _FILES], offset, length):
                return None
            self._held[offset] = node
        return offset

    def is_held(self, key: bytes) -> bool:
        return (offset := _offset(key)) in self._held or bool(_lock_within(self._files[offset % _FILES], offset, 1))

    def holder(self, key: bytes) -> str | None:
        if node := self._held.get(offset := _offset(key)):
            return node
        _, length = _lock_within(self._files[offset % _FILES], offset, 1) or (0, 0)
        return self._node_at(length - _SHORTEST_CLAIM) if length >= _SHORTEST_CLAIM else None

    def drop(self, lock: int) -> None:
        with _guard:
            length = _SHORTEST_CLAIM + self._seats[self._held.pop(lock)]
            _lock(self._files[lock % _FILES], fcntl.F_UNLCK, lock, length)


def _name(start: int, length: int) -> str:
    return f"{start >> _SEAT_BITS}-{length:x}"


def _offset(key: bytes) -> int:
    return int.from_bytes(blake2b(key, digest_size=8).digest()) >> 2


def _identity_of(journal: Path) -> tuple[int, int]:
    status = journal.stat()
    return status.st_dev, status.st_ino


def refuse_if_parent_had_open(journal: Path) -> None:
    """SQLite in a forked child believes that it has the parent's locks, even on a new connection, and takes none."""
    if _open_in_parent and journal.exists() and _identity_of(journal) in _open_in_parent:
        raise JournalError(
            f"The journal {journal} was open when the process forked, and SQLite cannot use it safely in the child. "
            'Open it after the fork, or start the child with multiprocessing\'s "spawn" method.'
        )


def _let_go_in_child() -> None:
    """A forked child would otherwise keep its parent's claims alive after the parent died."""
    _guard.release()
    _open_in_parent.update(_open)
    while _open:
        _open.popitem()[1]._closing.close()


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_let_go_in_child)
