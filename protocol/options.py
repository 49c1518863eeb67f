"""Arguments are checked against the annotations of what takes them.

An error names the subject, the option, what it takes and what was given. No value is changed, and no iterator is read.
In `Annotated`, a pydantic `Field` gives a number its bounds, and a string is advice that ends the error.

Only the arguments that are given are checked, and an annotation is read when it is first needed. So a program pays
nothing at start-up for the options that it leaves out.
"""

import inspect
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, wraps
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from pydantic import Field
from pydantic.fields import FieldInfo

from remit.protocol.errors import DefinitionError, suggest

Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(ge=0)]
PositiveSeconds = Annotated[float, Field(gt=0)]
"""As an annotation, it has `checked` refuse a time that is not above zero."""
Pace = Annotated[float, Field(ge=0, le=3_600)]

Function = TypeVar("Function", bound=Callable[..., Any])
_LISTS = (Iterable, Collection, Sequence)
_COMPARISONS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}


def checked(function: Function) -> Function:
    """Check the arguments of each call against their annotations, and raise `DefinitionError` for one that differs.

    What goes to `*args` or `**options` is left to whatever takes it next.
    """
    return checked_except()(function)


def checked_except(*skipped: str) -> Callable[[Function], Function]:
    """Like `checked`, for a function that has more to say about some arguments than their annotations can."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            _check_call(function, args, kwargs, skipped)
            return function(*args, **kwargs)

        @wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        return cast(Function, call_async if inspect.iscoroutinefunction(function) else call)

    return decorate


def check_options(subject: object, declared: type, given: Mapping[str, object]) -> None:
    """Check `given` against the fields of `declared`, which is a `TypedDict` or a dataclass."""
    require_known(subject, given, declared.__annotations__)
    for option, value in given.items():
        if problem := _rule_for(declared, option).problem(option, value):
            raise DefinitionError(f"{subject}: {problem}")


def require_known(subject: object, given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            raise DefinitionError(f"{subject}: there is no option {option!r}. {suggest(option, known)}")


def require_choice(subject: object, option: str, value: object, choices: Collection[str]) -> None:
    """For choices that no annotation lists, such as the names of a topology's members."""
    if not isinstance(value, str) or value not in choices:
        raise DefinitionError(f"{subject}: {_unknown_choice(option, value, choices)}")


def _unknown_choice(option: str, value: object, choices: Iterable[str]) -> str:
    return f"{option} has {value!r:.80}, which is unknown. {suggest(str(value), choices)}"


def _check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], skipped: tuple[str, ...]) -> None:
    positional, named, takes_more = _parameters(function)
    given = dict(zip(positional, args, strict=False)) | kwargs
    for option, value in given.items():
        if option in named:
            if option not in skipped and (problem := _rule_for(function, option).problem(option, value)):
                raise DefinitionError(f"{_subject(function, given)}: {problem}")
        elif option != "self" and not takes_more:
            require_known(_subject(function, given), [option], named)


@cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], list[str], bool]:
    """The names that can be given by position, those that have an annotation, and whether there is a `**options`."""
    spec = inspect.getfullargspec(function)
    named = [name for name in (*spec.args, *spec.kwonlyargs) if name in spec.annotations]
    return spec.args, named, spec.varkw is not None


def _subject(function: Callable[..., Any], given: dict[str, Any]) -> str:
    """Such as `prune`, `System` or `Agent('writer')`."""
    if function.__name__ != "__init__":
        return function.__name__
    kind = type(given["self"]).__name__
    return f"{kind}({given['name']!r})" if "name" in given else kind


@cache
def _rule_for(owner: Any, option: str) -> "_Rule":
    # One annotation at a time, since another may name something that its module does not import.
    holder = SimpleNamespace(__annotations__={option: owner.__annotations__[option]})
    hints = get_type_hints(holder, vars(sys.modules[owner.__module__]), include_extras=True)
    return _Rule(hints[option])


