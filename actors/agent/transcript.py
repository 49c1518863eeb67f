"""An agent's side of a conversation, as the list of turns that a model is sent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from remit.actors.core.history import History
from remit.actors.models.base import Offer, Turn
from remit.protocol.content import Block, text_of
from remit.protocol.framing import as_json, as_text
from remit.protocol.messages import Note

THINKING = ("thinking", "redacted_thinking")
CONTAINER = "container"
"""The fact that names where hosted tools keep their files."""
MEDIA = ("image", "document")
# Any `<remit:` in a goal, note or tool result is escaped, so none of them can pose as this.
_UPDATE, _END_OF_UPDATE = "<remit:instruction>\n", "\n</remit:instruction>"
_NO_FACTS: dict[str, Any] = {}  # Shared, since most transcripts never have any.
_TURN_BYTES, _BLOCK_BYTES = 16, 40  # More than the tokens that an API puts round each.
_IMAGE_TOKENS = 6_000  # Providers scale an image down, so its bytes say nothing of its tokens.


@lru_cache(maxsize=4_096)
def _offer_marker(digest: int | None) -> dict[str, Any]:
    """No entry is ever changed, so all transcripts with one offer share its marker."""
    return {"offer": digest}


class Transcript:
    """Append-only, since thinking blocks are bound to all that came before them.

    The history holds turns, and markers at which a new transcript begins without thinking: `{"offer": digest}` when the
    system prompt or tools changed, `{"restart": turns}` when it was compacted, and `{"dropped": ids}` when
    calls that the provider had paused were never taken up again. `facts` are other things to keep.

    `{"instruction": text}` is sent as a turn, and is none of the conversation's. With `None`, all such are taken back.
    """

    __slots__ = (
        *("_measured", "entries", "facts", "has_media", "memo", "offer", "tokens", "turns", "update"),
        *("counted_by", "logged", "plain_until", "run_id"),
    )

    def __init__(self, history: History) -> None:
        self.entries = history.entries
        self.turns: list[Turn] = []
        self.memo: dict[Any, Any] = {}
        self.facts: dict[str, Any] = _NO_FACTS
        self.offer: int | None = None
        self.update: Turn | None = None
        """The turn that last told the model of a change to its instruction."""
        self.has_media = False
        self.tokens = self._measured = 0
        self.counted_by = ""
        """The model that counted `tokens`, by the name in its reply."""
        self.logged: tuple[Any, int, Offer | None] = None, 0, None
        """Where the journal has its entries so far, how many those are, and the offer that went with them."""
        self.plain_until = 0
        """How many entries it had after a reply and its tools' results were last added just as they are recorded."""
        self.run_id = ""
        if self.entries:
            for entry in self.entries:
                self._apply(entry)
            self.has_media = any(_media_in(self.turns))

    @staticmethod
    def of(history: History) -> Transcript:
        if history.view is None:
            history.view = Transcript(history)
        return history.view  # type: ignore[no-any-return]

    def enter(self, run_id: str, key: str) -> None:
        """Call in each contract of a conversation. What earlier runs added is in the conversation's log."""
        if run_id != self.run_id:
            count = len(self.entries)
            self.run_id, self.logged = run_id, ((key, count) if count else None, count, None)

    def add(self, role: str, content: list[Block]) -> None:
        """Set `has_media` too, if the content has any."""
        turn = {"role": role, "content": content}
        self.entries.append(turn)
        self.turns.append(turn)

    def say(self, text: str) -> None:
        self.drop_paused_calls()
        self.add("user", [{"type": "text", "text": text}])

    def drop_paused_calls(self) -> None:
        """Call before adding a user's text, which the API refuses while a tool of its own has no result yet."""
        for turn in reversed(self.turns):
            if turn["role"] == "assistant":
                calls = {block["id"] for block in turn["content"] if block["type"].endswith("_tool_use")}
                if calls and (paused := calls - {block.get("tool_use_id") for block in turn["content"]}):
                    self.note({"dropped": sorted(paused)})
                return

    def note(self, entry: dict[str, Any]) -> None:
        self.entries.append(entry)
        self._apply(entry)

    def use_offer(self, digest: int | None) -> None:
        if digest != self.offer:
            self.entries.append(_offer_marker(digest))
            self._change_offer(digest)

    def _change_offer(self, digest: int | None) -> None:
        if self.offer is not None:
            self._restart(self.turns)
        self.offer = digest

    def _apply(self, entry: dict[str, Any]) -> None:
        if "role" in entry:
            self.turns.append(entry)
        elif "facts" in entry:
            self.facts = self.facts or {}
            self.facts |= entry["facts"]
        elif "restart" in entry:
            self._restart(entry["restart"])
            if self.update is not None and self.update not in self.turns:
                self.turns.insert(1, self.update)  # No summary can stand in for it.
        elif "instruction" in entry:
            self._update(entry["instruction"])
        elif "dropped" in entry:
            ids = entry["dropped"]
            self._restart(
                [t | {"content": [_lost(b) if b.get("id") in ids else b for b in t["content"]]} for t in self.turns]
            )
        else:
            self._change_offer(entry["offer"])

    def _update(self, text: str | None) -> None:
        if text is None:
            self.update = None
            self._restart([turn for turn in self.turns if not _is_update(turn)])
        else:
            self.update = {"role": "user", "content": [{"type": "text", "text": f"{_UPDATE}{text}{_END_OF_UPDATE}"}]}
            self.turns.append(self.update)

    def _restart(self, turns: list[Turn]) -> None:
        plain = ({**turn, "content": [b for b in turn["content"] if b["type"] not in THINKING]} for turn in turns)
        self.turns, self.memo = [turn for turn in plain if turn["content"]], {}
        self.tokens = self._measured = 0

    def measured(self, tokens: int, model: str) -> None:
        """This model has counted `tokens` for the offer and all turns so far. With 0, nothing counts as measured."""
        self.counted_by = model
        self.tokens, self._measured = tokens, len(self.turns) if tokens else 0

    def most_tokens(self, offer_bytes: int) -> int:
        """An upper bound on the next request's input: what the model last counted, and a token for each new byte."""
        new, bound = self.turns[self._measured :], self.tokens or offer_bytes
        for turn in new:
            bound += _TURN_BYTES
            for block in turn["content"]:
                text = block["text"] if "text" in block else block.get("content")
                # The size of plain text, which most blocks are, is known without encoding it.
                bound += len(text) + _BLOCK_BYTES if type(text) is str and text.isascii() else len(as_json(block))
        if self.has_media:
            bound += sum(_IMAGE_TOKENS - len(b["source"]["data"]) for b in _media_in(new) if b["type"] == "image")
        return bound

    def new_documents(self) -> list[Block]:
        """Those that the model has not counted yet."""
        return [block for block in _media_in(self.turns[self._measured :]) if block["type"] == "document"]

    def likely_tokens(self, offer_bytes: int) -> int:
        return (self.tokens or offer_bytes // 3) + size_of(self.turns[self._measured :]) // 3


def _is_update(turn: Turn) -> bool:
    return turn["role"] == "user" and text_of(turn["content"]).startswith(_UPDATE)


def _lost(call: Block) -> Block:
    return {"type": "text", "text": f"[My call of {call['name']} was interrupted. Its result is unknown.]"}


def size_of(turns: list[Turn]) -> int:
    """In characters, with a guess at how much text each piece of media is worth."""
    size = len(as_json(turns))
    for block in _media_in(turns):
        length = len(block["source"]["data"])
        size += (_IMAGE_TOKENS if block["type"] == "image" else max(_IMAGE_TOKENS, length // 20)) - length
    return size


def _media_in(turns: Iterable[Turn]) -> Iterator[Block]:
    for turn in turns:
        for block in turn["content"]:
            if block["type"] in MEDIA:
                yield block
            elif block["type"] == "tool_result" and not isinstance(block["content"], str):
                yield from (inner for inner in block["content"] if inner["type"] in MEDIA)


def is_turn(entry: Any) -> bool:
    return isinstance(entry, dict) and "role" in entry


def notes_of(entries: Iterable[Any], asker: str, agent: str) -> Iterator[Note]:
    """A transcript as notes, without thinking or media."""
    for turn in filter(is_turn, entries):
        for block in () if _is_update(turn) else turn["content"]:
            if block["type"] == "text":
                yield Note(source=agent if turn["role"] == "assistant" else asker, text=block["text"])
            elif block["type"].endswith("tool_use"):
                yield Note(source=agent, text=f"called {block['name']}({as_text(block['input'])})", kind="tool")
            elif block["type"] in ("tool_result", "mcp_tool_result"):
                said = "got an error" if block.get("is_error") else "got"
                yield Note(source=agent, text=f"{said}: {text_of(block['content'])}", kind="tool")
            elif "tool_use_id" in block:
                from remit.protocol.hosted_tools import result_of

                text, failed = result_of(block)
                yield Note(source=agent, text=f"{'got an error' if failed else 'got'}: {text}", kind="tool")
