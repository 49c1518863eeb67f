"""A model's mistake goes back to the model, and all that was billed is counted."""

import asyncio

import pytest
from pydantic import BaseModel, create_model

from remit import Agent, Blocked, Budget, Escalate, Hook, ModelError, Reply, Settings, System, workflow
from remit.actors.agent.loop import Loop
from remit.actors.models import pool
from remit.actors.models.base import Listener
from remit.testing import ApiFault, ApiReply, ApiStandIn, FunctionModel, ScriptedModel
from remit.topologies import Peers
from tests.models.helpers import ADD, Chat, call, claude, gpt, responses, serving, text, user

both_vendors = pytest.mark.parametrize("make", [claude, gpt, responses])


class Total(BaseModel):
    cents: int


@pytest.fixture(autouse=True)
def short_back_off(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.001)


def raw_call(name, arguments):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": arguments}


@both_vendors
@pytest.mark.parametrize("arguments", ['{"cents": 5', "[5]", "cents=5"])
async def test_arguments_that_are_not_json_are_an_error_result(make, arguments):
    paid = []

    def pay(cents: int = 0) -> str:
        paid.append(cents)
        return "paid"

    script = [[call("pay", cents=1), raw_call("pay", arguments)], raw_call("transfer_to_b", arguments), "Done"]
    with ApiStandIn(script) as api:
        async with System(Peers("desk", [Agent("a", tools=[pay]), Agent("b")]), model=make(api)) as system:
            outcome = await system.run("Pay")
    assert (outcome.output, outcome.final_owner, paid, outcome.usage.model_calls) == ("Done", "a", [1], 3)
    assert all("not a valid JSON object" in request.last_text for request in api.requests[1:])


WIDE = create_model("Wide", **{f"f{number}": (int, ...) for number in range(201)})


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("sonnet", WIDE(**dict.fromkeys(WIDE.model_fields, 1))),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", Total(cents=1)),
    ],
    ids=["too large a grammar", "bedrock"],
)
async def test_a_schema_that_claude_refuses_is_dropped_for_good_and_checked_here(name, answer):
    with ApiStandIn(["{}", answer, answer]) as api:
        async with System(Agent("a", output=type(answer)), model=claude(api, name)) as system:
            assert [(await system.run("Go")).output for _ in range(2)] == [answer] * 2
    assert [request.status for request in api.requests] == [400, 200, 200, 200]


async def test_a_refused_schema_is_dropped_on_other_back_ends():
    with ApiStandIn([ApiFault(400, "This response_format type is unavailable now"), Total(cents=1)]) as api:
        async with System(Agent("a", output=Total), model=gpt(api)) as system:
            assert (await system.run("Go")).output == Total(cents=1)
    assert ["response_format" in request.body for request in api.requests] == [True, False]


async def test_a_refusal_that_was_not_the_schemas_fault_fails_and_keeps_the_schema():
    refusal = ModelError("bad tool schema", bad_schema=True)
    model = ScriptedModel(a=[refusal, refusal, Total(cents=1)])
    async with System(Agent("a", output=Total), model=model) as system:
        assert [(await system.run("Go")).ok for _ in range(2)] == [False, True]
    assert [request.output_schema is None for request in model.requests] == [False, True, False]


@both_vendors
async def test_an_empty_reply_is_asked_for_again(make):
    with ApiStandIn([ApiReply(), " \n", "Here"], thinking=True) as api:
        async with System(Agent("a"), model=make(api)) as system:
            assert (await system.run("Hello")).output == "Here"
    assert "empty" in api.requests[1].last_text


async def test_an_empty_reply_is_no_answer():
    async with System(Agent("a"), model=FunctionModel(lambda request: "")) as system:
        outcome = await system.run("hello")
    assert outcome.status == "failed" and "after 3 tries the answer is still empty" in outcome.error


async def test_a_contract_that_was_recorded_as_complete_with_an_empty_reply_replays(tmp_path, monkeypatch):
    agent = Agent("a")

    @workflow(members=[agent])
    async def outer(ctx, contract):
        return [await ctx.delegate(agent, "Write"), (await ctx.ask("Go on?")).text]

    with monkeypatch.context() as as_in_format_1:
        as_in_format_1.setattr(Loop, "_ended_here", lambda loop: True)
        async with System(outer, model=ScriptedModel(a=[""]), journal=tmp_path / "j.db") as system:
            waiting = await system.run("Go")
    async with System(outer, model=ScriptedModel(), journal=tmp_path / "j.db") as system:
        assert (await system.answer(waiting.waiting[0].id, text="yes")).output == ["", "yes"]


@both_vendors
async def test_the_text_of_a_reply_that_was_cut_off_is_kept(make, tmp_path):
    agent = Agent("a")

    @workflow(members=[agent])
    async def outer(ctx, contract):
        return await ctx.delegate(agent, "Write")

    with ApiStandIn([ApiReply("Once upon a", stop_reason="max_tokens")]) as api:
        async with System(outer, model=make(api), journal=tmp_path / "j.db") as system:
            outcome = await system.run("Go")
    async with System(outer, journal=tmp_path / "j.db") as system:
        assert (await system.result(outcome.run_id)).partial == "Once upon a"
    assert (outcome.status, outcome.output, outcome.partial) == ("failed", None, "Once upon a")


async def test_text_that_a_budget_cut_off_is_kept_unless_a_guard_has_not_passed_it():
    class Guard(Hook):
        def after_contract(self, ctx, output):
            raise Blocked("no")

    for hooks, kept in (([], "word " * 500), ([Guard()], "")):
        async with System(Agent("a", hooks=hooks), model=FunctionModel(lambda _: "word " * 500)) as system:
            outcome = await system.run("Go", budget=Budget(tokens=300))
        assert (outcome.failure.kind, outcome.partial) == ("budget", kept)


