"""The interface between the agent and a model. Messages and tools have the shapes of Anthropic's Messages API."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from remit.protocol.content import Block, text_of
from remit.protocol.errors import RemitError
from remit.protocol.options import PositiveCount, Seconds, check_options

Turn = dict[str, Any]
"""`{"role": "user" or "assistant", "content": [Block, ...]}`. Two user turns may follow each other."""

Effort = Literal["low", "medium", "high", "xhigh", "max"]
Cache = Literal["5m", "1h", "off"]

UNFORCED = ("auto", "none")
DEFAULT_MAX_TOKENS = 16_000
OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
INVALID_JSON = "remit_invalid_json"
FOUND = "remit_found"


@dataclass(frozen=True, slots=True, kw_only=True)
class Retries:
    """How hard each model is tried: for this many `attempts` in all, or for `seconds` after the first that fails.

    The limit that is reached first ends it. If only one is given, it is the only limit.
    """

    attempts: PositiveCount | None = None
    seconds: Seconds | None = None

    def __post_init__(self) -> None:
        check_options("Retries", Retries, self.given())

    def given(self) -> dict[str, Any]:
        return {name: value for name in self.__slots__ if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How a model is called. Settings merge as system, then agent, then run; `None` leaves a field as it was.

    `tool_choice` is `"auto"`, `"none"`, `"required"` or a tool's name. The last two force a call, and hold only until
    the model's first reply in each contract. It and `temperature` are sent only to models that take them.
    """

    max_tokens: PositiveCount | None = None
    effort: Effort | None = None
    thinking: dict[str, Any] | None = None
    cache: Cache | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    tool_choice: str | None = None
    extra: dict[str, Any] | None = None
    retries: Retries | None = None

    def __post_init__(self) -> None:
        check_options("Settings", Settings, self.given())

    def given(self) -> dict[str, Any]:
        return {name: value for name in self.__slots__ if (value := getattr(self, name)) is not None}

    def output_limit(self, model: "Model") -> int:
        """The `max_tokens` to ask a budget for. A limit in `extra` counts too, or it would pass the budget by."""
        if self.extra and (limits := [self.extra[name] for name in OUTPUT_LIMITS if self.extra.get(name)]):
            return int(limits[0])
        return self.max_tokens or model.max_tokens

    def over(self, base: "Settings") -> "Settings":
        return Settings(**(base.given() | self.given()))

    def stored(self) -> dict[str, Any]:
        """As plain data, which `restored` reads."""
        return self.given() | ({"retries": self.retries.given()} if self.retries else {})

    @staticmethod
    def restored(stored: dict[str, Any]) -> "Settings":
        if "retries" in stored:
            stored = stored | {"retries": Retries(**stored["retries"])}
        return Settings(**stored)


@dataclass(slots=True, eq=False)
class Offer:
    """All that a request holds besides its messages. It is reused unchanged, so `memo` can keep its encoded form.

    `deferred` are the tools that the model can search for. Those that it has found are in `tools` too, so a back end
    may ignore them. The result of a search lists their names under `FOUND`. `hosted` are the `tools` that the provider
    runs.
    """

    system: str
    tools: Sequence[Block]
    output_schema: dict[str, Any] | None = None
    memo: dict[Any, Any] = field(default_factory=dict)
    deferred: Sequence[Block] = ()
    hosted: Sequence[Block] = field(init=False)

    def __post_init__(self) -> None:
        self.hosted = [spec for spec in self.tools if "input_schema" not in spec]

    def changed(self, **fields: Any) -> "Offer":
        """A tool that is taken out of `tools` cannot be searched for either."""
        if self.deferred and "tools" in fields:
            gone = {spec.get("name") for spec in self.tools} - {spec.get("name") for spec in fields["tools"]}
            fields["deferred"] = [spec for spec in self.deferred if spec["name"] not in gone]
        return replace(self, memo={}, **fields)


class Listener:
    """Hears what a reply has besides text, as it comes. This one ignores it."""

    def thinking(self, text: str) -> None:
        """A piece of the model's reasoning."""

    def arguments(self, call_id: str, tool: str, text: str) -> None:
        """A piece of the JSON of a tool call's arguments. The first may be empty."""


NOBODY = Listener()


def ignore_text(text: str) -> None:
    pass


def _ignore(used: "Reply") -> None:
    pass


@dataclass(slots=True)
class Trouble:
    """How many attempts of a call have failed, and since when, by the event loop's clock."""

    attempts: int = 0
    since: float | None = None


