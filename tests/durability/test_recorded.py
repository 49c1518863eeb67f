import asyncio
import sqlite3
from contextlib import closing

import pytest

from remit import Agent, NotFound, ReplayError, System, Worker, workflow
from remit.testing import FunctionModel, replay
from tests.durability.recorded import FORMAT_1, Desk, Receipt


async def test_a_format_1_journal_opens_and_resumes(path):
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript(FORMAT_1.read_text())
    async with (desk := Desk()).system(path) as system:
        assert [entry[:2] for entry in await system.journal.runs()] == [("open", "waiting"), ("done", "completed")]
        done, waiting = await system.resume("done"), await system.resume("open")
        assert done.output == Receipt(text="Refunded 4900 cents.", turns=7)
        outcome = await system.answer(waiting.waiting[0].id, approve=True)
    assert (outcome.output.turns, outcome.final_owner, desk.effects) == (15, "billing", ["refund", "billing"])


async def test_replay_gives_the_outcome_and_touches_nothing(path):
    recorded = await Desk().record(path)
    before, desk = path.read_bytes(), Desk()
    assert (await replay(desk.root, path, "done"), await replay(desk.root, path, "open")) == recorded
    assert not desk.effects and path.read_bytes() == before


def flow(handler):
    writer, saver = Agent("writer", model="opus"), Worker("saver", lambda contract: "saved")
    return workflow(name="flow", members=[writer, saver])(handler)


async def original(ctx, contract):
    return [await ctx.delegate("writer", "write"), await ctx.delegate("saver", "save")]


@pytest.fixture
async def written(path):
    async with System(flow(original), journal=path) as system:
        await system.run("go", run_id="r", model=FunctionModel(lambda request: "text"), deps="db")
    return path


async def test_replay_runs_todays_handlers(written):
    async def joined(ctx, contract):
        return " and ".join(await original(ctx, contract))

    assert (await replay(flow(joined), written, "r")).output == "text and saved"


async def reworded(ctx, contract):
    await ctx.delegate("writer", "write well")


async def shorter(ctx, contract):
    await ctx.delegate("writer", "write")


async def longer(ctx, contract):
    await original(ctx, contract)
    await ctx.step(pytest.fail)


async def broken(ctx, contract):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (reworded, "step 0.1 was recorded for 'writer' and is now asked for with other input"),
        (shorter, "step 0.2, a contract of 'saver', was recorded and is now left out"),
        (longer, "step 0.3, a call of .* is now asked for"),
        (broken, "now ends with.*oops"),
    ],
)
async def test_replay_names_a_divergence(written, handler, message):
    with pytest.raises(ReplayError, match=f"run r no longer replays: .*{message}"):
        await replay(flow(handler), written, "r")


async def test_replay_calls_no_model_even_of_an_agent_made_at_run_time(path):
    def ask(definition):
        async def handler(ctx, contract):
            return await ctx.delegate(definition, "write")

        return flow(handler)

    calls = []
    async with System(ask(Worker("late", lambda contract: "text")), journal=path) as system:
        await system.run("go", run_id="r")
    with pytest.raises(ReplayError, match="a model call for 'late', is now asked for"):
        await replay(ask(Agent("late", model=FunctionModel(calls.append))), path, "r")
    assert not calls


async def test_replay_refuses_what_is_missing_or_unfinished(path):
    async def stuck(ctx, contract):
        await asyncio.Event().wait()

    with pytest.raises(NotFound, match="no journal"):
        await replay(flow(stuck), path, "r")
    assert not path.exists()
    async with System(flow(stuck), journal=path, drain=0) as system:
        await system.start("go", run_id="r").accepted()
    with pytest.raises(ReplayError, match="unfinished"):
        await replay(flow(stuck), path, "r")