@pytest.mark.parametrize("last", ["Done", ApiFault(400)])
async def test_tries_that_broke_off_are_in_usage(last):
    broken = [ApiReply("Half", breaks=how) for how in ("error", "drop", "early_end")]
    with ApiStandIn([*broken, ApiFault(529), last]) as api:
        async with System(Agent("a"), model=claude(api)) as system:
            usage = (await system.run("Go")).usage
            assert (await system.journal.usage()).input_tokens == usage.input_tokens
    billed = [request.usage["input_tokens"] for request in api.requests if request.usage]
    assert (usage.model_calls, usage.by_actor["a"].input_tokens) == (len(billed), sum(billed))
    assert usage.cost == pytest.approx(usage.input_tokens * 2e-6 + usage.output_tokens * 10e-6)


async def test_tries_that_break_off_stop_at_the_budget():
    with ApiStandIn(lambda _: ApiReply("Half", breaks="drop", usage={"input_tokens": 1_000})) as api:
        async with System(Agent("a", settings=Settings(cache="off")), model=claude(api)) as system:
            outcome = await system.run("x" * 1_000, budget=Budget(tokens=3_500))
    assert (outcome.failure.kind, len(api.requests), outcome.usage.tokens) == ("budget", 3, 3_003)


async def test_a_call_that_is_cancelled_once_its_usage_is_known_is_in_usage():
    began = asyncio.Event()

    async def reply(request):
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            request.on_billed(Reply([], "", input_tokens=70, cost=0.5))

    async with System(Agent("a"), model=FunctionModel(reply)) as system:
        run = system.start("Go")
        await began.wait()
        await run.cancel()
        usage = (await run).usage
    assert (usage.model_calls, usage.input_tokens, usage.cost) == (1, 70, 0.5)


def paid_model(content=None):
    return FunctionModel(lambda _: Reply(content or [text("Hi")], "end_turn", "m", 100, 10, cost=0.25))


def figures(usage):
    return usage.model_calls, usage.tokens, usage.cost


async def test_a_malformed_reply_is_in_usage():
    async with System(Agent("a"), model=paid_model([{"type": "text"}])) as system:
        assert figures((await system.run("Go")).usage) == (1, 110, 0.25)


class Asks(Hook):
    async def after_model(self, ctx, reply):
        await ctx.ask("May it say that?")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("ending", ["answer", "cancel"])
async def test_a_reply_that_waits_in_a_hook_is_counted_once(tmp_path, restarts, ending):
    async def end(system):
        if ending == "answer":
            await system.answer(waiting.waiting[0].id, text="yes")
        else:
            await system.cancel(waiting.run_id)
        assert figures((await system.result(waiting.run_id)).usage) == (1, 110, 0.25)
        assert figures(await system.journal.usage()) == (1, 110, 0.25)

    def opened():
        return System(Agent("a", hooks=[Asks()]), model=paid_model(), journal=tmp_path / "j.db")

    async with opened() as system:
        waiting = await system.run("Go")
        assert (waiting.status, figures(waiting.usage)) == ("waiting", (1, 110, 0.25))
        if not restarts:
            await end(system)
    if restarts:
        async with opened() as system:
            await end(system)


async def test_a_reply_that_waits_in_a_hook_round_the_call_is_counted_once():
    holds, release = asyncio.Event(), asyncio.Event()

    class Holding(Hook):
        async def around_model(self, ctx, model, request, proceed):
            reply = await proceed()
            await asyncio.sleep(0)
            holds.set()
            await release.wait()
            return reply

    async with System(Agent("a", hooks=[Holding()]), model=paid_model()) as system:
        run = system.start("Go")
        await holds.wait()
        meanwhile = await system.journal.usage()
        release.set()
        outcome = await run
    assert figures(meanwhile) == figures(outcome.usage) == (1, 110, 0.25)


class Escalates(Hook):
    def after_model(self, ctx, reply):
        raise Escalate("no")


class Drops(Hook):
    async def around_model(self, ctx, model, request, proceed):
        await proceed()
        raise Escalate("no")


@pytest.mark.parametrize("hook", [Escalates(), Drops()])
async def test_a_reply_that_a_hook_drops_is_in_usage(hook):
    async with System(Agent("a", hooks=[hook]), model=paid_model()) as system:
        assert figures((await system.run("Go")).usage) == (1, 110, 0.25)


async def test_claude_passes_on_thinking_and_arguments_as_they_come():
    heard = []

    class Ears(Listener):
        def thinking(self, text):
            heard.append(text)

        def arguments(self, call_id, tool, text):
            heard.append((call_id, tool, text))

    async with serving(claude, [raw_call("add", {"a": 12})], thinking=True) as (_, model):
        chat = Chat(tools=[ADD])
        chat.transcript.append(user("Add"))
        request = chat.request()
        request.listener = Ears()
        await model.complete(request)
    assert heard == ["Let me", " think.", *(("toolu_add", "add", piece) for piece in ("", '{"a"', ": 12}"))]


async def test_the_stand_in_refuses_a_property_name_as_claude_does():
    odd = ADD | {"input_schema": {"type": "object", "properties": {"$filter": {"type": "string"}}}}
    async with serving(claude) as (_, model):
        with pytest.raises(ModelError, match="Property keys should match"):
            await Chat(tools=[odd]).send(model, "Hi")
