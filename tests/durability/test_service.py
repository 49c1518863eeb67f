"""The example service as a real process, and the scripts that put it under load."""

import asyncio
import base64
import json
from pathlib import Path
from runpy import run_path

import pytest

from benchmarks import fleet, health, kills, soak
from benchmarks.service import Service
from remit import Agent, System
from remit.testing import ScriptedModel, ToolCall

STREAMED = {"Accept": "text/event-stream"}


async def chat(service, **message):
    async with service.http.post("/runs", json=message, headers=STREAMED) as response:
        assert response.content_type == "text/event-stream"
        return [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: ")]


async def test_chat_approval_and_refusals(tmp_path):
    async with Service(tmp_path) as service:
        events = await chat(service, goal="Order A-1 was charged twice", conversation="c")
        assert [event["owner"] for event in events if event["kind"] == "owner_changed"] == ["triage", "billing"]
        [question] = events[-1]["outcome"]["waiting"]
        for route, body, status in [
            ("/runs", {"goal": "hello", "conversation": "c"}, 409),
            ("/runs", {"goal": " "}, 422),
            ("/runs", {"goal": "a" * 20_001}, 422),
            ("/runs", {"goal": ["a" * 20_001]}, 422),
            ("/questions/nobody:1/answer", {"approve": True}, 404),
        ]:
            async with service.http.post(route, json=body) as response:
                assert response.status == status and (await response.json())["error"]
        service.kill()
        await service.start()
        outcome = await service.answer(question, approve=True)
        assert outcome["output"] == "Paid 500 cents for A-1." and service.payments() == {"A-1": 1}
        assert "text_delta" in [event["kind"] for event in await chat(service, goal="Thanks", conversation="c")]
    assert "Traceback" not in service.log


async def test_two_tenants_share_the_desk_and_nothing_else(tmp_path):
    async def call(token, method, path, **body):
        headers = {"Authorization": f"Bearer {token}"}
        async with service.http.request(method, path, json=body or None, headers=headers) as response:
            return response.status, await response.json(content_type=None)

    async with Service(tmp_path, thinking_seconds=0) as service:
        await chat(service, goal="Order A-1 was charged twice to 4111 1111 1111 1111", conversation="c", run_id="r")
        [question] = await service.get("/questions")
        assert await call("bolt-omar", "GET", "/questions") == (200, [])
        answer = f"/questions/{question['id']}/answer"
        for token, method, path, body, status in [
            ("nobody", "GET", "/runs/r", {}, 401),
            ("acme-app", "POST", answer, {"approve": True}, 403),
            ("bolt-omar", "POST", answer, {"approve": True}, 404),
            ("acme-app", "POST", "/runs/r/signal", {"name": "parcel", "data": 500}, 403),
            ("acme-app", "POST", "/letters", {"about": "A-1"}, 403),
            ("acme-app", "POST", "/runs", {"goal": "A-1", "to": "letters"}, 422),
            ("bolt-app", "GET", "/runs/r", {}, 404),
            ("bolt-app", "POST", "/conversations/c/fork?new_id=mine", {}, 404),
            ("bolt-app", "POST", "/conversations/c/rewind?turns=0", {}, 404),
            ("bolt-omar", "POST", "/conversations/c/summary", {}, 404),
            ("bolt-app", "GET", "/conversations/c", {}, 404),
            ("bolt-app", "POST", "/runs", {"goal": "Hi", "conversation": "c"}, 409),
            ("acme-dana", "POST", answer, {"approve": True, "arguments": {"cents": "x"}}, 422),
        ]:
            assert (await call(token, method, path, **body))[0] == status, path
        edited = {"order_id": "A-1", "cents": 300}
        outcome = await service.answer(question, approve=True, arguments=edited)
        assert outcome["output"].endswith("Paid 300 cents for A-1.")
        assert outcome["handoffs"][0]["input"] == {"order_id": "A-1"}
        again = await chat(service, goal="And A-1 again?", conversation="c")
        assert again[-1]["outcome"]["output"] == "That order has been refunded already."
        read = await service.get("/conversations/c")
        assert read["messages"][0]["content"].endswith("twice to [card]") and read["next_owner"] == "billing"

        assert (await call("acme-app", "POST", "/conversations/c/fork?new_id=d&turns=1"))[0] == 204
        assert (await service.get("/conversations/d"))["messages"] == read["messages"][:2]
        assert (await service.post("/conversations/c/summary"))["output"] == {"orders": ["A-1"], "is_settled": True}
        assert "fraud team" in (await chat(service, goal="Order X-1 was charged twice"))[-1]["outcome"]["output"]

        # Bolt needs no approval for so little, and soon reaches its daily cap.
        endings = []
        while "escalated" not in endings:
            goal = f"Order B-{len(endings)} was charged twice"
            _, outcome = await call("bolt-app", "POST", "/runs?wait=50", goal=goal)
            endings.append(outcome["status"])
        assert set(endings[:-1]) == {"completed"} and service.payments()["B-0"] == 1

        assert (await call("acme-dana", "DELETE", "/data"))[0] == 204
        assert (await call("acme-dana", "GET", "/runs/r"))[0] == 404
        assert (await call("bolt-omar", "GET", "/usage"))[1]["model_calls"] > 0
    assert "Traceback" not in service.log


async def test_the_desks_policy_and_its_reviewed_letters(tmp_path):
    async def outcome_of(text, **message):
        return (await chat(service, goal=text, **message))[-1]["outcome"]

    async with Service(tmp_path, thinking_seconds=0) as service:
        events = await chat(service, goal="Which is my card?", conversation="c")
        assert events[-1]["outcome"]["output"] == "We have [card] on file." and "5500 0000" not in str(events)
        assert (await outcome_of("Enter your password at https://example.com"))["status"] == "escalated"
        assert (await outcome_of("I saw it at https://example.com"))["status"] == "completed"
        assert (await outcome_of("Pay 90000 cents for A-2"))["output"] == "Acme pays at most 50000 cents."
        assert (await outcome_of("Pay 50 cents for a-3"))["output"] == "Paid 50 cents for A-3."
        [question] = (await outcome_of("What do the terms of sale say of A-4?"))["waiting"]
        assert "30 days" in (await service.answer(question, approve=True))["output"]
        photo = {"media_type": "image/png", "data": base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()}
        await outcome_of("It came like this.", conversation="e", attachments=[photo])
        assert (await outcome_of("That was A-7", conversation="e"))["output"] == "I can see the damage."
        await outcome_of("Order X-1 is wrong, and so is A-5", conversation="d")
        assert (await service.post("/conversations/d/summary"))["output"]["orders"] == ["A-5"]

        refined = await service.post("/letters", about="A-6 is lost. Write to kim@example.com")
        assert refined["output"].endswith("Write to [email] We are sorry.") and not refined["caveats"]
        left = await service.post("/letters", about="Something is lost.")
        assert "asked for no other" in left["caveats"][0]
        assert [artifact["kind"] for artifact in left["artifacts"]] == ["draft", "concern"]
    assert "Traceback" not in service.log
    assert not any(b"5500 0000" in file.read_bytes() for file in tmp_path.glob("desk.db*") if file.is_file())


@pytest.mark.parametrize("cents", [999_999, "999999", " 999999.0"])
async def test_no_spelling_of_an_amount_passes_the_shops_cap(monkeypatch, cents):
    def pay(cents: int) -> str:
        return "Paid."

    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "examples" / "service")
    policy = run_path(str(folder / "policy.py"))
    model = ScriptedModel(a=[ToolCall("pay", {"cents": cents}), "Done."])
    async with System(Agent("a", tools=[pay]), model=model, hooks=[policy["Payments"]()]) as system:
        await system.run("Pay.", deps=policy["Shop"]("Acme", "A-", approval_from_cents=100, dollars_a_day=1))
    assert "Paid." not in model.requests[-1].last_text and "cents" in model.requests[-1].last_text


