import asyncio
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from remit import Agent, Context, DefinitionError, Files, Model, Reply, Settings, System, ToolError, tool
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from tests.core.helpers import Gate, assert_valid, model_of, results, until


class Address(BaseModel):
    city: str


def ship(
    address: Address,
    json: "Literal['a', 'b']",
    deps: "NotImportable",  # noqa: F821
    count: Annotated[int, Field(ge=1)] = 1,
):
    """Ship a parcel.

    Args:
        count: How many.
    """
    return f"{count} to {address.city} for {deps}"


async def ask(agent, *replies, **options):
    with ScriptedModel({agent.name: replies}) as model:
        async with System(agent, model=model) as system:
            outcome = await system.run("go", **options)
    for request in model.requests:
        assert_valid(request)
    return outcome, model.requests


async def test_a_tool_takes_its_schema_from_signature_and_docstring():
    call = ToolCall("ship", {"address": {"city": "Oslo"}, "json": "a"})
    outcome, (first, second) = await ask(Agent("a", "Ship it.", tools=[ship]), call, "sent", deps="Ada")
    (spec,) = first.tools
    schema = spec["input_schema"]
    assert (spec["description"], schema["required"]) == ("Ship a parcel.", ["address", "json"])
    assert schema["properties"]["count"] == {"default": 1, "description": "How many.", "minimum": 1, "type": "integer"}
    assert (first.system, first.last_text, second.last_text) == ("Ship it.", "go", "1 to Oslo for Ada")
    assert (outcome.output, outcome.usage.model_calls, outcome.usage.by_actor["a"].model_calls) == ("sent", 2, 2)


async def test_callables_of_every_kind_are_tools():
    class Counter:
        async def __call__(self, by: int = Field(2, description="Step.")):
            return by

        def method(self, context: Context):
            return context.key

    tools = [Counter(), Counter().method, partial(ship, json="b")]
    calls = [ToolCall("Counter"), ToolCall("method"), ToolCall("ship", {"address": {"city": "Rome"}})]
    _, requests = await ask(Agent("a", tools=tools), calls, "ok", run_id="r")
    assert [result["content"] for result in results(requests[1])] == ["2", "r:0.3", "1 to Rome for None"]
    assert tool(ship)(Address(city="Rome"), "a", "me") == "1 to Rome for me"


async def test_tool_trouble_goes_back_to_the_model():
    def broken():
        raise KeyError("k")

    async def refuses():
        raise ToolError("Closed on Sundays.")

    calls = [ToolCall("shipp"), ToolCall("ship", {"count": 0}), ToolCall("broken"), ToolCall("refuses")]
    outcome, requests = await ask(Agent("a", tools=[ship, broken, refuses]), calls, "sorry")
    unknown, invalid, raised, refused = [result["content"] for result in results(requests[1]) if result["is_error"]]
    assert "Did you mean 'ship'" in unknown and "address: Field required" in invalid and "count" in invalid
    assert (raised, refused, outcome.output) == ("KeyError: 'k'", "Closed on Sundays.", "sorry")


async def test_tools_run_together_unless_serial():
    barrier, log = asyncio.Barrier(2), []

    async def meet(n: int):
        await barrier.wait()
        log.append(n)

    @tool(serial=True)
    async def alone():
        await asyncio.sleep(0)
        log.append("alone")

    calls = [ToolCall("meet", {"n": n}) for n in (1, 1, 2, 2)]
    await ask(Agent("a", tools=[meet, alone]), [*calls[:2], ToolCall("alone"), *calls[2:]], "ok")
    assert log == [1, 1, "alone", 2, 2]


async def test_a_tool_cannot_change_the_transcript():
    def grow(items):
        items.append("more")

    _, requests = await ask(Agent("a", tools=[grow]), ToolCall("grow", {"items": [1]}), "ok")
    assert requests[1].messages[1]["content"][0]["input"] == {"items": [1]}


async def test_a_timed_out_effect_is_unknown_and_its_repeat_needs_approval():
    @tool(timeout=0.01)
    async def pay(cents: int):
        await asyncio.Event().wait()

    outcome, requests = await ask(Agent("a", tools=[pay]), *[ToolCall("pay", {"cents": 5})] * 2)
    assert "result is unknown" in requests[1].last_text
    assert outcome.status == "waiting" and "identical call" in outcome.waiting[0].prompt


