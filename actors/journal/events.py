"""The events that records stand for. Readers of a live run and of a stored one get them from here alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from remit.actors.journal import records as r
from remit.actors.journal.feed import seq_at
from remit.actors.journal.summary import RunSummary
from remit.actors.journal.usage import usage_of
from remit.protocol import events as e
from remit.protocol.content import text_of

_Fields = Callable[[Any], dict[str, Any] | None]
"""Gives an event's own fields, with their declared types, or `None` if the record stands for no event after all."""


def _same(*names: str) -> _Fields:
    """For fields that have the same names on the record and on the event."""
    return lambda record: {name: getattr(record, name) for name in names}


def _run_started(record: r.Submitted) -> dict[str, Any]:
    return {"goal": record.submission.goal, "conversation": record.submission.conversation}


def _run_retried(record: r.Retried) -> dict[str, Any]:
    return {"tasks": tuple(step for kind, step in record.void if kind == r.TaskClosed.kind)}


def _task_started(record: r.TaskOpened) -> dict[str, Any]:
    acceptance = tuple(record.acceptance)
    return {"parent_id": record.parent_id, "sender": record.sender, "goal": record.goal, "acceptance": acceptance}


def _task_finished(record: r.TaskClosed) -> dict[str, Any]:
    return {"status": record.status, "error": record.failure and str(record.failure)}


def _model_finished(record: r.ModelReplied) -> dict[str, Any]:
    return {
        "text": "" if record.is_held else text_of(record.content),
        "usage": usage_of([record]),
        "model": record.model,
        "stop_reason": record.stop_reason,
        "seconds": record.seconds,
    }


def _relay_finished(record: r.TextRelayed) -> dict[str, Any]:
    own = {"text": record.text, "usage": usage_of([])}
    return own | {"model": record.source, "stop_reason": "end_turn", "seconds": record.seconds}


def _partial_output(record: r.OutputGrew) -> dict[str, Any] | None:
    text = record.text.lstrip()
    if text.startswith("```"):
        text = text.partition("\n")[2].lstrip()
    if not text.startswith(("{", "[")):
        return None
    try:
        return {"value": from_json(text.encode(errors="replace"), allow_partial="trailing-strings")}
    except ValueError:
        return None


def _tool_started(record: r.EffectBegun) -> dict[str, Any] | None:
    return None if record.arguments is None else _call_in(record)


def _call_in(record: r.EffectBegun | r.HostedCalled) -> dict[str, Any]:
    return {"tool": record.name, "arguments": dict(record.arguments or {}), "call_id": record.call_id}


def _tool_finished(record: r.ToolReturned) -> dict[str, Any]:
    return {"tool": record.name, "text": record.text, "is_error": record.is_error, "call_id": record.call_id}


_EVENTS: dict[type[r.Record], tuple[type[e.BaseEvent], _Fields]] = {
    r.Submitted: (e.RunStarted, _run_started),
    r.TaskOpened: (e.TaskStarted, _task_started),
    r.TaskClosed: (e.TaskFinished, _task_finished),
    r.OwnerSet: (e.OwnerChanged, _same("owner", "transfer", "owns_run")),
    r.ModelTried: (e.ModelStarted, lambda record: {"model": record.model}),
    r.ModelAwaited: (e.ModelRetrying, _same("model", "error", "seconds")),
    r.FellBack: (e.ModelFellBack, _same("model", "to", "error")),
    r.TextStreamed: (e.TextDelta, lambda record: {"text": record.text}),
    r.ThinkingStreamed: (e.ThinkingDelta, _same("text")),
    r.ArgumentsStreamed: (e.ArgumentsDelta, _same("call_id", "tool", "text")),
    r.OutputGrew: (e.PartialOutput, _partial_output),
    r.ModelReplied: (e.ModelFinished, _model_finished),
    r.TextRelayed: (e.ModelFinished, _relay_finished),
    r.EffectBegun: (e.ToolStarted, _tool_started),
    r.ToolReturned: (e.ToolFinished, _tool_finished),
    r.HostedCalled: (e.ToolStarted, lambda record: _call_in(record) | {"hosted": True}),
    r.HostedReturned: (e.ToolFinished, lambda record: _tool_finished(record) | {"hosted": True}),
    r.ProgressMade: (e.Progress, lambda record: {"message": str(record.message), "fraction": record.fraction}),
    r.ArtifactKept: (e.ArtifactPublished, lambda record: {"artifact": record.artifact.ref}),
    r.CaveatNoted: (e.CaveatAdded, _same("text")),
    r.Asked: (e.QuestionAsked, _same("question")),
    r.AnswerReturned: (e.QuestionAsked, _same("question")),
    r.AnswerGiven: (e.QuestionAnswered, _same("answer")),
    r.SteeringSent: (e.Steered, _same("text")),
    r.SignalSent: (e.Signalled, _same("name", "data")),
    r.RecordsDropped: (e.EventsDropped, _same("count")),
    r.Retried: (e.RunRetried, _run_retried),
    r.Ended: (e.RunFinished, _same("outcome")),
}


def event_of(run_id: str, seq: int, record: r.Record) -> e.Event | None:
    """The event that a record stands for, if any. For the end of a stream, pass an `Ended` with the whole outcome."""
    reading = _EVENTS.get(type(record))
    if reading is None or (fields := reading[1](record)) is None:
        return None
    fields["run_id"], fields["seq"] = run_id, seq
    fields["task_id"], fields["actor"], fields["time"] = record.step, record.actor, record.time
    return reading[0].assembled(fields)  # type: ignore[return-value]


def events_in(records: Sequence[r.Record]) -> Iterator[e.Event]:
    """The events of a whole log."""
    summary = RunSummary(records[:1])
    count = 0
    for record in records:
        summary.take(record)
        count += not isinstance(record, r.Unreadable)  # It is a mark on the record before it, and has no place.
        if isinstance(record, r.Parked | r.Ended):
            record = r.Ended(record.step, record.actor, record.time, summary.outcome_at(record))
        if (event := event_of(summary.submission.run_id, seq_at(count), record)) is not None:
            yield event
