"""What one actor remembers of a conversation."""

from collections.abc import Collection
from typing import Any, Protocol


class History:
    """An append-only list of storable `entries`. New ones are saved when the run ends.

    `view` is for the actor to cache what it derives from them.
    """

    __slots__ = ("entries", "view")

    def __init__(self, entries: list[Any] | None = None) -> None:
        self.entries = entries or []
        self.view: Any = None


class SavedHistories(Protocol):
    """The histories of a run's conversation, as its earlier turns left them."""

    @property
    def history_keys(self) -> Collection[str]: ...

    def check_out(self, key: str) -> History:
        """A history for one attempt to add to. Nobody else sees the additions until the turn is saved."""


def is_passing(key: str) -> bool:
    """Whether the history under this key ends with its run. Others are kept with the conversation."""
    return key[0] == "~"


def passing_key(task_id: str) -> str:
    return f"~{task_id}"
