"""The life cycle of a run in one process, as tables. A move that is not in its table is a bug, and raises.

A process holds a run from when it claims the run's log until it releases it: that is the `Stage`. Meanwhile it makes
one attempt after another at running the handlers: each has a `Phase`. A parked attempt outlives the claim.
"""

from enum import Enum
from typing import Literal, TypeVar


class _State(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and each move looks a state up.


class Phase(_State):
    READY = "no handler has started"
    REPLAYING = "the handlers go through the recorded steps, and new steps wait"
    WORKING = "new steps start"
    HALTING = "effects under way may finish, and nothing else starts"
    PARKED = "every branch waits, and the log is released"
    DROPPED = "the handlers are cancelled, with no record of it, so that a later attempt replays them"
    ENDED = "the outcome is known"


class Stage(_State):
    OPENING = "the log is being claimed and checked"
    OPEN = "answers, steering and cancellation are taken"
    CLOSING = "the outcome is being stored and the log released"
    CLOSED = "the outcome or the error is ready"


# Reading a member from its Enum class is slow, and these are compared at every step.
READY, REPLAYING, WORKING, HALTING, PARKED, DROPPED, ENDED = Phase
OPENING, OPEN, CLOSING, CLOSED = Stage

PhaseMove = Literal["start", "replay", "catch up", "park", "wake", "halt", "drop", "end"]
StageMove = Literal["open", "close", "release"]

PHASES: dict[Phase, dict[PhaseMove, Phase]] = {
    READY: {"start": WORKING, "replay": REPLAYING, "halt": DROPPED, "drop": DROPPED, "end": ENDED},
    REPLAYING: {"catch up": WORKING, "halt": DROPPED, "drop": DROPPED, "end": DROPPED},
    WORKING: {"park": PARKED, "halt": HALTING, "drop": DROPPED, "end": ENDED},
    HALTING: {"halt": HALTING, "drop": DROPPED, "end": ENDED},
    PARKED: {"wake": WORKING, "halt": DROPPED, "drop": DROPPED},
    DROPPED: {"halt": DROPPED, "drop": DROPPED, "end": DROPPED},
    ENDED: {"halt": ENDED, "drop": ENDED},
}

STAGES: dict[Stage, dict[StageMove, Stage]] = {
    OPENING: {"open": OPEN, "close": CLOSING},
    OPEN: {"close": CLOSING},
    CLOSING: {"close": CLOSING, "release": CLOSED},
    CLOSED: {},
}

State = TypeVar("State", Phase, Stage)
Move = TypeVar("Move")


def after(table: dict[State, dict[Move, State]], state: State, move: Move) -> State:
    if (following := table[state].get(move)) is None:
        raise RuntimeError(f"a run cannot {move} while {state.value} ({state.name})")
    return following
