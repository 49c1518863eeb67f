"""`/a2a` and the agent card, through the official client."""

import asyncio
from contextlib import aclosing

import httpx
import pytest
from a2a import types
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_data_parts, get_message_text, new_raw_part, new_url_part
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.routing import Mount

from remit import Agent, Blocked, Budget, Hook, System
from remit.serving import Limits, app
from remit.testing import FunctionModel
from remit.topologies import Router
from tests.remote_agents.desk import Desk, authenticate, client_of, headers_of, message, serving, state
from tests.remote_agents.sdk_agent import listening
from tests.web import shop

CARD = "/.well-known/agent-card.json"
EXTENSION = "urn:remit:a2a:1"


@pytest.fixture
async def desk(tmp_path):
    desk = Desk()
    async with serving(desk.root, journal=tmp_path / "j.db") as (desk.system, desk.url):
        yield desk


@pytest.fixture(params=["JSONRPC", "HTTP+JSON"])
def binding(request):
    return request.param


@pytest.fixture
async def client(desk, binding):
    async with client_of(desk.url, binding=binding) as client:
        yield client


async def gathered(events):
    """The task that a stream adds up to, by the SDK's own rules."""
    async for event in events:
        if event.HasField("task"):
            task = event.task
        elif event.HasField("status_update"):
            task.status.CopyFrom(event.status_update.status)
        else:
            append_artifact_to_task(task, event.artifact_update)
    return task


async def send(client, *contents, **fields):
    return await gathered(client.send_message(message(*contents, **fields)))


async def begun(client, *contents, **fields):
    async with aclosing(client.send_message(message(*contents, **fields))) as events:
        return (await anext(events)).task


def answer(task):
    [artifact] = task.artifacts
    return get_artifact_text(artifact, "") or get_data_parts(artifact.parts)[0]


def questions(task):
    return get_data_parts(task.status.message.parts)[0]["questions"]


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_task_is_a_run_and_a_context_is_a_conversation(desk, binding, streaming):
    async with client_of(desk.url, binding=binding, streaming=streaming) as client:
        first = await send(client, "Hello there", id="m1")
        second = await send(client, "Again", context_id=first.context_id)
        stored = await client.get_task(types.GetTaskRequest(id=first.id))
    assert (state(first), answer(first), answer(stored)) == ("completed", "So: Hello there", "So: Hello there")
    assert [(each.message_id, get_message_text(each)) for each in stored.history] == [("m1", "Hello there")]
    runs = await desk.system.journal.runs(conversation=first.context_id, principal="acme")
    assert [each.id for each in runs] == [second.id, first.id]


async def test_only_the_answer_is_streamed():
    is_following, chunks = asyncio.Event(), []

    async def reply(request):
        await is_following.wait()  # A task that ends at once comes whole, in the first event.
        return "Roses are red." if request.agent == "poet" else '{"agent": "poet", "confidence": 1}'

    async with (
        serving(Router("desk", [Agent("poet"), Agent("cook")]), model=FunctionModel(reply)) as (_, url),
        client_of(url) as client,
    ):
        async for each in client.send_message(message("A line.")):
            is_following.set()
            chunks.append(each.artifact_update)
    *written, last = (each for each in chunks if each.artifact.parts)
    assert "".join(get_artifact_text(each.artifact) for each in written) == "Roses are red."
    assert last.last_chunk and last.append and not get_artifact_text(last.artifact)


async def test_data_and_files_cross_whole(client):
    assert answer(await send(client, {"order": 17, "lines": ["a"]})) == {"order": 17, "lines": ["a"]}
    assert answer(await send(client, "files", new_raw_part(b"png", "image/png", "a.png"))) == ["a.png"]


async def test_a_message_that_is_sent_again_does_nothing(desk, client):
    tasks = await asyncio.gather(*(send(client, "ask", id="m/1 é") for _ in range(3)))
    assert len({task.id for task in tasks}) == 1 and desk.goals == ["ask"]
    assert (state(tasks[0]), questions(tasks[0])[0]["prompt"]) == ("input_required", "Name?")
    for task in [
        *await asyncio.gather(*(send(client, "Ada", id="m2", task_id=tasks[0].id) for _ in range(3))),
        await send(client, "Ada", id="m2", task_id=tasks[0].id),
    ]:
        assert get_message_text(task.status.message) == "Town?"
    for _ in range(2):
        assert answer(await send(client, "Ghent", id="m3", task_id=tasks[0].id)) == "Ada of Ghent"
    with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
        await send(client, "More", task_id=tasks[0].id)
    with pytest.raises(errors.UnsupportedOperationError, match="is taken"):
        await send(client, "Something else", id="m/1 é")


