"""Definitions: what an actor is, apart from any system that runs it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from remit.actors.core.output import Output, output_for
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.messages import Contract
from remit.protocol.options import require_at_least, require_choice, require_known, require_type
from remit.protocol.roles import Role

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.core.context import Context

# Names become parts of tool names, so they keep to what every model API accepts there.
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,100}")
_STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")


@dataclass(frozen=True, slots=True)
class Supervision:
    """How a supervisor restarts its members. More than `max_restarts` in `within` seconds moves the failure up.

    The pause before a restart begins at `backoff` seconds and doubles with each recent one, up to `max_backoff`.
    """

    strategy: Literal["one_for_one", "one_for_all", "rest_for_one"] = "one_for_one"
    max_restarts: int = 3
    within: float = 5.0
    backoff: float = 0.05
    max_backoff: float = 1.0

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise DefinitionError(f"no restart strategy {self.strategy!r}. {suggest(self.strategy, _STRATEGIES)}")
        numbers = {name: getattr(self, name) for name in ("max_restarts", "within", "backoff", "max_backoff")}
        require_type("Supervision", int | float, **numbers)
        require_at_least("Supervision", 0, **numbers)


class Options(TypedDict, total=False):
    """What every definition takes by keyword."""

    description: str
    output: Any
    role: Role | None
    budget: Budget | None
    retries: int
    max_concurrency: int | None
    mailbox_size: int
    supervision: Supervision
    pool: str | None
    tool_input_schema: Any


_TYPES = {
    "description": str,
    "role": Role | None,
    "budget": Budget | None,
    "retries": int,
    "mailbox_size": int,
    "supervision": Supervision,
}


class Definition:
    """An actor before it runs. It holds no state of any run, so many systems and runs can share it."""

    description: str = ""
    output: Any = None
    role: Role | None = None
    budget: Budget | None = None
    retries: int = 0
    max_concurrency: int | None = None
    mailbox_size: int = 10_000
    supervision: Supervision = Supervision()
    pool: str | None = None
    tool_input_schema: Any = None
    remembers = True
    """If false, each contract starts with an empty history."""
    evidence_wanted: tuple[str, ...] = ()
    """Kinds of evidence that it asks for. A successful call, under it, of a tool with such a name is evidence."""
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    _sealed = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Remit's own classes work things out when built, so a later change would take effect only in part."""
        super().__init_subclass__(**options)
        build = cls.__init__

        @wraps(build)
        def build_and_seal(self: Definition, *args: Any, **kwargs: Any) -> None:
            build(self, *args, **kwargs)
            self._sealed = type(self) is cls

        if cls.__module__.startswith("remit."):
            cls.__init__ = build_and_seal  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed and hasattr(self, name):
            raise AttributeError(f"{self!r} is immutable. Make a changed copy with .replace({name}=...).")
        super().__setattr__(name, value)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        definition = super().__new__(cls)
        definition._arguments = (args, kwargs)
        return definition

    def __init__(self, name: str, **options: Unpack[Options]) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise DefinitionError(f"{name!r} cannot name an actor: use 1 to 100 ASCII letters, digits, '_' or '-'.")
        self.name = name
        if unknown := [option for option in options if option not in Options.__annotations__]:
            _, *own = inspect.signature(type(self).__init__).parameters
            require_known(self, unknown, [*(name for name in own if name not in unknown), *Options.__annotations__])
        for option, value in options.items():
            setattr(self, option, value)
        self.require_at_least(1, max_concurrency=self.max_concurrency, mailbox_size=self.mailbox_size)
        self.require_at_least(0, retries=self.retries)
        for option, kind in _TYPES.items():
            require_type(self, kind, **{option: getattr(self, option)})
        self.declared_output, self.role_output = self._outputs()
        if self.role and self.role.completion:
            self.evidence_wanted = self.role.completion.required_evidence

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def members(self) -> Sequence[Definition]:
        """The actors that this one delegates to. They are checked, started and supervised with it."""
        return ()

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        """Do one contract. Return its output, or a `Handoff`."""
        raise NotImplementedError(f"{type(self).__name__} needs `async def handle(self, ctx, contract)`")

    async def start(self, actor: Actor) -> Any:
        """Open what the actor's contracts share, on start and each restart. The result is `ctx.resource`."""

    async def stop(self, resource: Any) -> None:
        """Close what `start` opened."""

    def shape(self) -> dict[str, Any]:
        """What must stay the same for an unfinished run to be resumed."""
        return {
            "kind": type(self).__name__,
            "members": [member.name for member in self.members()],
            "output": self.declared_output and self.declared_output.name,
        }

    def most_calls(self, calls: Callable[[Definition], float]) -> float:
        """The most model calls that one contract can make, given the same of each member. Infinite if unknown."""
        return float("inf")

    def replace(self, **changes: Any) -> Self:
        """A copy built with some of the constructor's arguments changed."""
        args, kwargs = self._arguments
        positional = list(inspect.signature(type(self).__init__).parameters)[1:]
        return type(self)(**(dict(zip(positional, args, strict=False)) | kwargs | changes))

    def fault(self, problem: str) -> DefinitionError:
        """An error that says which definition is wrong."""
        return DefinitionError(f"{self!r}: {problem}")

    def require_at_least(self, least: float, **options: float | None) -> None:
        require_at_least(self, least, **options)

    def require_count(self, least: int, **options: int | None) -> None:
        self.require_at_least(least, **options)
        for option, value in options.items():
            if not isinstance(value, int | None):
                raise self.fault(f"{option} must be a whole number, not {value!r}.")

    def require_fraction(self, **options: float) -> None:
        for option, value in options.items():
            if not (isinstance(value, int | float) and 0 <= value <= 1):
                raise self.fault(f"{option} must be a number from 0 to 1, not {value!r}.")

    def require_functions(self, **options: object) -> None:
        for option, value in options.items():
            if value is not None and not callable(value):
                raise self.fault(f"{option} must be a function, not {value!r}.")

    def require_choice(self, option: str, value: str, choices: Iterable[str]) -> None:
        require_choice(self, option, value, choices)

    def require_actors(self, option: str, actors: Iterable[Definition]) -> tuple[Definition, ...]:
        """`actors` as a tuple that is not empty and holds only definitions."""
        if isinstance(actors, str) or not isinstance(actors, Iterable):
            raise self.fault(f"{option} must be a list of actors, not {actors!r}.")
        if not (listed := tuple(actors)):
            raise self.fault(f"{option} is empty. Give it at least one actor.")
        for actor in listed:
            if not isinstance(actor, Definition):
                raise self.fault(f"{option} holds {actor!r}, which is not an Agent, Worker or Workflow.")
        return listed

    def _outputs(self) -> tuple[Output | None, Output | None]:
        demanded = self.role.completion.output_schema if self.role and self.role.completion else None
        try:
            declared = output_for(self.output)
            if not isinstance(demanded, str):
                return declared or output_for(demanded), output_for(demanded)
        except DefinitionError as error:
            raise self.fault(str(error)) from error
        if declared is None or _plain(declared.name) != _plain(demanded):
            raise self.fault(f"its role demands the schema {demanded!r}. Pass output= a type with that name.")
        return declared, declared


