"""A run's records as a tree of steps on one time axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from remit.actors.core.budgets import usage_of
from remit.actors.journal.store import Record
from remit.actors.models.base import text_of
from remit.protocol.framing import as_text
from remit.protocol.messages import Outcome, Submission, Verdict


@dataclass(slots=True)
class Step:
    """`kind` is task, model, tool, step, question, artifact, verdict, caveat or steer. `cost` includes the subtree."""

    path: str
    kind: str
    name: str
    actor: str
    start: float
    end: float | None = None
    status: str = ""
    summary: str = ""
    cost: float = 0.0
    depth: int = 0
    details: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Tenure:
    """One stretch during which an actor owned the run, and why it came to."""

    owner: str
    start: float
    reason: str = ""


class Timeline:
    """Times are seconds of work. The axis leaves out `pauses`, when the run was parked or its process was dead."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.submission: Submission = records[0].value[0]
        self.started = records[0].time
        self.outcome: Outcome | None = records[-1].value if records[-1].kind in ("parked", "ended") else None
        self.status = self.outcome.status if self.outcome else "unfinished"
        self.usage = usage_of(record for record in records if record.kind == "model")
        self.tenures = [Tenure(self.submission.to, 0.0)]
        self.pauses: list[tuple[float, float]] = []
        self.seconds = 0.0
        self._steps: dict[str, Step] = {}
        before = records[0]
        for record in records:
            gap = max(0.0, record.time - before.time)
            if before.kind == "parked" or record.kind == "resumed":
                self._pause(gap)
            else:
                self.seconds += gap
            before = record
            self._take(record)
        self.steps = list(self._in_tree_order())

    def _pause(self, seconds: float) -> None:
        if self.pauses and self.pauses[-1][0] == self.seconds:
            seconds += self.pauses.pop()[1]
        self.pauses.append((self.seconds, seconds))

    def _take(self, record: Record) -> None:
        value: Any = record.value
        match record.kind:
            case "opened":
                step = self._begin(record, "task", record.actor, value[2])
                step.details = {"From": value[1], "Goal": value[2], "Acceptance": "\n".join(value[3])}
            case "finished":
                self._end(record, "task", record.actor, value[0], Error=value[1] and value[1].message)
            case "model":
                calls = ", ".join(block["name"] for block in value[0] if block["type"] == "tool_use")
                text = text_of(value[0]) or (calls and f"calls {calls}")
                step = self._begin(record, "model", "model", text)
                step.start, step.cost = max(0.0, self.seconds - value[9]), value[7] or 0.0
                tokens = f"{value[3]:,} in ({value[5]:,} from the cache), {value[4]:,} out"
                self._end(record, "model", "", "", Model=value[2], Reply=text, Tokens=tokens, Stop=value[1])
            case "intent":
                arguments = "" if value[1] is None else as_text(value[1])
                self._begin(record, "tool" if arguments else "step", value[0], arguments).details["Input"] = arguments
            case "tool":
                self._end(record, "tool", value[0], "failed" if value[2] else "", Result=value[1])
            case "result":
                self._end(record, "step", record.actor, "", Result=as_text(value))
            case "fault":
                self._end(record, "step", record.actor, "failed", Error=value.message)
            case "question":
                step = self._begin(record, "question", value.kind.replace("_", " "), value.prompt)
                step.details = {"Id": value.id, "Prompt": value.prompt, "Input": as_text(value.arguments or "")}
            case "answer":
                status = {True: "approved", False: "denied", None: "answered"}[value.approve]
                self._end(record, "question", "question", status, Answer=value.text)
            case "artifact" if isinstance(verdict := value[0].content, Verdict):
                failed = "\n".join(verdict.failed_criteria)
                self._begin(record, "verdict", "verdict", verdict.feedback or failed)
                details = {"Failed": failed, "Feedback": verdict.feedback, "Confidence": f"{verdict.confidence:g}"}
                self._end(record, "verdict", "", verdict.verdict, Evidence="\n".join(verdict.evidence_refs), **details)
            case "artifact":
                self._begin(record, "artifact", value[0].kind, value[0].summary)
                self._end(record, "artifact", "", "", Id=value[0].id, Content=as_text(value[0].content))
            case "caveat" | "steer":
                record = record._replace(step=f"{record.step}.{record.kind}{len(self._steps)}")
                self._begin(record, record.kind, record.kind, value)
                self._end(record, record.kind, "", "", Text=value)
            case "owner" if value[2]:
                if value[1] is None:  # The group passes the run to its entry, and never works on it itself.
                    self.tenures[-1].owner = value[0]
                else:
                    self.tenures.append(Tenure(value[0], self.seconds, value[1].reason or value[1].move))

    def _begin(self, record: Record, kind: str, name: str, summary: str = "") -> Step:
        return self._steps.setdefault(
            record.step, Step(record.step, kind, name, record.actor, self.seconds, summary=summary)
        )

    def _end(self, record: Record, kind: str, name: str, status: str, **details: str | None) -> None:
        step = self._begin(record, kind, name)
        step.end, step.status = self.seconds, status
        step.details |= {label: text for label, text in details.items() if text}

    def _in_tree_order(self) -> Iterator[Step]:
        children: dict[str, list[Step]] = {}
        for step in self._steps.values():
            if step.end is None:
                step.status = "waiting" if self.status == "waiting" else "unfinished"
            path, above = step.path, []
            while path := path.rpartition(".")[0]:
                above += [self._steps[path]] if path in self._steps else []
            step.depth = len(above)
            children.setdefault(above[0].path if above else "", []).append(step)
            for ancestor in above if step.kind == "model" else ():
                ancestor.cost += step.cost
        pending = children.get("", [])[::-1]
        while pending:
            yield (step := pending.pop())
            pending += sorted(children.get(step.path, []), key=lambda child: child.start)[::-1]


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def dollars(cost: float) -> str:
    return f"${cost:,.4f}" if cost else ""
