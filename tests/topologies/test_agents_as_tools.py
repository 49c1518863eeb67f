import asyncio

import pytest
from pydantic import BaseModel

from remit import Agent, Media, System, Worker
from remit.testing import ScriptedModel, ToolCall
from tests.topologies.helpers import giving, run, scripted, stuck


def call(name, message="Help."):
    return ToolCall(f"agent__{name}", {"message": message})


async def test_each_call_has_its_own_state_and_the_parent_keeps_ownership():
    with ScriptedModel(boss=[[call("a", "1"), call("a", "2")], call("a", "3"), "done"], a=list("xyz")) as model:
        outcome = await run(Agent("boss", agents=[Agent("a", "Adds.")]), model=model)
    assert model.requests[0].tools[0]["description"] == "Adds."
    assert [len(request.messages) for request in model.requests if request.agent == "a"] == [1, 1, 1]
    assert (outcome.final_owner, outcome.usage.model_calls, outcome.usage.by_actor["a"].model_calls) == ("boss", 6, 3)


@pytest.mark.parametrize(("child", "why"), [(stuck("a"), "timed out"), (giving("a", ValueError("down")), "down")])
async def test_a_failure_is_an_error_result_and_a_caveat(child, why):
    with ScriptedModel(boss=[call("a"), "sorry"]) as model:
        outcome = await run(Agent("boss", agents=[child], child_timeout_sec=0.05), model=model)
    (result,) = model.requests[1].messages[-1]["content"]
    assert result["is_error"] and why in result["content"] and why in outcome.caveats[0]


async def test_max_parallel():
    running = []

    async def work(contract):
        running.append(1)
        for _ in range(10):
            await asyncio.sleep(0)
        return len(running) * running.pop()

    with ScriptedModel(boss=[[call("w")] * 6, "done"]) as model:
        await run(Agent("boss", agents=[Worker("w", work)], max_parallel=2), model=model)
    assert max(block["content"] for block in model.requests[1].messages[-1]["content"]) == "2"


async def test_typed_input():
    class Order(BaseModel):
        count: int

    child = Worker("w", lambda contract: contract.input.count * 2, tool_input_schema=Order)
    replies = [ToolCall("agent__w", {"count": "many"}), ToolCall("agent__w", {"count": 4}), "done"]
    _, told = await scripted(Agent("boss", agents=[child]), {"boss": replies})
    assert "not a valid Order" in told["boss"][1] and told["boss"][2] == "8"


async def test_the_parent_s_history_as_source():
    root = Agent("boss", agents=[Agent("a")], history_source="orchestrator")
    _, told = await scripted(root, {"boss": [call("a"), "done"], "a": ["ok"]}, "REQUEST")
    assert 'from="user">\nREQUEST' in told["a"][0]


async def test_a_child_remembers_within_one_conversation_only(tmp_path):
    root = Agent("boss", agents=[Agent("a")], history_source="child", history_merge_target="child")
    with ScriptedModel(boss=[call("a"), "done"] * 3, a=["FIRST", "2", "3"]) as model:
        for conversation in "xxy":
            async with System(root, model=model, journal=tmp_path / "j.db") as system:
                await system.run("Go.", conversation=conversation)
    assert ["FIRST" in request.last_text for request in model.requests if request.agent == "a"] == [False, True, False]


async def test_merging_into_the_parent_shows_the_child_s_steps():
    def look():
        return "SEEN"

    root = Agent("boss", agents=[Agent("a", tools=[look])], history_merge_target="orchestrator")
    _, told = await scripted(root, {"boss": [call("a"), "done"], "a": [ToolCall("look"), "ok"]})
    assert told["boss"][1] == '{"steps":["called look({})","got: SEEN"],"answer":"ok"}'


@pytest.mark.parametrize(("source", "count"), [("none", "0"), ("orchestrator", "1")])
async def test_attachments_go_with_the_parent_s_history(source, count):
    eye = Worker("eye", lambda contract: len(contract.attachments))
    replies = {"boss": [ToolCall("agent__eye", {"message": "Look."}), "Seen."]}
    photo = Media(media_type="image/png", data=b"png")
    _, told = await scripted(Agent("boss", agents=[eye], history_source=source), replies, attachments=[photo])
    assert told["boss"][-1] == count
