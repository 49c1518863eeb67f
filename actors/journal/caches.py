"""The caches of conversations in this process, which must let go of what is erased from a journal."""

import threading
from collections.abc import Collection
from typing import Protocol
from weakref import WeakSet


class Cache(Protocol):
    def drop(self, id: str) -> None:
        """It may be called from any thread."""


_caches: WeakSet[Cache] = WeakSet()
_guard = threading.Lock()


def register(cache: Cache) -> None:
    with _guard:
        _caches.add(cache)


def drop(ids: Collection[str]) -> None:
    """From every cache, since several stores may stand for one journal. A namesake elsewhere is only read again."""
    with _guard:
        caches = list(_caches)
    for cache in caches:
        for id in ids:
            cache.drop(id)
