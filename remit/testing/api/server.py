"""The stand-in's HTTP server."""

import json
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self, TypeVar

from remit.testing.api.chat import ChatServer, Imitated
from remit.testing.api.prompt import CacheLookup, Json, PromptCache, blocks_of, count_tokens, prompt_blocks
from remit.testing.api.replies import ApiFault, ApiReply, build_message, message_events
from remit.testing.api.responses import ResponsesServer, as_messages, check_script
from remit.testing.api.rules import InvalidRequest, check_request

MESSAGES, CHAT, RESPONSES = "/v1/messages", "/v1/chat/completions", "/v1/responses"
COUNTED_FOR = {f"{MESSAGES}/count_tokens": MESSAGES, f"{RESPONSES}/input_tokens": RESPONSES}
_COUNTED_BY_BOTH = {"model", "tools", "tool_choice"}
_COUNTED_FIELDS = {
    MESSAGES: _COUNTED_BY_BOTH | {"messages", "system", "thinking", "output_config", "cache_control", "speed"},
    RESPONSES: _COUNTED_BY_BOTH | {"input", "instructions", "reasoning", "text", "parallel_tool_calls", "truncation"},
}

Admitted = TypeVar("Admitted")


@dataclass
class ApiRequest:
    """A request as it arrived, with header names in lower case. The last three fields say how it was answered."""

    path: str
    headers: dict[str, str]
    body: Json
    status: int = 0
    error: str = ""
    usage: Json = field(default_factory=dict)

    @property
    def messages(self) -> list[Json]:
        """For the Responses API, these are its messages and function calls in the form of chat completions."""
        if self.path == RESPONSES:
            return as_messages(self.body)
        return [message for message in self.body["messages"] if message["role"] != "system"]

    @property
    def system(self) -> str:
        if self.path == RESPONSES:
            return str(self.body.get("instructions", ""))
        first = self.body["messages"][0]
        return _text(first["content"] if first["role"] == "system" else self.body.get("system"))

    @property
    def last_text(self) -> str:
        """The newest user text or tool result."""
        newest = next(message for message in reversed(self.messages) if message["role"] != "assistant")
        last = blocks_of(newest["content"])[-1]
        return _text(last.get("content") if last["type"] == "tool_result" else [last])


