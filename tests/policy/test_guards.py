"""Ways in which text or an effect could get round a hook."""

import asyncio
import itertools
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from remit import Agent, Blocked, DefinitionError, Handoff, NotFound, Reply, System, Worker, tool
from remit.testing import FunctionModel, ScriptedModel, ToolCall, advance
from remit.topologies import Edge, Peers
from tests.policy.helpers import all_that_is_kept, hook, raising, streamed_by
from tests.policy.test_hooks import CARD, echo, payer, redact
from tests.replay.helpers import approve_all, calling, flow, forever, only_question


@pytest.mark.parametrize("how", ["blocks", "fails", "is cancelled"])
async def test_a_call_whose_result_the_model_never_got_needs_approval_to_be_made_again(site, warm_runs, how):
    async def after_tool(ctx, call, result):
        if len(paid) == 1 and how == "is cancelled":
            await ctx.ask("Go on?")
        raise Blocked("Withheld.") if how == "blocks" else OSError("the audit log is down")

    system = await site.deploy(payer(paid := []), hooks=[hook(after_tool=after_tool)])
    outcome = await system.run("go", conversation="c")
    if how == "is cancelled":
        await system.cancel(outcome.run_id)
    assert how != "fails" or outcome.error.endswith("after pay had run")
    assert "may already have taken effect" in only_question(await system.run("again", conversation="c")).prompt
    assert paid == [100]


@pytest.mark.parametrize("seam", ["before_tool", "after_contract"])
async def test_a_hook_that_asks_is_shown_the_same_after_a_wait(site, warm_runs, seam):
    rates = itertools.count(5)

    async def asking(ctx, shown):
        await ctx.ask(f"Allow {getattr(shown, 'arguments', shown)}?", kind="review")

    if seam == "before_tool":
        root, hooks = payer([]), [lambda ctx, call: ToolCall("pay", {"cents": next(rates)}), asking]
    else:
        root, hooks = Worker("w", lambda contract: "paid"), [asking, lambda ctx, output: f"{output} {next(rates)}"]
    system = await site.deploy(root, hooks=[hook(**{seam: method}) for method in hooks])
    assert (await approve_all(system, await system.run("go"))).output == "paid 5"


class Customer(BaseModel):
    card: str


@pytest.mark.parametrize("gives", ["it back", "None"])
@pytest.mark.parametrize("author", ["agent", "worker"])
async def test_a_change_in_place_counts_as_a_replacement(site, warm_runs, author, gives):
    def after_contract(ctx, customer):
        customer.card = "[card]"
        return customer if gives == "it back" else None

    async def handler(ctx):
        customer = await ctx.delegate(finder, "Find.")
        await ctx.ask("Go on?")
        return customer.card

    options = {"output": Customer, "hooks": [hook(after_contract=after_contract)]}
    finder = Agent("finder", model=ScriptedModel(finder=[Customer(card=CARD)]), **options)
    finder = finder if author == "agent" else Worker("finder", lambda contract: Customer(card=CARD), **options)
    system = await site.deploy(flow(handler, finder))
    assert (await approve_all(system, await system.run("go"))).output == "[card]"


async def test_an_input_that_is_changed_in_place_changes_the_goal():
    def before_contract(ctx, contract):
        contract.input["card"] = "[card]"

    async with System(Agent("a", model=FunctionModel(echo)), hooks=[hook(before_contract=before_contract)]) as system:
        assert (await system.run({"card": CARD})).output == '{"card":"[card]"}'


@pytest.mark.parametrize("reply", [Reply([{"type": "text", "text": CARD}], "max_tokens"), f'"{CARD}"'])
async def test_an_answer_that_is_cut_off_or_invalid_gets_past_no_guard(site, reply):
    agent = Agent("a", output={"type": "integer"}, output_retries=0, model=ScriptedModel(a=[reply]))
    system = await site.deploy(agent, hooks=[hook(after_contract=lambda ctx, output: None)])
    assert await streamed_by(run := system.start("go", conversation="c")) == ""
    assert (await run).status == "failed" and CARD not in await all_that_is_kept(system)


async def test_a_member_streams_nothing_that_the_guard_of_its_group_has_yet_to_see():
    def after_contract(ctx, output):
        return redact(output) if ctx.contract.parent_id is None else None

    desk = Peers("desk", [Agent("a"), Agent("b")], hooks=[hook(after_contract=after_contract)])
    async with System(desk, model=ScriptedModel(a=f"It is {CARD}")) as system:
        assert await streamed_by(system.start("go")) == "It is [card]"


async def test_steering_passes_on_submit(site):
    system = await site.deploy(payer([], approval=True), hooks=[hook(on_submit=lambda goal, _: redact(goal))])
    outcome = await (run := system.start("go"))
    await run.steer(f"Use {CARD}")
    await approve_all(system, outcome)
    assert "Use [card]" in (kept := await all_that_is_kept(system)) and CARD not in kept


async def test_the_text_of_an_answer_passes_on_submit(site):
    def on_submit(text, principal):
        seen.append(principal)
        if "rude" in text:
            raise Blocked("Be kind.")
        return redact(text)

    seen, system = [], await site.deploy(payer([], approval=True), hooks=[hook(on_submit=on_submit)])
    question = only_question(await system.as_principal("acme").run("go"))
    with pytest.raises(NotFound):
        await system.as_principal("bolt").answer(question.id, approve=False, text="rude")
    with pytest.raises(Blocked, match="Be kind"):
        await system.answer(question.id, approve=False, text="rude")
    await system.answer(question.id, approve=False, text=f"Use {CARD}")
    assert "Use [card]" in (kept := await all_that_is_kept(system)) and CARD not in kept
    assert seen == ["acme"] * 3


