"""A conversation as the chat page shows it."""

from dataclasses import dataclass

from remit import Journal, Outcome, as_text
from remit.records import TurnEnded, TurnQueued
from remit.report.timeline import Row, Timeline

_TURNS_IN_DETAIL = 20
_MOST_ROWS = 60
_SHOWN = ("handoff", "tool", "question", "page", "caveat", "steer")


@dataclass
class ChatTurn:
    """`number` counts finished turns, as a fork does. An old turn has no `run`, and nor has one that was pruned."""

    queued: TurnQueued
    outcome: Outcome | None = None
    number: int = 0
    run: Timeline | None = None

    @property
    def rows(self) -> list[Row]:
        rows = self.run.in_time_order if self.run else ()
        return [row for row in rows if row.said.strip() or row.kind in _SHOWN]

    @property
    def newest_rows(self) -> list[Row]:
        return self.rows[-_MOST_ROWS:]

    @property
    def has_other_answer(self) -> bool:
        """Whether its output is anything but what a model said last."""
        if self.outcome is None or self.outcome.output is None:
            return False
        said = [row.said for row in self.newest_rows if row.said]
        return not said or said[-1].strip() != as_text(self.outcome.output).strip()


async def chat_turns(journal: Journal, conversation: str) -> list[ChatTurn]:
    turns = dict[str, ChatTurn]()
    for record in await journal.conversation_records(conversation):
        if isinstance(record, TurnQueued):
            turns[record.step] = ChatTurn(record)
        elif isinstance(record, TurnEnded) and record.outcome is None:
            turns.pop(record.step, None)
        elif isinstance(record, TurnEnded):
            turns[record.step].outcome = record.outcome
    finished = [turn for turn in turns.values() if turn.outcome]
    for number, turn in enumerate(finished, 1):
        turn.number = number
    for turn in list(turns.values())[max(0, len(finished) - _TURNS_IN_DETAIL) :]:
        if log := await journal.log_of_turn(turn.queued):
            turn.run, turn.outcome = Timeline(log), turn.outcome or log.outcome
    return list(turns.values())
