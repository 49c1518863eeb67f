"""A run and a conversation belong to the principal that began them."""

import asyncio

import pytest
from pydantic import BaseModel

from remit import Agent, Conflict, DefinitionError, NotFound, System, Worker, tool
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from tests.replay.helpers import on_every_store, on_sqlite, only_question


class Desk:
    def __init__(self):
        self.paid, self.gate, self.entered = [], asyncio.Event(), asyncio.Event()

        @tool(approval=True)
        async def refund(ctx) -> str:
            self.paid.append((ctx.principal, ctx.deps))
            return "refunded"

        self.agent = Agent("a", tools=[refund], model=FunctionModel(self._reply))

    async def _reply(self, request):
        if request.last_text == "slow":
            self.entered.set()
            await self.gate.wait()
        return ToolCall("refund") if request.last_text == "refund" else request.last_text


@on_every_store
@pytest.mark.parametrize("state", ["just sent", "live", "waiting", "ended"])
@pytest.mark.parametrize(("owner", "other"), [("A", "B"), ("A", None), (None, "B")])
async def test_another_principal_cannot_reach_a_run_by_its_ids(site, state, owner, other):
    desk = Desk()
    system = await site.deploy(desk.agent)
    goal = {"waiting": "refund", "ended": "secret"}.get(state, "slow")
    run = system.start(goal, principal=owner, run_id="r", conversation="c")
    if state != "just sent":
        await (desk.entered.wait() if state == "live" else run)

    for ids in ({"run_id": "r"}, {"conversation": "c"}, {"run_id": "r", "conversation": "c"}):
        intruder = system.start(goal, principal=other, if_busy="interrupt", **ids)
        for call in (intruder.cancel(), intruder.steer("Stop."), anext(intruder.events()), intruder):
            with pytest.raises(Conflict, match=r"is taken\. Choose another"):
                await call
    view = system.as_principal(other)
    for call in (
        view.resume("r"),
        view.cancel("r"),
        view.answer("r:0.2.a", approve=True),
        view.start_resume("r").steer("Stop."),
        view.start_resume("r").cancel(),
        anext(view.start_resume("r").events()),
    ):
        with pytest.raises(NotFound, match="no run has the id 'r'"):
            await call

    desk.gate.set()
    own = system.as_principal(owner)
    outcome = await own.resume("r")
    if state == "waiting":
        outcome = await own.answer(only_question(outcome).id, approve=True)
    assert (outcome.status, outcome.caveats, outcome.principal) == ("completed", (), owner)
    assert [entry.id for entry in await system.journal.runs()] == ["r"]


async def test_another_principal_cannot_swap_in_its_deps(site, warm_runs):
    system = await site.deploy((desk := Desk()).agent)
    question = only_question(await system.run("refund", principal="A", run_id="r", deps="A's bank"))
    with pytest.raises(Conflict):
        await system.run("refund", principal="B", run_id="r", deps="B's bank")
    with pytest.raises(NotFound):
        await system.as_principal("B").resume("r", deps="B's bank")
    await system.answer(question.id, approve=True)
    assert desk.paid == [("A", "A's bank")]


@on_every_store
@pytest.mark.parametrize("what", ["goal", "target", "conversation"])
async def test_a_known_id_joins_only_the_same_request(site, what):
    desk = Desk()
    system = await site.deploy(Agent("boss", agents=[desk.agent]))
    same = {"goal": "slow", "run_id": "r", "to": "a", "conversation": "c"}
    other = same | {"goal": {"goal": "Other"}, "target": {"to": "boss"}, "conversation": {"conversation": "d"}}[what]
    first = system.start(**same)
    for has_ended in (False, True):
        with pytest.raises(Conflict, match=f"taken by a run with another {what}"):
            await system.run(**other)
        joined = system.start(**same)
        desk.gate.set()
        assert (await joined).output == (await first).output == "slow", has_ended
    assert [entry.id for entry in await system.journal.conversations()] == ["c"]


def test_a_view_works_from_plain_code_and_runs_only_as_its_principal():
    with System(Worker("whose", lambda contract, ctx: ctx.principal)) as system:
        acme = system.as_principal("acme")
        assert acme.run_sync("go").output == acme.wait(acme.run("go", principal="acme")).output == "acme"
        with pytest.raises(DefinitionError, match="confined to 'acme'"):
            acme.start("go", principal="other")
        with pytest.raises(DefinitionError, match="principal must be"):
            system.as_principal(17)


class Summary(BaseModel):
    words: int


@on_sqlite
@pytest.mark.parametrize(("returns", "output"), [(Summary, Summary(words=3)), (dict[str, int], {"words": 3})])
async def test_a_run_asks_for_its_own_output_type_and_keeps_it_in_another_process(site, monkeypatch, returns, output):
    model = ScriptedModel(a=[ToolCall("refund"), "Three.", '{"words": 3}', "Plain."])
    agent = Desk().agent.replace(model=model)
    question = only_question(await (await site.deploy(agent)).run("go", returns=returns))
    monkeypatch.setattr("remit.actors.runs.returns._given_here", {})
    system = await site.deploy(agent)
    assert (await system.answer(question.id, approve=True)).output == output
    assert (await system.run("go")).output == "Plain."


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"goal": [{"role": "user", "content": "Hi"}]}, r"a list of messages.* history=\[...\]"),
        ({"history": [{"role": "system", "content": "Be kind."}]}, r"history\[0\] needs a role.*instruction"),
        ({"history": [{"role": "assistant", "content": "Hi"}]}, "begin with a message from the user"),
        ({"history": [{"role": "user", "content": " "}]}, "text as content"),
        ({"history": "Hi"}, "history must be a list"),
    ],
)
async def test_messages_in_the_wrong_place_or_shape_are_refused(given, problem):
    async with System(Agent("a"), model=ScriptedModel()) as system:
        with pytest.raises(DefinitionError, match=problem):
            await system.run(**{"goal": "Hello"} | given)