@dataclass(slots=True, eq=False)
class Request:
    """One model call.

    `transcript` is shared with the agent and only ever grows; this request is its first `length` turns. `memo` lives
    as long as that list, so a model can encode each turn once. `on_text` takes streamed text; `on_attempt` takes the
    model's name before each try. If a try fails or is cancelled once its usage is known, the back end gives that usage
    to `on_billed`, as a reply without content. `container` is the newest that a reply in this conversation has named.
    """

    agent: str
    run_id: str
    offer: Offer
    transcript: list[Turn]
    length: int
    memo: dict[Any, Any]
    settings: Settings
    max_tokens: int
    on_text: Callable[[str], None]
    on_attempt: Callable[[str], None]
    deadline: float | None = None
    listener: Listener = NOBODY
    on_billed: Callable[["Reply"], None] = _ignore
    container: Block | None = None
    has_fallback: bool = False
    on_retry: Callable[[str, str, float], None] | None = None
    """Takes the model's name, its error and the seconds until the next try."""
    trouble: Trouble | None = None
    """Shared by the requests of one call, if a budget may have it make another."""

    @property
    def system(self) -> str:
        """The system prompt."""
        return self.offer.system

    @property
    def tools(self) -> Sequence[Block]:
        """The tools that the model is offered."""
        return self.offer.tools

    @property
    def hosted_tools(self) -> Sequence[Block]:
        """Those of its tools that the provider runs."""
        return self.offer.hosted

    @property
    def max_hosted_uses(self) -> int | None:
        """The sum of the hosted tools' `max_uses`, if there are such tools and each has one."""
        caps = [spec.get("max_uses", 0) for spec in self.offer.hosted]
        return sum(caps) if caps and all(caps) else None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit, if there is one."""
        return self.offer.output_schema

    @property
    def messages(self) -> list[Turn]:
        """The turns so far, oldest first."""
        return self.transcript[: self.length]

    def replace(
        self,
        *,
        messages: Sequence[Turn] | None = None,
        system: str | None = None,
        tools: Sequence[Block] | None = None,
    ) -> "Request":
        """A changed copy, for a hook to return. A message's `content` may be given as a text."""
        changed = copy.copy(self)
        if messages is not None:
            changed.transcript, changed.length, changed.memo = [*map(_with_blocks, messages)], len(messages), {}
        if system is not None or tools is not None:
            system, tools = self.system if system is None else system, self.offer.tools if tools is None else tools
            changed.offer = self.offer.changed(system=system, tools=tools)
        return changed

    @property
    def last_text(self) -> str:
        """The newest user text or tool result."""
        index = self.length
        while index:
            turn = self.transcript[index := index - 1]
            for block in reversed(turn["content"]) if turn["role"] == "user" else ():
                if block["type"] == "text":
                    return str(block["text"])
                if block["type"] == "tool_result":
                    return text_of(block["content"])
        return ""


def _with_blocks(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "text", "text": text}]} if isinstance(text := turn["content"], str) else turn


class Reply(NamedTuple):
    """What a model call gave.

    `stop_reason` uses Anthropic's words. `input_tokens` includes cached tokens. `cost` is `None` if unpriced.

    `detail` explains a refusal. On a reply that is used, it becomes a caveat.

    `content` holds plain data only, since it is journaled and sent back as it is. `protocol/hosted_tools.py` describes
    the blocks of hosted tools. A call whose arguments were not a JSON object has `{INVALID_JSON: text}` as its input.

    `model` is the one that answered, and `provider` is who served it, by OpenTelemetry's names, such as `aws.bedrock`.
    The tokens and `cost` are all that was billed, fees included. Where they sum several rounds at the provider,
    `context_tokens` is the size of the history with this reply, or 0 if that is unknown. `container` is where hosted
    tools keep their files: its `provider`, its `id`, and perhaps `expires`, in seconds since the epoch.
    """

    content: list[Block]
    stop_reason: str
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None
    detail: str = ""
    provider: str = ""
    response_id: str = ""
    context_tokens: int | None = None
    container: Block | None = None

    @property
    def text(self) -> str:
        """Its text, without thinking or tool calls."""
        return text_of(self.content)


class ModelError(RemitError):
    """A call failed. `transient` errors are retried; `overloaded` ones slow every caller of the endpoint.

    `too_long` says that the request did not fit the context window, so that a shorter history may work.
    `bad_media` says that an image or a document was refused, so that the request may work without it.
    `bad_schema` says that of the output schema. The call is then made again without one.
    `partial` is the text of a reply that was cut off.
    """

    objection = ""
    """The server's own words, if it found fault with the request."""
    broke_off = False
    """Whether the reply had begun. If so, the time that the attempt took is no sign of an outage."""

    def __init__(
        self,
        message: str,
        *,
        transient: bool = False,
        overloaded: bool = False,
        too_long: bool = False,
        bad_media: bool = False,
        bad_schema: bool = False,
        retry_after: float | None = None,
        partial: str = "",
    ) -> None:
        super().__init__(message)
        self.transient = transient or overloaded
        self.overloaded = overloaded
        self.too_long = too_long
        self.bad_media = bad_media
        self.bad_schema = bad_schema
        self.retry_after = retry_after
        self.partial = partial


class Model(ABC):
    """A language model. Models with the same `endpoint` share one limiter."""

    name: str = "model"
    context_window: int = 200_000
    max_tokens: int = DEFAULT_MAX_TOKENS
    """The most that a reply may have, unless a setting says otherwise."""
    ready: bool = True
    sibling: "Callable[[str], Model] | None" = None
    """If set, it gives the model for any name that is chosen in place of this one, so that a gateway is kept."""

    @property
    def endpoint(self) -> str:
        """Where its calls go. By default, its name."""
        return self.name

    async def prepare(self) -> None:  # noqa: B027
        """Do slow set-up off the loop. Until `ready`, await this before reading `context_window` or `worst_cost`."""

    @abstractmethod
    async def complete(self, request: Request) -> Reply:
        """Make one attempt, passing text to `request.on_text` as it comes. Raise `ModelError` on failure."""

    async def count_tokens(self, request: Request) -> int | None:
        """The request's tokens of input, or `None` if it cannot tell. A budget asks when it has little room left."""
        return None

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The most that such a call can cost in US dollars, or `None` if the price is unknown."""
        return None

    def fee_per_use(self, spec: Block) -> float | None:
        """What a use of this hosted tool costs besides tokens, or `None` if the model cannot hold it to `max_uses`."""
        return None

    def accepts(self, media_type: str) -> bool:
        """Whether it can be sent media of this type."""
        return False

    async def aclose(self) -> None:  # noqa: B027
        """Release connections."""


def without_servers(tools: Sequence[Block]) -> list[Block]:
    """The tools as they may be journaled. A managed server's entry holds its address and token."""
    return [spec | {"server": None} if "server" in spec else spec for spec in tools]
