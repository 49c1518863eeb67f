"""What a fast-agent hook is given. Its own contexts lead to its agent and runner, which have no counterpart here."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from textwrap import dedent
from types import ModuleType
from typing import TYPE_CHECKING, Any

from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.options import can_take

if TYPE_CHECKING:
    from remit.cards.hook_messages import HookMessage

_MISSING = {
    "load_message_history": "Remit's history only grows. To change what a model is sent, use a Hook's before_model.",
    "get_agent": "Agents are reached by contracts. Use ctx.delegate in a Hook.",
    "agent_registry": "Agents are reached by contracts. Use ctx.delegate in a Hook.",
    "usage": "A Hook's after_model is shown each reply's tokens and cost.",
    "request_params": "A Hook's before_model is shown the request.",
    "delta_messages": "A Hook's before_model is shown the request.",
    **dict.fromkeys(("agent", "runner", "context", "config"), "That is one of fast-agent's own objects. Write a Hook."),
}


class UnsupportedUse(DefinitionError):
    """A hook did what only fast-agent can do. That is no verdict of the hook's, so it fails the contract."""


def _unsupported(name: str) -> UnsupportedUse:
    return UnsupportedUse(f"the hook uses ctx.{name}, which Remit cannot give it. {_MISSING[name]}")


@dataclass
class AgentLifecycleContext:
    agent_name: str
    hook_type: str

    def __getattr__(self, name: str) -> Any:
        if name in _MISSING:
            raise _unsupported(name)
        raise AttributeError(f"a hook's context has no {name!r}. {suggest(name, vars(self))}")


@dataclass
class HookContext(AgentLifecycleContext):
    """`iteration` counts the rounds of tool calls so far in this turn. `message_history` is a copy."""

    message: "HookMessage"
    iteration: int
    _read_history: "Callable[[], list[HookMessage]]"

    @cached_property
    def message_history(self) -> "list[HookMessage]":
        return self._read_history()

    def require_history_unchanged(self) -> None:
        """Else a hook that redacts the copy would seem to work."""
        if "message_history" in vars(self) and self.message_history != self._read_history():
            raise UnsupportedUse(f"the hook changed ctx.message_history. {_MISSING['load_message_history']}")

    @property
    def is_turn_complete(self) -> bool:
        return self.message.stop_reason not in ("toolUse", None)


def require_runnable(function: Any) -> None:
    """Finds at load what the function's own body shows. What its helpers do is found when they run."""
    if not can_take(function, 1):
        raise DefinitionError("expected a function that takes one argument, as in `async def hook(ctx)`.")
    try:
        tree = ast.parse(dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return
    context = next(iter(inspect.signature(function).parameters), "")
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == context and node.attr in _MISSING:
            raise _unsupported(node.attr)


@contextmanager
def context_types_importable() -> Iterator[None]:
    """Most hook files import these two types for their annotations, and need nothing else of fast-agent."""
    if "fast_agent" in sys.modules or find_spec("fast_agent"):
        yield
        return
    hooks = "fast_agent.hooks"
    names = ("fast_agent", hooks, f"{hooks}.hook_context", f"{hooks}.lifecycle_hook_context")
    for name in names:
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(HookContext=HookContext, AgentLifecycleContext=AgentLifecycleContext, __path__=[])
    try:
        yield
    except DefinitionError as error:
        if isinstance(cause := error.__cause__, ImportError) and (cause.name or "").startswith("fast_agent"):
            advice = "Of fast-agent, Remit provides only HookContext and AgentLifecycleContext. Remove that import."
            raise DefinitionError(f"{error}. {advice}") from cause
        raise
    finally:
        for name in names:
            sys.modules.pop(name, None)
