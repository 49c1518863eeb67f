"""What a run reports while it works: one closed union, told apart by `kind`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from remit.protocol.base import Message
from remit.protocol.budget import Usage
from remit.protocol.messages import Answer, ArtifactRef, Outcome, Question, Status, Transfer


class BaseEvent(Message):
    """`task_id` is a path in the task tree, such as `0.2.1`; for a model or tool call it is the call's own path.

    `seq` grows through a run's events, by uneven steps. Give it to `System.watch` to go on after this event.
    """

    run_id: str
    seq: int = 0
    task_id: str
    actor: str
    time: float


class RunStarted(BaseEvent):
    """The first event of a run."""

    kind: Literal["run_started"] = "run_started"
    goal: str
    conversation: str | None = None


class TaskStarted(BaseEvent):
    """`goal` is cut to its first 2,000 characters."""

    kind: Literal["task_started"] = "task_started"
    parent_id: str | None
    sender: str
    goal: str
    acceptance: tuple[str, ...] = ()


class TaskFinished(BaseEvent):
    """A task and all below it have ended."""

    kind: Literal["task_finished"] = "task_finished"
    status: Status
    error: str | None = None


class OwnerChanged(BaseEvent):
    """`owns_run` is false inside a group that was delegated to: it owns its contract only."""

    kind: Literal["owner_changed"] = "owner_changed"
    owner: str
    transfer: Transfer | None
    owns_run: bool


class ModelStarted(BaseEvent):
    """Sent again when a call is retried, or its text is replaced: drop all that the call has streamed so far."""

    kind: Literal["model_started"] = "model_started"
    model: str


class ModelRetrying(BaseEvent):
    """A call has met `error`, and waits about this many `seconds` to be tried again."""

    kind: Literal["model_retrying"] = "model_retrying"
    model: str
    error: str
    seconds: float


class ModelFellBack(BaseEvent):
    """A call has given `model` up, and goes to its fallback `to`."""

    kind: Literal["model_fell_back"] = "model_fell_back"
    model: str
    to: str
    error: str


class TextDelta(BaseEvent):
    """A piece of a model's reply."""

    kind: Literal["text_delta"] = "text_delta"
    text: str


class ThinkingDelta(BaseEvent):
    """A piece of a model's reasoning."""

    kind: Literal["thinking_delta"] = "thinking_delta"
    text: str


class ArgumentsDelta(BaseEvent):
    """A piece of the JSON of a tool call's arguments. `task_id` is that of the model call that writes them."""

    kind: Literal["arguments_delta"] = "arguments_delta"
    call_id: str
    tool: str
    text: str


class PartialOutput(BaseEvent):
    """A typed output so far, as plain data that has not been validated. Each takes the place of the one before."""

    kind: Literal["partial_output"] = "partial_output"
    value: Any


class ModelFinished(BaseEvent):
    """A model has replied. `text` is all its text, or empty if an output guard holds that back."""

    kind: Literal["model_finished"] = "model_finished"
    model: str
    text: str
    stop_reason: str
    seconds: float
    usage: Usage


class ToolStarted(BaseEvent):
    """`call_id` is the model's id for the call. A `hosted` one ran at the provider, and is told of after the reply."""

    kind: Literal["tool_started"] = "tool_started"
    tool: str
    arguments: dict[str, Any]
    call_id: str = ""
    hosted: bool = False


class ToolFinished(BaseEvent):
    """A call that was refused, such as one to an unknown tool, finishes without having started."""

    kind: Literal["tool_finished"] = "tool_finished"
    tool: str
    text: str
    is_error: bool
    call_id: str = ""
    hosted: bool = False


class Progress(BaseEvent):
    """What `ctx.progress` reported."""

    kind: Literal["progress"] = "progress"
    message: str
    fraction: float | None = None


class ArtifactPublished(BaseEvent):
    """A task has kept a product of its work."""

    kind: Literal["artifact_published"] = "artifact_published"
    artifact: ArtifactRef


class CaveatAdded(BaseEvent):
    """A way in which the result is less than was asked for."""

    kind: Literal["caveat_added"] = "caveat_added"
    text: str


class QuestionAsked(BaseEvent):
    """The run has begun to wait for a person, a timer or a signal."""

    kind: Literal["question_asked"] = "question_asked"
    question: Question


class QuestionAnswered(BaseEvent):
    """The question whose step is `task_id` has its answer."""

    kind: Literal["question_answered"] = "question_answered"
    answer: Answer


class Steered(BaseEvent):
    """A message was sent to the run's owner while it worked."""

    kind: Literal["steered"] = "steered"
    text: str


class Signalled(BaseEvent):
    """A signal was sent to the run."""

    kind: Literal["signalled"] = "signalled"
    name: str
    data: Any = None


class EventsDropped(BaseEvent):
    """The reader missed best-effort events, or a journal in memory let an old run's steps go: `count` at the most."""

    kind: Literal["events_dropped"] = "events_dropped"
    count: int


class RunRetried(BaseEvent):
    """The run had failed, and goes on. So do the `tasks` with these ids, each of which will finish again."""

    kind: Literal["run_retried"] = "run_retried"
    tasks: tuple[str, ...] = ()


class RunFinished(BaseEvent):
    """The last event of a stream. The outcome may be `waiting`."""

    kind: Literal["run_finished"] = "run_finished"
    outcome: Outcome


Event = Annotated[
    RunStarted
    | TaskStarted
    | TaskFinished
    | OwnerChanged
    | ModelStarted
    | ModelRetrying
    | ModelFellBack
    | TextDelta
    | ThinkingDelta
    | ArgumentsDelta
    | PartialOutput
    | ModelFinished
    | ToolStarted
    | ToolFinished
    | Progress
    | ArtifactPublished
    | CaveatAdded
    | QuestionAsked
    | QuestionAnswered
    | Steered
    | Signalled
    | EventsDropped
    | RunRetried
    | RunFinished,
    Field(discriminator="kind"),
]
"""Any of the events that `run.events()` gives. Its `kind` says which."""
