"""The store that a `journal=` argument stands for."""

import os
import re
from importlib.util import find_spec

from remit.actors.journal.memory import MemoryStore
from remit.actors.journal.store import Store
from remit.protocol.errors import DefinitionError, NotFound, missing_extra

POSTGRES_URL = r"(?i)\s*postgres(ql)?(\+\w+)?://"


def store_for(journal: str | os.PathLike[str] | Store | None, create: bool = True) -> Store:
    """Without `create`, a server must have the journal already."""
    if journal is None or isinstance(journal, Store):
        return MemoryStore() if journal is None else journal
    if isinstance(journal, str) and journal.lstrip().lower().startswith("nats://"):
        if find_spec("nats") is None:
            raise DefinitionError(missing_extra("a journal on NATS", "cluster"))
        from remit.actors.journal.nats.store import NatsStore

        return NatsStore(journal, create=create)
    if isinstance(journal, str) and re.match(POSTGRES_URL, journal):
        from remit.actors.journal.postgres.store import PostgresStore

        return PostgresStore(journal, create=create)
    from remit.actors.journal.sqlite.store import SqliteStore

    return SqliteStore(journal)


def existing_store(journal: str | os.PathLike[str] | Store) -> Store:
    if not (isinstance(journal, Store) or "://" in os.fspath(journal) or os.path.isfile(os.path.expanduser(journal))):
        raise NotFound(f"there is no journal at {os.fspath(journal)}")
    return store_for(journal, create=False)
