"""What a document may cost. Providers charge a PDF by the page, as an image and its text, whatever its bytes."""

from base64 import b64decode
from collections.abc import Sequence
from io import BytesIO

from pypdf import PdfReader

from remit.actors.models.base import Model
from remit.protocol.content import Block

PAGE_TOKENS = 10_000


def most_tokens_of(documents: Sequence[Block], models: Sequence[Model]) -> int:
    """Blocks while it parses. What no model accepts is never sent."""
    sources = [block["source"] for block in documents]
    return sum(_most_tokens(s["data"]) for s in sources if any(model.accepts(s["media_type"]) for model in models))


def _most_tokens(data: str) -> int:
    try:
        return len(PdfReader(BytesIO(b64decode(data))).pages) * PAGE_TOKENS or len(data)
    except Exception:  # A damaged file can raise anything, and the provider may still read it.
        return len(data)
