"""The body of a Messages API request.

Each turn is encoded once, and so is the offer, which is the tools, the system prompt and the output schema. Breakpoints
for the prompt cache are then spliced into the bytes. There are at most four: after the tools and the system prompt,
where a prefix shared with parallel calls ends, where the previous request ended (the API looks back only 20 blocks by
itself), and at the end.
"""

from typing import Any, NamedTuple

from remit.actors.models.abilities import abilities_of
from remit.actors.models.anthropic_tools import as_sent, definition_of, may_run_code
from remit.actors.models.base import FOUND, Request, Turn
from remit.actors.models.hosted import encode, encode_body, encode_fields
from remit.actors.models.native import without_native
from remit.actors.models.output_format import output_format
from remit.protocol.content import Block

_CACHE_CONTROL = {"5m": {"type": "ephemeral"}, "1h": {"type": "ephemeral", "ttl": "1h"}}
_THINKING = ("thinking", "redacted_thinking")
_LEAST_THINKING = 1_024
_SPLIT_NOTE = "remit_split"
_NOTES = {_SPLIT_NOTE, FOUND}


class PrefixEnd(NamedTuple):
    """Where the messages that parallel calls have in common end, and so where a cache breakpoint goes.

    That is `offset` characters into a text block, or after the whole block if `offset` is 0.
    """

    turn: int
    block: int
    offset: int

    def apply(self, turn: Turn) -> list[Block]:
        """The turn's blocks. A text that the prefix ends in is split in two, since a breakpoint must follow a block."""
        blocks = list(turn["content"])
        if self.offset:
            whole = blocks[self.block]
            halves = whole["text"][: self.offset], whole["text"][self.offset :]
            blocks[self.block : self.block + 1] = [whole | {"text": half} for half in halves]
        return blocks


class EncodedOffer(NamedTuple):
    fields: bytes
    format: dict[str, Any] | None
    has_mcp: bool
    betas: list[str]
    runs_code: bool
    deferred: frozenset[str]


class EncodedTranscript:
    """A transcript's turns as JSON, kept from one request to the next. `opening` is true until the model has replied.

    The API signs a thinking block over the exact blocks before it. So a text that was split at `prefix_end` must be
    split the same way in every later request, even by another process. For that, `note_split` writes the place on the
    reply's thinking blocks, which are stored in the journal, and `encode_turn` leaves the note out of what is sent.
    """

    __slots__ = ("deferred", "has_mcp", "opening", "prefix_end", "turns")

    def __init__(self, deferred: frozenset[str]) -> None:
        self.deferred = deferred
        self.turns: list[bytes] = []
        self.prefix_end: PrefixEnd | None = None
        self.opening = True
        self.has_mcp = False

    @classmethod
    def of(cls, request: Request, deferred: frozenset[str]) -> "EncodedTranscript":
        encoded: EncodedTranscript | None = request.memo.get((cls, deferred))
        if encoded is None or encoded.opening:
            replies = [turn for turn in request.messages if turn["role"] == "assistant"]
            if encoded is None or not replies:
                encoded = request.memo[cls, deferred] = cls(deferred)
                notes = (block[_SPLIT_NOTE] for turn in replies for block in turn["content"] if _SPLIT_NOTE in block)
                encoded.prefix_end = next((PrefixEnd(*note) for note in notes), None)
            encoded.opening = not replies
        for index in range(len(encoded.turns), request.length):
            encoded.turns.append(encoded.encode_turn(request.transcript, index))
        return encoded

    def split(self, transcript: list[Turn], end: PrefixEnd) -> None:
        self.prefix_end = end
        self.turns[end.turn] = self.encode_turn(transcript, end.turn)

    def note_split(self, content: list[Block]) -> list[Block]:
        if not self.prefix_end or not self.prefix_end.offset:
            return content
        return [
            block | {_SPLIT_NOTE: list(self.prefix_end)} if block["type"] in _THINKING else block for block in content
        ]

    def encode_turn(self, transcript: list[Turn], index: int, control: object = None) -> bytes:
        """`control` is a `cache_control` value. If it is given, the end of the shared prefix becomes a breakpoint."""
        turn = transcript[index]
        if self.prefix_end and self.prefix_end.turn == index:
            blocks = self.prefix_end.apply(turn)
            if control:
                blocks[self.prefix_end.block] = blocks[self.prefix_end.block] | {"cache_control": control}
        else:
            blocks = turn["content"]
        return encode({"role": turn["role"], "content": [*map(self._as_sent, without_native(blocks))]})

    def _as_sent(self, block: Block) -> Block:
        kind = block["type"]
        if kind.endswith(("_tool_use", "_tool_result")) or FOUND in block or (kind == "text" and "citations" in block):
            self.has_mcp |= kind == "mcp_tool_use"
            block = as_sent(block, self.deferred)
        return {key: block[key] for key in block if key not in _NOTES}


