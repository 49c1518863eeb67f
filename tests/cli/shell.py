"""Running `remit` as a user does: in a pipe, or on a pseudo-terminal."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import pyte

from remit import Journal

TEAM = str(Path(__file__).with_name("team.py"))
CLERK = f"{TEAM}:clerk"
TENANTS = str(Path(__file__).with_name("tenants.py"))


def environment(folder, **more):
    kept = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "FORCE_COLOR", "COLUMNS")}
    return kept | {"REMIT_JOURNAL": str(folder / "journal.db"), "HOME": str(folder), "TERM": "xterm-256color"} | more


def remit(folder, *args, typed="", **variables):
    command, env = [sys.executable, "-m", "remit", *args], environment(folder, **variables)
    return subprocess.run(command, cwd=folder, env=env, input=typed, capture_output=True, text=True, timeout=60)


class Terminal:
    """`screen` is what a person would see, and `raw` what was sent to make it."""

    def __init__(self, folder, *args, width=100, **variables):
        self.screen, self.raw = pyte.Screen(width, 120), ""
        self.stream = pyte.Stream(self.screen)
        env = environment(folder, **variables)
        self._child = pexpect.spawn(
            sys.executable,
            ["-m", "remit", *args],
            cwd=folder,
            env=env,
            dimensions=(120, width),
            encoding="utf-8",
            # Under nohup the child would inherit an ignored SIGHUP, unlike one at a real terminal.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )
        self._child.delaybeforesend = None
        self.screen.write_process_input = self.send = self._child.send

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.close(force=True)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    @property
    def echoes(self):
        return self._child.getecho()

    def kill(self, number):
        self._child.kill(number)

    def receive(self, code):
        self._until(lambda: code in self.raw)

    def _read(self):
        data = self._child.read_nonblocking(65536, timeout=30)
        self.raw += data
        self.stream.feed(data)

    def _until(self, holds):
        deadline = time.monotonic() + 30
        try:
            while not holds():
                assert time.monotonic() < deadline, self.text
                self._read()
        except (pexpect.EOF, pexpect.TIMEOUT):
            raise AssertionError(self.text) from None

    def see(self, text):
        self._until(lambda: text in self.text)

    def at_prompt(self, prompt):
        """Wait until the cursor stands right after `prompt`."""
        screen = self.screen
        self._until(lambda: screen.display[screen.cursor.y][: screen.cursor.x].endswith(prompt))

    def enter(self, prompt, line, then=""):
        self.at_prompt(prompt)
        self.send(f"{line}\r")
        self.see(then or prompt + line)

    def exit_status(self):
        try:
            while True:
                self._read()
        except pexpect.EOF:
            self._child.close()
            return self._child.exitstatus


async def until_denied(journal_file):
    """Wait until the process that holds the newest run has seen its approval expire."""
    async with Journal(journal_file) as journal, asyncio.timeout(30):
        while (await journal.runs(limit=1))[0].status != "completed":
            await asyncio.sleep(0.01)
