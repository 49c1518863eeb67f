"""Chat completions, the format of servers that are compatible with OpenAI's.

One rule stands in for a list of vendors: give back what the server sent, and accept any stream whose meaning is plain.
"""

from typing import Any

from remit.actors.models.base import INVALID_JSON, Reply, Request
from remit.actors.models.hosted import encode, encode_body, encode_fields, parse_arguments
from remit.actors.models.native import native_to, noted
from remit.actors.models.openai_demands import Demand, Demands
from remit.actors.models.openai_wire import (
    CalledModel,
    Exchange,
    new_call_id,
    pdf_file,
    read_part,
    real_name,
    result_parts,
    short_name,
    tool_use,
)
from remit.actors.models.output_format import with_items
from remit.protocol.content import Block
from remit.protocol.hosted_tools import CALLS, told_as_text

_STOP_REASONS = dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token"), "end_turn") | {
    "length": "max_tokens",
    "model_length": "model_context_window_exceeded",
    "content_filter": "refusal",
}
_BROKEN_OFF = ("error", "insufficient_system_resource")
_NO_REASON_YET = ("", "null", "none")
_PLAIN_FIELDS = frozenset({"role", "content", "refusal", "tool_calls"})
_REASONING_TEXTS = ("reasoning_content", "reasoning")
# Google's documented signature for a call that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class _StreamedCall:
    __slots__ = ("arguments", "extra", "id", "name", "sent_id", "tool")

    def __init__(self, sent_id: str | None) -> None:
        self.id, self.sent_id, self.name, self.tool = new_call_id(), sent_id, "", "unnamed"
        self.arguments: list[str] = []
        self.extra: Any = None


