"""One page of the list of runs."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from remit import Journal
from remit.stores import ANYONE, LogEntry

_PAGE = 50
_MOST_SEARCHED = 5_000


class RunFilter(BaseModel):
    """An empty text filters nothing, since that is what a form sends."""

    status: str = ""
    actor: str = ""
    principal: str = ""
    conversation: str = ""
    until: float | None = Field(default=None, ge=0, allow_inf_nan=False)


class RunsPage(NamedTuple):
    """`older` is the `until` of the next page. `searched` is set if this one is short only because its search ended."""

    entries: list[LogEntry]
    older: float | None
    searched: int = 0


async def runs_page(journal: Journal, wanted: RunFilter) -> RunsPage:
    """Stores have no index by actor, so a page looks through a bounded number of runs for one."""
    for limit in (_PAGE, _PAGE * 10, _MOST_SEARCHED):
        read = await journal.runs(
            status=wanted.status or None,
            principal=wanted.principal or ANYONE,
            conversation=wanted.conversation or None,
            until=wanted.until,
            limit=limit + 1,
        )
        found = [entry for entry in read if wanted.actor in ("", entry.actor, entry.owner)]
        if len(found) > _PAGE:
            return RunsPage(found[:_PAGE], found[_PAGE].created)
        if len(read) <= limit:
            return RunsPage(found, None)
    return RunsPage([entry for entry in found if entry is not read[-1]], read[-1].created, _MOST_SEARCHED)