async def test_typed_output_is_asked_for_again_a_bounded_number_of_times():
    agent = Agent("a", output=Address, output_retries=1)
    outcome, requests = await ask(agent, '{"town": "Oslo"}', '```json\n{"city": "Oslo"}\n```')
    assert outcome.output == Address(city="Oslo") and "city: Field required" in requests[1].last_text
    assert requests[0].output_schema == Address.model_json_schema()
    outcome, _ = await ask(agent, "Oslo", "Oslo")
    assert (outcome.status, outcome.output) == ("failed", None) and "after 2 tries" in outcome.error
    assert (await ask(Agent("a", output=Literal["yes", "no"]), "yes\n"))[0].output == "yes"


async def test_turns_are_bounded():
    outcome, _ = await ask(Agent("a", max_turns=3), *[ToolCall("nothing")] * 3)
    assert outcome.status == "escalated" and "max_turns" in outcome.error


async def test_history_is_kept_for_each_conversation():
    def recite(request):
        return "".join(turn["content"][0]["text"] for turn in request.messages if turn["role"] == "user")

    async with System(Agent("a"), model=model_of(recite)) as system:
        said = [("1", "x"), ("2", "y"), ("3", "x"), ("4", None), ("5", None)]
        assert [(await system.run(goal, conversation=id)).output for goal, id in said] == ["1", "2", "13", "4", "5"]


async def test_a_cancelled_turn_keeps_the_record_of_tools_that_ran():
    gate, seen = Gate(), []

    async def quick():
        return "did it"

    async def slow():
        return await gate.hold("never")

    tools = [quick, slow, tool(quick, name="later", serial=True)]
    model = model_of(lambda r: [ToolCall(n) for n in ("quick", "slow", "later")] if r.last_text == "go" else "ok", seen)
    async with System(Agent("a", tools=tools), model=model) as system:
        run = system.start("go", conversation="c")
        await until(lambda: gate.inside)
        await run.cancel()
        assert (await system.run("and now?", conversation="c")).output == "ok"
    ran, cut_off, not_run = (block["content"] for block in seen[-1].messages[2]["content"])
    assert ran == "did it" and "unknown" in cut_off and "not run" in not_run


async def test_models_and_settings_merge_as_system_agent_run():
    def named(name):
        return FunctionModel(lambda r: f"{name} {r.max_tokens} {r.settings.effort}")

    own = Agent("own", model=named("agent"), settings=Settings(max_tokens=200))
    async with System(
        Agent("a"), own, model=named("system"), settings=Settings(max_tokens=100, effort="low")
    ) as system:
        assert (await system.run("x")).output == "system 100 low"
        assert (await system.run("x", to="own")).output == "agent 200 low"
        assert (
            await system.run("x", to=own, model=named("run"), settings=Settings(effort="max"))
        ).output == "run 200 max"
        system.use_model("own", named("changed"))
        assert (await system.run("x", to="own")).output == "changed 200 low"


@pytest.mark.parametrize(("replies", "message"), [([], "no reply is left for 'a'"), (["1", "2"], "unused replies")])
async def test_a_script_must_be_used_exactly(replies, message):
    with pytest.raises(AssertionError, match=message):
        await ask(Agent("a"), *replies)


CALL = {"type": "tool_use", "id": "t1", "name": "look", "input": {}}


@pytest.mark.parametrize(
    ("content", "needs"),
    [
        ([{"type": "tool_use", "name": "look", "input": {}}], "an id"),
        ([CALL, CALL], "an id of its own"),
        ([CALL | {"input": "{}"}], "a dict as input"),
        ([{"type": "text"}], "a text"),
        (["hello"], "a dict with a type"),
        ("hello", "a list of blocks"),
    ],
)
async def test_a_malformed_reply_is_named_and_stays_out_of_the_history(content, needs):
    class Sloppy(Model):
        async def complete(self, request):
            return Reply(content, "tool_use")

    async with System(Agent("a"), model=model_of(lambda request: "ok")) as system:
        outcome = await system.run("one", conversation="c", model=Sloppy())
        assert outcome.status == "failed" and needs in outcome.error
        assert (await system.run("two", conversation="c")).output == "ok"


def test_refused_options_give_the_way_out(tmp_path):
    with pytest.raises(DefinitionError, match="a root that holds both folders"):
        Agent("a", tools=[Files(tmp_path), Files(tmp_path)])
    with pytest.raises(DefinitionError, match="fast-agent's display"):
        Agent("a", max_display_instances=3)
