"""`/ag-ui`. A request sends a message, resumes from interrupts, or with neither catches up with its thread."""

from collections.abc import AsyncIterator, Collection, Sequence
from functools import cache, partial
from time import time
from typing import Any

from ag_ui import core as ui
from fastapi import Request, Response
from pydantic_core import from_json, to_json
from starlette.routing import Route

from remit import AlreadyAnswered, Answer, Event, NotFound, Outcome, Question, Run, RunLog
from remit.records import RecordsDropped
from remit.serving.record import sendable
from remit.serving.web.ag_ui_input import answer_in, goal_in, interrupt_for
from remit.serving.web.ag_ui_thread import ChatThread
from remit.serving.web.ag_ui_turn import TurnTeller, whole_text
from remit.serving.web.bodies import body_of
from remit.serving.web.refusals import refusal_for
from remit.serving.web.runs import NewAnswer
from remit.serving.web.shown import as_json, shown_event, shown_outcome
from remit.serving.web.streams import READ_EVERY, EventStream
from remit.serving.web.visits import Visit, visit_of

_SHORT_WAIT_SECONDS = 60
Sent = AsyncIterator[ui.BaseEvent]


async def ag_ui(request: Request) -> Response:
    visit, given = await visit_of(request), await body_of(request, ui.RunAgentInput)
    visit.reserve_stream()
    exchange = AgUiExchange(visit, given, request.query_params.get("to"))
    await exchange.begin(given)
    return EventStream(exchange.frames(), visit.limits.keep_alive)


routes = [Route("/ag-ui", ag_ui, methods=["POST"])]


