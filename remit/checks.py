"""What can be known of a topology before it runs. Nothing here starts a server or calls a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import inf

from remit.actors.agent.agent import Agent
from remit.actors.agent.agent_tools import PREFIX
from remit.actors.core.definition import Definition
from remit.actors.core.hooks import HookChain
from remit.actors.core.wiring import collect
from remit.actors.tools.base import Tool
from remit.protocol.budget import DEFAULT_MODEL_CALLS, Budget
from remit.protocol.errors import DefinitionError
from remit.protocol.roles import EVERYTHING, Grant, is_for_artifacts, matches
from remit.topologies.executor_reviewer import ExecutorReviewer
from remit.topologies.peers import Peers
from remit.topologies.terms import subtree

COMPACTION_CALLS = 3
"""The parts in which a full context window is summarised."""
Finding = tuple[bool, str]
"""Whether it is a fault, and what it is."""


@dataclass(frozen=True)
class Report:
    """What `check` has found.

    `most_calls` is for one run of the root, and `None` if only the budget bounds it.

    `with_compaction` is the same if each of those calls has to wait for its history to be summarised.
    """

    faults: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    actors: tuple[str, ...] = ()
    most_calls: int | None = None
    with_compaction: int | None = None
    budget_calls: int = DEFAULT_MODEL_CALLS

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def __str__(self) -> str:
        lines = [*(f"fault: {fault}" for fault in self.faults), *(f"warning: {text}" for text in self.warnings)]
        if self.actors:
            most = "bounded only by the budget" if self.most_calls is None else f"at most {self.most_calls:,}"
            lines.append(f"Actors: {len(self.actors)}. Model calls: {most}. The budget allows {self.budget_calls:,}.")
        if self.most_calls and (self.with_compaction or 0) > self.most_calls:
            lines.append(f"If histories fill the context window, compaction can make that {self.with_compaction:,}.")
        return "\n".join(lines)


def check(root: Definition, *others: Definition, budget: Budget | None = None) -> Report:
    """Faults in wiring and permissions, warnings, and the most model calls that a run of `root` can make."""
    try:
        actors = collect([root, *others])
    except DefinitionError as error:
        return Report(faults=(str(error),))

    @cache
    def calls(actor: Definition, compacting: bool = False) -> float:
        if compacting and isinstance(actor, Agent | Peers):
            compacts = any(isinstance(agent, Agent) and agent.compact_at for agent in subtree(actor))
            most = actor.most_calls(calls) * (1 + COMPACTION_CALLS * compacts)
        else:
            most = actor.most_calls(partial(calls, compacting=compacting))
        own = actor.budget.model_calls if actor.budget else None
        return min(most * (1 + actor.retries), inf if own is None else own)

    found = [finding for actor, grant in _grants([root, *others]) for finding in _permissions(actor, grant)]
    found += [finding for actor in actors.values() for finding in _wiring(actor)]
    found += _unheard_submit_hooks(actors.values(), [root, *others])
    allowed = DEFAULT_MODEL_CALLS if budget is None or budget.model_calls is None else budget.model_calls
    if allowed < (most := calls(root)) < inf:
        found.append((False, f"{root!r} can make more model calls than the budget allows, and would then escalate."))
    return Report(
        faults=tuple(dict.fromkeys(text for is_fault, text in found if is_fault)),
        warnings=tuple(dict.fromkeys(text for is_fault, text in found if not is_fault)),
        actors=tuple(actors),
        most_calls=None if most == inf else int(most),
        with_compaction=None if most == inf else int(calls(root, compacting=True)),
        budget_calls=allowed,
    )


def own_grants(roots: Sequence[Definition]) -> dict[Definition, list[Grant]]:
    """What each actor may use, for each way in which it can be reached."""
    found: dict[Definition, list[Grant]] = {}
    for actor, ceiling in _grants(list(roots)):
        found.setdefault(actor, []).append(actor.role.own_grant(ceiling) if actor.role else ceiling)
    return found


def _grants(roots: list[Definition], ceiling: Grant = EVERYTHING) -> list[tuple[Definition, Grant]]:
    """Each actor with each ceiling under which it can be given a contract."""
    found = [(root, ceiling) for root in roots]
    seen = {(root, frozenset(ceiling.permits)) for root in roots}
    for actor, grant in found:
        delegated = actor.role.delegated_grant(grant) if actor.role else grant
        for member in actor.members():
            given = delegated
            if isinstance(actor, ExecutorReviewer) and member is actor.reviewer:
                given = delegated.narrowed(actor.review_permit)
            if (key := (member, frozenset(given.permits))) not in seen:
                seen.add(key)
                found.append((member, given))
    return found


def _permissions(actor: Definition, ceiling: Grant) -> Iterator[Finding]:
    role = actor.role
    for tool in actor.declared_tools() if isinstance(actor, Agent) else ():
        if _may_use(actor, ceiling, tool):
            continue
        by_itself = not _may_use(actor, EVERYTHING, tool)
        listed = role is not None and (role.may_read is not None or role.may_write is not None)
        cause = "its role withholds it" if by_itself else "an actor above it does not pass on that permission"
        hint = " If it changes nothing, declare it with tool(writes=())." if tool.writes is None else ""
        is_fault = any(name.startswith(PREFIX) for name in (tool.name, *tool.reads)) or (listed and not by_itself)
        yield is_fault, f"{actor!r} cannot use {tool.name!r}: {cause}.{hint}"
    if (required := actor.evidence_wanted) and _is_known(actor):
        sources = {
            (tool.evidence or (tool.name if tool.name in required else None), _may_use(agent, grant, tool))
            for agent, grant in _grants([actor], ceiling)
            if isinstance(agent, Agent)
            for tool in agent.declared_tools()
        }
        for kind in required:
            if (kind, True) not in sources and kind not in _PUBLISHED:
                problem = f"{actor!r} needs evidence of kind {kind!r}, and no tool that it may use gives that."
                # Unless it is withheld, some tool may still publish it through its context.
                yield (kind, False) in sources or not sources, f"{problem} See tool(evidence=)."


def _wiring(actor: Definition) -> Iterator[Finding]:
    if isinstance(actor, Peers):
        reached = [actor.entry]
        for peer in reached:
            onward = (*actor.rules.allowed.get(peer, ()), actor.rules.final_owners[0])
            reached += [target for target in dict.fromkeys(onward) if target not in reached]
        for peer in actor.peers:
            if peer not in reached:
                yield False, f"{actor!r}: no handoff leads to {peer!r}. Add an edge to allowed_handoffs."
    if actor.role is not None and actor.role.must_not and _is_known(actor):
        tools = [tool for agent in subtree(actor) if isinstance(agent, Agent) for tool in agent.declared_tools()]
        names = {name for tool in tools for name in (tool.name, *tool.reads, *(tool.writes or ()))} | _PUBLISHED
        for pattern in actor.role.must_not:
            if not (is_for_artifacts(pattern) or any(matches(name, [pattern]) for name in names)):
                yield False, f"{actor!r}: {pattern!r} in must_not matches no tool or resource, so it bars nothing."


def _unheard_submit_hooks(actors: Iterable[Definition], roots: Sequence[Definition]) -> Iterator[Finding]:
    at_roots = {method.label for root in roots for method in HookChain(root.hooks).on_submit}
    for actor in actors:
        for method in HookChain(actor.hooks).on_submit:
            if method.label not in at_roots:
                problem = f"{method.label} is called only for a run that is sent straight to it or to a member of it."
                yield False, f"{actor!r}: {problem} To see every message, put the hook on {roots[0].name!r}."


_PUBLISHED = frozenset({"result", "plan", "draft", "work", "verdict", "tally"})


def _may_use(actor: Definition, ceiling: Grant, tool: Tool) -> bool:
    return (actor.role.own_grant(ceiling) if actor.role else ceiling).allows(tool.name, tool.reads, tool.writes)


def _is_known(root: Definition) -> bool:
    """Whether all that can happen under `root` is declared: no code of the user's acts, and no server lists tools."""
    return all(
        all(toolset.declared() for toolset in actor.toolsets)
        if isinstance(actor, Agent)
        else type(actor).__module__.startswith("remit.topologies.")
        for actor in subtree(root)
    )
