"""The tool calls of one reply: which of them go together, making them, and the result of each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from remit.actors.agent.final_tools import final_result
from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.repeats import may_repeat, note_in_doubt
from remit.actors.agent.retraced_calls import batches_on_record, under_new_name
from remit.actors.agent.tool_calls import call_tool
from remit.actors.core.context import Context
from remit.actors.core.effects import Effect
from remit.actors.core.scope import SCOPE
from remit.actors.journal import records as r
from remit.actors.journal.ids import HIDDEN
from remit.actors.models.base import INVALID_JSON
from remit.protocol.content import Block, ToolResult, text_of
from remit.protocol.framing import as_text
from remit.protocol.messages import Handoff, Note

if TYPE_CHECKING:
    from remit.actors.agent.exits import Exits
    from remit.actors.core.seat import Seat

_NOT_RUN = ToolResult("This call was not run, because the turn was interrupted.", True)
_CUT_OFF = ToolResult("The turn was interrupted while this call ran. Its result is unknown.", True)
_NOT_JSON = "This call was not run, because its arguments were not a valid JSON object. Make it again with valid JSON."


class ToolRound:
    """`ids` and `results` are in the order of `calls`. However the round ends, each call has a result."""

    _hidden: Sequence[str] = ()
    """The tools that the reply calls, though the hooks had not let them into its request."""
    _final_calls: tuple[Effect, ...] = ()

    def __init__(self, ctx: Context, offer: AgentOffer, reply_id: str, calls: list[Block], exits: Exits | None) -> None:
        task = ctx.task
        if task.hooks.before_model or (task.step.records and task.run.log.has_parts(reply_id)):
            noted = task.run.log.recorded(reply_id + HIDDEN)
            self._hidden = kept.value if noted and (kept := noted.last(r.ValueKept)) else ()
        if renamed := task.run.services.renamed:
            calls = [call | {"name": under_new_name(call["name"], offer, renamed)} for call in calls]
            self._hidden = [under_new_name(name, offer, renamed) for name in self._hidden]
        self._ctx, self._exits = ctx, exits
        self.offer, self.calls = offer, calls
        self.ids: list[str] = []
        self.results = [_NOT_RUN] * len(calls)
        self.is_plain = False
        """Whether each result is the one that the log has for its call."""

    async def make(self, max_parallel: int | None) -> Handoff | tuple[str, str] | None:
        """Gives what ends the turn, if anything does: a handoff, or else the step and text of a final result."""
        task, exits = self._ctx.task, self._exits
        making: list[int] = []
        leaving: list[int] = []
        for call in self.calls:
            index = len(self.ids)
            self.ids.append(id := task.next_step())
            if INVALID_JSON in call["input"]:
                self.results[index] = ToolResult(_NOT_JSON, True)
                step = task.run.log.step(r.EFFECT, id, task.actor_name)
                step.once(r.ToolReturned, call["name"], _NOT_JSON, True, [], False, call["id"])
            elif exits and call["name"] not in self.offer.tools and exits.is_one(call["name"], id):
                (making if call["name"] in self._hidden else leaving).append(index)
            else:
                making.append(index)
        for batch in self._batches(making) if len(self.calls) > 1 else (making,):
            if len(batch) > 1:
                await self._ctx.gather(map(self._make_one, batch), limit=max_parallel)
            elif batch:
                await self._make_one(batch[0])
        self.is_plain = not leaving
        if leaving and exits and (handoff := await exits.take(self.calls, leaving, self.ids, self.results)) is not None:
            return handoff
        if self.offer.final or task.step.records:
            return final_result(task, self.offer.final.difference(self._hidden), self.calls, self.ids, self.results)
        return None

    def _batches(self, making: list[int]) -> list[list[int]]:
        """The calls of a batch are made at once. That of a serial tool is a batch of its own."""
        task, batches = self._ctx.task, [list[int]()]
        for index in making:
            if (tool := self.offer.tools.get(self.calls[index]["name"])) is not None and tool.serial:
                batches += [[index], []]
            else:
                batches[-1].append(index)
        return batches_on_record(task, batches) if task.step.records and task.run.log.is_replay else batches

    async def _make_one(self, index: int) -> None:
        call = self.calls[index]
        effect = Effect(SCOPE.get(), self.ids[index], call["name"], call["input"])
        offer = self.offer
        if self._hidden and call["name"] in self._hidden:
            offer = offer.withholding(call["name"])
        elif offer.final and call["name"] in offer.final:
            self._final_calls += (effect,)
        try:
            self.results[index] = await call_tool(self._ctx, effect, offer, call["id"])
        except BaseException:
            if effect.attempt:
                self.results[index] = _CUT_OFF
            raise

    def doubt_final_calls(self) -> None:
        """They gave no answer after all, so the model may well make them again. That then needs a person's word."""
        for effect in self._final_calls:
            tool = self.offer.tools[effect.name]
            if (effect.attempt or effect.step.last(r.EffectBegun)) and tool.writes != () and not may_repeat(tool):
                note_in_doubt(effect, tool)

    def tell_peers(self, seat: Seat, reply: r.ModelReplied) -> None:
        """Note what the agent said and did, for the owners that come after it."""
        actor = self._ctx.task.actor_name
        if (said := text_of(reply.content)).strip():
            seat.notes.append(Note(source=actor, text=said))
        for call, result, id in zip(self.calls, self.results, self.ids, strict=True) if seat.wants_tool_notes else ():
            if not (self._exits and self._exits.is_one(call["name"], id)):
                text = f"{call['name']}({as_text(call['input'])}) gave: {result.text}"
                seat.notes.append(Note(source=actor, text=text, kind="tool"))
