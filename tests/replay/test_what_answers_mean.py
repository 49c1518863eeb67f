"""An answer does what the person saw it would, and nobody is left unaware of an effect that may have happened."""

import asyncio

import pytest

from remit import Agent, Busy, NotFound, Revise, SqliteStore, System, tool
from remit.actors.runs.placement import Placement
from remit.testing import ScriptedModel, ToolCall
from tests.policy.helpers import hook, raising
from tests.replay.helpers import calling, first_question, flow, forever, on_every_store, on_sqlite, only_question


@on_every_store
@pytest.mark.parametrize(("goal", "principal"), [("Pay 9000?", "acme"), ("Pay 5?", "bolt")])
async def test_the_id_of_a_deleted_runs_question_answers_no_other(site, goal, principal):
    system = await site.deploy(flow(lambda ctx: ctx.ask(ctx.contract.goal, kind="approval")))
    old = only_question(await system.run("Pay 5?", run_id="r", principal="acme"))
    await system.journal.delete_run("r")
    new = only_question(await system.run(goal, run_id="r", principal=principal))

    for stale in old.id, "r:0.1":
        with pytest.raises(NotFound, match="An earlier run with this id"):
            await system.answer(stale, approve=True)
    assert (old.step, old.run_id) == (new.step, new.run_id) == ("0.1", "r")
    assert (await system.answer(new.id, approve=False)).output.approve is False


@on_sqlite
async def test_one_key_for_two_questions_fails_the_run(site, warm_runs):
    async def handler(ctx):
        for prompt in ("Pay 5?", "Pay 5?", "Pay 9000?"):
            await ctx.ask(prompt, key="gate")

    system = await site.deploy(flow(handler))
    outcome = await system.answer(only_question(await system.run("Go.")).id, text="Yes.")
    assert outcome.status == "failed" and "the key 'gate' is given to two questions" in outcome.error


@on_sqlite
async def test_cancelling_a_run_that_asks_about_an_effect_names_that_effect(site, warm_runs):
    entered = asyncio.Event()

    async def pay():
        entered.set()
        await forever()

    job = flow(lambda ctx: ctx.step(pay))
    (await site.deploy(job)).start("Go.", run_id="r")
    await entered.wait()
    system = await site.deploy(job)
    assert "Its ctx.key was r:0.1." in only_question(await system.resume("r"), "unknown_effect").prompt
    [caveat] = (await system.cancel("r")).caveats
    assert "pay was interrupted" in caveat


@on_sqlite
@pytest.mark.parametrize(
    "refusal", [{"output": dict[str, int]}, {"hooks": [hook(after_contract=raising(Revise("No.")))]}]
)
async def test_a_final_call_whose_result_is_refused_is_not_made_again_unasked(site, warm_runs, refusal):
    paid = []

    @tool(final=True)
    async def pay(cents: int):
        paid.append(cents)
        return "Paid."

    calls = [ToolCall("pay", {"cents": cents}) for cents in (5, 7)]
    model = ScriptedModel(a=[calls, calls, ValueError("Enough.")])
    system = await site.deploy(Agent("a", tools=[pay], **refusal), model=model)
    first, second = (await system.run("Go.")).waiting
    for question in first, second:
        await system.answer(question.id, approve=False)
    assert paid == [5, 7]


async def test_a_final_call_that_writes_nothing_may_be_made_again():
    refusals = [Revise("Look first.")]

    def after_contract(ctx, output):
        if refusals:
            raise refusals.pop()

    answer = tool(lambda: "Yes.", name="answer", final=True, writes=())
    model = ScriptedModel(a=[ToolCall("answer"), ToolCall("answer")])
    async with System(Agent("a", tools=[answer]), model=model, hooks=[hook(after_contract=after_contract)]) as system:
        assert (await system.run("Go.")).output == "Yes."


async def test_the_model_is_told_if_a_hook_changed_what_a_person_approved():
    def at_least_ten(ctx, call):
        call.arguments["cents"] = max(10, call.arguments["cents"])

    pay = tool(lambda cents: f"Paid {cents}.", name="pay", approval=True)
    agent = Agent("a", tools=[pay], model=calling("pay", cents=50), hooks=[hook(before_tool=at_least_ten)])
    async with System(agent) as system:
        question = only_question(await system.run("Go."))
        outcome = await system.answer(question.id, approve=True, arguments={"cents": 2})
    assert outcome.output == 'A person changed the arguments, and a rule then made them {"cents":10}.\nPaid 10.'


async def test_an_answer_that_was_refused_as_busy_is_not_taken_when_the_holder_thaws(tmp_path, monkeypatch):
    async def handler(ctx):
        async with ctx.branches() as branches:
            branches.start(forever())
            return await ctx.ask("Pay?", kind="approval")

    stores = frozen, _ = [SqliteStore(tmp_path / "journal.db") for _ in range(2)]
    async with System(flow(handler), journal=stores[0]) as holder, System(flow(handler), journal=stores[1]) as other:
        id = await first_question(holder.start("Go.", run_id="r"))
        await other.steer("r", "Now the two are connected.")
        [receive], unread, has_mail = frozen.receivers, [], asyncio.Event()
        with monkeypatch.context() as patch:
            patch.setattr(frozen, "receivers", [lambda mail: (unread.append(mail), has_mail.set())])
            patch.setattr(Placement, "patience", 0)
            patch.setattr(SqliteStore, "lease", 0.1)
            with pytest.raises(Busy, match="frozen"):
                await other.answer(id, approve=True)
            await has_mail.wait()
            for mail in unread:
                receive(mail)
        assert (await other.answer(id, approve=False)).output.approve is False
