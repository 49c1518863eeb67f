"""Plain code as an actor."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import pykka

from remit.actors.core.copying import copy_of_data
from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import Crash
from remit.actors.core.final_steps import run_final_step
from remit.actors.core.options import Options
from remit.protocol.generics import Out
from remit.protocol.messages import Contract
from remit.protocol.options import checked_except

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.core.context import Context


class Worker(Definition[Out]):
    """An actor that is a plain function.

    `fn(contract)`, sync or async, journaled like a tool call. With a parameter named `ctx` it gets the context too.

    `fn` may be a pykka actor, which is asked the contract: a ref, or a class that the system starts and supervises.
    """

    @checked_except("fn")
    def __init__(
        self,
        name: str,
        fn: Callable[..., Any] | pykka.ActorRef[Any] | type[pykka.Actor],
        idempotent: bool = False,
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        self.fn: Any = fn
        self.idempotent, self.is_unrepeatable = idempotent, not idempotent
        self._owns_actor = isinstance(fn, type) and issubclass(fn, pykka.Actor)
        self._asks = self._owns_actor or isinstance(fn, pykka.ActorRef)
        if not self._asks and not callable(fn):
            raise self.fault(f"fn must be a function of the contract, or a pykka actor, not {fn!r}.")
        names = list(inspect.signature(fn).parameters) if inspect.isroutine(fn) and not inspect.isbuiltin(fn) else []
        self._ctx_at = names.index("ctx") if "ctx" in names and len(names) > 1 else None
        if inspect.isfunction(fn) and not self.description:
            self.description = inspect.getdoc(fn) or ""

    def most_calls(self, calls: Callable[[Definition], float]) -> float:
        return 0 if self._ctx_at is None else super().most_calls(calls)

    async def start(self, actor: Actor) -> Any:
        return self.fn.start() if self._owns_actor else self.fn

    async def stop(self, resource: Any) -> None:
        if self._owns_actor:
            await asyncio.to_thread(resource.stop)

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        if contract.input is not None:
            # A replay does not run it again, so what it changed in its input must not reach its sender.
            contract = ctx.task.contract = contract.model_copy(update={"input": copy_of_data(contract.input, {})})
        fn, args = self.fn, [contract]
        if self._asks:
            if self._owns_actor and not ctx.resource.is_alive():
                # Nothing has been sent yet, so the contract can wait for the restart and be replayed.
                ctx.task.actor.crash(Crash(f"the pykka actor behind {self.name!r} has died"))
                await ctx.task.when_closed()
            fn = ctx.resource.ask
        elif self._ctx_at is not None:
            args.insert(self._ctx_at, ctx)  # type: ignore[arg-type]
        # Its input is the contract, which has been compared with the record already.
        return await run_final_step(ctx, ctx.task.next_step(), self.name, None, fn, args, self.idempotent)
