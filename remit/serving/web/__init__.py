"""One ASGI app in front of a system. A route reaches it through its request's `Visit`."""

from remit import DefinitionError
from remit.extending import missing_extra

try:
    import ag_ui  # noqa: F401
    import fastapi  # noqa: F401
except ModuleNotFoundError as missing:
    raise DefinitionError(missing_extra("serving on the web", "web")) from missing
