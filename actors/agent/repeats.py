"""Whether a tool call is identical to one that was denied, or may have taken effect (see `core/doubts.py`)."""

from __future__ import annotations

import zlib
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaSerializer, to_jsonable_python

from remit.actors.core.doubts import add_doubt, doubts_of
from remit.actors.core.effects import Effect
from remit.actors.core.history import passing_key
from remit.actors.core.task import Task
from remit.actors.journal.ids import IN_DOUBT
from remit.actors.tools.base import Tool
from remit.protocol.framing import as_json

_ANY_TOOL = ""
_AS_PLAIN = SchemaSerializer({"type": "any"})


def may_repeat(tool: Tool | None) -> bool:
    return tool is not None and (tool.idempotent or tool.replayed)


def is_repeat(task: Task, effect: Effect, tool: Tool) -> bool:
    run = effect.run
    if (run.conversation is None and IN_DOUBT not in run.histories) or tool.idempotent:
        return False
    if not run.history(IN_DOUBT).entries:
        return False
    checksums, sent = _checksums(effect.name, effect.arguments, tool), run.submission
    # A call is noted as it was sent away, and the hooks of its own run may have changed its arguments since.
    if sent.origin is not None and sent.origin.tool == effect.name:
        checksums |= _checksums(effect.name, sent.input, tool)
    if tool.replayed:
        checksums.add(_of_any_call(task, tool))
    elif tool.writes != ():
        checksums |= _checksums(_ANY_TOOL, effect.arguments, None)
    return not checksums.isdisjoint(doubts_of(run))


def was_denied(effect: Effect, tool: Tool) -> bool:
    """Whether an identical call was denied earlier in the run."""
    if not (denied := effect.run.log.summary.denied):
        return False
    # Each denial is read once for each tool, since a long run may have many.
    kept = effect.run.history(passing_key(f"denied {tool.name}"))
    count, checksums = kept.view or (0, set())
    for question in denied[count:]:
        if question.tool == tool.name:
            checksums |= _checksums(tool.name, question.arguments, tool)
    kept.view = len(denied), checksums
    return bool(checksums) and not checksums.isdisjoint(_checksums(tool.name, effect.arguments, tool))


def note_in_doubt(effect: Effect, tool: Tool | None, until_told_by: str | None = None) -> None:
    """`until_told_by` is the id of the run that makes the call in the background."""
    name = _ANY_TOOL if tool is None else effect.name  # One that is gone may have been renamed.
    for checksum in sorted(_checksums(name, effect.arguments, tool)):
        add_doubt(effect.run, checksum, until_told_by)


def doubt_any_call(task: Task, tool: Tool) -> None:
    """For as long in this run as the caller goes on with its history. A model words a task anew each time."""
    add_doubt(task.run, _of_any_call(task, tool), None)


def _of_any_call(task: Task, tool: Tool) -> int:
    return zlib.crc32(as_json([tool.name, task.run.id, task.history_key]))


def has_timed_out_itself(tool: Tool | None, error: BaseException) -> bool:
    """Whether a tool that may write gave up waiting for a reply. Clients have no common class for that, only a name."""
    return tool is not None and tool.writes != () and any("Timeout" in kind.__name__ for kind in type(error).__mro__)


def arguments_as_taken(parsed: Any, given: dict[str, Any]) -> dict[str, Any]:
    """With defaults, and in their real types. One that has become an object with no JSON form stays as it was given."""
    if not isinstance(parsed, dict):
        return given
    data = {}
    for name, value in parsed.items():
        try:
            data[name] = to_jsonable_python(value)
        except ValueError:
            data[name] = given.get(name, value)
    return data


def _checksums(name: str, arguments: dict[str, Any] | None, tool: Tool | None) -> set[int]:
    """Of the call as it was written, and as the tool takes it. Only the first holds if a default is new each time."""
    taken = written = arguments or {}
    if tool is not None:
        with suppress(Exception):  # Arguments that the tool refuses have no other meaning.
            taken = arguments_as_taken(_in_one_form(tool.parse(written)), written)
    return {zlib.crc32(as_json([name, sorted(each.items())])) for each in (written, _one_spelling(taken))}


def _in_one_form(value: Any) -> Any:
    """Equal values whose JSON would differ: 2.50 and 2.5, one moment in two time zones, a set in two orders."""
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        value = _AS_PLAIN.to_python(value, by_alias=True)
    if isinstance(value, dict):
        return {key: _in_one_form(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_in_one_form, value)]
    if isinstance(value, set | frozenset):
        return sorted(map(_in_one_form, value), key=repr)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    return value.normalize() if isinstance(value, Decimal) else value


def _one_spelling(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _one_spelling(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_one_spelling(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
