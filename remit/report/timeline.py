"""A run's records as a tree of steps on one time axis."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from remit import Answer, Artifact, Media, RunLog, Transfer, Verdict, as_text
from remit import records as r
from remit.console.answers import moment, verdict_of
from remit.records import Record, paths_above

ANSWERED_BY, SPEAKS_FOR, EDITED, EXPIRES = "Answered by", "Claims to speak for", "Edited arguments", "Expires"
FAILED = ("failed", "escalated", "fail")
_DEEPEST_INDENT = 8


@dataclass(slots=True, eq=False)
class Row:
    """`kind` is task, handoff, model, tool, step, question, artifact, page, verdict, caveat or steer.

    `cost` includes the subtree. `said` is the text of a reply, unless that was not meant for the caller.
    """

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
    children: list[Row] = field(default_factory=list)
    transfer: Transfer | None = None
    said: str = ""
    needs_a_look: bool = False
    """Whether it or anything below it has failed or not ended."""

    @property
    def indent(self) -> int:
        return min(self.depth, _DEEPEST_INDENT)

    @property
    def gist(self) -> str:
        """What stands beside its name."""
        parts = [f"by {who[:60]}"] if (who := self.details.get(ANSWERED_BY)) else []
        if EDITED in self.details:
            parts.append("edited")
        if said := self.summary or self.details.get("Result"):
            parts.append(said[:120])
        return " · ".join(parts)

    @property
    def facts(self) -> list[tuple[str, str]]:
        return [("Step", f"{self.path}, by {self.actor}"), *self.details.items()]


@dataclass(slots=True)
class Tenure:
    """One stretch during which an actor owned the run, and why it came to."""

    owner: str
    start: float
    reason: str = ""


class Timeline:
    """Times are seconds of work. The axis leaves out `pauses`, when the run was parked or its process was dead."""

    def __init__(self, log: RunLog) -> None:
        self.submission, self.outcome, self.usage = log.submission, log.outcome, log.usage
        self.started = log.records[0].time
        self.status = self.outcome.status if self.outcome else "unfinished"
        self.spawned, self.report = log.spawned, log.report_id if log.has_ended else None
        self.tenures = [Tenure(self.submission.to, 0.0)]
        self.pauses: list[tuple[float, float]] = []
        self.seconds = 0.0
        self._steps: dict[str, Row] = {}
        self._arrivals: defaultdict[str, deque[float]] = defaultdict(deque)
        self._signal_awaited: dict[str, str] = {}
        before = log.records[0]
        for record in log.records:
            gap = max(0.0, record.time - before.time)
            if isinstance(before, r.Parked | r.Ended) or isinstance(record, r.Resumed):
                self._pause(gap)
            else:
                self.seconds += gap
            before = record
            self._take(record)
        if self._signal_awaited:
            self._end_waits_for_signals(log.answers)
        self.roots = self._as_tree()
        self.steps = list(below(self.roots))

    @property
    def may_go_on(self) -> bool:
        """A run that has failed may be retried."""
        return self.status in ("unfinished", "waiting", "failed")

    @property
    def in_time_order(self) -> Collection[Row]:
        return self._steps.values()

    @property
    def failures(self) -> list[Row]:
        """The tasks in which a failure began. Those above them only passed it on."""
        failed = [step for step in self.steps if step.kind == "task" and step.status in FAILED]
        passed_on = {path for step in failed for path in paths_above(step.path.rpartition(".")[0])}
        return [step for step in failed if step.path not in passed_on and step.depth]

    def _pause(self, seconds: float) -> None:
        if self.pauses and self.pauses[-1][0] == self.seconds:
            seconds += self.pauses.pop()[1]
        self.pauses.append((self.seconds, seconds))

    def _take(self, record: Record) -> None:
        match record:
            case r.TaskOpened(sender=sender, goal=goal, acceptance=acceptance):
                step = self._begin(record, "task", record.actor, goal)
                step.details = {"From": sender, "Goal": goal, "Acceptance": "\n".join(acceptance)}
            case r.TaskClosed(status=status, failure=failure):
                self._end(record, "task", record.actor, status, Error=failure.message if failure else None)
            case r.ModelCalled(prompt=prompt) if prompt is not None:
                self._begin(record, "model", "model").end = None
            case r.ModelFailed() if record.step in self._steps:
                self._end(record, "model", "model", "failed")
            case r.Retried(void=void):
                ends = (r.TaskClosed.kind, r.StepRaised.kind)
                for step in (self._steps[path] for kind, path in void if kind in ends and path in self._steps):
                    step.end, step.details["Before a retry"] = None, step.details.pop("Error", "")
            case r.ModelReplied():
                self._take_reply(record)
            case r.EffectBegun(name=name, arguments=arguments) | r.HostedCalled(name=name, arguments=arguments):
                shown = "" if arguments is None else as_text(arguments)
                self._begin(record, "tool" if shown else "step", name, shown).details["Input"] = shown
            case r.ToolReturned() | r.HostedReturned():
                self._end(record, "tool", record.name, "failed" if record.is_error else "", Result=record.text)
            case r.StepReturned(value=value):
                self._end(record, "step", record.actor, "", Result=as_text(value))
            case r.StepRaised(failure=failure):
                self._end(record, "step", record.actor, "failed", Error=failure.message)
            case r.StepAbandoned():
                self._end(record, "step", record.actor, "cancelled")
            case r.Asked(question=asked):
                step = self._begin(record, "question", asked.kind.replace("_", " "), asked.prompt)
                step.details = {"Id": asked.id, "Prompt": asked.prompt, "Input": as_text(asked.arguments or "")}
                step.details[EXPIRES] = "" if asked.expires is None else moment(asked.expires)
                if asked.signal is not None:
                    self._signal_awaited[record.step] = asked.signal
            case r.SignalSent(name=name):
                self._arrivals[name].append(self.seconds)
            case r.AnswerGiven(answer=answer):
                edited = None if answer.arguments is None else as_text(answer.arguments)
                details = {
                    "Answer": answer.text,
                    ANSWERED_BY: answer.by,
                    SPEAKS_FOR: answer.on_behalf_of,
                    EDITED: edited,
                }
                self._end(record, "question", "question", verdict_of(answer), **details)
            case r.AnswerReturned():
                (step := self._steps[record.step]).end = None
                for label in ("Answer", ANSWERED_BY, SPEAKS_FOR, EDITED):
                    step.details.pop(label, None)
            case r.QuestionDropped():
                self._end(record, "question", "question", "cancelled")
            case r.ArtifactKept(artifact=artifact):
                self._take_artifact(record, artifact)
            case r.CaveatNoted(text=text) | r.SteeringSent(text=text):
                # Several may have one id, and each gets a row.
                own = type(record)(f"{record.step}.{record.kind}{len(self._steps)}", record.actor, record.time, text)
                self._begin(own, record.kind, record.kind, text)
                self._end(own, record.kind, "", "", Text=text)
            case r.OwnerSet(transfer=Transfer() as transfer):
                self._begin(record, "handoff", f"{transfer.source} → {transfer.target}", transfer.reason)
                self._steps[record.step].transfer = transfer
                payload = None if transfer.input is None else as_text(transfer.input)
                self._end(record, "handoff", "", "", Move=transfer.move, Reason=transfer.reason, Input=payload)
                if record.owns_run:
                    self.tenures.append(Tenure(record.owner, self.seconds, transfer.reason or transfer.move))
            case r.OwnerSet(owns_run=True):  # The group passes the run to its entry, and never works on it itself.
                self.tenures[-1].owner = record.owner

    def _end_waits_for_signals(self, answers: Mapping[str, Answer]) -> None:
        """No record says which wait got a signal. Those of one name are handed out in order."""
        for path, answer in answers.items():
            if answer.approve and (arrivals := self._arrivals.get(self._signal_awaited.get(path, ""))):
                step = self._steps[path]
                step.end, step.status = max(step.start, arrivals.popleft()), "received"
                step.details["Data"] = "" if answer.data is None else as_text(answer.data)

    def _take_reply(self, reply: r.ModelReplied) -> None:
        calls = ", ".join(block["name"] for block in reply.content if block["type"] == "tool_use")
        text = reply.text or (calls and f"calls {calls}")
        step = self._begin(reply, "model", "model")
        step.summary, step.said = text, "" if reply.is_quiet else reply.text
        step.start, step.cost = max(0.0, self.seconds - reply.seconds), reply.cost or 0.0
        tokens = f"{reply.input_tokens:,} in ({reply.cache_read_tokens:,} from the cache), {reply.output_tokens:,} out"
        self._end(reply, "model", "", "", Model=reply.model, Reply=text, Tokens=tokens, Stop=reply.stop_reason)

    def _take_artifact(self, record: Record, artifact: Artifact) -> None:
        if page_in(artifact) is not None:
            self._begin(record, "page", "page", artifact.summary)
            self._end(record, "page", "", "", Id=artifact.id)
            return
        if not isinstance(verdict := artifact.content, Verdict):
            self._begin(record, "artifact", artifact.kind, artifact.summary)
            self._end(record, "artifact", "", "", Id=artifact.id, Content=as_text(artifact.content))
            return
        failed = "\n".join(verdict.failed_criteria)
        self._begin(record, "verdict", "verdict", verdict.feedback or failed)
        details = {"Failed": failed, "Feedback": verdict.feedback, "Confidence": f"{verdict.confidence:g}"}
        self._end(record, "verdict", "", verdict.verdict, Evidence="\n".join(verdict.evidence_refs), **details)

    def _begin(self, record: Record, kind: str, name: str, summary: str = "") -> Row:
        if record.step not in self._steps:
            self._steps[record.step] = Row(record.step, kind, name, record.actor, self.seconds, summary=summary)
        return self._steps[record.step]

    def _end(self, record: Record, kind: str, name: str, status: str, **details: str | None) -> None:
        step = self._begin(record, kind, name)
        step.end, step.status = self.seconds, status
        step.details |= {label: text for label, text in details.items() if text}

    def _as_tree(self) -> list[Row]:
        roots: list[Row] = []
        for step in self._steps.values():
            if step.end is None:
                step.status = "waiting" if self.status == "waiting" else "unfinished"
            path, above = step.path, []
            while path := path.rpartition(".")[0]:
                above += [self._steps[path]] if path in self._steps else []
            step.depth = len(above)
            (above[0].children if above else roots).append(step)
            for ancestor in above if step.kind == "model" else ():
                ancestor.cost += step.cost
            for each in (step, *above) if step.end is None or step.status in FAILED else ():
                each.needs_a_look = True
        for step in self._steps.values():
            step.children.sort(key=lambda child: child.start)
        return roots


def below(rows: Sequence[Row]) -> Iterator[Row]:
    """These rows and all under them, in the order of the tree."""
    pending = [*reversed(rows)]
    while pending:
        yield (row := pending.pop())
        pending += reversed(row.children)


def page_in(artifact: Artifact) -> Media | None:
    """The HTML of an MCP-UI page. Another sort of page names a site, or needs a script of its host."""
    page = artifact.content
    is_page = artifact.kind == "mcp_ui" and isinstance(page, Media) and page.media_type.lower().startswith("text/html")
    return page if is_page else None


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def dollars(cost: float) -> str:
    return f"${cost:,.4f}" if cost else ""
