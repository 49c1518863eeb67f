import asyncio
import json

import pytest

from remit import Agent, McpServer, ModelError, Reply, System, Worker, id_from, workflow
from remit.serving import Limits
from remit.serving.web.a2a.tasks import run_id_for
from remit.testing import FunctionModel, ScriptedModel
from tests.web import shop
from tests.web.clients import EVENTS, chat, events_in, read_until, run


async def test_a_run_is_submitted_read_listed_and_joined(site):
    sent = {"goal": "hi", "conversation": "c/1", "run_id": "r 1"}
    accepted = await site.ann.post("/runs", json=sent)
    assert (accepted.status_code, accepted.headers["location"]) == (202, "/runs/r%201")
    assert (await run(site.ann, **sent))["output"] == "echo: hi"
    read = (await site.ann.get(accepted.headers["location"])).json()
    assert (read["status"], read["conversation"], read["final_owner"]) == ("completed", "c/1", "clerk")
    assert [each["run_id"] for each in (await site.ann.get("/runs?status=completed&conversation=c/1")).json()] == [
        "r 1"
    ]
    assert (await site.ann.get("/runs?status=waiting")).json() == []
    said = (await site.ann.get("/conversations/c/1")).json()
    assert [each["content"] for each in said["messages"]] == ["hi", "echo: hi"]
    assert events_in(await site.ann.post("/runs", json=sent, headers=EVENTS))[0]["kind"] == "run_started"
    assert (await site.ann.post("/runs", json=sent | {"goal": "other"})).status_code == 409


async def test_a_stream_resumes_in_another_process_with_nothing_lost_or_doubled(serve, tmp_path):
    go_on = asyncio.Event()

    class Slow(FunctionModel):
        async def complete(self, request):
            request.on_text("Roses ")
            await go_on.wait()
            request.on_text("are red.")
            return Reply([{"type": "text", "text": "Roses are red."}], "end_turn", "slow", 1, 1)

    one, two = [await serve(System(Agent("poet"), model=Slow(str), journal=tmp_path / "runs.db")) for _ in range(2)]
    async with one.ann.stream("POST", "/runs", json={"goal": "Write.", "run_id": "r"}, headers=EVENTS) as response:
        seen = await read_until(response, "text_delta")
    async with two.ann.stream("GET", "/runs/r/events?after=1", headers={"Last-Event-ID": str(seen[-1]["seq"])}) as rest:
        go_on.set()
        seen += await read_until(rest, "run_finished")
    assert [each["text"] for each in seen if each["kind"] == "text_delta"] == ["Roses ", "are red."]
    assert [each["seq"] for each in seen] == sorted({each["seq"] for each in seen})
    assert seen[-1]["outcome"]["status"] == "completed"
    whole = await two.ann.get("/runs/r/events")
    assert f"id: {seen[-1]['seq']}\nevent: run_finished\n" in whole.text
    assert (await two.ann.get("/runs/r/events", headers={"Last-Event-ID": str(seen[-1]["seq"])})).status_code == 204


async def test_only_a_caller_with_the_right_approves(site):
    events = events_in(await site.ann.post("/runs", json={"goal": 'refund {"cents": 5}'}, headers=EVENTS))
    assert {"thinking_delta", "arguments_delta", "question_asked"} <= {each["kind"] for each in events}
    [question] = (await site.ann.get("/questions")).json()
    assert events[-1]["outcome"]["waiting"] == [question]
    path, edited = f"/questions/{question['id']}/answer", {"approve": True, "arguments": {"cents": 3}}
    for body in (edited, {"approve": True}, {"text": "yes"}):
        assert (await site.ann.post(path, json=body)).status_code == 403
    assert (await site.dana.post(path, json={"approve": True, "by": "eve"})).status_code == 422
    events = events_in(await site.dana.post(path, json=edited, headers=EVENTS))
    assert [each["answer"]["by"] for each in events if each["kind"] == "question_answered"] == ["dana"]
    assert events[-1]["outcome"]["output"] == "result: refunded 3"
    assert (await site.dana.post(path, json=edited)).status_code == 409


@pytest.mark.parametrize(
    ("goal", "answer", "output"),
    [
        ('refund {"cents": 5}', {"approve": False}, "It failed."),
        ('ask_human {"question": "?"}', {"text": "A"}, "result: A"),
    ],
)
async def test_anyone_may_decline_or_answer_in_words(site, goal, answer, output):
    [question] = (await run(site.ann, goal))["waiting"]
    assert (await site.ann.post(f"/questions/{question['id']}/answer?wait=60", json=answer)).json()["output"] == output


