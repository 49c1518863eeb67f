"""Reading what is to be rerun. Nothing is claimed or written."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import time

from remit import Journal, NotFound, RunLog
from remit import records as r


@dataclass
class Traffic:
    """Runs to play in order, the conversation's log as it was before the first, and what to note of the first."""

    runs: list[RunLog]
    conversation: str | None = None
    turns_before: list[r.Record] = field(default_factory=list)
    notes: tuple[str, ...] = ()


def flaw_in(old: RunLog) -> str | None:
    """Why it cannot be played."""
    if old.outcome is None:
        return "the run is unfinished, so its record stops short"
    if old.used_a_pool:
        return "a part of it ran in a pinned pool"
    for record in old.records:
        if isinstance(record, r.Unreadable):
            return f"its record cannot be read, since {record.problem}"
        if isinstance(record, r.RecordsDropped):
            return "a journal in memory has let its steps go"
    return None if any(isinstance(each, r.TaskOpened) for each in old.records) else "the run never began"


async def read_run(journal: Journal, run_id: str) -> Traffic:
    old = await journal.log(run_id)
    if (conversation := old.submission.conversation) is None:
        return Traffic([old])
    try:
        turns = await journal.conversation_records(conversation)
    except NotFound:
        turns = []
    traffic = Traffic([old], conversation, _turns_before(turns, old))
    if not any(isinstance(each, r.TurnQueued) and old.is_run_of(each) for each in turns):
        traffic.notes = ("Its turn has been taken out of the conversation, so earlier turns may be missing too.",)
    return traffic


async def read_conversation(journal: Journal, id: str) -> Traffic:
    turns, runs, pruned = await journal.conversation_records(id), list[RunLog](), 0
    for turn in turns:
        if isinstance(turn, r.TurnQueued) and turn.step:
            if (old := await journal.log_of_turn(turn)) is None:
                pruned, runs = pruned + len(runs) + 1, []
            else:
                runs.append(old)
    if not runs:
        raise NotFound(f"conversation {id!r} has no turn to rerun: its newest run was pruned or deleted")
    notes = (f"An earlier run was pruned, so it starts from the recorded turn {pruned}.",) if pruned else ()
    return Traffic(runs, id, _turns_before(turns, runs[0]), notes)


def _turns_before(turns: list[r.Record], old: RunLog) -> list[r.Record]:
    """The turns that had ended when this one had its turn, under a mark that says whose conversation it is."""
    sent, began = old.submission, old.records[0].time
    ended = [(place, each) for place, each in enumerate(turns) if isinstance(each, r.TurnEnded)]
    own = (place for place, each in ended if each.step == sent.run_id and each.time >= began)
    if (end := next(own, None)) is None:
        worked = next((each.time for each in old.records if isinstance(each, r.TaskOpened)), began)
        end = next((place for place, each in ended if each.time > worked), len(turns))
    mark = r.Rewritten("", sent.to, time(), sent.principal, began, "")
    return [mark, *(each for each in turns[:end] if isinstance(each, r.TurnEnded | r.Unreadable))]
