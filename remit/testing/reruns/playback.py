"""One rerun under way: what stands in for its effects, and for the people and clocks that it waits for."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NoReturn

from remit import (
    Answer,
    Closed,
    Context,
    Escalate,
    Outcome,
    Question,
    Request,
    StepFailed,
    Submission,
    ToolResult,
    as_text,
)
from remit import records as r
from remit.stores import Store
from remit.testing import SimulatedCall, Simulation
from remit.testing.reruns.calls import CallIndex, EnteredCall, LeftBehind
from remit.testing.reruns.recording import RecordedWait, Recording
from remit.text import one_line

MOST_REPEATS = 1_000
"""How often a result may be given again, or a new timer passed over. A loop that polls would otherwise never end."""
_NO_RESULT = {"title": "remit-no-result"}


class Playback:
    """`store` is the journal of `stage`. `recordings` are the run's own, then those of the turns played with it."""

    def __init__(self, stage: Simulation, store: Store, sent: Submission, recordings: Sequence[Recording]) -> None:
        self._stage, self._store, self._sent = stage, store, sent
        self.recording, self._recordings = recordings[0], recordings
        self.index = CallIndex(self.recording.index.cast)
        self.records: list[r.Record] = []
        """What the new run has recorded."""
        self.stopped: str | None = None
        self.given: dict[str, Any] = {}
        """The result that each step was given."""
        self._repeats = self._model_calls = 0
        self._waits: dict[str, RecordedWait | None] = {}
        self._stopping: asyncio.Future[Outcome] | None = None

    async def play(self, deps: Any, old_status: str) -> Outcome:
        """Run it until it ends, or waits for what the recording cannot give. Then it is erased from the store."""
        id = self._sent.run_id
        try:
            outcome = await self._stage.submit(self._sent, deps=deps)
            while outcome.status == "waiting" and (due := await self._next_answer(outcome.waiting)):
                outcome = await self._stage.end_wait(*due)
            if outcome.status == "waiting" and self.stopped is None:
                if old_status == "cancelled":
                    outcome = await self._stage.cancel(id)
                elif old_status != "waiting":
                    self.stopped = _unanswered(outcome.waiting[0])
            await self._catch_up()
            return outcome
        finally:
            if await self._store.read("run", id):
                await (self._stopping or self._stage.cancel(id))
                await self._store.erase({"run": [id]})

    async def _catch_up(self) -> None:
        records = await self._store.read("run", self._sent.run_id)
        for record in records[len(self.records) :]:
            self.records.append(record)
            self.index.take(record)
            if isinstance(record, r.Asked):
                found = (each.wait_like(record) for each in self._recordings_for(record.question.tool is not None))
                self._waits[record.step] = next(filter(None, found), None)

    def _recordings_for(self, is_of_a_tool: bool) -> Sequence[Recording]:
        """A model may make a tool call a turn earlier or later than before."""
        return self._recordings if is_of_a_tool else [self.recording]

    async def _stop(self, why: str) -> NoReturn:
        """End the whole run, so that no model is told of the missing record and no fallback makes up for it."""
        self.stopped = self.stopped or why
        self._stopping = self._stopping or asyncio.ensure_future(self._stage.cancel(self._sent.run_id))
        await asyncio.Event().wait()
        raise AssertionError("nothing sets that event")

    # Tools, workers and steps.

    async def result_of(self, ctx: Context, call: SimulatedCall) -> Any:
        await self._catch_up()
        new, works_outside = self.index.calls[call.step], ctx.definition.works_outside
        what = _described(new, call, works_outside)
        if (old := self._call_like(new, call, works_outside)) is None:
            await self._stop(f"{what} has no record")
        if self._repeats > MOST_REPEATS:
            await self._stop(f"{what} has no record, after {MOST_REPEATS:,} results were given again")
        for each in old.left_behind:
            _leave_again(ctx, each)
        match old.result:
            case r.ToolReturned(text=text, is_error=is_error, media=media, unknown=unknown):
                text = text.partition("\n")[2] if text.startswith(r.EDITED) else text
                self.given[call.step] = ToolResult(text, is_error, tuple(media), unknown)
            case r.StepReturned(value=value):
                self.given[call.step] = value
            case r.StepRaised(failure=failure):
                raise StepFailed(failure)
            case None if escalation := self.recording.escalation_of(old):
                raise Escalate(escalation.message, reason=escalation.kind)
            case None:
                # It may have lost a race, and be about to lose it again. If not, the run comes to rest here.
                await ctx.ask(f"{what} has no recorded result", answer_schema=_NO_RESULT)
        return self.given[call.step] if old.typed is None else old.typed

    def _call_like(self, new: EnteredCall, call: SimulatedCall, works_outside: bool) -> EnteredCall | None:
        for recording in self._recordings_for(new.kind == "tool"):
            old, is_repeat = recording.call_like(new, call, works_outside)
            if old is not None:
                self._repeats += is_repeat
                return old
        return None

    # Model calls and steering.

    async def before_model_call(self, request: Request) -> None:
        if hosted := request.hosted_tools:
            name = hosted[0].get("name") or hosted[0]["type"]
            await self._stop(f"{request.agent} has the hosted tool {name}, which its provider would run")
        self._model_calls += 1
        await self.steer()
        if self._stopping is not None:
            await self._stop("another branch has stopped")

    async def steer(self) -> None:
        """Steering comes after as many model calls as it did then."""
        steering = self.recording.steering
        while steering and steering[0][0] <= self._model_calls:
            with suppress(Closed):  # The run is being stopped.
                await self._stage.steer_as_is(self._sent.run_id, steering.popleft()[1])

    # Questions, timers and signals.

    async def _next_answer(self, waiting: Sequence[Question]) -> tuple[Question, Answer] | None:
        """The wait that had ended first, so that a race goes as it did. `None` if the run can go no further."""
        if self.stopped is not None:
            return None
        await self._catch_up()
        recorded = [(wait, question) for question in waiting if (wait := self._waits[question.step])]
        answered = [(wait.place, question, wait.answer) for wait, question in recorded if wait.answer is not None]
        if answered:
            return min(answered, key=lambda each: each[0])[1:]
        new = [each for each in waiting if not (self._waits[each.step] or each.answer_schema == _NO_RESULT)]
        if (timers := [question for question in new if question.kind == "timer"]) and self._repeats < MOST_REPEATS:
            self._repeats += 1
            return min(timers, key=lambda timer: timer.expires or 0), r.TIME_UP
        if new:
            self.stopped = f"{_asked(new[0])} has no record"
        return None


