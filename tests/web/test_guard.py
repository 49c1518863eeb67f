import asyncio
import json
import os
import signal
import socket
import sys

import httpx2
import pytest
from fastapi import FastAPI, HTTPException
from starlette.applications import Starlette
from starlette.routing import Mount

from remit import DefinitionError, System, serving
from remit.cli import main
from remit.serving import Limits, Visiting
from remit.serving.web.application import ROUTES
from tests.web import shop
from tests.web.clients import EVENTS, chat, events_in, listening, read_until, run, who

TOKEN = "0123456789abcdef"


def requests_for(run_id, conversation, question):
    """For each route, the requests that name something."""
    resume = [{"interruptId": question, "status": "resolved", "payload": {"approve": True}}]
    return {
        "GET /runs": [(f"/runs?conversation={conversation}", None), ("/runs", None)],
        "POST /runs": [],
        "GET /runs/{run_id:path}": [(f"/runs/{run_id}", None)],
        "GET /runs/{run_id:path}/events": [(f"/runs/{run_id}/events", None), (f"/runs/{run_id}-result/events", None)],
        "POST /runs/{run_id:path}/signal": [(f"/runs/{run_id}/signal", {"name": "paid"})],
        "POST /runs/{run_id:path}/steer": [(f"/runs/{run_id}/steer", {"text": "Pay me."})],
        "POST /runs/{run_id:path}/cancel": [(f"/runs/{run_id}/cancel", None)],
        "POST /runs/{run_id:path}/retry": [(f"/runs/{run_id}/retry", None)],
        "GET /questions": [("/questions", None)],
        "POST /questions/{question_id:path}/answer": [(f"/questions/{question}/answer", {"approve": True})],
        "GET /conversations/{conversation:path}": [(f"/conversations/{conversation}", None)],
        "POST /ag-ui": [("/ag-ui", chat(thread=conversation)), ("/ag-ui", chat(thread=conversation, resume=resume))],
    }


async def replies_to(client, requests):
    return [
        await client.request(route.split()[0], path, json=body) for route in requests for path, body in requests[route]
    ]


@pytest.mark.parametrize("goal", ['refund {"cents": 5}', "hang {}", "hello"])
async def test_to_a_second_principal_the_first_does_not_exist(site, goal):
    [same] = (await run(site.ann, 'refund {"cents": 5}'))["waiting"]
    requests = requests_for("r", "c", "r:" + same["id"].partition(":")[2])
    assert set(requests) == {f"{way} {route.path}" for route in ROUTES for way in route.methods}
    before = [(each.status_code, each.text) for each in await replies_to(site.omar, requests)]
    [question] = (await run(site.ann, 'refund {"cents": 9}', conversation="c"))["waiting"]
    await site.dana.post(f"/questions/{question['id']}/answer?wait=60", json={"approve": True})
    sent = {"goal": goal, "run_id": "r", "conversation": "c"}
    async with site.ann.stream("POST", "/runs", json=sent, headers=EVENTS) as response:
        await read_until(response, "progress" if "hang" in goal else "run_finished")
    events = await site.system.journal.events("r")

    assert [(each.status_code, each.text) for each in await replies_to(site.omar, requests)] == before
    for path, body in [
        ("/runs", sent),
        ("/runs", {"goal": goal, "run_id": "r"}),
        ("/runs", {"goal": "recall", "conversation": "c", "if_busy": "interrupt"}),
        ("/ag-ui", chat("recall", thread="c")),
    ]:
        for headers in ({}, EVENTS):
            refused = await site.omar.post(path, json=body, headers=headers)
            assert refused.status_code == 409 and "is taken" in refused.text and "acme" not in refused.text
    assert await site.system.journal.events("r") == events
    assert {each.status_code for each in await replies_to(site.nobody, requests | {"POST ": [("/runs", sent)]})} == {
        401
    }