async def test_several_questions_are_answered_together_or_not_at_all(client):
    task = await send(client, "both")
    name, town = (each["id"] for each in questions(task))
    for bad in [{"id": town}, {"id": name, "text": "Twice"}, {"id": town, "txet": "Ghent"}]:
        with pytest.raises(errors.InvalidParamsError):
            await send(client, {"answers": [{"id": name, "text": "Lost"}, bad]}, task_id=task.id)
    answers = [{"id": town, "text": "Ghent"}, {"id": name, "text": "Ada"}]
    assert answer(await send(client, {"answers": answers}, task_id=task.id)) == ["Ada", "Ghent"]


async def test_only_a_caller_with_the_right_can_approve(desk, client, binding):
    task = await send(client, "refund")
    [question] = questions(task)
    assert (question["kind"], question["arguments"], question["may_answer"]) == ("approval", {"cents": 900}, False)
    for approval in (f"approve {question['id']}", {"answers": [{"id": question["id"], "approve": True}]}):
        with pytest.raises(A2AClientError, match="403"):
            await send(client, approval, task_id=task.id)
    async with client_of(desk.url, "boss", binding) as boss:
        with pytest.raises(errors.InvalidParamsError, match="approve a2a-"):
            await send(boss, "yes", task_id=task.id)
        assert not desk.refunds
        assert answer(await send(boss, f"Approve {question['id']}", task_id=task.id)) == "So: Refunded 900."
    assert [each.answer.by for each in await desk.system.journal.events(task.id) if hasattr(each, "answer")] == ["dana"]
    task = await send(client, "refund")
    assert "Too much" in answer(await send(client, f"deny {questions(task)[0]['id']} Too much", task_id=task.id))
    assert desk.refunds == [900]


async def test_a_second_principal_reaches_nothing_of_the_first(desk, client, binding):
    task = await send(client, "ask", id="m1")
    async with client_of(desk.url, "bolt", binding) as bolt:
        for id in (task.id, "no-such-task"):
            for attempt in [
                bolt.get_task(types.GetTaskRequest(id=id)),
                bolt.cancel_task(types.CancelTaskRequest(id=id)),
                gathered(bolt.subscribe(types.SubscribeToTaskRequest(id=id))),
                send(bolt, "Eve", task_id=id),
            ]:
                with pytest.raises(errors.TaskNotFoundError):
                    await attempt
        with pytest.raises(errors.UnsupportedOperationError, match="taken") as refusal:
            await send(bolt, "Hello", context_id=task.context_id)
        assert task.id not in str(refusal.value)
        assert not (await bolt.list_tasks(types.ListTasksRequest(context_id=task.context_id))).total_size
        own = await send(bolt, "ask", id="m1")
        with pytest.raises(errors.InvalidParamsError):
            await send(bolt, {"answers": [{"id": questions(task)[0]["id"], "text": "Eve"}]}, task_id=own.id)
        assert [each.id for each in (await bolt.list_tasks(types.ListTasksRequest())).tasks] == [own.id] != [task.id]
    assert (await client.get_task(types.GetTaskRequest(id=task.id))).status == task.status


async def test_any_process_serves_any_task(desk, client, binding, tmp_path):
    async with serving(Desk().root, journal=tmp_path / "j.db") as (_, url), client_of(url, binding=binding) as other:
        task = await send(client, "ask", id="m1")
        assert (await send(other, "ask", id="m1")).id == task.id
        await send(other, "Ada", id="m2", task_id=task.id)
        await send(client, "Ada", id="m2", task_id=task.id)
        assert answer(await send(client, "Ghent", task_id=task.id)) == "Ada of Ghent"

        task = await begun(client, "slow")
        events = other.subscribe(types.SubscribeToTaskRequest(id=task.id))
        assert state((await anext(events)).task) == "working"
        desk.go_on.set()
        *_, chunk, end = [each async for each in events]
        assert chunk.artifact_update.last_chunk and state(end.status_update) == "completed"


