"""A shell command on this machine, in a process group that ends with the command, on request, or with this process."""

import asyncio
import os
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from remit.actors.tools.workspace.base import Process

KEPT_BYTES = 1024 * 1024
GRACE_SECONDS = 1.0

INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER")
UNATTENDED = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}
# Runs the command beside a watcher that reads the script's input, to which nothing is ever written. The input closes
# when this Python process dies, even by kill -9, and the watcher then kills the whole process group.
_WRAPPER = """
exec 3<&0 </dev/null 2>/dev/null
(trap '' TERM; read _ <&3; kill -KILL 0) >/dev/null &
trap : TERM
(exec "$0" -c "$1" 2>&1 3<&-)
status=$?
kill -KILL $!; wait $!
exit $status
"""


class LocalProcess(Process, asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0
        self._ended = asyncio.Event()

    @classmethod
    async def start(cls, command: str, folder: Path, env: Mapping[str, str]) -> "LocalProcess":
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        _, process = await asyncio.get_running_loop().subprocess_exec(
            cls,
            *("/bin/sh", "-c", _WRAPPER, shutil.which("bash") or "/bin/sh", command),
            cwd=folder,
            env={**inherited, **UNATTENDED, **env},
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        return process

    async def output(self) -> tuple[int, bytes]:
        return self._dropped, bytes(self._kept)

    async def wait(self) -> int:
        await self._ended.wait()
        return self._transport.get_returncode() or 0

    async def stop(self) -> None:
        if self._transport.get_returncode() is None:
            self._signal(signal.SIGTERM)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._ended.wait(), GRACE_SECONDS)
            finally:
                if self._transport.get_returncode() is None:
                    self._signal(signal.SIGKILL)
        await self._ended.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self._kept += data
        if (excess := len(self._kept) - KEPT_BYTES) > 0:
            del self._kept[:excess]
            self._dropped += excess

    def process_exited(self) -> None:
        self._signal(signal.SIGKILL)
        # A daemon that left the group may hold the output open for ever.
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport.close()
        self._ended.set()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), number)
