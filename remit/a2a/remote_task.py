"""What is known of a remote task, built up from what its agent sends."""

from typing import Any, Literal, TypedDict

from a2a.types import Artifact, Message, Part, Role, StreamResponse, Task, TaskState, TaskStatus

from remit import Media
from remit.a2a.wire import ASKING, ENDED, data_of, files_in, words_in, words_of

_BETWEEN_ARTIFACTS = "\n\n"


class TaskStanding(TypedDict):
    """How a task stood at the end of a step. It is journaled, so it is plain data."""

    state: Literal["working", "away", "overtaken", "refused", "asking", "completed", "failed"]
    """`away` says that the agent could not be reached. `overtaken` says that an answer was not sent, since its question
    was no longer open. `refused` says that the agent would not take it."""
    task: str
    context: str
    words: str
    """The question, or why it failed or refused."""
    stamp: str
    """Tells one status from a later one with the same words."""
    details: dict[str, Any]
    """What a Remit server adds: questions, caveats, background work and the reason for an escalation."""
    output: Any
    files: list[Media]


class RemoteTask:
    def __init__(self) -> None:
        self.id = self.context = ""
        self.status = TaskStatus()
        self._artifacts: dict[str, list[Part]] = {}
        self._last_said: list[Part] = []
        self._has_text = False

    @property
    def is_asking(self) -> bool:
        return self.status.state in ASKING

    @property
    def has_ended(self) -> bool:
        return self.status.state in ENDED

    @property
    def stamp(self) -> str:
        message_id, time = self.status.message.message_id, self.status.timestamp.ToNanoseconds()
        return f"{message_id}@{time}" if message_id or time else ""

    @property
    def text(self) -> str:
        """The chunks of an artifact run on from each other."""
        return _BETWEEN_ARTIFACTS.join(filter(None, map(_run_on, self._artifacts.values())))

    def take(self, event: StreamResponse) -> str | None:
        """Gives what the event adds to the end of `text`, or `None` if it may have changed in another way."""
        match event.WhichOneof("payload"):
            case "task":
                self.take_whole(event.task)
                return None
            case "message":
                self._take_reply(event.message)
            case "status_update":
                self.id, self.context = event.status_update.task_id, event.status_update.context_id
                self._take_status(event.status_update.status)
            case "artifact_update":
                self.id, self.context = event.artifact_update.task_id, event.artifact_update.context_id
                return self._take_artifact(event.artifact_update.artifact, event.artifact_update.append)
        return ""

    def take_whole(self, task: Task) -> None:
        self.id, self.context = task.id, task.context_id
        self._artifacts = {each.artifact_id: [*each.parts] for each in task.artifacts}
        self._has_text = bool(self.text)
        self._last_said = [*task.history[-1].parts] if task.history and task.history[-1].role == Role.ROLE_AGENT else []
        self._take_status(task.status)

    def _take_reply(self, message: Message) -> None:
        """An agent may answer with a message, and no task."""
        self.context = message.context_id or self.context
        self._take_status(TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=message))

    def _take_status(self, status: TaskStatus) -> None:
        self.status = status
        if status.message.parts or self.is_asking:
            self._last_said = [] if self.is_asking else [*status.message.parts]

    def _take_artifact(self, artifact: Artifact, append: bool) -> str | None:
        id, added, had_text = artifact.artifact_id, _run_on([*artifact.parts]), self._has_text
        self._has_text |= bool(added)
        if id not in self._artifacts:
            self._artifacts[id] = [*artifact.parts]
            return _BETWEEN_ARTIFACTS + added if added and had_text else added
        if not append:
            self._artifacts[id] = [*artifact.parts]
            return None
        parts = self._artifacts[id]
        runs_on = id == next(reversed(self._artifacts)) and any(map(words_of, parts))
        parts += artifact.parts
        return added if runs_on or not added else None

    def standing(self, is_remit: bool) -> TaskStanding:
        said, details, output, files = [*self.status.message.parts], {}, None, []
        if is_remit and said and said[-1].HasField("data"):
            details = data_of(said.pop())
        state: Literal["working", "asking", "completed", "failed"]
        state, words = "asking" if self.is_asking else "working", words_in(said)
        if self.status.state == TaskState.TASK_STATE_COMPLETED:
            made = [part for parts in self._artifacts.values() for part in parts]
            state, words, files = "completed", "", files_in([*made, *said])
            output = _value_in(made, self.text) if self.text or is_remit else _value_in(self._last_said, None)
        elif self.has_ended:
            how = TaskState.Name(self.status.state).removeprefix("TASK_STATE_").lower()
            state, words = "failed", f"the remote task ended as {how}{': ' if words else '.'}{words}"
        return TaskStanding(
            state=state,
            task=self.id,
            context=self.context,
            words=words,
            stamp=self.stamp,
            details=details,
            output=output,
            files=files,
        )


def _run_on(parts: list[Part]) -> str:
    return "".join(part.text if part.HasField("text") else _apart(words_of(part)) for part in parts)


def _apart(words: str) -> str:
    return words and f"\n{words}\n"


def _value_in(parts: list[Part], text: str | None) -> Any:
    """Data alone is given as data, and anything else as text."""
    worded = [part for part in parts if words_of(part)]
    if len(worded) == 1 and worded[0].HasField("data"):
        return data_of(worded[0])
    return words_in(parts) if text is None else text
