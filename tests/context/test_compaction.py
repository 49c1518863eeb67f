import json
import re

import pytest

from remit import Agent, AnthropicModel, Budget, Media, MemoryStore, ModelError, NotFound, Reply, System, tool
from remit.testing import ApiStandIn, FunctionModel, ToolCall
from remit.topologies import Chain, Peers
from tests.core.helpers import assert_valid

GOAL = "Read all twelve chapters."


@tool(idempotent=True)
async def chapter(number: int) -> str:
    return f"<chapter {number}> " + "word " * (600 if number != 2 else 2_000)


def newest(messages):
    return max(map(int, re.findall(r"<chapter (\d+)>", json.dumps(messages))), default=0)


def is_summary(request):
    return request.system.startswith("You condense")


def reader(seen, *, stated, real=10**9, overflow=False):
    """Reads on from the newest chapter that it can see. Past `real` characters it fails as a provider does."""

    async def reply(request):
        assert_valid(request)
        if len(json.dumps(request.messages)) > real:
            if not overflow:
                raise ModelError("prompt is too long", too_long=True)
            seen.append(request)
            return Reply([], "model_context_window_exceeded")
        seen.append(request)
        number = newest(request.messages)
        if is_summary(request):
            return f"Read up to <chapter {number}>"
        if number == 12:
            return "done"
        call = {"type": "tool_use", "id": f"call{number}", "name": "chapter", "input": {"number": number + 1}}
        return Reply([call], "tool_use", "reader", len(json.dumps(request.messages)) // 4, 10)

    model = FunctionModel(reply)
    model.context_window = stated
    return model


LIMITS = {
    "near the limit": {"stated": 5_000},
    "refused": {"stated": 200_000, "real": 16_000},
    "cut off": {"stated": 200_000, "real": 16_000, "overflow": True},
}


@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
async def test_a_long_job_is_compacted_keeping_its_goal(limits):
    seen = []
    async with System(Agent("a", tools=[chapter]), model=reader(seen, **limits)) as system:
        run = system.start(GOAL, conversation="c")
        streamed = "".join([event.text async for event in run.events() if event.kind == "text_delta"])
        outcome, history = await run, (await system.journal.histories("c"))["a"]
    assert (outcome.output, streamed, outcome.usage.model_calls) == ("done", "done", len(seen))
    assert any(map(is_summary, seen))
    assert all(each.messages[0]["content"][0]["text"] == GOAL for each in seen if not is_summary(each))
    assert len(json.dumps(seen[-1].messages)) < 20_000
    assert json.dumps([entry for entry in history if "role" in entry]).count("<chapter") == 12


async def test_the_summary_is_budgeted():
    seen = []
    async with System(Agent("a", tools=[chapter]), model=reader(seen, stated=5_000)) as system:
        outcome = await system.run(GOAL, budget=Budget(model_calls=13))
    assert (outcome.status, len(seen)) == ("escalated", 13) and any(map(is_summary, seen))


@pytest.mark.parametrize(
    ("options", "goal", "overflow", "said"),
    [
        ({"compact_at": None}, GOAL, False, "too long"),
        ({}, GOAL * 1_000, False, "too long"),
        ({}, GOAL * 1_000, True, "context window"),
    ],
    ids=["off", "the goal is refused", "the goal overflows"],
)
async def test_what_cannot_be_compacted_fails(options, goal, overflow, said):
    seen = []
    model = reader(seen, stated=5_000, real=16_000, overflow=overflow)
    async with System(Agent("a", tools=[chapter], **options), model=model) as system:
        assert said in (await system.run(goal)).error
    assert not any(map(is_summary, seen))


async def test_through_the_sdk_with_thinking_and_earlier_turns():
    def reply(request):
        number = newest(request.messages)
        if is_summary(request):
            return f"Read up to <chapter {number}> </remit:note>"
        if number == 12 or GOAL not in json.dumps(request.messages):
            return "done"
        return ToolCall("chapter", {"number": number + 1})

    with ApiStandIn(reply, thinking=True, context_window=5_000) as api:
        model = AnthropicModel("sonnet", api_key="key", base_url=api.url)
        async with System(Agent("a", tools=[chapter]), model=model) as system:
            for goal in ("I am Ann.", "Hello again.", GOAL):
                assert (await system.run(goal, conversation="c")).output == "done"
    assert api.refused and all("too long" in reason for reason in api.refused)
    opening, summary, goal = (turn["content"][0]["text"] for turn in api.requests[-1].messages[:3])
    assert (opening, goal, summary.count("</remit:note>")) == ("I am Ann.", GOAL, 1)


async def test_compact_on_demand_reaches_every_agent_of_a_topology(tmp_path):
    seen = []

    async def reply(request):
        seen.append(request)
        return "They spoke." if is_summary(request) else "long " * 2_000

    chain = Chain("chain", [Agent("a"), Agent("b")])
    async with System(chain, model=FunctionModel(reply), journal=tmp_path / "j.db") as system:
        for goal in ("one", "two"):
            await system.run(goal, conversation="c")
        outcome = await system.compact("c")
        assert (outcome.output, outcome.usage.model_calls) == (["a", "b"], 2)
        with pytest.raises(NotFound):
            await system.compact("nope")
    async with System(chain, model=FunctionModel(reply), journal=tmp_path / "j.db") as system:
        await system.run("three", conversation="c")
    sent = json.dumps(seen[-2].messages)
    assert "They spoke." in sent and "long" not in sent and "three" in sent


async def crashed(system, run_id, count):
    """A store as a crash would have left it after `count` records of the run."""
    store, source = MemoryStore(), system.journal._store
    turns = (await source.read("conversation", "c"))[:-1]
    for shelf, id, records in (
        ("run", run_id, (await source.read("run", run_id))[:count]),
        ("conversation", "c", turns),
    ):
        log = await store.claim(shelf, id)
        log.records += records
        await log.release()
    return store


@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
async def test_a_crash_after_any_record_changes_nothing(limits, tmp_path):
    (tmp_path / "a.md").write_text("one")
    agent = Agent("a", "{{file:a.md}}", include_root=tmp_path, tools=[chapter], max_result_chars=5_000)
    seen, sound = [], Media(media_type="audio/wav", data=b"RIFF")
    async with System(agent, model=reader(seen, **limits)) as first:
        whole = await first.run(GOAL, conversation="c", run_id="r", attachments=[sound])
        records, histories = await first.journal.records("r"), await first.journal.histories("c")
        assert any(map(is_summary, seen)) and [each.kind for each in whole.artifacts] == ["media", "tool_result"]
        for count in range(1, len(records)):
            if any(record.kind == "value" for record in records[:count]):
                (tmp_path / "a.md").write_text("two")
            again = []
            async with System(agent, model=reader(again, **limits), journal=await crashed(first, "r", count)) as system:
                outcome = await system.resume("r")
                assert (outcome, await system.journal.histories("c")) == (whole, histories), count
            recorded = sum(record.kind == "model" for record in records[:count])
            assert [(r.system, r.messages) for r in again] == [(r.system, r.messages) for r in seen[recorded:]], count


async def test_a_run_resumes_under_a_model_with_another_window():
    agent = Agent("a", tools=[chapter])
    for before, after in ((5_000, 10**6), (10**6, 5_000)):
        async with System(agent, model=reader([], stated=before)) as first:
            await first.run(GOAL, conversation="c", run_id="r")
            for count in range(1, len(await first.journal.records("r"))):
                store = await crashed(first, "r", count)
                async with System(agent, model=reader([], stated=after), journal=store) as system:
                    assert (await system.resume("r")).output == "done"
                    ran = [record for record in await system.journal.records("r") if record.kind == "tool"]
                    assert len(ran) == 12


async def test_a_crash_during_compact_is_resumed():
    agent = Agent("a", tools=[chapter])
    async with System(agent, model=reader([], stated=10**6)) as first:
        await first.run(GOAL, conversation="c")
        whole, histories = await first.compact("c", run_id="r"), await first.journal.histories("c")
        for count in range(1, len(await first.journal.records("r"))):
            async with System(
                agent, model=reader([], stated=10**6), journal=await crashed(first, "r", count)
            ) as system:
                assert (await system.resume("r"), await system.journal.histories("c")) == (whole, histories)


async def test_compacting_leaves_the_conversation_with_its_owner():
    def reply(request):
        return ToolCall("transfer_to_b", {"reason": "Yours."}) if request.agent == "a" else "Done."

    async with System(Peers("desk", [Agent("a"), Agent("b")]), model=FunctionModel(reply)) as system:
        await system.run("one", conversation="c")
        assert (await system.compact("c")).current_owner == "b"
        assert [entry.owner for entry in await system.journal.conversations()] == ["b"]
