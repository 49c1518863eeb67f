"""Standard input and output, kept for the protocol alone."""

import asyncio
import io
import os
import sys
import threading
from contextlib import suppress
from functools import cache

from remit.protocol.errors import DefinitionError

MAX_MESSAGE_BYTES = 64 * 1024 * 1024


@cache
def reserve() -> tuple[int, int]:
    """Move the protocol to descriptors of its own. For the rest of the process's life, whatever Python code, a C
    library or a child process prints goes to stderr, and whatever reads stdin finds it empty."""
    reserved = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    return reserved


async def streams() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    incoming, outgoing = reserve()
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MAX_MESSAGE_BYTES)
    protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
    try:
        transport, _ = await loop.connect_write_pipe(lambda: protocol, io.FileIO(outgoing, "w", closefd=False))
    except ValueError:
        raise DefinitionError("stdout is a file, not a pipe. Have the client start this command.") from None
    transport.set_write_buffer_limits(0)

    def feed() -> None:
        with suppress(RuntimeError):  # The loop may close first.
            with suppress(OSError):
                while data := os.read(incoming, 1 << 16):
                    loop.call_soon_threadsafe(reader.feed_data, data)
            loop.call_soon_threadsafe(reader.feed_eof)

    # A daemon, so that a read that blocks does not hold up the exit.
    threading.Thread(target=feed, name="remit-stdin", daemon=True).start()
    return reader, asyncio.StreamWriter(transport, protocol, None, loop)
