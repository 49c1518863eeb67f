"""What the journal says that each model call was sent is what the model got."""

import copy
import json

import pytest

from remit import (
    Agent,
    Hook,
    Media,
    ModelError,
    NotFound,
    Revise,
    RunLog,
    System,
    ToolError,
    ToolResult,
    sent_request,
    tool,
)
from remit.actors.journal import records as r
from remit.testing import FunctionModel, Thinking, ToolCall
from remit.topologies import Chain, Peers
from tests.context.test_compaction import GOAL, LIMITS, chapter, reader
from tests.journal.desks import once_free, pay, say, secret

PICTURE = Media(media_type="image/png", data=b"picture")


def watching(model, seen):
    complete = model.complete

    async def watched(request):
        seen.append(copy.deepcopy((request.system, list(request.tools), request.messages)))
        return await complete(request)

    model.complete = watched
    return model


async def rebuilt(journal):
    """One for each try, in order. The log up to a try's end is what would have been read just then."""
    found = []
    for entry in reversed(await journal.runs()):
        records = await journal.records(entry.id)
        for end, record in enumerate(records, 1):
            if isinstance(record, r.ModelReplied | r.ModelFailed):
                found.append(await sent_request(journal, RunLog(records[:end]), record.step))
    return found


async def assert_exact(journal, seen):
    found = await rebuilt(journal)
    assert seen and [(each.system, each.tools, each.messages) for each in found] == seen
    assert not any(each.gap for each in found)


@tool
async def look(kind: str) -> ToolResult:
    """Look."""
    if kind == "error":
        raise ToolError("It is <remit:note> dark.")
    return {"long": ToolResult("x" * 3_000), "empty": ToolResult(""), "media": ToolResult("see", media=(PICTURE,))}[
        kind
    ]


async def worker(request):
    turn = sum(each["role"] == "assistant" for each in request.messages) % 7
    if request.agent == "front":
        return ToolCall("transfer_to_back", {"reason": "theirs"})
    return [
        [Thinking("hm"), " ", ToolCall("look", {"kind": "empty"}), ToolCall("look", {"kind": "error"})],
        ToolCall("nothing", {}),
        ToolCall("pay", {"note": "now"}),
        ToolCall("look", {"kind": "media"}),
        [ToolCall("transfer_to_nobody", {}), ToolCall("look", {"kind": "long"})],
        ToolCall("look", {"kind": "empty"}),
        "done",
    ][turn]


class Rewording(Hook):
    def before_model(self, ctx, request):
        messages = json.loads(json.dumps(request.messages).replace("dark", "dim"))
        aside = {"role": "user", "content": [{"type": "text", "text": f"{len(messages)} so far"}]}
        tools = [spec | {"description": "Reworded."} for spec in reversed(request.tools)]
        return request.replace(messages=[aside, *messages], system=f"{request.system}!", tools=tools)


class Adding(Hook):
    def before_model(self, ctx, request):
        return request.replace(
            messages=[*request.messages, {"role": "user", "content": [{"type": "text", "text": "!"}]}]
        )


class SendingBack(Hook):
    def after_model(self, ctx, reply):
        if reply.text == "done" and not ctx.state.get("was told"):
            ctx.state["was told"] = True
            raise Revise("Once more.")


def roots():
    back = Agent("back", lambda ctx: f"Run {ctx.run_id}.", tools=[look, pay], max_result_chars=1_000)
    return {
        "agent": back,
        "peers": Peers("desk", [Agent("front", "Greet."), back], allowed_handoffs={"front": ["back"]}),
        "chain": Chain("line", [back, Agent("other", tools=[look, pay])]),
    }


@pytest.mark.parametrize("hooks", [[], [Rewording()], [Adding()], [SendingBack()]], ids=lambda h: str(h)[:55])
@pytest.mark.parametrize("is_cold", [False, True])
@pytest.mark.parametrize("root", roots())
async def test_over_turns_tools_hooks_and_resumptions(tmp_path, root, is_cold, hooks):
    seen = []

    def opened():
        model = watching(FunctionModel(worker), seen)
        return System(roots()[root], model=model, hooks=hooks, journal=tmp_path / "j.db")

    async with opened() as system:
        for goal in ("One", "Two"):
            outcome = await system.run(goal, conversation="c")
            while outcome.waiting:
                await assert_exact(system.journal, seen)
                async with opened() as other:
                    outcome = await (other if is_cold else system).answer(outcome.waiting[0].id, approve=True)
            assert outcome.ok, outcome.error
        await assert_exact(system.journal, seen)


@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
async def test_after_compaction(limits):
    seen = []
    async with System(Agent("reader", tools=[chapter]), model=watching(reader([], **limits), seen)) as system:
        await system.run(GOAL, conversation="c")
        await system.compact("c")
        await system.run("And again.", conversation="c")
        assert any(system.startswith("You condense") for system, _, _ in seen)
        await assert_exact(system.journal, seen)


async def test_with_a_fallback_and_media_that_is_left_out():
    async def down(request):
        raise ModelError("down")

    seen, blind = [], FunctionModel(lambda request: "fine", name="blind")
    blind.accepts = lambda media_type: False
    agent = Agent("a", model=watching(FunctionModel(down), seen), fallback=[watching(blind, seen)])
    async with System(agent) as system:
        await system.run("See", attachments=[PICTURE])
        assert "left out" in str(seen[1]) and "left out" not in str(seen[0])
        await assert_exact(system.journal, seen)


