"""What hooks may do to a contract before it is handled, and to its output or handoff after."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from remit.actors.core.hook_calls import HookFailed, recorded_verdict, wrong_value
from remit.actors.core.hooks import HookChain, HookMethod
from remit.actors.core.output import InvalidOutput, Output
from remit.actors.journal.records import VALUE, ValueKept
from remit.protocol.framing import as_text
from remit.protocol.messages import Carried, Contract, Handoff

_CHANGEABLE = ("goal", "input", "context", "attachments", "acceptance")


async def vetted_contract(ctx: Any, hooks: HookChain, contract: Contract, is_past: bool) -> Contract:
    id, methods = contract.task_id, hooks.before_contract
    accept = _accept_contract if contract.input is None or contract.goal != as_text(contract.input) else _accept_value
    vetted: Contract = await recorded_verdict(ctx, id, "before_contract", methods, contract, accept, is_past, False)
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
    return given.model_copy(update=changes)


def _accept_value(method: HookMethod, before: Contract, given: Any) -> Contract:
    """The goal is the input's JSON. Code reads one and models the other, so neither may keep what the other lost."""
    vetted = _accept_contract(method, before, given)
    if vetted.input is None:
        return vetted
    as_json = as_text(vetted.input)
    has_new_goal = as_json == before.goal != vetted.goal
    return vetted.model_copy(update={"input": None} if has_new_goal else {"goal": as_json})


def answer_hooks(task: Any) -> tuple[HookMethod, ...]:
    """The `after_contract` hooks of a task, then those of each task above whose output this one's will be."""
    methods: tuple[HookMethod, ...] = task.hooks.after_contract
    while (task := task.answers_for) is not None:
        ctx = task.actor.tree.context_for(task)
        for each in task.hooks.after_contract:
            call = partial(_in_context, each.call, ctx)
            methods += (HookMethod(each.hook, call, f"{each.key}-{task.level}", each.label, each.is_async),)
    return methods


def has_passed_senders_hooks(task: Any) -> bool:
    """Call as a final contract completes. A hook that was deployed after that has not seen its output."""
    today = [method.key for method in task.answers_for.hooks.after_contract]
    step = task.run.log.step(VALUE, f"{task.path}.passed", task.actor_name)
    if step.records:
        return set(today) <= set(step.once(ValueKept, today).value)
    if task.ended_before or task.replay_only:
        return False
    step.write(ValueKept, today)
    return True


def _in_context(call: Callable[[Any, Any], Any], ctx: Any, ctx_below: Any, output: Any) -> Any:
    return call(ctx, output)


def output_check(expected: Output | None) -> Callable[[HookMethod, Any, Any], Any]:
    """Checks what `after_contract` gave in place of an output."""

    def accept(method: HookMethod, before: Any, given: Any) -> Any:
        if isinstance(given, Handoff):
            raise HookFailed(f"{method.label} returned a Handoff. A hook cannot change who owns the run.")
        if expected is None and isinstance(before, str) and not isinstance(given, str):
            raise HookFailed(f"{method.label} returned a {type(given).__name__} in place of a text.")
        try:
            return given if expected is None else expected.check(given)
        except InvalidOutput as error:
            raise HookFailed(f"{method.label} returned an output that is {error}") from error

    return accept


def vetted_handoff(ctx: Any, hooks: HookChain, id: str, handoff: Handoff, is_past: bool) -> Awaitable[Handoff]:
    """Raises `Blocked` if a hook vetoes it. The contract's end follows at once, unless a hook stands round it."""
    methods, notes_pass = hooks.before_handoff, bool(hooks.around_contract)
    return recorded_verdict(ctx, id, "before_handoff", methods, handoff, accept_handoff, is_past, notes_pass)


def accept_handoff(method: HookMethod, before: Handoff, given: Any) -> Handoff:
    if not isinstance(given, Handoff):
        raise wrong_value(method, given, "a Handoff")
    if given.target != before.target:
        raise HookFailed(f"{method.label} changed the target. A hook cannot change who owns the run; raise Blocked.")
    return given if given.input is not None else given.model_copy(update={"input": before.input})
