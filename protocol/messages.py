"""Contracts, outcomes and what travels with them."""

from typing import Any, Generic, Literal, Self, cast

from pydantic import ConfigDict, Field

from remit.protocol.base import Message
from remit.protocol.budget import Budget, Usage
from remit.protocol.errors import DefinitionError
from remit.protocol.generics import Out
from remit.protocol.roles import EVERYTHING, Grant

Status = Literal["completed", "failed", "escalated", "waiting", "cancelled"]
"""That of an outcome. Only `waiting` is not final."""


class Note(Message):
    """A piece of context and who said it. A role's `receives` is matched against `kind`."""

    source: str
    text: str
    kind: str = "message"


class Media(Message):
    """An image, a PDF or another file, in a goal or a tool result."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    media_type: str
    data: bytes = Field(repr=False)
    name: str = ""


class ArtifactRef(Message):
    """What travels in place of an artifact: enough to decide whether to open it."""

    id: str
    kind: str
    author: str
    summary: str = ""


class Artifact(ArtifactRef):
    """A product of work, passed by reference and read on demand."""

    content: Any = None

    @property
    def ref(self) -> ArtifactRef:
        """The artifact without its content."""
        return ArtifactRef.assembled({"id": self.id, "kind": self.kind, "author": self.author, "summary": self.summary})


class Citation(Message):
    """A source that a model gave for `claim`, a piece of its own text. `quote` is the source's words, if known."""

    url: str = ""
    title: str = ""
    quote: str = ""
    claim: str = ""


class Contract(Message):
    """One piece of work and its limits. `input` is the goal as a value, when it was not given as text."""

    run_id: str
    task_id: str
    parent_id: str | None = None
    sender: str
    receiver: str
    goal: str
    input: Any = None
    context: tuple[Note, ...] = ()
    attachments: tuple[Media, ...] = ()
    artifacts: tuple[ArtifactRef, ...] = ()
    output_schema: dict[str, Any] | None = None
    acceptance: tuple[str, ...] = ()
    grant: Grant = EVERYTHING
    budget: Budget | None = None
    deadline: float | None = None

    def as_prompt(self) -> str:
        """The message that an agent would be sent: the goal, with its notes, artifacts and criteria in frames."""
        from remit.protocol.framing import prompt

        return prompt(self)


class Carried(Message):
    """The parts of a `Contract` that its sender gives, checked before the contract is put together."""

    model_config = ConfigDict(title="Contract")

    context: tuple[Note, ...] = ()
    attachments: tuple[Media, ...] = ()
    artifacts: tuple[ArtifactRef, ...] = ()
    acceptance: tuple[str, ...] = ()


class Handoff(Message):
    """Returned by a peer to pass ownership on. `context` is what the sender chooses to tell the target.

    `input` is the payload that its edge asks for.
    """

    target: str
    reason: str = ""
    context: tuple[Note, ...] = ()
    input: Any = None

    def __init__(self, target: str, reason: str = "", **fields: Any) -> None:
        super().__init__(**fields | {"target": target, "reason": reason})


class Transfer(Message):
    """One change of owner. Only a `handoff` adds depth; the other two are the supervisor's moves."""

    source: str
    target: str
    reason: str = ""
    move: Literal["handoff", "return", "proposal"] = "handoff"
    depth: int = 0
    input: Any = None


class Verdict(Message):
    """A reviewer's request to pass or reject. A gate decides."""

    verdict: Literal["pass", "fail", "escalate"]
    failed_criteria: tuple[str, ...] = ()
    evidence_refs: tuple[str, ...] = ()
    confidence: float = Field(default=1.0, ge=0, le=1)
    feedback: str = ""


def run_in(question_id: str) -> str:
    """Empty if that is not the id of a question."""
    return question_id.rpartition(":")[0]


def step_in(question_id: str) -> str:
    """An id is that of the run, a colon and the step. If it is for a person, `=` and a mark of its content follow."""
    return question_id.rpartition(":")[2].partition("=")[0]


class Question(Message):
    """Something that a run needs from a person. Give `id` to `System.answer`.

    For a tool's approval, `parameters` is the JSON schema that says what its `arguments` mean. At the time
    `expires`, in seconds since the epoch, it is denied. `call_id` is the model's id for the tool call.

    A `timer` and a `signal` need no person. The first ends at `expires`, and the second when `signal` is sent.
    """

    id: str
    kind: Literal["approval", "question", "review", "unknown_effect", "timer", "signal"]
    actor: str
    prompt: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    answer_schema: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = Field(default=None, repr=False)
    expires: float | None = None
    signal: str | None = None
    call_id: str | None = None

    @property
    def needs_person(self) -> bool:
        """False if the run only waits for a timer or a signal."""
        return self.kind not in ("timer", "signal")

    @property
    def takes_edits(self) -> bool:
        """Whether an answer may have `arguments` in place of its own."""
        return self.kind == "approval" and (self.tool is not None or self.parameters is not None)

    @property
    def run_id(self) -> str:
        """The id of the run that asks."""
        return run_in(self.id)

    @property
    def step(self) -> str:
        return step_in(self.id)

    def check(self, answer: "Answer") -> None:
        """Raise `DefinitionError` if this kind of question takes no such answer. Only the run checks `arguments`."""
        if self.kind in ("approval", "review") and answer.approve is None:
            raise DefinitionError(f"{self.id} needs approve=True or approve=False.")
        if self.kind == "question" and answer.text is None and answer.approve is not False:
            raise DefinitionError(f"{self.id} needs text=, or approve=False to decline.")
        says_one_thing = answer.approve is False or bool(answer.approve) == (answer.text is None)
        if self.kind == "unknown_effect" and not says_one_thing:
            raise DefinitionError(
                f"{self.id} needs one of: approve=True to run it again, text= as its result, approve=False."
            )


