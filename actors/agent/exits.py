"""The tools by which an agent gives its contract up: a handoff to a peer, and an escalation."""

from __future__ import annotations

from remit.actors.core.context import Context
from remit.actors.core.contract_hooks import vetted_handoff
from remit.actors.core.exceptions import Escalate
from remit.actors.journal import records as r
from remit.protocol.content import Block, ToolResult
from remit.protocol.errors import Blocked, Revise, suggest
from remit.protocol.messages import Handoff
from remit.protocol.roles import Role

TRANSFER = "transfer_to_"
ESCALATE = "escalate"


class Exits:
    """For one contract of an agent."""

    __slots__ = ("_ctx", "_role", "_was_warned")

    def __init__(self, ctx: Context, role: Role | None) -> None:
        self._ctx, self._role, self._was_warned = ctx, role, False

    def is_one(self, name: str) -> bool:
        if name == ESCALATE:
            return self._role is not None and bool(self._role.escalates_when)
        return self._ctx.task.seat is not None and name.startswith(TRANSFER)

    async def take(
        self, calls: list[Block], exits: list[int], ids: list[str], results: dict[int, ToolResult]
    ) -> Handoff | None:
        """Act on the first handoff or escalation that is allowed. Every other gets an error result."""
        task, was_warned = self._ctx.task, self._was_warned
        leaving: Handoff | Escalate | None = None
        for index in exits:
            name, arguments = calls[index]["name"], calls[index]["input"]
            reason, problem = str(arguments.get("reason", "")), None
            if leaving is not None:
                problem = "Not done: an earlier call of this turn has already passed the work on."
            elif name == ESCALATE and self._role is not None:
                if reason in (allowed := self._role.escalates_when):
                    leaving = Escalate(f"{reason}: {arguments.get('detail', '')}", reason=reason)
                else:
                    problem = f"You may not escalate for {reason!r}. {suggest(reason, allowed)}"
            elif task.seat is not None:
                refusal = task.seat.refusal(target := name.removeprefix(TRANSFER))
                # At the depth limit the owner is told once. If it insists, the supervisor ends the run.
                if refusal is None or (refusal.code == "depth" and was_warned):
                    leaving = task.vetted = Handoff(target, reason)
                if refusal is not None:
                    self._was_warned |= refusal.code == "depth"
                    advice = ". Answer as best you can." if refusal.code == "depth" else ""
                    problem = f"Refused: {refusal.message}{advice}"
                elif task.hooks.before_handoff or task.run.log.is_replay:
                    assert isinstance(leaving, Handoff)
                    try:
                        vetting = vetted_handoff(self._ctx, task.hooks, ids[index], leaving, task.ended_before)
                        leaving = task.vetted = await vetting
                    except (Blocked, Revise) as veto:
                        leaving, problem = None, f"Refused: {veto}"
            results[index] = ToolResult(problem or "Passed on.", problem is not None)
            if problem is not None:
                step = task.run.log.step(r.EFFECT, ids[index], task.actor_name)
                step.once(r.ToolReturned, name, problem, True, [], False)
        if isinstance(leaving, Escalate):
            raise leaving
        return leaving


def transfer_spec(target: str, why: str) -> Block:
    reason = {"type": "string", "description": "Why, and what they need to know."}
    return {
        "name": TRANSFER + target,
        "description": f"Hand this over to {target}, who then takes it on in your place. {why}".strip(),
        "input_schema": {"type": "object", "properties": {"reason": reason}, "required": ["reason"]},
    }


def escalation_spec(role: Role) -> Block:
    properties = {"reason": {"type": "string", "enum": list(role.escalates_when)}, "detail": {"type": "string"}}
    return {
        "name": ESCALATE,
        "description": "Stop, and pass this up to whoever gave it to you.",
        "input_schema": {"type": "object", "properties": properties, "required": ["reason", "detail"]},
    }
