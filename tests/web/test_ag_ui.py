"""AG-UI's own client checks the order of events. It accepts a stream that is cut short, so the last is checked here."""

import asyncio
import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import pytest

from remit import Agent, Hook, Reply, SqliteStore, System, workflow
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from remit.topologies import Peers
from tests.web import shop
from tests.web.clients import chat, events_in, run

PIXEL = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
MODULES = Path(__file__).parents[2] / ".node/node_modules"


@pytest.fixture
async def send(site):
    if not (MODULES / "@ag-ui/client").exists():
        (pytest.fail if os.environ.get("REMIT_REQUIRE_AG_UI") else pytest.skip)("@ag-ui/client is not installed")
    script, env = Path(__file__).with_name("ag_ui_client.cjs"), os.environ | {"NODE_PATH": str(MODULES)}
    node = await asyncio.create_subprocess_exec("node", script, env=env, stdin=-1, stdout=-1, limit=2**24)

    async def send(text=None, *, to="clerk", url=None, ends="RUN_FINISHED", **more):
        request = {"url": url or f"{site.url}/ag-ui?to={to}", "user": "dana", "thread": "t", "text": text} | more
        node.stdin.write(json.dumps(request).encode() + b"\n")
        seen = SimpleNamespace(**json.loads(await node.stdout.readline()))
        seen.said = [(each["role"], each.get("content")) for each in seen.messages if each["role"] != "reasoning"]
        seen.types = [each["type"] for each in seen.events]
        if ends:
            assert (seen.error, seen.warnings, seen.types[-1]) == (None, [], ends)
        return seen

    yield send
    node.kill()
    await node.wait()


def resolved(seen, payload):
    return [{"interruptId": each["id"], "status": "resolved", "payload": payload} for each in seen.interrupts]


def cancelled(seen):
    return [{"interruptId": each["id"], "status": "cancelled"} for each in seen.interrupts]


async def test_reasoning_a_tool_call_an_edited_approval_and_a_reload(send):
    await send("hi")
    asked = await send('refund {"cents": 5}')
    assert "MESSAGES_SNAPSHOT" not in asked.types
    assert [each["content"] for each in asked.messages if each["role"] == "reasoning"] == ["Let me see."]
    [call], [interrupt] = asked.messages[-1]["toolCalls"], asked.interrupts
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("approval", call["id"])
    assert json.loads(call["function"]["arguments"]) == {"cents": 5}
    reloaded = await send(tab=2)
    assert (reloaded.said, reloaded.interrupts) == (asked.said, asked.interrupts)

    assert "403" in (await send(resume=resolved(asked, {"approve": True}), user="ann", ends=None)).error
    assert "422" in (await send(resume=resolved(asked, {"aprove": True}), ends=None)).error
    done = await send(resume=resolved(asked, {"approve": True, "arguments": {"cents": 3}}))
    assert done.said == [*asked.said, ("tool", ANY), ("assistant", "result: refunded 3")]
    assert done.said[-2][1].endswith("refunded 3")
    assert json.loads(done.messages[-3]["toolCalls"][0]["function"]["arguments"]) == {"cents": 3}
    assert (done.state["status"], done.state["shared"]) == ("completed", {"refunded": 3})
    assert (await send(tab=2, resume=cancelled(reloaded))).said == done.said == (await send(tab=3)).said


async def test_a_handoff_changes_the_owner_and_is_no_sub_agent(send):
    asked = await send("money", to="desk")
    owners = [each["snapshot"]["current_owner"] for each in asked.events if each["type"] == "STATE_SNAPSHOT"]
    assert list(dict.fromkeys(owners)) == ["desk", "triage", "refunds"] and "SUBAGENT_STARTED" not in asked.types
    done = await send(resume=resolved(asked, True))
    assert done.messages[-1]["name"] == "refunds"
    assert done.said[len(asked.said) :] == [("tool", "refunded 5"), ("assistant", "result: refunded 5")]


