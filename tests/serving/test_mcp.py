import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from remit import Agent, DefinitionError, Journal, System, ask_human, tool
from remit.cli import main
from remit.serving import mcp_server, serve_http
from remit.testing import ApiStandIn, FunctionModel, ToolCall
from remit.topologies import Peers
from tests.cards.helpers import card, write

SERVED = str(Path(__file__).with_name("served.py"))
SERVE = ["-m", "remit", "serve", "--mcp", "--journal", "journal.db"]
ANN, BOB = "ann-0123456789abcdef", "bob-0123456789abcdef"
both_versions = pytest.mark.parametrize("mode", ["legacy", "auto"])


@contextmanager
def listening(folder, *args, **env):
    command = [sys.executable, *SERVE, "--http", "--port", "0", *args]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("serving MCP at http://127.0.0.1:"), line + process.stderr.read()
            yield line.split()[-1]
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def url(folder):
    (folder / "tokens").write_bytes(f"\ufeff# clients\r\nann {ANN}\r\n\r\nbob\t{BOB} \r\n".encode())
    with listening(folder, SERVED, "--token-file", "tokens") as url:
        yield url


@asynccontextmanager
async def connect(url, mode="auto", token=ANN, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode, **options) as client,
    ):
        assert (client.protocol_version >= "2026-07-28") == (mode == "auto")
        yield client


def person(*replies):
    left = list(replies)

    async def fill_in(context, params):
        fill_in.shown.append(params.message)
        reply = left.pop(0)
        return ElicitResult(action=reply) if isinstance(reply, str) else ElicitResult(action="accept", content=reply)

    fill_in.shown = []
    return fill_in


