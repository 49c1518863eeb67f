"""`--nats OPTION=TEXT`, as arguments of `nats.connect`."""

import inspect
import ssl
from typing import Any

from nats.aio.client import Client
from pydantic import TypeAdapter, ValidationError

from remit.protocol.errors import DefinitionError, suggest

_TLS_FILES = ("tls_ca", "tls_cert", "tls_key")


def client_options(given: list[str]) -> dict[str, Any]:
    parameters = inspect.signature(Client.connect).parameters
    known = [*(name for name in parameters if name not in ("self", "servers", "tls")), *_TLS_FILES]
    options: dict[str, Any] = {}
    for name, equals, text in (option.partition("=") for option in given):
        if not equals:
            raise DefinitionError("--nats takes OPTION=TEXT, such as user_credentials=app.creds.")
        if name not in known:
            raise DefinitionError(f"--nats has no option {name!r}. {suggest(name, known)}")
        default = parameters[name].default if name in parameters else None
        try:
            options[name] = TypeAdapter(type(default) if isinstance(default, int | float) else str).validate_python(
                text
            )
        except ValidationError:
            raise DefinitionError(f"--nats {name} takes a value like {default}, not {text!r}.") from None
    authority, certificate, key = files = [options.pop(name, None) for name in _TLS_FILES]
    if key and not certificate:
        raise DefinitionError("--nats tls_key needs --nats tls_cert=FILE as well.")
    if any(files):
        try:
            options["tls"] = ssl.create_default_context(cafile=authority)
            if certificate:
                options["tls"].load_cert_chain(certificate, key)
        except OSError as error:
            raise DefinitionError(f"cannot read {', '.join(filter(None, files))} as PEM files: {error}") from None
    return options
