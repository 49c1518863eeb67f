"""Who owns a contract: one pure reducer, `(rules, state, event) -> state or refusal`.

A state always has exactly one owner. Each change of owner starts a new epoch, and an event from an earlier epoch is
refused, so a late reply changes nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from remit.protocol.errors import suggest
from remit.protocol.messages import Transfer

ReturnPolicy = Literal["return", "finish", "continue"]


class Rules(NamedTuple):
    """`allowed` maps each peer to its targets and their reasons; `policies` has every peer."""

    allowed: Mapping[str, Mapping[str, str]]
    policies: Mapping[str, ReturnPolicy]
    final_owners: tuple[str, ...]
    max_depth: int


class Guard(NamedTuple):
    """What an edge asks of a handoff besides the rules. `payload` checks its input, and `when` is its condition."""

    payload: Any
    when: Callable[[Any], Any] | None


class Ownership(NamedTuple):
    """`senders` are those whose handoffs led here, oldest first. `transfer` is the move that made this state."""

    owner: str
    depth: int = 0
    epoch: int = 0
    senders: tuple[str, ...] = ()
    last_final_owner: str | None = None
    transfer: Transfer | None = None
    completed: bool = False


class HandedOff(NamedTuple):
    epoch: int
    target: str
    reason: str = ""
    input: Any = None


class Answered(NamedTuple):
    epoch: int


class Refusal(NamedTuple):
    code: Literal["stale", "not_allowed", "depth"]
    message: str


def reduce(rules: Rules, state: Ownership, event: HandedOff | Answered) -> Ownership | Refusal:
    if state.completed or event.epoch != state.epoch:
        return Refusal("stale", f"epoch {event.epoch} is over; {state.owner!r} is the owner")
    owner, senders = state.owner, state.senders
    last_final = owner if owner in rules.final_owners else state.last_final_owner
    if isinstance(event, HandedOff):
        if refusal := refuse_handoff(rules, state, event.target):
            return refusal
        fields = {"source": owner, "target": event.target, "reason": event.reason, "depth": state.depth + 1}
        move = Transfer.assembled(fields if event.input is None else fields | {"input": event.input})
        senders = (*senders, owner)
    elif would_complete(rules, state):
        return state._replace(completed=True)
    elif rules.policies[owner] == "return" and senders:
        move = Transfer(source=owner, target=senders[-1], move="return", depth=state.depth)
        senders = senders[:-1]
    else:
        move = Transfer(source=owner, target=last_final or rules.final_owners[0], move="proposal", depth=state.depth)
        # The chain of senders is unwound to where the final owner stood, or its answer could be sent back for ever.
        senders = senders[: _last_index(senders, move.target)]
    return Ownership(move.target, move.depth, state.epoch + 1, senders, last_final, move)


def would_complete(rules: Rules, state: Ownership) -> bool:
    """Whether the owner's answer would be the group's, and not a proposal or a result for its sender."""
    return state.owner in rules.final_owners and not (state.senders and rules.policies[state.owner] == "return")


def follow(rules: Rules, state: Ownership, move: Transfer) -> Ownership:
    """The state after a move that took place, perhaps under other rules. Nothing returns to a peer that is gone."""
    owner, senders = state.owner, state.senders
    if move.move == "handoff":
        senders += (owner,) if owner in rules.policies else ()
    elif move.move == "proposal" or move.target in senders:
        senders = senders[: _last_index(senders, move.target)]
    last_final = owner if owner in rules.final_owners else state.last_final_owner
    return Ownership(move.target, move.depth, state.epoch + 1, senders, last_final, move)


def refuse_handoff(rules: Rules, state: Ownership, target: str) -> Refusal | None:
    """Why the owner may not hand off to `target` now, if it may not."""
    targets = targets_of(rules, state.owner)
    if target not in targets:
        return Refusal("not_allowed", f"{state.owner!r} may not hand off to {target!r}. {suggest(target, targets)}")
    if state.depth >= rules.max_depth:
        return Refusal("depth", f"the limit of {rules.max_depth} handoffs (max_handoff_depth) is reached")
    return None


def targets_of(rules: Rules, peer: str) -> Mapping[str, str]:
    return _NOBODY if rules.policies.get(peer) == "finish" else rules.allowed.get(peer, _NOBODY)


def _last_index(senders: tuple[str, ...], peer: str) -> int:
    return max((index for index, sender in enumerate(senders) if sender == peer), default=0)


_NOBODY: Mapping[str, str] = {}