class Answer(Message):
    """A person's reply to a `Question`. `by` says who gave it. `arguments` replace those of an approved call."""

    approve: bool | None = None
    text: str | None = None
    by: str | None = None
    arguments: dict[str, Any] | None = None
    data: Any = None
    """What came with a signal."""
    key: str | None = None
    """The sender's own name for it. A run takes one answer under each key."""
    on_behalf_of: str | None = None
    """Whom the one who answered claims to speak for. Nothing has checked it."""

    def __bool__(self) -> bool:
        """A denial is false, so that `if await ctx.ask(...)` does not go on after one."""
        return self.approve is not False


class Failure(Message):
    """Why a task did not complete, and where. `kind` is an exception's class name or a word such as `budget`.

    If a budget ran out, `budget_of` is the id of the task that it was given to. `partial` is the text of a reply that
    was cut off.
    """

    kind: str
    message: str
    task_id: str = ""
    path: str = ""
    budget_of: str = ""
    traceback: str = Field(default="", repr=False)
    partial: str = Field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.path} (task {self.task_id}): {self.message}" if self.path else self.message


class Outcome(Message, Generic[Out]):
    """How a contract or a run ended. `error` is one line; `failure` has the rest.

    `output` is `None` unless the outcome is `ok`. `citations` are those of every reply under the contract.
    """

    status: Status
    output: Out = cast(Any, None)
    error: str | None = None
    failure: Failure | None = None
    caveats: tuple[str, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    evidence_refs: tuple[str, ...] = ()
    waiting: tuple[Question, ...] = ()
    usage: Usage = Field(default_factory=Usage)
    run_id: str = ""
    task_id: str = ""
    actor: str = ""
    current_owner: str | None = None
    final_owner: str | None = None
    handoff_depth: int = 0
    handoffs: tuple[Transfer, ...] = ()
    principal: str | None = None
    citations: tuple[Citation, ...] = ()

    def __class_getitem__(cls, output: Any) -> type[Self]:
        """The parameter is only for checkers. Pydantic would make a subclass, which the codec does not know."""
        return cls

    @property
    def ok(self) -> bool:
        """Whether the status is `completed`."""
        return self.status == "completed"

    @property
    def partial(self) -> str:
        """What the model had written, if the contract ended because a reply was cut off."""
        return self.failure.partial if self.failure else ""


class Origin(Message):
    """Where a spawned run comes from. Its outcome goes to the actor `to`, as a turn of `conversation`.

    That turn has the `budget` of the message from which the work came. `hooked` names the definitions whose hooks bound
    the spawning task. With `tool`, the run is one call of that tool.
    """

    run_id: str
    conversation: str | None
    to: str
    budget: Budget
    grant: Grant
    hooked: tuple[str, ...] = ()
    tool: str | None = None


class Submission(Message):
    """A request for a run: all that is needed to start it again, in this process or another."""

    run_id: str
    to: str
    goal: str
    input: Any = None
    attachments: tuple[Media, ...] = ()
    conversation: str | None = None
    if_busy: Literal["queue", "reject", "interrupt"] = "queue"
    budget: Budget
    model: str | None = None
    settings: dict[str, Any] | None = None
    principal: str | None = None
    history: tuple[dict[str, str], ...] = ()
    """Plain messages, each a `role` and a `content`, with which its conversation begins."""
    returns: dict[str, Any] | None = None
    """The JSON schema that the caller asks its output to fit."""
    has_deps: bool = False
    compact: bool = False
    at: float | None = None
    """When it is to start, in seconds since the epoch. It joins its conversation only then."""
    doubts: tuple[Any, ...] = ()
    """For a spawned run or its report: what the run before it knew of tool calls that may have taken effect."""
    context: tuple[Note, ...] = ()
    origin: Origin | None = None
    to_give: Budget | None = None
    """For work in a conversation that no message began: the calls, tokens and money out of which it may spawn more."""
    trace: dict[str, str] | None = None
    """The sender's trace context, for a worker."""
    extras: dict[str, Any] | None = None
    """What a plug-in stores with the run, under a name of its own."""

    @property
    def reports_to(self) -> str | None:
        """The conversation that hears how it ends, and under which it is listed."""
        return self.conversation if self.origin is None else self.origin.conversation

    @property
    def is_report(self) -> bool:
        """Whether it is the turn that tells a conversation how a spawned run ended. Only that has a `context`."""
        return bool(self.context)
