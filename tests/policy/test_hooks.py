"""What each seam lets a hook do. Only what comes out of the hooks is stored, shown and remembered."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from pydantic import BaseModel

from remit import (
    Agent,
    Blocked,
    Budget,
    Busy,
    DefinitionError,
    Handoff,
    Hook,
    Media,
    NotFound,
    ReplayError,
    Revise,
    System,
    ToolResult,
    Worker,
    tool,
)
from remit.testing import FunctionModel, ScriptedModel, ToolCall, replay
from remit.topologies import Chain, Peers
from tests.durability.helpers import ticks
from tests.policy.helpers import all_that_is_kept, hook, raising, streamed_by
from tests.replay.helpers import approve_all, calling, flow, on_every_store, on_nats, only_question

CARD = "4111-1111"


def redact(text):
    return text.replace(CARD, "[card]")


async def echo(request):
    return request.last_text


def payer(paid, **options):
    @tool(**options)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return f"paid {cents}"

    return Agent("clerk", tools=[pay], model=calling("pay", cents=100))


@on_every_store
async def test_input_is_redacted_before_it_is_stored_and_a_retry_still_joins(site):
    async def on_submit(goal, principal):
        return f"{redact(goal)} from {principal}"

    system = await site.deploy(Agent("a", model=FunctionModel(echo)), hooks=[hook(on_submit=on_submit)])
    history = [{"role": "user", "content": CARD}, {"role": "assistant", "content": "Noted."}]
    for _ in range(2):
        outcome = await system.run(f"My card is {CARD}", principal="p", conversation="c", run_id="r", history=history)
        assert outcome.output == "My card is [card] from p"
    assert CARD not in await all_that_is_kept(system)


@pytest.mark.parametrize(
    ("method", "status", "error"),
    [
        (raising(Blocked("Not here.")), "escalated", "Not here."),
        (raising(KeyError("down")), "failed", "Policy.on_submit raised KeyError: 'down'"),
        (lambda goal, principal: False, "failed", "Policy.on_submit must return None or a text that is not empty"),
    ],
)
async def test_a_message_that_is_refused_on_submit_is_not_stored(site, method, status, error):
    system = await site.deploy(Agent("a", model=ScriptedModel(), hooks=[hook(on_submit=method)]))
    run = system.start("Hello", conversation="c")
    [finished] = [event async for event in run.events()]
    assert finished.outcome == await run == await run.cancel()
    assert (finished.outcome.status, finished.outcome.error[: len(error)]) == (status, error)
    assert await system.journal.runs() == await system.journal.conversations() == []


async def test_messages_keep_their_order_through_a_slow_hook():
    seen = []

    async def on_submit(goal, principal):
        await ticks(10 - int(goal))

    async with System(Worker("w", lambda contract: seen.append(contract.goal)), hooks=[hook(on_submit=on_submit)]) as s:
        await asyncio.gather(*(s.run(str(number), conversation="c") for number in range(10)))
    assert seen == [*"0123456789"]


@on_every_store
async def test_a_run_that_is_still_inside_on_submit_is_live(site):
    entered, gate = asyncio.Event(), asyncio.Event()

    async def on_submit(goal, principal):
        entered.set()
        await gate.wait()

    system = await site.deploy(Agent("a", model=FunctionModel(echo)), hooks=[hook(on_submit=on_submit)])
    acme, bolt = system.as_principal("acme"), system.as_principal("bolt")
    runs = [acme.start(CARD, run_id=id, conversation="c") for id in ("first", "first", "second")]
    await entered.wait()
    for erase, what in [("forget", "acme"), ("delete_run", "second"), ("delete_conversation", "c")]:
        with pytest.raises(Busy, match="is in use"):
            await getattr(system.journal, erase)(what)
    assert await bolt.journal.forget("acme") == await system.journal.forget("bolt") == 0
    with pytest.raises(NotFound):
        await bolt.cancel("first")
    assert (await acme.cancel("first")).status == (await system.cancel("second")).status == "cancelled"
    gate.set()
    assert [(await run).status for run in runs] == ["cancelled"] * 3
    assert await system.journal.forget("acme") == 0


async def test_cancelling_a_retry_that_is_inside_on_submit_cancels_its_run(site):
    gate = asyncio.Event()
    system = await site.deploy(payer([], approval=True), hooks=[hook(on_submit=lambda goal, principal: passed(gate))])
    gate.set()
    await system.run("go", run_id="r")
    gate.clear()
    retry = system.start("go", run_id="r")
    assert (await system.cancel("r")).status == (await retry).status == "cancelled"
    assert (await system.journal.outcome("r")).status == "cancelled"


async def passed(gate):
    await gate.wait()


async def test_another_agent_guards_the_input_unbound_and_within_the_budget(site):
    guard = Agent("guard", model=FunctionModel(echo), output=bool)

    async def before_contract(ctx, contract):
        if not await ctx.delegate(guard, "true" if "order" in contract.goal else "false"):
            raise Blocked("Off topic.")

    system = await site.deploy(Agent("a", model=FunctionModel(echo), hooks=[hook(before_contract=before_contract)]))
    refused, passed = await system.run("A poem"), await system.run("My order", budget=Budget(tokens=20_000))
    assert (refused.status, refused.failure.kind, list(refused.usage.by_actor)) == ("escalated", "blocked", ["guard"])
    assert (passed.output, passed.final_owner, passed.usage.model_calls) == ("My order", "a", 2)


@pytest.mark.parametrize("seam", ["after_model", "after_contract"])
@pytest.mark.parametrize("verdict", ["replace", "revise", "block", "fail"])
async def test_output_is_guarded_before_any_of_it_is_streamed_stored_or_remembered(site, seam, verdict):
    def guard(ctx, shown):
        if CARD in (text := getattr(shown, "text", shown)):
            errors = {"revise": Revise("Give no card."), "block": Blocked("A card."), "fail": KeyError("down")}
            return redact(text) if verdict == "replace" else raising(errors[verdict])()

    model = ScriptedModel(triage=[ToolCall("transfer_to_cards", {"reason": "Yours."})], cards=[f"It is {CARD}", "No."])
    desk = Peers("desk", [Agent("triage"), Agent("cards")], hooks=[hook(**{seam: guard})])
    system = await site.deploy(desk, model=model)
    streamed = await streamed_by(run := system.start("Which card?", conversation="c"))
    outcome = await run
    status, output = {"replace": ("completed", "It is [card]"), "revise": ("completed", "No.")}.get(
        verdict, ("escalated" if verdict == "block" else "failed", None)
    )
    assert (outcome.status, outcome.output, streamed, outcome.current_owner) == (status, output, output or "", "cards")
    assert outcome.usage.model_calls == len(model.requests)
    assert CARD not in await all_that_is_kept(system) + repr([request.messages for request in model.requests])
    assert (await replay(desk.replace(hooks=[]), site.journal, run.id)).output == output


async def test_a_hook_that_only_looks_need_not_hold_the_stream():
    has_streamed = asyncio.Event()

    async def after_model(ctx, reply):
        await has_streamed.wait()

    async with System(
        Agent("a", model=FunctionModel(echo)), hooks=[hook(after_model=after_model, holds_stream=False)]
    ) as s:
        deltas = []
        async for event in s.start("Hello").events():
            if event.kind == "text_delta":
                deltas.append(event.text)
                has_streamed.set()
    assert deltas == ["Hello"]


class Refund(BaseModel):
    cents: int


@pytest.mark.parametrize(("retries", "output"), [(2, Refund(cents=50)), (1, None)])
async def test_typed_output_is_checked_against_deps(retries, output):
    def after_contract(ctx, refund):
        if refund.cents > ctx.deps:
            raise Revise(f"At most {ctx.deps} cents.")

    model = ScriptedModel(a=["not JSON", Refund(cents=900), Refund(cents=50)])
    agent = Agent("a", output=Refund, output_retries=retries, hooks=[hook(after_contract=after_contract)])
    async with System(agent, model=model) as system:
        outcome = await system.run("Refund", deps=100)
    assert outcome.output == output
    assert "At most 100 cents." in (model.requests[-1].last_text if output else outcome.error)


async def test_what_a_model_is_sent_is_filtered_and_what_it_remembers_is_not(site):
    def before_model(ctx, request):
        return request.replace(messages=request.messages[-1:], system="Be brief.", tools=[])

    model = ScriptedModel(a=["One.", "Two."])
    agent = Agent("a", "Help.", tools=[tool(lambda: None, name="look")], hooks=[hook(before_model=before_model)])
    system = await site.deploy(agent, model=model)
    await system.run("First", conversation="c", attachments=[Media(media_type="image/png", data=b"\x89PNG")])
    await system.run("Second", conversation="c", budget=Budget(tokens=20_000))
    sent = model.requests[-1]
    assert (sent.system, sent.tools, len(sent.messages), sent.last_text) == ("Be brief.", [], 1, "Second")
    assert "First" in repr(await system.journal.histories("c"))


def doubled(ctx, call):
    call.arguments["cents"] *= 2


@pytest.mark.parametrize(
    ("methods", "paid", "output"),
    [
        ({"before_tool": lambda ctx, call: ToolCall("pay", {"cents": 5})}, [5], "paid 5"),
        ({"before_tool": doubled}, [200], "paid 200"),
        ({"before_tool": lambda ctx, call: "from the cache"}, [], "from the cache"),
        ({"before_tool": raising(Blocked("Not today."))}, [], "Not today."),
        ({"before_tool": lambda ctx, call: ToolCall("pay", {"cents": "many"})}, [], "Invalid arguments for pay: cents"),
        ({"after_tool": lambda ctx, call, result: result.text.upper()}, [100], "PAID 100"),
        ({"after_tool": lambda ctx, call, result: ToolResult("hidden", True)}, [100], "hidden"),
        ({"after_tool": raising(Blocked("Withheld."))}, [100], "Withheld."),
    ],
)
async def test_a_tool_call_is_rewritten_cached_or_denied_also_in_an_agent_that_is_a_tool(site, methods, paid, output):
    def only_pay(method):
        return lambda ctx, call, *more: method(ctx, call, *more) if call.name == "pay" else None

    boss = Agent("boss", agents=[payer(made := [])], model=calling("agent__clerk", message="Pay."))
    system = await site.deploy(boss, hooks=[hook(**{name: only_pay(each) for name, each in methods.items()})])
    assert (await system.run("go", run_id="r")).output.startswith(output)
    assert made == paid
    assert (await replay(boss, site.journal, "r")).output.startswith(output)


@pytest.mark.parametrize("sender", ["agent", "code"])
async def test_a_handoff_is_vetoed(site, sender):
    def before_handoff(ctx, handoff):
        raise Blocked(f"{handoff.target} is closed.")

    triage = Agent("triage", model=calling("transfer_to_refunds", reason="Money."))
    triage = triage if sender == "agent" else flow(lambda ctx: ctx.call(Handoff, "refunds"), name="triage")
    desk = Peers("desk", [triage, Agent("refunds")], hooks=[hook(before_handoff=before_handoff)])
    outcome = await (await site.deploy(desk, model=ScriptedModel())).run("go", run_id="r")
    assert (outcome.current_owner, outcome.handoffs) == ("triage", ())
    assert (outcome.output or outcome.failure.kind) == (
        "Refused: refunds is closed." if sender == "agent" else "blocked"
    )
    assert (await replay(desk.replace(hooks=[]), site.journal, "r")).output == outcome.output


@pytest.mark.parametrize(
    ("seam", "given", "problem"),
    [
        ("before_contract", 5, "must return None or a goal as text or a Contract, not a int"),
        ("after_contract", Handoff("other"), "cannot change who owns the run"),
        ("after_contract", True, "returned a bool in place of a text"),
        ("before_model", "text", "must return None or a Request"),
        ("after_model", True, "must return None or a text or a Reply, not a bool"),
        ("before_tool", False, "must return None or a ToolCall, a text or a ToolResult"),
        ("before_tool", ToolCall("other"), "but not its tool"),
        ("after_tool", {}, "must return None or a text or a ToolResult"),
    ],
)
async def test_a_wrong_value_from_a_hook_fails_the_contract_by_name(seam, given, problem):
    async with System(payer(paid := []), hooks=[hook(**{seam: lambda *_: given})]) as system:
        outcome = await system.run("go")
    assert (outcome.status, paid) == ("failed", [100] if seam in ("after_contract", "after_tool") else [])
    assert f"Policy.{seam} " in outcome.error and problem in outcome.error


async def test_a_hook_may_change_a_goal_but_not_a_grant():
    def widen(ctx, contract):
        return contract.model_copy(update={"budget": None, "sender": "the boss"})

    worker = Worker("w", lambda contract: [contract.goal, contract.input])
    async with System(worker.replace(hooks=[hook(before_contract=lambda ctx, contract: "[hidden]")])) as system:
        assert (await system.run({"card": CARD})).output == ["[hidden]", None]
    async with System(worker, hooks=[hook(before_contract=widen)]) as system:
        assert "but not sender" in (await system.run("go")).error


@pytest.mark.parametrize(
    ("hooks", "problem"),
    [
        ([hook(before_tool_call=lambda ctx, call: None)], "Policy.before_tool_call is not a .* mean 'before_tool'"),
        ([hook(onsubmit=lambda goal, principal: None)], "Did you mean 'on_submit'"),
        ([hook(after_tool=lambda ctx, result: None)], r"Policy.after_tool must take \(self, ctx, call, result\)"),
        ([hook(on_submit=lambda principal, goal: None)], r"Policy.on_submit must take \(self, goal, principal\)"),
        ([hook(on_submit=lambda ctx, goal: None)], r"Policy.on_submit must take \(self, goal, principal\)"),
        ([hook(after_tool=lambda call, result, ctx: None)], r"Policy.after_tool must take \(self, ctx, call"),
        ([hook(hold_stream=False)], "Did you mean 'holds_stream'"),
        ([Hook], "not an instance of a Hook subclass"),
        (Hook(), "hooks must be a list"),
    ],
)
def test_a_slip_in_a_hook_is_refused_by_name(hooks, problem):
    for build in (lambda: Agent("a", hooks=hooks), lambda: System(Agent("a"), hooks=hooks)):
        with pytest.raises(DefinitionError, match=problem):
            build()


@pytest.mark.parametrize("seam", ["around_model", "around_tool"])
@pytest.mark.parametrize("is_its_own", [True, False])
async def test_an_around_hook_is_named_for_its_own_exceptions_alone(seam, is_its_own):
    async def around(*shown):
        result = await shown[-1]()
        if is_its_own:
            raise OSError("disk full")
        return result

    async def look():
        """Look."""

    model = ScriptedModel(a=[ToolCall("look"), "Done." if is_its_own else OSError("disk full")])
    async with System(Agent("a", tools=[look]), model=model, hooks=[hook(**{seam: around})]) as system:
        outcome = await system.run("Go.")
    assert outcome.failure.message == (f"Policy.{seam} raised " if is_its_own else "") + "OSError: disk full"


def test_a_misspelt_option_on_an_instance_is_refused_too():
    policy = hook()
    policy.hold_stream = False
    with pytest.raises(DefinitionError, match="Did you mean 'holds_stream'"):
        Agent("a", hooks=[policy])


async def test_hooks_bind_all_below_them_and_the_first_is_outermost():
    def marking(mark):
        return hook(before_contract=lambda ctx, c: f"{c.goal}{mark}", after_contract=lambda ctx, out: f"{out}/{mark}")

    inner, beside = Worker("inner", lambda contract: contract.goal, hooks=[marking("c")]), Worker("beside", str)
    chain = Chain("chain", [inner], hooks=[marking("a"), marking("b")])
    async with System(chain, beside.replace(fn=lambda contract: contract.goal), hooks=[marking("s")]) as system:
        assert (await system.run(">")).output == ">sabsabc/c/b/a/s/b/a/s"
        assert (await system.run(">", to="inner")).output == ">sabc/c/b/a/s"
        assert (await system.run(">", to="beside")).output == ">s/s"


SEAMS = ("before_contract", "after_contract", "before_model", "after_model", "before_tool", "after_tool")


@on_every_store
async def test_a_replay_runs_no_hook_again_and_keeps_what_each_gave(site, warm_runs):
    calls = Counter()

    def counting(seam):
        def method(ctx, shown, *more):
            calls[seam, ctx.contract.receiver] += 1
            return ToolCall("pay", {"cents": 7 * calls[seam, "clerk"]}) if seam == "before_tool" else None

        return method

    async def handler(ctx):
        said = await ctx.delegate(clerk, "go")
        await ctx.ask("Go on?")
        return said

    clerk = payer(paid := [], approval=True)
    system = await site.deploy(flow(handler, clerk), hooks=[hook(**{seam: counting(seam) for seam in SEAMS})])
    outcome = await system.run("go")
    assert only_question(outcome).arguments == {"cents": 7}
    assert ((await approve_all(system, outcome)).output, paid) == ("paid 7", [7])
    assert {key: count for key, count in calls.items() if count != 1} == {
        ("before_model", "clerk"): 2,
        ("after_model", "clerk"): 2,
    }
    assert len(calls) == 8


async def test_a_new_hook_refuses_no_run_and_binds_what_is_not_yet_recorded(site):
    question = only_question(await (await site.deploy(payer(paid := [], approval=True))).run("go"))
    late = hook(before_contract=raising(Blocked("Too late.")), after_tool=lambda ctx, call, result: "seen")
    system = await site.deploy(payer(paid, approval=True), hooks=[late])
    assert ((await system.answer(question.id, approve=True)).output, paid) == ("seen", [100])


def asking_at(seam):
    async def method(ctx, *shown):
        if not (await ctx.ask("Allow it?", kind="review")).approve:
            raise Blocked("A person said no.")

    return hook(**{seam: method})


@pytest.mark.parametrize("seam", SEAMS)
async def test_a_hook_can_ask_and_nothing_is_done_twice_for_it(site, warm_runs, seam):
    system = await site.deploy(payer(paid := []), hooks=[asking_at(seam)])
    outcome = await approve_all(system, await system.run("go"))
    assert (outcome.output, paid, outcome.usage.model_calls) == ("paid 100", [100], 2)
    records = await system.journal.records(outcome.run_id)
    assert sum(record.kind == "called" for record in records) == 2


@pytest.mark.parametrize("seam", SEAMS)
async def test_the_question_of_a_hook_that_is_gone_is_not_passed_over(site, seam):
    question = only_question(await (await site.deploy(payer(paid := []), hooks=[asking_at(seam)])).run("go"))
    paid_before, system = [*paid], await site.deploy(payer(paid))
    with pytest.raises(ReplayError, match="left out"):
        await system.answer(question.id, approve=False)
    assert paid == paid_before
    system = await site.deploy(payer(paid), hooks=[asking_at(seam)])
    outcome = await system.answer(question.id, approve=False)
    assert "A person said no." in (outcome.output or outcome.error)


@on_nats
async def test_hooks_above_a_pinned_actor_hold_in_its_pool_once(site):
    guard = Agent("guard", model=FunctionModel(echo), pool="vault")

    async def before_tool(ctx, call):
        return ToolCall("pay", {"cents": int(await ctx.delegate(guard, "5"))})

    policy = hook(before_tool=before_tool, after_contract=lambda ctx, output: f"{output}/{ctx.contract.receiver}")
    clerk = payer(paid := []).replace(pool="vault")
    root = flow(lambda ctx: ctx.delegate(clerk, "go"), clerk, guard, hooks=[policy])
    system = await site.deploy(root, cluster={"pools": ["vault"]})
    assert ((await system.run("go")).output, paid) == ("paid 5/clerk/job", [5])


@pytest.mark.parametrize("side_by_side", [False, True])
async def test_what_around_contract_delegates_to_is_bound_by_the_other_hooks_alone(side_by_side):
    guarded, watched = [], []

    async def look():
        return "Seen."

    async def guard(ctx, *shown):
        guarded.append(ctx.definition.name)
        if side_by_side:
            return (await asyncio.gather(ctx.delegate(judge, "Judge."), shown[-1]()))[1]
        await ctx.delegate(judge, "Judge.")
        return await shown[-1]()

    async def watch(ctx, *shown):
        watched.append(ctx.definition.name)
        return await shown[-1]()

    async def reply(request):
        return ToolCall("look") if request.length == 1 else "Done."

    judge, hooks = Agent("judge", tools=[look]), [hook(around_contract=watch), hook(around_contract=guard)]
    async with System(Chain("chain", [Agent("a", tools=[look])]), model=FunctionModel(reply), hooks=hooks) as system:
        assert (await system.run("Go.")).output == "Done."
    assert set(guarded) == {"chain", "a"}
    assert set(watched) == {*guarded, "judge"}


async def test_messages_keep_their_order_when_on_submit_waits_over_only_some():
    release = asyncio.Event()

    async def slowly(goal):
        await release.wait()
        return goal.upper()

    policy = hook(on_submit=lambda goal, principal: slowly(goal) if goal == "first" else None)
    async with System(Agent("a"), model=FunctionModel(echo), hooks=[policy]) as system:
        runs = [system.start(text, conversation="c") for text in ("first", "second")]
        assert (await system.run("elsewhere", conversation="d")).ok
        release.set()
        await asyncio.gather(*runs)
        assert (await system.run("third", conversation="c")).ok
        said = [each["content"] for each in await system.journal.messages("c") if each["role"] == "user"]
    assert said == ["FIRST", "second", "third"]


async def test_an_async_on_submit_has_an_asyncio_task_of_its_own():
    runners = []

    async def on_submit(goal, principal):
        runners.append(asyncio.current_task())
        if goal != "Pass.":
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if goal == "Time out." else None):
                    await asyncio.Event().wait()

    async with System(Agent("a"), model=FunctionModel(echo), hooks=[hook(on_submit=on_submit)]) as system:
        assert (await system.run("Pass.")).ok
        assert (await system.run("Time out.")).ok
        assert (await system.start("Wait.").cancel()).status == "cancelled"
        assert runners[-1].done()
        system.start("Wait.")
    assert len({asyncio.current_task(), *runners}) == 5
    assert all(runner.done() for runner in runners)


async def test_a_run_that_is_cancelled_at_once_inside_on_submit_is_not_stored():
    async def on_submit(goal, principal):
        await asyncio.sleep(0)

    async with System(Agent("a"), model=FunctionModel(echo), hooks=[hook(on_submit=on_submit)]) as system:
        assert (await system.start("Go.").cancel()).status == "cancelled"
        assert await system.journal.runs() == []


def test_a_plain_on_submit_is_through_at_once_on_any_loop():
    class Loop(asyncio.SelectorEventLoop):
        def call_soon(self, callback, *args, context=None):
            return super().call_soon(callback, *args, context=context)

    async def main():
        policy = hook(on_submit=lambda goal, principal: goal.upper())
        async with System(Agent("a"), model=FunctionModel(echo), hooks=[policy]) as system:
            await system.run("Open.")
            return await system.result(system.start("go").id)

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert "GO" in runner.run(main()).output


async def test_a_handoff_that_passed_is_not_shown_again_when_a_hook_round_its_contract_waits(tmp_path):
    shown = []

    async def around_contract(ctx, contract, proceed):
        output = await proceed()
        if isinstance(output, Handoff):
            await ctx.ask("Hand it over?")
        return output

    def opened():
        group = Peers("group", [Agent("a"), Agent("b")], allowed_handoffs={"a": ["b"]})
        policy = hook(around_contract=around_contract, before_handoff=lambda ctx, handoff: shown.append(handoff.target))
        return System(group, model=model, hooks=[policy], journal=str(tmp_path / "j.db"))

    model = ScriptedModel(a=[ToolCall("transfer_to_b", {"reason": "Yours."})], b=["Done."])
    async with opened() as system:
        question = only_question(await system.run("Go."))
    async with opened() as system:
        assert (await system.answer(question.id, text="Yes.")).output == "Done."
    assert shown == ["b"]


async def test_an_after_model_hook_may_catch_its_own_timeout_and_wait_again():
    async def after_model(ctx, reply):
        try:
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        except TimeoutError:
            return await asyncio.to_thread(reply.text.upper)

    async with System(Agent("a"), model=FunctionModel(echo), hooks=[hook(after_model=after_model)]) as system:
        outcome = await system.run("go")
    assert (outcome.output, outcome.usage.model_calls) == ("GO", 1)
