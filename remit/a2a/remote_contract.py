"""One contract of a remote agent, as recorded steps: send a message, follow the task, ask its questions, and again."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count
from time import time
from typing import Any
from uuid import uuid4

from a2a.types import Message, Part, Role
from pydantic_core import from_json

from remit import (
    Context,
    Contract,
    HandoffSupervisor,
    LimitReached,
    Note,
    RemitError,
    ResultUnknown,
    StepFailed,
    as_text,
)
from remit.a2a.exchange import SOURCE, RemoteExchange
from remit.a2a.link import InvalidMessage, RemoteError
from remit.a2a.remote_task import TaskStanding
from remit.a2a.wire import EXTENSION, LONGEST_NAME, file_part, text_part, value_part
from remit.extending import plain

_CANCEL_SECONDS = 3.0
_LONGEST_SLEEP, _LONGEST_OUTAGE = 900, 86_400
_DECLINED = "The user declined to answer."


class RemoteContract:
    """A question is asked between two steps, and never inside one. So a waiting run has no effect under way."""

    def __init__(self, ctx: Context, contract: Contract, exchange: RemoteExchange, idempotent: bool) -> None:
        self._ctx, self._contract, self._exchange, self._task = ctx, contract, exchange, exchange.task
        self._may_repeat = self._is_idempotent = idempotent
        self._turns = [each for each in ctx.history.entries if isinstance(each, dict) and "remote_context" in each]
        self._has_ended = False
        self._reply: TaskStanding | None = None
        """How the task completed, if this attempt has heard that itself."""

    async def perform(self) -> Any:
        ctx, output = self._ctx, None
        try:
            self._take_ending(await self._converse())
            output = await ctx.step(self._read_reply, idempotent=True, name="a2a reply", fingerprint=None, final=True)
            return output
        except (Exception, asyncio.CancelledError) as error:
            has_ended = self._has_ended or ctx.interrupted or ctx.replayed or await self._cancel_remote_task()
            if isinstance(error, StepFailed | RemoteError) and not (has_ended or self._is_idempotent):
                raise ResultUnknown(f"{str(error).rstrip('.')}. The remote task may still be running.") from None
            raise
        finally:
            await self._exchange.close()
            if self._task.context:
                turn = {"goal": self._contract.goal, "answer": "" if output is None else as_text(output)}
                ctx.history.entries.append(turn | {"remote_context": self._task.context, "place": self._place})

    @property
    def _place(self) -> list[str | None]:
        """A remote context is of use only at the same address, and a fork of the conversation must not share it."""
        return [self._exchange.url, self._ctx.conversation]

    async def _converse(self) -> TaskStanding:
        ctx = self._ctx
        is_remit, takes_data = await ctx.step(self._read_card, idempotent=True, name="a2a card", fingerprint=None)
        self._may_repeat |= is_remit
        message, asked = self._opening(is_remit, takes_data), None
        for turn in count():
            standing = await self._deliver(turn, message, asked)
            refusal = standing["words"] if standing["state"] == "refused" else ""
            if standing["state"] in ("overtaken", "refused"):
                self._exchange.answered = ""
            if standing["state"] == "overtaken":
                ctx.caveat("an answer was not passed on, since the remote agent had stopped asking for it")
            if standing["state"] != "completed":
                standing = await self._follow()
            pauses = _pauses()
            while standing["state"] == "asking" and is_remit and not _answerable(standing):
                reason = f"The remote task {self._task.id} waits for an approval or a signal on its own side."
                await ctx.sleep(next(pauses), reason=reason)
                standing = await self._follow()
            if standing["state"] != "asking":
                break
            asked, parts = standing, await self._answers_to(standing, refusal)
            self._exchange.answered = asked["stamp"]
            message = Message(role=Role.ROLE_USER, task_id=self._task.id, context_id=self._task.context, parts=parts)
        return standing

    async def _read_card(self) -> list[bool]:
        agent = await self._exchange.reach()
        return [agent.is_remit, agent.takes_data]

    def _opening(self, is_remit: bool, takes_data: bool) -> Message:
        ctx, contract = self._ctx, self._contract
        message = Message(role=Role.ROLE_USER)
        if self._turns and self._turns[-1]["place"] == self._place:
            message.context_id = self._turns[-1]["remote_context"]
        elif earlier := self._earlier_notes():
            contract = contract.model_copy(update={"context": (*earlier, *contract.context)})
        text = contract.as_prompt()
        if contract.output_schema is not None:
            text += f"\n\nGive your final answer as JSON alone, fitting this schema:\n{as_text(contract.output_schema)}"
        if contract.input is not None and takes_data and text == contract.goal:
            is_text = isinstance(contract.input, str)
            message.parts.append(value_part(contract.input if is_text else from_json(as_text(contract.input))))
        else:
            message.parts.append(text_part(text))
        message.parts.extend(map(file_part, contract.attachments))
        if is_remit and contract.deadline is not None and not ctx.replayed:
            message.metadata.update({EXTENSION: {"seconds": max(contract.deadline - time(), 0.001)}})
        return message

    def _earlier_notes(self) -> list[Note]:
        """What was said before there was this remote context."""
        ctx, sender, name = self._ctx, self._contract.sender, self._contract.receiver
        given = ctx.earlier_messages if ctx.earlier_messages and HandoffSupervisor.hears_first(ctx) else ()
        said = [("user" if each["role"] == "user" else name, each["content"]) for each in given]
        said += [pair for turn in self._turns for pair in ((sender, turn["goal"]), (name, turn["answer"]))]
        return [Note(source=source, text=text) for source, text in said if text]

    # Sending each message once.

    async def _deliver(self, turn: int, message: Message, asked: TaskStanding | None) -> TaskStanding:
        ctx, exchange = self._ctx, self._exchange
        is_repeat = ctx.recall(f"message-{turn}") is not None and not ctx.recall(f"taken-{turn}") and not ctx.replayed
        message.message_id = ctx.record(str(uuid4()), key=f"message-{turn}")
        found = None
        if is_repeat:
            exchange.unconfirmed = message
            # It is looked for only once, so that a person's word on a message that was not found stands.
            if not self._may_repeat and (found := ctx.recall(f"found-{turn}")) is None:
                found = self._task.id if await exchange.has_received(message) else ""
                ctx.record(found, key=f"found-{turn}")

        async def send() -> TaskStanding:
            if found:
                self._task.id, exchange.unconfirmed = found, None
                await exchange.refresh()
            elif not (is_repeat and not self._may_repeat and await exchange.has_received(message)):
                return self._without_output(await self._send(message, asked, is_repeat))
            return exchange.standing() | {"state": "working", "output": None}

        is_safe = self._may_repeat or bool(found)
        sent: TaskStanding | str = await self._through_outages("a2a message", send, is_safe)
        ctx.record(True, key=f"taken-{turn}")
        exchange.unconfirmed = None
        if isinstance(sent, str):  # A person has given the result of a message whose fate was unknown.
            sent = self._without_output(self._task.standing(False) | {"state": "completed", "output": sent})
        return self._noted(sent)

    async def _send(self, message: Message, asked: TaskStanding | None, is_repeat: bool) -> TaskStanding:
        exchange = self._exchange
        if asked is not None:
            await exchange.refresh()
            # After a crash, it may be this very answer that has closed the question.
            if not _still_asks(exchange.standing(), asked):
                return exchange.standing() | {"state": "working" if is_repeat else "overtaken"}
        try:
            await exchange.send(message, may_repeat=self._may_repeat)
        except InvalidMessage as error:
            if asked is None or not _answerable(asked):
                raise
            # Only the remote tool can say that an edit does not suit it. Its question is then still open.
            return exchange.standing() | {"state": "refused", "words": str(error)}
        if self._task.id:
            return exchange.standing() | {"state": "working", "output": None, "files": []}
        reply = exchange.standing()
        with self._ctx.relay(SOURCE) as relay:
            relay.add(reply["output"] if isinstance(reply["output"], str) else "")
        return reply

    async def _follow(self) -> TaskStanding:
        async def follow() -> TaskStanding:
            return self._without_output(await self._exchange.follow())

        return self._noted(await self._through_outages("a2a task", follow, True))

    async def _through_outages(self, name: str, call: Callable[[], Awaitable[TaskStanding]], idempotent: bool) -> Any:
        """A task that the agent has, or may have, outlasts its outage. So the run sleeps, and takes the step again."""

        async def unless_away() -> TaskStanding:
            try:
                return await call()
            except RemoteError as error:
                if not (error.may_pass and (self._task.id or self._exchange.unconfirmed is not None)):
                    raise
                return self._task.standing(False) | {"state": "away", "words": str(error), "output": None, "files": []}

        slept, pauses = 0, _pauses()
        while True:
            standing = await self._ctx.step(unless_away, idempotent=idempotent, name=name, fingerprint=None)
            if isinstance(standing, str) or standing["state"] != "away":
                return standing
            if slept >= _LONGEST_OUTAGE:
                raise RemoteError(f"{standing['words'].rstrip('.')}. It has been so for a day.")
            await self._ctx.sleep(seconds := next(pauses), reason="The remote agent cannot be reached.")
            slept += seconds

    def _without_output(self, standing: TaskStanding) -> TaskStanding:
        """The output is journaled by a step of its own, once the hooks have seen it."""
        if standing["state"] == "completed":
            self._reply = standing
        return standing | {"output": None}

    def _noted(self, standing: TaskStanding) -> TaskStanding:
        """In a replay, the record is all that is known of the task."""
        self._task.id, self._task.context = standing["task"], standing["context"]
        self._has_ended = standing["state"] in ("completed", "failed")
        return standing

    # Questions, and the end.

    async def _answers_to(self, standing: TaskStanding, refusal: str) -> Sequence[Part]:
        ctx = self._ctx
        if questions := _answerable(standing):
            answers = await ctx.gather(self._answer_to(question, refusal) for question in questions)
            return [value_part({"answers": answers})]
        words = standing["words"]
        answer = await ctx.ask(words or "It needs more input, and has not said what.", fingerprint=words)
        return [text_part(f"{_DECLINED} {answer.text or ''}".strip() if answer.approve is False else answer.text or "")]

    async def _answer_to(self, question: dict[str, Any], refusal: str) -> dict[str, Any]:
        """An effect that is in doubt over there is approved or denied here."""
        kind: Any = question["kind"] if question["kind"] in ("question", "review") else "approval"
        call = json.loads(question.get("editable", "{}"))
        again = refusal and f"This is asked again, since {refusal}"
        answer = await self._ctx.ask(
            "\n".join(filter(None, [again, question["prompt"], None if call else question.get("details")])),
            kind=kind,
            answer_schema=question.get("answer_schema"),
            arguments=call.get("arguments"),
            parameters=call.get("parameters"),
            fingerprint=question,
        )
        text = None if question["kind"] == "unknown_effect" and answer.approve else answer.text
        given = {"approve": answer.approve, "text": text, "arguments": answer.arguments}
        return {"id": question["id"], **plain(given), "on_behalf_of": answer.by and answer.by[:LONGEST_NAME]}

    def _take_ending(self, standing: TaskStanding) -> None:
        ctx, details = self._ctx, standing["details"]
        for caveat in details.get("caveats", ()):
            ctx.caveat(str(caveat))
        if work := details.get("background"):
            tasks = ", ".join(map(str, work))
            ctx.caveat(f"the remote agent began background work, whose result is not passed on: {tasks}", key="later")
        if reason := details.get("escalated"):
            # The runtime's own reasons, such as a budget, would be taken for this run's.
            raise LimitReached(f"{standing['words']} ({reason})", reason="remote")
        if standing["state"] != "completed":
            raise RemoteError(standing["words"])
        for file in standing["files"]:
            ctx.publish("file", file, file.name or file.media_type)

    async def _read_reply(self) -> Any:
        if self._reply is not None:
            return self._reply["output"]
        if not self._task.id:
            raise RemoteError("the agent replied without a task, and a crash lost its reply. Nothing was sent again.")
        await self._exchange.refresh()
        return self._exchange.standing()["output"]

    async def _cancel_remote_task(self) -> bool:
        """Gives whether it is known to have ended."""
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                await self._exchange.cancel()
        except (RemitError, TimeoutError) as error:
            task, why = f"the remote task {self._task.id}".strip(), str(error) or "the agent did not reply in time"
            self._ctx.caveat(f"{task} could not be cancelled, and may still be running: {why}", key="not-cancelled")
            return False
        return True


def _pauses() -> Iterator[int]:
    return (min(2**doublings, _LONGEST_SLEEP) for doublings in count())


def _answerable(standing: TaskStanding) -> list[dict[str, Any]]:
    return [question for question in standing["details"].get("questions", ()) if question.get("may_answer")]


def _still_asks(now: TaskStanding, asked: TaskStanding) -> bool:
    """An answer is for the question that was shown, and for no other."""
    if now["state"] != "asking":
        return False
    if questions := _answerable(asked):
        return {each["id"] for each in questions} <= {each["id"] for each in now["details"].get("questions", ())}
    return now["words"] == asked["words"]
