"""Edges with a payload or a condition, and the names of the transfer tools."""

from datetime import date
from types import SimpleNamespace
from typing import Literal
from uuid import uuid4

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field

from remit import Agent, Context, DefinitionError, Handoff, Hook, System, Worker, graph, tool, workflow
from remit.testing import ScriptedModel, ToolCall
from remit.topologies import Chain, Edge, Peers
from tests.core.helpers import assert_valid, results, transfer

warm_and_cold = pytest.mark.parametrize("options", [{}, {"max_warm_runs": 0}], ids=["warm", "cold"])


class Item(BaseModel):
    model_config = ConfigDict(strict=True)

    bought: date


class Claim(BaseModel):
    cents: int = Field(gt=0)
    items: list[Item] = []


class Ticket(BaseModel):
    id: str = Field(default_factory=lambda: uuid4().hex)


def claim(payload):
    return ToolCall("transfer_to_b", {"reason": "Money.", "input": payload})


def desk(edge, a=None, b=None, **options):
    b = b or Worker("b", lambda contract: [contract.goal, contract.input])
    return Peers("desk", [a or Agent("a"), b], allowed_handoffs={"a": {"b": edge}}, **options)


def sender(payload=None):
    return Worker("a", lambda contract: Handoff("b", input=payload))


def offered(request):
    return [spec["name"] for spec in request.tools]


@workflow(name="b")
async def asker(ctx, contract):
    await ctx.ask("Go on?", kind="approval")
    return contract.input


@tool(approval=True)
def wait() -> str:
    return "Waited."


async def approved(system, outcome):
    while outcome.status == "waiting":
        outcome = await system.answer(outcome.waiting[0].id, approve=True)
    return outcome


@warm_and_cold
async def test_a_model_may_put_a_bad_payload_right(options):
    good = {"cents": 5, "items": [{"bought": "2026-01-02"}]}
    wanted = Claim(cents=5, items=[Item(bought=date(2026, 1, 2))])
    with ScriptedModel(a=[transfer("b"), claim({"cents": -1}), claim(good)]) as model:
        async with System(desk(Edge("Money back.", input=Claim), b=asker), model=model, **options) as system:
            run = system.start("Refund me.")
            moves = [event.transfer async for event in run.events() if event.kind == "owner_changed"]
            outcome = await approved(system, await run)
    assert outcome.output == outcome.handoffs[0].input == moves[-1].input == wanted
    first, second, third = model.requests
    assert "Money back." in first.tools[0]["description"]
    schema = Draft202012Validator(first.tools[0]["input_schema"])
    assert schema.is_valid(claim(good).arguments) and not schema.is_valid(claim({"cents": 1, "items": [{}]}).arguments)
    assert "`input` is missing" in second.last_text and "cents: Input should be greater than 0" in third.last_text
    assert results(third)[0]["is_error"]


async def test_a_payload_is_the_same_in_another_system(tmp_path):
    place = {"model": ScriptedModel(a=[claim({})]), "journal": tmp_path / "j.db"}
    async with System(desk(Edge(input=Ticket), b=asker), **place) as system:
        waiting = await system.run("go")
    async with System(desk(Edge(input=Ticket), b=asker), **place) as system:
        outcome = await approved(system, waiting)
    assert outcome.output == outcome.handoffs[0].input == waiting.handoffs[0].input


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (str, "12", 12),
        (int, 0, "many"),
        (bool, False, None),
        (list[int], [], {}),
        (Literal["x", "y"], "x", "z"),
        ({"type": "object", "required": ["n"]}, {"n": 1}, {}),
    ],
)
async def test_any_type_can_be_a_payload(kind, good, bad):
    async with System(desk(Edge(input=kind)), model=ScriptedModel(a=[claim(bad), claim(good)])) as system:
        assert (await system.run("go")).output == ["go", good]
    async with System(desk(Edge(input=kind), sender(good))) as system:
        assert (await system.run("go")).output == ["go", good]
    async with System(desk(Edge(input=kind), sender(bad))) as system:
        outcome = await system.run("go")
    assert (outcome.status, outcome.handoffs) == ("failed", ()) and "input that 'a' hands to 'b'" in outcome.error


