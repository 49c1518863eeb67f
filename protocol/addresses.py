"""Telling a server's address from a file's path, and showing it without its password."""

import re

_ADDRESS = r"""(?ix) ://
    | ^\s* (postgres|nats|sqlite) [\w+]* :
    | ^\s* (postgres|postgresql|nats) (\+\w+)? //
    | ^\s* ([\w+]*/+)? [^\s/:@]+ : [^\s/\\@]+ @  # USER:PASSWORD@
    | (^|\s) (host|hostaddr|dbname|password) \s* ="""
_PASSWORD = r"(?i)((?::/{1,2}|//|(?<!\S))[^\s:/@]*:)(?!/)\S+(?=@)|(password\s*=\s*)('[^']*'|[^\s&]+)"


def is_address(text: str) -> bool:
    """A mistyped one counts too, or it would become the name of a file that each machine keeps for itself."""
    return re.search(_ADDRESS, text) is not None


def without_passwords(text: str) -> str:
    return re.sub(_PASSWORD, lambda found: f"{found[1] or found[2]}***", text)
