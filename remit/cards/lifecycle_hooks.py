"""fast-agent's `lifecycle_hooks`, which run when the agent's actor starts and stops."""

import logging
from collections.abc import Callable, Mapping
from inspect import isawaitable
from typing import Any

from remit.actors.agent import agent
from remit.actors.agent.runner import AgentRunner
from remit.actors.core.actor import Actor
from remit.cards.hook_contexts import AgentLifecycleContext


def agent_class_with(functions: Mapping[str, Callable[[AgentLifecycleContext], Any]]) -> type:
    """A class, so that a copy made with `replace` keeps them."""

    async def call(name: str, event: str) -> None:
        if event in functions and isawaitable(given := functions[event](AgentLifecycleContext(name, event))):
            await given

    class HookedAgent(agent.Agent):
        async def start(self, actor: Actor) -> AgentRunner:
            runner = await super().start(actor)
            try:
                await call(self.name, "on_start")
            except Exception as error:
                raise self.fault(f"its on_start hook raised {type(error).__name__}: {error}") from error
            return runner

        async def stop(self, resource: Any) -> None:
            try:
                await call(self.name, "on_shutdown")
            except Exception:
                logging.getLogger("remit").exception("the on_shutdown hook of %s raised", self.name)
            await super().stop(resource)

    HookedAgent.__name__ = "Agent"  # A run records its actors' kinds, and adding a hook must not refuse it.
    return HookedAgent
