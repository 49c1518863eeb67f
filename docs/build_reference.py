"""Writes reference.md from the docstrings of the public names. Run it with `make reference`."""

import re
from collections.abc import Iterator
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import griffe

DOCS = Path(__file__).parent
# A name is public if it is in the `__all__` of one of these.
MODULES = [
    *("remit", "remit.topologies", "remit.serving", "remit.testing"),
    *("remit.events", "remit.records", "remit.stores", "remit.extending"),
]
# What only Remit itself calls on a class that users make.
INTERNAL_BASES = {"HostedModel", "Message", "ServerSettings"}
# Users are given these and never make them, so their entries show no constructor.
GIVEN = {
    *("Branches", "Cards", "Context", "History", "PrincipalView", "Record"),
    *("Run", "SimulatedCall", "TextRelay", "Toolbox", "Visit"),
}
WIDTH = 120
OPENING = """\
# Reference

This page lists every public name, with its signature and its docstring. Import it from the module under whose heading
it stands. Any other name, and all of `remit.actors` and `remit.protocol`, may change without notice.

The [glossary](glossary.md) defines the words that the entries use. A class also has the members of the class that it
extends. A parameter such as `**options: Unpack[Options]` takes the keywords that are listed under that name, here
[`Options`](#options).

<!-- `make reference` writes this page. Edit the docstrings, not the page. -->"""


def public_names(package: griffe.Module) -> dict[str, dict[str, griffe.Object]]:
    found, seen = {}, set()
    for module in MODULES:
        listed = set(import_module(module).__all__)
        names = sorted(listed - seen, key=lambda name: (name.lower(), name))
        found[module] = {name: package.modules_collection[f"{module}.{name}"].final_target for name in names}
        seen.update(names)
    return found


def description(thing: griffe.Object) -> str:
    """The docstring, or else the comment above. A class whose schema goes to a model would send its docstring along."""
    if thing.docstring:
        return thing.docstring.value
    above = reversed(thing.module.lines[: thing.lineno - 1])
    comment = list(takewhile(lambda line: line.startswith("# "), above))
    return "\n".join(line.removeprefix("# ") for line in reversed(comment))


def parameters(function: griffe.Function) -> list[str]:
    kinds, written, is_starred = griffe.ParameterKind, [], False
    for each in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not is_starred:
            written.append("*")
        is_starred = is_starred or each.kind in (kinds.var_positional, kinds.keyword_only)
        annotation = f": {each.annotation}" if each.annotation else ""
        default = f" = {each.default}" if each.default is not None and not stars else ""
        if each.name not in ("self", "cls"):
            written.append(f"{stars}{each.name}{annotation}{default}")
    return written


def signature(name: str, function: griffe.Function, width: float = WIDTH) -> str:
    start = f"{'async ' if 'async' in function.labels else ''}{name}("
    end = f") -> {function.returns}" if function.returns and function.name != "__init__" else ")"
    line = start + ", ".join(parameters(function)) + end
    return line if len(line) <= width else "\n".join([start, *(f"    {each}," for each in parameters(function)), end])


def member_line(member: griffe.Object) -> str:
    if member.is_function:
        head = signature(member.name, member, width=float("inf"))
    else:
        head = member.name + (f": {member.annotation}" if member.annotation else "")
        head += f" = {member.value}" if is_field(member) and member.value else ""
    if not member.docstring:
        return f"- `{head}`"
    # A tool's docstring goes on with what only a model needs.
    for_people = re.split(r"\n\n\s*(?:Args:|\*\*\*)", member.docstring.value)[0]
    return f"- `{head}`\\\n  {' '.join(for_people.split())}"


def is_field(member: griffe.Object) -> bool:
    """Whether it is declared with a type in the body of its class, and not set in `__init__`."""
    return member.is_attribute and bool(re.match(rf"    {member.name}: ", member.module.lines[member.lineno - 1]))


def members(cls: griffe.Class, public: set[str]) -> Iterator[griffe.Object]:
    """Its own, and those of bases that have no entry. What overrides a member of another entry is described there."""
    elsewhere = [base for base in cls.mro() if base.name in public | INTERNAL_BASES]
    described = {name for base in elsewhere for name in base.all_members}
    for owner in [cls, *cls.mro()]:
        for name, member in owner.members.items():
            if name not in described and not name.startswith("_") and (member.docstring or is_field(member)):
                described.add(name)
                yield member


def entry(name: str, thing: griffe.Object, public: set[str]) -> Iterator[str]:
    yield f"### {name}"
    call = thing.all_members.get("__init__") if thing.is_class else thing
    is_given = name in GIVEN or (thing.is_class and any(base.name == "Record" for base in thing.mro()))
    if call and call.is_function and call.lineno and not is_given:
        yield f"```py\n{signature(name, call)}\n```"
    elif thing.is_attribute:
        yield f"`{thing.value}`"
    yield description(thing)
    if thing.is_class:
        if base := next((base.name for base in thing.mro() if base.name in public), None):
            yield f"It extends [`{base}`](#{base.lower()})."
        yield "\n".join(map(member_line, members(thing, public)))


def keyword_sets(package: griffe.Module, wanted: set[str]) -> Iterator[griffe.Class]:
    """The typed dicts with these names. Signatures unpack them, but users do not import them."""
    for member in package.members.values():
        if not member.is_alias and member.is_module:
            yield from keyword_sets(member, wanted)
        elif not member.is_alias and member.name in wanted:
            yield member


def page() -> str:
    package = griffe.load("remit", search_paths=[DOCS.parent], allow_inspection=False)
    modules = public_names(package)
    public = {name for names in modules.values() for name in names}
    parts = [OPENING]
    for module, names in modules.items():
        parts.append(f"## `{module}`")
        for name, thing in names.items():
            if not description(thing):
                raise SystemExit(f"{module}.{name} needs a docstring.")
            parts.extend(entry(name, thing, public))
    unpacked = set(re.findall(r"Unpack\[(\w+)", "".join(parts))) - public
    parts.append("## Sets of keywords")
    for keywords in sorted(keyword_sets(package, unpacked), key=lambda keywords: keywords.name):
        parts.extend(entry(keywords.name, keywords, public))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(page(), encoding="utf-8")
