"""What earlier attempts recorded, indexed for a replay."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from remit.actors.journal import records as r
from remit.actors.journal.ids import APPROVAL, is_key, paths_above
from remit.actors.journal.records import Record


class RecordedStep(Protocol):
    id: str
    sort: str
    actor: str

    records: Any


S = TypeVar("S", bound=RecordedStep)


class Past(Generic[S]):
    """`new_step(sort, id, actor, first record)` makes each step. All that is `_under` is listed for each path above."""

    def __init__(self, records: Iterable[Record], new_step: Callable[[str, str, str, Record | None], S]) -> None:
        self._new_step = new_step
        self.steps: dict[str, S] = {}
        self.unvisited: set[str] = set()
        """The numbered steps and questions that the replay has not asked for yet."""
        self.highest_number: dict[str, int] = {}
        """How far the numbering went in each scope."""
        self.keyed_questions_before: dict[str, list[r.Asked]] = {}
        """By the id of the numbered step that would come next in their scope."""
        self.number_before: dict[str, int] = {}
        """For each keyed question, how far the numbering had gone in its scope."""
        self.model_records_under: defaultdict[str, list[Record]] = defaultdict(list)
        self.questions_under: dict[str, list[r.Asked]] = {}
        self.unfinished_under: dict[str, list[S]] = {}
        """The contracts that were opened and not closed, oldest first. The empty path has all of them."""
        self.with_parts: set[str] = set()
        """The steps that have one just under them that is not numbered."""
        self.hooked: set[str] = set()
        """The steps whose hooks recorded anything."""
        self.noted_by: dict[tuple[str, int], str] = {}
        """For a scope and a call of `ctx.record` in its code, a step that the call recorded."""
        self.contracts_of: dict[str, list[S]] = {}
        """By the task whose handler sent them."""
        self.taken: set[str] = set()
        """The paths of the branches that were taken from their groups."""
        self._unfinished: dict[str, S] = {}
        for record in records:
            if (sort := record.sort) is not None:
                self._take(record, sort)
        for id, step in self._unfinished.items():
            for path in [*paths_above(_parent_of(id)), ""]:
                self.unfinished_under.setdefault(path, []).append(step)

    def _take(self, record: Record, sort: str) -> None:
        id = record.step
        step = self.steps.get(id)
        if step is None or not step.records:
            step = self.steps[id] = self._new_step(sort, id, record.actor, record)
            if self._note_number(step) or sort == r.QUESTION:
                self.unvisited.add(id)
            if ".g." in id:
                self.hooked.update(path.removesuffix(".g") for path in paths_above(id) if path.endswith(".g"))
        step.records.append(record)
        if sort == r.MODEL_CALL:
            path = id
            while path := path.rpartition(".")[0]:
                self.model_records_under[path].append(record)
        elif sort != r.EFFECT:
            self._note(record, step)

    def _note(self, record: Record, step: S) -> None:
        id = record.step
        if type(record) is r.Asked:
            self._note_question(record)
        elif type(record) is r.ValueNoted:
            self.noted_by[_parent_of(id), record.site] = id
        elif type(record) is r.TaskOpened:
            self._unfinished[id] = step
            if (parent := record.parent_id) and id.removeprefix(parent).replace(".", "").isdigit():
                self.contracts_of.setdefault(parent, []).append(step)
        elif type(record) is r.BranchTaken:
            self.taken.add(f"{_parent_of(id)}.{record.index + 1}")
        elif type(record) is r.TaskClosed:
            self._unfinished.pop(id, None)

    def _note_question(self, asked: r.Asked) -> None:
        parent, _, last = asked.step.rpartition(".")
        for path in paths_above(parent):
            self.questions_under.setdefault(path, []).append(asked)
        if is_key(last):
            number = self.number_before[asked.step] = self.highest_number.get(parent, 0)
            self.keyed_questions_before.setdefault(f"{parent}.{number + 1}", []).append(asked)

    def _note_number(self, step: S) -> bool:
        """Note how far the numbering went in each scope above the step. Says whether the step itself is numbered."""
        parent, _, last = step.id.rpartition(".")
        is_numbered = last.isdigit()
        if parent and parent not in self.steps:
            # Branches have no record of their own, and nor has a tool call that still waits for approval.
            sort = r.BRANCHES if is_numbered or step.sort == r.FINISHING_ORDER else None
            if sort is None and step.sort == r.QUESTION and step.id.endswith(APPROVAL):
                sort = r.EFFECT
            if sort is not None:
                self.steps[parent] = self._new_step(sort, parent, step.actor, None)
                self._note_number(self.steps[parent])
        if not is_numbered:
            self.with_parts.add(parent)
        elif parent and (number := int(last)) > self.highest_number.get(parent, 0):
            self.highest_number[parent] = number
        return is_numbered

    def was_given_up(self, id: str) -> bool:
        """Whether the step lies under a task that did not complete, or a branch that was cancelled."""
        for path in paths_above(_parent_of(id)):
            group, _, number = path.rpartition(".")
            is_retry = id.startswith(f"{path}.r") and id[len(path) + 2 :].partition(".")[0].isdigit()
            for record in () if is_retry else self._records_of(path):
                if isinstance(record, r.TaskStopped | r.TaskClosed) and record.status != "completed":
                    return True
            for record in self._records_of(group) if number.isdigit() else ():
                if isinstance(record, r.BranchesCancelled) and int(number) - 1 in record.indexes:
                    return True
        return False

    def _records_of(self, id: str) -> Iterable[Record]:
        return self.steps[id].records if id in self.steps else ()


def _parent_of(id: str) -> str:
    return id.rpartition(".")[0]
