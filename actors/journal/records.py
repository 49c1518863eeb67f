"""The facts that a log holds: one class for each kind.

A record is stored as its `kind` and then its fields in order. So a new field goes at the end, with a default, and any
other change needs a new format and a migration.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from remit.actors.journal.fingerprints import Fingerprint
from remit.protocol.budget import Budget
from remit.protocol.content import Block, text_of
from remit.protocol.messages import (
    Answer,
    Artifact,
    Citation,
    Failure,
    Media,
    Note,
    Outcome,
    Question,
    Status,
    Submission,
    Transfer,
)

ROOT = "0"
"""The id of a run's first task. Every other step's id is a path below it, such as `0.2.1`."""

# The sorts of step. A replay must ask for the same sort at the same id. The words appear in its errors.
CONTRACT = "a contract"
MODEL_CALL = "a model call"
HOSTED = "what a provider did in a model call"
EFFECT = "a call of a tool or step"
QUESTION = "a question"
VALUE = "a recorded value"
ARTIFACT = "an artifact"
CAVEAT = "a caveat"
BRANCHES = "a group of branches"
FINISHING_ORDER = "a branch's place in a race"
OWNER = "a change of owner"
STEERING = "steering"

KINDS: dict[str, type[Record]] = {}
R = TypeVar("R", bound="Record")

Try = tuple[int, float, str]
"""The seq, time and model of a `model_started` event."""
Sent = tuple[Sequence[Try], Sequence[int]]
"""A call's tries, and how the text of the last went out: seqs that others took, then a length, and so on by turns."""
Part = tuple[Any, ...] | int
"""A value the first time that a log has it. From then on its number, counted over all parts in the log."""
Changes = Literal["yes", "no", ""]
"""Whether an effect changes the world each time that it is entered. It is empty if its code does not say."""
Prompt = tuple[Any, ...] | Literal[True]
"""What a model call is sent: `(after, offer, entries)`, and a checksum of the turns if the call before was replayed.

`after` is an earlier call's id, or the key and length of a history that the conversation has saved, or `None`. `offer`
is a `Part` with the system prompt and the compressed tools. `entries` are what the transcript has gained since `after`:
just a text if that is its only turn, and `None` once they have been erased.

`True` stands for all that the task's last call was sent, then its reply and the results of its tools.
"""


@dataclass_transform()
class _Fields:
    """For checkers, which then know the fields that every kind begins with."""

    __slots__ = ()


class Record(_Fields):
    """One fact about the step whose id is `step`."""

    __slots__ = ("actor", "step", "time")

    kind: ClassVar[str]
    sort: ClassVar[str | None] = None
    """The sort of step that it belongs to, if a replay needs it."""
    from_outside: ClassVar[bool] = False
    """Whether someone other than the run's handlers wrote it, perhaps while the run was parked."""
    values_of: ClassVar[Callable[[Record], tuple[Any, ...]]]
    _defaults: ClassVar[dict[str, Any]]

    step: str
    actor: str
    time: float

    def __init__(self, *fields: Any, **named: Any) -> None:
        """A kind gets its own `__init__` when it is first used. Making them all would add 4 ms to every start."""
        kind: Any = type(self)
        kind.__init__ = _init_for(("step", "actor", "time", *kind.__slots__), kind._defaults)
        kind.__init__(self, *fields, **named)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.values() == other.values()

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.values()!r}"

    def values(self) -> tuple[Any, ...]:
        return type(self).values_of(self)

    def is_same_as(self, other: Record) -> bool:
        """Whether both are readings of one stored record. Their values need not be comparable."""
        return (self.kind, self.step, self.time) == (other.kind, other.step, other.time)


def _init_for(fields: Sequence[str], defaults: dict[str, Any]) -> Any:
    """What `dataclass` would make, in a fifth of the time. That cannot add one to a class that has slots already."""
    parameters = ", ".join(f"{name}={name}" if name in defaults else name for name in fields)
    made = dict(defaults)
    exec(f"def __init__(self, {parameters}): " + "; ".join(f"self.{name} = {name}" for name in fields), made)
    return made["__init__"]


