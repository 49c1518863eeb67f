"""The records of format 1, which are upgraded each time that they are read. New blocks follow the old ones.

A record is `[kind, step, actor, time, digest, value]`, where `value` is a bare value or a list by position.
"""

import json
import re
import zlib
from functools import partial
from typing import Any

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from remit.actors.journal import records as r
from remit.actors.journal.ids import is_in_compaction
from remit.actors.journal.records import KINDS, Record
from remit.protocol import codec
from remit.protocol.content import ToolResult
from remit.protocol.errors import JournalError
from remit.protocol.messages import Outcome, Question, Submission

_MOVED_CLASSES: dict[str, type] = {"remit.actors.tools.base:ToolResult": ToolResult}
_COMPACTION = re.compile(r"\.k\d$")
_MCP_ROUND = re.compile(r"\.i(\d)$")
# Loans of budget mattered only while a call was in flight.
_OBSOLETE = frozenset({"borrow", "loan", "repaid", "allowance"})


class Format1Reader:
    """Upgrades the records of one log, which it must be given in order."""

    def __init__(self) -> None:
        self._open_questions: dict[str, Question] = {}
        self._pinned: set[str] = set()
        self._in_mcp_rounds: set[str] = set()
        self._is_compacting = False

    def decoder(self, kind: type[codec.Decoder], resolve: codec.Resolve) -> codec.Decoder:
        return kind(lambda name: _MOVED_CLASSES.get(name) or resolve(name), None, {"Submission": _submission})

    def upgrade(self, kind: str, step: str, actor: str, time: float, digest: int, value: Any) -> list[Record]:
        at = step, actor, time
        match kind:
            case "submitted":
                submission, shape = value
                self._is_compacting = submission.compact
                return [r.Submitted(*at, submission, shape)]
            case "stopped" | "finished" | "owner" | "artifact" | "turn":
                return [KINDS[kind](*at, *value)]
            case "steer" | "ended" | "fault" | "order" | "caveat" | "queued" | "dead_letter":
                return [KINDS[kind](*at, value)]
            case "resumed":
                return [r.Resumed(*at)]
            case "parked":
                return self._parked(at, value)
            case "opened":
                return [r.TaskOpened(*at, partial(_is_same_contract, digest), *value)]
            case "model":
                fields: Any = (*value[:9], "", "", None, None, *value[9:])  # A `Reply` had nine fields.
                replied = r.ModelReplied(*at, *fields)
                replied.is_quiet = self._is_compacting or is_in_compaction(step)
                return [r.ModelCalled(*at, 0, 0.0), replied]
            case "heard":
                return [r.SteeringHeard(f"{step}.h", actor, time, value)]
            case "intent":
                name, arguments, attempt = value
                fingerprint = partial(_is_same_step, digest) if arguments is None else None
                return [r.EffectBegun(*at, fingerprint, name, arguments, attempt)]
            case "paused":
                return self._paused(step.rpartition(".")[0], actor, time)
            case "tool":
                name, text, is_error, media, unknown = value
                return [r.ToolReturned(*at, name, text, is_error, list(media), unknown)]
            case "result" if step in self._pinned:
                outcome, _, heard = value
                return [KINDS["unpinned"](f"{step}.p", actor, time, outcome, heard)]
            case "result":
                return [r.StepReturned(*at, value)]
            case "pinned":
                self._pinned.add(step)
                return [KINDS["pinned"](f"{step}.p", actor, time, value)]
            case "question":
                self._open_questions[step] = value
                return [r.Asked(*at, partial(_is_same_question, value), value)]
            case "answer":
                self._open_questions.pop(step, None)
                return [r.AnswerGiven(*at, value)]
            case "cut":
                return [r.BranchesCancelled(*at, value)]
            case "value":
                return self._value(step, actor, time, value)
        if kind in _OBSOLETE:
            return []
        raise JournalError(f"it has a record of the unknown kind {kind!r}.")

    def _parked(self, at: tuple[str, str, float], outcome: Outcome) -> list[Record]:
        """The outcome was stored whole. A question that it does not list was asked by a branch since cancelled."""
        if behind := [question for question in outcome.waiting if question.run_id != outcome.run_id]:
            return [r.Parked(*at, behind)]
        # A question inside an effect whose result is unknown is not listed either, and may still be needed.
        in_doubt = tuple(f"{q.step.rpartition('.')[0]}." for q in outcome.waiting if q.kind == "unknown_effect")
        listed = {question.step for question in outcome.waiting}
        gone = [step for step in self._open_questions if step not in listed and not step.startswith(in_doubt)]
        dropped = [r.QuestionDropped(step, self._open_questions.pop(step).actor, at[2]) for step in gone]
        return [*dropped, r.Parked(*at, [])]

    def _paused(self, effect: str, actor: str, time: float) -> list[Record]:
        """Any effect that waited was marked so, whatever it had done by then. Only MCP's rounds are safe to enter."""
        return [r.EffectPaused(effect, actor, time)] if effect in self._in_mcp_rounds else []

    def _value(self, step: str, actor: str, time: float, value: Any) -> list[Record]:
        if isinstance(value, str) and _MCP_ROUND.search(step):
            self._in_mcp_rounds.add(step.rpartition(".")[0])
            step = _MCP_ROUND.sub(r".round\1", step)
        if _COMPACTION.search(step) or (self._is_compacting and isinstance(value, list)):
            offer, tail, summary, _calls = value
            value = {"offer": offer, "tail": tail, "summary": summary}
        return [r.ValueKept(step, actor, time, value)]


def _submission(fields: dict[str, Any]) -> Submission:
    if (order := fields.pop("order", None)) is not None:
        fields["extras"] = {"pinned": order}
    return Submission.model_validate(fields)


# A digest was a CRC-32 of texts. Where the code gives a fingerprint of its own choice today, as a dict, the digest
# covers wording that is free to change, and so is not compared.


def _is_same_contract(digest: int, inputs: Any) -> bool:
    if isinstance(inputs, dict):
        return True
    goal, *notes, _files = [inputs, None] if isinstance(inputs, str) else inputs
    return _crc([_goal_as_digested(goal), *notes]) == digest


def _goal_as_digested(goal: Any) -> str:
    """Format 1 took the digest of this text. It is shown to nobody."""
    if isinstance(goal, str):
        return goal
    try:
        return to_json(goal, fallback=str, bytes_mode="base64").decode()
    except PydanticSerializationError:
        return json.dumps(goal, default=lambda part: to_jsonable_python(part, fallback=str, bytes_mode="base64"))


def _is_same_step(digest: int, inputs: Any) -> bool:
    if isinstance(inputs, dict):
        return True
    name, *arguments = inputs
    return _crc([name, *(str(each) for each in arguments if type(each) in (str, int, float, bool))]) == digest


def _is_same_question(shown: Question, inputs: Any) -> bool:
    if isinstance(inputs, dict):
        return bool(inputs["kind"] == shown.kind)
    return bool(inputs == (shown.kind, shown.prompt, shown.answer_schema))


def _crc(texts: list[str]) -> int:
    return zlib.crc32("".join(texts).encode(errors="surrogatepass"))
