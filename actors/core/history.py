"""What one actor remembers of a conversation."""

from typing import Any


class History:
    """An append-only list of storable `entries`. New ones are saved when the run ends.

    `view` is for the actor to cache what it derives from them. It is cleared when entries are taken back.
    """

    __slots__ = ("entries", "saved", "view")

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.saved = 0
        self.view: Any = None

    def roll_back(self) -> None:
        """Drop what an attempt added, since its replay will add it again."""
        if len(self.entries) > self.saved:
            self.entries, self.view = self.entries[: self.saved], None