async def test_a_run_outlives_its_connection_and_can_be_cancelled(desk, client):
    task = await begun(client, "slow")
    await desk.working.wait()
    with pytest.raises(errors.UnsupportedOperationError, match="no question"):
        await send(client, "Hurry", task_id=task.id)
    assert state(await client.cancel_task(types.CancelTaskRequest(id=task.id))) == "canceled"
    done = await send(client, "Hello")
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(types.CancelTaskRequest(id=done.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await gathered(client.subscribe(types.SubscribeToTaskRequest(id=done.id)))


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_timer_needs_no_input_and_a_signal_does(desk, streaming):
    async with client_of(desk.url, streaming=streaming) as client:
        assert answer(await send(client, "nap")) == "So: nap"
        task = await send(client, "paid")
    assert (state(task), questions(task)[0]["signal"]) == ("input_required", "paid")


async def test_a_failure_keeps_its_cause_on_the_server(client):
    task = await send(client, "break")
    assert state(task) == "failed" and "db.internal" not in str(task) and not task.artifacts


async def test_a_message_that_a_hook_blocks_is_refused(binding):
    class Closed(Hook):
        def on_submit(self, goal, principal):
            raise Blocked("The desk is closed.")

    async with serving(Desk().root, hooks=[Closed()]) as (_, url), client_of(url, binding=binding) as client:
        with pytest.raises(errors.InvalidParamsError, match="The desk is closed"):
            await send(client, "Hello")


async def test_tasks_are_listed_in_pages_and_by_state(client):
    ids = [(await send(client, goal)).id for goal in ("One", "ask", "Two", "break", "Three")]
    request, listed = types.ListTasksRequest(page_size=2), []
    for _ in range(3):
        page = await client.list_tasks(request)
        listed += [task.id for task in page.tasks]
        request.page_token = page.next_page_token
    assert (listed, page.total_size, page.next_page_token) == (ids[::-1], 5, "")
    for wanted, found in [("INPUT_REQUIRED", [ids[1]]), ("FAILED", [ids[3]]), ("WORKING", []), ("REJECTED", [])]:
        page = await client.list_tasks(types.ListTasksRequest(status=f"TASK_STATE_{wanted}"))
        assert [task.id for task in page.tasks] == found


async def test_bad_requests_are_refused_and_start_nothing(desk, client):
    pushed = message("Hello")
    pushed.configuration.task_push_notification_config.url = f"{desk.url}/hook"
    for request, error in [
        (pushed, errors.PushNotificationNotSupportedError),
        (message(new_url_part(f"{desk.url}/file")), errors.ContentTypeNotSupportedError),
        (message(" "), errors.InvalidParamsError),
        (message(), errors.InvalidParamsError),
        (message("Hello", context_id="c" * 300), errors.InvalidParamsError),
        (message("Hello", metadata={EXTENSION: {"seconds": -1}}), errors.InvalidParamsError),
        (message("Hello", metadata={EXTENSION: {"to": "clerk"}}), errors.InvalidParamsError),
    ]:
        with pytest.raises(error):
            await gathered(client.send_message(request))
    with pytest.raises(errors.PushNotificationNotSupportedError):
        await client.list_task_push_notification_configs(types.ListTaskPushNotificationConfigsRequest(task_id="t"))
    assert not await desk.system.journal.runs()


async def test_a_callers_deadline_cannot_widen_the_budget():
    async with serving(Desk().root, budget=Budget(seconds=0.1)) as (_, url), client_of(url) as client:
        task = await send(client, "slow", metadata={EXTENSION: {"seconds": 3_600}})
    assert get_data_parts(task.status.message.parts)[0]["escalated"] == "deadline"


async def test_limits_are_those_of_the_app():
    desk, limits = Desk(), Limits(streams=1, body_bytes=1_000)
    headers = headers_of("acme") | {"A2A-Version": "1.0"}

    def call(text):
        sent = {"messageId": text[:9], "role": "ROLE_USER", "parts": [{"text": text}]}
        return http.post("/a2a", json={"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": sent}})

    async with serving(desk.root, limits=limits) as (_, url), httpx.AsyncClient(base_url=url, headers=headers) as http:
        waiting = asyncio.create_task(call("slow"))
        await desk.working.wait()
        refused = await call("Hello")
        assert (refused.status_code, refused.headers["retry-after"], desk.goals) == (503, "1", ["slow"])
        assert (await call("x" * 2_000)).status_code == 413
        waiting.cancel()
        while (refused := await call("Hello")).status_code == 503:
            pass  # Until the server has noticed that the first client has left.
        assert "So: Hello" in refused.text
        desk.go_on.set()


@pytest.mark.parametrize("path", ["/a2a", "/a2a/message:stream"])
async def test_a_silent_stream_is_kept_alive_as_the_limits_say(path):
    desk, headers = Desk(), headers_of("acme") | {"A2A-Version": "1.0"}
    body = {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "slow"}]}}
    if path == "/a2a":
        body = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": body}
    async with (
        serving(desk.root, limits=Limits(keep_alive=0.01)) as (_, url),
        httpx.AsyncClient(base_url=url, headers=headers, timeout=10) as http,  # The SDK's own pause is 15 seconds.
        http.stream("POST", path, json=body) as response,
    ):
        async for line in response.aiter_lines():
            if line.startswith(":"):
                desk.go_on.set()
    assert desk.go_on.is_set()


