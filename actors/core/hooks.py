"""Hooks: policy that stands round every contract, model call, tool call and handoff. Tracing is one."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from remit.protocol.errors import DefinitionError

if TYPE_CHECKING:
    from remit.actors.models.base import Model, Reply, Request
    from remit.protocol.content import ToolCall, ToolResult
    from remit.protocol.messages import Contract, Handoff

_KEPT_CHAINS = 1_024


class Hook:
    """Subclass it, override what you need, and list it in `hooks=` of a `System` or of any definition.

    A method may be sync or async, and `ctx` is a `Context`. Returning `None` passes what it was shown, and a value
    replaces that. It may raise `Blocked` or `Revise`. Anything else that it raises fails the contract.
    """

    holds_stream = True
    """Whether streamed text is held until it has passed `after_model` and `after_contract`."""
    described_as = "an instance of a Hook subclass"

    def on_submit(self, goal: Any, principal: str | None) -> Any:
        """Before anything of a run is stored. May give another goal. One of plain data is shown as texts."""

    def before_contract(self, ctx: Any, contract: Contract) -> Any:
        """May give another goal as text, or a copy of the contract with another goal, input, context or attachments."""

    def after_contract(self, ctx: Any, output: Any) -> Any:
        """May give another output."""

    def before_model(self, ctx: Any, request: Request) -> Any:
        """May give `request.replace(...)`, or change messages and tools in place. Neither is remembered."""

    def after_model(self, ctx: Any, reply: Reply) -> Any:
        """May give another text, or another `Reply`."""

    def before_tool(self, ctx: Any, call: ToolCall) -> Any:
        """May give a `ToolCall` with other arguments, or a text or `ToolResult` in place of making the call."""

    def after_tool(self, ctx: Any, call: ToolCall, result: ToolResult) -> Any:
        """May give another text, or another `ToolResult`."""

    def before_handoff(self, ctx: Any, handoff: Handoff) -> Any:
        """May give a `Handoff` to the same target with another reason, context or input."""

    # For what must span the work, such as a timer. Each awaits `proceed`, and returns what that gave.

    async def around_contract(self, ctx: Any, contract: Contract, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Like the handler that it stands round, this runs again in a replay."""
        return await proceed()

    async def around_model(
        self, ctx: Any, model: Model, request: Request, proceed: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        """It stands round the call of one model, with its retries. It may not delegate, ask, wait or take a step."""
        return await proceed()

    async def around_tool(self, ctx: Any, call: ToolCall, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        """It stands round the other tool hooks, the checks and the approval too. It may not delegate, ask and so on."""
        return await proceed()

    def on_park(self, run_id: str) -> None:
        """Every branch of the run now waits. Calls of `proceed` that are under way stay so, perhaps for days."""

    def on_wake(self, run_id: str) -> None:
        """A parked run goes on where it stood."""


_METHODS = [name for name, value in vars(Hook).items() if inspect.isfunction(value)]


class HookMethod:
    """One hook's method for one seam. `key` is its part in step ids, and `label` is for errors."""

    __slots__ = ("call", "hook", "is_async", "key", "label")

    def __init__(self, hook: Hook, call: Callable[..., Any], key: str, label: str, is_async: bool) -> None:
        self.hook, self.call, self.is_async = hook, call, is_async
        self.key, self.label = key, label


class HookChain:
    """The hooks that bind a piece of work, by seam, in the order in which they are called.

    `definitions` names those whose hooks are among them. `unbound` hooks have delegated the work, so they are left out.
    """

    def __init__(self, hooks: Iterable[Hook], definitions: tuple[str, ...] = (), unbound: tuple[Hook, ...] = ()):
        self.hooks = tuple({id(hook): hook for hook in hooks if not any(hook is each for each in unbound)}.values())
        self.definitions, self.unbound = definitions, unbound
        self._derived: dict[object, HookChain] = {}
        self.on_submit = self._at("on_submit")
        self.before_contract, self.after_contract = self._at("before_contract"), self._at("after_contract")[::-1]
        self.before_model, self.after_model = self._at("before_model"), self._at("after_model")[::-1]
        self.before_tool, self.after_tool = self._at("before_tool"), self._at("after_tool")[::-1]
        self.before_handoff = self._at("before_handoff")
        self.around_contract = self._at("around_contract")
        self.around_model, self.around_tool = self._at("around_model"), self._at("around_tool")
        self.awaits_on_submit = any(method.is_async for method in self.on_submit)
        # A seam with no hook costs its callers one test of these.
        self.at_contract = any((self.before_contract, self.after_contract, self.before_handoff))
        self.after_reply = self.after_model + self.after_contract
        self.at_tool = any((self.after_tool, self.around_tool))
        self.may_withhold_call = any(not hasattr(each.hook, "only_observes") for each in self.around_model)
        """Whether an `around_model` could keep a request from its model, or the reply from its agent."""
        self.holds_output = any(method.hook.holds_stream for method in self.after_contract)
        self.holds_stream = any(method.hook.holds_stream for method in (*self.after_model, *self.after_contract))

    def _at(self, seam: str) -> tuple[HookMethod, ...]:
        methods: dict[str, HookMethod] = {}
        for hook in self.hooks:
            if getattr(call := getattr(hook, seam), "__func__", None) is not vars(Hook)[seam]:
                key = f"{seam}-{type(hook).__name__}"
                while key in methods:
                    key += "_"
                methods[key] = HookMethod(
                    hook, call, key, f"{type(hook).__name__}.{seam}", inspect.iscoroutinefunction(call)
                )
        return tuple(methods.values())

    def plus(self, name: str, hooks: Sequence[Hook]) -> HookChain:
        """With the hooks of the definition of this name, which come inside these."""
        key = (name, *map(id, hooks))
        if (chain := self._derived.get(key)) is None:
            if len(self._derived) >= _KEPT_CHAINS:
                self._derived.clear()
            chain = self._derived[key] = HookChain([*self.hooks, *hooks], (*self.definitions, name), self.unbound)
        return chain

    def without(self, hook: Hook) -> HookChain:
        if (chain := self._derived.get(key := id(hook))) is None:
            chain = self._derived[key] = HookChain(self.hooks, self.definitions, (*self.unbound, hook))
        return chain

    def tell(self, event: Literal["on_park", "on_wake"], run_id: str) -> None:
        """These decide nothing, so one that raises does not keep the run from parking or waking."""
        for hook in self.hooks:
            try:
                getattr(hook, event)(run_id)
            except Exception:
                logging.getLogger("remit").exception("run %s: %s of %r raised", run_id, event, hook)


NO_HOOKS = HookChain(())


def check_hooks(subject: object, hooks: Iterable[Hook]) -> None:
    """A method with a slip in its name would never be called, and so a guard would let everything through."""
    from difflib import get_close_matches

    for hook in hooks:
        for name in dir(hook):
            where = f"{subject}: {type(hook).__name__}.{name}"
            if name in _METHODS:
                _check_parameters(where, getattr(hook, name), list(inspect.signature(vars(Hook)[name]).parameters)[1:])
            elif name[0] != "_" and callable(getattr(type(hook), name, None)):
                looks_like_one = name.startswith(("before_", "after_", "around_"))
                if near := get_close_matches(name, _METHODS, n=1, cutoff=0 if looks_like_one else 0.75):
                    advice = f"Did you mean {near[0]!r}? Begin a helper's name with '_'."
                    raise DefinitionError(f"{where} is not a method that Remit calls. {advice}")
            elif (
                name != "holds_stream"
                and name.startswith("hold")
                and get_close_matches(name, ["holds_stream"], cutoff=0.85)
            ):
                raise DefinitionError(f"{where} is not an option that Remit reads. Did you mean 'holds_stream'?")


def _check_parameters(where: str, method: Any, wanted: list[str]) -> None:
    """They are passed by their places, so their names are free. But `ctx` out of its place, or a swap, is a slip."""
    try:
        given = inspect.signature(method).bind(*wanted).arguments
    except TypeError:
        given = None
    moved = {(name, got) for name, got in (given or {}).items() if name in ("ctx", *wanted) and got in wanted}
    if given is None or any(name != got and ("ctx" in (name, got) or (got, name) in moved) for name, got in moved):
        raise DefinitionError(f"{where} must take (self, {', '.join(wanted)}).")
