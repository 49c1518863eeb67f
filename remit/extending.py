"""Helpers for an actor, a toolset or a server of your own. They know nothing of a running system."""

from remit.protocol.errors import missing_extra
from remit.protocol.framing import inert, unframed
from remit.protocol.generics import Out
from remit.protocol.options import PositiveSeconds, check_options, checked, checked_except
from remit.protocol.plain import plain

__all__ = [
    "Out",
    "PositiveSeconds",
    "check_options",
    "checked",
    "checked_except",
    "inert",
    "missing_extra",
    "plain",
    "unframed",
]
