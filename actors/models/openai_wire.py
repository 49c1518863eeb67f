"""What OpenAI's two formats, chat completions and the Responses API, have in common."""

import hashlib
import re
import secrets
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from remit.actors.models.abilities import Abilities
from remit.actors.models.base import OUTPUT_LIMITS, UNFORCED, ModelError, Offer, Reply, Request, Turn
from remit.actors.models.hosted import encode, parse_arguments
from remit.actors.models.native import native_to
from remit.actors.models.openai_demands import Demand, Demands
from remit.actors.models.output_format import with_items
from remit.protocol.content import Block

MAX_NAME_LENGTH = 64
ID_LENGTH = 9
PDF = "application/pdf"
_ODD_CHARACTERS = re.compile(r"[^a-zA-Z0-9_-]")


class CalledModel(NamedTuple):
    """The model that a request is for. `origin` marks what it sends, and `cost` prices counts of tokens."""

    name: str
    origin: str
    provider: str
    abilities: Abilities
    cost: Callable[..., float | None]


class Exchange(ABC):
    """One request, and the reply that is built from its stream."""

    path: ClassVar[str]

    def __init__(self, target: CalledModel, request: Request, demands: Demands) -> None:
        self.target, self.request, self.demands = target, request, demands
        self.max_tokens = demands.max_tokens(target.abilities.max_tokens(request.max_tokens))

    @abstractmethod
    def body(self) -> bytes: ...

    @abstractmethod
    def take(self, event: dict[str, Any]) -> None: ...

    @abstractmethod
    def reply(self, saw_done: bool) -> Reply | None:
        """`None` if the stream ended early. `saw_done` says that it ended with `[DONE]`."""

    @abstractmethod
    def encode_turn(self, index: int, origin: str | None) -> list[Block]:
        """The turn's messages or items. Only what came from `origin` is given back as it came."""

    def forget_native(self) -> None:
        """From now on, send the turns so far as if another server had made them."""
        self.request.memo[self.target.origin] = self.request.length

    def encoded_turns(self) -> list[bytes]:
        request, origin = self.request, self.target.origin
        forgotten = request.memo.get(origin, 0)
        turns: list[bytes] = request.memo.setdefault((origin, self.demands.made, forgotten), [])
        for index in range(len(turns), request.length):
            turns.append(encode(self.encode_turn(index, origin if index >= forgotten else None))[1:-1])
        return turns[: request.length]

    def extra(self) -> dict[str, Any]:
        """A copy of the setting. No limit in it is above what the budget has left room for."""
        request = self.request
        if not (extra := dict(request.settings.extra or ())):
            return extra
        extra.pop("betas", None)  # That is for Claude, of which this may be a fallback.
        caps = dict.fromkeys(OUTPUT_LIMITS, request.max_tokens) | {"max_tool_calls": request.max_hosted_uses}
        return extra | {name: min(extra[name], cap) for name, cap in caps.items() if cap and extra.get(name)}

    def temperature(self) -> float | None:
        if self.request.settings.temperature is None or Demand.NO_TEMPERATURE in self.demands.made:
            return None
        return self.target.abilities.temperature(self.request.settings)

    def tool_choice(self) -> str | None:
        choice = self.target.abilities.tool_choice(self.request)
        return choice if choice in UNFORCED or Demand.NO_FORCED_CHOICE not in self.demands.made else None

    def function(self, spec: Block) -> Block:
        parameters: Block = {"properties": {}} | with_items(spec["input_schema"])
        return {"name": short_name(spec["name"]), "description": spec.get("description", ""), "parameters": parameters}

    def cannot_use(self, spec: Block) -> ModelError:
        name = self.target.name
        if spec.get("type") == "mcp_toolset":
            return ModelError(
                f"{name} has no MCP connector, which the provider-managed server {spec['mcp_server_name']!r} "
                "needs. Use a Claude model, or connect to the server from Remit."
            )
        return ModelError(
            f"{name} cannot use the hosted tool {spec.get('name', spec.get('type'))!r} through {self.path}. "
            "Use a Claude model, or one on OpenAI's Responses API."
        )

    def call_ids(self, index: int, origin: str | None) -> dict[str, str]:
        """The id to send for each call of this turn, by its id in the history."""
        turn: Turn = self.request.transcript[index]
        calls = (block for block in turn["content"] if block["type"] == "tool_use")
        return {call["id"]: native_to(origin, call).get("id") or plain_id(call["id"]) for call in calls}


def new_call_id() -> str:
    """Servers repeat ids, leave them out or use characters that Claude refuses, so a history has ids of its own."""
    return f"call_{secrets.token_hex(16)}"


def tool_use(id: str, name: str, arguments: str) -> Block:
    return {"type": "tool_use", "id": id, "name": name, "input": parse_arguments(arguments)}


def plain_id(call_id: str) -> str:
    """An id for a call that another server made. Nine letters and digits is the one form that all servers take."""
    return b64encode(hashlib.sha256(call_id.encode()).digest(), b"Aa")[:ID_LENGTH].decode()


def short_name(name: str) -> str:
    """A name that is too long, or that a model made up from other characters, would have every request refused."""
    plain = _ODD_CHARACTERS.sub("_", name)
    if len(plain) <= MAX_NAME_LENGTH:
        return plain
    return f"{plain[: MAX_NAME_LENGTH - 9]}_{hashlib.sha256(plain.encode()).hexdigest()[:8]}"


def real_name(sent: str, offer: Offer) -> str:
    if (names := offer.memo.get(short_name)) is None:
        names = offer.memo[short_name] = {short_name(t["name"]): t["name"] for t in offer.tools if "name" in t}
    return str(names.get(sent, sent))


def result_parts(block: Block) -> tuple[str, list[Block]]:
    """A tool result's text and its media."""
    result = block.get("content", "")
    if isinstance(result, str):
        text, media = result, []
    else:
        text = "\n".join(part["text"] for part in result if part["type"] == "text")
        media = [part for part in result if part["type"] != "text"]
    return f"Error: {text}" if block.get("is_error") else text, media


def read_part(block: Block) -> tuple[str, str]:
    """What a user's block is, of `text`, `image` and `pdf`, and its text or URL."""
    source = block.get("source", {})
    if block["type"] == "text":
        return "text", block["text"]
    if source.get("type") == "text":
        return "text", source["data"]
    if block["type"] == "image" and source["type"] == "url":
        return "image", source["url"]
    if source.get("type") == "base64" and (block["type"] == "image" or source["media_type"] == PDF):
        return "image" if block["type"] == "image" else "pdf", f"data:{source['media_type']};base64,{source['data']}"
    return "text", f"[A {block['type']} is left out here, because this model cannot read it.]"


def pdf_file(block: Block, url: str) -> Block:
    """The server tells a file's type by its name."""
    return {"filename": f"{(block.get('title') or 'document').removesuffix('.pdf')}.pdf", "file_data": url}
