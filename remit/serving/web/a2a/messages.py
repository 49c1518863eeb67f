"""What a caller's message does: it starts a run, or answers one. The same message again does nothing."""

import re
from typing import Any, TypeVar

from a2a.types import Message, Role
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError, UnsupportedOperationError
from google.protobuf.json_format import MessageToDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from remit import AlreadyAnswered, Answer, Budget, Question, Run
from remit.a2a.wire import EXTENSION, LONGEST_NAME, data_of, files_in, value_in, words_in
from remit.serving.web.a2a.tasks import RunAsTask, awaited, digest, run_id_for
from remit.serving.web.visits import Visit

Shape = TypeVar("Shape", bound=BaseModel)
_VERDICT = re.compile(r"(approve|deny) +(\S+:\S+)\s*(.*)", re.IGNORECASE | re.DOTALL)


class GivenAnswer(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: str
    approve: bool | None = None
    text: str | None = None
    arguments: dict[str, Any] | None = None
    on_behalf_of: str | None = Field(default=None, max_length=LONGEST_NAME)


class GivenAnswers(BaseModel):
    answers: list[GivenAnswer] = Field(min_length=1)


class Wishes(BaseModel):
    """What a first message may have in its metadata, under the extension's name."""

    to: str | None = None
    seconds: float | None = Field(default=None, gt=0, lt=1e9)


def check_message(message: Message) -> None:
    if message.role != Role.ROLE_USER:
        raise InvalidParamsError("A message to an agent has the role ROLE_USER.")
    if any(part.HasField("url") for part in message.parts):
        raise ContentTypeNotSupportedError("This agent fetches no file by its URL. Send the bytes.")


async def start_run(visit: Visit, message: Message, budget: Budget) -> Run:
    id = run_id_for(visit.caller.principal, message.message_id)
    worded = [part for part in message.parts if not part.HasField("raw")]
    goal = data_of(worded[0]) if len(worded) == 1 and worded[0].HasField("data") else words_in(worded)
    wishes = _read(Wishes, MessageToDict(message.metadata).get(EXTENSION, {}))
    return await visit.start(
        goal,
        to=wishes.to,
        run_id=id,
        conversation=message.context_id or f"a2a-{digest(id)}",
        attachments=files_in(message.parts) or None,
        budget=wishes.seconds and Budget(seconds=wishes.seconds).within(budget),
    )


async def answer_run(visit: Visit, message: Message, run: RunAsTask) -> None:
    if message.context_id not in ("", run.context):
        raise InvalidParamsError("The task is in another context than the message.")
    key, answered = digest(message.message_id), [each for each in run.events if each.kind == "question_answered"]
    taken = {each.answer.key for each in answered}
    given = _answers_in(message)
    # Each answer of a message has a key of its own, since a process may die between two.
    keyed = {f"{key}-{number}": each for number, each in enumerate(given or [None])}
    if not (new := {name: each for name, each in keyed.items() if name not in taken}):
        return
    if run.has_ended:
        raise UnsupportedOperationError("The task has ended. Send a message with its contextId and no taskId.")
    closed = {each.task_id for each in answered}
    asked = {each.question.id: each.question for each in run.events if each.kind == "question_asked"}
    answers = {name: each or _in_words(message, run) for name, each in new.items()}
    for answer in answers.values():
        if (question := asked.get(answer.id)) is None or question.step in closed or not question.needs_person:
            raise InvalidParamsError(f"The task has no open question {answer.id!r:.300}, or it is answered twice.")
        closed.add(question.step)
        visit.require_right(question, answer.approve)
        question.check(Answer(approve=answer.approve, text=answer.text))
    # Only the run can check edited arguments, so those go first.
    for name, answer in sorted(answers.items(), key=lambda pair: pair[1].arguments is None):
        await _give(visit, asked[answer.id], answer, name)


async def _give(visit: Visit, question: Question, answer: GivenAnswer, key: str) -> None:
    try:
        await visit.answer(question, key=key, **answer.model_dump(exclude={"id"}))
    except AlreadyAnswered:
        # The same message may have reached another process at the same time.
        events = await visit.system.journal.events(question.run_id)
        if not any(each.kind == "question_answered" and each.answer.key == key for each in events):
            raise


def _answers_in(message: Message) -> list[GivenAnswer]:
    """Those that name their question."""
    if files_in(message.parts):
        raise ContentTypeNotSupportedError("An answer cannot have a file.")
    for part in message.parts:
        if isinstance(data := value_in(part), dict) and "answers" in data:
            return _read(GivenAnswers, data).answers
    if verdict := _VERDICT.fullmatch(words_in(message.parts).strip()):
        return [GivenAnswer(id=verdict[2], approve=verdict[1].lower() == "approve", text=verdict[3] or None)]
    return []


def _in_words(message: Message, run: RunAsTask) -> GivenAnswer:
    """Words answer the first question that takes words. They approve nothing, since they do not say what."""
    if run.outcome is None or not (waiting := [each for each in awaited(run.outcome) if each.needs_person]):
        raise UnsupportedOperationError("The task has no question, so it takes no message now.")
    if (question := next((each for each in waiting if each.kind == "question"), None)) is None:
        raise InvalidParamsError(f'Reply "approve {waiting[0].id}" or "deny {waiting[0].id}".')
    return GivenAnswer(id=question.id, text=words_in(message.parts))


def _read(model: type[Shape], data: Any) -> Shape:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidParamsError(f"{'.'.join(map(str, problem['loc'])):.200}: {problem['msg']}") from None
