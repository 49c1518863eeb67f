"""The tool loop: one agent working on one contract."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Any

from remit.actors.agent.answers import checked_answer
from remit.actors.agent.content import goal_blocks, result_blocks
from remit.actors.agent.model_calls import call_model
from remit.actors.agent.offer import LOADED, AgentOffer
from remit.actors.agent.paging import COUNT, PAGER, shortened
from remit.actors.agent.stop_reasons import BLOCKED, HOOK_FAILED, OVERFLOW, PAUSED, REVISE, TRUNCATED, answer_in
from remit.actors.agent.transcript import THINKING, Transcript
from remit.actors.core.context import Context, keep_product
from remit.actors.core.contract_hooks import answer_hooks, output_check
from remit.actors.core.exceptions import LimitReached
from remit.actors.core.hook_calls import HookFailed, recorded_verdict
from remit.actors.core.output import InvalidOutput
from remit.actors.journal import records as r
from remit.actors.journal.steps import Step
from remit.actors.models.base import UNFORCED, Model, ModelError, Settings
from remit.protocol.content import text_of
from remit.protocol.errors import Blocked, RemitError, Revise, suggest
from remit.protocol.framing import as_text, inert, without_markup
from remit.protocol.messages import Handoff

if TYPE_CHECKING:
    from remit.actors.agent.agent import Agent
    from remit.actors.agent.compaction import Compaction
    from remit.actors.agent.exits import Exits
    from remit.actors.agent.hosted_calls import HostedCalls
    from remit.actors.agent.tool_round import ToolRound

MAX_RESENDS = 10
MAX_SQUEEZES = 3
_UNFINISHED = frozenset({*PAUSED, "schema_enforcement_failed", OVERFLOW})
_AGAIN: Any = object()


class Loop:
    """Whenever it ends, for whatever reason, each tool call in the transcript has its result."""

    __slots__ = (
        *("agent", "ctx", "exits", "goal", "hosted", "models", "offer", "rejections", "resends", "settings"),
        *("task", "transcript", "usual_offer"),
    )

    transcript: Transcript
    models: Sequence[Model]
    settings: Settings

    def __init__(self, agent: Agent, ctx: Context) -> None:
        self.agent, self.ctx, self.task = agent, ctx, ctx.task
        self.rejections = self.resends = 0
        self.hosted: HostedCalls | None = None
        self.exits: Exits | None = _exits_class()(ctx, agent.role) if ctx.task.seat or agent.role else None

    def _use_offer(self, offer: AgentOffer) -> None:
        facts = self.transcript.facts
        self.usual_offer, self.offer = offer, offer.including(PAGER) if COUNT in facts else offer
        if LOADED in facts and offer.search:
            self.offer = self.offer.loading(facts[LOADED])

    async def run(self) -> Any:
        runner = self.task.actor.resource
        self.transcript, offer, self.models, self.settings = await runner.take_up(self.ctx)
        self._use_offer(offer)
        task, transcript, run = self.task, self.transcript, self.task.run
        log = run.log
        try:
            self._take_goal()
            # Steering is for the agent in charge, not for those that it calls.
            steerable, task.steerable = task.steerable, False
            full = self.models[0].context_window * (self.agent.compact_at or inf)
            result, overflowed, times_woken = _AGAIN, False, run.times_woken
            for turn in count():
                if turn >= self.agent.max_turns and not log.goes_past(task.path, task.count):
                    break
                id = task.next_step()
                if steerable and log.summary.steering and self._hear(id):
                    result = _AGAIN
                if result is not _AGAIN and not (log.is_replay and self._was_sent_back(id)):
                    return result
                step = log.step(r.MODEL_CALL, id, task.actor_name)
                if times_woken != run.times_woken:
                    times_woken = run.times_woken
                    self._use_offer(await runner.offer_after_wait(self.ctx, self.usual_offer, id))
                if step.records and step.last(r.ModelReplied):
                    is_tight = log.has_parts(id)
                else:
                    is_tight = log.is_replay or overflowed or transcript.most_tokens(self.offer.size) > full
                squeezes = await self._make_room(step, full, forced=overflowed) if is_tight else 0
                try:
                    reply = await call_model(
                        self.ctx, step, transcript, self.offer, self.models, self.settings, squeezes=squeezes
                    )
                except ModelError as error:
                    reply = await self._squeeze(step, error)
                if self.offer.sent.hosted:
                    self._take_hosted(reply)
                overflowed = reply.stop_reason == OVERFLOW
                if reply.stop_reason != "tool_use" or (round := self._round_for(reply)) is None:
                    result = self._follow_stop(reply)
                    continue
                try:
                    ending = await round.make(self.agent.max_parallel)
                finally:
                    self._take_results(reply, round)
                if ending is None:
                    result = _AGAIN
                elif isinstance(ending, Handoff):
                    return ending
                else:
                    result = await self._finish_with_final_call(round, *ending)
                if runner.switched:  # The agent's model may have been changed meanwhile.
                    self.models, _ = runner.models_for(run)
                    await self.models[0].prepare()
        finally:
            if transcript.has_media:
                from remit.actors.agent.media import remember_left_out

                remember_left_out(self.ctx, transcript)
        if result is not _AGAIN:
            return result
        raise LimitReached(f"no answer after {self.agent.max_turns} model calls. Raise max_turns.", reason="max_turns")

    def _take_goal(self) -> None:
        contract, transcript = self.task.contract, self.transcript
        if not (said := contract.goal) or said.isspace():
            raise RemitError(f"the goal from {contract.sender!r} is empty, so there is nothing to ask the model")
        if (
            (choice := self.agent.settings.tool_choice)
            and choice not in (*UNFORCED, "required")
            and not self.ctx.resumed
        ):
            self._require_offered(choice)
        if transcript.turns:
            transcript.drop_paused_calls()
        transcript.add("user", goal := goal_blocks(contract))
        if len(goal) > 1:
            transcript.has_media = True
        self.goal = goal[-1]

    def _was_sent_back(self, next_id: str) -> bool:
        """Whether the log has another call after this answer, which the rules of that day did not accept."""
        again = self.task.run.log.recorded(next_id)
        if was_sent_back := again is not None and again.sort == r.MODEL_CALL:
            self.transcript.say("Your answer was not accepted. Answer again.")
        return was_sent_back

    def _round_for(self, reply: r.ModelReplied) -> ToolRound | None:
        """The tool calls of the reply, if it has any."""
        calls = []
        for block in reply.content:
            if block["type"] == "tool_use":
                calls.append(block)
        if not calls:
            return None
        self.resends = 0
        self._keep(reply, with_calls=True)
        return _round_class()(self.ctx, self.offer, reply.step, calls, self.exits)

    def _follow_stop(self, reply: r.ModelReplied) -> Any:
        """For a reply that calls no tool. Gives the answer, or `_AGAIN`."""
        reason = reply.stop_reason
        if reason in _UNFINISHED:
            self._ready_to_resend(reply)
            return _AGAIN
        self.resends = 0
        if reason in ("end_turn", "stop_sequence", "tool_use"):
            self._keep(reply, with_calls=False)
            if (text := answer_in(reply.content, self.task.expected)).strip() or self._ended_here():
                return self._finish(reply.step, text)
            self._send_back("empty", "Your reply was empty. Give your answer now.")
        elif reason == REVISE:
            self._send_back(f"withheld: {reply.detail}", f"Your last reply was withheld. {reply.detail}")
        else:
            raise _error_for(reply)
        return _AGAIN

    def _ready_to_resend(self, reply: r.ModelReplied) -> None:
        """Raises if there have been too many such replies in a row."""
        self.resends, reason = self.resends + 1, reply.stop_reason
        if reason == OVERFLOW and self.resends > MAX_SQUEEZES:
            raise _error_for(reply)
        if self.resends > MAX_RESENDS:
            raise ModelError(f"the model stopped with {reason} {self.resends} times in a row")
        if reason in PAUSED:
            self._keep(reply, with_calls=False)

    def _ended_here(self) -> bool:
        """Whether the log has this contract complete after this step, so that the reply was taken as its answer."""
        task = self.task
        closed = task.step.last(r.TaskClosed)
        return closed is not None and closed.status == "completed" and not task.run.log.left_out(task.path, task.count)

    def _take_hosted(self, reply: r.ModelReplied) -> None:
        if self.hosted is None:
            from remit.actors.agent.hosted_calls import HostedCalls

            self.hosted = HostedCalls(self.task, self.transcript)
        self.hosted.take(reply, self.offer)

    def _require_offered(self, choice: str) -> None:
        """A choice that is set for a system or a run may be meant for another agent, but an agent's own cannot be."""
        if choice not in (names := [spec.get("name", "") for spec in self.offer.sent.tools]):
            raise RemitError(
                f"tool_choice names {choice!r}, which is none of this agent's tools. {suggest(choice, names)}"
            )

    def _compaction(self, call: Step, number: int) -> Compaction:
        """It is named under the call that needs the room, so that no other id depends on whether there was one."""
        from remit.actors.agent.compaction import Compaction

        return Compaction(self.ctx, f"{call.id}.k{number}", self.transcript, self.models, self.settings, self.goal)

    def _compacted_before(self, call: Step) -> list[int]:
        log = self.task.run.log
        if not log.has_parts(call.id):
            return []
        return [n for n in range(MAX_SQUEEZES + 1) if (step := log.recorded(f"{call.id}.k{n}")) and step.records]

    async def _make_room(self, call: Step, full: float, forced: bool) -> int:
        """Compact before this call as the journal says, or else if the history is nearly too long.

        Gives the number of the last recorded compaction, which is how often the call was squeezed.
        """
        recorded = self._compacted_before(call)
        for number in recorded:
            self._compaction(call, number).replay()
        if recorded or call.last(r.ModelReplied):
            return recorded[-1] if recorded else 0
        wanted = self.agent.compact_at and (forced or self.transcript.likely_tokens(self.offer.size) > full)
        if not (wanted and await self._compaction(call, 0).run(self.offer.digest, forced=forced)) and forced:
            raise ModelError(TRUNCATED[OVERFLOW])
        return 0

    async def _squeeze(self, call: Step, error: ModelError) -> r.ModelReplied:
        """If the request was refused as too long, compact and send it again."""
        for number in range(max(self._compacted_before(call), default=0) + 1, MAX_SQUEEZES + 1):
            if not (error.too_long and self.agent.compact_at):
                break
            if not await self._compaction(call, number).run(self.offer.digest, forced=True):
                break
            try:
                return await call_model(
                    self.ctx, call, self.transcript, self.offer, self.models, self.settings, squeezes=number
                )
            except ModelError as again:
                error = again
        raise error

    def _keep(self, reply: r.ModelReplied, with_calls: bool) -> None:
        """Add the reply to the transcript, less what the API would refuse to take back."""
        content = reply.content
        for block in reply.content:
            if not (block["text"].strip() if block["type"] == "text" else with_calls or block["type"] != "tool_use"):
                content = [other for other in content if other is not block]
        if content and (with_calls or content[-1]["type"] not in THINKING):
            self.transcript.add("assistant", content)
        if reply.detail:
            keep_product(self.task, f"{reply.step}.y1", False, r.CaveatNoted, reply.detail)
        if reply.context_tokens is None and not (self.hosted and self.hosted.has_run):
            self.transcript.measured(reply.input_tokens + reply.output_tokens, reply.model)
        elif reply.context_tokens:
            self.transcript.measured(reply.context_tokens, reply.model)
        if self.settings.tool_choice and self.settings.tool_choice not in UNFORCED:
            self.settings = replace(self.settings, tool_choice=None)  # Or else the model could never answer.

    def _hear(self, call_id: str) -> bool:
        """Add the steering that this agent has not had yet. How much it had by each call is recorded."""
        task, run = self.task, self.task.run
        steering, before = run.log.summary.steering, run.steering_heard(task.history_key)
        step = run.log.step(r.STEERING, f"{call_id}.h", task.actor_name)
        count = heard.count if (heard := step.last(r.SteeringHeard)) else before
        has_reply = run.log.step(r.MODEL_CALL, call_id, task.actor_name).last(r.ModelReplied)
        if len(steering) > count and not (has_reply or task.ended_before or task.replay_only):
            count = step.write(r.SteeringHeard, len(steering)).count
        for text in steering[before:count]:
            self.transcript.say(inert(text))
        run.hear_steering(task.history_key, count)
        return count > before

    def _finish(self, id: str, text: str) -> Any:
        """The answer that the step `id` gave, or `_AGAIN` once the model has been told what is wrong with it."""
        task, role = self.task, self.agent.role
        try:
            output = text if task.expected is None else checked_answer(task, task.expected, id, text)
            if role is not None:
                if self.agent.role_output is not None:
                    self.agent.role_output.check(output)
                # Recorded, since a replay already sees the evidence that came later.
                if role.completion and (missing := self.ctx.record(task.missing_evidence())):
                    raise InvalidOutput(f"without the required evidence: {', '.join(missing)}")
        except InvalidOutput as error:
            self._send_back(str(error), f"Your answer is {error}. Put that right and answer again.")
            return _AGAIN
        task.vetted = output  # Its hooks have seen it, before the reply was recorded.
        return output

    async def _finish_with_final_call(self, round: ToolRound, id: str, text: str) -> Any:
        result = _AGAIN
        try:
            result = await self._finish_with_result(id, text)
            return result
        finally:
            if result is _AGAIN:  # Also if the contract fails, since the next turn may make the call again.
                round.doubt_final_calls()

    async def _finish_with_result(self, id: str, text: str) -> Any:
        """Like `_finish`, for a final tool's result. The transcript gets it as the agent's own last word."""
        task = self.task
        if (output := self._finish(id, without_markup(text))) is _AGAIN:
            return _AGAIN
        methods, accept = answer_hooks(task), output_check(task.expected)
        is_past = task.ended_before or task.run.log.left_out(task.path, task.count) is not None
        try:
            vetted = await recorded_verdict(self.ctx, id, "after_contract", methods, output, accept, is_past)
        except Revise as revise:
            self._send_back(f"withheld: {revise}", f"That result was withheld as your answer. {revise}")
            return _AGAIN
        said, limit = as_text(vetted), self.agent.max_result_chars
        if not said.strip() or (limit and len(said) > limit):
            said = "(The result above was my answer.)"
        self.transcript.add("assistant", [{"type": "text", "text": inert(said)}])
        task.vetted = vetted
        return vetted

    def _send_back(self, problem: str, told: str) -> None:
        self.rejections += 1
        task = self.task
        if self.rejections > self.agent.output_retries and not task.run.log.goes_past(task.path, task.count):
            raise InvalidOutput(f"after {self.rejections} tries the answer is still {problem}")
        self.transcript.say(inert(told))

    def _take_results(self, reply: r.ModelReplied, round: ToolRound) -> None:
        transcript, results, search = self.transcript, round.results, round.offer.search
        limit = self.agent.max_result_chars
        for result in results:
            if result.media:
                transcript.has_media = True
            if limit and len(result.text) > limit:
                index = results.index(result)
                name = round.calls[index]["name"]
                results[index] = shortened(self.ctx, transcript, round.ids[index], name, result, limit)
                self._use_offer(self.usual_offer)
        blocks = result_blocks(round.calls, results)
        if search and search.load(transcript, round.calls, blocks):
            self._use_offer(self.usual_offer)
        transcript.add("user", blocks)
        if round.is_plain and not search:
            transcript.plain_until = len(transcript.entries)
        if self.task.seat is not None:
            round.tell_peers(self.task.seat, reply)


def _error_for(reply: r.ModelReplied) -> Exception:
    """For a reply that ends its contract without an answer."""
    if (reason := reply.stop_reason) in (BLOCKED, HOOK_FAILED):
        return (Blocked if reason == BLOCKED else HookFailed)(reply.detail)
    if reason == "refusal":
        return ModelError(f"the model declined to answer (refusal). {reply.detail}".strip())
    if reason in TRUNCATED:
        return ModelError(TRUNCATED[reason], partial=text_of(reply.content))
    return ModelError(f"the model stopped for an unknown reason: {reason}")


# Many programs have no peers, or no tools. These are cached, since an import statement takes a microsecond.


@cache
def _exits_class() -> type[Exits]:
    from remit.actors.agent.exits import Exits

    return Exits


@cache
def _round_class() -> type[ToolRound]:
    from remit.actors.agent.tool_round import ToolRound

    return ToolRound