class _Rule:
    """What one annotation allows: any of the members of its union."""

    def __init__(self, annotation: Any) -> None:
        is_union = get_origin(annotation) in (Union, UnionType)
        self.forms = [_Form(member) for member in (get_args(annotation) if is_union else [annotation])]
        self.named = [form for form in self.forms if form.type is not NoneType]

    def problem(self, option: str, value: object, *, is_item: bool = False) -> str | None:
        """What is wrong with `value`, if anything."""
        problems = []
        for form in self.forms:
            if form.fits(value):
                if (problem := form.problem(option, value)) is None:
                    return None
                problems.append(problem)
        problem = problems[0] if problems else self._wrong_type(option, value, is_item)
        return " ".join([problem, *(advice for form in self.forms for advice in form.advice)])

    def _wrong_type(self, option: str, value: object, is_item: bool) -> str:
        phrases = [phrase for form in self.named if (phrase := form.phrase())]
        classes = [form.class_name() for form in self.named if not form.phrase()]
        takes = [f"of type {' or '.join(classes)}"] if classes else []
        wanted = ", or ".join(dict.fromkeys(takes + phrases))
        if is_item or all(form.described_as for form in self.named):
            return f"{option} holds {value!r:.80}, which is not {wanted}."
        return f"{option} must be {wanted}, not {value!r:.80}."


class _Form:
    """One member of a union.

    Pydantic is not asked, since even its strict mode takes a dict for a model, and a string for a list of strings.
    """

    def __init__(self, annotation: Any) -> None:
        bare, *notes = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
        origin, inner = get_origin(bare) or bare, get_args(bare)
        self.advice = [note for note in notes if isinstance(note, str)]
        bounds = [bound for note in notes if isinstance(note, FieldInfo) for bound in note.metadata]
        self.limits = {key: getattr(bound, key) for bound in bounds for key in _COMPARISONS if hasattr(bound, key)}
        self.choices = inner if origin is Literal else ()
        self.type: type = object
        if self.choices:
            self.type = type(self.choices[0])
        elif isinstance(origin, type) and origin is not Any:
            self.type = origin
        # A class may say how errors speak of it, where its name would mean little to a user.
        self.described_as: str | None = vars(self.type).get("described_as")
        self.argument_count = len(inner[0]) if origin is Callable and inner and isinstance(inner[0], list) else None
        self.items: _Rule | None = None
        if inner and origin in (*_LISTS, list, tuple):
            self.items = _Rule(inner[0])
        elif inner and origin in (Mapping, dict):
            self.items = _Rule(inner[1])

    def fits(self, value: object) -> bool:
        """Whether `value` has the right type."""
        if self.type in (int, float):
            return isinstance(value, (int, self.type)) and not isinstance(value, bool)
        if self.type in _LISTS and isinstance(value, str | bytes):
            return False
        return isinstance(value, self.type)

    def problem(self, option: str, value: object) -> str | None:
        """What is wrong with a value that fits, if anything."""
        if self.choices and value not in self.choices:
            return _unknown_choice(option, value, map(str, self.choices))
        for comparison, limit in self.limits.items():
            if not getattr(operator, comparison)(value, limit):
                return f"{option} must be {self._range()}, not {value!r}."
        if self.argument_count is not None and not can_take(value, self.argument_count):
            wanted = "one argument" if self.argument_count == 1 else f"{self.argument_count} arguments"
            return f"{option} must be a function of {wanted}, not one of {inspect.signature(cast(Any, value))}."
        # Any other iterable might be used up by reading it.
        if self.items is not None and isinstance(value, list | tuple | set | frozenset | dict):
            for item in value.values() if isinstance(value, dict) and self.type not in _LISTS else value:
                if problem := self.items.problem(option, item, is_item=True):
                    return problem
        return None

    def phrase(self) -> str | None:
        """What to call this form, if not by the name of its class."""
        if self.choices:
            return " or ".join(map(repr, self.choices))
        phrases: dict[Any, str] = {Callable: "a function", Mapping: "a mapping"}
        return "a list" if self.type in _LISTS else phrases.get(self.type, self.described_as)

    def class_name(self) -> str:
        names: dict[type, str] = {int: "int (a whole number)", float: "int or float"}
        return names.get(self.type, self.type.__name__)

    def _range(self) -> str:
        limits = self.limits
        if limits.keys() == {"ge", "le"}:
            return f"from {limits['ge']} to {limits['le']}"
        return " and ".join(f"{_COMPARISONS[key]} {limit}" for key, limit in limits.items())


def can_take(function: Any, count: int) -> bool:
    """Whether it is a function that can be called with so many arguments."""
    try:
        # A decorator may supply some of the arguments of the function that it wraps.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return callable(function)  # Some, such as built-in ones, have no signature.
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def checked_name(what: str, name: str) -> str:
    """These names become parts of NATS subjects, where a dot or a wildcard would reach others."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
        raise DefinitionError(f"{name!r} cannot name a {what}: use 1 to 64 ASCII letters, digits, '_' or '-'.")
    return name
