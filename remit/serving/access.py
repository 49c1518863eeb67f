"""Who may reach a server over HTTP: the rules for addresses, tokens, `Host` and `Origin`."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping

from starlette.datastructures import Headers

from remit import DefinitionError

_TOKEN = re.compile(r"[!-~]{16,}")
_PORT = re.compile(r":[0-9]+$")


def check_access(host: str, port: int, tokens: Mapping[str, str] | None) -> None:
    if not 0 <= port <= 65535:
        raise DefinitionError(f"a port is from 0 to 65535, not {port}.")
    if tokens is not None:
        _check_tokens(tokens)
    elif not is_loopback(host):
        raise DefinitionError(
            f"{host!r} is not a loopback address, so it needs a token. "
            "Set REMIT_TOKEN or pass --token-file FILE; in Python, tokens=."
        )


def _check_tokens(tokens: Mapping[str, str]) -> None:
    if not isinstance(tokens, Mapping) or not tokens:
        raise DefinitionError("no token was given. Give each client a name and a token.")
    for number, token in enumerate(tokens.values(), 1):
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise DefinitionError(
                f"token number {number} must be 16 or more ASCII characters, with no space. "
                "`openssl rand -hex 32` makes one."
            )
    if len(set(tokens.values())) < len(tokens):
        raise DefinitionError("two clients have the same token. Give each its own.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def site_refusal(headers: Headers, hosts: Collection[str] | None, origins: Collection[str]) -> tuple[int, str] | None:
    """The status and the reason with which to refuse a request that a foreign page may have sent.

    A page that has rebound its name to this machine still sends that name as `Host`. `hosts` are names without a port,
    or `None` for any. Both collections are in lower case.
    """
    named = headers.getlist("host")
    if hosts is not None and (len(named) != 1 or _PORT.sub("", named[0].lower()) not in hosts):
        return 421, "The Host header does not name this server."
    if any(origin.lower() not in origins for origin in headers.getlist("origin")):
        return 403, "Pages of this Origin may not call this server."
    return None


class Tokens:
    """Compares digests, and all of them, so that timing shows neither a token's bytes nor its length."""

    def __init__(self, tokens: Mapping[str, str]) -> None:
        _check_tokens(tokens)
        self._digests = {client: _digest(token) for client, token in tokens.items()}

    def client_of(self, token: str) -> str | None:
        given = _digest(token)
        found = [client for client, digest in self._digests.items() if hmac.compare_digest(given, digest)]
        return found[0] if found else None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
