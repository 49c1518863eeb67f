"""A workspace whose text files and commands go through the editor, as far as the editor offers that."""

import asyncio
import shlex
import shutil
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from acp import Client, RequestError, schema

from remit.actors.core.context import Context
from remit.actors.tools.base import ToolError
from remit.actors.tools.workspace import LocalWorkspace, Process
from remit.actors.tools.workspace.process import INHERITED, KEPT_BYTES, UNATTENDED
from remit.actors.tools.workspace.text import in_style_of

_LANDMARK_BYTES = 256
_STOP_SECONDS = 5


class EditorWorkspace(LocalWorkspace):
    """Stands in for `local`. Paths are resolved as there, so the editor is never asked for one outside the root."""

    def __init__(
        self,
        local: LocalWorkspace,
        editor: Client,
        session_id: str,
        offered: schema.ClientCapabilities,
        show_terminal: Callable[[str, str], Awaitable[None]],
    ) -> None:
        vars(self).update(vars(local))
        self._editor, self._session_id, self._show_terminal = editor, session_id, show_terminal
        self._files, self._has_terminal = offered.fs or schema.FileSystemCapabilities(), offered.terminal

    async def read_text(self, ctx: Context, path: Path) -> str:
        if not self._files.read_text_file:
            return await super().read_text(ctx, path)
        saved = await self._saved(ctx, path)
        try:
            return (await self._editor.read_text_file(session_id=self._session_id, path=str(path))).content
        except RequestError as error:
            if saved is None:
                raise FileNotFoundError(f"There is no file {path}.") from error
            raise _refused(error) from error

    async def write_text(self, ctx: Context, path: Path, text: str) -> None:
        if not self._files.write_text_file:
            if self._files.read_text_file:
                # An editor's buffer may lack the file's byte-order mark and line ends.
                text = in_style_of(await self._saved(ctx, path) or "", text)
            return await super().write_text(ctx, path, text)
        await ctx.call(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        with _asking_editor():
            await self._editor.write_text_file(session_id=self._session_id, path=str(path), content=text)

    async def start(self, ctx: Context, command: str, env: Mapping[str, str]) -> Process:
        if not self._has_terminal:
            return await super().start(ctx, command, env)
        added = {**UNATTENDED, **env}
        # The editor's terminal has all of the user's variables, keys included. The command gets only the usual few.
        kept = " ".join(f'${{{name}+"{name}=${name}"}}' for name in (*INHERITED, *added) if name.isidentifier())
        script = f'exec env -i {kept} {shlex.quote(shutil.which("bash") or "/bin/sh")} -c "$0" </dev/null'
        with _asking_editor():
            terminal = await self._editor.create_terminal(
                session_id=self._session_id,
                command="/bin/sh",
                args=["-c", script, command],
                env=[schema.EnvVariable(name=name, value=value) for name, value in added.items()],
                cwd=str(self.root),
                output_byte_limit=KEPT_BYTES,
            )
        process = _Terminal(self._editor, self._session_id, terminal.terminal_id)
        try:
            await self._show_terminal(ctx.key, terminal.terminal_id)
        except BaseException:
            await process.stop()
            raise
        return process

    async def _saved(self, ctx: Context, path: Path) -> str | None:
        """The text on disk. Reading it also refuses what is too large, binary or no regular file."""
        try:
            return await super().read_text(ctx, path)
        except FileNotFoundError:
            return None


class _Terminal(Process):
    def __init__(self, editor: Client, session_id: str, terminal_id: str) -> None:
        self._editor, self._ids = editor, (session_id, terminal_id)
        self._dropped, self._kept = 0, b""
        self._released = False
        self._lock = asyncio.Lock()
        self._status = asyncio.create_task(self._watch())

    async def output(self) -> tuple[int, bytes]:
        async with self._lock:
            if not self._released:
                with _asking_editor():
                    await self._fetch()
        return self._dropped, self._kept

    async def wait(self) -> int:
        await asyncio.wait([self._status])
        with _asking_editor():
            return 128 + signal.SIGKILL if self._status.cancelled() else self._status.result()

    async def stop(self) -> None:
        async with self._lock:
            if self._released:
                return
            self._released = True
            try:
                with suppress(RequestError, ConnectionError, TimeoutError):
                    async with asyncio.timeout(_STOP_SECONDS):
                        if not self._status.done():
                            await self._editor.kill_terminal(*self._ids)
                        await self._fetch()
            finally:
                self._status.cancel()
                with suppress(RequestError, ConnectionError, TimeoutError):
                    await asyncio.wait_for(self._editor.release_terminal(*self._ids), _STOP_SECONDS)

    async def _watch(self) -> int:
        ended = await self._editor.wait_for_terminal_exit(*self._ids)
        if ended is None:
            raise ToolError("The editor did not say how the command ended.")
        return 128 + getattr(signal, ended.signal or "", signal.SIGKILL) if ended.exit_code is None else ended.exit_code

    async def _fetch(self) -> None:
        reply = await self._editor.terminal_output(*self._ids)
        kept = reply.output.encode(errors="replace")
        if reply.truncated and kept != self._kept:
            # The editor does not say how much it dropped, so find where the output ended the last time.
            landmark = self._kept[-_LANDMARK_BYTES:]
            at = kept.rfind(landmark, 0, len(self._kept))
            self._dropped += max(1, len(self._kept) - (at + len(landmark) if at >= 0 else 0))
        self._kept = kept


@contextmanager
def _asking_editor() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise _refused(error) from error


def _refused(error: RequestError) -> ToolError:
    return ToolError(f"The editor refused: {error} {error.data or ''}".strip())
