"""Peers that hand a contract between them, under a supervisor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Unpack

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition, Workflow
from remit.actors.core.handoffs import HandoffSupervisor
from remit.actors.core.options import Options
from remit.protocol.framing import as_text
from remit.protocol.generics import Out
from remit.protocol.messages import Contract, Handoff, Note
from remit.protocol.options import Count, checked_except
from remit.protocol.ownership import ReturnPolicy, Rules

Travel = Literal["goal", "conversation", "everything"] | Callable[[list[Note]], Sequence[Note]]
Edges = Annotated[Mapping[str, str | Iterable[str] | Mapping[str, str]], "It maps each peer's name to its targets."]


class Peers(Workflow[Out]):
    """The first peer is the entry. With no `allowed_handoffs`, any peer may hand off to any other.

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
        self.entry, self.next_turn, self.context = listed[0].name, next_turn, context
        finals = self._names("final_owner", self.peers if final_owner is None else final_owner)
        if not finals:
            raise self.fault("final_owner is empty, so no peer could complete. Name one, or leave it out.")
        self.rules = Rules(self._allowed(allowed_handoffs), self._policies(return_policy), finals, max_handoff_depth)
        self._check_ways_to_finish()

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
            allowed[source] = {target: why.get(target) or self.peers[target].description for target in targets}
        return allowed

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

    def shape(self) -> dict[str, Any]:
        allowed, policies, final_owners, max_depth = self.rules
        return super().shape() | {
            "allowed_handoffs": {source: list(targets) for source, targets in allowed.items()},
            "return_policy": policies,
            "final_owner": list(final_owners),
            "max_handoff_depth": max_depth,
        }

    def most_calls(self, calls: Callable[[Definition], float]) -> float:
        # An agent's transfer tools let it loop. A handoff allows one return, and a proposal may follow either.
        turn = max(max(calls(peer), getattr(peer, "max_turns", 0)) for peer in self.peers.values())
        returns, proposes = "return" in self.rules.policies.values(), set(self.rules.final_owners) != set(self.peers)
        return turn * (1 + self.rules.max_depth * (1 + returns)) * (1 + proposes)

    async def handle(self, ctx: Context, contract: Contract) -> Any:
        # The group's history: notes of what was said, and a peer's name wherever its turn ended.
        said: list[Note | str] = ctx.history.entries
        last = said[-1] if said and self.next_turn == "last_owner" else self.entry
        entry = last if isinstance(last, str) and last in self.peers else self.entry
        supervisor = HandoffSupervisor(ctx, self.rules, entry, tool_notes=self.context not in ("goal", "conversation"))
        request = Note(source=contract.sender, text=contract.goal)
        said.append(request)
        goal = contract.goal if contract.input is None else contract.input
        briefed: set[str] = set()
        passed: Sequence[Note] = ()
        while True:
            owner = supervisor.state.owner
            terms: dict[str, Any] = {"context": [*await self._news(ctx, said, owner, request, passed)]}
            if owner not in briefed:
                briefed.add(owner)
                terms["context"][:0] = contract.context
                terms.update(attachments=contract.attachments, artifacts=contract.artifacts)
            # The other notes tell of recorded turns, partly in this topology's own words.
            terms["fingerprint"] = [note.text for note in passed] or None
            passed = ()
            try:
                result = await supervisor.turn(
                    self.peers[owner],
                    goal,
                    returns=ctx.returns,
                    acceptance=contract.acceptance,
                    history="peer",
                    **terms,
                )
                if isinstance(result, Handoff):
                    supervisor.notes.append(
                        Note(source=owner, text=f"To {result.target}: {result.reason}", kind="handoff")
                    )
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
                said += [*supervisor.notes, *passed, owner]

    async def _news(
        self, ctx: Context, said: list[Note | str], owner: str, request: Note, passed: Sequence[Note]
    ) -> Sequence[Note]:
        """What `owner` is told. What was `passed` to it, such as a proposal, always travels."""
        if self.context == "goal":
            return passed
        unseen: list[Note] = []
        for entry in reversed(said):
            if isinstance(entry, str):
                if entry == owner:
                    break
            elif entry is not request:
                unseen.append(entry)
        unseen.reverse()
        if not callable(self.context):
            return unseen
        offered = unseen[: len(unseen) - len(passed)]
        chosen = await ctx.step(self.context, offered, idempotent=True, name="context", fingerprint=None)
        return [*chosen, *passed]
