"""Hooks stand round contracts, model calls and tool calls, and are told when a run parks and wakes."""

import pykka
import pytest

from remit import Agent, Blocked, Hook, Revise, ToolResult, Worker, tool
from remit.testing import ScriptedModel, ToolCall
from tests.policy.helpers import hook
from tests.replay.helpers import approve_all, calling, flow, in_memory, only_question


class Noting(Hook):
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    async def _around(self, seam, proceed):
        self.notes.append(f"{self.name}>{seam}")
        result = await proceed()
        self.notes.append(f"{self.name}<{seam}")
        return result

    async def around_contract(self, ctx, contract, proceed):
        return await self._around(contract.receiver, proceed)

    async def around_model(self, ctx, model, request, proceed):
        return await self._around("model", proceed)

    async def around_tool(self, ctx, call, proceed):
        return await self._around(call.name, proceed)

    def on_park(self, run_id):
        self.notes.append(f"{self.name} parks {run_id}")

    def on_wake(self, run_id):
        self.notes.append(f"{self.name} wakes {run_id}")


def clerk(paid, **options):
    async def pay() -> str:
        paid.append(4_900)
        return "paid"

    return Agent("clerk", tools=[tool(pay, **options)], model=calling("pay"))


@in_memory
async def test_the_first_hook_is_outermost_at_every_seam(site):
    notes = []
    system = await site.deploy(clerk([]), hooks=[Noting("a", notes), Hook(), Noting("b", notes)])
    assert (await system.run("go")).output == "paid"
    inner = [note for seam in ("model", "pay", "model") for note in f"a>{seam} b>{seam} b<{seam} a<{seam}".split()]
    assert notes == ["a>clerk", "b>clerk", *inner, "b<clerk", "a<clerk"]


async def test_a_wait_is_inside_the_hooks_and_a_replay_runs_only_those_of_unfinished_steps(site, warm_runs):
    notes = []
    system = await site.deploy(clerk([], approval=True), hooks=[Noting("a", notes)])
    question = only_question(await system.run("go", run_id="r"))
    assert notes == ["a>clerk", "a>model", "a<model", "a>pay", "a parks r"]
    notes.clear()
    await system.answer(question.id, approve=True)
    going_on = ["a wakes r"] if warm_runs else ["a>clerk", "a>pay"]
    assert notes == [*going_on, "a<pay", "a>model", "a<model", "a<clerk"]


class Rewriting(Hook):
    async def around_model(self, ctx, model, request, proceed):
        reply = await proceed()
        if reply.stop_reason == "tool_use":
            return reply
        return reply._replace(content=[{"type": "text", "text": f"model({reply.content[0]['text']})"}])

    async def around_tool(self, ctx, call, proceed):
        return ToolResult(f"tool({(await proceed()).text})")


async def test_what_a_model_or_tool_hook_gave_is_recorded_and_outlasts_the_hook(site):
    agent = clerk(paid := [])

    async def handler(ctx):
        said = await ctx.delegate(agent, "go")
        await ctx.ask("Go on?")
        return said

    waiting = await (await site.deploy(flow(handler, agent), hooks=[Rewriting()])).run("go")
    outcome = await approve_all(await site.deploy(flow(handler, agent)), waiting)
    assert (outcome.output, paid) == ("model(tool(paid))", [4_900])


@in_memory
@pytest.mark.parametrize(("seam", "gives"), [("around_contract", "cached"), ("around_tool", ToolResult("cached"))])
async def test_a_hook_may_answer_in_place_of_the_work(site, seam, gives):
    async def answer(*arguments):
        return gives

    system = await site.deploy(clerk(paid := [], approval=True), hooks=[type("Caching", (Hook,), {seam: answer})()])
    assert ((await system.run("go")).output, paid) == ("cached", [])


@in_memory
@pytest.mark.parametrize("seam", ["around_contract", "around_model", "around_tool"])
async def test_a_hook_that_raises_fails_the_contract(site, seam):
    async def fail(*arguments):
        raise RuntimeError("the guard is down")

    system = await site.deploy(clerk(paid := []), hooks=[type("Failing", (Hook,), {seam: fail})()])
    outcome = await system.run("go")
    assert (outcome.status, paid) == ("failed", []) and "the guard is down" in outcome.error


@pytest.mark.parametrize("seam", ["on_park", "on_wake"])
async def test_a_run_can_be_cancelled_whatever_its_hook_raises(site, seam):
    def fail(self, run_id):
        raise RuntimeError("the audit log is down")

    system = await site.deploy(clerk([], approval=True), hooks=[type("Failing", (Hook,), {seam: fail})()])
    try:
        await system.run("go", run_id="r")
    except RuntimeError:
        assert seam == "on_park"
    assert (await system.cancel("r")).status in ("cancelled", "failed")


class Confirming(Hook):
    async def before_tool(self, ctx, call):
        answer = await ctx.ask(f"Allow {call.name}?", kind="approval")
        return None if answer.approve else ToolResult("denied", True)


@pytest.mark.parametrize("approve", [False, True])
async def test_a_tool_hook_can_ask_and_its_run_replays(site, warm_runs, approve):
    agent = clerk(paid := [])

    async def handler(ctx):
        said = await ctx.delegate(agent, "go")
        await ctx.ask("Go on?")
        return said

    system = await site.deploy(flow(handler, agent), hooks=[Confirming()])
    waiting = await system.answer(only_question(await system.run("go"), "approval").id, approve=approve)
    outcome = await approve_all(system, waiting)
    assert (outcome.output, paid) == (("paid", [4_900]) if approve else ("denied", []))


@pytest.mark.parametrize("refusal", [Blocked, Revise])
@pytest.mark.parametrize("has_run", [False, True])
async def test_a_refusal_by_around_tool_is_an_error_result(site, refusal, has_run):
    async def around_tool(ctx, call, proceed):
        if has_run:
            await proceed()
        raise refusal("Not today.")

    model = ScriptedModel(clerk=[ToolCall("pay"), ToolCall("pay"), "Done."])
    agent = Agent("clerk", tools=clerk(paid := []).tools, model=model)
    outcome = await (await site.deploy(agent, hooks=[hook(around_tool=around_tool)])).run("go")
    [result] = model.requests[1].messages[-1]["content"]
    assert result["is_error"] and result["content"].startswith("Not today.")
    assert (outcome.status, paid) == (("waiting", [4_900]) if has_run else ("completed", []))


@in_memory
async def test_every_contract_is_told_to_its_actors_ref(site, monkeypatch):
    told, tell = [], pykka.ActorRef.tell

    def noting(ref, message):
        told.append(ref)
        tell(ref, message)

    worker = Worker("worker", lambda contract: contract.goal)
    system = await site.deploy(flow(lambda ctx: ctx.gather(ctx.delegate(worker, goal) for goal in "ab"), worker))
    monkeypatch.setattr(pykka.ActorRef, "tell", noting)
    assert (await system.run("go")).output == ["a", "b"]
    assert told == [system.ref(name) for name in ("job", "worker", "worker")]
