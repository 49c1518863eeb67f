"""Python functions as tools."""

from __future__ import annotations

import inspect
import re
import sys
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import typing_extensions
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from remit.actors.core.context import Context
from remit.actors.core.output import explain, malformed_member
from remit.actors.tools.base import Tool, ToolError
from remit.actors.tools.docstrings import Entry, docstring_of, split
from remit.protocol.errors import DefinitionError
from remit.protocol.options import PositiveSeconds, check_options
from remit.protocol.schemas import has_union_of_objects

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_CONTEXT = re.compile(r"(remit\.)?Context(\[.*\])?( \| None)?")


class ToolOptions(TypedDict, total=False):
    """The fields of `Tool` that a function cannot tell."""

    name: str
    description: str
    approval: bool | Callable[..., Any]
    expires: PositiveSeconds | Annotated[timedelta, Field(gt=timedelta(0))] | None
    idempotent: bool
    timeout: PositiveSeconds | None
    serial: bool
    reads: tuple[str, ...] | list[str]
    writes: tuple[str, ...] | list[str] | None
    evidence: str | None
    replayed: bool
    final: bool
    background: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionTool(Tool, Generic[Parameters, Result]):
    """Can still be called as the function was."""

    fn: Callable[Parameters, Result]

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self.fn(*args, **kwargs)


@overload
def tool(fn: Callable[Parameters, Result], /, **options: Unpack[ToolOptions]) -> FunctionTool[Parameters, Result]: ...
@overload
def tool(
    **options: Unpack[ToolOptions],
) -> Callable[[Callable[Parameters, Result]], FunctionTool[Parameters, Result]]: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, sync or async. Its schema comes from the signature and the docstring.

    The model does not see a parameter named `deps`, which gets the run's, or one named `ctx` or annotated `Context`.
    """
    if fn is None:
        return lambda fn: tool(fn, **options)
    source = fn.func if isinstance(fn, partial) else fn
    name = options.get("name") or getattr(source, "__name__", type(source).__name__)
    _check(f"tool {name!r}", fn, options)
    try:
        description, notes = split(docstring_of(fn), inspect.signature(source).parameters)
        fields, given = _read_signature(name, fn, notes)
        # Not a model, since a parameter may have a name that pydantic keeps for itself.
        shape = typing.cast(Any, typing_extensions.TypedDict)(name, fields)
        adapter = TypeAdapter(with_config(ConfigDict(extra="forbid"))(shape))
        schema = adapter.json_schema()
    except DefinitionError:
        raise
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        raise DefinitionError(
            f"tool {name!r} has no JSON schema: {str(error).splitlines()[0]} Annotate its parameters with plain types "
            "or pydantic models, and take anything else from `deps`."
        ) from error
    for described in (schema, *schema["properties"].values()):
        described.pop("title", None)
    validate, has_union = adapter.validator.validate_json, has_union_of_objects(schema)

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        # By way of JSON, so that the function gets copies and cannot change the transcript.
        try:
            valid: dict[str, Any] = validate(written := to_json(arguments))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments for {name}: {explain(error)}") from error
        if has_union and (problem := malformed_member(validate, written, schema)):
            raise ToolError(f"Invalid arguments for {name}: {problem}")
        return valid

    is_async = inspect.iscoroutinefunction(fn)

    def run(ctx: Context, arguments: dict[str, Any]) -> Awaitable[Any]:
        for parameter in given:
            arguments[parameter] = ctx.deps if given[parameter] else ctx
        return fn(**arguments) if is_async else ctx.call(partial(fn, **arguments))

    settings: dict[str, Any] = {"name": name, "description": description, **options}
    return FunctionTool(parameters=schema, run=run, parse=parse, fn=fn, needs_thread=not is_async, **settings)


def _check(subject: str, fn: Any, options: ToolOptions) -> None:
    if not callable(fn):
        raise DefinitionError(f"a tool is made of a function, not {fn!r:.80}. Options go by keyword, as in name=.")
    if isinstance(inspect.unwrap(fn.func if isinstance(fn, partial) else fn), Tool):
        advice = "Wrap the plain function, and put @tool outermost, so that its options hold."
        raise DefinitionError(f"{subject} is made of what is a tool already. {advice}")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise DefinitionError(f"{subject} is a generator. Return its result, and report steps with ctx.progress.")
    if inspect.isfunction(fn) and next(iter(inspect.signature(fn).parameters), None) == "self":
        raise DefinitionError(f"{subject} is a method without its object. Use tool(instance.method).")
    check_options(subject, ToolOptions, options)


def _read_signature(
    tool_name: str, fn: Callable[..., Any], notes: dict[str, Entry]
) -> tuple[dict[str, Any], dict[str, bool]]:
    """The fields that the model fills, and the parameters that Remit does (`True` for `deps`)."""
    fields: dict[str, Any] = {}
    given: dict[str, bool] = {}
    source = inspect.unwrap(fn.func if isinstance(fn, partial) else fn)
    names = getattr(source, "__globals__", None) or vars(sys.modules[source.__module__])
    for name, parameter in inspect.signature(fn).parameters.items():
        if isinstance(fn, partial) and name in fn.keywords:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            advice = "A model passes each argument by its name, so give each a plain parameter, or take one dict."
            raise DefinitionError(f"tool {tool_name!r} takes {parameter}, which cannot be passed by name. {advice}")
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        if name in ("deps", "ctx") or _is_context(annotation):
            given[name] = name == "deps"
            continue
        # One at a time, since the annotation of `deps` need not be importable.
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        annotation = typing.get_type_hints(holder, names, names, include_extras=True)[name]
        if _is_context(annotation):
            given[name] = False
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        if isinstance(default, FieldInfo):
            annotation, default = typing.Annotated[annotation, default], ...
        if described := _description(annotation, notes.get(name)):
            annotation = typing.Annotated[annotation, Field(description=described)]
        annotation = typing.Annotated[annotation, Field(alias=name)]
        fields[name] = annotation if default is ... else typing.Annotated[annotation, Field(default=default)]
    return fields, given


def _description(annotation: Any, entry: Entry | None) -> str:
    """All that is said of a parameter: by a `Field`, a text or a `Doc` in its annotation, and by the docstring."""
    bare, *notes = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else (annotation,)
    said = [getattr(note, "description", None) or getattr(note, "documentation", note) for note in notes]
    said.append(entry and entry.beside(bare))
    return "\n".join(dict.fromkeys(text for text in said if text and isinstance(text, str)))


def _is_context(annotation: Any) -> bool:
    """Text is matched as it stands, since the `Shop` of `Context[Shop]` may be imported only for a checker."""
    if isinstance(annotation, str):
        return _CONTEXT.fullmatch(annotation.strip("'\"")) is not None
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        return all(_is_context(member) for member in typing.get_args(annotation) if member is not NoneType)
    return (typing.get_origin(annotation) or annotation) is Context
