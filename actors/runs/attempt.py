"""One attempt at running a run's handlers: started or replayed, watched until it ends or waits, and perhaps woken."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import time

from remit.actors.core.actor import Actor
from remit.actors.core.delegation import has_retry_left, open_root
from remit.actors.core.doubts import cut_off, take_doubts_over
from remit.actors.core.effects import Effect
from remit.actors.core.hooks import HookChain
from remit.actors.core.run_state import RunState
from remit.actors.core.scope import SCOPE
from remit.actors.core.task import Task
from remit.actors.core.terms import Terms
from remit.actors.core.untold import untold_notes
from remit.actors.journal import records as r
from remit.actors.journal.feed import EventFeed
from remit.actors.journal.ids import START, paths_above
from remit.actors.journal.records import ROOT
from remit.actors.journal.store import Log
from remit.actors.journal.summary import resting_record
from remit.protocol.errors import ReplayError
from remit.protocol.lifecycle import DROPPED, HALTING, PARKED, REPLAYING, WORKING
from remit.protocol.messages import Note, Outcome, Question, Submission
from remit.protocol.roles import PatternKind
from remit.protocol.times import sleeping_until

STALLED_REPLAY_SECONDS = 5.0
"""How long a replay may make no progress, as when a handler blocks on something of its own, before the run goes on."""
# Enough turns of the loop for a result to pass through asyncio's own `gather` or `wait` to the handler.
_SETTLING_TURNS = 4


class Attempt(RunState):
    """A run's state, with the moves that only its driver makes."""

    root: Task | None
    _was_parked = False
    _last_known: tuple[int, r.Record]

    def begin(self, actor: Actor, hooks: HookChain, replay: bool) -> None:
        self._was_parked = replay and resting_record(self.log.stored.records) is not None
        self.start(replay)
        for name in self.submission.origin.hooked if self.submission.origin else ():
            if name != actor.name and name not in hooks.definitions and name in actor.tree.definitions:
                hooks = hooks.plus(name, actor.tree.definitions[name].hooks)
        self.hooks = hooks
        if self.submission.doubts:
            take_doubts_over(self, self.submission.doubts)
        for report in self.conversation.untold_before(self.id) if self.conversation else ():
            take_doubts_over(self, report.doubts or ())
        if replay and self.submission.at is not None:
            self.log.step(r.QUESTION, START, self.submission.to)
        self._open_root(actor, None)

    def _open_root(self, actor: Actor, failed: Task | None) -> None:
        sent = self.submission
        goal = sent.goal if sent.input is None else sent.input
        terms: Terms = {"budget": sent.budget, "attachments": sent.attachments}
        if notes := (sent.context if self.conversation is None else [*untold_notes(self), *sent.context]):
            # These say how spawned runs have ended, so every role receives them.
            terms["context"] = [Note.assembled(vars(note) | {"kind": PatternKind(note.kind)}) for note in notes]
        if sent.returns is not None:
            from remit.actors.runs.returns import output_from

            terms["returns"] = output_from(sent.returns)
        open_root(self, actor, goal, terms, failed)

    async def watch(self, on_caught_up: Callable[[], None]) -> Outcome | None:
        """The outcome, once the root has closed or the attempt has parked. `None` if the attempt was dropped."""
        while True:
            root = self.root
            assert root is not None
            if root.closed:
                if self.phase is DROPPED:
                    return None
                if self.log.summary.stop is not None or not has_retry_left(root):
                    return self._final_outcome(root)
                self._open_root(root.actor, root)
            elif not self._is_idle(root):
                if self.phase is not REPLAYING:
                    await self.driver_called()
                elif not await self._replay_progresses():
                    self._go_on_after_stall(root, on_caught_up)
            elif await self._stays_idle(root):
                if self.phase is REPLAYING:
                    on_caught_up()
                elif self.phase is HALTING:
                    self.drop()
                else:
                    return self._park()

    def _is_idle(self, root: Task) -> bool:
        """Whether the handlers have gone as far as they can in this phase."""
        if root.is_waiting:
            return True
        # A run that was parked will wait again, which is the surer sign. Any other may well go on working for long.
        log = self.log
        return self.phase is REPLAYING and not (log.unvisited or self._was_parked or log.summary.stop)

    async def _stays_idle(self, root: Task) -> bool:
        for _ in range(_SETTLING_TURNS):
            await asyncio.sleep(0)
        return self._is_idle(root) and not root.closed

    async def _replay_progresses(self) -> bool:
        unvisited = self.log.unvisited
        was_called, _ = await asyncio.wait([self.driver_called()], timeout=STALLED_REPLAY_SECONDS)
        return bool(was_called) or self.log.unvisited < unvisited or self.phase is not REPLAYING

    def _go_on_after_stall(self, root: Task, on_caught_up: Callable[[], None]) -> None:
        if (stop := self.log.summary.stop) is not None:
            root.stop(stop.status, stop.failure, record=False)
        elif self.holds_new_steps or not self._was_parked:
            on_caught_up()

    def _final_outcome(self, root: Task) -> Outcome | None:
        summary = self.log.summary
        if self.phase is REPLAYING:
            self.catch_up()
        if self.has_unheard_steering:
            text = "the run ended before any agent was given the last steering"
            self.log.step(r.CAVEAT, f"{ROOT}.s", summary.owner).once(r.CaveatNoted, text)
        output = root.output if root.status == "completed" else None
        return summary.outcome(root.status or "cancelled", root.failure, output=output, actor=root.actor_name)

    def _park(self) -> Outcome:
        summary = self.log.summary
        # A branch that was cancelled before its replay reached its question has left that open.
        for step, question in list(summary.open_questions.items()):
            if not self.is_awaited(step):
                self.log.at(step, question.actor).write(r.QuestionDropped)
        if self.phase is not DROPPED:
            self.park()
            self.hooks.tell("on_park", self.id)
        return summary.waiting_outcome()

    def abort(self, error: BaseException) -> None:
        """It is too late to refuse a run once an effect has been entered again. That effect waits for a person."""
        if isinstance(error, ReplayError) and self.phase in (WORKING, HALTING) and (effect := _entered_again()):
            effect.step.write(r.EffectContradicted, error.how)
            self.drop()
        elif not (isinstance(error, ReplayError) and self.phase is DROPPED):
            super().abort(error)

    def schedule(self, at: float) -> None:
        """Have a new run wait for its time."""
        to, prompt = self.submission.to, sleeping_until(at)
        timer = Question(id=f"{self.id}:{START}", kind="timer", actor=to, prompt=prompt, expires=at)
        self.log.append(r.Asked(START, to, time(), None, timer))

    def note_effects_in_doubt(self) -> None:
        """The run is being ended, so nobody will be asked about the effects that an earlier attempt left under way."""
        from remit.actors.journal.voiding import standing

        records = (each for each in standing(self.log.stored.records) if not isinstance(each, r.EffectContradicted))
        newest = {record.step: record for record in records if record.sort is not None}
        for id, begun in newest.items():
            has_ended = any(isinstance(newest.get(path), r.TaskClosed) for path in paths_above(id))
            if isinstance(begun, r.EffectBegun) and begun.attempt and not has_ended and f"{id}.c" not in newest:
                self.log.append(r.CaveatNoted(f"{id}.c", begun.actor, time(), cut_off(begun.name)))

    def node_that_kept_it(self) -> str | None:
        """Where a cold run may still be warm, if it waits inside an effect. Anywhere else that would be in doubt."""
        own = (record for record in reversed(self.log.stored.records) if not record.from_outside)
        if isinstance(next(own, None), r.Parked) and isinstance(kept := next(own, None), r.KeptWarm):
            return kept.node
        return None

    def release_log(self) -> None:
        """Note where the log ends, as it is given up."""
        records = self.log.stored.records
        self._last_known = len(records), records[-1]

    def take_log(self, stored: Log, feed: EventFeed) -> bool:
        """Go on with the log under a new claim. That is possible only if nothing but requests were added to it."""
        count, last = self._last_known
        records = stored.records
        if self.phase is not PARKED or len(records) < count or not records[count - 1].is_same_as(last):
            return False
        if not all(record.from_outside for record in records[count:]):
            return False
        self.log.stored, self.log.feed = stored, feed
        for record in records[count:]:
            self.log.summary.take(record)
        return True

    def wake(self) -> None:
        self.hooks.tell("on_wake", self.id)
        super().wake()


def needs_stand_in(sent: Submission) -> bool:
    """Whether the run is a compaction or one background call, which its actor's own handler does not do."""
    return sent.compact or (sent.origin is not None and sent.origin.tool is not None)


def _entered_again() -> Effect | None:
    """The outermost effect round the running code that an earlier attempt had entered too."""
    found, scope = None, SCOPE.get(None)
    while scope is not None:
        if isinstance(scope, Effect) and scope.attempt and scope.step.last(r.EffectBegun):
            found = scope
        scope = scope.above
    return found
