"""Where a journal is, and how to speak of that without the password."""

import os
import re
from urllib.parse import unquote, unquote_plus

from remit.protocol.errors import DefinitionError

_URL = re.compile(
    r"""postgres(?:ql)?(?:\+\w+)?://
    (?P<login>[^:@/?\#]*(?::(?P<password>[^@/?\#]*))?@)?
    (?P<place>(?:(?:[\w.%-]*|\[[\w:.%]+\])(?::\d{1,5})?(?:,|(?=[/?]|$)))+(?:/[^@?\#]*)?)
    (?:\?(?P<query>\w+=[^&@\#]*(?:&\w+=[^&@\#]*)*)?)?""",
    re.IGNORECASE | re.VERBOSE,
)
# These are libpq's own options. asyncpg would send them to the server, which does not know them.
_NOT_SUPPORTED = ("channel_binding", "gssencmode")
_OWN_TIMING = ("connect_timeout", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


class Address:
    """A URL and a schema. A `schema=` in the URL comes first."""

    def __init__(self, url: str, schema: str) -> None:
        # A driver that misreads a URL quotes pieces of it, so none but a well-formed one gets that far.
        if (parts := _URL.fullmatch(url.strip())) is None:
            raise DefinitionError(
                "a journal's URL must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE?schema=NAME. "
                "Percent-encode any @ / ? # & in the password, as urllib.parse.quote(password, safe='') does."
            )
        self._files: dict[str, str] = {}
        secrets, kept = [unquote(parts["password"] or "")], []
        for option in parts["query"].split("&") if parts["query"] else ():
            name, _, value = option.partition("=")
            if name == "schema":
                schema = unquote_plus(value)
            elif name in _NOT_SUPPORTED and value == "require":
                raise DefinitionError(
                    f"a journal's URL cannot have {name}=require, since asyncpg does not support that. "
                    "Leave it out, and have the server's identity checked with sslmode=verify-full."
                )
            elif name not in (*_NOT_SUPPORTED, *_OWN_TIMING):
                kept.append(option)
            if name in _FILES:
                self._files[name] = unquote_plus(value)
            if "password" in name.lower():
                secrets.append(unquote_plus(value))
        if not re.fullmatch(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,62}", schema):
            raise DefinitionError(
                "a journal's schema must be 1 to 63 letters, digits, _ or -, and not begin with a digit, - or pg_, "
                f"unlike {schema!r:.80}."
            )
        self.schema, self._place, self._secrets = schema, parts["place"], [each for each in secrets if each]
        self.url = f"postgresql://{parts['login'] or ''}{self._place}?{'&'.join(kept)}"

    def __repr__(self) -> str:
        return f"postgresql://{self._place}?schema={self.schema}"

    def missing_file(self) -> str | None:
        """The first option that names a file which is not there."""
        return next((f"{name}={path}" for name, path in self._files.items() if not os.path.exists(path)), None)

    def hide_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
