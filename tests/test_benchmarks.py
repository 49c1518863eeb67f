"""Remit's side of the peer comparison still runs. A trial checks its own answers and counts its model calls."""

import time

import pytest

from benchmarks.compare.chat import script
from benchmarks.compare.chat.trial import chatting
from benchmarks.compare.job import Job
from benchmarks.compare.workloads import WORKLOADS, Trial


def tiny(name, folder, contestant="remit"):
    workload = WORKLOADS[name]
    workload = workload._replace(size=min(workload.size, 3), runs=min(workload.runs, 3), seconds=0)
    return Trial(workload, contestant, folder, time.time())


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if not workload.vendor])
async def test_remit_does_the_work(name, tmp_path):
    trial = tiny(name, tmp_path)
    await trial.figure()
    assert trial.job.calls >= trial.workload.size * trial.workload.runs


FLOORS = [(name, "no_agent") for name, workload in WORKLOADS.items() if "no_agent" in workload.peers]


@pytest.mark.parametrize(("name", "floor"), [*FLOORS, ("streamed", "sdk")])
async def test_its_floor_does_the_same_work(name, floor, tmp_path):
    trial = tiny(name, tmp_path, floor)
    await trial.figure()
    assert trial.job.calls >= trial.workload.size * trial.workload.runs


@pytest.mark.parametrize(("reply", "complaint"), [("step 7.", "Wrong answer"), ("step 1.", "0 model calls")])
async def test_work_not_done_gives_no_figure(reply, complaint, tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "reply", lambda self, text: reply)
    with pytest.raises(AssertionError, match=complaint):
        await tiny("start-up", tmp_path).figure()


@pytest.mark.parametrize("contestant", ["remit", "floor", "sdk"])
@pytest.mark.parametrize("name", ["chat", "chat-openai", "chat-handoff", "chat-http"])
async def test_remit_and_its_floors_hold_the_conversations(name, contestant, tmp_path):
    trial = Trial(WORKLOADS[name]._replace(size=1, runs=2), contestant, tmp_path, time.time())
    figures = await trial.figure()
    assert figures.keys() == {name, f"{name}-memory"} and figures[name] > 0


async def test_a_chat_with_a_delta_missing_gives_no_figure(tmp_path, monkeypatch):
    whole = script.deltas
    monkeypatch.setattr(script, "deltas", lambda order: ["One more. ", *whole(order)])
    with pytest.raises(AssertionError, match="Wrong answer"):
        async with chatting("remit", "agent", "anthropic", tmp_path) as hold:
            await hold(range(1), 1)