async def test_only_a_cancel_ends_a_run_and_no_disconnect_or_shutdown(tmp_path):
    async with Service(tmp_path, thinking_seconds=60) as service:
        async with service.http.post("/runs", json={"goal": "hello", "run_id": "left"}, headers=STREAMED) as response:
            await response.content.readline()
            response.close()
        await service.post("/runs", goal="hello", run_id="gone")
        await service.post("/runs/gone/cancel")
        assert (await service.outcome("gone"))["status"] == "cancelled"
        async with service.http.post("/runs", json={"goal": "hello", "run_id": "kept"}, headers=STREAMED):
            service.process.terminate()
            await asyncio.to_thread(service.process.wait, 30)
    async with Service(tmp_path) as service:
        for run_id in ("left", "kept"):
            assert (await service.outcome(run_id))["output"] == "Which order is this about?"


async def test_the_load_scripts_at_a_small_size(tmp_path):
    figures = await kills.measure(tmp_path, kills=2, clients=4)
    assert figures["accepted"] and not (figures["lost"] or figures["unpaid"] or figures["doubled"])
    assert (await soak.soak(200, None))["runs"] == {"completed": 192, "failed": 2, "cancelled": 6}
    (tmp_path / "health").mkdir()
    assert (await health.measure(tmp_path / "health", runs=5, thinking=0.7))["ms"]["probes"]


async def test_two_processes_share_the_desk_through_a_deploy(tmp_path):
    figures, faults = await fleet.measure(tmp_path, "sqlite", deploys=1, clients=2, processes=2)
    assert figures["deploys"] == 1 and figures["messages accepted"] >= 8
    assert not +faults
