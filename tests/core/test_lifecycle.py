"""The tables of a run's life cycle, checked for what the rest of the code relies on."""

from typing import get_args

import pytest

from remit.protocol.lifecycle import PHASES, STAGES, Phase, PhaseMove, Stage, StageMove, after

TABLES = pytest.mark.parametrize(
    ("table", "first", "moves"),
    [(PHASES, Phase.READY, get_args(PhaseMove)), (STAGES, Stage.OPENING, get_args(StageMove))],
    ids=["phases", "stages"],
)


def reachable(table, state, without=()):
    found, pending = set(), [state]
    while pending:
        if (state := pending.pop()) not in found:
            found.add(state)
            pending += [following for move, following in table[state].items() if move not in without]
    return found


@TABLES
def test_every_state_is_reached_every_move_is_used_and_none_leads_back_to_the_start(table, first, moves):
    assert set(table) == reachable(table, first) == set(type(first))
    assert {move for row in table.values() for move in row} == set(moves)
    assert not any(first in row.values() for row in table.values())


@TABLES
def test_a_move_that_is_not_in_the_table_raises_and_names_the_state(table, first, moves):
    for state, row in table.items():
        for move in moves:
            if move in row:
                assert after(table, state, move) is row[move]
            else:
                with pytest.raises(RuntimeError, match=f"cannot {move} .*{state.name}"):
                    after(table, state, move)


@pytest.mark.parametrize("phase", Phase)
def test_an_attempt_can_be_halted_or_dropped_in_any_phase_and_never_works_again(phase):
    assert after(PHASES, phase, "drop") is (Phase.ENDED if phase is Phase.ENDED else Phase.DROPPED)
    assert reachable(PHASES, after(PHASES, phase, "halt")) <= {Phase.HALTING, Phase.DROPPED, Phase.ENDED}


@pytest.mark.parametrize("phase", [Phase.DROPPED, Phase.ENDED])
def test_an_attempt_that_is_over_stays_as_it_is(phase):
    assert reachable(PHASES, phase) == {phase}


@pytest.mark.parametrize(("phase", "move"), [(Phase.REPLAYING, "catch up"), (Phase.PARKED, "wake")])
def test_a_replaying_or_parked_attempt_has_one_way_on(phase, move):
    assert after(PHASES, phase, move) is Phase.WORKING
    assert reachable(PHASES, phase, without=[move]) == {phase, Phase.DROPPED}


def test_only_a_working_attempt_parks():
    assert [phase for phase, row in PHASES.items() if Phase.PARKED in row.values()] == [Phase.WORKING]


def test_a_run_is_released_only_after_closing_and_never_opens_again():
    assert all(Stage.CLOSED in reachable(STAGES, stage) for stage in Stage)
    assert [stage for stage, row in STAGES.items() if Stage.CLOSED in row.values()] == [Stage.CLOSING]
    assert Stage.OPEN not in reachable(STAGES, Stage.CLOSING) and not STAGES[Stage.CLOSED]