def _leave_again(ctx: Context, left: LeftBehind) -> None:
    match left:
        case r.ArtifactKept(artifact=kept):
            ctx.publish(kept.kind, kept.content, kept.summary, evidence=left.is_evidence, tool_output=True)
        case r.CaveatNoted():
            ctx.caveat(left.text)
        case r.StateWrite(is_deletion=True):
            ctx.state.pop(left.key, None)
        case r.StateWrite():
            ctx.state[left.key] = deepcopy(left.value)


def _described(new: EnteredCall, call: SimulatedCall, works_outside: bool) -> str:
    actor = new.begun.actor
    if new.kind == "tool":
        return f"{actor}'s call of {call.name}({one_line(as_text(call.arguments), 200)})"
    if new.kind == "worker":
        return f"the contract {one_line(new.task.goal, 200)!r} for the worker {call.name}"
    if works_outside:
        return f"the contract {one_line(new.task.goal, 200)!r} for {actor}"
    plain = [repr(each) if isinstance(each, str | int | float | None) else "…" for each in call.args]
    return f"{actor}'s step {call.name}({one_line(', '.join(plain), 200)})"


def _unanswered(question: Question) -> str:
    """The run waits for something that the old one got past without."""
    return question.prompt if question.answer_schema == _NO_RESULT else f"{_asked(question)} has no recorded answer"


def _asked(question: Question) -> str:
    if question.tool is not None:
        return f"the approval of {question.tool}({one_line(as_text(question.arguments), 200)})"
    about = f" about {one_line(as_text(question.arguments), 200)}" if question.arguments else ""
    return f"{question.actor}'s {question.kind} {one_line(question.signal or question.prompt, 200)!r}{about}"
