"""Claims on logs, as locks on single bytes of side files. The kernel drops them the moment a process dies."""

import errno
import fcntl
import os
import struct
import sys
import threading
from contextlib import ExitStack
from hashlib import blake2b
from pathlib import Path

# The kernel searches a file's locks one by one, so they are spread over several.
_FILES = 16
_FLOCK = struct.Struct("hhqqi4x")
# The bytes on which SQLite shows that a file is in use: suffix, start, length.
_IN_USE = (("", 0x4000_0002, 510), ("-shm", 128, 1))
# The stores of a process share one set of descriptors for each journal, and settle among themselves who holds what.
_guard = threading.Lock()
_open: dict[tuple[int, int], "Claims"] = {}

# A classic lock is dropped when its process closes any descriptor of the file, as copying the folder does.
# Linux has a kind that belongs to one descriptor.
if sys.platform == "linux":

    def _lock(descriptor: int, kind: int, start: int, length: int = 1) -> None:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _is_locked(descriptor: int, start: int) -> bool:
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)

else:

    def _lock(descriptor: int, kind: int, start: int, length: int = 1) -> None:
        fcntl.lockf(
            descriptor, fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX | fcntl.LOCK_NB, length, start
        )

    def _is_locked(descriptor: int, start: int) -> bool:
        try:
            _lock(descriptor, fcntl.F_WRLCK, start)
        except (BlockingIOError, PermissionError):
            return True
        _lock(descriptor, fcntl.F_UNLCK, start)
        return False


class Claims:
    def __init__(self, journal: Path, identity: tuple[int, int]) -> None:
        self._identity = identity
        self._held: set[int] = set()
        self._users = 0
        (folder := Path(f"{journal}-locks")).mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as closing:

            def opened(path: Path | str, flags: int) -> int:
                closing.callback(os.close, descriptor := os.open(path, flags, 0o600))
                return descriptor

            self._files = [opened(folder / str(number), os.O_RDWR | os.O_CREAT) for number in range(_FILES)]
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
        status = journal.stat()
        identity = status.st_dev, status.st_ino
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

    def take(self, key: bytes) -> int | None:
        """The lock, to `drop` later, or None if the key is held."""
        offset = _offset(key)
        with _guard:
            if offset in self._held:
                return None
            try:
                _lock(self._files[offset % _FILES], fcntl.F_WRLCK, offset)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return None
                raise
            self._held.add(offset)
        return offset

    def is_held(self, key: bytes) -> bool:
        with _guard:
            return (offset := _offset(key)) in self._held or _is_locked(self._files[offset % _FILES], offset)

    def drop(self, lock: int) -> None:
        with _guard:
            self._held.remove(lock)
            _lock(self._files[lock % _FILES], fcntl.F_UNLCK, lock)


def _offset(key: bytes) -> int:
    return int.from_bytes(blake2b(key, digest_size=8).digest()) >> 2


def _let_go_in_child() -> None:
    """A forked child would otherwise keep its parent's claims alive after the parent died."""
    while _open:
        _open.popitem()[1]._closing.close()


os.register_at_fork(after_in_child=_let_go_in_child)
