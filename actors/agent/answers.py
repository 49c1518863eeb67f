"""An agent's last words as its typed output."""

from contextlib import suppress
from typing import Any

from remit.actors.core.effects import snapshot
from remit.actors.core.output import InvalidOutput, MalformedMember, Output
from remit.actors.core.task import Task
from remit.actors.journal.records import VALUE, ValueKept
from remit.protocol.framing import as_text

TypedAnswer = tuple[str, Any]
"""A text, and the value that a hook or a final tool gave and the text was made of."""


def as_typed_answer(expected: Output | None, text: str, value: Any) -> TypedAnswer | tuple[()]:
    """Empty unless the value is of the output's type as it is. Any other is data, to be read from its text."""
    with suppress(InvalidOutput):
        if expected is not None and expected.fields and as_text(checked := expected.check(value)) == text:
            return text, checked
    return ()


def keep_typed_answer(task: Task, id: str, answer: TypedAnswer) -> None:
    """Call before the step `id` records the text.

    To read the text back would not do: a field may be excluded, have another name there, or be changed by a validator.
    """
    task.run.log.step(VALUE, f"{id}.typed~", task.actor_name, keyed=True).write(ValueKept, snapshot([*answer]))


def checked_answer(task: Task, expected: Output, id: str, text: str) -> Any:
    """The value of the text that the step `id` gave.

    Raises `InvalidOutput`, except for a malformed member of a union that the journal shows was accepted.
    """
    if (step := task.run.log.recorded(f"{id}.typed~")) and (kept := step.last(ValueKept)) and kept.value[0] == text:
        return expected.check(snapshot(kept.value[1]))
    try:
        return expected.check(text)
    except MalformedMember as error:
        was_completed = task.ended_before and task.status is None
        if was_completed and task.run.log.left_out(task.path, task.count) is None:
            return error.read_as
        raise
