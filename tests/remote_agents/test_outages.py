"""A remote agent that is out of reach for longer than `timeout`, while it has a task."""

from datetime import timedelta

import pytest
from starlette.responses import Response

from remit import Agent, RemoteAgent, System
from remit.testing import ScriptedModel, ToolCall, advance
from tests.replay.helpers import only_question

DOWN = Response(status_code=503, headers={"Retry-After": "1"})
warm_and_cold = pytest.mark.parametrize("warm_runs", [1, 0])


def caller(travel, tmp_path, warm_runs):
    remote = RemoteAgent("travel", travel.url, timeout=0.2, streaming=False)
    return System(remote, journal=tmp_path / "j.db", max_warm_runs=warm_runs)


@warm_and_cold
async def test_an_answer_is_kept_until_it_can_be_delivered(travel, tmp_path, warm_runs):
    async with caller(travel, tmp_path, warm_runs) as system:
        question = only_question(await system.run("ask"))
        travel.intercept = DOWN
        timer = only_question(await system.answer(question.id, text="Ghent"), "timer")
        assert "cannot be reached" in timer.prompt and travel.url not in timer.prompt
        await advance(system, timedelta(seconds=1))
        travel.intercept = None
        await advance(system, timedelta(minutes=1))
        outcome = await system.result(question.run_id)
    assert (outcome.output, outcome.caveats, travel.texts) == ("Going to Ghent", (), ["ask", "Ghent"])


@warm_and_cold
async def test_a_task_that_is_working_is_rejoined(travel, tmp_path, warm_runs):
    async with caller(travel, tmp_path, warm_runs) as system:
        run = system.start("slow")
        await travel.working.wait()
        travel.intercept = DOWN
        only_question(await run, "timer")
        travel.intercept = None
        travel.go_on.set()
        await advance(system, timedelta(minutes=1))
        assert (await system.result(run.id)).output == "Booked: slow"
    assert travel.texts == ["slow"]


async def test_it_is_given_up_after_a_day_with_its_result_unknown(travel, tmp_path):
    async with System(RemoteAgent("travel", travel.url, timeout=0.04, streaming=False)) as system:
        question = only_question(await system.run("ask"))
        travel.intercept = DOWN
        await system.answer(question.id, text="Ghent")
        await advance(system, timedelta(hours=23))
        assert [run.status for run in await system.journal.runs()] == ["waiting"]
        await advance(system, timedelta(hours=2))
        outcome = await system.result(question.run_id)
    assert outcome.failure.kind == "ResultUnknown" and "for a day" in outcome.error


@warm_and_cold
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_model_may_not_repeat_a_task_that_may_still_be_running(travel, tmp_path, warm_runs, idempotent):
    remote = RemoteAgent("travel", travel.url, description="Books.", streaming=False, idempotent=idempotent)
    call = ToolCall("agent__travel", {"message": "slow"})
    boss = Agent("boss", agents=[remote], model=(model := ScriptedModel(boss=[call, call, "Done."])))
    async with System(boss, journal=tmp_path / "j.db", max_warm_runs=warm_runs) as system:
        run = system.start("Go.")
        await travel.working.wait()
        travel.intercept = Response(status_code=403)
        outcome = await run
        assert ("Its result is unknown" in model.requests[1].last_text) is not idempotent
        if not idempotent:
            outcome = await system.answer(only_question(outcome, "approval").id, approve=False)
    assert (outcome.output, travel.texts) == ("Done.", ["slow"])
