"""All that a recorded run was given from outside, ready to be given again."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from remit import Answer, Contract, Failure, Question, RunLog
from remit import records as r
from remit.testing import SimulatedCall
from remit.testing.reruns.calls import CallIndex, Cast, EnteredCall

_COMPARED = 100


@dataclass(eq=False)
class RecordedWait:
    """A question, timer or signal. Without an `answer` it is still open, or was dropped."""

    answer: Answer | None
    place: int
    """How many of its run's waits ended before it."""
    is_used: bool = False


class Recording:
    """It gives each thing once and in order. Only a call that is made more often than before gets a result again."""

    def __init__(self, log: RunLog, cast: Cast) -> None:
        index = self.index = CallIndex(cast)
        self._name_of = cast.name_of
        self.steering: deque[tuple[int, str]] = deque()
        """Each with the number of model calls that had begun before it."""
        self._escalations: dict[str, Failure] = {}
        self._values: defaultdict[Hashable, deque[Any]] = defaultdict(deque)
        self._waits: defaultdict[Hashable, deque[RecordedWait]] = defaultdict(deque)
        self._calls: defaultdict[Hashable, list[EnteredCall]] = defaultdict(list)
        self._read(log)
        for call in index.calls.values():
            self._calls[_shelf_of(call)].append(call)
        self._unused = {shelf: OrderedDict.fromkeys(calls) for shelf, calls in self._calls.items()}
        self._states = {(call.key, call.state) for call in index.calls.values()}

    def _read(self, log: RunLog) -> None:
        model_calls, places = 0, {step: place for place, step in enumerate(log.answers)}
        for record in log.records:
            self.index.take(record)
            match record:
                case r.ModelCalled():
                    model_calls += 1
                case r.SteeringSent():
                    self.steering.append((model_calls, record.text))
                case r.TaskClosed(status="escalated", failure=Failure() as failure):
                    self._escalations[record.step] = failure
                case r.ValueNoted():
                    self._values[self._name_of(record.actor), record.site].append(record.value)
                case r.ValueKept():
                    self._values[self._name_of(record.actor), record.step].append(record.value)
                case r.Asked() if not self.index.is_inside_a_call(record.step):
                    wait = RecordedWait(log.answers.get(record.step), places.get(record.step, len(places)))
                    for key in self._keys_of(record):
                        self._waits[key].append(wait)

    def call_like(self, new: EnteredCall, call: SimulatedCall, works_outside: bool) -> tuple[EnteredCall | None, bool]:
        """The recorded call that asked the same, and whether it has been given before."""
        shelves = [_shelf_of(new), (new.kind, new.key, None)]
        # A step's inputs leave out the contract of its task, which is what a remote agent's steps send.
        sends_contract = works_outside or any(isinstance(each, Contract) for each in call.args)

        def asks_the_same(old: EnteredCall) -> bool:
            if new.kind != "step":
                return new.kind == "tool" or call.has_contract_of(old.task)
            is_for_the_same = (old.task.goal, old.sent_by) == (new.task.goal, new.sent_by)
            if sends_contract and not (is_for_the_same and call.has_contract_of(old.task)):
                return False
            if old.state != new.state and (new.key, new.state) in self._states:
                return False
            return call.has_inputs_of(old.begun)

        for shelf in shelves:
            unused = self._unused.get(shelf) or OrderedDict()
            if found := _most_alike(filter(asks_the_same, unused), new):
                del unused[found]
                return found, False
        used = (old for shelf in shelves for old in reversed(self._calls.get(shelf, ())))
        return _most_alike(filter(asks_the_same, used), new), True

    def escalation_of(self, call: EnteredCall) -> Failure | None:
        """A tool that escalates has no result of its own."""
        return self._escalations.get(call.task.step) if call.kind == "tool" else None

    def value_like(self, new: r.ValueNoted) -> Any:
        """What `ctx.record` kept, by the expression that gave it. One that has no `site` goes by its id."""
        kept = self._values.get((new.actor, new.site)) or self._values.get((new.actor, new.step))
        return kept.popleft() if kept else new.value

    def wait_like(self, asked: r.Asked) -> RecordedWait | None:
        for key in self._keys_of(asked):
            waits = self._waits.get(key)
            while waits:
                if not (wait := waits.popleft()).is_used:
                    wait.is_used = True
                    return wait
        return None

    def _keys_of(self, asked: r.Asked) -> list[Hashable]:
        question: Question = asked.question
        if question.tool is not None:
            return [(question.kind, self.index.tool_key(question.tool, question.arguments))]
        if not question.needs_person:
            return [(question.kind, question.signal or self._name_of(question.actor))]
        # Its code may have given a fingerprint, to say that the wording does not count.
        by_fingerprint = (
            [(self._name_of(question.actor), asked.fingerprint)] if isinstance(asked.fingerprint, bytes) else []
        )
        return [(question.kind, question.prompt, r.fingerprint_of(question.arguments)), *by_fingerprint]


def _shelf_of(call: EnteredCall) -> Hashable:
    """A fingerprint may be a test and not a digest. Such calls of one name share a shelf."""
    fingerprint = {"tool": None, "worker": call.task.fingerprint, "step": call.begun.fingerprint}[call.kind]
    return call.kind, call.key, fingerprint if isinstance(fingerprint, bytes) else None


def _most_alike(calls: Iterator[EnteredCall], new: EnteredCall) -> EnteredCall | None:
    """Equal calls may have given different results. The first few are searched for one made for the same contract."""

    def likeness(old: EnteredCall) -> tuple[bool, ...]:
        return old.task.goal == new.task.goal, old.begun.actor == new.begun.actor

    return max(islice(calls, _COMPARED), key=likeness, default=None)
