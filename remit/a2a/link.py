"""HTTP to one remote agent: its card, its clients, and errors that are safe to show."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy
from time import monotonic
from typing import NamedTuple

import httpx
from a2a.client import A2ACardResolver, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.types import AgentCard
from a2a.utils.errors import A2AError, InternalError, InvalidAgentResponseError, InvalidParamsError

from remit import RemitError
from remit.a2a.wire import EXTENSION, JSON
from remit.extending import inert

logger = logging.getLogger("remit")
HeadersSource = Callable[[], Awaitable[dict[str, str]]]
MOST_BYTES = 64 * 2**20
_CHECK_URL = " Check url=. It is the base address that the agent's card is served under, not its endpoint."
_CARD_SECONDS, _KEPT_CARDS = 300.0, 1_000
_DESCRIBE_SECONDS, _DESCRIBE_AGAIN_SECONDS, _MOST_DESCRIBED = 3.0, 30.0, 1_000
_SHORTEST_SECRET, _MOST_OF_ERROR = 6, 1_000
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class RemoteError(RemitError):
    """A call failed. If it `may_pass`, another try may do better. If it `is_in_doubt`, the agent may have acted."""

    def __init__(self, message: str, *, may_pass: bool = False, is_in_doubt: bool = False) -> None:
        super().__init__(message)
        self.may_pass, self.is_in_doubt = may_pass, is_in_doubt


class InvalidMessage(RemoteError):
    """The agent has found fault with what it was sent."""


class Reached(NamedTuple):
    """An agent as one set of credentials finds it."""

    card: AgentCard
    client: Client
    headers: Mapping[str, str]
    streams: bool
    fetched: float

    @property
    def call(self) -> ClientCallContext:
        return ClientCallContext(service_parameters=dict(self.headers))

    @property
    def is_remit(self) -> bool:
        return any(each.uri == EXTENSION for each in self.card.capabilities.extensions)

    @property
    def takes_data(self) -> bool:
        return JSON in self.card.default_input_modes


class RemoteLink:
    """Every request goes to the scheme, host and port of `url`, whatever a card or a redirect says."""

    def __init__(self, url: str, card_path: str, transport: str | None, streaming: bool, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self._card_path, self._streaming = card_path, streaming
        self._bindings = [transport] if transport else ["JSONRPC", "HTTP+JSON"]
        self._http = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"},
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # All principals share this client.
            timeout=httpx.Timeout(timeout, read=None),
            # A kept connection that proves dead would leave a message in doubt.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            event_hooks={"response": [_limit_size]},
        )
        self._reached: dict[frozenset[tuple[str, str]], Reached] = {}
        self._out_of_reach_until = 0.0

    async def aclose(self) -> None:
        await self._http.aclose()

    async def reach(self, headers: Mapping[str, str]) -> Reached:
        """A card may differ by caller, so each set of credentials has its own."""
        key = frozenset(headers.items())
        if (known := self._reached.get(key)) is not None and monotonic() - known.fetched < _CARD_SECONDS:
            return known
        with self.calling(headers):
            resolver = A2ACardResolver(self._http, self.url, self._card_path)
            card = await resolver.get_agent_card(http_kwargs={"headers": headers, "timeout": self.timeout})
            streams = self._streaming and card.capabilities.streaming
            known = Reached(card, self._client_for(card, streams), headers, streams, monotonic())
        if len(self._reached) >= _KEPT_CARDS:
            del self._reached[next(iter(self._reached))]
        self._reached[key] = known
        return known

    def _client_for(self, card: AgentCard, streams: bool) -> Client:
        usable = [each for each in card.supported_interfaces if each.protocol_binding in self._bindings]
        if not usable:
            raise RemoteError(f"the card at {self.url} does not offer {' or '.join(self._bindings)}.")
        for interface in usable:
            interface.url = str(httpx.URL(self.url).copy_with(raw_path=httpx.URL(interface.url).raw_path))
        config = ClientConfig(
            streaming=streams, polling=not streams, httpx_client=self._http, supported_protocol_bindings=self._bindings
        )
        return ClientFactory(config).create(card)

    async def description(self, headers: HeadersSource) -> str:
        """Empty while the card is out of reach, so that an agent that is down holds up no other."""
        if monotonic() < self._out_of_reach_until:
            return ""
        try:
            async with asyncio.timeout(_DESCRIBE_SECONDS):
                card = (await self.reach(await headers())).card
        except (RemitError, TimeoutError) as error:
            if isinstance(error, TimeoutError) or (isinstance(error, RemoteError) and error.may_pass):
                self._out_of_reach_until = monotonic() + _DESCRIBE_AGAIN_SECONDS
            logger.warning("the agent at %s has no description: %s", self.url, str(error) or "its card came too late")
            return ""
        skills = [f"{each.name}: {each.description}" for each in card.skills if each.description != card.description]
        text = f"{card.description} Skills: {'; '.join(skills)}" if skills else card.description
        return inert(" ".join(text[:_MOST_DESCRIBED].split()))

    @contextmanager
    def calling(self, headers: Mapping[str, str]) -> Iterator[None]:
        """Turns what goes wrong into a `RemoteError`. The cause is cut off, since it may quote a credential."""
        try:
            yield
        except RemitError:
            raise
        except Exception as error:
            raise self._error_for(error, headers) from None

    def _error_for(self, error: Exception, headers: Mapping[str, str]) -> RemoteError:
        agent, cause = f"the agent at {self.url}", error.__cause__
        said = without_secrets(str(error) or type(error).__name__, headers)
        if isinstance(cause, httpx.HTTPStatusError) and isinstance(error, A2AClientError):
            status = cause.response.status_code
            advice = " Check headers=." if status in (401, 403) else _CHECK_URL if 300 <= status <= 404 else ""
            message = f"{agent} answered HTTP {status}.{advice}"
            # A proxy also answers 503 when it loses the agent in mid-request, but then it names no time to try again.
            was_shed = status == 503 and "retry-after" in cause.response.headers
            is_in_doubt = status >= 500 and not was_shed
            return RemoteError(message, may_pass=status >= 500 or status == 429, is_in_doubt=is_in_doubt)
        if isinstance(cause, httpx.RequestError) or isinstance(error, TimeoutError):
            why = without_secrets(str(cause or "") or type(cause or error).__name__, headers)
            is_in_doubt = not isinstance(cause, _NOT_SENT)
            return RemoteError(f"{agent} cannot be reached: {why}", may_pass=True, is_in_doubt=is_in_doubt)
        if isinstance(error, InternalError | InvalidAgentResponseError):
            return RemoteError(f"{agent} failed: {said}")
        if isinstance(error, A2AError) and not isinstance(error, A2AClientError):
            kind = InvalidMessage if isinstance(error, InvalidParamsError) else RemoteError
            return kind(f"{agent} refused: {said}")
        return RemoteError(f"{agent} gave no valid A2A reply: {said}", is_in_doubt=True)


def without_secrets(text: str, headers: Mapping[str, str]) -> str:
    """For an error, in which an agent may repeat a header that it was sent, or the token in it."""
    for value in headers.values():
        for secret in (value, value.rpartition(" ")[2]):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
    return text[:_MOST_OF_ERROR]


class _LimitedBody(httpx.AsyncByteStream):
    def __init__(self, body: httpx.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MOST_BYTES:
                raise RemoteError(f"the agent's reply is larger than {MOST_BYTES >> 20} MiB, which is the limit.")
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


async def _limit_size(response: httpx.Response) -> None:
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _LimitedBody(response.stream)
    response.headers.pop("content-encoding", None)  # None was asked for, and unpacking would get round the limit.
