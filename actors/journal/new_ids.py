"""The ids that Remit makes. They have no digits, so no redactor takes one for a card number or a phone number."""

import os
import re

# With no vowels they spell no words.
_LETTERS = "bcdfghjkmnpqrstv"
_LETTER_OF_BYTE = _LETTERS.encode() * 16

ID_CHARACTER = f"[{_LETTERS}0-9a-f]"
"""A pattern for one character of such an id, or of a stored one in hexadecimal."""


def new_id(length: int = 16) -> str:
    """A random id, like that of a run. Each letter holds four bits, and no redactor takes it for a number."""
    return in_letters(os.urandom(length))


def id_from(data: bytes, length: int = 16) -> str:
    """An id of up to 32 letters like those of `new_id`, which is always the same for the same `data`."""
    from hashlib import sha256

    return in_letters(sha256(data).digest()[:length])


def report_id(run_id: str, retries: int) -> str:
    """Each retry of a spawned run is reported by a turn of its own."""
    return f"{run_id}-result" + (f"-{retries + 1}" if retries else "")


def work_reported_by(run_id: str) -> str | None:
    """If this is the id of a turn that tells how a spawned run ended, the id of that run."""
    found = re.fullmatch(rf"({ID_CHARACTER}{{16}})-result(-[0-9]+)?", run_id)
    return found[1] if found else None


def in_letters(digest: bytes) -> str:
    """One letter for each byte."""
    return digest.translate(_LETTER_OF_BYTE).decode()
