"""Getting erased messages out of the Raft logs of a replicated stream.

Each server keeps a copy of recent messages in such a log, and no request compacts it. But a server does that by itself
once the log has grown by 8 MiB. So filler is written to the stream, and removed again.
"""

import asyncio
import logging
import os
from functools import partial

from remit.actors.journal.nats.wire import Wire
from remit.protocol.errors import JournalError

logger = logging.getLogger("remit")

# A compaction may spare the 4 MiB file that it falls in. Within 8 MiB after that file's end, another one follows.
_FILLER_BYTES = 13 * 2**20
# A server that is up answers its leader every second.
_SILENT_NANOSECONDS = 2e9
_CATCH_UP_SECONDS = 3.0


class RaftCompactor:
    def __init__(self, wire: Wire) -> None:
        self._wire, self._one_at_a_time = wire, asyncio.Lock()
        self._filler_subjects = {wire.logs: wire.subject("log", "filler"), wire.objects: wire.chunks_of("filler")}

    async def compact(self) -> None:
        """The streams that this node has erased from. One for which it fails is tried again at the next call."""
        erased_from = self._wire.erased_from
        async with self._one_at_a_time:
            for stream in sorted(erased_from):
                erased_from.remove(stream)
                try:
                    await self._compact(stream)
                except BaseException as error:
                    erased_from.add(stream)
                    if not isinstance(error, JournalError):
                        raise
                    logger.warning("What was erased from %s may stay in the files of NATS: %s", stream, error)

    async def _compact(self, stream: str) -> None:
        wire, subject = self._wire, self._filler_subjects[stream]
        # A server that lacks compacted entries is sent a summary instead, and then deletes without overwriting.
        if not await self._wait_for_followers(stream):
            return
        filler = os.urandom(wire.chunk_bytes)  # The server compresses what it can.
        previous = 0
        try:
            for _ in range(0, _FILLER_BYTES, len(filler)):
                sequence = (await wire.retry(partial(wire.js.publish, subject, filler))).seq
                # One behind, since the server shrinks a file only at a removal that follows the start of the next file.
                if previous:
                    await wire.remove(stream, previous)
                previous = sequence
        finally:
            await wire.clear(stream, subject)
        await self._wait_for_followers(stream)

    async def _wait_for_followers(self, stream: str) -> bool:
        """Until each has all that the stream has now. False if there are none."""
        wire, now, caught_up = self._wire, asyncio.get_running_loop().time, set[str | None]()
        deadline = now() + _CATCH_UP_SECONDS
        while True:
            cluster = (await wire.retry(partial(wire.js.stream_info, stream))).cluster
            followers = (cluster and cluster.replicas) or []
            caught_up.update(each.name for each in followers if each.current and not each.lag)
            if not (behind := [each for each in followers if each.name not in caught_up]):
                return bool(followers)
            if now() > deadline or any(each.offline or (each.active or 0) > _SILENT_NANOSECONDS for each in behind):
                raise JournalError(f"the server {behind[0].name} is down or behind. The manual says how to clear it.")
            await asyncio.sleep(0.01)