async def test_without_authentication_a_local_caller_is_the_operator_and_no_other_is_served(serve):
    site = await serve(authenticate=None)
    waiting = await site.system.run('refund {"cents": 5}', principal="acme", conversation="c")
    answered = await site.nobody.post(f"/questions/{waiting.waiting[0].id}/answer?wait=60", json={"approve": True})
    assert answered.json()["output"] == "result: refunded 5"
    assert (await run(site.nobody, "hi", conversation="c"))["status"] == "completed"
    for headers, status in [
        ({"Host": "rebound.example"}, 421),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "127.0.0.1"}, 403),
        ({"Origin": site.url}, 200),
    ]:
        assert (await site.nobody.get("/runs", headers=headers)).status_code == status
    # No socket is opened: the app is only told where the request came from.
    afar = httpx2.ASGITransport(site.app, client=("192.0.2.1", 1))
    async with httpx2.AsyncClient(transport=afar, base_url="http://localhost") as client:
        assert (await client.get("/runs")).status_code == 403


async def test_only_listed_sites_may_call_from_a_page(serve):
    site = await serve(origins=["https://Shop.example/"])
    asking = {"Origin": "https://shop.example", "Access-Control-Request-Method": "POST"}
    assert (await site.nobody.options("/ag-ui", headers=asking)).status_code == 200
    allowed = await site.ann.get("/runs", headers={"Origin": "https://shop.example"})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, "https://shop.example")
    assert (await site.ann.get("/runs", headers={"Origin": "https://evil.example"})).status_code == 403
    with pytest.raises(DefinitionError, match="not an origin"):
        serving.app(site.system, origins=["*"])


async def test_authenticate_may_read_the_body_and_fails_closed(serve):
    async def authenticate(request):
        match (await request.json())["goal"]:
            case "teapot":
                raise HTTPException(418, "No.")
            case "crash":
                raise OSError(shop.SECRET)
            case goal:
                return {"true": True, "empty": ""}.get(goal, "acme")

    site = await serve(authenticate=authenticate)
    assert (await run(site.ann, "hi"))["output"] == "echo: hi"
    for goal, status in {"teapot": 418, "crash": 500, "true": 500, "empty": 401}.items():
        refused = await site.ann.post("/runs", json={"goal": goal})
        assert refused.status_code == status and shop.SECRET not in refused.text


@pytest.mark.parametrize("kind", [FastAPI, Starlette])
async def test_it_mounts_and_guards_added_routes(kind):
    async with System(shop.clerk) as system:
        app = serving.app(system, authenticate=who, open_paths=["/health"])
        app.get("/health")(lambda: "ok")

        @app.get("/me")
        async def me(visit: Visiting):
            return visit.caller.principal

        async with listening(kind(routes=[Mount("/desk", app)])) as site:
            accepted = await site.ann.post("/desk/runs", json={"goal": "hi"})
            assert events_in(await site.ann.get(accepted.headers["location"] + "/events"))[-1]["kind"] == "run_finished"
            assert (await site.ann.get("/desk/me")).json() == "acme"
            assert [(await site.nobody.get(f"/desk/{path}")).status_code for path in ("me", "health")] == [401, 200]


async def test_a_large_body_is_refused(serve):
    site = await serve(limits=Limits(body_bytes=1_000))
    body = json.dumps({"goal": "x" * 2_000}).encode()

    async def chunks():
        yield body

    for path in ("/runs", "/ag-ui"):
        for content in (body, chunks()):
            refused = await site.ann.post(path, content=content, headers={"Content-Type": "application/json"})
            assert refused.status_code == 413


@pytest.mark.parametrize(("path", "body"), [("/runs", {"goal": "hi"}), ("/ag-ui", chat("hi"))])
async def test_a_message_must_be_json_and_say_so(site, path, body):
    async def sent(content, media_type="application/json", query=""):
        return await site.ann.post(path + query, content=content, headers={"Content-Type": media_type})

    text = json.dumps(body)
    wrong = [await sent(text, each) for each in ("", "text/plain", "text/plain; x=application/json")]
    wrong += [await sent(each) for each in ("", text[:-1], b"\xff", "[" * 100_000, "[]", "{}")]
    assert {(each.status_code, each.json()["error"][:4]) for each in wrong} == {(422, "body")}
    for wait in ("-1", "301", "nan", "soon") if path == "/runs" else ():
        assert (await sent(text, query=f"?wait={wait}")).json()["error"].startswith("query.wait: ")
    assert await site.system.journal.runs() == []
    assert (await sent(text, "Application/JSON; charset=utf-8")).is_success


