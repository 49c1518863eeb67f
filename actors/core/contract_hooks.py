"""What hooks may do to a contract before it is handled, and to its output or handoff after."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from remit.actors.core.hook_calls import HookFailed, recorded_verdict, wrong_value
from remit.actors.core.hooks import HookChain, HookMethod
from remit.actors.core.output import InvalidOutput, Output
from remit.protocol.framing import as_text
from remit.protocol.messages import Carried, Contract, Handoff

_CHANGEABLE = ("goal", "input", "context", "attachments", "acceptance")


async def vetted_contract(ctx: Any, hooks: HookChain, contract: Contract, is_past: bool) -> Contract:
    id, methods = contract.task_id, hooks.before_contract
    vetted: Contract = await recorded_verdict(
        ctx, id, "before_contract", methods, contract, _accept_contract, is_past, False
    )
    if vetted is contract:
        return contract
    # One from the record has the grant and deadline of that time, and today's hold.
    return contract.model_copy(update={field: getattr(vetted, field) for field in _CHANGEABLE})


def _accept_contract(method: HookMethod, before: Contract, given: Any) -> Contract:
    if isinstance(given, str):
        given = before.model_copy(update={"goal": given})
    if not isinstance(given, Contract):
        raise wrong_value(method, given, "a goal as text or a Contract")
    if fixed := [name for name, value in before if name not in _CHANGEABLE and getattr(given, name) != value]:
        raise HookFailed(f"{method.label} may change {', '.join(_CHANGEABLE)}, but not {fixed[0]}.")
    changes: dict[str, Any] = vars(Carried(**{name: getattr(given, name) for name in Carried.model_fields}))
    # Code reads `input` and models read `goal`, so neither may keep what was taken out of the other.
    if given.input is not before.input and given.input is not None:
        changes = changes | {"goal": as_text(given.input)}
    elif given.goal != before.goal and before.goal == as_text(before.input):
        changes = changes | {"input": None}
    return given.model_copy(update=changes)


def output_check(expected: Output | None) -> Callable[[HookMethod, Any, Any], Any]:
    """Checks what `after_contract` gave in place of an output."""

    def accept(method: HookMethod, _before: Any, given: Any) -> Any:
        if isinstance(given, Handoff):
            raise HookFailed(f"{method.label} returned a Handoff. A hook cannot change who owns the run.")
        try:
            return given if expected is None else expected.check(given)
        except InvalidOutput as error:
            raise HookFailed(f"{method.label} returned an output that is {error}") from error

    return accept


async def vetted_handoff(ctx: Any, hooks: HookChain, id: str, handoff: Handoff, is_past: bool) -> Handoff:
    """Raises `Blocked` if a hook vetoes it."""
    methods = hooks.before_handoff
    vetted: Handoff = await recorded_verdict(ctx, id, "before_handoff", methods, handoff, _accept_handoff, is_past)
    return vetted


def _accept_handoff(method: HookMethod, before: Handoff, given: Any) -> Handoff:
    if not isinstance(given, Handoff):
        raise wrong_value(method, given, "a Handoff")
    if given.target != before.target:
        raise HookFailed(f"{method.label} changed the target. A hook cannot change who owns the run; raise Blocked.")
    return given
