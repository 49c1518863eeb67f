"""Claims on logs, as locks on single bytes of a side file. The kernel drops them the moment a process dies."""

import errno
import fcntl
import os
import threading
from hashlib import blake2b
from pathlib import Path

# These locks belong to the process, and closing any descriptor of the file drops them all. So the stores of a
# process share one descriptor for each file, and settle among themselves who holds what.
_guard = threading.Lock()
_open: dict[tuple[int, int, int], "Claims"] = {}


class Claims:
    def __init__(self, descriptor: int, identity: tuple[int, int, int]) -> None:
        self._descriptor = descriptor
        self._identity = identity
        self._held: set[int] = set()
        self._users = 0

    @staticmethod
    def open(path: Path) -> "Claims":
        with _guard:
            if not path.exists() or (claims := _open.get(_identify(path))) is None:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                identity = _identify(path)
                claims = _open[identity] = Claims(descriptor, identity)
            claims._users += 1
            return claims

    def close(self) -> None:
        with _guard:
            self._users -= 1
            if not self._users:
                del _open[self._identity]
                os.close(self._descriptor)

    def take(self, key: bytes) -> int | None:
        """A ticket to `drop` later, or None if the key is held."""
        offset = int.from_bytes(blake2b(key, digest_size=8).digest()) >> 2
        with _guard:
            if offset in self._held:
                return None
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return None
                raise
            self._held.add(offset)
        return offset

    def drop(self, ticket: int) -> None:
        with _guard:
            self._held.remove(ticket)
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, ticket)


def _identify(path: Path) -> tuple[int, int, int]:
    """With the process id, since a forked child inherits this module's state but none of the locks."""
    status = path.stat()
    return os.getpid(), status.st_dev, status.st_ino
