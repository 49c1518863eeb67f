"""An agent's last words as its typed output."""

from typing import Any, NamedTuple

from remit.actors.core.effects import snapshot
from remit.actors.core.output import InvalidOutput, MalformedMember, Output
from remit.actors.core.task import Task
from remit.actors.journal.ids import TYPED
from remit.actors.journal.records import VALUE, ValueKept
from remit.protocol.errors import CodecError


class TypedAnswer(NamedTuple):
    """A value that a hook or a final tool gave, and its text.

    To read the text back would not do: a field may be excluded, have another name there, or be changed by a validator.
    """

    text: str
    value: Any


def as_typed_answer(task: Task, text: str, value: Any) -> TypedAnswer | None:
    """`None` unless the value has just the output's type, and can be stored. Any other is read from its text."""
    if (expected := task.expected) is None or not expected.fields:
        return None
    from remit.protocol.codec import encode

    try:
        encode(value := expected.check(value))
    except (InvalidOutput, CodecError):
        return None
    return TypedAnswer(text, value) if expected.is_written_whole(value, text) else None


def keep_typed_answer(task: Task, id: str, answer: TypedAnswer) -> None:
    """Call before the step `id` records the text."""
    task.run.log.step(VALUE, id + TYPED, task.actor_name, keyed=True).write(ValueKept, snapshot([*answer]))


def checked_answer(task: Task, expected: Output, id: str, text: str) -> Any:
    """The value of the text that the step `id` gave.

    Raises `InvalidOutput`, except for a malformed member of a union that the journal shows was accepted.
    """
    kept = step.last(ValueKept) if (step := task.run.log.recorded(id + TYPED)) else None
    if kept is not None and (answer := TypedAnswer(*kept.value)).text == text:
        return expected.check(snapshot(answer.value))
    try:
        return expected.check(text)
    except MalformedMember as error:
        was_completed = task.ended_before and task.status is None
        if was_completed and task.run.log.left_out(task.path, task.count) is None:
            return error.read_as
        raise
