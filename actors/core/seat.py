"""What a peer knows of its group."""

from collections.abc import Mapping

from remit.protocol.messages import Note
from remit.protocol.ownership import Ownership, Refusal, Rules, refuse_handoff, targets_of


class Seat:
    """A peer's view of its supervisor for one turn. An agent adds to `notes` what it said and did on the way."""

    __slots__ = ("notes", "owns_run", "rules", "state", "wants_tool_notes")

    def __init__(self, rules: Rules, state: Ownership, owns_run: bool, wants_tool_notes: bool) -> None:
        self.rules, self.state = rules, state
        self.owns_run, self.wants_tool_notes = owns_run, wants_tool_notes
        self.notes: list[Note] = []

    @property
    def targets(self) -> Mapping[str, str]:
        """The peers that it may hand off to, each with the reason for doing so."""
        return targets_of(self.rules, self.state.owner)

    @property
    def max_depth(self) -> int:
        return self.rules.max_depth

    def refusal(self, target: str) -> Refusal | None:
        return refuse_handoff(self.rules, self.state, target)