@dataclass_transform()
def record(kind: str, sort: str | None = None, *, from_outside: bool = False) -> Callable[[type[R]], type[R]]:
    """Declare a kind of record. Its fields become slots, since a run keeps all of its records."""

    def declare(declared: type[R]) -> type[R]:
        fields = tuple(declared.__annotations__)
        body = {name: value for name, value in vars(declared).items() if name not in ("__dict__", "__weakref__")}
        body["_defaults"] = {name: body.pop(name) for name in fields if name in body}
        cls: Any = type(declared.__name__, (Record,), body | {"__slots__": fields})
        cls.kind, cls.sort, cls.from_outside = kind, sort, from_outside
        cls.values_of = attrgetter("step", "actor", "time", *fields)
        KINDS[kind] = cls
        return cls  # type: ignore[no-any-return]

    return declare


# The run as a whole.


@record("submitted", from_outside=True)
class Submitted(Record):
    """The first record of a run. `shape` says which of its actors were pinned then, compressed."""

    submission: Submission
    shape: bytes


@record("resumed")
class Resumed(Record):
    """The handlers were started again from the top."""


@record("parked")
class Parked(Record):
    """The run waits for its open questions, or for `behind`: those of an earlier run in its conversation."""

    behind: list[Question]


@record("ended")
class Ended(Record):
    """The last record of a run, unless it is retried. The outcome leaves out the artifacts, which have records."""

    outcome: Outcome


@record("retry", from_outside=True)
class RetryAsked(Record):
    """Someone has asked for a failed run to go on. `key` is that of the request."""

    key: bytes


@record("retried", from_outside=True)
class Retried(Record):
    """The run goes on. The records before this one that have a kind and step in `void` no longer count."""

    void: list[tuple[str, str]]


@record("steer", from_outside=True)
class SteeringSent(Record):
    """A message for the run's owner. `key` is that of the request, here and in an answer and a signal."""

    text: str
    key: bytes = b""


@record("signal", from_outside=True)
class SignalSent(Record):
    """It answers the oldest open wait for its name, or else is kept for the next."""

    name: str
    data: Any
    key: bytes


@record("kept warm")
class KeptWarm(Record):
    """The run is about to park inside an effect, which only this node can go on with."""

    node: str


@record("blank")
class Blank(Record):
    """It only takes a place in the log, since seqs are counted from places."""


@record("heard", STEERING)
class SteeringHeard(Record):
    """How many steering messages an agent had been given before a model call."""

    count: int


# Contracts.


@record("opened", CONTRACT)
class TaskOpened(Record):
    """A contract was sent. Only the start of its goal is kept."""

    fingerprint: Fingerprint | None
    parent_id: str | None
    sender: str
    goal: str
    acceptance: list[str]


@record("stopped", CONTRACT, from_outside=True)
class TaskStopped(Record):
    """A task was cancelled or timed out. It comes before its children's ends, so that a crash cannot hide why."""

    status: Status
    failure: Failure


@record("finished", CONTRACT)
class TaskClosed(Record):
    """A task and all below it have ended. If it completed, `output_fields` are those of its output's type.

    `released` is the speaker and the text of an output that hooks had held back from the stream.
    """

    status: Status
    failure: Failure | None
    output_fields: list[str] | None = None
    released: tuple[str, str] | None = None
    numbered: int = 0
    """As in `StepRaised`, if it did not complete."""


@record("owner", OWNER)
class OwnerSet(Record):
    """A group of peers has a new owner. `owns_run` is false in a group that was delegated to."""

    owner: str
    transfer: Transfer | None
    owns_run: bool
    depth: int


# Model calls.


@record("called", MODEL_CALL)
class ModelCalled(Record):
    """A call is about to start. Budgets are charged these tokens and dollars for it until its end is recorded."""

    tokens: int
    cost: float
    prompt: Prompt | None = None


