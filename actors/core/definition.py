"""Definitions: what an actor is, apart from any system that runs it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, Unpack, overload

from remit.actors.core.hooks import Hook, check_hooks
from remit.actors.core.options import Options, Supervision
from remit.actors.core.output import Output, output_for
from remit.protocol.budget import Budget
from remit.protocol.errors import DefinitionError
from remit.protocol.generics import Out, OutputType
from remit.protocol.messages import Contract, Outcome
from remit.protocol.options import check_options, require_choice, require_known
from remit.protocol.roles import Role

if TYPE_CHECKING:
    from remit.actors.core.actor import Actor
    from remit.actors.core.context import Context

# Names become parts of tool names, so they keep to what every model API accepts there.
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,100}")


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("remit.")


class Definition(Generic[Out]):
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
    hooks: Sequence[Hook] = ()
    was: str | Sequence[str] = ()
    former_names: tuple[str, ...] = ()
    """The names in `was`. Runs and conversations that were recorded under them go on with this actor."""
    stands_in = False
    """Whether it only passes its contracts on to the actor that they are for, which is where hooks see them."""
    reads_input = True
    """If false, it takes a goal that is not text by its JSON alone."""
    remembers = True
    """If false, each contract starts with an empty history."""
    is_described_late = False
    """Whether `describe` knows more than `description`, so that those who choose among actors must ask it."""
    works_outside = False
    """Whether its work goes on outside the system. A cold run that is cancelled is replayed, so it can stop that."""
    is_unrepeatable = False
    """Whether its own code may change the world each time that it runs, as that of a `Worker` may."""
    evidence_wanted: tuple[str, ...] = ()
    """Kinds of evidence that it asks for. A successful call, under it, of a tool with such a name is evidence."""
    described_as = "an Agent, Worker or Workflow"
    """What errors call a definition."""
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

        if _is_built_in(cls):
            cls.__init__ = build_and_seal  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed and hasattr(self, name):
            raise AttributeError(f"{self!r} is immutable. Make a changed copy with .replace({name}=...).")
        super().__setattr__(name, value)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        definition = super().__new__(cls)
        definition._arguments = (args, kwargs)
        return definition

    def __init__(self, name: str, **options: Unpack[Options[Out]]) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise DefinitionError(f"{name!r} cannot name an actor: use 1 to 100 ASCII letters, digits, '_' or '-'.")
        self.name = name
        if unknown := [option for option in options if option not in Options.__annotations__]:
            # The name that was meant may be one of the subclass's own.
            spec = inspect.getfullargspec(inspect.unwrap(type(self).__init__))
            own = [name for name in (*spec.args[1:], *spec.kwonlyargs) if name not in unknown]
            require_known(self, unknown, [*own, *Options.__annotations__])
        for option, value in options.items():
            setattr(self, option, value)
        # A subclass may also set an option as a class attribute.
        values = {option: getattr(self, option) for option in Options.__annotations__}
        given = {option: value for option, value in values.items() if value is not getattr(Definition, option)}
        check_options(self, Options, given)
        if self.hooks:
            self.hooks = tuple(self.hooks)
            check_hooks(self, self.hooks)
        if self.was:
            self.former_names = (self.was,) if isinstance(self.was, str) else tuple(self.was)
            for former in self.former_names:
                if former == name or not _NAME.fullmatch(former):
                    raise self.fault(f"was must give the names that it had before, not {former!r:.80}.")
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

    async def describe(self, ctx: Context) -> str:
        """What it is for, if it `is_described_late`. `ctx` is that of the actor that asks. It may take no step."""
        return self.description

    async def start(self, actor: Actor) -> Any:
        """Open what the actor's contracts share, on start and each restart. The result is `ctx.resource`."""

    async def stop(self, resource: Any) -> None:
        """Close what `start` opened."""

    async def forget(self, resource: Any, principal: str | None) -> None:
        """Erase what the actor keeps of a principal outside the journal. `journal.forget` calls this."""

    def recognises(self, history: Sequence[Any]) -> bool | None:
        """Whether an actor of its kind wrote this history, which is not empty. `None` if it cannot tell."""
        return None

    def sends_once_to(self, member: str) -> bool:
        """Whether that member has only one place under it, so that its history follows it to another branch."""
        return False

    def next_owner(self, histories: Mapping[str, Sequence[Any]]) -> str:
        """Who would own a conversation's next message, given its histories."""
        return self.name

    def may_have_taken_effect(self, outcome: Outcome) -> bool:
        """For a contract of its own that did not complete. The tools of an agent keep their own doubts."""
        kind = outcome.failure.kind if outcome.failure else ""
        return kind == "ResultUnknown" or (kind in ("timeout", "deadline") and self.is_unrepeatable)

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

    def require_choice(self, option: str, value: object, choices: Collection[str]) -> None:
        require_choice(self, option, value, choices)

    def require_actors(self, option: str, actors: Iterable[Definition]) -> tuple[Definition, ...]:
        """`actors` as a tuple that is not empty and holds only definitions."""
        if isinstance(actors, str) or not isinstance(actors, Iterable):
            raise self.fault(f"{option} must be a list of actors, not {actors!r}.")
        if not (listed := tuple(actors)):
            raise self.fault(f"{option} is empty. Give it at least one actor.")
        for actor in listed:
            if not isinstance(actor, Definition):
                raise self.fault(f"{option} holds {actor!r}, which is not {Definition.described_as}.")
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


_Members: TypeAlias = Definition | Sequence[Definition] | Mapping[Any, Definition]


class Workflow(Definition[Out]):
    """A topology: subclass it and write `handle`.

    Its members are the definitions in `members=` and in its attributes. One passed by keyword becomes an attribute.
    """

    @overload
    def __init__(self, name: str, members: Iterable[Definition] = (), **options: Unpack[Options[Out]]) -> None: ...
    # `Options` is spelt out, since a signature cannot unpack it and take other keywords too.
    @overload
    def __init__(
        self,
        name: str,
        members: Iterable[Definition] = (),
        *,
        description: str = ...,
        output: OutputType[Out] | None = ...,
        role: Role | None = ...,
        budget: Budget | None = ...,
        retries: int = ...,
        max_concurrency: int | None = ...,
        mailbox_size: int = ...,
        supervision: Supervision = ...,
        pool: str | None = ...,
        tool_input_schema: Any = ...,
        hooks: Sequence[Hook] = ...,
        was: str | Sequence[str] = ...,
        **named: _Members,
    ) -> None: ...
    def __init__(self, name: str, members: Iterable[Definition] = (), **options: Any) -> None:
        # Remit's topologies name all their members, so there an unknown keyword is a slip.
        if type(self) is Workflow or not _is_built_in(type(self)):
            for option in [key for key, value in options.items() if _definitions_in([value])]:
                setattr(self, option, options.pop(option))
        super().__init__(name, **options)
        self._listed = self.require_actors("members", members) if members else ()

    def members(self) -> Sequence[Definition]:
        holders = [self, *type(self).__mro__]
        return _definitions_in(
            value for holder in holders for key, value in vars(holder).items() if key != "_arguments"
        )


def _definitions_in(values: Iterable[Any]) -> list[Definition]:
    found: dict[Definition, None] = {}
    for value in values:
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
        found.update((item, None) for item in items if isinstance(item, Definition))
    return list(found)


def _plain(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
