"""What a caller may say about a run, and the `Submission` that is stored for it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from remit.actors.core.definition import Definition
from remit.actors.models.base import Model, Settings
from remit.actors.models.pool import ModelPool
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.framing import as_text
from remit.protocol.messages import Media, Submission
from remit.protocol.options import check_options


class CommonRunOptions(TypedDict, total=False):
    """`model` and `settings` override those of every agent in the run.

    `principal` is stored with the run and given to the system's `deps` factory; `deps` themselves are never stored.
    """

    conversation: str | None
    run_id: str | None
    budget: Budget | None
    deps: Any
    principal: str | None
    history: Sequence[Mapping[str, str]]
    attachments: Sequence[Media]
    model: str | Model | None
    settings: Settings | None
    if_busy: Literal["queue", "reject", "interrupt"]


class RunOptions(CommonRunOptions, total=False):
    """`to` names the actor to start with. It stands apart, since the type of the output depends on it."""

    to: str | Definition | None


class SubmissionRules:
    """A system's defaults for its runs, and the checks on what callers give."""

    def __init__(
        self, root: Definition, definitions: Mapping[str, Definition], budget: Budget, makes_deps: bool
    ) -> None:
        self._root, self._definitions, self._budget, self._makes_deps = root, definitions, budget, makes_deps

    def submission_for(self, goal: Any, options: RunOptions, models: ModelPool) -> Submission:
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        check_options("run", RunOptions, given)
        if not isinstance(goal, str) and goal is not None:
            given["input"], goal = goal, as_text(goal)
        if not goal or goal.isspace():
            raise DefinitionError("the goal is empty. Say what the run should do.")
        for key in ("run_id", "conversation"):
            if key in given and not (0 < len(given[key]) <= 200 and given[key].isprintable()):
                raise DefinitionError(f"{key} must be 1 to 200 printable characters, not {given[key]!r:.80}.")
        to = given.pop("to", self._root)
        if (to := getattr(to, "name", to)) not in self._definitions:
            raise DefinitionError(f"no actor is named {to!r}. {suggest(str(to), self._definitions)}")
        if "model" in given:
            model = models.resolve(given["model"])
            if not isinstance(given["model"], str):
                given["model"] = models.name_to_record(model)
        if "settings" in given:
            given["settings"] = given["settings"].given()
        if given.pop("deps", None) is not None or self._makes_deps:
            given["has_deps"] = True
        budget = given.pop("budget").over(self._budget) if "budget" in given else self._budget
        return Submission.of({"run_id": os.urandom(8).hex(), "to": to, "goal": goal, "budget": budget} | given)