async def call(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    return (result.structured_content or {}) | {"is_error": result.is_error, "text": result.content[0].text}


async def cancel_a_hanging_call(client, name, folder):
    hanging = asyncio.Event()

    async def on_progress(progress, total, message):
        if message.endswith(": hanging"):
            hanging.set()

    calling = asyncio.create_task(client.call_tool(name, {"message": "hang {}"}, progress_callback=on_progress))
    await hanging.wait()
    calling.cancel()
    async with Journal(folder / "journal.db") as journal, asyncio.timeout(20):
        while (status := (await journal.runs(limit=1))[0].status) == "running":
            await asyncio.sleep(0.01)
    assert status == "cancelled"
    (folder / "unwound.txt").unlink()


@both_versions
async def test_stdio(mode, tmp_path):
    server = StdioServerParameters(
        command=sys.executable, args=[*SERVE, f"{SERVED}:helper"], cwd=tmp_path, env=dict(os.environ)
    )
    strays, asked = [], person({"approve": True})

    async def on_message(message):
        if isinstance(message, Exception):
            strays.append(message)

    with open(tmp_path / "stderr", "w") as errors:
        options = {"message_handler": on_message, "elicitation_callback": asked}
        async with Client(stdio_client(server, errlog=errors), mode=mode, **options) as client:
            assert (client.protocol_version >= "2026-07-28") == (mode == "auto")
            tools = (await client.list_tools()).tools
            assert [each.name for each in tools] == ["helper", "remit_answer", "remit_resume", "remit_cancel"]
            assert tools[0].description == "Helps."
            assert (await call(client, "helper", message="noisy {}"))["text"] == "result: quiet"
            assert (await call(client, "helper", message='refund {"cents": 7}'))["text"] == "result: refunded 7"
            await cancel_a_hanging_call(client, "helper", tmp_path)
    assert not strays
    assert (tmp_path / "stderr").read_text().count("noise") == 4
    assert asked.shown == ['helper asks: Run refund?\n{\n  "cents": 7\n}']


@both_versions
async def test_a_result_carries_the_ownership_record_and_progress(url, mode):
    seen = []

    async def on_progress(progress, total, message):
        seen.append((progress, message))

    async with connect(url, mode, elicitation_callback=person({"approve": True})) as client:
        result = await client.call_tool("desk", {"message": "refund me"}, progress_callback=on_progress)
    record = result.structured_content
    assert not result.is_error
    assert [part.text for part in result.content] == ["result: refunded 5", f"conversation: {record['conversation']}"]
    assert (record["status"], record["final_owner"], record["handoff_depth"]) == ("completed", "refunds", 1)
    assert [(move["source"], move["target"], move["reason"]) for move in record["handoffs"]] == [
        ("triage", "refunds", "money")
    ]
    assert {"triage → refunds", "refunds calls refund"} <= {message for _, message in seen}
    assert mode == "auto" or [step for step, _ in seen] == list(range(1, len(seen) + 1))


@both_versions
async def test_cancelling_over_http_cancels_the_run(url, folder, mode):
    async with connect(url, mode) as client:
        await cancel_a_hanging_call(client, "desk", folder)


async def test_outputs_caveats_and_failures(url):
    async with connect(url) as client:
        typed = await client.call_tool("twice", {"message": "go"})
        assert typed.structured_content["output"] == {"parts": ["echo: go 1", "echo: go 2"]}
        assert "Caveat: twice: only two were asked" in typed.content[1].text
        failed = await call(client, "desk", message="crash")
        assert (failed["is_error"], failed["status"], failed["output"]) == (True, "failed", None)
        assert "operator can see why" in failed["text"] and "the model broke" not in json.dumps(failed)
        spent = await call(client, "brief", message="whoami {}")
        assert (spent["is_error"], spent["status"], spent["final_owner"]) == (True, "escalated", None)
        assert (await call(client, "odd", message="go"))["text"].startswith("caf")


async def test_bad_calls_are_named(url):
    async with connect(url) as client:
        for arguments, cause in [
            ({}, "message: Field required"),
            ({"message": 3}, "message: Input should be a valid string"),
            ({"message": " "}, "the goal is empty"),
            ({"message": "hi", "run_id": "x"}, "run_id: Extra inputs"),
        ]:
            result = await call(client, "desk", **arguments)
            assert result["is_error"] and cause in result["text"]
        with pytest.raises(MCPError, match="There is no tool 'refunds'"):
            await client.call_tool("refunds", {"message": "a member is not served"})


@both_versions
async def test_a_conversation_is_reached_only_with_its_handle_and_token(url, folder, mode):
    async with connect(url, mode) as ann:
        handle = (await call(ann, "desk", message="a secret"))["conversation"]
        assert (await call(ann, "desk", message="recall"))["text"] == "recall"
    async with connect(url, mode) as ann, connect(url, mode, BOB) as bob:
        assert "a secret" in (await call(ann, "desk", message="recall", conversation=handle))["text"]
        waiting = await call(ann, "desk", message="refund me", conversation=handle)
        question = waiting["waiting"][0]["id"]
        async with Journal(folder / "journal.db") as journal:
            stored = (await journal.runs(limit=1))[0].conversation
        for client, guess in [(bob, handle), (ann, stored), (ann, waiting["run_id"]), (ann, "default")]:
            for name, arguments in [
                ("desk", {"message": "recall"}),
                ("remit_resume", {}),
                ("remit_cancel", {}),
                ("remit_answer", {"question_id": question, "approve": False}),
            ]:
                refused = await call(client, name, conversation=guess, **arguments)
                assert refused["is_error"] and refused["text"].startswith("There is no such conversation")
        other = (await call(ann, "desk", message="refund me"))["conversation"]
        refused = await call(ann, "remit_answer", conversation=other, question_id=question, approve=False)
        assert "no such open question" in refused["text"]
        assert (await call(ann, "remit_resume", conversation=handle))["waiting"] == waiting["waiting"]


async def post(url, **headers):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    headers = {"Accept": "application/json, text/event-stream"} | headers
    async with httpx2.AsyncClient(trust_env=False) as http:
        body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        return (await http.post(url, json=body, headers=headers)).status_code


async def test_a_token_is_required_once_there_is_one(url):
    assert await post(url, Authorization=f"Bearer {ANN}") == 200
    assert await post(url) == 401
    for wrong in (ANN[:-1], ANN + "0", "ann"):
        assert await post(url, Authorization=f"Bearer {wrong}") == 401


async def test_the_token_in_the_environment_is_kept_from_tools(tmp_path):
    with listening(tmp_path, f"{SERVED}:helper", REMIT_TOKEN=ANN) as url:
        assert await post(url) == 401
        async with connect(url) as client:
            assert (await call(client, "helper", message="whoami {}"))["text"] == "result: client None"


@pytest.mark.parametrize(
    ("arguments", "token", "cause"),
    [
        (["--http", "--host", "0.0.0.0"], None, "needs a token"),
        (["--http", "--host", ""], None, "needs a token"),
        (["--http", "--host", "localhost.example"], None, "needs a token"),
        (["--http"], "", "16 or more"),
        (["--http"], "short", "16 or more"),
        (["--http", "--port", "70000"], None, "a port is from"),
        (["--port", "0"], None, "--port goes with --http"),
        (["--http", "--token-file", os.devnull], None, "null"),
    ],
)
def test_unsafe_options_are_refused_before_anything_binds(arguments, token, cause, monkeypatch, capsys):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("a socket was bound"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.delenv("REMIT_TOKEN", raising=False) if token is None else monkeypatch.setenv("REMIT_TOKEN", token)
    assert main(["serve", "never_imported.py", "--mcp", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_a_token_cannot_be_given_on_the_command_line(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "never_imported.py", "--mcp", "--http", "--token", ANN])
    assert "unrecognized arguments: --token" in capsys.readouterr().err


@pytest.fixture
async def system(tmp_path):
    paid = []

    @tool(approval=True)
    async def pay(cents: int) -> str:
        """Pay."""
        paid.append(cents)
        return "paid"

    async def reply(request):
        if request.last_text.isdigit():
            return [ToolCall("pay", {"cents": n}) for n in range(int(request.last_text))]
        return ToolCall("ask_human", {"question": "Which?"}) if request.last_text == "ask" else request.last_text

    clerk = Agent("clerk", tools=[pay, ask_human])
    async with System(clerk, model=FunctionModel(reply), journal=tmp_path / "journal.db") as system:
        system.paid = paid
        yield system


async def test_loopback_refuses_a_rebound_name(system, monkeypatch):
    ready = asyncio.Future()
    serving = asyncio.create_task(serve_http(mcp_server(system), port=0, on_ready=ready.set_result))
    url = await ready
    assert await post(url) == 200
    for version in ("2025-11-25", "2026-07-28"):
        assert await post(url, Host="rebound.example", **{"MCP-Protocol-Version": version}) == 421
        assert await post(url, Origin="http://rebound.example", **{"MCP-Protocol-Version": version}) == 403
    serving.cancel()
    await asyncio.wait([serving])
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("a socket was bound"))
    with pytest.raises(DefinitionError, match="needs a token"):
        await serve_http(mcp_server(system), host="0.0.0.0")


async def test_other_programs_runs_are_out_of_reach(system):
    theirs = await system.run("ask", conversation="theirs")
    async with Client(mcp_server(system, caller_approves=True)) as client:
        assert "no such conversation" in (await call(client, "clerk", message="hi", conversation="theirs"))["text"]
        mine = (await call(client, "clerk", message="ask"))["conversation"]
        refused = await call(client, "remit_answer", conversation=mine, question_id=theirs.waiting[0].id, text="x")
        assert "no such open question" in refused["text"]
    assert (await system.journal.outcome(theirs.run_id)).status == "waiting"


async def test_the_caller_cannot_approve_for_a_person(system):
    async with Client(mcp_server(system)) as client:
        waiting = await call(client, "clerk", message="1")
        handle, question = waiting["conversation"], waiting["waiting"][0]["id"]
        assert waiting["is_error"] and f"remit answer TARGET {question}" in waiting["text"]
        for answer in ({"approve": True}, {"text": "yes"}):
            refused = await call(client, "remit_answer", conversation=handle, question_id=question, **answer)
            assert refused["is_error"] and "Only a person" in refused["text"]
        assert "unfinished run" in (await call(client, "clerk", message="hi", conversation=handle))["text"]
        assert system.paid == []
        await system.answer(question, approve=True)
        assert (await call(client, "remit_resume", conversation=handle))["output"] == "paid"
    assert system.paid == [0]


@pytest.mark.parametrize(
    ("message", "answer", "caller_approves", "output"),
    [
        ("ask", {"text": "the blue one"}, False, "the blue one"),
        ("1", {"approve": False}, False, "A person denied"),
        ("1", {"approve": True}, True, "paid"),
    ],
)
async def test_what_the_caller_may_answer(system, message, answer, caller_approves, output):
    async with Client(mcp_server(system, caller_approves=caller_approves)) as client:
        waiting = await call(client, "clerk", message=message)
        where = {"conversation": waiting["conversation"], "question_id": waiting["waiting"][0]["id"]}
        assert (await call(client, "remit_answer", **where, **answer))["output"].startswith(output)
        assert (await call(client, "remit_answer", **where, **answer))["is_error"]


async def test_a_caller_may_not_decline_an_unknown_effect(tmp_path):
    started = asyncio.Event()

    async def payout():
        started.set()
        await asyncio.Event().wait()

    replies = FunctionModel(lambda request: ToolCall("payout") if request.last_text == "pay" else "Hello.")
    payer, journal = Agent("payer", model=replies, tools=[payout]), tmp_path / "j.db"
    async with System(payer, journal=journal, drain=0) as system, Client(mcp_server(system)) as client:
        handle = (await call(client, "payer", message="hi"))["conversation"]
        paying = asyncio.create_task(call(client, "payer", message="pay", conversation=handle))
        await started.wait()
        await system.aclose(0)
        await paying
    async with System(payer, journal=journal) as system, Client(mcp_server(system)) as client:
        waiting = await call(client, "remit_resume", conversation=handle)
        [question] = await system.journal.questions()
        assert question.kind == "unknown_effect" and "To decline" not in waiting["text"]
        refused = await call(client, "remit_answer", conversation=handle, question_id=question.id, approve=False)
        assert "Only a person" in refused["text"] and await system.journal.questions() == [question]


async def test_cancelling_a_waiting_run_frees_its_conversation(system):
    async with Client(mcp_server(system)) as client:
        handle = (await call(client, "clerk", message="1"))["conversation"]
        cancelled = await call(client, "remit_cancel", conversation=handle)
        assert (cancelled["status"], cancelled["is_error"]) == ("cancelled", False)
        await system.journal.prune(0)
        assert (await call(client, "clerk", message="hi", conversation=handle))["output"] == "hi"


@both_versions
async def test_forms(system, mode):
    asked = person("cancel", {}, "decline", {"approve": False}, {"text": "blue"}, *[{"approve": True}] * 12)
    async with Client(mcp_server(system), mode=mode, elicitation_callback=asked) as client:
        closed = await call(client, "clerk", message="1")
        assert (closed["status"], closed["is_error"]) == ("waiting", True)
        assert (await call(client, "remit_resume", conversation=closed["conversation"]))["status"] == "waiting"
        assert "denied" in (await call(client, "remit_resume", conversation=closed["conversation"]))["output"]
        assert "denied" in (await call(client, "clerk", message="1"))["output"]
        assert system.paid == []
        assert (await call(client, "clerk", message="ask"))["output"] == "blue"
        many = await call(client, "clerk", message="12")
        if mode == "auto":
            many = await call(client, "remit_resume", conversation=many["conversation"])
        assert many["output"] == "paid"
    assert sorted(system.paid) == list(range(12))


async def test_a_waiting_run_outlives_its_server(tmp_path):
    with listening(tmp_path, f"{SERVED}:desk") as url:
        async with connect(url) as client:
            handle = (await call(client, "desk", message="refund me"))["conversation"]
    with listening(tmp_path, f"{SERVED}:desk") as url:
        async with connect(url, elicitation_callback=person({"approve": True})) as client:
            assert (await call(client, "remit_resume", conversation=handle))["output"] == "result: refunded 5"
    assert (tmp_path / "refunds.txt").read_text() == "5\n"


@both_versions
async def test_stopping_the_server_cancels_an_open_call_without_waiting_for_it(tmp_path, mode):
    command = [sys.executable, *SERVE, "--http", "--port", "0", f"{SERVED}:helper"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:

        async def stop(progress, total, message):
            if "hanging" in message:
                process.terminate()

        with pytest.RaisesGroup(MCPError, flatten_subgroups=True, allow_unwrapped=True):
            async with connect(process.stderr.readline().split()[-1], mode) as client:
                await client.call_tool("helper", {"message": "hang {}"}, progress_callback=stop)
        logged = process.stderr.read()
    assert "Traceback" not in logged and "timeout" not in logged and process.returncode == 0
    assert (tmp_path / "unwound.txt").exists()
    async with Journal(tmp_path / "journal.db") as journal:
        assert [run.status for run in await journal.runs()] == ["cancelled"]


async def test_a_folder_of_cards_is_served_with_a_tool_for_each_root(tmp_path):
    folder = write({"poet.md": card("description: Writes verse."), "critic.md": card()}, tmp_path / "team")
    with ApiStandIn(["Roses are red."]) as api:
        env = {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "key"}
        server = StdioServerParameters(command=sys.executable, args=[*SERVE, str(folder)], cwd=tmp_path, env=env)
        async with Client(stdio_client(server)) as client:
            listed = {each.name: each.description for each in (await client.list_tools()).tools}
            record = (await client.call_tool("poet", {"message": "Go"})).structured_content
    assert listed["poet"] == "Writes verse." and "critic" in listed
    assert (record["output"], record["final_owner"]) == ("Roses are red.", "poet")


async def test_a_client_with_no_token_is_the_operator_and_is_told_why_a_run_failed():
    model = FunctionModel(lambda request: 1 / 0)
    async with System(Agent("a"), model=model) as system, Client(mcp_server(system)) as client:
        failed = await call(client, "a", message="go")
    assert "ZeroDivisionError" in failed["text"] and "Traceback" not in json.dumps(failed)


async def test_the_approval_of_a_peers_background_call_can_be_answered_after_another_message():
    @tool(approval=True, background=True)
    async def refund() -> str:
        return "paid"

    model = FunctionModel(lambda request: ToolCall("refund") if request.last_text == "refund" else "Fine.")
    desk = Peers("desk", [Agent("clerk", tools=[refund]), Agent("other")])
    async with System(desk, model=model) as system, Client(mcp_server(system, caller_approves=True)) as client:
        handle = (await call(client, "desk", message="refund"))["conversation"]
        await system.until_idle()
        await call(client, "desk", message="Any news?", conversation=handle)
        [question] = (await call(client, "remit_resume", conversation=handle))["waiting"]
        done = await call(client, "remit_answer", conversation=handle, question_id=question["id"], approve=True)
    assert done["output"] == "paid"
