"""An agent's side of a conversation, as the list of turns that a model is sent."""

from __future__ import annotations

from typing import Any

from pydantic_core import to_json

from remit.actors.history import History
from remit.actors.models.base import Block, Turn

THINKING = ("thinking", "redacted_thinking")


class Transcript:
    """Append-only, since thinking blocks are bound to all that came before them.

    The history holds turns, and markers at which a new transcript begins without thinking: `{"offer": digest}` when the
    system prompt or tools changed, and `{"restart": turns}` when it was compacted. `facts` are other things to keep.
    """

    __slots__ = ("_entries", "_measured", "facts", "memo", "offer", "tokens", "turns")

    def __init__(self, history: History) -> None:
        self._entries = history.entries
        self.turns: list[Turn] = []
        self.memo: dict[Any, Any] = {}
        self.facts: dict[str, Any] = {}
        self.offer: int | None = None
        self.tokens = self._measured = 0
        for entry in self._entries:
            self._apply(entry)

    @staticmethod
    def of(history: History) -> Transcript:
        if history.view is None:
            history.view = Transcript(history)
        return history.view  # type: ignore[no-any-return]

    def add(self, role: str, content: list[Block]) -> None:
        turn = {"role": role, "content": content}
        self._entries.append(turn)
        self.turns.append(turn)

    def say(self, text: str) -> None:
        self.add("user", [{"type": "text", "text": text}])

    def note(self, entry: dict[str, Any]) -> None:
        self._entries.append(entry)
        self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        if "role" in entry:
            self.turns.append(entry)
        elif "facts" in entry:
            self.facts |= entry["facts"]
        elif "restart" in entry:
            self._restart(entry["restart"])
        else:
            if self.offer is not None:
                self._restart(self.turns)
            self.offer = entry["offer"]

    def _restart(self, turns: list[Turn]) -> None:
        plain = ({**turn, "content": [b for b in turn["content"] if b["type"] not in THINKING]} for turn in turns)
        self.turns, self.memo = [turn for turn in plain if turn["content"]], {}
        self.tokens = self._measured = 0

    def measured(self, tokens: int) -> None:
        """The model has counted `tokens` for the offer and all turns so far."""
        self.tokens, self._measured = tokens, len(self.turns) if tokens else 0

    def most_tokens(self, offer_bytes: int) -> int:
        """An upper bound on the next request's input: what the model last counted, and a token for each new byte."""
        return (self.tokens or offer_bytes) + len(to_json(self.turns[self._measured :], fallback=str))