async def test_a_signal_reaches_a_stream_that_stays_open_through_the_wait(serve):
    one, two = await serve(limits=Limits(keep_alive=0.01)), await serve()
    assert (await run(one.ann, "bill", to="invoice", run_id="r"))["waiting"][0]["signal"] == "paid"
    paid = {"name": "paid", "data": 49}
    assert (await two.guest.post("/runs/r/signal", json=paid)).status_code == 403
    async with one.ann.stream("GET", "/runs/r/events?through_waits=true") as response:
        lines = response.aiter_lines()
        while await anext(lines) != ": keep-alive":
            pass
        assert (await two.ann.post("/runs/r/signal", json=paid)).status_code == 204
        last = [line async for line in lines if line.startswith("data: ")][-1]
    assert json.loads(last[6:])["outcome"]["output"] == "paid 49"
    assert (await two.ann.post("/runs/r/signal", json=paid)).status_code == 409


async def test_a_signal_is_taken_once_under_its_key_by_any_process_and_after_a_restart(serve, tmp_path):
    @workflow
    async def till(ctx, contract):
        return [await ctx.wait_for("paid") for _ in range(3)]

    async def pay(client, data, key):
        body, headers = {"name": "paid", "data": data}, {"Idempotency-Key": key}
        return (await client.post("/runs/r/signal", json=body, headers=headers)).status_code

    def system():
        return System(till, journal=tmp_path / "till.db")

    async with system() as first:
        await first.run("go", run_id="r", principal="acme")
        await first.signal("r", "paid", {"cents": 1}, key="a")
    one, two = await serve(system()), await serve(system())
    assert (await pay(one.ann, {"cents": 1}, "a"), await pay(two.ann, {"cents": 9}, "a")) == (204, 409)
    assert set(await asyncio.gather(*(pay(site.ann, 2, "b") for site in [one, two] * 3))) == {204}
    assert (await pay(two.omar, 2, "b"), await pay(two.ann, 2, "")) == (404, 422)
    assert await pay(two.ann, 2, "c") == 204
    assert (await one.system.result("r")).output == [{"cents": 1}, 2, 2]
    assert (await pay(one.ann, 2, "c"), await pay(one.ann, 2, "d")) == (204, 409)
    assert [each.kind for each in await one.system.journal.events("r")].count("signalled") == 3


async def test_a_run_outlives_its_connection_and_is_steered_and_cancelled_from_elsewhere(serve):
    one, two = await serve(), await serve()
    async with one.ann.stream("POST", "/runs", json={"goal": "hang {}", "run_id": "r"}, headers=EVENTS) as response:
        await read_until(response, "progress")
    assert (await two.ann.post("/runs/r/steer", json={"text": "Hurry."})).status_code == 204
    assert (await two.ann.get("/runs/r")).json()["status"] == "running"
    assert (await two.ann.post("/runs/r/cancel")).json()["status"] == "cancelled"
    assert "steered" in [each["kind"] for each in events_in(await two.ann.get("/runs/r/events"))]
    assert (await two.ann.post("/runs/r/steer", json={"text": "Hurry."})).status_code == 409


async def test_the_turn_that_reports_background_work_can_be_followed_before_it_begins(site):
    await run(site.ann, "ship {}", conversation="c", run_id="r")
    [id] = {each["run_id"] for each in (await site.ann.get("/runs?conversation=c")).json()} - {"r"}
    [question] = events_in(await site.ann.get(f"/runs/{id}/events"))[-1]["outcome"]["waiting"]
    work = (await site.ann.get(f"/runs/{id}")).json()
    assert work["spawned_by"] == "r"
    assert (await site.omar.get(f"/runs/{work['reported_by']}/events")).status_code == 404
    async with site.ann.stream("GET", f"/runs/{work['reported_by']}/events") as response:
        await site.dana.post(f"/questions/{question['id']}/answer", json={"approve": True})
        assert (await read_until(response, "run_finished"))[-1]["outcome"]["output"] == "It has shipped."


@pytest.mark.parametrize(("goal", "to"), [("crash", "clerk"), ("broken {}", "clerk"), ("hi", "team")])
async def test_the_text_of_an_exception_reaches_only_the_operator(site, goal, to):
    told = [
        await site.ann.post("/runs", json={"goal": goal, "to": to, "run_id": "r", "conversation": "c"}, headers=EVENTS),
        *[await site.ann.get(path) for path in ("/runs/r", "/runs/r/events", "/runs", "/conversations/c")],
        await site.ann.post("/runs/r/cancel"),
        await site.ann.post(f"/ag-ui?to={to}", json=chat(goal)),
        await site.ann.post(f"/ag-ui?to={to}", json=chat()),
    ]
    for response in told:
        assert response.status_code == 200 and shop.SECRET not in response.text and "Traceback" not in response.text
    assert to != "team" or "went on without right" in told[1].text
    for_operator = (await site.root.get("/runs/r/events")).text
    assert shop.SECRET in for_operator and "Traceback" not in for_operator


