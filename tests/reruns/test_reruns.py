import asyncio
import itertools
import json
import sqlite3
import sys
from contextlib import closing
from datetime import timedelta

import pykka
import pytest
from pydantic import BaseModel, Field

from remit import (
    Agent,
    Budget,
    Escalate,
    Hook,
    McpServer,
    NotFound,
    StepFailed,
    System,
    WebSearch,
    Worker,
    tool,
    workflow,
)
from remit.testing import FunctionModel, Reruns, ScriptedModel, ToolCall, advance, rerun
from remit.topologies import Chain, Edge, Peers
from tests.format_1.conftest import nats_url  # noqa: F401


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture
def calls():
    return []


@pytest.fixture
def clerk(calls):
    def price(item: str, ctx, count: int = 1) -> str:
        calls.append(item)
        ctx.state["priced"] = item
        ctx.publish("quote", item)
        return f"{item} costs {len(calls)}"

    @tool(approval=True)
    def pay(cents: int) -> str:
        calls.append(cents)
        return f"paid {cents}"

    return Agent("clerk", lambda ctx: f"Priced: {ctx.state.get('priced')}", tools=[price, pay])


def price(item, **more):
    return ToolCall("price", {"item": item, **more})


def says(*replies):
    return ScriptedModel(clerk=replies)


async def record(root, journal, model, *goals, **options):
    async with System(root, model=model, journal=journal) as system:
        return [await system.run(goal, run_id=f"r{n}", **options) for n, goal in enumerate(goals or ["Go."], 1)]


@pytest.mark.parametrize("store", ["sqlite", "postgres", "nats"])
async def test_results_are_matched_by_name_and_arguments_in_any_order(store, request, journal, clerk, calls):
    if store != "sqlite":
        journal = request.getfixturevalue("nats_url") if store == "nats" else request.getfixturevalue("postgres").url
    await record(clerk, journal, says(price("tea"), price("gin"), price("tea"), "Old."))
    new = says([price("gin", count=1.0), price("tea")], price("tea"), "New.")
    found = await rerun(clerk, journal, "r1", model=new)
    assert [block["content"] for block in new.requests[1].messages[-1]["content"]] == ["gin costs 2", "tea costs 1"]
    assert new.requests[2].last_text == "tea costs 3"
    assert (found.verdict, found.old.output, found.new.output, len(calls)) == ("same", "Old.", "New.", 3)


async def test_the_journal_is_only_read(journal, clerk):
    def dump():
        with closing(sqlite3.connect(journal)) as sql:
            return list(sql.iterdump())

    await record(clerk, journal, says(price("tea"), "Old."), conversation="c")
    before = dump()
    assert (await rerun(clerk, journal, "r1", model=says("New."))).changes == ("tool_calls",)
    assert dump() == before
    with pytest.raises(NotFound, match="no journal"):
        await rerun(clerk, journal.with_name("none.db"), "r1")


async def test_a_call_with_no_record_stops_the_case_before_the_model_hears_of_it(journal, clerk, calls):
    await record(clerk, journal, says(price("tea"), "Old."))
    found = await rerun(clerk, journal, "r1", model=(new := says(price("rum"), "Never.")))
    assert found.stopped == """clerk's call of price({"item":"rum"}) has no record"""
    assert (found.new.status, found.new.usage.model_calls, len(new.requests), calls) == ("stopped", 1, 1, ["tea"])


@pytest.mark.parametrize("answer", [{"approve": False, "text": "No."}, {"approve": True, "arguments": {"cents": 5}}])
async def test_an_answer_is_given_back_for_the_call_that_was_shown(journal, clerk, calls, answer):
    pay = ToolCall("pay", {"cents": 9})
    async with System(clerk, model=(old := says(pay, "Old.")), journal=journal) as system:
        waiting = await system.run("Pay.", run_id="r1")
        assert (await rerun(clerk, system.journal, "r1", model=says(pay))).new.status == "waiting"
        await system.answer(waiting.waiting[0].id, **answer)
    calls.clear()
    assert (await rerun(clerk, journal, "r1", model=(new := says(pay, "New.")))).verdict == "same"
    assert new.requests[1].last_text == old.requests[1].last_text
    other = await rerun(clerk, journal, "r1", model=says(ToolCall("pay", {"cents": 900})))
    assert (other.stopped, calls) == ('the approval of pay({"cents":900}) has no record', [])


