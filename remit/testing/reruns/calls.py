"""The calls of tools, workers and steps in a run's records, each known by what was asked and not by its place."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from remit import Definition, Worker
from remit import records as r

Result = r.ToolReturned | r.StepReturned | r.StepRaised
LeftBehind = r.ArtifactKept | r.CaveatNoted | r.StateWrite


class Cast:
    """What today's definitions tell about the names in a record."""

    def __init__(self, definitions: Mapping[str, Definition]) -> None:
        self._renamed = {former: name for name, each in definitions.items() for former in each.former_names}
        self.workers = {name for name, each in definitions.items() if isinstance(each, Worker)}
        tools = [tool for each in definitions.values() for tool in getattr(each, "declared_tools", list)()]
        self.replayed_tools = {tool.name for tool in tools if tool.replayed}
        self.defaults = {tool.name: _defaults_in(tool.parameters) for tool in tools}

    def name_of(self, actor: str) -> str:
        return self._renamed.get(actor, actor)


@dataclass(eq=False)
class EnteredCall:
    """Two calls ask the same if they have one `key`, and their inputs agree."""

    kind: Literal["tool", "worker", "step"]
    begun: r.EffectBegun
    task: r.TaskOpened
    key: Hashable
    state: int | None = None
    """For the condition of a handoff, a checksum of what the run had written to `ctx.state` by then."""
    sent_by: Hashable = None
    """For a step, the key of the nearest replayed tool above it."""
    result: Result | None = None
    typed: Any = None
    """The value that a final tool's result was made of."""
    left_behind: list[LeftBehind] = field(default_factory=list)


class CallIndex:
    """It is given the records of one run in order, whether that is the old run or the new one."""

    def __init__(self, cast: Cast) -> None:
        self.cast = cast
        self.calls: dict[str, EnteredCall] = {}
        self._tasks: dict[str, r.TaskOpened] = {}
        self._replayed_tools: dict[str, Hashable] = {}
        self._written: dict[str, int] = {}
        self._state = 0

    def take(self, record: r.Record) -> None:
        match record:
            case r.TaskOpened():
                self._tasks[record.step] = record
            # Format 1 did not mark the tools that have no effect of their own.
            case r.EffectBegun(arguments=dict()) if not record.attempt or record.name in self.cast.replayed_tools:
                self._replayed_tools[record.step] = self.tool_key(record.name, record.arguments)
            case r.EffectBegun() if record.step not in self.calls:
                self.calls[record.step] = self._call_of(record)
            case r.ToolReturned() | r.StepReturned() | r.StepRaised() if record.step in self.calls:
                self.calls[record.step].result = record
            case r.ArtifactKept() | r.CaveatNoted():
                self._leave_behind(record)
            case r.ValueKept() if record.step.endswith(r.TYPED) and (id := record.step[: -len(r.TYPED)]) in self.calls:
                _, self.calls[id].typed = record.value
            case r.ValueKept() if write := r.state_write_in(record):
                self._leave_behind(write)
                checksum = hash(r.fingerprint_of([write.key, write.value, write.is_deletion]))
                self._state ^= self._written.get(write.key, 0) ^ checksum
                self._written[write.key] = checksum

    def tool_key(self, name: str, arguments: Mapping[str, Any] | None) -> Hashable:
        """An argument that is left out is the same as its default."""
        return name, r.fingerprint_of(_whole_numbers({**self.cast.defaults.get(name, {}), **(arguments or {})}))

    def is_inside_a_call(self, step: str) -> bool:
        """Whether a call's own code took this step. Its hooks and its approval lie under it too, and are not that."""
        return any(self._is_own_step(path, step) for path in r.paths_above(step) if path in self.calls and path != step)

    @staticmethod
    def _is_own_step(call: str, step: str) -> bool:
        return step[len(call) + 1 :].partition(".")[0] not in ("a", "g")

    def _call_of(self, begun: r.EffectBegun) -> EnteredCall:
        above = list(r.paths_above(begun.step))[1:]
        task = next(self._tasks[path] for path in above if path in self._tasks)
        if begun.arguments is not None:
            return EnteredCall("tool", begun, task, self.tool_key(begun.name, begun.arguments))
        actor = self.cast.name_of(begun.actor)
        # A contract that an agent's tool sends has no fingerprint, and only the start of a goal is recorded.
        sent_by = next((self._replayed_tools[path] for path in above if path in self._replayed_tools), None)
        if not (begun.name == begun.actor and actor in self.cast.workers and begun.step == f"{task.step}.1"):
            return self._step_of(begun, task, sent_by)
        return EnteredCall("worker", begun, task, (actor, task.goal, sent_by))

    def _step_of(self, begun: r.EffectBegun, task: r.TaskOpened, sent_by: Hashable) -> EnteredCall:
        # The condition of a handoff has no arguments. Its id names the edge, and what it reads is mostly the state.
        edge = begun.step.partition(".when-")[2]
        key = (begun.name, self.cast.name_of(begun.actor), self.cast.name_of(edge)) if edge else begun.name
        return EnteredCall("step", begun, task, key, self._state if edge else None, sent_by)

    def _leave_behind(self, left: LeftBehind) -> None:
        for path in r.paths_above(left.step.rpartition(".")[0]):
            if (call := self.calls.get(path)) and call.result is None and self._is_own_step(path, left.step):
                call.left_behind.append(left)


def _defaults_in(schema: dict[str, Any]) -> dict[str, Any]:
    parameters = schema.get("properties", {}).items()
    return {name: each["default"] for name, each in parameters if isinstance(each, dict) and "default" in each}


def _whole_numbers(value: Any) -> Any:
    """In JSON, 2.0 is 2."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
