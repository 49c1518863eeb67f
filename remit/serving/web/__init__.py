"""One ASGI app in front of a system. A group of routes is an `APIRouter` whose routes take a `Visiting`."""

from remit import DefinitionError
from remit.extending import missing_extra

try:
    import ag_ui  # noqa: F401
    import fastapi  # noqa: F401
except ModuleNotFoundError as missing:
    raise DefinitionError(missing_extra("serving on the web", "web")) from missing
