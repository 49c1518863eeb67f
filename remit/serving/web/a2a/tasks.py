"""A run, as the task that a caller is shown."""

import json
import re
from math import inf
from typing import Any

from a2a.helpers import new_data_part
from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus

from remit import Event, Outcome, Question, RunLog, id_from
from remit.a2a.wire import JSON, text_part, value_part
from remit.serving.record import anyone_may_decline, details, sendable
from remit.serving.web.callers import Caller, may_resolve
from remit.serving.web.shown import shown_outcome
from remit.serving.web.visits import Visit

ANSWER = "answer"
"""The id of the artifact that has a run's output."""
_PLAIN_ID = re.compile(r"[\w-]{1,100}", re.ASCII)
_RUN_ID = re.compile(r"a2a-[a-z]{16}-(.+)")
STATES = {
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "escalated": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
    "queued": TaskState.TASK_STATE_SUBMITTED,
}


def run_id_for(principal: str | None, message_id: str) -> str:
    """The same message joins the same run, in any process. A plain id can be read back from the run's."""
    return f"a2a-{digest(principal)[:16]}-{message_id if _PLAIN_ID.fullmatch(message_id) else digest(message_id)}"


def digest(text: str | None) -> str:
    return id_from(json.dumps(text).encode(), 32)


def awaited(outcome: Outcome) -> list[Question]:
    """What the run needs from outside. A timer needs nothing, and nor does a run that is queued behind another."""
    return [each for each in outcome.waiting if each.kind != "timer" and each.run_id == outcome.run_id]


class RunAsTask:
    """The run as its log has it, up to the event whose seq is `until`."""

    def __init__(self, log: RunLog, caller: Caller, until: float) -> None:
        self._sent = sent = log.submission
        self.events = [each for each in log.events if each.seq <= until]
        self.last, self._caller, self.goal = self.events[-1], caller, sent.goal
        self.id, self.context = sent.run_id, sent.reports_to or sent.run_id
        self._later = {"background": log.spawned, "reported_by": log.report_id if log.has_ended else None}
        self.outcome = self.last.outcome if self.last.kind == "run_finished" else None
        self.has_ended = self.outcome is not None and self.outcome.status != "waiting"

    def task(self) -> Task:
        task = Task(id=self.id, context_id=self.context, status=self.status_at(self.last))
        if self.outcome is not None and self.outcome.ok:
            task.artifacts.append(answer_of(self.outcome))
        for event in self.events:
            if event.kind == "run_started" and self._sent.origin is None and not self._sent.is_report:
                task.history.append(self._message(event, Role.ROLE_USER, [text_part(event.goal)]))
            elif event.kind == "question_asked" and event.question.needs_person:
                task.history.append(self._message(event, Role.ROLE_AGENT, [text_part(event.question.prompt)]))
            elif event.kind == "question_answered" and (event.answer.by or event.answer.key or event.answer.text):
                words = event.answer.text or ("approve" if event.answer.approve else "deny")
                task.history.append(self._message(event, Role.ROLE_USER, [text_part(words)]))
        if made := _RUN_ID.fullmatch(self.id):
            task.history[0].message_id = made[1]
        return task

    def status_at(self, event: Event) -> TaskStatus:
        status = TaskStatus(state=TaskState.TASK_STATE_WORKING)
        status.timestamp.FromNanoseconds(int(event.time * 1e9))
        parts = [text_part(event.message)] if event.kind == "progress" else []
        if event.kind == "run_finished":
            status.state, parts = state_of(event.outcome), told_of(event.outcome, self._caller, self._later)
        if parts:
            status.message.CopyFrom(self._message(event, Role.ROLE_AGENT, parts))
        return status

    def _message(self, event: Event, role: Role, parts: list[Part]) -> Message:
        id = f"{self.id}:{event.seq}"
        return Message(message_id=id, task_id=self.id, context_id=self.context, role=role, parts=parts)


async def read_run(visit: Visit, id: str, until: float = inf) -> RunAsTask:
    """The run as it is, or as it was at the event whose seq is `until`."""
    return RunAsTask(await visit.system.journal.log(id), visit.caller, until)


def state_of(outcome: Outcome) -> TaskState:
    if outcome.status != "waiting":
        return STATES[outcome.status]
    if awaited(outcome):
        return TaskState.TASK_STATE_INPUT_REQUIRED
    is_queued = all(each.run_id != outcome.run_id for each in outcome.waiting)
    return TaskState.TASK_STATE_SUBMITTED if is_queued else TaskState.TASK_STATE_WORKING


def answer_of(outcome: Outcome) -> Artifact:
    return Artifact(artifact_id=ANSWER, name=ANSWER, parts=[value_part(sendable(outcome.output))])


def told_of(outcome: Outcome, caller: Caller, later: dict[str, Any]) -> list[Part]:
    """Words for any client, and then the same as data. `later` has the ids of the tasks that come of this one."""
    shown, questions = shown_outcome(outcome, caller), awaited(outcome)
    words = [shown["error"], *(_asking(each, caller) for each in questions)]
    words += [f"Caveat: {caveat}" for caveat in shown["caveats"] if outcome.ok]
    data = {
        "questions": [_as_data(each, caller) for each in questions],
        "caveats": shown["caveats"],
        "escalated": outcome.status == "escalated" and shown["error_kind"],
        **later,
    }
    parts = [text_part(text)] if (text := "\n\n".join(filter(None, words))) else []
    if data := {name: value for name, value in data.items() if value}:
        parts.append(new_data_part(sendable(data), JSON))
    return parts


def _may_answer(question: Question, caller: Caller) -> bool:
    return question.needs_person and may_resolve(caller, question)


def _asking(question: Question, caller: Caller) -> str:
    if not question.needs_person:
        how = ""
    elif not _may_answer(question, caller):
        how = "This waits for someone with the right to approve it."
        how += f' To decline it, reply "deny {question.id}".' if anyone_may_decline(question) else ""
    else:
        how = "" if question.kind == "question" else f'Reply "approve {question.id}" or "deny {question.id}".'
    return "\n".join(filter(None, [question.prompt, details(question), how]))


def _as_data(question: Question, caller: Caller) -> dict[str, Any]:
    """`details` and `editable` have the arguments as text, since a data part would round a long number."""
    shown = question.model_dump(exclude_none=True, exclude={"parameters", "call_id"})
    if question.takes_edits and _may_answer(question, caller):
        call = {"arguments": question.arguments or {}, "parameters": question.parameters or {}}
        shown["editable"] = json.dumps(sendable(call))
    return shown | {"details": details(question), "may_answer": _may_answer(question, caller)}
