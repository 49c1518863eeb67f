"""What `before_model` does to a request holds for that one call, and binds the reply to it."""

from dataclasses import replace
from functools import partial

import pytest

from remit import Agent, System, ToolResult, ToolSearch, tool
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
    assert model.requests[1].last_text == f"You may not use the tool {call.name!r}."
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
    assert "'pay' is not loaded" in model.requests[1].last_text and "search_for_tools" in model.requests[1].last_text


def _clear_tools(ctx, request):
    request.tools.clear()


def _empty_tools_and_return(ctx, request):
    request.tools[:] = []
    return request.replace(system="Other.")


@pytest.mark.parametrize("before_model", [_clear_tools, _empty_tools_and_return])
async def test_a_tool_that_is_taken_out_of_the_list_in_place_is_not_run(before_model):
    paid, model = [], ScriptedModel(a=[ToolCall("pay", {"cents": 5}), "Done."])
    async with System(paying(paid), model=model, hooks=[hook(before_model=before_model)]) as system:
        assert ((await system.run("Go.")).output, paid, [*model.requests[0].tools]) == ("Done.", [], [])


async def test_a_message_that_is_put_in_place_of_another_is_sent_once_and_not_remembered():
    def redact(ctx, request):
        request.messages[0] = {"role": "user", "content": "Redacted."}

    def remind(ctx, request):
        (messages := request.messages).append({"role": "user", "content": "Be brief."})
        return request.replace(messages=messages)

    model = ScriptedModel(a=["One."])
    async with System(Agent("a"), model=model, hooks=[hook(before_model=redact), hook(before_model=remind)]) as system:
        await system.run("Secret.", conversation="c")
        assert "Redacted" not in str(await system.journal.histories("c"))
    assert [turn["content"][0]["text"] for turn in model.requests[0].messages] == ["Redacted.", "Be brief."]


async def test_a_malformed_message_that_is_added_in_place_names_the_hook():
    policy = hook(before_model=lambda ctx, request: request.messages.append("Hi."))
    async with System(Agent("a"), model=ScriptedModel(), hooks=[policy]) as system:
        assert "Policy.before_model left a message" in (await system.run("Go.")).error


async def test_a_hidden_call_is_refused_under_another_id_and_no_refusal_names_a_hidden_tool():
    def after_model(ctx, reply):
        return reply._replace(content=[block | {"id": "x"} if "id" in block else block for block in reply.content])

    paid, model = [], ScriptedModel(a=[ToolCall("pay", {"cents": 5}), ToolCall("pya"), "Done."])
    policy = hook(before_model=_clear_tools, after_model=after_model)
    async with System(paying(paid), model=model, hooks=[policy]) as system:
        assert ((await system.run("Go.")).output, paid) == ("Done.", [])
    assert model.requests[2].last_text == "There is no tool 'pya'."


async def test_the_refusal_of_a_hidden_final_tool_is_no_answer():
    @tool(final=True)
    async def submit():
        """Submit."""

    policy = hook(before_model=_clear_tools, after_tool=lambda ctx, call, result: ToolResult(result.text))
    model = ScriptedModel(a=[ToolCall("submit"), "Done."])
    async with System(Agent("a", tools=[submit]), model=model, hooks=[policy]) as system:
        assert (await system.run("Go.")).output == "Done."


async def test_turns_that_a_hook_has_rebuilt_unchanged_are_not_stored_again():
    def window(ctx, request):
        return request.replace(messages=[dict(turn) for turn in request.messages[-3:]])

    model = ScriptedModel(a=["One.", "Two.", "Three."])
    async with System(Agent("a"), model=model, hooks=[hook(before_model=window)]) as system:
        outcomes = [await system.run(text, conversation="c") for text in ("1", "2", "3")]
        records = await system.journal.records(outcomes[-1].run_id)
    assert [record.pieces for record in records if hasattr(record, "pieces")] == [[[2, 5]]]