class Workflow(Definition):
    """A topology: subclass it and write `handle`.

    Its members are the definitions in `members=` and in its attributes. One passed by keyword becomes an attribute.
    """

    def __init__(self, name: str, members: Iterable[Definition] = (), **options: Any) -> None:
        for option in [key for key, value in options.items() if _definitions_in([value])]:
            setattr(self, option, options.pop(option))
        super().__init__(name, **options)
        self._listed = self.require_actors("members", members) if members else ()

    def members(self) -> Sequence[Definition]:
        holders = [self, *type(self).__mro__]
        return _definitions_in(
            value for holder in holders for key, value in vars(holder).items() if key != "_arguments"
        )


Handler = Callable[["Context", Contract], Awaitable[Any]]


class FunctionWorkflow(Workflow):
    """What `@workflow` makes."""

    def __init__(self, name: str, fn: Handler, members: Iterable[Definition] = (), **options: Any) -> None:
        super().__init__(name, members, **({"description": inspect.getdoc(fn) or ""} | options))
        if not inspect.iscoroutinefunction(fn):
            raise self.fault("a workflow is `async def fn(ctx, contract)`. For plain code use Worker.")
        self.fn = fn

    def members(self) -> Sequence[Definition]:
        return self._listed

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        return await self.fn(ctx, contract)


@overload
def workflow(fn: Handler, /) -> Workflow: ...
@overload
def workflow(
    *, name: str | None = None, members: Iterable[Definition] = (), **options: Unpack[Options]
) -> Callable[[Handler], Workflow]: ...
def workflow(fn: Handler | None = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Turn `async def fn(ctx, contract)` into a workflow. List in `members=` the actors that it delegates to."""

    def define(fn: Handler) -> Workflow:
        return FunctionWorkflow(name or fn.__name__, fn, **options)

    return define if fn is None else define(fn)


def _definitions_in(values: Iterable[Any]) -> list[Definition]:
    found: dict[Definition, None] = {}
    for value in values:
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
        found.update((item, None) for item in items if isinstance(item, Definition))
    return list(found)


def _plain(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
