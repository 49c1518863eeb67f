"""What the topologies have in common: passing a contract on, and dealing with what comes back."""

from asyncio import CancelledError
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import TaskFailed
from remit.protocol.errors import RemitError
from remit.protocol.framing import as_text, frame
from remit.protocol.messages import Artifact, ArtifactRef, Contract, Note, Outcome
from remit.protocol.roles import PatternKind

Calls = Callable[[Definition], float]
"""The most model calls that one contract to a member can make."""


def goal_of(contract: Contract) -> Any:
    """The goal as it was given: a value or text."""
    return contract.goal if contract.input is None else contract.input


def carried(contract: Contract, *notes: Note, artifacts: Iterable[ArtifactRef] = ()) -> dict[str, Any]:
    """The terms that pass on what came with `contract`, with more `notes` and `artifacts`."""
    terms: dict[str, Any] = {}
    if context := (*contract.context, *notes):
        terms["context"] = context
    if contract.attachments:
        terms["attachments"] = contract.attachments
    if refs := (*contract.artifacts, *artifacts):
        terms["artifacts"] = refs
    return terms


def demanded(ctx: Context) -> dict[str, Any]:
    """The terms for the member whose output becomes the topology's own."""
    terms: dict[str, Any] = {}
    if (returns := ctx.returns) is not None:
        terms["returns"] = returns
    if acceptance := ctx.contract.acceptance:
        terms["acceptance"] = acceptance
    return terms


def wants_text(ctx: Context) -> bool:
    return ctx.returns is None or ctx.returns is str


def request_of(contract: Contract, kind: str = "request") -> Note:
    return note(contract.sender, contract.goal, kind)


def note(source: str, value: Any, kind: str = "result") -> Note:
    text = value if type(value) is str else str.__str__(as_text(value))
    return Note.assembled({"source": source, "text": text, "kind": kind})


def essential(*notes: Note) -> list[Note]:
    """The same notes, as ones that no role withholds."""
    return [Note.assembled(vars(each) | {"kind": PatternKind(each.kind)}) for each in notes]


def framed(notes: Iterable[Note]) -> str:
    return "\n\n".join(frame(each.kind, each.source, each.text) for each in notes)


def excerpt(value: Any, length: int = 200) -> str:
    text = as_text(value)
    return text if len(text) <= length else f"{text[:length]}… ({len(text)} characters in all)"


def keep(ctx: Context, kind: str, content: Any, summary: str) -> None:
    """Publish finished work so that it outlasts a later failure, unless a role forbids artifacts of this kind."""
    if (recorded := ctx.recorded) is not None and recorded.goes_on:
        recorded.skip_artifact(kind)  # The role of that day has decided.
    elif ctx.grant.may_write(kind):
        ctx.publish(kind, content, summary)


class KeptOnFailure:
    """If the `with` block fails or is cancelled, publish what is in `outputs` by then."""

    __slots__ = ("_author", "_ctx", "_outputs")

    def __init__(self, ctx: Context, outputs: dict[int, Any], author: Callable[[int], Definition]) -> None:
        self._ctx, self._outputs, self._author = ctx, outputs, author

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        ctx, outputs = self._ctx, self._outputs
        if isinstance(error, (RemitError, CancelledError)) and outputs and not ctx.interrupted:
            # Recorded, since a branch that was cancelled as it finished may get further in a replay.
            for index in ctx.record(sorted(outputs)):
                keep(ctx, "result", outputs.get(index), f"{self._author(index).name}: {excerpt(outputs.get(index))}")


def may_see(ctx: Context, owner: Definition, reader: Definition, artifact: Artifact) -> bool:
    """Whether `owner` may put the content of `artifact` before its member `reader`."""
    grant = owner.role.delegated_grant(ctx.contract.grant) if owner.role else ctx.grant
    return (reader.role.own_grant(grant) if reader.role else grant).may_read(artifact.kind)


def require_received(owner: Definition, member: Definition, *kinds: str) -> None:
    """A note is no longer `essential` once it has crossed to a pool, so a pinned member's role must list these."""
    if member.pool and member.role and (lost := [kind for kind in kinds if not member.role.takes(kind)]):
        problem = f"{member.name!r} is pinned to a pool, and its role does not receive {', '.join(lost)}."
        raise owner.fault(f"{problem} Add that to `receives`.")


def completed(outcome: Outcome) -> Outcome:
    if not outcome.ok:
        raise TaskFailed(outcome)
    return outcome


def subtree(root: Definition) -> Iterator[Definition]:
    """`root` and every actor under it, each once."""
    seen, stack = {root}, [root]
    while stack:
        yield (actor := stack.pop())
        stack += (fresh := [member for member in actor.members() if member not in seen])
        seen.update(fresh)