async def test_a_plain_edge_takes_no_payload():
    async with System(desk("Why.", sender(1))) as system:
        assert "Edge(input=...)" in (await system.run("go")).error


@pytest.mark.parametrize("context", ["goal", "conversation", lambda notes: []])
@pytest.mark.parametrize("wrap", [None, Peers, Chain])
async def test_an_agent_reads_the_payload_as_the_senders_words(context, wrap):
    b = wrap("b", [Agent("inner")]) if wrap else Agent("b")
    model = ScriptedModel(b=["Done."], inner=["Done."])
    async with System(desk(Edge(input=Claim), sender({"cents": 7}), b, context=context), model=model) as system:
        assert (await system.run("Refund me.")).ok
    text = model.requests[0].last_text
    assert text.count('from="a">\nInput for b: {"cents":7') == 1 and "Refund me." in text


async def test_a_payload_is_for_one_owner_who_cannot_change_the_record():
    def spend(contract):
        contract.input.cents = 1
        return Handoff("c")

    inner = Peers("b", [Worker("x", spend), Worker("c", lambda contract: [contract.goal, contract.input])])
    async with System(desk(Edge(input=Claim), sender(Claim(cents=7)), inner)) as system:
        outcome = await system.run("go")
    assert (outcome.output, [move.input for move in outcome.handoffs]) == (["go", None], [Claim(cents=7), None])


async def test_what_a_hook_makes_of_a_payload_is_checked():
    class Swap(Hook):
        def before_handoff(self, ctx, handoff):
            return Handoff("b", input={"cents": handoff.input.cents - 5})

    model = ScriptedModel(a=[claim({"cents": 7}), claim({"cents": 5})])
    async with System(desk(Edge(input=Claim)), model=model, hooks=[Swap()]) as system:
        assert (await system.run("go")).output == ["go", Claim(cents=2)]
        assert "not a valid Claim" in (await system.run("go")).error


async def test_one_agent_is_offered_each_groups_own_payload():
    a, b, model = Agent("a"), Agent("b"), ScriptedModel(a=["1", "2", "3"])
    edges = [Edge("Why.", input=int), Edge("Why.", input=str), "Why."]
    groups = [Peers(f"g{n}", [a, b], allowed_handoffs={"a": {"b": edge}}) for n, edge in enumerate(edges)]
    async with System(Chain("all", groups), model=model) as system:
        await system.run("go")
    inputs = [request.tools[0]["input_schema"]["properties"].get("input") for request in model.requests]
    assert inputs == [{"type": "integer"}, {"type": "string"}, None]


@warm_and_cold
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_owners_tool_opens_an_edge_in_the_same_turn(options, is_async):
    shop, asked = SimpleNamespace(verified=False), []

    def verify(ctx: Context) -> str:
        ctx.deps.verified = True
        return "Verified."

    def when(ctx):
        asked.append(ctx.deps.verified)
        return ctx.deps.verified

    async def when_async(ctx):
        return when(ctx)

    peers = desk(Edge(when=when_async if is_async else when), Agent("a", tools=[verify]), asker)
    with ScriptedModel(a=[transfer("b"), ToolCall("verify"), transfer("b")]) as model:
        async with System(peers, model=model, deps=lambda _: shop, **options) as system:
            waiting = await system.run("go")
            shop.verified = False
            outcome = await approved(system, waiting)
    assert [offered(request) for request in model.requests] == [["verify"], ["verify"], ["verify", "transfer_to_b"]]
    assert "not open now" in model.requests[1].last_text and outcome.final_owner == "b"
    assert asked == [False, False, False, True, True]
    for request in model.requests:
        assert_valid(request)


async def test_an_edge_that_closes_after_it_was_offered_is_refused():
    locks = []

    def lock() -> str:
        locks.append(1)
        return "Locked."

    model = ScriptedModel(a=[[ToolCall("lock"), transfer("b")], "Myself, then."])
    async with System(desk(Edge(when=lambda ctx: not locks), Agent("a", tools=[lock])), model=model) as system:
        assert (await system.run("go")).final_owner == "a"
    assert [offered(request) for request in model.requests] == [["lock", "transfer_to_b"], ["lock"]]


