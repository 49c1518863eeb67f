"""Lets parallel calls of one run, whose prompts begin alike, write that beginning to the prompt cache once.

A cache entry can be read only after the reply that writes it has begun, so calls that start together would each pay to
write it. The first goes ahead, and the others wait for its first stream event.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from remit.actors.models.anthropic_request import EncodedTranscript, PrefixEnd
from remit.actors.models.base import Request, Turn
from remit.actors.models.hosted import encode

LONG_PREFIX = 4096
"""Bytes: about 1,024 tokens, below which many models cache nothing."""
GATHER_SECONDS = 0.02
"""How long a call waits for others like it. Parallel calls can start a few milliseconds apart, since each may first
write to the journal. The wait is small beside a model call over a long prompt."""
WARM_SECONDS = 270
"""How long a prefix is taken to stay in the cache: a little under the five minutes that the API keeps it."""
REMEMBERED = 1024


class PrefixCoordinator:
    """Finds the prefix that parallel calls share, and holds back all but one of them until it is in the cache.

    There are two kinds of prefix: the `offer`, which is the encoded tools and system prompt, and the offer with the
    start of the messages. Each is known by its hash. Only the first request of a transcript is ever held back.
    """

    def __init__(self) -> None:
        self._gathering: dict[Hashable, _Group] = {}
        self._writing: dict[Hashable, asyncio.Event] = {}
        self._warm_until: dict[int, float] = {}
        self._last_ends: dict[int, tuple[PrefixEnd, int]] = {}

    @asynccontextmanager
    async def admit(
        self, request: Request, offer: bytes, encoded: EncodedTranscript
    ) -> AsyncIterator[Callable[[], None]]:
        """Wait until this call may go. Yields a function to call at its first stream event."""
        prefixes: list[int] = []
        claimed: list[Hashable] = []
        run = (asyncio.get_running_loop(), request.run_id)

        def release() -> None:
            while claimed:
                self._writing.pop(claimed.pop()).set()

        def started() -> None:
            for prefix in prefixes:
                _remember(self._warm_until, prefix, time.monotonic() + WARM_SECONDS)
            release()

        try:
            if encoded.opening and request.settings.cache != "off":
                prefixes += [hash(offer)] if len(offer) >= LONG_PREFIX else []
                if shared := await self._shared_prefix(run, request.messages, offer, encoded):
                    encoded.split(request.transcript, shared[0])
                    prefixes.append(shared[1])
            for prefix in prefixes:
                if self._warm_until.get(prefix, 0) > time.monotonic():
                    continue
                if writing := self._writing.get((run, prefix)):
                    await writing.wait()
                else:
                    self._writing[run, prefix] = asyncio.Event()
                    claimed.append((run, prefix))
            yield started
        finally:
            release()

    async def _shared_prefix(
        self, run: Hashable, turns: list[Turn], offer: bytes, encoded: EncodedTranscript
    ) -> tuple[PrefixEnd, int] | None:
        """Where this call's messages begin to differ from those of the parallel calls, and a hash of all before."""
        start = b"".join(encoded.turns)[:LONG_PREFIX]
        if len(start) < LONG_PREFIX:
            return None
        family = hash((offer, start))
        group = self._gathering.setdefault((run, family), _Group())
        group.members.append(turns)
        arrived = 0
        try:
            while arrived < len(group.members):
                arrived = len(group.members)
                await asyncio.sleep(GATHER_SECONDS)
        finally:
            if self._gathering.get((run, family)) is group:
                del self._gathering[run, family]
                if len(group.members) > 1 and (end := _common_end(group.members)):
                    group.shared = end, _hash_prefix(offer, turns, end)
                    _remember(self._last_ends, family, group.shared)
        # A call that a limit on concurrency delayed finds no group. It can still use the last group's cached prefix.
        last = self._last_ends.get(family)
        return group.shared or (last if last and _hash_prefix(offer, turns, last[0]) == last[1] else None)


class _Group:
    """The messages of calls that began alike and arrived together, and the prefix that they turned out to share."""

    def __init__(self) -> None:
        self.members: list[list[Turn]] = []
        self.shared: tuple[PrefixEnd, int] | None = None


def _common_end(members: Sequence[list[Turn]]) -> PrefixEnd | None:
    end = None
    for turn_index, turns in enumerate(zip(*members, strict=False)):
        for block_index, blocks in enumerate(zip(*(turn["content"] for turn in turns), strict=False)):
            if any(block != blocks[0] for block in blocks):
                offset = _natural_break(_common_start([block.get("text", "") for block in blocks]))
                return PrefixEnd(turn_index, block_index, offset) if offset else end
            end = PrefixEnd(turn_index, block_index, 0)
        if len({len(turn["content"]) for turn in turns}) > 1:
            break
    return end


def _common_start(texts: list[str]) -> str:
    first, last = min(texts), max(texts)
    return first[: bisect_left(range(len(first)), True, key=lambda at: not last.startswith(first[: at + 1]))]


def _natural_break(text: str) -> int:
    """An offset near the end, after a line or a word if there is one, that leaves neither side blank. Else 0."""
    text = text.rstrip()
    near_end = max(0, len(text) - 400)
    offset = text.rfind("\n", near_end) + 1 or text.rfind(" ", near_end) + 1 or len(text) - 1
    return offset if offset > 0 and text[:offset].strip() else 0


def _hash_prefix(offer: bytes, turns: list[Turn], end: PrefixEnd) -> int:
    """A hash of the request up to `end`, or 0 if these turns have no such place."""
    blocks = turns[end.turn]["content"] if end.turn < len(turns) else []
    if end.block >= len(blocks) or (end.offset and not blocks[end.block].get("text", "")[end.offset :].strip()):
        return 0
    return hash((offer, encode([turns[: end.turn], end.apply(turns[end.turn])[: end.block + 1]])))


def _remember(recent: dict[int, Any], key: int, value: object) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > REMEMBERED:
        recent.pop(next(iter(recent)), None)
