"""Logs and entries as the columns of the tables."""

from hashlib import blake2b
from typing import Any

from remit.actors.journal.encoding import pack_entry
from remit.actors.journal.store import ANYONE, FullEntry, LogEntry, Query, Shelf, Whose, due_time, may_be_asking

ASKING = "asking"
"""Stored as the status of a waiting run with a question, so that the inbox passes over those that only sleep."""
NO_LISTING = (None,) * 9
"""In place of a `listing`, for a log that has not been described."""


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def digest(text: str) -> bytes:
    return blake2b(as_bytes(text), digest_size=20).digest()


def log_key(shelf: Shelf, id: str) -> bytes:
    return digest(f"{shelf}/{id}")


def conversation_key(id: str | None) -> bytes | None:
    return None if id is None else digest(id)


def principal_key(principal: Whose) -> bytes | None:
    return None if principal is ANYONE else b"" if principal is None else digest(principal)


def statuses_for(query: Query) -> list[str] | None:
    if query.asking:
        return [ASKING] if query.status is None or "waiting" in query.status else []
    if query.status is None:
        return None
    return list(({*query.status} - {ASKING}) | ({ASKING} if "waiting" in query.status else set()))


def listing(shelf: Shelf, entry: LogEntry) -> tuple[Any, ...]:
    """An entry as the fields of the type `listing`, from `status` on."""
    spent = entry.spent if shelf == "run" and isinstance(entry, FullEntry) else ()
    return (
        ASKING if may_be_asking(entry) else entry.status,
        digest(entry.actor),
        conversation_key(entry.conversation),
        principal_key(entry.principal),
        entry.created,
        entry.updated,
        due_time(entry) if shelf == "run" else None,
        spent if any(spent) else None,
        pack_entry(entry),
    )