@record("changed")
class PromptChanged(Record):
    """A hook, or media that was left out, changed the turns of the call that was just recorded.

    Each of `pieces` is a list with the start and end of some of those turns, or a `Part` with the JSON of another.
    """

    pieces: list[Any]


@record("refused", MODEL_CALL)
class ModelFailed(Record):
    """A call ended without a reply, having used this much."""

    tokens: int
    cost: float
    tries: Sequence[Try] = ()


@record("fell back", MODEL_CALL)
class FellBack(Record):
    """A call has given `model` up, and goes to the model `to`."""

    model: str
    to: str
    error: str


@record("model", MODEL_CALL)
class ModelReplied(Record):
    """The fields of a `Reply`, and more.

    `offer` is a checksum of the system prompt and tools. `lowered_by` is the task whose budget lowered `max_tokens`.
    If it `is_quiet`, its text is never given as deltas, and if it `is_held` by an output guard, in no event.
    `sent` is `None` if nobody watched the call.
    """

    content: list[Block]
    stop_reason: str
    model: str
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None
    detail: str
    provider: str
    response_id: str
    context_tokens: int | None
    container: Block | None
    seconds: float
    offer: int
    lowered_by: str
    is_quiet: bool = False
    sent: Sent | None = None
    is_held: bool = False

    @property
    def text(self) -> str:
        """The text blocks of `content`, joined."""
        return text_of(self.content)


@record("relayed", MODEL_CALL)
class TextRelayed(Record):
    """Text that `source` wrote outside the system. Readers get it like a model's, but no call is counted."""

    text: str
    source: str
    seconds: float
    sent: Sent | None


@record("given", MODEL_CALL)
class BudgetGiven(Record):
    """This much was taken out of the budgets above it, for the spawned run `run_id`."""

    budget: Budget
    run_id: str


@record("billed", MODEL_CALL)
class ModelBilled(Record):
    """What was paid for and is in no recorded reply: a try that broke off, or a reply that its hooks still hold.

    When such a reply is recorded after all, a second bill with negative amounts takes the first back.
    """

    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None


@record("hosted", HOSTED)
class HostedCalled(Record):
    """The provider called a tool of its own."""

    name: str
    arguments: dict[str, Any]
    call_id: str


@record("hosted result", HOSTED)
class HostedReturned(Record):
    """The start of that call's result. The reply has all of it."""

    name: str
    text: str
    is_error: bool
    call_id: str


@record("cited", HOSTED)
class SourcesCited(Record):
    """The citations of one reply."""

    citations: list[Citation]


# Effects: tool calls, workers and `ctx.step`.


@record("intent", EFFECT)
class EffectBegun(Record):
    """An effect is about to be entered. Only a tool call has `arguments`. `attempt` counts from 1.

    It is 0 for a tool that is replayed, and so has no effect of its own.
    """

    fingerprint: Fingerprint | None
    name: str
    arguments: dict[str, Any] | None
    attempt: int
    call_id: str = ""
    changes: Changes = ""


@record("paused", EFFECT)
class EffectPaused(Record):
    """Nothing of the effect is under way, so it may be entered again without a person's word."""


@record("contradicted", EFFECT)
class EffectContradicted(Record):
    """It was entered again, and was stopped since today's code contradicts a step inside it. A person decides."""

    how: str


@record("tool", EFFECT)
class ToolReturned(Record):
    """A tool's name, and the fields of its `ToolResult`."""

    name: str
    text: str
    is_error: bool
    media: list[Media]
    unknown: bool
    call_id: str = ""


@record("result", EFFECT)
class StepReturned(Record):
    """What a step or worker gave."""

    value: Any


@record("fault", EFFECT)
class StepRaised(Record):
    """Why a step or worker gave nothing.

    Its scope had `numbered` this many steps by then. None of them is a reaction to the failure, even if it began later.
    """

    failure: Failure
    numbered: int = 0


