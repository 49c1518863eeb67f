"""What an AG-UI client says: a user's message, or its replies to interrupts."""

from base64 import b64decode
from datetime import UTC, datetime
from typing import Any

from ag_ui import core as ui
from pydantic import ValidationError

from remit import DefinitionError, Media, Question
from remit.serving.record import sendable
from remit.serving.web.ag_ui_turn import whole_text
from remit.serving.web.callers import Caller, may_resolve
from remit.serving.web.runs import NewAnswer
from remit.serving.web.shown import as_json


def goal_in(message: ui.UserMessage) -> tuple[str, list[Media]]:
    if isinstance(message.content, str):
        return message.content, []
    texts, files = [], []
    for part in message.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, ui.DataSource):
            try:
                files.append(Media(media_type=part.source.mime_type, data=b64decode(part.source.value, validate=True)))
            except ValueError:
                raise DefinitionError("an attachment's data is not base64.") from None
        else:
            raise DefinitionError("the server fetches no attachment. Send it as data.")
    return "\n".join(texts) or ("See what is attached." if files else ""), files


def interrupt_for(question: Question, subagent: str | None, caller: Caller) -> ui.Interrupt:
    schema, expires = None, None
    if question.needs_person:
        expires = None if question.expires is None else datetime.fromtimestamp(question.expires, UTC).isoformat()
        schema = question.answer_schema or {"type": "string"}
        if question.kind != "question":
            schema = NewAnswer.model_json_schema() | (
                {} if question.kind == "unknown_effect" else {"required": ["approve"]}
            )
    return ui.Interrupt(
        id=question.id,
        reason=question.kind,
        message=whole_text(question.prompt),
        tool_call_id=question.call_id or None,
        response_schema=sendable(schema),
        expires_at=expires,
        subagent_run_id=subagent,
        metadata=sendable({"question": question, "may_resolve": may_resolve(caller, question)}),
    )


def answer_in(entry: ui.ResumeEntry, question: Question) -> NewAnswer:
    payload: Any = entry.payload
    if entry.status == "cancelled":
        return NewAnswer(approve=False)
    if question.kind == "question":
        if payload is None:
            raise DefinitionError(f"{question.id} needs its answer as the payload.")
        return NewAnswer(text=payload if isinstance(payload, str) else as_json(payload).decode())
    try:
        answer = NewAnswer.model_validate({"approve": payload} if isinstance(payload, bool) else payload)
    except ValidationError:
        answer = NewAnswer()
    if answer.approve is None and (question.kind != "unknown_effect" or answer.text is None):
        raise DefinitionError(
            f'{question.id} needs a payload that fits its responseSchema, such as {{"approve": true}}.'
        )
    return answer
