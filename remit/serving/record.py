"""What a client is told of a run and of its questions."""

import json
import re
from typing import Any

from pydantic import BaseModel

from remit import Outcome, Question, Status, Transfer, Usage
from remit.console.answers import expiry
from remit.extending import plain
from remit.text import harmless

# A failure is quoted after its task, its exception's name, or the model, server, page, agent or tool that had it.
_QUOTED_FAILURE = re.compile(
    r"(\(task [\w.~-]{1,2000}\)|Error|Exception|fell back from \S{1,200}|MCP server \S{1,200}|could not be read"
    r"|may still be running|went on without the result of \S{1,200}): .*",
    re.DOTALL,
)


class RunRecord(BaseModel):
    """How a run ended and who owned it. `output` is set only if it completed."""

    status: Status
    output: Any
    error: str | None
    caveats: list[str]
    waiting: list[Question]
    conversation: str
    run_id: str
    current_owner: str | None
    final_owner: str | None
    handoff_depth: int
    handoffs: list[Transfer]
    usage: Usage


def record_of(outcome: Outcome, conversation: str, is_operator: bool) -> dict[str, Any]:
    """Tracebacks and artifacts stay on the server."""
    given = dict(outcome) | {"conversation": conversation, "output": outcome.output if outcome.ok else None}
    if not is_operator:
        given["error"] = error_for_callers(outcome)
        given["caveats"] = [without_quoted_failure(caveat) for caveat in outcome.caveats]
        given["handoffs"] = [dict(each) | {"reason": without_quoted_failure(each.reason)} for each in outcome.handoffs]
    record: dict[str, Any] = sendable({name: given[name] for name in RunRecord.model_fields})
    return record


def error_for_callers(outcome: Outcome) -> str | None:
    """The text of an exception may name a host, a file, a query or a key. Only an operator is told it."""
    if outcome.error is None:
        return None
    if outcome.status == "failed" or outcome.failure is None:
        return f"The run ended as {outcome.status}. The service's operator can see why."
    return without_quoted_failure(outcome.failure.message)


def without_quoted_failure(text: str) -> str:
    return _QUOTED_FAILURE.sub(r"\1", text)


def sendable(value: Any) -> Any:
    """`value` as plain JSON data. Half of a surrogate pair, which would break the connection, becomes `?`."""
    return json.loads(json.dumps(plain(value), ensure_ascii=False).encode(errors="replace"))


def needs_a_person(question: Question) -> bool:
    """A question with a schema may be a confirmation, as when an MCP server further down asks for one."""
    return question.kind != "question" or question.answer_schema is not None


def anyone_may_decline(question: Question) -> bool:
    """To decline an unknown effect is to state that it failed, which only someone who has checked can do."""
    return question.kind != "unknown_effect"


def details(question: Question) -> str:
    """All that a person must see beside the prompt, as JSON so that no argument can pose as another."""
    shown = filter(None, [question.arguments, question.answer_schema])
    return "\n".join(harmless(json.dumps(sendable(each), indent=2, ensure_ascii=False)) for each in shown)


def asking(question: Question) -> str:
    return f"{question.actor} asks: {harmless(question.prompt)} {expiry(question)}".rstrip()