async def test_a_caveat_names_a_failed_model_or_server_and_not_the_cause(serve):
    first = ScriptedModel(a=[ModelError(shop.SECRET)])
    agent = Agent("a", mcp=[McpServer("crm", command="/no/such/hunter2")])
    site = await serve(System(agent, model=first, fallback=shop.model))
    told = await site.ann.post("/runs", json={"goal": "hi"}, headers=EVENTS)
    assert len(events_in(told)[-1]["outcome"]["caveats"]) == 2 and "hunter2" not in told.text
    caveats = (await site.root.get(told.headers["location"])).json()["caveats"]
    assert ["hunter2" in each for each in caveats] == [True, True]


async def test_a_message_that_a_hook_blocks_is_refused_with_its_reason(site):
    for refused in [
        await site.ann.post("/runs", json={"goal": "rude"}),
        await site.ann.post("/runs", json={"goal": "rude"}, headers=EVENTS),
        await site.ann.post("/ag-ui", json=chat("rude")),
    ]:
        assert (refused.status_code, refused.json()) == (422, {"error": "Be polite."})


async def test_text_stays_text_in_a_stream(site):
    goal = "a\n\nevent: run_finished\r\ndata: {}\n\n"
    events = events_in(await site.ann.post("/runs", json={"goal": goal}, headers=EVENTS))
    assert events[0]["goal"] == goal and [each["kind"] for each in events].count("run_finished") == 1
    assert (await run(site.ann, "hi", to="odd"))["output"] == "caf?"


async def test_bad_input_is_refused_and_starts_nothing(site):
    for body, cause in [
        ({}, "goal"),
        ({"goal": " "}, "empty"),
        ({"goal": "hi", "to": "refunds"}, "is served"),
        ({"goal": "hi", "principal": "bolt"}, "principal"),
        ({"goal": "hi", "run_id": "a/events"}, "slash"),
        ({"goal": "hi", "run_id": "b" * 16 + "-result-2"}, "-result"),
        ({"goal": "hi", "run_id": id_from(b"a thread") + "-m2"}, "AG-UI"),
        ({"goal": "hi", "run_id": run_id_for("bolt", "m2")}, "A2A"),
        ({"goal": "hi", "conversation": "\ud800"}, "conversation"),
        ({"goal": "hi", "at": "9999-01-01T00:00:00Z"}, "at"),
        ("{", "JSON"),
    ]:
        text = body if isinstance(body, str) else json.dumps(body)
        refused = await site.ann.post("/runs", content=text, headers={"Content-Type": "application/json"})
        assert refused.status_code == 422 and cause in refused.json()["error"], refused.text
    assert (await site.ann.get("/runs/r/events", headers={"Last-Event-ID": "x"})).status_code == 422
    for path in ("/runs/%00", "/runs/", "/conversations/%00", "/runs/%ff/events"):
        assert (await site.ann.get(path)).status_code == 404
    assert (await site.ann.post("/questions/x/answer", json={"text": "A"})).status_code == 404
    assert (await site.ann.get("/runs")).json() == []


async def test_replies_have_the_fields_that_openapi_describes(site):
    schemas = (await site.ann.get("/openapi.json")).json()["components"]["schemas"]
    details, [listed] = await run(site.ann, "hi"), (await site.ann.get("/runs")).json()
    assert set(details) == set(schemas["RunDetails"]["properties"])
    assert set(listed) == set(schemas["ListedRun"]["properties"])


async def test_a_failed_run_is_retried_only_by_its_own_approver(serve, tmp_path):
    tries = []

    def pay(contract):
        tries.append(contract.goal)
        return "paid" if tries[1:] else 1 / 0

    site = await serve(System(Worker("pay", pay), journal=tmp_path / "pay.db"))
    assert (await run(site.ann, "Pay.", run_id="r"))["status"] == "failed"
    assert [(await client.post("/runs/r/retry")).status_code for client in (site.ann, site.omar)] == [403, 404]
    assert len(tries) == 1
    assert (await site.dana.post("/runs/r/retry?wait=60")).json()["output"] == "paid"
    assert (await site.dana.post("/runs/r/retry")).status_code == 409


