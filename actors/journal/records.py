"""The kinds of record in a run's log, and the events that they stand for.

| kind | value |
|---|---|
| submitted | [Submission, shape of the definitions] |
| opened, finished | a task: [parent id, sender, goal, acceptance]; [status, Failure] |
| stopped | [status, Failure]: a task was cancelled or timed out, ahead of its children's ends |
| model | the fields of a Reply, then seconds, digest of system and tools, whether max_tokens was lowered |
| intent | [name, arguments or None, attempt]: an effect is about to start |
| paused | the effect stopped to ask a question, and may be entered again |
| result, fault | a step's value; its Failure |
| tool | [name, text, is_error, media, unknown] |
| question, answer | Question; Answer |
| owner | [owner, Transfer, owns_run, depth] |
| artifact, caveat | [Artifact, is_evidence]; text |
| steer, heard | text; how many of those an agent has been given |
| value | what `ctx.record` or a deadline took from the world |
| order, cut | which branch finished next; which branches were cancelled |
| resumed, parked, ended | nothing; the waiting Outcome; the final Outcome |

`calling`, `delta` and `progress` are sent to readers but never stored.
"""

from collections.abc import Callable
from typing import Any

from remit.actors.core.budgets import usage_of
from remit.actors.journal.store import Record
from remit.actors.models.base import text_of
from remit.protocol import events as e

_Reading = tuple[type[e.BaseEvent], Callable[[Record, Any], dict[str, Any]]]


def _named(*fields: str) -> Callable[[Record, Any], dict[str, Any]]:
    return lambda _, value: dict(zip(fields, value if len(fields) > 1 else [value], strict=False))


def _model_call(record: Record, value: Any) -> dict[str, Any]:
    text, usage = text_of(value[0]), usage_of([record])
    return {"text": text, "stop_reason": value[1], "model": value[2], "seconds": value[9], "usage": usage}


_READINGS: dict[str, _Reading] = {
    "submitted": (e.RunStarted, lambda _, v: {"goal": v[0].goal, "conversation": v[0].conversation}),
    "opened": (e.TaskStarted, _named("parent_id", "sender", "goal", "acceptance")),
    "finished": (e.TaskFinished, lambda _, v: {"status": v[0], "error": v[1] and str(v[1])}),
    "owner": (e.OwnerChanged, _named("owner", "transfer", "owns_run")),
    "calling": (e.ModelStarted, _named("model")),
    "delta": (e.TextDelta, _named("text")),
    "model": (e.ModelFinished, _model_call),
    "intent": (e.ToolStarted, _named("tool", "arguments")),
    "tool": (e.ToolFinished, _named("tool", "text", "is_error")),
    "progress": (e.Progress, _named("message", "fraction")),
    "artifact": (e.ArtifactPublished, lambda _, v: {"artifact": v[0].ref}),
    "caveat": (e.CaveatAdded, _named("text")),
    "question": (e.QuestionAsked, _named("question")),
    "answer": (e.QuestionAnswered, _named("answer")),
    "steer": (e.Steered, _named("text")),
    "dropped": (e.EventsDropped, _named("count")),
    "parked": (e.RunFinished, _named("outcome")),
    "ended": (e.RunFinished, _named("outcome")),
}


def event_of(run_id: str, record: Record) -> e.Event | None:
    """The event that a record stands for, if any."""
    if record.kind not in _READINGS or (record.kind == "intent" and record.value[1] is None):
        return None
    cls, fields = _READINGS[record.kind]
    event: Any = cls(
        run_id=run_id, task_id=record.step, actor=record.actor, time=record.time, **fields(record, record.value)
    )
    return event  # type: ignore[no-any-return]
