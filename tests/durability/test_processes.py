"""Real second processes, and SIGKILL."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from remit import Agent, Busy, DefinitionError, ReplayError, System, tool
from remit.testing import ScriptedModel, ToolCall
from tests.durability import payer


@contextmanager
def paying(path):
    with subprocess.Popen([sys.executable, payer.__file__, path], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    with paying((folder := tmp_path_factory.mktemp("killed")) / "journal.db"):
        return folder


@pytest.fixture
def left(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "left") / "journal.db"


async def key(ctx):
    return ctx.key


async def test_a_live_process_keeps_its_run_and_a_dead_one_loses_it_at_once(path):
    async with System(payer.clerk(key, idempotent=True), journal=path) as system:
        with paying(path) as first_key:
            with pytest.raises(Busy):
                await system.run("hi", conversation="c", if_busy="reject")
            assert await system.recover() == []
        outcome = await system.result("r")
    assert outcome.output == first_key and outcome.usage.model_calls == 2


@pytest.mark.parametrize(
    ("answer", "told"),
    [({"approve": True}, "r:0.2"), ({"text": "It was paid."}, "It was paid."), ({"approve": False}, "not to repeat")],
)
async def test_an_unknown_effect_waits_for_a_person(left, answer, told):
    async with System(payer.clerk(key, "A reworded instruction."), journal=left) as system:
        [question] = (await system.resume("r")).waiting
        assert (question.kind, question.tool) == ("unknown_effect", "pay")
        for unclear in ({}, {"approve": True, "text": "both"}):
            with pytest.raises(DefinitionError, match="needs one of"):
                await system.answer(question.id, **unclear)
        assert told in (await system.answer(question.id, **answer)).output


async def test_a_call_that_a_person_would_not_have_repeated_needs_approval_under_its_tools_new_name(left):
    model = ScriptedModel(clerk=[ToolCall("settle")])
    async with System(Agent("clerk", model=model, tools=[tool(key, name="settle")]), journal=left) as system:
        [question] = (await system.resume("r")).waiting
        [again] = (await system.answer(question.id, approve=False)).waiting
    assert (again.kind, again.tool) == ("approval", "settle")


@pytest.mark.parametrize(
    ("answer", "told", "is_unknown"),
    [
        ({"approve": True}, "no longer on offer", False),
        ({"approve": False}, "chose not to repeat", True),
        ({"text": "It was paid."}, "It was paid.", False),
    ],
)
async def test_a_person_is_asked_about_an_interrupted_call_whose_tool_is_gone(left, answer, told, is_unknown):
    clerk = Agent("clerk", model=payer.clerk(key).model)
    async with System(clerk, journal=left) as system:
        [question] = (await system.resume("r")).waiting
        assert (question.kind, question.tool) == ("unknown_effect", "pay")
    async with System(clerk, journal=left) as system:
        assert (await system.answer(question.id, **answer)).ok
        [result] = [record for record in await system.journal.records("r") if record.kind == "tool"]
    assert told in result.text and result.unknown == is_unknown


async def test_a_run_whose_actor_is_gone_is_refused_and_can_be_cancelled(left):
    async with System(Agent("teller", model=payer.clerk(key).model), journal=left) as system:
        before = await system.journal.records("r")
        with pytest.raises(ReplayError, match="sent to 'clerk', which is gone"):
            await system.resume("r")
        assert await system.journal.records("r") == before
        assert (await system.cancel("r")).status == "cancelled"
        assert (await system.run("again", conversation="c")).ok


BOOTING = """
import asyncio, os, sys
from remit import System, workflow

@workflow
async def job(ctx, contract):
    if contract.goal == "poison":
        await ctx.step(asyncio.sleep, 0, idempotent=True)
        os._exit(9)
    await ctx.step(asyncio.sleep, 0.05, idempotent=True)

async def main():
    async with System(job, journal=sys.argv[1]) as system:
        await system.recover()
        runs = [system.start(goal, run_id=goal) for goal in ("one", "two", "poison", "three")]
        print(*[outcome.failure.kind if outcome.failure else "ok" for outcome in await asyncio.gather(*runs)])

asyncio.run(main())
"""


def test_a_run_that_kills_its_process_makes_no_boot_loop(tmp_path):
    for _ in range(8):
        booted = subprocess.run([sys.executable, "-c", BOOTING, tmp_path / "j.db"], capture_output=True, text=True)
        if booted.returncode != 9:
            break
    assert booted.stdout.split() == ["ok", "ok", "dead_letter", "ok"], booted.stderr

    # A retry starts the count again: it outlasts more deaths, and goes on once the code is mended.
    retrying = BOOTING.replace("await system.recover()", "await system.retry('poison')")
    assert subprocess.run([sys.executable, "-c", retrying, tmp_path / "j.db"]).returncode == 9
    mended = BOOTING.replace("os._exit(9)", "pass")
    booted = subprocess.run([sys.executable, "-c", mended, tmp_path / "j.db"], capture_output=True, text=True)
    assert booted.stdout.split() == ["ok"] * 4, booted.stderr