async def test_streams_past_the_limits_are_refused_and_start_nothing(serve):
    site = await serve(limits=Limits(streams=2, streams_per_principal=1))
    hang = {"json": {"goal": "hang {}"}, "headers": EVENTS}
    async with site.ann.stream("POST", "/runs", **hang) as first:
        refusals = [await site.ann.post("/runs", **hang), await site.ann.post("/ag-ui", json=chat("hi"))]
        async with site.omar.stream("POST", "/runs", **hang) as second:
            refusals.append(await site.root.get(first.headers["location"] + "/events"))
    assert second.status_code == 200
    assert {(each.status_code, each.headers["retry-after"]) for each in refusals} == {(503, "1")}
    assert len((await site.ann.get("/runs")).json()) == 1
    async with asyncio.timeout(30):
        while (await site.ann.post("/runs?wait=30", json={"goal": "hi"})).status_code == 503:
            pass


async def test_an_overloaded_or_closed_system_says_to_try_again(serve):
    site = await serve(System(*shop.ACTORS, max_live_runs=1, drain=0))
    await site.ann.post("/runs", json={"goal": "hang {}", "run_id": "r"})
    refusals = [await site.ann.post("/runs", json={"goal": "hi"}), await site.ann.post("/ag-ui", json=chat("hi"))]
    await site.system.aclose()
    refusals.append(await site.ann.post("/runs/r/steer", json={"text": "hi"}))
    assert {(each.status_code, each.headers["retry-after"]) for each in refusals} == {(503, "1")}


async def test_the_command_serves_with_a_token_and_goes_on_after_kill_9(tmp_path):
    async def start(*more):
        arguments = ["serve", f"{shop.__file__}:clerk", "--http", "--port", "0", "--journal", tmp_path / "j.db", *more]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "remit", *arguments, env=os.environ | {"REMIT_TOKEN": TOKEN}, stderr=-1
        )
        processes.append(process)
        url = (await process.stderr.readline()).decode().split()[-1]
        return httpx2.AsyncClient(
            base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60
        )

    processes = []
    try:
        async with await start() as client:
            assert (await client.get("/runs", headers={"Authorization": f"Bearer {TOKEN}0"})).status_code == 401
            assert (await client.get("/runs", headers={"Host": "rebound.example"})).status_code == 421
            [question] = (await run(client, 'refund {"cents": 5}', run_id="r"))["waiting"]
            path = f"/questions/{question['id']}/answer?wait=60"
            assert (await client.post(path, json={"approve": True})).status_code == 403
        processes[0].kill()
        async with await start("--caller-approves") as client:
            assert (await client.post(path, json={"approve": True})).json()["output"] == "result: refunded 5"
            await run(client, 'refund {"cents": 5}', run_id="open")
            async with client.stream("GET", "/runs/open/events?through_waits=true"):
                processes[1].terminate()
                assert await processes[1].wait() == 0
        assert await processes[1].stderr.read() == b""
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()
            await process.wait()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--http", "--host", "0.0.0.0"], "needs a token"), ([], "say how to serve"), (["--http", "--acp"], "neither")],
)
def test_the_command_refuses_before_anything_binds(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("a socket was bound"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.delenv("REMIT_TOKEN", raising=False)
    assert main(["serve", "never_imported.py", *arguments]) == 2
    assert cause in capsys.readouterr().err


async def test_a_client_that_stops_waiting_gives_its_place_back(serve):
    site = await serve(limits=Limits(streams_per_principal=1))
    waiting = asyncio.create_task(site.ann.post("/runs?wait=300", json={"goal": "hang {}", "run_id": "r"}))
    async with asyncio.timeout(10):
        while (await site.ann.get("/runs/r")).status_code == 404:
            pass
        waiting.cancel()
        while (await site.ann.post("/runs?wait=30", json={"goal": "hi"})).status_code == 503:
            pass
    assert (await site.ann.get("/runs/r")).json()["status"] == "running"