class ChatExchange(Exchange):
    path = "/chat/completions"

    def __init__(self, target: CalledModel, request: Request, demands: Demands) -> None:
        super().__init__(target, request, demands)
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Block] = []
        self._extra: Any = None
        self._calls: list[_StreamedCall] = []
        self._open_calls: dict[object, _StreamedCall] = {}
        self._usage: dict[str, Any] = {}
        self._finish_reason: str | None = None
        self._id = self._model = ""

    # The request.

    def body(self) -> bytes:
        request, settings, made = self.request, self.request.settings, self.demands.made
        if (offer := request.offer.memo.get(ChatExchange)) is None:
            offer = request.offer.memo[ChatExchange] = self._encode_offer()
        # Some servers ignore the newer name, and then no budget would hold.
        is_newer = self.target.abilities.is_openai_reasoner or Demand.MAX_COMPLETION_TOKENS in made
        choice: Any = self.tool_choice()
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": short_name(choice)}}
        fields = {
            "model": self.target.name,
            "max_completion_tokens" if is_newer and Demand.MAX_TOKENS not in made else "max_tokens": self.max_tokens,
            "reasoning_effort": None if Demand.NO_EFFORT in made else settings.effort,
            "temperature": self.temperature(),
            "tool_choice": choice,
            "stream_options": None if Demand.NO_STREAM_OPTIONS in made else {"include_usage": True},
        }
        if extra := self.extra():
            fields |= ({"max_tokens": None} if extra.get("max_completion_tokens") else {}) | extra
        given = encode_fields({name: value for name, value in fields.items() if value is not None} | {"stream": True})
        return encode_body(given + offer[0], b"messages", [offer[1], *self.encoded_turns()])

    def _encode_offer(self) -> tuple[bytes, bytes]:
        """The fields, and the system message."""
        offer = self.request.offer
        fields: dict[str, object] = {}
        if offer.hosted:
            raise self.cannot_use(offer.hosted[0])
        if offer.tools:
            fields["tools"] = [{"type": "function", "function": self.function(spec)} for spec in offer.tools]
        # Many compatible servers enforce the format on every reply, which would rule out tool calls.
        elif offer.output_schema and offer.output_schema.get("type") == "object":
            schema = {"name": "output", "schema": with_items(offer.output_schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return encode_fields(fields), encode({"role": "system", "content": offer.system}) if offer.system else b""

    def encode_turn(self, index: int, origin: str | None) -> list[Block]:
        transcript = self.request.transcript
        if transcript[index]["role"] == "assistant":
            return self._assistant_message(index, origin)
        messages: list[Block] = []
        parts: list[Block] = []
        ids = self.call_ids(index - 1, origin)
        for block in transcript[index]["content"]:
            if block["type"] == "tool_result":
                text, media = result_parts(block)
                messages.append({"role": "tool", "tool_call_id": ids[block["tool_use_id"]], "content": text})
                parts += map(_part, media)  # A tool message holds only text, so its media follow in a user message.
            else:
                parts.append(_part(block))
        if not parts:
            return messages
        if Demand.REPLY_AFTER_RESULTS in self.demands.made and (
            messages or (index and all(map(_is_plain_result, transcript[index - 1]["content"])))
        ):
            messages.append({"role": "assistant", "content": "(I have the results.)"})
        only_text = all(part["type"] == "text" for part in parts)
        return [*messages, {"role": "user", "content": "\n\n".join(p["text"] for p in parts) if only_text else parts}]

    def _assistant_message(self, index: int, origin: str | None) -> list[Block]:
        ids, made = self.call_ids(index, origin), self.demands.made
        texts, calls = [], []
        thought: dict[str, Any] = {}
        for block in self.request.transcript[index]["content"]:
            if (kind := block["type"]) == "text":
                texts.append(block["text"])
            elif kind == "tool_use":
                function = {"name": short_name(block["name"]), "arguments": encode(block["input"]).decode()}
                calls.append({"id": ids[block["id"]], "type": "function", "function": function})
                if extra := thought.get("calls", {}).get(block["id"]):
                    calls[-1]["extra_content"] = extra
            elif kind == "thinking" and (native := native_to(origin, block)):
                thought = native | {"text": block["thinking"]}
            elif kind in CALLS or "tool_use_id" in block:
                texts.append(f"\n{told_as_text(block)['text']}\n")
        if not (texts or calls):
            return []
        message: Block = {"role": "assistant", "content": "".join(texts)} | ({"tool_calls": calls} if calls else {})
        if thought and Demand.NO_REASONING not in made:
            message |= thought.get("fields", {})
            if (field := thought.get("text_in")) == "content":
                said = [{"type": "text", "text": message["content"]}] if texts else []
                message[field] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought["text"]}]}, *said]
            elif field:
                message[field] = thought["text"]
        if Demand.REASONING_CONTENT in made:
            message.setdefault("reasoning_content", " ")
        if calls and Demand.SIGNATURES in made:
            calls[0].setdefault("extra_content", _NO_SIGNATURE)
        return [message]

    # The reply.

    def take(self, event: dict[str, Any]) -> None:
        if not (self._id and self._model):
            self._id, self._model = event.get("id") or "", event.get("model") or ""
        if usage := event.get("usage"):
            self._usage = usage
        if not (choices := event.get("choices")):
            if event.get("object") == "error":
                self._finish_reason = "error"
            return
        if reason := "error" if choices[0].get("error") else choices[0].get("finish_reason"):
            self._finish(reason)
        delta = choices[0].get("delta") or {}
        if not delta.keys() <= _PLAIN_FIELDS:
            self._take_reasoning(delta)
        if text := delta.get("content"):
            if type(text) is str:
                self._text.append(text)
                self.request.on_text(text)
            else:
                self._take_parts(text)
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal)
        for call in delta.get("tool_calls") or ():
            self._take_call(call)

    def _finish(self, reason: str) -> None:
        """Once a reply has been cut off, a later `stop` does not make it whole."""
        earlier = (self._finish_reason or "").lower()
        if earlier in _NO_REASON_YET or _STOP_REASONS.get(earlier) == "end_turn":
            self._finish_reason = reason

    def _think(self, field: str, text: str) -> None:
        self._reasoning.setdefault(field, []).append(text)
        self.request.listener.thinking(text)

    def _take_reasoning(self, delta: dict[str, Any]) -> None:
        # Some servers send the same text under both names.
        for field in _REASONING_TEXTS:
            if (text := delta.get(field)) and isinstance(text, str):
                self._think(field, text)
                break
        self._details += delta.get("reasoning_details") or ()
        self._extra = delta.get("extra_content") or self._extra

    def _take_parts(self, parts: list[Block]) -> None:
        for part in parts:
            if part.get("type") == "thinking":
                inner = part.get("thinking") or ""
                self._think("content", inner if isinstance(inner, str) else "".join(p.get("text", "") for p in inner))
            elif text := part.get("text"):
                self._text.append(text)
                self.request.on_text(text)

    def _take_call(self, piece: dict[str, Any]) -> None:
        function, sent_id, place = piece.get("function") or {}, piece.get("id") or None, piece.get("index")
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        call = self._open_calls.get(place)
        if call and name and sent_id and (sent_id, name, [arguments]) == (call.sent_id, call.name, call.arguments):
            return  # The whole call has come a second time.
        if call is None or (name and call.name and _begins_another(call, sent_id, arguments)):
            call = self._open_calls[place] = _StreamedCall(sent_id)
            self._calls.append(call)
        call.sent_id, call.extra = call.sent_id or sent_id, piece.get("extra_content") or call.extra
        if name and name != call.name:  # A name may come in pieces, or whole in every chunk.
            call.name += name
            call.tool = real_name(call.name, self.request.offer)
        if arguments:
            call.arguments.append(text := arguments if type(arguments) is str else encode(arguments).decode())
            self.request.listener.arguments(call.id, call.tool, text)

    def reply(self, saw_done: bool) -> Reply | None:
        tokens, reason = self._tokens(), self._finish_reason
        if reason is None and saw_done and (self._text or self._calls or self._usage):
            reason = "length" if tokens["output_tokens"] >= self.max_tokens else "stop"
        used = Reply(
            [],
            _STOP_REASONS.get(reason := (reason or "error").lower(), reason),
            self._model or self.target.name,
            **tokens,
            cost=self.target.cost(**tokens) if self._usage else None,
            detail="".join(self._refusal),
            provider=self.target.provider,
            response_id=self._id,
        )
        if reason in _BROKEN_OFF:
            if self._usage:
                self.request.on_billed(used)
            return None
        is_call = self._calls and used.stop_reason == "end_turn"
        stop_reason = "refusal" if self._refusal else "tool_use" if is_call else used.stop_reason
        return used._replace(content=self._content(), stop_reason=stop_reason)

    def _tokens(self) -> dict[str, Any]:
        usage = self._usage
        read, cached = usage.get("prompt_tokens") or 0, usage.get("prompt_tokens_details") or {}
        return {
            "input_tokens": read,
            # Thinking is billed as output, but some servers count it only in the total.
            "output_tokens": max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - read),
            "cache_read_tokens": cached.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
            "cache_write_tokens": cached.get("cache_write_tokens") or 0,
        }

    def _content(self) -> list[Block]:
        origin, content = self.target.origin, []
        extras = {call.id: call.extra for call in self._calls if call.extra}
        if self._reasoning or self._details or self._extra or extras:
            field, pieces = next(iter(self._reasoning.items()), (None, []))
            fields = {"reasoning_details": _joined(self._details), "extra_content": self._extra}
            fields = {name: value for name, value in fields.items() if value}
            thinking = {"type": "thinking", "thinking": "".join(pieces)}
            content.append(noted(thinking, origin, text_in=field, fields=fields, calls=extras))
        if (text := "".join(self._text)).strip():
            content.append({"type": "text", "text": text})
        seen: set[str | None] = set()
        for call in self._calls:
            if not call.arguments:
                self.request.listener.arguments(call.id, call.tool, "")
            block = tool_use(call.id, call.tool, "".join(call.arguments))
            content.append(noted(block, origin, id=call.sent_id not in seen and call.sent_id))
            seen.add(call.sent_id)
        return content