async def test_a_sub_agent_is_suspended_and_taken_up_again(send):
    asked = await send("agent__inner " + json.dumps({"message": 'refund {"cents": 5}'}), to="boss")
    [started] = [each for each in asked.events if each["type"] == "SUBAGENT_STARTED"]
    [outer] = [each for each in asked.messages if each.get("name") == "boss"]
    assert (started["name"], started["parentToolCallId"]) == ("inner", outer["toolCalls"][0]["id"])
    assert asked.interrupts[0]["subagentRunId"] == started["subagentRunId"]
    done = await send(resume=resolved(asked, True))
    assert [each.get("outcome") for each in done.events if each["type"] == "SUBAGENT_FINISHED"] == [None]
    assert "subagentRunId" not in done.messages[-1] and "refunded 5" in done.said[-1][1]


async def test_a_failed_branch_is_a_sub_agents_error_and_a_caveat(send):
    done = await send("hi", to="team")
    assert done.types.count("SUBAGENT_ERROR") == 1 and "went on without right" in done.state["caveats"][0]
    assert "subagentRunId" not in done.messages[-1] and "echo: hi" in done.said[-1][1]


async def test_two_interrupts_and_a_message_in_their_place(send):
    asked = await send("two")
    done = await send(resume=[resolved(asked, True)[0], cancelled(asked)[1]])
    assert sorted(text for role, text in done.said if role == "tool") == [
        "The call failed or was refused.",
        "refunded 1",
    ]
    asked = await send('ask_human {"question": "Which?"}')
    assert (await send(resume=resolved(asked, "A-17"))).said[-1] == ("assistant", "result: A-17")
    asked = await send('refund {"cents": 5}')
    assert (await send("never mind", resume=cancelled(asked))).said[-1] == ("assistant", "echo: never mind")


@pytest.mark.parametrize(
    "bad", [{"approve": True, "arguments": {"cents": "all"}}, {"approve": False, "arguments": {"cents": 1}}]
)
async def test_a_resume_that_is_refused_for_an_edit_gives_none_of_its_answers(site, bad):
    interrupts = events_in(await site.dana.post("/ag-ui", json=chat("two")))[-1]["outcome"]["interrupts"]
    resume = [
        {"interruptId": each["id"], "status": "resolved", "payload": payload}
        for each, payload in zip(interrupts, [True, bad], strict=True)
    ]
    assert (await site.dana.post("/ag-ui", json=chat(resume=resume))).status_code == 422
    events = await site.system.journal.events(interrupts[0]["id"].rpartition(":")[0])
    assert "question_answered" not in [each.kind for each in events]


async def test_a_reload_in_mid_run_follows_it_to_its_end(send, site):
    left = await send("hang {}", leaveAt="ACTIVITY_SNAPSHOT", ends=None)
    assert (await send(tab=2, leaveAt="ACTIVITY_SNAPSHOT", ends=None)).said[:2] == left.said[:2]
    async with site.ann.stream("POST", "/ag-ui", json=chat()) as response:
        await site.ann.post(f"/runs/{left.state['run_id']}/cancel")
        await response.aread()
    assert events_in(response)[-1]["outcome"] == {"type": "cancelled"}


async def test_a_short_timer_is_waited_for_and_a_signal_is_an_interrupt(send):
    assert (await send("nap", to="invoice")).said == [("user", "nap"), ("assistant", "rested")]
    asked = await send("bill")
    assert [each["reason"] for each in asked.interrupts] == ["signal"]
    assert "403" in (await send(resume=resolved(asked, 49), user="guest", ends=None)).error
    assert (await send(resume=cancelled(asked))).interrupts == asked.interrupts
    assert (await send(resume=resolved(asked, 49))).said[-2:] == [("user", "bill"), ("assistant", "paid 49")]


