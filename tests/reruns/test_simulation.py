"""`Simulation`, as a user would write on it."""

import pytest

from remit import (
    Agent,
    Answer,
    Budget,
    DefinitionError,
    Failure,
    Journal,
    NotFound,
    StepFailed,
    System,
    Worker,
    records,
    workflow,
)
from remit.testing import FunctionModel, ScriptedModel, Simulation, ToolCall, advance


class Echoing(Simulation):
    async def result_of(self, ctx, call):
        if call.args and call.args[0] == "bad":
            raise StepFailed(Failure(kind="KeyError", message="no such key"))
        return f"{ctx.definition.name} {call.name} {call.arguments or len(call.args)}"


@pytest.fixture
def entered():
    return []


@pytest.fixture
def flow(entered):
    def price(item: str) -> str:
        entered.append(item)

    clerk = Agent("clerk", tools=[price], model=ScriptedModel(clerk=[ToolCall("price", {"item": "tea"}), "Done."]))

    @workflow(members=[clerk, ship := Worker("ship", entered.append)])
    async def flow(ctx, contract):
        await ctx.delegate(clerk, "Price it.")
        return [await ctx.delegate(ship, "tea"), await ctx.step(entered.insert, 0, "x", name="note")]

    return flow


def test_no_tool_worker_or_step_is_entered_however_the_system_is_opened(flow, entered):
    with Echoing(flow) as simulation:
        outcome = simulation.run_sync("Go.")
        events = simulation.wait(simulation.journal.events(outcome.run_id))
    assert outcome.output == ["ship ship 1", "flow note 2"]
    assert [each.text for each in events if each.kind == "tool_finished"] == ["clerk price {'item': 'tea'}"]
    assert entered == []


async def test_a_call_fails_until_it_is_given_a_result(flow, entered):
    async with Simulation(flow) as simulation:
        assert "has no result for ship" in (await simulation.run("Go.")).error
    assert entered == []


async def test_a_step_fails_with_the_failure_that_it_is_given():
    @workflow
    async def flow(ctx, contract):
        try:
            await ctx.step(print, "bad")
        except StepFailed as error:
            return [error.failure.kind, error.failure.message]

    async with Echoing(flow) as simulation:
        assert (await simulation.run("Go.")).output == ["KeyError", "no such key"]


async def test_a_value_is_chosen_only_where_the_programs_own_code_records_it():
    class Fixed(Simulation):
        def value_of(self, ctx, noted):
            return noted.value + 1

    @workflow
    async def flow(ctx, contract):
        return [ctx.record(1), ctx.record(10, key="ten"), ctx.remaining().model_calls]

    async with Fixed(flow, budget=Budget(model_calls=7)) as simulation:
        assert (await simulation.run("Go.")).output == [2, 11, 7]


async def test_waits_end_one_at_a_time_or_as_the_clock_is_moved():
    @workflow
    async def flow(ctx, contract):
        await ctx.sleep(0)
        await ctx.sleep(0.000_001)
        paid = await ctx.wait_for("paid")
        await ctx.sleep(60)
        return paid

    async with System(flow) as system:
        sent = await system.journal.submission((await system.run("Go.")).run_id)
    async with Simulation(flow) as simulation:
        [timer] = (await simulation.submit(sent)).waiting
        [signal] = (await simulation.end_wait(timer, records.TIME_UP)).waiting
        assert (timer.step, signal.signal) == ("0.2", "paid")
        assert (await simulation.end_wait(signal, Answer(approve=True, data=49))).status == "waiting"
        await advance(simulation, 60)
        log = await simulation.journal.log(sent.run_id)
    assert (log.outcome.output, list(log.answers)) == (49, ["0.1", "0.2", "0.3", "0.4"])


async def test_all_runs_share_the_total():
    model = FunctionModel(lambda request: "Hello.")
    async with Simulation(Agent("clerk"), model=model, total=Budget(model_calls=2)) as simulation:
        outcomes = [await simulation.run("Hi.") for _ in range(3)]
    assert [each.failure and each.failure.budget_of for each in outcomes] == [None, None, Simulation.TOTAL]


@pytest.mark.parametrize("shared", [{"journal": "desk.db"}, {"cluster": "nats://127.0.0.1:1"}])
def test_no_other_process_can_be_given_its_runs(shared):
    with pytest.raises(DefinitionError, match=next(iter(shared))):
        Simulation(Agent("clerk"), **shared)


def test_a_journal_that_is_only_to_be_read_is_not_made(tmp_path):
    with pytest.raises(NotFound, match="no journal"):
        Journal(tmp_path / "none.db", create=False)
    assert list(tmp_path.iterdir()) == []