def encode_offer(request: Request, *, defers: bool) -> EncodedOffer:
    """If the API `defers` tools, loading one changes nothing here, so the cache and thinking stay valid."""
    offer, lifetime = request.offer, request.settings.cache or "5m"
    encoded: EncodedOffer | None = offer.memo.get((EncodedOffer, lifetime, defers))
    if encoded is None:
        servers = [tool["server"] for tool in offer.tools if tool.get("type") == "mcp_toolset"]
        deferred = {tool["name"]: tool | {"defer_loading": True} for tool in offer.deferred if defers}
        tools = [definition_of(tool) for tool in offer.tools if tool.get("name") not in deferred]
        system: list[Block] = [{"type": "text", "text": offer.system}] if offer.system.strip() else []
        if (blocks := system or tools) and lifetime != "off":
            blocks[-1]["cache_control"] = _CACHE_CONTROL[lifetime]
        fields = {"tools": [*tools, *deferred.values()], "system": system, "mcp_servers": servers}
        encoded = offer.memo[EncodedOffer, lifetime, defers] = EncodedOffer(
            encode_fields({name: value for name, value in fields.items() if value}),
            output_format(offer.output_schema) if offer.output_schema else None,
            bool(servers),
            [beta for tool in offer.hosted for beta in tool.get("betas", ())],
            any(may_run_code(definition_of(tool)) for tool in offer.hosted),
            frozenset(deferred),
        )
    return encoded


def build_body(
    model: str, request: Request, offer: EncodedOffer, encoded: EncodedTranscript, container: str | None
) -> bytes:
    settings = request.settings
    extra = {name: value for name, value in (settings.extra or {}).items() if name != "betas"}
    config = {name: value for name, value in (("effort", settings.effort), ("format", offer.format)) if value}
    config |= extra.pop("output_config", {})
    fields: dict[str, Any] = {"model": model, "thinking": settings.thinking, "output_config": config or None}
    fields |= _what_the_model_takes(model, request) | extra
    fields |= {"max_tokens": abilities_of(model).max_tokens(request.max_tokens), "stream": True}
    if fields["thinking"]:
        fields["thinking"] = _thinking_within(fields["max_tokens"], fields["thinking"], request)
    if container is not None:
        own = fields.get("container")  # As an object, it names skills to load.
        fields["container"] = {"id": container} | own if isinstance(own, dict) else own or container
    turns = encoded.turns[: request.length]
    if settings.cache != "off":
        _add_breakpoints(turns, request, encoded, _CACHE_CONTROL[settings.cache or "5m"])
    given = encode_fields({name: value for name, value in fields.items() if value is not None})
    return encode_body(given + offer.fields, b"messages", turns)


def _thinking_within(max_tokens: int, thinking: Block, request: Request) -> Block | None:
    """A budget may have lowered `max_tokens`, which must exceed `budget_tokens` unless thinking is interleaved."""
    betas = (request.settings.extra or {}).get("betas", ())
    if thinking.get("budget_tokens", 0) < max_tokens or any(beta.startswith("interleaved-thinking") for beta in betas):
        return thinking
    return thinking | {"budget_tokens": max(_LEAST_THINKING, max_tokens // 2)} if max_tokens > _LEAST_THINKING else None


def _what_the_model_takes(model: str, request: Request) -> dict[str, Any]:
    abilities = abilities_of(model)
    fields: dict[str, Any] = {}
    if (temperature := abilities.temperature(request.settings)) is not None:
        fields["temperature"] = min(temperature, 1)  # Claude's scale ends there.
    if choice := abilities.tool_choice(request):
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        fields["tool_choice"] = {"type": kind} if kind else {"type": "tool", "name": choice}
    return fields


def _add_breakpoints(turns: list[bytes], request: Request, encoded: EncodedTranscript, control: object) -> None:
    if encoded.opening and encoded.prefix_end:
        turns[encoded.prefix_end.turn] = encoded.encode_turn(request.transcript, encoded.prefix_end.turn, control)
    ending = b',"cache_control":%b}]}' % encode(control)
    ends_found, following = 0, "assistant"
    for index in range(len(turns) - 1, -1, -1):
        role = request.transcript[index]["role"]
        if role == "user" and following == "assistant":
            if not turns[index].endswith(ending):
                turns[index] = turns[index].removesuffix(b"}]}") + ending
            if (ends_found := ends_found + 1) == 2:
                return
        following = role