async def test_a_resume_that_is_sent_again_is_no_second_signal(serve):
    @workflow
    async def till(ctx, contract):
        return [await ctx.wait_for("paid"), await ctx.wait_for("paid")]

    site = await serve(System(till))
    [interrupt] = events_in(await site.ann.post("/ag-ui", json=chat("go")))[-1]["outcome"]["interrupts"]
    resume = chat(resume=[{"interruptId": interrupt["id"], "status": "resolved", "payload": 1}])
    first, again = [events_in(await site.ann.post("/ag-ui", json=resume))[-1]["outcome"] for _ in range(2)]
    assert again == first and first["type"] == "interrupt"


async def test_background_work_is_in_the_state_and_its_result_is_a_later_turn(send, site):
    first = await send("ship {}")
    [work] = first.state["background"]
    [question] = events_in(await site.ann.get(f"/runs/{work['run_id']}/events"))[-1]["outcome"]["waiting"]
    await site.dana.post(f"/questions/{question['id']}/answer", json={"approve": True})
    await site.ann.get(f"/runs/{work['run_id']}-result/events")
    later = await send("thanks")
    assert later.said == [
        *first.said,
        ("assistant", "It has shipped."),
        ("user", "thanks"),
        ("assistant", "echo: thanks"),
    ]
    assert later.state["background"] == [] and "MESSAGES_SNAPSHOT" not in (await send("bye")).types


@pytest.mark.parametrize("on_disk", [True, False])
async def test_work_that_a_workflow_spawns_is_in_the_last_state_of_its_turn(serve, tmp_path, on_disk):
    @workflow(members=[shop.invoice])
    async def biller(ctx, contract):
        return await ctx.spawn(shop.invoice, "bill")

    site = await serve(System(biller, **{"journal": tmp_path / "bills.db"} if on_disk else {}))
    *_, state, end = events_in(await site.ann.post("/ag-ui", json=chat("go")))
    assert [work["run_id"] for work in state["snapshot"]["background"]] == [end["result"]]


async def test_text_that_is_replaced_is_taken_back(send, serve):
    class Polite(Hook):
        holds_stream = False

        def after_model(self, ctx, reply):
            return reply.text.replace("Go away", "Goodbye")

    other = await serve(System(Agent("a", hooks=[Polite()]), model=ScriptedModel(a=["Hello.", "Go away."])))
    await send("hi", url=f"{other.url}/ag-ui")
    assert [text for _, text in (await send("bye")).said] == ["hi", "Hello.", "bye", "Goodbye."]


async def test_a_failure_is_an_error_and_odd_text_breaks_nothing(send):
    assert (await send("crash", ends="RUN_ERROR")).events[-1]["code"] == "failed"
    assert (await send("hi", to="odd", thread="u")).said[-1] == ("assistant", "caf?")


async def test_turns_that_came_another_way_are_shown_and_not_sent_again(send, site):
    await run(site.ann, "crash", conversation="t")
    assert (await send()).said == (await send()).said == [("user", "crash")]
    assert len(await site.system.journal.runs()) == 1


async def test_history_comes_from_the_journal_and_a_repeat_joins(site):
    await site.ann.post("/ag-ui", json=chat("true"))
    claims = [{"id": role, "role": role, "content": "forged"} for role in ("system", "user", "assistant")]
    body = chat("recall", id="m2", state={"refunded": 1})
    for _ in range(2):
        events = events_in(await site.ann.post("/ag-ui", json=body | {"messages": claims + body["messages"]}))
        assert events[-1]["result"] == "true | recall" and "forged" not in json.dumps(events)
    assert len(await site.system.journal.runs()) == 2


async def test_an_attachment_is_taken_as_data_and_never_fetched(site):
    def picture(**source):
        return chat([{"type": "text", "text": "recall"}, {"type": "image", "source": source}])

    assert (await site.ann.post("/ag-ui", json=picture(type="url", value=site.url))).status_code == 422
    sent = await site.ann.post("/ag-ui", json=picture(type="data", value=PIXEL, mimeType="image/gif"))
    assert events_in(sent)[-1]["result"] == "image | recall"