class ApiStandIn:
    """Serves the Messages API, and streamed chat completions and Responses, on 127.0.0.1 while its `with` block lasts.

    `replies` is a script, or a function that gets each valid `ApiRequest` on that request's own thread. A reply is an
    `ApiReply`, a `ApiFault`, or just an answer's content. `thinking` starts each reply with a signed thinking block.
    `latency` is the time to the first event, during which what a request writes to the cache cannot yet be read.
    `imitates` names the server whose chat completions these are. Requests to count tokens take no reply, and are
    listed in `counts`, apart from the `requests`.
    An exception in the function, or a script that runs out, is raised when the block ends.
    """

    def __init__(
        self,
        replies: Callable[[ApiRequest], Any] | Iterable[Any] = lambda request: "OK",
        *,
        api_key: str | None = None,
        thinking: bool = False,
        latency: float = 0,
        context_window: int = 1_000_000,
        imitates: Imitated = "openai",
    ) -> None:
        self.requests: list[ApiRequest] = []
        self.counts: list[ApiRequest] = []
        self.url = ""
        self._script = deque(() if callable(replies) else replies)
        self._reply = replies if callable(replies) else self._next_in_script
        self._api_key = api_key
        self._thinking = thinking
        self._latency = latency
        self._context_window = context_window
        self._cache = PromptCache()
        self._others: dict[str, ChatServer | ResponsesServer] = {
            CHAT: ChatServer(imitates),
            RESPONSES: ResponsesServer(),
        }
        self._failures: list[Exception] = []

    @property
    def refused(self) -> list[str]:
        """Why each request that broke one of the API's rules was refused."""
        return [request.error for request in (*self.requests, *self.counts) if request.error]

    def __enter__(self) -> Self:
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._thread.join()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()
        if self._failures:
            raise self._failures[0]

    def _next_in_script(self, request: ApiRequest) -> Any:
        if not self._script:
            raise AssertionError(f"The script has no reply left for {request.last_text[:80]!r}.")
        return self._script.popleft()

    def _checked(self, request: ApiRequest, admit: Callable[[ApiRequest], Admitted]) -> ApiFault | Admitted:
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if not key or self._api_key not in (None, key):
            return ApiFault(401, "invalid x-api-key")
        if request.path not in (MESSAGES, CHAT, RESPONSES, *COUNTED_FOR):
            return ApiFault(404, f"The stand-in serves only {MESSAGES}, {CHAT} and {RESPONSES}.")
        try:
            return admit(request)
        except (InvalidRequest, LookupError, TypeError, AttributeError) as error:
            request.error = str(error) if isinstance(error, InvalidRequest) else f"Malformed request: {error!r}"
            return ApiFault(getattr(error, "status", 400), request.error)

    def _count(self, request: ApiRequest) -> ApiFault | Json:
        self.counts.append(request)
        return self._checked(request, self._size_of)

    def _size_of(self, request: ApiRequest) -> Json:
        body, path = request.body, COUNTED_FOR[request.path]
        if unknown := body.keys() - _COUNTED_FIELDS[path]:
            raise InvalidRequest(f"{min(unknown)}: Extra inputs are not permitted")
        if path == MESSAGES:
            check_request(body)
            return {"input_tokens": sum(count_tokens(block) for _, block, _ in prompt_blocks(body))}
        self._others[path].check(body)
        return {"object": "response.input_tokens", "input_tokens": count_tokens(body)}

    def _answer(self, request: ApiRequest) -> ApiFault | tuple[ApiReply, Json]:
        self.requests.append(request)
        if isinstance(lookup := self._checked(request, self._admit), ApiFault):
            return lookup
        try:
            reply = self._reply(request)
            if isinstance(reply, ApiFault):
                return reply
            answer = reply if isinstance(reply, ApiReply) else ApiReply(reply)
            asked = request.body if request.path == MESSAGES else {"model": request.body["model"], "messages": []}
            message = build_message(answer, asked, lookup.usage, thinking=self._thinking)
            if request.path == RESPONSES:
                check_script(message["content"])
        except Exception as error:
            self._failures.append(error)
            return ApiFault(400, f"The stand-in could not reply: {error!r}")
        time.sleep(self._latency)
        self._cache.store(lookup)
        request.usage = message["usage"]
        return answer, message

    def _admit(self, request: ApiRequest) -> CacheLookup:
        body = request.body
        turns = "input" if request.path == RESPONSES else "messages"
        for name in ("model", turns, "max_tokens" if request.path == MESSAGES else "stream"):
            if name not in body:
                raise InvalidRequest(f"{name}: Field required")
        if "mcp_servers" in body and "mcp-client" not in request.headers.get("anthropic-beta", ""):
            raise InvalidRequest("mcp_servers: needs the mcp-client beta header")
        if request.path == MESSAGES:
            check_request(body, request.headers.get("anthropic-beta", ""))
        else:
            self._others[request.path].check(body)
        if request.path == RESPONSES:
            body = {name: value for name, value in body.items() if name in _COUNTED_FIELDS[RESPONSES]}
        shown = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
        if (size := count_tokens(body | {"tools": shown} if shown else body)) > self._context_window:
            raise InvalidRequest(f"prompt is too long: {size} tokens > {self._context_window} maximum")
        if request.path == MESSAGES:
            return self._cache.look_up(body)
        # OpenAI caches without being asked. Here that covers the system prompt.
        system = [{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}]
        found = self._cache.look_up({"model": body["model"], "system": system, "messages": []})
        return found._replace(usage={"input_tokens": size, "cached_tokens": found.usage["cache_read_input_tokens"]})


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, stand_in: ApiStandIn) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stand_in = stand_in
        self.connections: set[socket.socket] = set()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):  # a cancelled call hangs up
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))))
            json.dumps(body, ensure_ascii=False).encode()  # refuses lone surrogates, as the API does
        except ValueError as error:
            return self._send_json(400, ApiFault(400, f"The request body is not valid JSON: {error}").body())
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = ApiRequest(self.path.partition("?")[0], headers, body)
        stand_in = self.server.stand_in
        reply = stand_in._count(request) if request.path in COUNTED_FOR else stand_in._answer(request)
        request.status = reply.status if isinstance(reply, ApiFault) else 200
        if isinstance(reply, ApiFault):
            self._send_json(reply.status, reply.body(), reply.retry_after)
        elif isinstance(reply, dict):
            self._send_json(200, reply)
        elif body.get("stream"):
            self._send_stream(request.path, body, *reply)
        else:
            self._send_json(200, reply[1])

    def _send_json(self, status: int, value: Json, retry_after: object = None) -> None:
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        if retry_after is not None:
            self.send_header("retry-after", str(retry_after))
        self.end_headers()
        self.wfile.write(data)

    def _send_stream(self, path: str, body: Json, answer: ApiReply, message: Json) -> None:
        if other := self.server.stand_in._others.get(path):
            events = list(other.events(body, answer, message))
        else:
            events = list(message_events(message, complete=not answer.breaks))
        if answer.breaks == "error" and path != RESPONSES:
            events.append(ApiFault(529, "Overloaded").body())
        names = [f"event: {event['type']}\n" if path != CHAT else "" for event in events]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.close_connection |= answer.breaks == "drop"
        unsent: list[str] = []
        for name, event in zip(names, events, strict=True):
            if answer.before_event is not None:
                self.wfile.write(_chunk(unsent))
                unsent.clear()
                self._call_before(answer.before_event, event)
            unsent.append(f"{name}data: {json.dumps(event)}\n\n")
        unsent += ["data: [DONE]\n\n"] if path == CHAT and not answer.breaks else []
        self.wfile.write(_chunk(unsent) + (b"" if answer.breaks == "drop" else b"0\r\n\r\n"))

    def _call_before(self, before_event: Callable[[Json], object], event: Json) -> None:
        try:
            before_event(event)
        except Exception as error:
            self.server.stand_in._failures.append(error)


def _chunk(texts: list[str]) -> bytes:
    """An empty chunk would end the body."""
    data = "".join(texts).encode()
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _text(content: Any) -> str:
    return "".join(block.get("text", "") for block in blocks_of(content))
