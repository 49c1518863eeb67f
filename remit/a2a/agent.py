"""An agent that is reached over A2A, as an actor. The SDK is imported only when one is called."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Unpack
from urllib.parse import urlsplit

from remit import Context, Contract, Definition, Options
from remit.extending import Out, PositiveSeconds, checked_except, missing_extra

if TYPE_CHECKING:
    from remit.a2a.link import RemoteLink

_CARD_PATH = ".well-known/agent-card.json"
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)


class RemoteAgent(Definition[Out]):
    """The A2A agent whose card is under `url`. Without a `description`, it is described by that card.

    `headers` may be a function of the run's `deps`. `timeout` is how long to keep trying an agent that is out of
    reach. Then the contract fails or, if the agent has its task, sleeps and tries again. If it is `idempotent`, a
    message that it may or may not have received is sent again.
    """

    works_outside = True

    @checked_except("url", "headers")  # Their values must not be shown.
    def __init__(
        self,
        name: str,
        url: str,
        *,
        headers: Mapping[str, str] | Callable[[Any], Any] | None = None,
        card_path: str = _CARD_PATH,
        transport: Literal["JSONRPC", "HTTP+JSON"] | None = None,
        streaming: bool = True,
        timeout: PositiveSeconds = 60.0,
        idempotent: bool = False,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        if find_spec("a2a") is None:
            raise self.fault(missing_extra("calling an A2A agent", "a2a"))
        self.url, self.card_path = self._checked_url(url).removesuffix(f"/{card_path.lstrip('/')}"), card_path
        self.headers = headers if callable(headers) else self.checked_headers({} if headers is None else headers)
        self.transport, self.streaming, self.timeout, self.idempotent = transport, streaming, timeout, idempotent
        self.is_described_late, self.is_unrepeatable = not self.description, not idempotent

    def _checked_url(self, url: object) -> str:
        try:
            parts = urlsplit(url.strip()) if isinstance(url, str) else None
            is_valid = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not (is_valid and parts):
            raise self.fault("url must be an address such as https://agents.example/billing.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise self.fault("url cannot have a password, a query or a fragment. Credentials go in headers=.")
        return parts.geturl().rstrip("/")

    def checked_headers(self, headers: object) -> dict[str, str]:
        if not isinstance(headers, Mapping):
            raise self.fault("headers must be a mapping of names to values, or a function of deps that gives one.")
        checked = {name: str(value).strip() for name, value in headers.items()}
        if not all(_HEADER.fullmatch(f"{name}:{value}") for name, value in checked.items()):
            raise self.fault("headers has a bad name, a line break or a character outside ASCII. Remove it.")
        return checked

    def most_calls(self, calls: Callable[[Definition], float]) -> float:
        return 0

    def recognises(self, history: Sequence[Any]) -> bool:
        return isinstance(history[-1], dict) and "remote_context" in history[-1]

    def _link(self, ctx: Context) -> "RemoteLink":
        from remit.a2a.link import RemoteLink

        settings = self.url, self.card_path, self.transport, self.streaming, self.timeout
        # Definitions that a handler makes afresh share one link, and its connections.
        return ctx.shared((RemoteLink, *settings), partial(RemoteLink, *settings))

    async def _headers_for(self, ctx: Context) -> dict[str, str]:
        if not callable(self.headers):
            return self.headers
        try:
            given = await ctx.call(self.headers, ctx.deps)
        except Exception as error:
            raise self.fault(f"its headers function raised {type(error).__name__}. Did the run get deps=?") from None
        return self.checked_headers(given or {})

    async def describe(self, ctx: Context) -> str:
        if self.description or ctx.replayed:
            return self.description
        return await self._link(ctx).description(partial(self._headers_for, ctx))

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        from remit.a2a.exchange import RemoteExchange
        from remit.a2a.remote_contract import RemoteContract

        exchange = RemoteExchange(ctx, self._link(ctx), partial(self._headers_for, ctx))
        return await RemoteContract(ctx, contract, exchange, self.idempotent).perform()
