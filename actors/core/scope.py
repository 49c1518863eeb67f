"""How steps get their ids."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar


class Scope:
    """A task, a branch or a tool call. Each numbers its own steps, so that ids do not depend on timing.

    A scope is `cut` once it is cancelled, or if it was when recorded: it may replay steps but start none.
    """

    timeout: asyncio.Timeout | None = None
    attempt = 0
    """Which try of its effect has started, if any."""

    def __init__(self, path: str, cut: bool) -> None:
        self.path, self.cut, self.count = path, cut, 0

    def next_step(self) -> str:
        self.count += 1
        return f"{self.path}.{self.count}"

    def nested(self) -> Scope:
        return Scope(self.next_step(), self.cut)


SCOPE: ContextVar[Scope] = ContextVar("remit_scope")
