"""How a topology has a model decide: what it is told of the members, and asking again after a bad decision."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

from remit.actors.agent.agent import Agent
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.exceptions import LimitReached
from remit.actors.mcp.server import McpServer
from remit.actors.models.base import Model, Settings
from remit.protocol.errors import RemitError, suggest
from remit.protocol.messages import Contract, Note
from remit.topologies.lineups import as_recorded, next_is
from remit.topologies.terms import excerpt, note, request_of, subtree

T = TypeVar("T")
TRIES = 3
"""How often one decision is asked for: when it does not fit its schema, and again when it makes no sense."""
_PROBLEMS_TOLD = 10


def adviser(
    owner: Definition, job: str, task: str, instruction: str, model: str | Model | None, settings: Settings | None
) -> Agent:
    """The member of `owner` that makes one kind of decision. The user's `instruction` is added to its `task`."""
    text = f"{task}\n\n{instruction.replace('{{agents}}', '(they are listed in the message)')}".strip()
    was = [f"{former}-{job}" for former in owner.former_names]
    return Agent(f"{owner.name}-{job}", text, model=model, settings=settings, output_retries=TRIES - 1, was=was)


def by_name(owner: Definition, option: str, actors: Iterable[Definition]) -> dict[str, Definition]:
    named: dict[str, Definition] = {}
    for actor in owner.require_actors(option, actors):
        if named.setdefault(actor.name, actor) is not actor:
            raise owner.fault(f"{option} has two actors named {actor.name!r}. Rename one.")
    return named


def tools_under(root: Definition) -> list[str]:
    """An MCP server's tools are not known in advance, so its name, which each of them reads, stands for them all."""
    actors = list(subtree(root))
    declared = {tool.name for actor in actors if isinstance(actor, Agent) for tool in actor.declared_tools()}
    return sorted(declared | {actor.name for actor in actors if isinstance(actor, McpServer)})


class Roster:
    """What each actor is for, and its tools."""

    def __init__(self, owner: Definition, actors: Iterable[Definition]) -> None:
        self._source, self._lines = owner.name, {actor: _card(actor, actor.description) for actor in actors}
        self._late = [actor for actor in self._lines if actor.is_described_late]
        self._note = note(self._source, "\n".join(self._lines.values()), "actors")

    async def note(self, ctx: Context) -> Note:
        if not self._late:
            return self._note
        lines = self._lines | {actor: _card(actor, await actor.describe(ctx)) for actor in self._late}
        return note(self._source, "\n".join(lines.values()), "actors")


def _card(actor: Definition, description: str) -> str:
    purpose = description or (actor.role and actor.role.purpose) or getattr(actor, "instruction", "")
    purpose = purpose or ", ".join([type(actor).__name__, *(member.name for member in actor.members())])
    tools = f" Tools: {', '.join(names)}." if (names := tools_under(actor)) else ""
    return f"- {actor.name}: {' '.join(excerpt(purpose, 600).split())}{tools}"


def brief(contract: Contract) -> list[Note]:
    """The request and its acceptance criteria, for a member that advises on them."""
    criteria = "\n".join(f"- {criterion}" for criterion in contract.acceptance)
    return [request_of(contract), *([note(contract.sender, criteria, "acceptance criteria")] if criteria else [])]


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    return f"There is no {what} {name!r}. {suggest(name, known)}"


async def confirm_repeats(ctx: Context, in_doubt: dict[str, str], planned: Iterable[str]) -> None:
    """Have a person agree before an actor gets more work whose last may have taken effect. A plan can reword a task.

    `in_doubt` has what happened to each such actor, by name. Those that a person agrees to are taken out of it.
    """
    names = sorted(in_doubt.keys() & set(map(ctx.current_name, planned))) if in_doubt else []
    what, who = "; ".join(map(in_doubt.pop, names)), " and ".join(names) or "an actor"
    if next_is(ctx, "other", otherwise=bool(names)):  # A question that was asked binds, whatever the actor is now.
        prompt = f"Give {who} more work? The last task may have taken effect, and this may repeat it: {what}"
        if not await ctx.ask(prompt, kind="approval", fingerprint="repeat"):
            raise LimitReached(f"a person kept {who} from repeating work. {what}".strip(), reason="unknown_effect")


async def decide(
    ctx: Context,
    decider: Definition,
    question: str,
    returns: type[T],
    problems: Callable[[T], Iterable[str]],
    **terms: Any,
) -> T:
    """A decision with no `problems`. Each try is complete in itself, so the decider may be any actor."""
    context = list(terms.pop("context", ()))
    # A decision that was made stands in a replay, however it is asked for today.
    terms["fingerprint"] = None
    for _ in range(TRIES):
        asked = as_recorded(ctx, decider)
        decision: T = await ctx.delegate(asked, question, returns=returns, history=False, context=context, **terms)
        found = list(islice(problems(decision), _PROBLEMS_TOLD))
        # One that was accepted is published as a plan, if it may be. One that was not is asked for again at once.
        may_be_rejected = bool(found) or ctx.grant.may_write("plan")
        if not (may_be_rejected and next_is(ctx, "contract", otherwise=bool(found))):
            return decision
        context += [note(decider.name, decision, "rejected"), note(ctx.contract.receiver, "\n".join(found), "error")]
    raise RemitError(f"{decider.name} gave no usable decision in {TRIES} tries. The last: {' '.join(found)}")
