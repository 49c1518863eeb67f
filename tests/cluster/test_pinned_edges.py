"""Payloads and conditions where a peer is pinned to a pool."""

import pytest
from pydantic import BaseModel, field_validator

from remit import Agent, Handoff, Worker
from remit.testing import ScriptedModel, ToolCall
from remit.topologies import Edge, Peers


class Build(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        assert number % 2 == 0, "only even builds ship"
        return number


def ship(payload, target="closer"):
    return ToolCall(f"transfer_to_{target}", {"reason": "Ready.", "input": payload})


async def test_a_payload_reaches_a_pinned_peer(node):
    ops = Worker("ops", lambda contract: [contract.goal, contract.input], pool="deploy")
    triage = Worker("triage", lambda contract: Handoff("ops", input={"number": 2}))
    desk = Peers("desk", [triage, ops], allowed_handoffs={"triage": {"ops": Edge(input=Build)}})
    await node(desk, work=True)
    await node(desk, pools="deploy")
    outcome = await (await node(desk)).run("Ship it.")
    assert (outcome.output, outcome.handoffs[0].input) == (["Ship it.", Build(number=2)], Build(number=2))


@pytest.mark.parametrize("knows_group", [True, False])
async def test_a_pinned_agent_is_held_to_its_edges(node, knows_group):
    ops, closer = Agent("ops", pool="deploy"), Worker("closer", lambda contract: contract.input)
    edges = {"closer": Edge(input=Build, when=lambda ctx: True), "boss": Edge(when=lambda ctx: ctx.deps != "general")}
    desk = Peers("desk", [ops, closer, Worker("boss", str)], allowed_handoffs={"ops": edges})
    bad = {"number": 3 if knows_group else "three"}
    with ScriptedModel(ops=[ship(None, "boss"), ship(bad), ship({"number": 4})]) as model:
        await node(desk, system={"model": model, "deps": lambda _: "general"}, work=True)
        await node(desk if knows_group else ops, system={"model": model}, pools="deploy")
        outcome = await (await node(desk)).run("Ship it.")
    assert outcome.output == outcome.handoffs[0].input == Build(number=4)
    first, second, third = model.requests
    assert [spec["name"] for spec in first.tools] == ["transfer_to_closer"]
    assert "not open now" in second.last_text and "not a valid Build" in third.last_text
