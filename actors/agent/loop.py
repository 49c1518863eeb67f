"""The tool loop: one agent working on one contract."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from remit.actors.agent.calls import call_model
from remit.actors.agent.content import goal_blocks, result_blocks
from remit.actors.agent.kit import ESCALATE, TRANSFER, Kit
from remit.actors.agent.paging import COUNT, PAGER, shortened
from remit.actors.agent.tool_calls import call_tool
from remit.actors.agent.transcript import THINKING, Transcript
from remit.actors.core.context import Context
from remit.actors.core.exceptions import Escalate, LimitReached
from remit.actors.core.output import InvalidOutput
from remit.actors.core.scope import Scope
from remit.actors.models.base import Block, Model, ModelError, Reply, Settings, text_of
from remit.actors.tools.base import ToolResult
from remit.protocol.errors import RemitError, suggest
from remit.protocol.framing import as_text, inert
from remit.protocol.messages import Handoff, Note

if TYPE_CHECKING:
    from remit.actors.agent.agent import Agent
    from remit.actors.agent.compaction import Compaction

MAX_RESENDS = 10
MAX_SQUEEZES = 3
_OVERFLOW = "model_context_window_exceeded"
_TRUNCATED = {
    "max_tokens": "the reply was cut off at max_tokens. Raise it with Settings(max_tokens=).",
    _OVERFLOW: "the reply was cut off by the model's context window. Send less.",
    "server_timeout": "the reply was cut off by a timeout at the provider. Ask for less at once.",
}
_NOT_RUN = ToolResult("This call was not run, because the turn was interrupted.", True)
_CUT_OFF = ToolResult("The turn was interrupted while this call ran. Its result is unknown.", True)
_AGAIN: Any = object()


class Loop:
    """Whenever it ends, for whatever reason, each tool call in the transcript has its result."""

    __slots__ = ("agent", "ctx", "goal", "kit", "models", "rejections", "settings", "task", "transcript", "warned")

    def __init__(
        self, agent: Agent, ctx: Context, transcript: Transcript, kit: Kit, models: Sequence[Model], settings: Settings
    ) -> None:
        self.agent, self.ctx, self.task, self.transcript = agent, ctx, ctx.task, transcript
        self.kit = kit.including(PAGER) if COUNT in transcript.facts else kit
        self.models, self.settings = models, settings
        self.rejections = 0
        self.warned = False

    async def run(self) -> Any:
        task, transcript = self.task, self.transcript
        if not task.contract.goal.strip():
            raise RemitError(f"the goal from {task.contract.sender!r} is empty, so there is nothing to ask the model")
        # Steering is for the agent in charge, not for those that it calls.
        steerable, task.steerable = task.steerable, False
        if transcript.turns:
            transcript.drop_paused_calls()
        transcript.add("user", goal := goal_blocks(task.contract), len(goal) > 1)
        self.goal = goal[-1]
        full = self.models[0].context_window * (self.agent.compact_at or inf)
        resends, result, reason = 0, _AGAIN, ""
        for _ in range(self.agent.max_turns):
            step = task.next_step()
            steered = steerable and task.run.steering and self._hear(step)
            if result is not _AGAIN and not steered:
                return result
            if task.run.past or reason == _OVERFLOW or transcript.most_tokens(self.kit.size) > full:
                await self._make_room(step, full, forced=reason == _OVERFLOW)
            try:
                reply = await call_model(task, step, transcript, self.kit, self.models, self.settings)
            except ModelError as error:
                reply = await self._squeeze(step, error)
            result, reason = _AGAIN, reply.stop_reason
            calls = [block for block in reply.content if block["type"] == "tool_use"]
            if reason in ("pause_turn", "compaction", "schema_enforcement_failed"):
                if (resends := resends + 1) > MAX_RESENDS:
                    raise ModelError(f"the model stopped with {reason} {resends} times in a row")
                if reason != "schema_enforcement_failed":
                    self._keep(reply, with_calls=False)
                continue
            if reason == _OVERFLOW and (resends := resends + 1) <= MAX_SQUEEZES:
                continue
            resends = 0
            if reason == "tool_use" and calls:
                self._keep(reply, with_calls=True)
                if (handoff := await self._use_tools(reply, calls)) is not None:
                    return handoff
            elif reason in ("end_turn", "stop_sequence", "tool_use"):
                self._keep(reply, with_calls=False)
                result = self._finish(text_of(reply.content))
            elif reason == "refusal":
                raise ModelError(f"the model declined to answer (refusal). {reply.detail}".strip())
            else:
                raise ModelError(_TRUNCATED.get(reason) or f"the model stopped for an unknown reason: {reason}")
        if result is not _AGAIN:
            return result
        raise LimitReached(f"no answer after {self.agent.max_turns} model calls. Raise max_turns.", reason="max_turns")

    def _compaction(self) -> Compaction:
        from remit.actors.agent.compaction import Compaction

        return Compaction(self.task, self.transcript, self.models, self.settings, self.goal)

    async def _make_room(self, step: str, full: float, forced: bool) -> None:
        """Compact before this call as the journal says, or else if the history is nearly too long."""
        past, kit = self.task.run.past, self.kit
        recorded = [each for number in range(MAX_SQUEEZES + 1) if ("value", each := f"{step}.k{number}") in past]
        for each in recorded:
            await self._compaction().replay(each)
        if recorded or ("model", step) in past:
            return
        wanted = self.agent.compact_at and (forced or self.transcript.likely_tokens(kit.size) > full)
        if not (wanted and await self._compaction().run(f"{step}.k0", kit.digest, forced=forced)) and forced:
            raise ModelError(_TRUNCATED[_OVERFLOW])

    async def _squeeze(self, step: str, error: ModelError) -> Reply:
        """If the request was refused as too long, compact and send it again."""
        for number in range(1, MAX_SQUEEZES + 1):
            if ("value", each := f"{step}.k{number}") in self.task.run.past:
                continue
            if not (error.too_long and self.agent.compact_at):
                break
            if not await self._compaction().run(each, self.kit.digest, forced=True):
                break
            try:
                return await call_model(self.task, step, self.transcript, self.kit, self.models, self.settings)
            except ModelError as again:
                error = again
        raise error

    def _keep(self, reply: Reply, with_calls: bool) -> None:
        """Add the reply to the transcript, less what the API would refuse to take back."""
        content = [
            block
            for block in reply.content
            if (block["text"].strip() if block["type"] == "text" else with_calls or block["type"] != "tool_use")
        ]
        if content and (with_calls or content[-1]["type"] not in THINKING):
            self.transcript.add("assistant", content)
        self.transcript.measured(reply.input_tokens + reply.output_tokens)

    def _hear(self, step: str) -> bool:
        """Add the steering that this agent has not had yet. How much it had by each call is journaled."""
        task = self.task
        run, before = task.run, task.run.heard.get(task.history_key, 0)
        recorded = run.past.get(("heard", step))
        count = recorded.value if recorded else before
        live = ("model", step) not in run.past and ("finished", task.path) not in run.past and not task.cut
        if live and len(run.steering) > count:
            count = run.write("heard", step, task.actor.name, len(run.steering)).value
        for text in run.steering[before:count]:
            self.transcript.say(inert(text))
        run.heard[task.history_key] = count
        return bool(count > before)

    def _finish(self, text: str) -> Any:
        """The answer, or `_AGAIN` once the model has been told what is wrong with it."""
        task, role = self.task, self.agent.role
        try:
            output = text if task.expected is None else task.expected.check(text)
            if role is not None:
                if self.agent.role_output is not None:
                    self.agent.role_output.check(output)
                # Recorded, since a replay already sees the evidence that came later.
                if role.completion and (missing := self.ctx.record(task.missing_evidence())):
                    raise InvalidOutput(f"without the required evidence: {', '.join(missing)}")
        except InvalidOutput as error:
            self.rejections += 1
            if self.rejections > self.agent.output_retries:
                raise InvalidOutput(f"after {self.rejections} tries the answer is still {error}") from error
            self.transcript.say(f"Your answer is {inert(str(error))}. Put that right and answer again.")
            return _AGAIN
        return output

    async def _use_tools(self, reply: Reply, calls: list[Block]) -> Handoff | None:
        task, kit, seat = self.task, self.kit, self.task.seat
        scopes = [task.nested() for _ in calls]
        results: dict[int, ToolResult] = {}
        exits: list[int] = []
        batches: list[list[int]] = [[]]
        for index, call in enumerate(calls):
            if (tool := kit.tools.get(call["name"])) is None and self._is_exit(call["name"]):
                exits.append(index)
            elif tool is not None and tool.serial:
                batches += [[index], []]
            else:
                batches[-1].append(index)

        async def use(index: int) -> None:
            results[index] = await call_tool(self.ctx, scopes[index], kit, calls[index])

        try:
            for batch in batches:
                if len(batch) > 1:
                    await self.ctx.gather([use(index) for index in batch], limit=self.agent.max_parallel)
                elif batch:
                    await use(batch[0])
            return self._leave(calls, exits, scopes, results) if exits else None
        finally:
            answers = [results.get(i) or (_CUT_OFF if scope.attempt else _NOT_RUN) for i, scope in enumerate(scopes)]
            has_media, limit = False, self.agent.max_result_chars
            for index, answer in enumerate(answers):
                has_media |= bool(answer.media)
                if limit and len(answer.text) > limit:
                    name, path = calls[index]["name"], scopes[index].path
                    answers[index] = shortened(task, self.transcript, path, name, answer, limit)
                    self.kit = kit.including(PAGER)
            self.transcript.add("user", result_blocks(calls, answers), has_media)
            if seat is not None:
                if (said := text_of(reply.content)).strip():
                    seat.notes.append(Note(source=task.actor.name, text=said))
                for call, answer in zip(calls, answers, strict=True) if seat.wants_tool_notes else ():
                    if not self._is_exit(call["name"]):
                        text = f"{call['name']}({as_text(call['input'])}) gave: {answer.text}"
                        seat.notes.append(Note(source=task.actor.name, text=text, kind="tool"))

    def _is_exit(self, name: str) -> bool:
        if name == ESCALATE:
            return self.agent.role is not None and bool(self.agent.role.escalates_when)
        return self.task.seat is not None and name.startswith(TRANSFER)

    def _leave(
        self, calls: list[Block], exits: list[int], scopes: list[Scope], results: dict[int, ToolResult]
    ) -> Handoff | None:
        """Act on the first handoff or escalation that is allowed. Every other gets an error result."""
        task, warned = self.task, self.warned
        leaving: Handoff | Escalate | None = None
        for index in exits:
            name, arguments = calls[index]["name"], calls[index]["input"]
            reason, problem = str(arguments.get("reason", "")), None
            if leaving is not None:
                problem = "Not done: an earlier call of this turn has already passed the work on."
            elif name == ESCALATE and self.agent.role is not None:
                if reason in (allowed := self.agent.role.escalates_when):
                    leaving = Escalate(f"{reason}: {arguments.get('detail', '')}", reason=reason)
                else:
                    problem = f"You may not escalate for {reason!r}. {suggest(reason, allowed)}"
            elif task.seat is not None:
                refusal = task.seat.refusal(target := name.removeprefix(TRANSFER))
                # At the depth limit the owner is told once. If it insists, the supervisor ends the run.
                if refusal is None or (refusal.code == "depth" and warned):
                    leaving = Handoff(target, reason)
                if refusal is not None:
                    self.warned |= refusal.code == "depth"
                    problem = f"Refused: {refusal.message}" + (
                        ". Answer as best you can." if refusal.code == "depth" else ""
                    )
            results[index] = ToolResult(problem or "Passed on.", problem is not None)
            if problem is not None:
                task.run.once("tool", scopes[index].path, task.actor.name, [name, *results[index]])
        if isinstance(leaving, Escalate):
            raise leaving
        return leaving
