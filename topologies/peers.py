"""Peers that hand a contract between them, under a supervisor."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Unpack

from remit.actors.agent.agent import Agent
from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.handoffs import HandoffSupervisor
from remit.actors.core.options import Options
from remit.actors.core.worker import Worker
from remit.protocol.content import TRANSFER
from remit.protocol.framing import as_text
from remit.protocol.generics import Out
from remit.protocol.messages import Contract, Handoff, Media, Note
from remit.protocol.options import Count, checked_except
from remit.protocol.ownership import Guard, ReturnPolicy, Rules, targets_of, would_complete
from remit.topologies.edges import Edge
from remit.topologies.peer_history import Said, opening, travelling, unseen_by
from remit.topologies.terms import demanded

Travel = Literal["goal", "conversation", "everything"] | Callable[[list[Note]], Sequence[Note]]
Targets = str | Iterable[str] | Mapping[str, str | Edge]
Edges = Annotated[Mapping[str, Targets], "It maps each peer's name to its targets."]


class Peers(Workflow[Out]):
    """A group of actors that hand one contract between them, under rules that a supervisor enforces.

    The first peer is the entry. With no `allowed_handoffs`, any peer may hand off to any other.

    `context` is what a new owner is told of all that it has not seen: nothing but the `goal`, the `conversation`
    without tool traffic, `everything`, or what a function picks from everything.
    """

    @checked_except("final_owner")
    def __init__(
        self,
        name: str,
        peers: Iterable[Definition],
        *,
        allowed_handoffs: Edges | None = None,
        max_handoff_depth: Count = 8,
        return_policy: ReturnPolicy | Mapping[str, ReturnPolicy] = "continue",
        final_owner: str | Iterable[str] | None = None,
        next_turn: Literal["last_owner", "entry"] = "last_owner",
        context: Travel = "conversation",
        **options: Unpack[Options[Out]],
    ) -> None:
        super().__init__(name, **options)
        listed = self.require_actors("peers", peers)
        self.peers = {peer.name: peer for peer in listed}
        if len(self.peers) < len(listed):
            twice = next(
                peer.name for index, peer in enumerate(listed) if peer.name in (p.name for p in listed[:index])
            )
            raise self.fault(f"two peers are named {twice!r}. Rename one.")
        self._called = {name: peer.name for peer in listed for name in (*peer.former_names, peer.name)}
        self.entry, self.next_turn, self.context = listed[0].name, next_turn, context
        finals = self._names("final_owner", self.peers if final_owner is None else final_owner)
        if not finals:
            raise self.fault("final_owner is empty, so no peer could complete. Name one, or leave it out.")
        self.guards: dict[str, dict[str, Guard]] = {}
        """By source and target, for the edges that have a payload or a condition."""
        self.rules = Rules(self._allowed(allowed_handoffs), self._policies(return_policy), finals, max_handoff_depth)
        self._described_late = [peer for peer in listed if peer.is_described_late]
        self._check_ways_to_finish()
        self._check_tool_names()

    def _names(self, option: str, names: str | Iterable[str]) -> tuple[str, ...]:
        listed = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
        for name in listed:
            self.require_choice(option, name, self.peers)
        return listed

    def _allowed(self, given: Edges | None) -> dict[str, dict[str, str]]:
        if given is None:
            given = {name: [other for other in self.peers if other != name] for name in self.peers}
        allowed = {}
        for source in self._names("allowed_handoffs", given):
            targets = self._names(f"allowed_handoffs[{source!r}]", reasons := given[source])
            if source in targets:
                raise self.fault(f"allowed_handoffs lets {source!r} hand off to itself. Remove that edge.")
            why = reasons if isinstance(reasons, Mapping) else {}
            allowed[source] = {target: self._reason(source, target, why.get(target)) for target in targets}
        return allowed

    def _reason(self, source: str, target: str, given: object) -> str:
        if isinstance(given, Edge):
            if given.guard is not None:
                self.guards.setdefault(source, {})[target] = given.guard
            given = given.reason
        if given is not None and not isinstance(given, str):
            raise self.fault(
                f"allowed_handoffs[{source!r}][{target!r}] must be a reason as text, or an Edge, not {given!r:.80}. "
                "For a condition or a payload, write Edge(reason, when=..., input=...)."
            )
        return given or self.peers[target].description

    def _check_tool_names(self) -> None:
        for name, peer in self.peers.items():
            transfers = {TRANSFER + target for target in targets_of(self.rules, name)}
            for tool in peer.declared_tools() if isinstance(peer, Agent) else ():
                if tool.name in transfers:
                    raise self.fault(
                        f"{name!r} has a tool {tool.name!r}, and one of its handoffs needs that name. "
                        "Rename the tool with tool(name=), or remove that edge."
                    )

    def _policies(self, given: ReturnPolicy | Mapping[str, ReturnPolicy]) -> dict[str, ReturnPolicy]:
        if isinstance(given, str):
            # For a whole group, `finish` is about those who are handed work; the entry still has to hand it.
            first: ReturnPolicy = "continue" if given == "finish" and len(self.peers) > 1 else given
            given = dict.fromkeys(self.peers, given) | {self.entry: first}
        self._names("return_policy", given)
        return {name: given.get(name, "continue") for name in self.peers}

    def _check_ways_to_finish(self) -> None:
        rules = self.rules
        can_finish = set(rules.final_owners)
        for name, policy in rules.policies.items():
            if policy == "finish" and name not in can_finish:
                raise self.fault(f"{name!r} has return_policy 'finish' but is no final_owner. Add it, or change that.")
        # A result returns along a handoff's edge, so for a `return` peer that edge is a way out.
        ways = [(source, target) for source, targets in rules.allowed.items() for target in targets]
        ways += [(target, source) for source, target in ways if rules.policies[target] == "return"]
        while found := {source for source, target in ways if target in can_finish} - can_finish:
            can_finish |= found
        if stuck := [name for name in self.peers if name not in can_finish]:
            raise self.fault(
                f"{stuck[0]!r} has no way to a final owner ({', '.join(rules.final_owners)}). "
                "Give it an edge in allowed_handoffs, or return_policy 'return', or add it to final_owner."
            )

    def members(self) -> Sequence[Definition]:
        return list(self.peers.values())

    def recognises(self, history: Sequence[Any]) -> bool:
        return isinstance(history[0], Note)

    def most_calls(self, calls: Callable[[Definition], float]) -> float:
        # An agent's transfer tools let it loop. A handoff allows one return, and a proposal may follow either.
        turn = max(max(calls(peer), getattr(peer, "max_turns", 0)) for peer in self.peers.values())
        returns, proposes = "return" in self.rules.policies.values(), set(self.rules.final_owners) != set(self.peers)
        return turn * (1 + self.rules.max_depth * (1 + returns)) * (1 + proposes)

    def next_owner(self, histories: Mapping[str, Sequence[Any]], *, key: str | None = None) -> str:
        """Who would get a conversation's next message, given its `journal.histories`. It looks into nested groups.

        `key` is that of the group's own history, if the group is not the root.
        """
        key = key or self.name
        peer = self.peers[self._peer_called(self._last_owner(histories.get(key, ()))) or self.entry]
        # A pinned group keeps its history in its pool.
        if isinstance(peer, Peers) and peer.pool is None:
            return peer.next_owner(histories, key=f"{key}/peer:{peer.name}")
        return peer.name

    def _last_owner(self, said: Sequence[Any]) -> list[str]:
        """The names of the one who is due the next message, if that need not be the entry."""
        return said[-1].split() if said and self.next_turn == "last_owner" and isinstance(said[-1], str) else []

    def _peer_called(self, names: Sequence[str]) -> str | None:
        return next((self._called[name] for name in names if name in self._called), None)

    def _names_of(self, owner: str) -> Sequence[str]:
        return (owner, *peer.former_names) if (peer := self.peers.get(owner)) else (owner,)

    def _said_before(self, ctx: Context) -> Said:
        """The turns that one of its peers, or an actor that is gone, had with the user before there was this group."""
        said: Said = []
        for owner, messages in ctx.turns_before_history():
            if owner in self.peers or owner == self.name or owner not in ctx.definitions:
                said += [*opening(messages, owner), owner]
        return said

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        said: Said = ctx.history.entries
        before = self._said_before(ctx) if ctx.conversation else []
        if before and not HandoffSupervisor.hears_first(ctx):
            before = []
        due = self._peer_called(last := self._last_owner(said or before))
        entry, tool_notes = due or self.entry, self.context not in ("goal", "conversation")
        rules = await self._described_rules(ctx) if self._described_late else self.rules
        supervisor = HandoffSupervisor(ctx, rules, entry, tool_notes=tool_notes, guards=self.guards)
        if said and last and due is None and supervisor.state.owner == entry:
            text = f"the last owner, {last[0]!r}, is not a peer in this code, so the message went to {entry!r}"
            ctx.caveat(text, key="last-owner")
        if not said and ctx.earlier_messages and supervisor.is_first_to_hear:
            said += opening(ctx.earlier_messages, entry)
            if not (isinstance(self.peers[entry], Worker) or self.peers[entry].pool):
                said.append(entry)  # Its agents are given them as their own turns.
        request = Note.assembled({"source": contract.sender, "text": contract.goal})
        said += (request, *contract.attachments)
        goal = contract.goal if contract.input is None or supervisor.payload is not None else contract.input
        always = demanded(ctx) | {"history": "peer"}
        briefed: set[str] = set()
        passed: Sequence[Note] = ()
        while True:
            owner = supervisor.state.owner
            notes, files = await self._news(ctx, before + said if before else said, owner, request, passed)
            terms: dict[str, Any] = always | {"context": notes, "final": would_complete(self.rules, supervisor.state)}
            if supervisor.payload is not None:
                notes += self._payload_notes(supervisor, request)
            if owner not in briefed:
                briefed.add(owner)
                notes[:0] = contract.context
                files += contract.attachments
                if contract.artifacts:
                    terms["artifacts"] = contract.artifacts
            if files:
                terms["attachments"] = files
            # The other notes tell of recorded turns, partly in this topology's own words.
            terms["fingerprint"] = [note.text for note in passed] if passed else None
            passed = ()
            try:
                result = await supervisor.turn(self.peers.get(owner) or supervisor.former_peer(), goal, **terms)
                if isinstance(result, Handoff):
                    text = f"To {result.target}: {result.reason}"
                    supervisor.notes.append(Note.assembled({"source": owner, "text": text, "kind": "handoff"}))
                    passed = result.context
                elif supervisor.state.completed or (move := supervisor.state.transfer) is None:
                    supervisor.notes.append(Note(source=owner, text=as_text(result)))
                    return result
                else:
                    passed = [
                        Note(
                            source=owner, text=as_text(result), kind="proposal" if move.move == "proposal" else "result"
                        )
                    ]
            finally:
                said += [*supervisor.notes, *passed, " ".join(self._names_of(owner))]

    async def _described_rules(self, ctx: Context) -> Rules:
        """An edge that has no reason yet takes what its target says of itself now."""
        about = {peer.name: await peer.describe(ctx) for peer in self._described_late}
        allowed = {
            source: {target: reason or about.get(target, "") for target, reason in reasons.items()}
            for source, reasons in self.rules.allowed.items()
        }
        return self.rules._replace(allowed=allowed)

    def _payload_notes(self, supervisor: HandoffSupervisor, request: Note) -> Iterator[Note]:
        """A model reads the payload in a note, as the sender's words."""
        owner, move = supervisor.state.owner, supervisor.state.transfer
        if move is not None:  # If not, the group above has written that note.
            yield Note(source=move.source, text=f"Input for {owner}: {as_text(supervisor.payload)}", kind="handoff")
        if isinstance(peer := self.peers.get(owner), Workflow) and not isinstance(peer, Peers):
            yield request  # Other topologies pass an input on in place of the goal.

    async def _news(
        self, ctx: Context, said: Said, owner: str, request: Note, passed: Sequence[Note]
    ) -> tuple[list[Note], list[Media]]:
        """What `owner` is told and shown. What was `passed` to it, such as a proposal, always travels."""
        if self.context == "goal":
            return [*passed], []
        notes, attached = unseen_by(self._names_of(owner), said, request)
        if callable(self.context):
            offered = notes[: len(notes) - len(passed)]
            chosen = await ctx.step(self.context, offered, idempotent=True, name="context", fingerprint=None)
            notes = [*chosen, *passed]
        if not attached:
            return notes, []
        files, left_out = travelling(attached, notes)
        return [*left_out, *notes], files