@record("abandoned", EFFECT)
class StepAbandoned(Record):
    """The handler itself cancelled a step, as `asyncio.timeout` does, and went on without its result."""


# Questions.


@record("question", QUESTION)
class Asked(Record):
    """A person was asked. The question is open until it is answered or dropped."""

    fingerprint: Fingerprint | None
    question: Question


@record("answer", QUESTION, from_outside=True)
class AnswerGiven(Record):
    """A person answered."""

    answer: Answer
    key: bytes = b""


@record("returned", QUESTION, from_outside=True)
class AnswerReturned(Record):
    """The answer was stored before any code had been tried on it, and the code refused it. The question is open."""

    question: Question


@record("unasked", QUESTION)
class QuestionDropped(Record):
    """The branch that asked was cancelled, so nothing waits for an answer."""


# Branches.


@record("order", FINISHING_ORDER)
class BranchTaken(Record):
    """Which branch of a group was taken next."""

    index: int


@record("cancelled", BRANCHES)
class BranchesCancelled(Record):
    """Which branches were still running when their group was left."""

    indexes: list[int]


# What handlers keep.


@record("value", VALUE)
class ValueKept(Record):
    """Something that was taken from the world, such as the time."""

    value: Any


@record("noted", VALUE)
class ValueNoted(Record):
    """What `ctx.record` was given without a key. `site` is a checksum of the expression that gave it."""

    value: Any
    site: int


@record("artifact", ARTIFACT)
class ArtifactKept(Record):
    """A product of work."""

    artifact: Artifact
    is_evidence: bool


@record("caveat", CAVEAT)
class CaveatNoted(Record):
    """A way in which the result is less than was asked for."""

    text: str


# A conversation's log. The `step` of these records is a run's id.


@record("queued")
class TurnQueued(Record):
    """A message has its place in the conversation. `title` is the start of it.

    The rest is from its `Submission`, so that it outlasts the run's log. Format 1 had none of that: `goal` is `None`.
    """

    title: str
    goal: str | None = None
    principal: str | None = None
    history: list[dict[str, str]] | None = None
    compact: bool = False
    report: list[Note] | None = None
    """How a spawned run ended, if this turn is there to tell that."""
    doubts: list[Any] | None = None
    """What such a turn brings of tool calls that may have taken effect."""


@record("turn")
class TurnEnded(Record):
    """What a run added to each history, and its outcome without artifacts. A run that was deleted has no outcome."""

    added: dict[str, list[Any]]
    outcome: Outcome | None


# These are given to readers, and never stored.


@record("calling")
class ModelTried(Record):
    """A model is being called, or called again after an error."""

    model: str


@record("retrying")
class ModelAwaited(Record):
    """A call waits about this long to be tried again."""

    model: str
    error: str
    seconds: float


@record("delta")
class TextStreamed(Record):
    """A piece of a model's reply."""

    text: str


@record("thinking")
class ThinkingStreamed(Record):
    """A piece of a model's reasoning."""

    text: str


@record("arguments")
class ArgumentsStreamed(Record):
    """A piece of the JSON of a tool call's arguments."""

    call_id: str
    tool: str
    text: str


@record("partial")
class OutputGrew(Record):
    """All the text so far of a reply that is to be JSON."""

    text: str


@record("progress")
class ProgressMade(Record):
    """What `ctx.progress` reported."""

    message: str
    fraction: float | None


@record("dropped")
class RecordsDropped(Record):
    """Stands for records that a slow reader missed, or that a journal in memory has let go."""

    count: int


@record("unreadable", from_outside=True)
class Unreadable(Record):
    """The record before this one holds an object that no longer fits its class, and has its bare fields instead."""

    problem: str


TRANSIENT = (
    ModelTried,
    ModelAwaited,
    TextStreamed,
    ThinkingStreamed,
    ArgumentsStreamed,
    OutputGrew,
    ProgressMade,
    RecordsDropped,
)
