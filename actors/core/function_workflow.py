"""`@workflow`: an async function as a topology."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeAlias, Unpack, overload

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.options import CommonOptions, Options
from remit.protocol.generics import Out, OutputType
from remit.protocol.messages import Contract, Handoff

# A handoff passes the contract on, so it is never the output.
Handler: TypeAlias = Callable[[Context, Contract], Awaitable[Out | Handoff]]


class FunctionWorkflow(Workflow[Out]):
    """What `@workflow` makes."""

    def __init__(
        self, name: str, fn: Handler, members: Iterable[Definition] = (), **options: Unpack[Options[Out]]
    ) -> None:
        options.setdefault("description", inspect.getdoc(fn) or "")
        super().__init__(name, members, **options)
        if not inspect.iscoroutinefunction(fn):
            raise self.fault("a workflow is `async def fn(ctx, contract)`. For plain code use Worker.")
        self.fn = fn

    def members(self) -> Sequence[Definition]:
        return self._listed

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        return await self.fn(ctx, contract)


@overload
def workflow(fn: Handler[Out], /) -> Workflow[Out]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    members: Iterable[Definition] = (),
    output: None = None,
    **options: Unpack[CommonOptions],
) -> Callable[[Handler[Out]], Workflow[Out]]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    members: Iterable[Definition] = (),
    output: OutputType[Out] | None,
    **options: Unpack[CommonOptions],
) -> Callable[[Handler], Workflow[Out]]: ...
def workflow(fn: Handler | None = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Turn `async def fn(ctx, contract)` into a workflow. List in `members=` the actors that it delegates to."""

    def define(fn: Handler) -> Workflow:
        return FunctionWorkflow(name or fn.__name__, fn, **options)

    return define if fn is None else define(fn)