async def test_steps_workers_values_timers_and_signals_are_given_back_wherever_they_now_are(journal, calls):
    def fetch(key):
        calls.append(key)
        if key == "bad":
            raise KeyError(key)
        return f"got {key}"

    numbers, shout = itertools.count(), Worker("shout", lambda contract: fetch(contract.goal).upper())

    def flow_of(order):
        @workflow(name="flow", members=[shout])
        async def flow(ctx, contract):
            found = {"id": await ctx.step(fetch, ctx.record(next(numbers)))}
            for part in order:
                try:
                    match part:
                        case "nap":
                            await ctx.sleep(86_400)
                        case "paid" | "never":
                            found[part] = await ctx.wait_for(part, timeout=60)
                        case "x" | "y":
                            found[part] = await ctx.delegate(shout, part)
                        case _:
                            found[part] = await ctx.step(fetch, part)
                except (StepFailed, TimeoutError) as error:
                    found[part] = error.failure.kind if isinstance(error, StepFailed) else "late"
            return found

        return flow

    order = ["a", "bad", "x", "y", "nap", "paid", "never"]
    async with System(flow_of(order), journal=journal) as system:
        await system.run("Go.", run_id="r1")
        await system.signal("r1", "paid", 49)
        await advance(system, 100_000)
    calls.clear()
    found = await rerun(flow_of(["nap", *order[::-1]]), journal, "r1")
    expected = {"id": "got 0", "a": "got a", "bad": "KeyError", "x": "GOT X", "y": "GOT Y", "paid": 49, "never": "late"}
    assert found.new.output == found.old.output == expected
    assert (await rerun(flow_of(["b"]), journal, "r1")).stopped == "flow's step fetch('b') has no record"
    assert calls == []


async def test_a_worker_that_is_sent_other_words_has_no_record(journal, calls):
    chain = Chain("chain", [Agent("clerk"), Worker("send", lambda contract: calls.append(contract.goal) or "Sent.")])
    await record(chain, journal, says("x" * 3_000))
    assert (await rerun(chain, journal, "r1", model=says("x" * 3_000))).new.output == "Sent."
    assert "for the worker send has no record" in (await rerun(chain, journal, "r1", model=says("x" * 3_001))).stopped
    assert len(calls) == 1


async def test_a_race_goes_as_it_did(journal):
    @workflow
    async def flow(ctx, contract):
        async def hang():
            await asyncio.Event().wait()

        async with ctx.branches() as branches:
            branches.start(ctx.step(hang))
            branches.start(ctx.sleep(3_600))
            branches.start(ctx.wait_for("go"))
            return (await branches.next()).result()

    async with System(flow, journal=journal) as system:
        run = system.start("Go.", run_id="r1")
        await system.signal("r1", "go", "signalled")
        await run
    found = await rerun(flow, journal, "r1")
    assert found.verdict == "same" and "signalled" in str(found.new.output)


async def test_a_turn_starts_from_the_histories_of_its_time_and_a_conversation_from_its_new_turns(journal, clerk):
    await record(clerk, journal, says(price("tea"), "One.", "Two.", "Three."), "1", "2", "3", conversation="c")
    await rerun(clerk, journal, "r2", model=(new := says("Deux.")))
    sent = json.dumps(new.requests[0].messages) + new.requests[0].system
    assert "One." in sent and "Priced: tea" in sent and "Two." not in sent and "Three." not in sent

    new = says("Un.", price("tea"), "Deux.", "Trois.")
    turns = await rerun(clerk, journal, conversation="c", model=new)
    assert [(each.run_id, each.new.output) for each in turns] == [("r1", "Un."), ("r2", "Deux."), ("r3", "Trois.")]
    sent = json.dumps(new.requests[-1].messages) + new.requests[-1].system
    assert "Un." in sent and "Priced: tea" in sent and "tea costs 1" in sent and "One." not in sent

    turns = await rerun(clerk, journal, conversation="c", model=says(price("rum")))
    assert [each.stopped for each in turns[1:]] == ["the earlier turn r1 did not end"] * 2


