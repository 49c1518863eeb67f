"""What `before_model` does to a request holds for that one call, and binds the reply to it."""

from dataclasses import replace
from functools import partial

import pytest

from remit import Agent, System, ToolSearch
from remit.testing import ScriptedModel, ToolCall
from remit.topologies import Peers
from tests.policy.helpers import hook
from tests.replay.helpers import approve_all, on_sqlite


def paying(paid, **options):
    async def pay(cents: int):
        """Pay."""
        paid.append(cents)

    return Agent("a", tools=[pay], **options)


@pytest.mark.parametrize(
    "returning",
    [lambda request: None, lambda request: request.replace(system="Other."), partial(replace, max_tokens=100)],
)
async def test_changes_in_place_are_sent_and_reach_no_history_and_no_other_principal(returning):
    def before_model(ctx, request):
        returned = returning(request)
        request.tools[0]["description"] += f" For {ctx.principal}."
        for message in request.messages:
            message["content"][0]["text"] += "!"
        return returned

    seen = []
    hooks = [hook(before_model=before_model), hook(before_model=lambda ctx, request: seen.append(request.last_text))]
    model = ScriptedModel(a=["1", "2", "3"])
    async with System(paying([]), model=model, hooks=hooks) as system:
        for goal, principal in ("x", "acme"), ("y", "acme"), ("z", "bolt"):
            assert (await system.run(goal, principal=principal, conversation=principal)).ok
        assert "!" not in repr(await system.journal.histories("acme"))
    assert [each.tools[0]["description"] for each in model.requests] == ["Pay. For acme."] * 2 + ["Pay. For bolt."]
    assert [each["content"][0]["text"] for each in model.requests[1].messages] == ["x!", "1!", "y!"]
    assert seen == ["x!", "y!", "z!"]


async def test_a_message_may_be_given_as_text():
    policy = hook(before_model=lambda ctx, request: request.replace(messages=[{"role": "user", "content": "Hi."}]))
    async with System(Agent("a"), model=(model := ScriptedModel(a="Done.")), hooks=[policy]) as system:
        assert (await system.run("Go.")).ok
    assert model.requests[0].messages == [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}]


async def test_messages_that_a_filter_keeps_are_not_stored_again():
    policy = hook(before_model=lambda ctx, request: request.replace(messages=request.messages[-3:]))
    async with System(Agent("a"), model=ScriptedModel(a=["1", "2", "3"]), hooks=[policy]) as system:
        outcomes = [await system.run(goal, conversation="c") for goal in "xyz"]
        records = await system.journal.records(outcomes[-1].run_id)
    assert [each.pieces for each in records if each.kind == "changed"] == [[[2, 5]]]


@on_sqlite
@pytest.mark.parametrize("call", [ToolCall("pay", {"cents": 5}), ToolCall("transfer_to_b", {"reason": "Yours."})])
async def test_a_tool_that_was_taken_out_is_not_run_if_the_model_calls_it(site, warm_runs, call):
    async def after_model(ctx, reply):
        await ctx.ask("Go on?")

    paid, audited, model = [], [], ScriptedModel(a=[call, "Done."])
    policy = hook(
        before_model=lambda ctx, request: request.replace(tools=[]),
        after_model=after_model,
        after_tool=lambda ctx, call, result: audited.append(call.name),
    )
    system = await site.deploy(Peers("desk", [paying(paid), Agent("b")]), model=model, hooks=[policy])
    outcome = await approve_all(system, await system.run("Go."))
    assert (outcome.output, outcome.final_owner, paid) == ("Done.", "a", [])
    assert model.requests[1].last_text.startswith(f"You may not use the tool {call.name!r}.")
    assert audited == [call.name]


async def test_taking_out_the_search_takes_out_the_tools_that_it_would_find():
    paid, model = [], ScriptedModel(a=[ToolCall("pay", {"cents": 5}), "Done."])
    agent = Agent("a", tools=[*paying(paid).tools, ToolSearch()])
    policy = hook(before_model=lambda ctx, request: request.replace(tools=[]))
    async with System(agent, model=model, hooks=[policy]) as system:
        assert ((await system.run("Go.")).output, paid) == ("Done.", [])


@pytest.mark.parametrize(("barred", "cents"), [("pay", []), ("other", [7])])
async def test_a_tool_that_was_not_searched_for_does_not_get_past_a_filter(barred, cents):
    def before_model(ctx, request):
        if any(spec["name"] == barred for spec in request.tools):
            return request.replace(tools=[spec for spec in request.tools if spec["name"] != barred])

    replies = [ToolCall("pay", {"cents": 5}), ToolCall("search_for_tools", {"query": "pay"})]
    paid, model = [], ScriptedModel(a=[*replies, ToolCall("pay", {"cents": 7}), "Done."])
    agent = Agent("a", tools=[*paying(paid).tools, ToolSearch()])
    async with System(agent, model=model, hooks=[hook(before_model=before_model)]) as system:
        assert ((await system.run("Go.")).output, paid) == ("Done.", cents)
    assert "There is no tool 'pay'" in model.requests[1].last_text and "search_for_tools" in model.requests[1].last_text