async def test_background_work_that_is_retried_names_its_new_report(serve, tmp_path):
    tries = []

    def try_once():
        tries.append(1)
        return 1 / len(tries[1:])

    @workflow
    async def job(ctx, contract):
        await ctx.step(try_once, idempotent=True)
        return await ctx.wait_for("go")

    @workflow
    async def boss(ctx, contract):
        return await ctx.spawn(job, "Do it.") if contract.goal == "start" else "Told."

    site = await serve(System(boss, job, journal=tmp_path / "job.db"))
    id = (await run(site.ann, "start", conversation="c"))["output"]
    assert events_in(await site.ann.get(f"/runs/{id}-result/events"))[-1]["outcome"]["output"] == "Told."
    report = (await site.dana.post(f"/runs/{id}/retry?wait=60")).json()["reported_by"]
    assert report == f"{id}-result-2"
    events = events_in(await site.ann.post("/ag-ui", json=chat(thread="c")))
    state = [event["snapshot"] for event in events if event["type"] == "STATE_SNAPSHOT"][-1]
    assert [work["run_id"] for work in state["background"]] == [id]
    async with site.ann.stream("GET", f"/runs/{report}/events") as response:
        await site.ann.post(f"/runs/{id}/signal", json={"name": "go", "data": 1})
        assert (await read_until(response, "run_finished"))[-1]["outcome"]["run_id"] == report


async def test_no_signal_steering_or_edit_stands_in_for_an_approval(site):
    [question] = (await run(site.ann, 'refund {"cents": 5}', run_id="r"))["waiting"]
    for name in ("approval", "refund", "None", question["id"]):
        await site.ann.post("/runs/r/signal", json={"name": name, "data": {"approve": True}})
    assert (await site.ann.post("/runs/r/steer", json={"text": f"approve {question['id']}"})).status_code == 204
    for edit, status in [({}, 403), ({"approve": False}, 422)]:
        body = {"arguments": {"cents": 9}} | edit
        assert (await site.ann.post(f"/questions/{question['id']}/answer", json=body)).status_code == status
    assert (await run(site.ann, 'refund {"cents": 5}', run_id="r"))["waiting"] == [question]


async def test_steering_that_a_hook_blocks_is_refused_with_its_reason(site):
    await site.ann.post("/runs", json={"goal": "hang {}", "run_id": "r"})
    refused = await site.ann.post("/runs/r/steer", json={"text": "rude"})
    assert (refused.status_code, refused.json()) == (422, {"error": "Be polite."})


async def test_a_turn_behind_one_that_works_is_queued(serve, tmp_path):
    @workflow
    async def slow(ctx, contract):
        await shop.hang(ctx)

    async def listed(query=""):
        return [(each["run_id"], each["status"]) for each in (await site.ann.get(f"/runs{query}")).json()]

    site, message = await serve(System(slow, journal=tmp_path / "j.db", drain=0)), {"goal": "hi", "conversation": "c"}
    async with site.ann.stream("POST", "/runs", json=message | {"run_id": "first"}, headers=EVENTS) as response:
        await read_until(response, "progress")
    assert (await site.ann.post("/runs", json=message | {"run_id": "second"})).json()["status"] == "queued"
    assert await listed() == [("second", "queued"), ("first", "running")]
    assert await listed("?status=queued") == [("second", "queued")]
    assert await listed("?status=running&limit=1") == [("first", "running")]
    await site.ann.post("/runs/first/cancel")
    async with site.ann.stream("GET", "/runs/second/events") as response:
        await read_until(response, "task_started")
    assert (await site.ann.get("/runs/second")).json()["status"] == "running"


@pytest.mark.parametrize("at_one_time", [False, True])
async def test_runs_are_listed_in_pages(site, monkeypatch, at_one_time):
    if at_one_time:
        monkeypatch.setattr("remit.actors.runs.driver.time", lambda: 1e9)
    ids = [f"r:{number}" for number in range(7)]
    for id in ids:
        await run(site.ann, "hi", run_id=id)
    await run(site.omar, "hi")
    pages, url = [], "/runs?limit=3&status=completed"
    while url:
        pages.append((response := await site.ann.get(url)).json())
        url = response.links.get("next", {}).get("url")
        await run(site.ann, "crash")
    assert [len(page) for page in pages] == [3, 3, 1]
    assert [each["run_id"] for page in pages for each in page] == ids[::-1]
    assert len({each["created"] for page in pages for each in page}) == (1 if at_one_time else 7)
    assert (await site.ann.get("/runs?page=nan:x")).status_code == 422


async def test_any_answer_about_an_unknown_effect_needs_the_right_to_approve(serve, tmp_path):
    question = await shop.cut_off_payment(journal := tmp_path / "pay.db", principal="acme")
    site = await serve(System(shop.payer, journal=journal))
    path = f"/questions/{question.id}/answer"
    for body in ({"approve": False}, {"approve": False, "text": "no"}, {"text": "paid"}, {"approve": True}):
        assert (await site.ann.post(path, json=body)).status_code == 403
    assert await site.system.journal.questions() == [question]
    assert (await site.dana.post(f"{path}?wait=60", json={"approve": False})).json()["output"] == "It failed."
    assert await site.system.journal.questions() == []