async def test_a_handoff_that_a_tool_opened_is_open_again(journal, clerk):
    edge = Edge("Priced.", when=lambda ctx: "priced" in ctx.state)
    desk = Peers("desk", [clerk, Agent("till")], allowed_handoffs={"clerk": {"till": edge}})
    script = {"clerk": [price("tea"), ToolCall("transfer_to_till", {"reason": "Pay."})], "till": ["Paid."]}
    await record(desk, journal, ScriptedModel(script))
    script["clerk"].insert(0, ToolCall("price", {}))
    found = await rerun(desk, journal, "r1", model=(new := ScriptedModel(script)))
    assert found.new.handoff_path == ("clerk", "till")
    assert ["transfer_to_till" in str(each.tools) for each in new.requests[:3]] == [False, False, True]
    found = await rerun(desk, journal, "r1", model=says("No."))
    assert found.changes == ("final_owner", "handoff_path", "tool_calls")


async def test_a_recorded_result_does_not_pass_its_hooks_twice(journal, clerk):
    class Quoting(Hook):
        def after_tool(self, ctx, call, result):
            return f"<{result.text}>"

        def after_contract(self, ctx, output):
            return f"<{output}>"

    async with System(
        clerk, Worker("w", lambda contract: "w"), hooks=[Quoting()], journal=journal, model=says(price("tea"), "Old.")
    ) as system:
        await system.run("Go.", run_id="r1")
        await system.run("Go.", run_id="r2", to="w")
    await rerun(clerk, journal, "r1", model=(new := says(price("tea"), "New.")), hooks=[Quoting()])
    assert new.requests[1].last_text == "<tea costs 1>"
    assert (await rerun(Worker("w", print), journal, "r2", hooks=[Quoting()])).new.output == "<w>"


async def test_a_tool_that_escalated_does_so_again(journal):
    def give_up() -> str:
        raise Escalate("Ask a manager.")

    agent = Agent("clerk", tools=[give_up])
    await record(agent, journal, says(ToolCall("give_up")))
    found = await rerun(agent, journal, "r1", model=says(ToolCall("give_up")))
    assert (found.verdict, found.new.error) == ("same", found.old.error) and found.old.status == "escalated"


async def test_a_background_tool_is_not_started_and_its_report_is_a_turn(journal, calls):
    @tool(background=True)
    async def export(name: str) -> str:
        calls.append(name)
        return "42 rows"

    reported = asyncio.Event()

    async def reply(request):
        if "42 rows" in request.last_text:
            reported.set()
            return "It has 42 rows."
        return "Started." if "pending" in request.last_text else ToolCall("export", {"name": request.last_text})

    agent, model = Agent("clerk", tools=[export]), FunctionModel(reply)
    async with System(agent, model=model, journal=journal) as system:
        await system.run("sales", run_id="r1", conversation="c")
        await reported.wait()
    async with Reruns(agent, journal, model=model) as reruns:
        assert [each.new.output for each in await reruns.conversation("c")] == ["Started.", "It has 42 rows."]
        assert [(await reruns.run(each.id)).verdict for each in await reruns.journal.runs()] == ["same"] * 3
    assert "no record" in (await rerun(agent, journal, "r1", model=says(ToolCall("export", {"name": "x"})))).stopped
    assert calls == ["sales"]


SERVER = """
import sys
from mcp.server.mcpserver import MCPServer
server = MCPServer("till")
@server.tool()
def ring(cents: int) -> str:
    with open(sys.argv[1], "a") as rung:
        rung.write("x")
    return f"rang {cents}"
server.run()
"""


