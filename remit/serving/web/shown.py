"""Outcomes and events as a caller sees them. Only an operator is told the text of an exception."""

from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

from remit import ArtifactRef, Citation, Event, Outcome, Question, Transfer, Usage
from remit.serving.record import error_for_callers, sendable, without_quoted_failure
from remit.serving.web.callers import Caller

RunStatus = Literal["running", "queued", "dead_letter", "waiting", "completed", "failed", "escalated", "cancelled"]


class RunResult(BaseModel):
    """How a run stands. `output` is set once it has completed; `error_kind` is a word such as `budget` or `blocked`."""

    run_id: str
    status: RunStatus
    output: Any = None
    error: str | None = None
    error_kind: str | None = None
    caveats: list[str] = []
    waiting: list[Question] = []
    citations: list[Citation] = []
    artifacts: list[ArtifactRef] = []
    current_owner: str | None = None
    final_owner: str | None = None
    handoff_depth: int = 0
    handoffs: list[Transfer] = []
    usage: Usage | None = None


_RESULT_FIELDS = tuple(RunResult.model_fields)


def shown_outcome(outcome: Outcome, caller: Caller) -> dict[str, Any]:
    """The fields of a `RunResult`."""
    return {name: getattr(outcome, name, None) for name in _RESULT_FIELDS} | {
        "error": outcome.error if caller.is_operator else error_for_callers(outcome),
        "error_kind": outcome.failure and outcome.failure.kind,
        "caveats": [shown_text(caveat, caller) for caveat in outcome.caveats],
        "handoffs": [_shown_transfer(transfer, caller) for transfer in outcome.handoffs],
        "artifacts": [artifact.ref for artifact in outcome.artifacts],
    }


def shown_text(text: str, caller: Caller) -> str:
    return text if caller.is_operator else without_quoted_failure(text)


def _shown_transfer(transfer: Transfer, caller: Caller) -> Transfer:
    return transfer.model_copy(update={"reason": shown_text(transfer.reason, caller)})


def shown_event(event: Event, caller: Caller) -> Event:
    """The outcome of a `run_finished` is left to `shown_outcome`."""
    if event.kind == "text_delta" or caller.is_operator:
        return event
    if event.kind == "task_finished" and event.error is not None:
        return event.model_copy(update={"error": f"The task ended as {event.status}."})
    if vars(event).get("error") is not None:
        return event.model_copy(update={"error": "The call failed."})
    if event.kind == "tool_finished" and event.is_error:
        return event.model_copy(update={"text": "The call failed or was refused."})
    if event.kind == "caveat_added":
        return event.model_copy(update={"text": shown_text(event.text, caller)})
    if event.kind == "owner_changed" and event.transfer is not None:
        return event.model_copy(update={"transfer": _shown_transfer(event.transfer, caller)})
    # What is handed on may quote a failure, as when a plan is mended or a peer's work is returned.
    if event.kind == "task_started":
        return event.model_copy(update={"goal": shown_text(event.goal, caller)})
    return event


def event_json(event: Event, caller: Caller) -> bytes:
    if event.kind == "run_finished":
        return as_json(vars(event) | {"outcome": shown_outcome(event.outcome, caller)})
    return as_json(shown_event(event, caller))


def as_json(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null", bytes_mode="base64")
    except PydanticSerializationError:
        return to_json(sendable(value))