class AgUiExchange:
    """One request and its stream. What can be refused is done in `begin`, so that the refusal has an HTTP status."""

    def __init__(self, visit: Visit, given: ui.RunAgentInput, to: str | None) -> None:
        self._visit, self._to = visit, to
        self._thread = ChatThread(visit, given.thread_id)
        self._ids: dict[str, Any] = {"thread_id": whole_text(given.thread_id), "run_id": whole_text(given.run_id)}
        self._teller: TurnTeller | None = None
        self._run: Run | None = None
        self._outcome: Outcome | None = None
        self._goal, self._after = "", 0
        self._is_told_afresh = False
        """Whether the client is given the history, and then the run from its first message."""
        self._next_message: ui.UserMessage | None = None

    async def begin(self, given: ui.RunAgentInput) -> None:
        thread, messages = self._thread, given.messages
        await thread.look({message.id for message in messages})
        last = messages[-1] if messages else None
        # These are the ids that this server gives to messages which came by another way.
        is_ours = last is not None and last.id.partition("/")[0] in thread.listed
        message = last if isinstance(last, ui.UserMessage) and not is_ours else None
        if given.resume:
            await self._resume(given.resume)
            if message is not None and self._teller is not None:
                id = thread.run_id_for(message.id)
                is_queued = id in thread.unfinished and id != self._teller.run_id
                self._next_message = message if is_queued or id not in thread.listed else None
        elif message is not None:
            await self._send(message)
            assert self._run is not None
            self._is_told_afresh = thread.has_unseen_turns or not self._run.started
        else:
            self._teller = TurnTeller(thread.unfinished[0]) if thread.unfinished else None
            self._is_told_afresh = True

    async def _send(self, message: ui.UserMessage) -> None:
        (goal, files), id = goal_in(message), self._thread.run_id_for(message.id)
        self._run = await self._visit.start(
            goal, to=self._to, conversation=self._thread.id, run_id=id, attachments=files
        )
        self._teller, self._after = TurnTeller(id), 0

    async def _resume(self, entries: Sequence[ui.ResumeEntry]) -> None:
        run_id = entries[0].interrupt_id.rpartition(":")[0]
        events = await self._visit.system.journal.events(run_id)
        asked = {each.question.id: each.question for each in events if each.kind == "question_asked"}
        first = events[0]
        if first.kind != "run_started" or first.conversation != self._thread.id:
            raise NotFound("this thread has no such interrupt.")
        # All are checked before any is acted on.
        replies: dict[str, tuple[ui.ResumeEntry, NewAnswer | None]] = {}
        for entry in entries:
            if (question := asked.get(entry.interrupt_id)) is None:
                raise NotFound(f"this thread has no interrupt {entry.interrupt_id!r:.300}.")
            answer = answer_in(entry, question) if question.needs_person else None
            if answer is not None:
                self._visit.require_right(question, answer.approve)
                question.check(Answer(approve=answer.approve, text=answer.text))
            elif question.signal is not None and entry.status == "resolved":
                self._visit.require_right_to_signal()
            replies[question.id] = entry, answer
        # The client has seen the run as far as the wait that it resumes from. Others may have taken it on since.
        waits = [each for each in events if each.kind == "run_finished" and _asks(each.outcome, replies)]
        seen = [each for each in events if not waits or each.seq <= waits[0].seq]
        self._teller, self._goal, self._after = TurnTeller(run_id), first.goal, seen[-1].seq
        self._thread.catch_up(self._teller, seen)
        answered = {each.task_id: each.answer for each in events if each.kind == "question_answered"}
        # Only the run can check edited arguments, so those go first.
        edited = {id: reply for id, reply in replies.items() if reply[1] and reply[1].arguments is not None}
        for id, (entry, answer) in (edited | replies).items():
            earlier = answered.get(asked[id].step)
            is_repeat = earlier is not None and all(getattr(earlier, name) == value for name, value in answer or ())
            if not is_repeat:
                await self._reply(asked[id], entry, answer)

    async def _reply(self, question: Question, entry: ui.ResumeEntry, answer: NewAnswer | None) -> None:
        if answer is None:
            if question.signal is not None and entry.status == "resolved":
                await self._visit.signal(question.run_id, question.signal, entry.payload, key=question.id)
            return
        try:
            await self._visit.answer(question, **dict(answer))
        except (AlreadyAnswered, NotFound):
            # To cancel is a client's only way past an interrupt that has expired, or that another has answered.
            if entry.status != "cancelled":
                raise

    async def frames(self) -> AsyncIterator[bytes]:
        try:
            async for event in self._events():
                yield _frame(event)
        except Exception as error:
            status, reason, _ = refusal_for(error)
            yield _frame(ui.RunErrorEvent(message=whole_text(reason), code=str(status)))

    async def _events(self) -> Sent:
        yield ui.RunStartedEvent(**self._ids)
        if self._is_told_afresh:
            yield ui.MessagesSnapshotEvent(
                messages=await self._thread.history(but=self._teller.run_id if self._teller else None)
            )
        may_have_work = bool(self._thread.background or self._thread.unfinished)
        while (teller := self._teller) is not None:
            if teller.owner is not None:
                yield await self._state("running")
            async for event in self._follow(teller):
                yield event
            may_have_work = may_have_work or await _may_have_spawned(self._run)
            if (message := self._next_message) is None:
                break
            self._next_message = None
            self._thread.forget_history()
            await self._send(message)
        if teller is not None and may_have_work:
            await self._thread.look()
        yield await self._state("idle")
        yield self._last_event()

    async def _follow(self, teller: TurnTeller) -> Sent:
        self._outcome = None
        async for event in self._run_events(teller.run_id):
            if event.kind == "run_finished":
                self._outcome = event.outcome
                if _goes_on_soon(event.outcome):
                    yield await self._state("running")
                continue
            if event.kind == "run_started":
                self._goal = event.goal
                for message in self._thread.question_of(teller.run_id, event.goal) if self._is_told_afresh else ():
                    for told in TurnTeller(teller.run_id).say(message):
                        yield told
            was_waiting, owner, self._outcome = self._outcome is not None, teller.owner, None
            for told in teller.tell(shown_event(event, self._visit.caller)):
                yield told
            if was_waiting or teller.owner != owner:
                yield await self._state("running")
            if teller.must_correct:
                yield await self._corrected(teller)
        self._outcome = self._outcome or await self._visit.system.journal.outcome(teller.run_id)
        for told in [*teller.pause(), *(teller.conclude(self._outcome) if self._outcome else ())]:
            yield told

    async def _run_events(self, run_id: str) -> AsyncIterator[Event]:
        """Until the run ends, or waits for more than a short timer."""
        system, run, event = self._visit.system, self._run, None
        watch = partial(system.watch, run_id, every=READ_EVERY)
        async for event in run.events(every=READ_EVERY) if run and run.started else watch(after=self._after):
            self._after = event.seq
            yield event
        outcome = event.outcome if event and event.kind == "run_finished" else await system.journal.outcome(run_id)
        if outcome is None or _goes_on_soon(outcome):
            async for event in watch(after=self._after, through_waits=True):
                yield event
                if event.kind == "run_finished" and not _goes_on_soon(event.outcome):
                    return

    async def _corrected(self, teller: TurnTeller) -> ui.BaseEvent:
        teller.must_correct = False
        earlier, asked = (
            await self._thread.history(but=teller.run_id),
            self._thread.question_of(teller.run_id, self._goal),
        )
        unsent = [self._next_message] if self._next_message else []
        return ui.MessagesSnapshotEvent(messages=[*earlier, *asked, *teller.messages(), *unsent])

    async def _state(self, status: str) -> ui.BaseEvent:
        """`status` stands unless the run has an outcome."""
        teller, outcome, visit = self._teller, self._outcome, self._visit
        shown = shown_outcome(outcome, visit.caller) if outcome else {"status": status, "waiting": [], "caveats": []}
        owner = (outcome and outcome.current_owner) or (teller and teller.owner)
        state = {
            "run_id": teller and teller.run_id,
            "current_owner": owner or await visit.system.next_owner(self._thread.id, to=visit.actor_for(self._to)),
            **{name: shown[name] for name in ("status", "waiting", "caveats")},
            "background": self._thread.background,
            "shared": await self._thread.shared_state(),
        }
        return ui.StateSnapshotEvent(snapshot=from_json(as_json(state)))

    def _last_event(self) -> ui.BaseEvent:
        outcome, teller, caller = self._outcome, self._teller, self._visit.caller
        if outcome is None or teller is None or outcome.ok:
            result = outcome and sendable(outcome.output)
            return ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedSuccessOutcome(), result=result)
        if outcome.status == "waiting":
            interrupts = [interrupt_for(each, teller.subagent_at(each.step), caller) for each in outcome.waiting]
            return ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedInterruptOutcome(interrupts=interrupts))
        if outcome.status == "cancelled":
            return ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedCancelledOutcome())
        return ui.RunErrorEvent(message=whole_text(shown_outcome(outcome, caller)["error"] or ""), code=outcome.status)