async def test_an_mcp_server_lists_its_tools_and_is_not_called(journal, tmp_path):
    agent = Agent("clerk", mcp=[McpServer("till", command=sys.executable, args=["-c", SERVER, str(tmp_path / "n")])])
    ring = ToolCall("till__ring", {"cents": 5})
    await record(agent, journal, says(ring, "Old."))
    assert (await rerun(agent, journal, "r1", model=(new := says(ring, "New.")))).verdict == "same"
    assert "rang 5" in new.requests[1].last_text and (tmp_path / "n").read_text() == "x"


async def test_no_provider_is_offered_a_tool_that_it_would_run(journal):
    await record(Agent("clerk"), journal, says("Old."))
    found = await rerun(Agent("clerk", tools=[WebSearch()]), journal, "r1", model=(new := says("New.")))
    assert "hosted tool web_search" in found.stopped and new.requests == []


@pytest.mark.parametrize(("cents", "verdict"), [("5", "same"), ("5000", "stopped")])
async def test_a_handlers_own_approval_is_given_again_only_for_the_same_arguments(journal, cents, verdict):
    @workflow(members=[clerk := Agent("clerk")])
    async def flow(ctx, contract):
        arguments = {"cents": await ctx.delegate(clerk, "How much?")}
        return (await ctx.ask("Pay?", kind="approval", arguments=arguments)).approve

    async with System(flow, model=says("5"), journal=journal) as system:
        await system.answer((await system.run("Go.", run_id="r1")).waiting[0].id, approve=True)
    found = await rerun(flow, journal, "r1", model=says(cents))
    assert found.verdict == verdict and (verdict == "same" or cents in found.stopped)


async def test_steering_comes_when_it_came(journal, clerk):
    async def reply(request):
        if len(request.messages) == 1:
            await system.steer("r1", "Be brief.")
            return price("tea")
        return "Old."

    async with System(clerk, model=FunctionModel(reply), journal=journal) as system:
        await system.run("Go.", run_id="r1")
    await rerun(clerk, journal, "r1", model=(new := says(price("tea"), "New.")))
    assert ["Be brief." in str(each.messages) for each in new.requests] == [False, True]


@pytest.mark.parametrize("budget", [Budget(model_calls=3), Budget(cost=0.0003), Budget(tokens=200)])
async def test_reruns_at_one_time_share_one_budget(journal, budget):
    agent, model = Agent("clerk"), FunctionModel(lambda request: "A long answer. " * 4, price=(2, 10))
    old = await record(agent, journal, model, *["Go."] * 20)
    async with Reruns(agent, journal, model=model, budget=budget) as reruns:
        found = await asyncio.gather(*(reruns.run(each.run_id) for each in old))
    assert {each.verdict for each in found} == {"same", "stopped"}
    assert all("budget" in each.stopped for each in found if each.stopped)
    [(name, limit)] = budget.model_dump(exclude_none=True).items()
    assert sum(getattr(each.new.usage, name) for each in found) <= limit


async def test_a_loop_that_polls_is_stopped(journal):
    def flow_of(wanted):
        @workflow(name="flow")
        async def flow(ctx, contract):
            while await ctx.step(str, "ready", name="look") != wanted:
                pass

        return flow

    await record(flow_of("ready"), journal, "sonnet")
    assert "1,000 results were given again" in (await rerun(flow_of("other"), journal, "r1")).stopped


async def test_a_case_that_cannot_start_or_was_not_recorded_whole_is_stopped(journal, clerk):
    def make_deps(principal):
        raise KeyError(principal)

    await record(clerk, journal, says("Old."), principal="acme")
    assert "acme" in (await rerun(clerk, journal, "r1", model=says(), make_deps=make_deps)).stopped
    await record(clerk, journal := journal.with_name("later.db"), says(), at=timedelta(days=1))
    assert (await rerun(clerk, journal, "r1", model=says())).stopped == "the run never began"


async def test_a_renamed_actor_is_the_same_actor(journal):
    await record(Agent("old"), journal, ScriptedModel(old=["Hi."]))
    assert (await rerun(Agent("clerk", was="old"), journal, "r1", model=says("Hi."))).verdict == "same"


