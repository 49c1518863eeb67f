"""The store that a `journal=` argument stands for."""

import os

from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.store import Store


def store_for(journal: str | os.PathLike[str] | Store | None) -> Store:
    if journal is None or isinstance(journal, Store):
        return MemoryStore() if journal is None else journal
    from remit.actors.journal.sqlite import SqliteStore

    return SqliteStore(journal)
