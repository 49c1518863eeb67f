"""The tools by which an agent gives its contract up: a handoff to a peer, and an escalation."""

from __future__ import annotations

from typing import Any

from remit.actors.core.context import Context
from remit.actors.core.contract_hooks import vetted_handoff
from remit.actors.core.exceptions import Escalate
from remit.actors.core.output import InvalidOutput, Output
from remit.actors.core.seat import Seat, TypedReason, checked_payload
from remit.actors.journal import records as r
from remit.protocol.content import ESCALATE, TRANSFER, Block, ToolResult
from remit.protocol.errors import Blocked, Revise, suggest
from remit.protocol.framing import as_json, as_text, without_markup
from remit.protocol.messages import Handoff
from remit.protocol.property_names import renamed_keys, renamed_schema, stand_ins
from remit.protocol.roles import Role
from remit.protocol.schemas import fields_in

_PASSED_ON = ToolResult("Passed on.")


class Exits:
    """For one contract of an agent."""

    def __init__(self, ctx: Context, role: Role | None) -> None:
        self._ctx, self._role, self._was_warned = ctx, role, False

    def is_one(self, name: str, id: str) -> bool:
        if name == ESCALATE:
            return self._role is not None and bool(self._role.escalates_when)
        if (seat := self._ctx.task.seat) is None or not name.startswith(TRANSFER):
            return False
        target = name.removeprefix(TRANSFER)
        if target in seat.rules.allowed.get(seat.state.owner, ()) and seat.rules.policies[seat.state.owner] != "finish":
            return True
        if self._was_taken(id):
            return True
        # Any other peer's name is a handoff to refuse, unless the agent has a tool of that name.
        agent: Any = self._ctx.definition
        return target in seat.rules.policies and all(tool.name != name for tool in agent.declared_tools())

    def _was_taken(self, id: str) -> bool:
        """In a task that had completed, a call without a result is the handoff. It stands, whatever the rules."""
        task = self._ctx.task
        return task.ended_before and task.status is None and not ((step := task.run.log.recorded(id)) and step.records)

    async def take(
        self, calls: list[Block], exits: list[int], ids: list[str], results: list[ToolResult]
    ) -> Handoff | None:
        """Act on the first handoff or escalation that is allowed. Every other gets an error result."""
        task, was_warned = self._ctx.task, self._was_warned
        leaving: Handoff | Escalate | None = None
        for index in exits:
            name, arguments = calls[index]["name"], calls[index]["input"]
            reason, problem = without_markup(as_text(arguments.get("reason", ""))), None
            refused = (step := task.run.log.recorded(ids[index])) and step.last(r.ToolReturned)
            if leaving is not None:
                problem = "Not done: an earlier call of this turn has already passed the work on."
            elif name == ESCALATE and self._role is not None:
                if reason in (allowed := self._role.escalates_when) and not refused:
                    detail = as_text(arguments.get("detail", ""))
                    leaving = Escalate(without_markup(f"{reason}: {detail}"), reason=reason)
                else:
                    problem = f"You may not escalate for {reason!r}. {suggest(reason, allowed)}"
            elif task.seat is not None:
                target = name.removeprefix(TRANSFER)
                refusal = None if self._was_taken(ids[index]) else task.seat.refusal(target)
                # At the depth limit the owner is told once. If it insists, the supervisor ends the run.
                if refusal is not None:
                    if refusal.code == "depth" and was_warned and not task.run.log.goes_past(task.path, task.count):
                        leaving = task.vetted = Handoff.assembled({"target": target, "reason": reason})
                    self._was_warned |= refusal.code == "depth"
                    advice = ". Answer as best you can." if refusal.code == "depth" else ""
                    problem = f"Refused: {refusal.message}{advice}"
                elif not refused:
                    id, is_replay = ids[index], task.run.log.is_replay
                    try:
                        fields = {"target": target, "reason": reason}
                        if task.seat.guards or is_replay:
                            fields["input"] = await self._pass_guard(task.seat, id, target, arguments)
                        leaving = Handoff.assembled(fields)
                        if task.hooks.before_handoff or is_replay:
                            leaving = await vetted_handoff(self._ctx, task.hooks, id, leaving, task.ended_before)
                        task.vetted = leaving
                    except (Blocked, Revise) as veto:
                        leaving, problem = None, f"Refused: {veto}"
            if refused:
                problem = refused.text
            results[index] = (
                _PASSED_ON if problem is None else ToolResult(problem, refused.is_error if refused else True)
            )
            if problem is not None:
                step = task.run.log.step(r.EFFECT, ids[index], task.actor_name)
                step.once(r.ToolReturned, name, problem, True, [], False, calls[index]["id"])
        if isinstance(leaving, Escalate):
            raise leaving
        return leaving

    async def _pass_guard(self, seat: Seat, id: str, target: str, arguments: dict[str, Any]) -> Any:
        """The payload of the call `id`. Raises `Blocked` if its edge refuses it, also in a replay under other code."""
        task = self._ctx.task
        log, guard = task.run.log, seat.guards.get(target)
        refused = log.step(r.VALUE, f"{id}.refused", task.actor_name)
        if (kept := refused.last(r.ValueKept)) is not None:
            raise Blocked(kept.value)
        if guard is None:
            return None
        is_past = task.ended_before or task.replay_only or log.has_hook_steps(id)
        is_open, payload = await seat.is_open(self._ctx, id, target, is_past), None
        problem = f"the handoff to {target!r} is not open now. Go on without it." if is_open is False else None
        if problem is None and guard.payload is not None:
            try:
                payload = _payload_in(arguments, guard.payload)
            except InvalidOutput as error:
                if is_past:
                    return arguments.get("input")  # The supervisor knows whether it was accepted.
                problem = f"`input` is {error}. Put that right and call again."
        if problem is not None:
            raise Blocked(refused.write(r.ValueKept, problem).value)
        seat.cleared = (target, payload) if is_open else None
        return payload


def _payload_in(arguments: dict[str, Any], payload: Output) -> Any:
    if "input" not in arguments:
        raise InvalidOutput("missing")
    if isinstance(given := arguments["input"], str):
        return checked_payload(payload, without_markup(given))
    if names := stand_ins(fields_in(payload.schema)):
        given = renamed_keys(given, {stand_in: real for real, stand_in in names.items()})
    # As JSON, in which a strict model takes a date as text.
    return checked_payload(payload, given if payload.type is str else without_markup(as_json(given).decode()))


def transfer_spec(target: str, why: str) -> Block:
    reason = {"type": "string", "description": "Why, and what they need to know."}
    schema: dict[str, Any] = {"type": "object", "properties": {"reason": reason}, "required": ["reason"]}
    if isinstance(why, TypedReason):
        payload = schema["properties"]["input"] = dict(why.payload.schema or {"type": "string"})
        schema["required"].append("input")
        # References are from the root.
        schema |= {key: payload.pop(key) for key in ("$defs", "definitions") if key in payload}
        schema = renamed_schema(schema, stand_ins(fields_in(schema)))
    return {
        "name": TRANSFER + target,
        "description": f"Hand this over to {target}, who then takes it on in your place. {why}".strip(),
        "input_schema": schema,
    }


def escalation_spec(role: Role) -> Block:
    properties = {"reason": {"type": "string", "enum": list(role.escalates_when)}, "detail": {"type": "string"}}
    return {
        "name": ESCALATE,
        "description": "Stop, and pass this up to whoever gave it to you.",
        "input_schema": {"type": "object", "properties": properties, "required": ["reason", "detail"]},
    }