async def test_the_card_is_guarded_cached_and_knows_where_it_is_mounted():
    async with System(Desk().root) as system:
        mounts = [
            Mount("/closed", app(system, authenticate=authenticate)),
            Mount("/open", app(system, authenticate=authenticate, open_paths=[CARD])),
        ]
        async with listening(Starlette(routes=mounts)) as url, httpx.AsyncClient(base_url=url) as http:
            for refused in (http.get(f"/closed{CARD}"), http.post("/open/a2a"), http.get("/open/a2a/tasks")):
                assert (await refused).status_code == 401
            card = await http.get(f"/open{CARD}")
            assert "max-age" in card.headers["cache-control"] and "secret" not in card.text
            assert (card.json()["description"], *card.json()["securitySchemes"]) == ("Settles refunds.", "bearer")
            assert (await http.get(f"/open{CARD}", headers={"If-None-Match": card.headers["etag"]})).status_code == 304
            for binding in ("JSONRPC", "HTTP+JSON"):
                async with client_of(f"{url}/closed", binding=binding) as client:
                    assert answer(await send(client, "Hello")) == "So: Hello"


async def test_a_client_of_version_0_3_is_served(desk):
    interface = types.AgentInterface(url=f"{desk.url}/a2a", protocol_binding="JSONRPC", protocol_version="0.3")
    card = types.AgentCard(supported_interfaces=[interface], capabilities=types.AgentCapabilities(streaming=True))
    async with httpx.AsyncClient(headers=headers_of("acme")) as http:
        client = await create_client(card, ClientConfig(httpx_client=http))
        task = await send(client, "ask")
        await send(client, "Ada", task_id=task.id)
        assert answer(await send(client, "Ghent", task_id=task.id)) == "Ada of Ghent"


async def test_a_result_that_comes_later_is_found_from_the_task_that_began_it(binding):
    def data(task):
        return get_data_parts(task.status.message.parts)[0]

    async with serving(shop.clerk) as (system, url), client_of(url, "boss", binding) as client:
        first = await send(client, "ship {}")
        await system.until_idle()
        work = await client.get_task(types.GetTaskRequest(id=data(first)["background"][0]))
        assert (state(first), state(work), work.context_id) == ("completed", "input_required", first.context_id)
        verdict = f"approve {data(work)['questions'][0]['id']}"
        work = await send(client, verdict, task_id=work.id, context_id=work.context_id)
        await system.until_idle()
        report = await client.get_task(types.GetTaskRequest(id=data(work)["reported_by"]))
        assert (get_artifact_text(report.artifacts[0]), list(report.history)) == ("It has shipped.", [])
        listed = await client.list_tasks(types.ListTasksRequest(context_id=first.context_id))
        assert {task.id for task in listed.tasks} == {first.id, work.id, report.id}
