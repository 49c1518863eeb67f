"""Fingerprints tell whether a replay asks for a step with the inputs that it was recorded with.

Most inputs are one text. `canonical` is for all others, and is imported on first use to keep start-up short.
"""

from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from typing import Any

Fingerprint = bytes | Callable[[Any], bool]
"""A digest, then a mark for each field of the objects among the inputs. A migration may give a test in its place."""

_DIGEST_BYTES = 8
_BLANK = blake2b(digest_size=_DIGEST_BYTES)


def fingerprint_of(inputs: Any) -> bytes:
    """A short digest of any value that a journal can hold. Equal values have the same, in any process."""
    if type(inputs) is str:
        return _digest(inputs.encode(errors="surrogatepass"))
    form = _canonical().CanonicalForm(None)
    digest = _digest(form.bytes_of(inputs))
    return digest + b"".join(sorted(form.marks)) if form.marks else digest


def fits(recorded: Fingerprint, today: bytes, inputs: Any) -> bool:
    """Whether `inputs`, whose fingerprint is `today`, are those that were recorded."""
    if not isinstance(recorded, bytes):
        return recorded(inputs)
    if recorded[:_DIGEST_BYTES] == today[:_DIGEST_BYTES]:
        return True
    from remit.actors.journal.canonical import MARK_BYTES, CanonicalForm

    # A class may have gained a field since. While that field has its default, the input is the same.
    marks = {recorded[start : start + MARK_BYTES] for start in range(_DIGEST_BYTES, len(recorded), MARK_BYTES)}
    return _digest(CanonicalForm(marks).bytes_of(inputs)) == recorded[:_DIGEST_BYTES]


@cache
def _canonical() -> Any:
    """An import statement takes a microsecond, even of a module that is loaded."""
    from remit.actors.journal import canonical

    return canonical


def _digest(data: bytes) -> bytes:
    hasher = _BLANK.copy()
    hasher.update(data)
    return hasher.digest()