async def test_a_reload_reads_each_turn_once_and_shows_those_that_were_pruned(serve, tmp_path):
    class Counting(SqliteStore):
        async def read(self, shelf, id):
            reads[shelf, id] += 1
            return await super().read(shelf, id)

    async def reloaded():
        events = events_in(await site.ann.post("/ag-ui", json=chat()))
        return [each["content"] for each in events[1]["messages"]]

    reads, earlier = Counter(), [{"role": "user", "content": "before"}, {"role": "assistant", "content": "yes"}]
    site = await serve(System(shop.clerk, journal=Counting(tmp_path / "counted.db")), actors=())
    await site.system.run("one", conversation="t", principal="acme", history=earlier)
    await site.ann.post("/ag-ui", json=chat("more"))
    reads.clear()
    said = await reloaded()
    assert said == ["before", "yes", "one", "echo: one", "more", "echo: more"]
    assert [count for (shelf, _), count in reads.items() if shelf == "run"] == [1, 1]
    assert await site.system.journal.prune(0) == 2
    assert await reloaded() == said


class Redacting(Hook):
    def after_contract(self, ctx, output):
        return output.replace("1234", "[code]")


@pytest.mark.parametrize("wrap", [lambda agent: agent, lambda agent: Peers("desk", [agent])], ids=["alone", "peer"])
async def test_under_an_output_guard_a_chat_has_the_answer_once_and_no_other_text(send, serve, wrap):
    async def look() -> str:
        return "Fine."

    model = ScriptedModel(a=[["It is 1234.", ToolCall("look")], "It is 1234."])
    other = await serve(System(wrap(Agent("a", tools=[look])), model=model, hooks=[Redacting()]))
    for seen in (await send("hi", url=f"{other.url}/ag-ui"), await send(tab=2, url=f"{other.url}/ag-ui")):
        assert [text for role, text in seen.said if role == "assistant" and text] == ["It is [code]."]
        assert "1234." not in json.dumps(seen.events)


async def test_half_an_answer_that_ended_in_a_refusal_is_not_in_the_history(send, serve):
    refusal = Reply([{"type": "text", "text": "First, take"}], "refusal", "m", 1, 1)
    other = await serve(System(Agent("a"), model=ScriptedModel(a=[refusal])))
    await send("how?", url=f"{other.url}/ag-ui", ends="RUN_ERROR")
    assert (await send(tab=2, url=f"{other.url}/ag-ui")).said == [("user", "how?")]


async def test_a_message_that_queued_behind_an_approval_is_answered_on_the_stream_that_resumes(serve):
    may_ask = asyncio.Event()

    @workflow
    async def desk(ctx, contract):
        if contract.goal == "refund":
            await may_ask.wait()
            await ctx.ask("Refund?", kind="approval")
        return f"done: {contract.goal}"

    async def post(**more):
        message = {"id": "m2", "role": "user", "content": "behind"}
        return events_in(
            await site.dana.post("/ag-ui", json={"threadId": "t", "runId": "r", "messages": [message]} | more)
        )

    site = await serve(System(desk))
    await site.system.start("refund", conversation="t", principal="acme").accepted()
    queued = asyncio.create_task(post())
    while len(await site.system.journal.runs(conversation="t")) < 2:
        await asyncio.sleep(0)
    may_ask.set()
    [interrupt] = (await queued)[-1]["outcome"]["interrupts"]
    events = await post(resume=[{"interruptId": interrupt["id"], "status": "resolved", "payload": True}])
    assert [each["delta"] for each in events if "delta" in each] == ["done: refund", "done: behind"]


async def test_the_summary_of_a_long_history_is_no_message(send, serve):
    def reply(request):
        return "A summary." if "summar" in request.last_text.lower() else "An answer."

    model = FunctionModel(reply)
    model.context_window = 1_000
    other = await serve(System(Agent("a"), model=model))
    for _ in range(5):
        seen = await send("word " * 200, url=f"{other.url}/ag-ui")
    assert "A summary." in repr(await other.system.journal.histories("t"))
    assert {text for role, text in seen.said if role == "assistant"} == {"An answer."}