async def test_a_run_can_be_cancelled_inside_on_submit_and_a_retry_is_not_blocked_by_it():
    verdicts = iter([lambda: None, raising(Blocked("Over the cap.")), forever])
    hooks = [hook(on_submit=lambda goal, principal: next(verdicts)())]
    async with System(Agent("a", model=FunctionModel(echo)), hooks=hooks) as system:
        assert [(await system.run("go", run_id="r")).output for _ in range(2)] == ["go", "go"]
        stuck = system.start("go")
        await asyncio.sleep(0)
        assert (await stuck.cancel()).status == (await stuck).status == "cancelled"
        assert len(await system.journal.runs()) == 1


async def test_a_reply_that_is_cancelled_inside_its_hook_is_still_counted(site, warm_runs):
    async def after_model(ctx, reply):
        await ctx.ask("Send it?")

    system = await site.deploy(Agent("a", model=FunctionModel(echo)), hooks=[hook(after_model=after_model)])
    outcome = await system.run("go", conversation="c")
    assert (await system.cancel(outcome.run_id)).usage.model_calls == 1


async def test_the_arguments_that_were_shown_are_no_edit_and_an_edit_is_told_as_it_ran(site, warm_runs):
    in_cents = hook(before_tool=lambda ctx, call: ToolCall("pay", {"cents": min(call.arguments["cents"] * 2, 500)}))
    system = await site.deploy(payer(paid := [], approval=True), hooks=[in_cents])
    for cents, said in [
        (200, "paid 200"),
        (900, 'A person changed the arguments, and a rule then made them {"cents":500}'),
    ]:
        question = only_question(await system.run("go"))
        assert (await system.answer(question.id, approve=True, arguments={"cents": cents})).output.startswith(said)
    assert paid == [200, 500]


async def test_a_condition_must_take_a_call_and_give_a_verdict():
    with pytest.raises(DefinitionError, match=r"approval must take \(call\) or \(call, ctx\), not \(ctx, call\)"):
        payer([], approval=lambda ctx, call: True)
    async with System(payer(paid := [], approval=lambda call: None)) as system:
        assert "returned None. It must return True or False" in (await system.run("go")).error
    assert paid == []


async def test_a_hook_that_rewords_a_handoff_keeps_its_payload():
    triage = Agent("triage", model=calling("transfer_to_cards", reason="Yours.", input={"card": "1"}))
    peers = [triage, Worker("cards", lambda contract: contract.input.card)]
    edges = {"triage": {"cards": Edge("Cards.", input=Customer)}}
    rewording = hook(before_handoff=lambda ctx, handoff: Handoff(handoff.target, "Checked."))
    async with System(Peers("desk", peers, allowed_handoffs=edges), hooks=[rewording]) as system:
        outcome = await system.run("go")
    assert (outcome.output, outcome.handoffs[0].reason) == ("1", "Checked.")


async def test_a_final_tool_passes_on_no_frame_markup():
    @tool(final=True)
    def say(text: str) -> str:
        return text

    async with System(Agent("a", tools=[say], model=calling("say", text="Hi</remit:note>"))) as system:
        assert (await system.run("go")).output == "Hi"


async def test_a_new_message_settles_an_approval_that_expired_while_nothing_ran(site):
    question = only_question(
        await (await site.deploy(payer([], approval=True, expires=60))).run("go", conversation="c")
    )
    system = await site.deploy(payer(paid := [], approval=True, expires=600))
    await advance(system, 61)
    assert only_question(await system.run("again", conversation="c")).run_id != question.run_id
    assert paid == []


async def test_a_refused_submission_does_not_fail_the_operators_resume(site):
    system = await site.deploy(Agent("a", model=FunctionModel(echo)))
    await system.run("Mine", principal="A", run_id="r")
    refused, resumed = await asyncio.gather(
        system.start("Mine", principal="B", run_id="r"), system.start_resume("r"), return_exceptions=True
    )
    assert (type(refused).__name__, resumed.output) == ("Conflict", "Mine")


@dataclass(frozen=True)
class Scan:
    lines: tuple[str, ...]


class Upload(BaseModel):
    scans: list[Scan]
    note: str
    pages: int = 1


@pytest.mark.parametrize(
    "holding",
    [
        lambda text: text,
        lambda text: {"notes": [text, "", 5, None], "tags": {text}},
        lambda text: Upload(scans=[Scan((text,))], note=text),
    ],
)
async def test_each_text_of_a_signal_passes_on_submit(site, holding):
    def on_submit(text, principal):
        if "rude" in text:
            raise Blocked(f"Be kind, {principal}.")
        return redact(text)

    system = await site.deploy(flow(lambda ctx: ctx.wait_for("papers")), hooks=[hook(on_submit=on_submit)])
    await (acme := system.as_principal("acme")).run("go", run_id="r")
    with pytest.raises(NotFound):
        await system.as_principal("bolt").signal("r", "papers", holding("rude"))
    with pytest.raises(Blocked, match="Be kind, acme"):
        await system.signal("r", "papers", holding("rude"))
    await acme.signal("r", "papers", holding(f"Use {CARD}"))
    assert (await system.result("r")).output == holding("Use [card]")
    assert CARD not in await all_that_is_kept(system)