def _begins_another(call: _StreamedCall, sent_id: str | None, arguments: Any) -> bool:
    """Parallel calls may share an index, or have none. A new id tells them apart, and so does a second JSON object."""
    if sent_id and call.sent_id and sent_id != call.sent_id:
        return True
    is_second = call.arguments and call.arguments[-1].endswith("}") and str(arguments).startswith("{")
    return bool(is_second) and INVALID_JSON not in parse_arguments("".join(call.arguments))


def _joined(pieces: list[Block]) -> list[Block]:
    """`reasoning_details` streams each text in pieces, with its signature in the last. It is taken back whole."""
    runs: list[list[Block]] = []
    for piece in pieces:
        last = runs[-1][-1] if runs else None
        is_same = last and "data" not in piece and all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if last and is_same and not last.get("signature"):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    details = []
    for run in runs:
        whole = run[0] | {key: value for piece in run for key, value in piece.items() if value}
        texts = {key: "".join(p.get(key) or "" for p in run) for key in ("text", "summary") if whole.get(key)}
        details.append(whole | texts)
    return details


def _is_plain_result(block: Block) -> bool:
    return block["type"] == "tool_result" and not result_parts(block)[1]


def _part(block: Block) -> Block:
    kind, value = read_part(block)
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": value}}
    return {"type": "file", "file": pdf_file(block, value)} if kind == "pdf" else {"type": "text", "text": value}