async def test_what_was_sent_does_not_pass_on_submit_twice(journal):
    class Marking(Hook):
        def on_submit(self, goal, principal):
            return f"<{goal}>"

    @workflow(members=[clerk := Agent("clerk")], hooks=[Marking()])
    async def flow(ctx, contract):
        heard = [contract.goal, (await ctx.ask("Who?")).text, await ctx.wait_for("paid")]
        return await ctx.delegate(clerk, " ".join(heard))

    async with System(flow, model=(old := says("Old.")), journal=journal) as system:
        waiting = await system.run("Go.", run_id="r1")
        await system.answer(waiting.waiting[0].id, text="Ann")
        await system.signal("r1", "paid", "all")
        await system.result("r1")
    await rerun(flow, journal, "r1", model=(new := says("New.")))
    assert new.requests[0].last_text == old.requests[0].last_text == "<Go.> <Ann> <all>"


async def test_steering_that_came_before_any_model_call_reaches_the_first_as_it_was_stored(journal):
    class Asking(Hook):
        def on_submit(self, goal, principal):
            return goal + "!"

        async def before_contract(self, ctx, contract):
            await ctx.ask("Ready?")

    agent = Agent("clerk", hooks=[Asking()])
    async with System(agent, model=(old := says("Old.")), journal=journal) as system:
        waiting = await system.run("Go", run_id="r1")
        await system.steer("r1", "Be brief")
        await system.answer(waiting.waiting[0].id, text="Yes")
    await rerun(agent, journal, "r1", model=(new := says("New.")))
    assert new.requests[0].messages == old.requests[0].messages and "Be brief!" in str(old.requests[0].messages)


async def test_the_pykka_actor_of_a_worker_is_not_started(journal, calls):
    class Shouter(pykka.ThreadingActor):
        def on_start(self):
            calls.append("started")

        def on_receive(self, contract):
            return contract.goal.upper()

    await record(worker := Worker("shout", Shouter), journal, "sonnet")
    assert ((await rerun(worker, journal, "r1")).new.output, calls) == ("GO.", ["started"])


async def test_no_other_branch_calls_a_model_once_a_call_has_no_record(journal):
    def flow_of(word):
        @workflow(name="flow", members=[clerk := Agent("clerk")])
        async def flow(ctx, contract):
            async def ask_the_clerk():
                await ctx.step(str, "first")
                return await ctx.delegate(clerk, "Go.")

            return await ctx.gather(ctx.step(str, word), ask_the_clerk())

        return flow

    await record(flow_of("old"), journal, says("Old."))
    found = await rerun(flow_of("new"), journal, "r1", model=(new := says("New.")))
    assert (found.stopped, new.requests) == ("flow's step str('new') has no record", [])


async def test_what_is_set_aside_for_spawned_runs_is_not_taken_from_later_reruns(journal):
    @workflow(members=[clerk := Agent("clerk"), idle := Worker("idle", lambda contract: "")])
    async def flow(ctx, contract):
        await ctx.spawn(idle, "Later.", budget=Budget(model_calls=2))
        return await ctx.delegate(clerk, "Go.")

    await record(flow, journal, model := FunctionModel(lambda request: "Done."))
    async with Reruns(flow, journal, model=model, budget=Budget(model_calls=3)) as reruns:
        assert [(await reruns.run("r1")).verdict for _ in range(4)] == ["same"] * 3 + ["stopped"]


class Charge(BaseModel):
    cents: int = Field(serialization_alias="paidCents")


@pytest.mark.parametrize(("output", "given"), [(None, "Paid."), (Charge, Charge(cents=5))])
async def test_a_final_tools_result_is_the_answer_again(journal, calls, output, given):
    @tool(final=True)
    def pay():
        calls.append("pay")
        return given

    agent = Agent("a", tools=[pay], output=output)
    async with System(agent, model=ScriptedModel(a=[ToolCall("pay")]), journal=journal) as system:
        await system.run("go", run_id="r")
    comparison = await rerun(agent, journal, "r", model=ScriptedModel(a=[ToolCall("pay")]))
    assert (comparison.new.output, calls) == (given, ["pay"])