async def test_with_media_that_the_provider_refuses():
    async def picky(request):
        if "base64" in str(request.messages):
            raise ModelError("bad image", bad_media=True)
        return "fine"

    seen = []
    async with System(Agent("a"), model=watching(FunctionModel(picky), seen)) as system:
        await system.run("See", attachments=[PICTURE])
        await assert_exact(system.journal, seen[-1:])


async def test_nothing_is_journaled_twice(tmp_path):
    async def reply(request):
        return ToolCall("pay", {"note": "a"}) if request.length < 6 else "done"

    def opened():
        return System(Agent("a", "Be brief.", tools=[pay]), model=FunctionModel(reply), journal=tmp_path / "j.db")

    async with opened() as system:
        outcome = await system.run("First message", conversation="c")
        outcome = await system.answer(outcome.waiting[0].id, approve=True)
    async with opened() as system:
        while outcome.waiting:
            outcome = await system.answer(outcome.waiting[0].id, approve=True)
        records = await system.journal.records(outcome.run_id)
        prompts = [each.prompt for each in records if isinstance(each, r.ModelCalled)]
        assert [each is True for each in prompts] == [False, True, False, True]
        assert str(prompts).count("Be brief.") == 1
        later = await system.run("Second", conversation="c")
        assert "First message" not in str(await system.journal.records(later.run_id))
        with pytest.raises(NotFound):
            await sent_request(system.journal, RunLog(records), "0.99")


async def test_other_wording_after_a_deploy_is_pointed_out(tmp_path):
    async def reply(request):
        return {1: ToolCall("look", {"kind": "long"}), 3: ToolCall("pay", {"note": "a"})}.get(request.length, "done")

    for limit in (1_000, 2_000):
        agent = Agent("a", tools=[look, pay], max_result_chars=limit)
        async with System(agent, model=FunctionModel(reply), journal=tmp_path / "j.db") as system:
            asked = await system.journal.questions()
            await (system.answer(asked[0].id, approve=True) if asked else system.run("Go"))
            found = await rebuilt(system.journal)
    assert ["resumed by code" in each.gap for each in found] == [False, False, True]


async def test_after_a_history_has_moved_with_its_actor(tmp_path):
    seen, clerk = [], Agent("clerk")
    for root in (clerk, Chain("line", [clerk]), Agent("aide", was="clerk")):
        model = watching(FunctionModel(lambda request: "Noted."), seen)
        async with System(root, model=model, journal=tmp_path / "j.db") as system:
            await system.run("Hello", conversation="c")
            await assert_exact(system.journal, seen)
    assert [len(messages) for _, _, messages in seen] == [1, 3, 5]


async def test_a_managed_servers_address_and_token_are_left_out():
    class Managed(Hook):
        def before_model(self, ctx, request):
            return request.replace(tools=[{"type": "mcp_toolset", "server": {"authorization_token": "secret"}}])

    async with System(Agent("a"), model=FunctionModel(lambda request: "Hi"), hooks=[Managed()]) as system:
        await system.run("Go")
        assert (await rebuilt(system.journal))[0].tools == [{"type": "mcp_toolset", "server": None}]


async def test_after_a_retry():
    async def flaky(request):
        if len(seen) == 3:
            raise ModelError("down")
        return ToolCall("look", {"kind": "empty"}) if request.length < 8 else "done"

    seen = []
    async with System(Agent("a", tools=[look]), model=watching(FunctionModel(flaky), seen)) as system:
        assert (await system.retry((await system.run("Go", conversation="c")).run_id)).ok
        await system.run("More", conversation="c")
        await assert_exact(system.journal, seen)


async def test_a_rewind_never_shows_other_turns_in_place_of_those_sent(desk):
    system = await desk.open()
    await say(system, "A", "B", "C")
    await once_free(system.journal.rewind, "c", turns=1)
    await say(system, "D", "E")
    assert [bool(each.gap) for each in await rebuilt(system.journal)] == [False, True, True, False, False]


@pytest.mark.parametrize("hooks", [[], [Rewording()]], ids=["plain", "hooked"])
async def test_a_deleted_turn_leaves_no_quote_in_later_prompts(desk, hooks):
    group = Peers("desk", [Agent("front", tools=[pay]), Agent("back")], allowed_handoffs={"front": ["back"]})
    system, text = await desk.open(group, hooks=hooks), secret()
    journal = system.journal
    _, gone, later = await say(system, "A", text, "to back")
    assert text in str(await journal.records(later.run_id))
    events, listed = await journal.events(later.run_id), await journal.runs(limit=1)
    await once_free(journal.delete_run, gone.run_id)
    assert text not in str(await journal.records(later.run_id)) and not desk.holds(text)
    assert (await journal.events(later.run_id), await journal.runs(limit=1)) == (events, listed)
    assert (await journal.usage()).model_calls == 3 and (await system.result(later.run_id)).ok
    await say(system, "B")
    assert ["erased" in each.gap for each in await rebuilt(journal)] == [False, True, True, False]