@warm_and_cold
async def test_the_supervisor_holds_code_to_a_condition(options):
    answers = [False, True]
    async with System(desk(Edge(when=lambda ctx: answers.pop(0)), sender(), asker), **options) as system:
        refused = await system.run("go")
        assert (refused.status, refused.current_owner) == ("failed", "a") and "does not hold" in refused.error
        assert (await approved(system, await system.run("go"))).final_owner == "b"


@pytest.mark.parametrize("a", [Agent("a"), sender()])
async def test_a_condition_that_raises_fails_the_run(a):
    async with System(desk(Edge(when=lambda ctx: 1 / 0), a), model=ScriptedModel()) as system:
        outcome = await system.run("go")
    assert "handoff to 'b' failed" in outcome.error and "division by zero" in outcome.error


CLOSED = Edge(when=lambda ctx: False)


@pytest.mark.parametrize(
    ("before", "after", "script", "owner"),
    [
        ("", CLOSED, [transfer("b")], "b"),
        ("", Edge(input=Claim), [transfer("b")], "b"),
        (Edge(input=Claim), "", [claim({"cents": 1})], "b"),
        ("", CLOSED, [ToolCall("wait"), transfer("b"), "Myself."], "a"),
        (CLOSED, "", [transfer("b"), ToolCall("wait"), "Myself."], "a"),
        (Edge(input=Claim), "", [transfer("b"), ToolCall("wait"), "Myself."], "a"),
    ],
)
async def test_a_changed_edge_binds_only_what_is_not_recorded(tmp_path, before, after, script, owner):
    a = Agent("a", tools=[wait])
    with ScriptedModel(a=script) as model:
        async with System(desk(before, a, asker), model=model, journal=tmp_path / "j.db") as system:
            waiting = await system.run("go")
        async with System(desk(after, a, asker), model=model, journal=tmp_path / "j.db") as system:
            assert (await approved(system, waiting)).final_owner == owner


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: desk(lambda ctx: False), r"\['a'\]\['b'\] must be a reason as text.*Edge\(reason, when="),
        (lambda: desk(Claim), "must be a reason as text"),
        (lambda: desk(False), "must be a reason as text"),
        (lambda: desk({"reason": "Why."}), "must be a reason as text"),
        (lambda: Edge(lambda ctx: True), "reason must be text.*when="),
        (lambda: Edge(when=True), "when must be a function"),
        (lambda: Edge(when=lambda: True), "function of one argument"),
        (lambda: Edge(input=SimpleNamespace), "input must be a type"),
        (lambda: Edge(input=3), "input must be a type"),
        (lambda: Edge(input={"type": "thing"}), "input must be a type"),
    ],
)
def test_a_bad_edge_is_refused(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()


def test_a_diagram_shows_the_terms_of_an_edge():
    assert "Money. (with Claim, on a condition)" in graph(desk(Edge("Money.", input=Claim, when=bool)))


def named(name):
    return tool(lambda: "moved", name=name)


def test_a_tool_may_not_have_the_name_of_its_agents_handoff():
    with pytest.raises(DefinitionError, match=r"'a' has a tool 'transfer_to_b'.*tool\(name=\)"):
        desk("", Agent("a", tools=[named("transfer_to_b")]))


@pytest.mark.parametrize("name", ["transfer_to_savings", "transfer_to_c"])
async def test_any_other_name_with_the_prefix_is_an_ordinary_tool(name):
    peers = [Agent("a", tools=[named(name)]), Agent("b"), Agent("c")]
    model = ScriptedModel(a=[ToolCall(name), transfer("b")], b=["Done."])
    async with System(Peers("d", peers, allowed_handoffs={"a": ["b"]}, context="everything"), model=model) as system:
        assert (await system.run("go")).final_owner == "b"
    assert f"{name}({{}}) gave: moved" in model.requests[-1].last_text
