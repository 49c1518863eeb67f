"""A recorded run beside its rerun."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from remit import Outcome, ToolCall, Usage, as_text
from remit import records as r
from remit.testing.reruns.calls import CallIndex


@dataclass(frozen=True)
class Course:
    """How a run went. `status` is an outcome's, or `stopped` for a rerun that could not go on, or `unfinished`.

    `handoff_path` lists the run's owners in order. `tool_calls` are those that models asked for, handoffs apart.
    """

    status: str
    output: Any = None
    error: str | None = None
    final_owner: str | None = None
    handoff_path: tuple[str, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    models: tuple[str, ...] = ()
    usage: Usage = Usage()  # noqa: RUF009

    def as_data(self) -> dict[str, Any]:
        """Its fields as plain data, for JSON."""
        calls = [{"name": call.name, "arguments": call.arguments} for call in self.tool_calls]
        data: dict[str, Any] = json.loads(as_text(vars(self) | {"tool_calls": calls}))
        return data


@dataclass(frozen=True)
class Comparison:
    """A recorded run beside its rerun.

    `changes` names the fields in which `new` differs from `old`. Wording, cost and the order of calls do not count.

    `stopped` says why the rerun could not go on. Nothing is compared then. `notes` say how the two are not alike.
    """

    run_id: str
    conversation: str | None
    goal: str
    old: Course
    new: Course
    changes: tuple[str, ...] = ()
    stopped: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        """`same`, `changed` or `stopped`."""
        return "stopped" if self.stopped else "changed" if self.changes else "same"

    def as_data(self) -> dict[str, Any]:
        """In the types of JSON."""
        sides = {"old": self.old.as_data(), "new": self.new.as_data()}
        return {"verdict": self.verdict} | vars(self) | sides | {"changes": [*self.changes], "notes": [*self.notes]}


class Side:
    """The old run or the new one. `index` has been given its records."""

    def __init__(self, outcome: Outcome, records: Sequence[r.Record], index: CallIndex) -> None:
        self._index = index
        replies = [each for each in records if isinstance(each, r.ModelReplied)]
        own = [reply for reply in replies if not index.is_inside_a_call(reply.step)]
        self.inner_model_calls = len(replies) - len(own)
        blocks = (block for reply in own for block in reply.content if block["type"] == "tool_use")
        calls = tuple(ToolCall(b["name"], b["input"]) for b in blocks if not b["name"].startswith(r.TRANSFER))
        self._replayed_tools = {each.name for each in records if isinstance(each, r.EffectBegun) and not each.attempt}
        first = outcome.handoffs[0].source if outcome.handoffs else outcome.current_owner or outcome.actor
        path = (first, *(transfer.target for transfer in outcome.handoffs))
        models = tuple(dict.fromkeys(reply.model for reply in own))
        self.course = Course(
            outcome.status, outcome.output, outcome.error, outcome.final_owner, path, calls, models, outcome.usage
        )

    def changes_in(self, new: Side) -> tuple[str, ...]:
        then, now = self._compared(), new._compared()
        changed = [name for name in then if then[name] != now[name]]
        # What an agent tells another, or a person, is wording.
        worded = self._replayed_tools | new._replayed_tools | self._index.cast.replayed_tools | {r.ESCALATE}
        return (*changed, "tool_calls") if self._tally(worded) != new._tally(worded) else tuple(changed)

    def _compared(self) -> dict[str, Any]:
        course, name_of = self.course, self._index.cast.name_of
        path = [*map(name_of, course.handoff_path)]
        return {"status": course.status, "final_owner": name_of(course.final_owner or ""), "handoff_path": path}

    def _tally(self, worded: set[str]) -> Counter[Hashable]:
        calls = self.course.tool_calls
        return Counter(c.name if c.name in worded else self._index.tool_key(c.name, c.arguments) for c in calls)
