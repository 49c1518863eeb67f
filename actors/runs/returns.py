"""The output type that one run asks for. It is stored as its schema and its name, since a class cannot be."""

from typing import Any

from pydantic_core import to_json

from remit.actors.core.output import Output, output_for

_KEPT = 1_024
_given_here: dict[bytes, Output] = {}


def stored_form(returns: Any) -> dict[str, Any]:
    from remit.protocol.codec import class_name

    output = output_for(returns)
    assert output is not None
    stored = {"schema": output.schema, "class": class_name(returns) if _is_class(returns) else None}
    if len(_given_here) >= _KEPT:
        del _given_here[next(iter(_given_here))]
    _given_here[to_json(stored)] = output
    return stored


def output_from(stored: dict[str, Any]) -> Output | None:
    """The type itself if this process was given it or has its class loaded, and else its schema."""
    from remit.actors.journal.classes import Resolver

    if (output := _given_here.get(to_json(stored))) is not None:
        return output
    return output_for((stored["class"] and Resolver()(stored["class"])) or stored["schema"] or str)


def _is_class(returns: Any) -> bool:
    from remit.protocol.objects import is_storable_class

    return isinstance(returns, type) and is_storable_class(returns)