async def _may_have_spawned(run: Run | None) -> bool:
    """A handle that began its run has its records at hand, which saves a trip to the store."""
    if run is None or not run.started:
        return True
    records = [record async for batch in run.record_batches() for _, record in batch]
    return bool(RunLog(records).spawned) or RecordsDropped in map(type, records)


def _asks(outcome: Outcome, ids: Collection[str]) -> bool:
    return {question.id for question in outcome.waiting} == set(ids)


def _goes_on_soon(outcome: Outcome) -> bool:
    soon = time() + _SHORT_WAIT_SECONDS
    is_short = any(each.expires is not None and each.expires <= soon for each in outcome.waiting)
    return is_short and not any(each.needs_person for each in outcome.waiting)


def _frame(event: ui.BaseEvent) -> bytes:
    """An event's own serializer calls back into Python to leave out what has no value, and takes twice as long."""
    kind, names = _wire_form(type(event))
    fields = {names[name]: value for name, value in vars(event).items() if value is not None}
    fields["type"] = kind
    return b"data: %b\n\n" % to_json(fields, by_alias=True, inf_nan_mode="null")


@cache
def _wire_form(kind: type[ui.BaseEvent]) -> tuple[str, dict[str, str]]:
    """Its `type`, and the name on the wire of each field."""
    fields = kind.model_fields
    return fields["type"].default.value, {name: field.serialization_alias or name for name, field in fields.items()}
