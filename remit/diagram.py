"""A topology as a Mermaid flowchart."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from remit.actors.core.definition import Definition
from remit.actors.core.wiring import collect
from remit.protocol.ownership import Guard
from remit.topologies.chain import Chain
from remit.topologies.peers import Peers

# Mermaid drops a whole line that has "direction LR" in it, even between quotes.
_MARKUP = re.compile(r"[^\w ,.()'/?!-]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) ")
_ARROWS = {"delegation": "-->", "handoff": "==>", "return": "-.->"}


class Pathway(NamedTuple):
    """A way that work may go from one actor to another. `label` is a few words on why or when."""

    source: str
    target: str
    kind: Literal["delegation", "handoff", "return"]
    label: str


def pathways(root: Definition, *others: Definition) -> list[Pathway]:
    """The arrows that `graph` draws, for a drawing of your own. Those of an actor come before its members'."""
    return [each for actor in collect([root, *others]).values() for each in pathways_of(actor)]


def graph(root: Definition, *others: Definition) -> str:
    """Solid arrows delegate, thick ones hand off, and dotted ones return a result. Final owners have a double edge."""
    actors = collect([root, *others])
    ids = {name: f"n{number}" for number, name in enumerate(actors)}
    finals = {name for group in actors.values() if isinstance(group, Peers) for name in group.rules.final_owners}
    lines = ["flowchart TD"]
    for name, actor in actors.items():
        label = f"{_text(name)}<br/>{_text(type(actor).__name__)}"
        lines.append(f'  {ids[name]}[["{label}, final owner"]]' if name in finals else f'  {ids[name]}["{label}"]')
    for source, target, kind, label in pathways(root, *others):
        caption = f'|"{_text(label)}"|' if label.strip() else ""
        lines.append(f"  {ids[source]} {_ARROWS[kind]}{caption} {ids[target]}")
    return "\n".join(lines) + "\n"


def pathways_of(actor: Definition) -> Iterator[Pathway]:
    if not isinstance(actor, Peers):
        for number, member in enumerate(actor.members(), 1):
            yield Pathway(actor.name, member.name, "delegation", f"step {number}" if isinstance(actor, Chain) else "")
        return
    yield Pathway(actor.name, actor.entry, "delegation", "entry")
    for source, targets in actor.rules.allowed.items():
        for target, reason in targets.items() if actor.rules.policies[source] != "finish" else ():
            yield Pathway(source, target, "handoff", _caption(reason, actor.guards.get(source, {}).get(target)))
            if actor.rules.policies[target] == "return":
                yield Pathway(target, source, "return", "returns")


def _caption(reason: str, guard: Guard | None) -> str:
    if guard is None:
        return reason
    terms = [guard.payload and f"with {guard.payload.name}", guard.when and "on a condition"]
    return f"{reason} ({', '.join(term for term in terms if term)})"


def _text(text: str) -> str:
    """`text` on one line, with all that Mermaid, Markdown or HTML could act on written as character codes."""
    words = "".join(character if character.isprintable() else " " for character in text).split()
    return _MARKUP.sub(lambda match: f"#{ord(match[0])};", " ".join(words))
