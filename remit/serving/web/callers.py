"""Who sent a request, as the application says."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY

from pydantic import ConfigDict
from pydantic.dataclasses import dataclass
from starlette.requests import Request

from remit import Question
from remit.serving.access import Tokens
from remit.serving.record import needs_a_person


@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid"))
class Caller:
    """Who has sent a web request, and what they may do.

    `name` is recorded with the caller's answers, and is by default the principal.

    An operator is not confined to its principal: it reaches every run, and is told why one failed.
    """

    principal: str | None
    _: KW_ONLY
    name: str | None = None
    may_approve: bool = False
    may_signal: bool = True
    is_operator: bool = False


OPERATOR = Caller(None, name="operator", may_approve=True, is_operator=True)
Authenticate = Callable[[Request], Caller | str | Awaitable[Caller | str | None] | None]


def may_resolve(caller: Caller, question: Question) -> bool:
    """Whether the caller may give what a run waits for: any answer, or its signal. To decline may take less."""
    if not question.needs_person:
        return caller.may_signal
    return caller.may_approve or not needs_a_person(question)


def bearer_tokens(tokens: Mapping[str, str], *, may_approve: bool = False) -> Authenticate:
    """An `authenticate` for `Authorization: Bearer TOKEN`. `tokens` maps each principal to its token."""
    known = Tokens(tokens)
    callers = {name: Caller(name, may_approve=may_approve) for name in tokens}

    def authenticate(request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        name = known.client_of(token.strip()) if scheme.lower() == "bearer" else None
        return None if name is None else callers[name]

    return authenticate
