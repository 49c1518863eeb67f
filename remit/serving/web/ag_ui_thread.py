"""An AG-UI thread, which is a conversation: its messages and its state, as the journal has them."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ag_ui import core as ui

from remit import Event, NotFound, RunLog, Submission, id_from, work_reported_by
from remit.records import Turn, TurnQueued, turns_in
from remit.serving.web.ag_ui_turn import TurnTeller, whole_text
from remit.serving.web.shown import as_json, shown_event
from remit.serving.web.visits import Visit

_RUNS_LOOKED_AT = 100


class ChatThread:
    """A run's id is made from that of the user's message, so a message that is sent again joins its run."""

    def __init__(self, visit: Visit, id: str) -> None:
        self._visit, self._journal, self.id = visit, visit.system.journal, id
        self._prefix = id_from(as_json([visit.caller.principal, id])) + "-"
        self._history: list[tuple[str, list[ui.Message]]] | None = None
        self._known_turns: set[str] = set()
        self._ended_logs: dict[str, RunLog] = {}
        """Those that `look` had to read, until `history` has used them."""
        self.unfinished: list[str] = []
        """The ids of its unfinished turns, oldest first."""
        self.background: list[dict[str, Any]] = []
        self.has_unseen_turns = False
        self.listed: set[str] = set()

    def run_id_for(self, message_id: str) -> str:
        return self._prefix + message_id

    async def look(self, seen: Collection[str] = ()) -> None:
        """Find what is under way, and whether there are turns that a client with the messages `seen` lacks."""
        entries = await self._journal.runs(conversation=self.id, limit=_RUNS_LOOKED_AT)
        self.listed, self.unfinished, self.background = {entry.id for entry in entries}, [], []
        seen_runs = {*seen, *map(self.run_id_for, seen), *(id.partition("/")[0] for id in seen)}
        reported = {work_reported_by(id) for id in self.listed if not id.startswith(self._prefix)}
        for entry in reversed(entries):
            if entry.id in reported and not entry.is_unfinished:  # It may have been retried since.
                continue
            if entry.id in seen_runs or (work := await self._work_in(entry.id)) is None:
                self.unfinished += [entry.id] if entry.is_unfinished else []
                self.has_unseen_turns |= entry.id not in seen_runs
            else:
                waiting = work.outcome.waiting if work.outcome else ()
                self.background.append(
                    {"run_id": entry.id, "title": entry.title, "status": entry.status, "waiting": waiting}
                )

    async def _work_in(self, run_id: str) -> RunLog | None:
        """The log of a run that is background work, or `None` for a turn."""
        if run_id.startswith(self._prefix) or run_id in self._known_turns:
            return None
        if (log := await self._journal.log(run_id)).submission.origin is not None:
            return log
        self._known_turns.add(run_id)
        if log.has_ended:
            self._ended_logs[run_id] = log
        return None

    async def shared_state(self) -> dict[str, Any]:
        """The keys of `ctx.state` that the application shares, as the finished turns left them."""
        if shared := self._visit.shared_state:
            with suppress(NotFound):
                return {key: value for key, value in (await self._journal.state(self.id)).items() if key in shared}
        return {}

    def question_of(self, run_id: str, goal: str) -> list[ui.UserMessage]:
        """The user's message of a turn. One that reports background work has none."""
        if work_reported_by(run_id) and not run_id.startswith(self._prefix):
            return []
        return [ui.UserMessage(id=run_id.removeprefix(self._prefix), content=whole_text(goal))]

    def forget_history(self) -> None:
        self._history = None

    async def history(self, but: str | None = None) -> list[ui.Message]:
        """The messages of the finished turns, without those of the run `but`."""
        if self._history is None:
            turns = await self._turns()
            self._history = [(turn.queued.step, await self._messages_of(turn)) for turn in turns]
        return [message for run_id, messages in self._history if run_id != but for message in messages]

    async def _turns(self) -> list[Turn]:
        """Those that have finished. `journal.turns` would read each one's log as well."""
        try:
            return turns_in(await self._journal.conversation_records(self.id))
        except NotFound:
            return []

    async def _messages_of(self, finished: Turn) -> list[ui.Message]:
        """The turn of a run that was pruned has only its message and its answer."""
        turn, _, outcome = finished
        sent: Submission | TurnQueued = turn
        teller = TurnTeller(turn.step)
        log = self._ended_logs.pop(turn.step, None) or await self._journal.log_of_turn(turn)
        if log and log.is_run_of(turn):
            sent = log.submission
            self.catch_up(teller, log.events)
        if sent.compact:
            return []
        deque(teller.conclude(outcome), 0)
        asked = self.question_of(turn.step, turn.title if sent.goal is None else sent.goal)
        return [*_imported(turn.step, sent.history or ()), *asked, *teller.messages()]

    def catch_up(self, teller: TurnTeller, events: Iterable[Event]) -> None:
        """Have `teller` know of events that the client is not to be sent one by one."""
        for event in events:
            deque(teller.tell(shown_event(event, self._visit.caller)), 0)
        deque(teller.pause(), 0)
        teller.must_correct = False


def _imported(run_id: str, history: Iterable[Mapping[str, str]]) -> list[ui.Message]:
    return [
        (ui.UserMessage if each["role"] == "user" else ui.AssistantMessage)(
            id=f"{run_id}/history-{place}", content=whole_text(each["content"])
        )
        for place, each in enumerate(history)
    ]
