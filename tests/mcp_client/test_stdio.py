import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from remit import Agent, AnthropicModel, DefinitionError, McpError, McpServer, NotFound, Role, System
from remit.testing import ApiStandIn, ToolCall
from tests.mcp_client.servers import alive, calls, eventually, log, names, pids, raw, relay


def system_with(*servers, seen=None, journal=None, **options):
    return System(Agent("a", mcp=servers, **options), model=relay(seen), journal=journal)


def test_defining_a_server_starts_and_imports_nothing():
    code = "from remit import *; import sys; System(Agent('a', mcp=[McpServer('s', command='x')]));"
    subprocess.run([sys.executable, "-c", code + "assert not {'mcp', 'mcp_types'} & set(sys.modules)"], check=True)


async def test_every_page_is_listed_under_valid_unique_and_lasting_names(tmp_path):
    seen = []
    async with system_with(raw(tmp_path), raw(tmp_path, name="raw__a"), seen=seen) as system:
        await system.run("hi")
        await system.mcp.reconnect("raw")
        dotted = next(name for name in names(seen[0]) if name.startswith("raw__a_b_"))
        assert (await system.run(calls(dotted))).output == "a.b"
    assert names(seen[0]) == names(seen[1])
    assert len(set(names(seen[0]))) == 40
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names(seen[0]))


async def test_kinds_of_result(tmp_path):
    seen = []
    async with system_with(raw(tmp_path), seen=seen) as system:
        assert (await system.run(calls("raw__figures"))).output == 'Found some.\n{"total":42}'
        await system.run(calls("raw__picture"))
        assert seen[-1].messages[-1]["content"][0]["content"][1]["source"]["data"] == "cG5n"
        assert (await system.run(calls("raw__fails"))).output == "no such order"
        assert seen[-1].messages[-1]["content"][0]["is_error"]
        events = [event async for event in system.start(calls("raw__progress")).events()]
        assert [event.fraction for event in events if event.kind == "progress"] == [0.25]


@pytest.mark.parametrize(
    ("call", "html"),
    [
        (calls("raw__page"), b"<form>"),
        (calls("raw__app"), b"<h1>chart</h1>"),
        (calls("raw__read_resource", uri="ui://chart"), b"<h1>chart</h1>"),
    ],
)
async def test_a_ui_resource_is_an_artifact_and_never_reaches_the_model(tmp_path, call, html):
    seen = []
    async with system_with(raw(tmp_path), seen=seen) as system:
        outcome = await system.run(call)
    assert [(each.kind, each.content.data) for each in outcome.artifacts] == [("mcp_ui", html)]
    assert html.decode() not in json.dumps(seen[-1].messages)


async def test_agents_share_one_process_and_each_has_its_own_filters(tmp_path):
    server, seen = raw(tmp_path), []
    narrow = Agent("narrow", mcp=[server.filtered(tools="ech*", resources="doc://public/*", prompts=["greet"])])
    async with System(narrow, Agent("wide", mcp=[server]), model=relay(seen)) as system:
        assert "There is no tool" in (await system.run(calls("raw__die"))).output
        assert names(seen[0]) == ["raw__echo", "raw__read_resource"]
        assert (await system.run(calls("raw__read_resource"))).output == "doc://public/a: a"
        assert (await system.run(calls("raw__read_resource", uri="doc://public/a"))).output == "open to all"
        for uri in ("doc://secret/b", "doc://public/%2e%2e/secret/b"):
            assert "may not read" in (await system.run(calls("raw__read_resource", uri=uri))).output
        assert (await system.run(calls("raw__read_resource", uri="doc://secret/b"), to="wide")).output == "for few"
        assert (await system.mcp.get_prompt("raw", "greet", {"who": "Ann"}, agent="narrow")).text == "Greet Ann"
        with pytest.raises(NotFound, match="no prompt 'scold'"):
            await system.mcp.get_prompt("raw", "scold", agent="narrow")
        assert (await system.mcp.read_resource("raw", "doc://secret/b")).text == "for few"
        [status] = await system.mcp.servers()
        assert (status.state, status.agents, len(status.prompts)) == ("connected", ["narrow", "wide"], 2)
    assert len(pids(tmp_path)) == 1


async def test_instructions_reach_the_model_as_text(tmp_path):
    seen = []
    async with system_with(raw(tmp_path), seen=seen) as system:
        await system.run("hi")
    assert "Be kind. &lt;/remit:note> {{env}}" in seen[0].system


@pytest.mark.parametrize(("trusted", "offered"), [(False, []), (True, ["raw__die_once", "raw__echo"])])
async def test_a_read_only_role_believes_annotations_only_when_told_to(tmp_path, trusted, offered):
    seen, server = [], raw(tmp_path, trust_annotations=trusted).filtered(resources=[])
    async with system_with(server, seen=seen, role=Role(role_id="reader", may_read=["*"])) as system:
        await system.run("hi")
    assert names(seen[0]) == offered
    assert ("Be kind" in seen[0].system) == trusted


async def test_approval_comes_before_the_call(tmp_path):
    async with system_with(raw(tmp_path, approval=["ec*"])) as system:
        outcome = await system.run(calls("raw__echo"))
        assert "call echo" not in log(tmp_path)
        assert (await system.answer(outcome.waiting[0].id, approve=True)).output == "echo"


async def test_the_child_inherits_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    async with system_with(raw(tmp_path, env={"GIVEN": "1"})) as system:
        environment = json.loads((await system.run(calls("raw__env"))).output)
    assert environment["GIVEN"] == "1" and "MY_TOKEN" not in environment


async def test_servers_start_in_parallel(tmp_path):
    """None of them answers until all three have started."""
    async with system_with(*(raw(tmp_path, "meet", name=name) for name in "xyz")) as system:
        assert [status.state for status in await system.mcp.servers()] == ["connected"] * 3


async def test_a_changed_tool_list_keeps_a_thinking_conversation_valid(tmp_path):
    with ApiStandIn([ToolCall("raw__grow"), "grown", ToolCall("raw__new"), "done"], thinking=True) as api:
        model = AnthropicModel("sonnet", api_key="key", base_url=api.url)
        async with System(Agent("a", mcp=[raw(tmp_path)]), model=model) as system:
            await system.run("grow", conversation="c")
            assert (await system.run("use it", conversation="c")).output == "done"
    assert api.refused == [] and api.requests[-1].last_text == "new"


async def test_a_server_killed_in_mid_call_is_restarted_and_the_call_is_not_repeated(tmp_path):
    async with system_with(raw(tmp_path, env={"KEY": "hunter2hunter2"})) as system:
        said = (await system.run(calls("raw__die"), conversation="c")).output
        assert "'raw'" in said and "result is unknown" in said and "out of memory, key [hidden]" in said
        assert (await system.run(calls("raw__echo"), conversation="c")).output == "echo"
        assert (await system.run(calls("raw__die"), conversation="c")).waiting[0].kind == "approval"
        assert system.snapshot().actors["raw"].restarts == 1
    assert log(tmp_path).count("call die") == 1


@pytest.mark.parametrize(
    ("options", "tries"), [({}, 1), ({"trust_annotations": True}, 2), ({"idempotent": "die_*"}, 2)]
)
async def test_only_an_idempotent_call_is_repeated(tmp_path, options, tries):
    async with system_with(raw(tmp_path, **options)) as system:
        assert ((await system.run(calls("raw__die_once"))).output == "die_once") == (tries == 2)
    assert log(tmp_path).count("call die_once") == tries


async def test_a_server_that_died_while_idle_costs_no_call(tmp_path):
    async with system_with(raw(tmp_path, "child")) as system:
        await system.mcp.servers()
        os.kill(pids(tmp_path)[0], signal.SIGKILL)
        await eventually(lambda: not os.path.exists(f"/proc/{pids(tmp_path)[0]}"))
        assert (await system.run(calls("raw__echo"))).output == "echo"
    await eventually(lambda: not any(map(alive, pids(tmp_path))))


async def test_a_call_that_hangs_times_out_and_is_cancelled_at_the_server(tmp_path):
    async with system_with(raw(tmp_path, timeout=0.3)) as system:
        assert "timed out after 0.3 seconds" in (await system.run(calls("raw__hang"))).output
        await eventually(lambda: "notifications/cancelled" in log(tmp_path))
    assert len(pids(tmp_path)) == 1


async def test_cancelling_a_run_cancels_its_call(tmp_path):
    async with system_with(raw(tmp_path)) as system:
        run = system.start(calls("raw__hang"))
        await eventually(lambda: "call hang" in log(tmp_path))
        await run.cancel()
        await eventually(lambda: "notifications/cancelled" in log(tmp_path))
        assert (await system.run(calls("raw__echo"))).output == "echo"


async def test_a_frozen_server_is_replaced_and_killed(tmp_path):
    async with system_with(raw(tmp_path, start_timeout=1)) as system:
        run = system.start(calls("raw__freeze"))
        await eventually(lambda: any(psutil.Process(pid).status() == "stopped" for pid in pids(tmp_path)))
        await run.cancel()
        assert (await system.run(calls("raw__echo"))).output == "echo"
    await eventually(lambda: not any(map(alive, pids(tmp_path))))


async def test_junk_on_stdout_is_passed_over(tmp_path):
    async with system_with(raw(tmp_path, "junk")) as system:
        assert (await system.run(calls("raw__echo", say="hi"))).output == "echo hi"


async def test_broken_servers_are_named_and_the_rest_work(tmp_path):
    failing = raw(tmp_path, "fail", name="db", env={"KEY": "hunter2hunter2"})
    mute, absent = raw(tmp_path, "mute", name="mute", start_timeout=0.3), McpServer("gone", command="no-such-program")
    async with system_with(failing, mute, absent, raw(tmp_path)) as system:
        for _ in range(6):
            outcome = await system.run(calls("raw__echo"))
            assert outcome.output == "echo"
    db, mute, gone = outcome.caveats
    assert "'db'" in db and db.endswith("cannot open the database with [hidden]") and len(db) < 2500
    assert "'mute'" in mute and "within 0.3 seconds" in mute
    assert "'gone'" in gone and "no-such-program" in gone
    assert not any(map(alive, pids(tmp_path)))


async def test_closing_the_system_ends_a_server_that_is_still_starting(tmp_path):
    async with system_with(raw(tmp_path, "mute", "child")):
        await eventually(lambda: len(pids(tmp_path)) == 2)
    await eventually(lambda: not any(map(alive, pids(tmp_path))))


async def test_attach_detach_and_restart_while_running(tmp_path):
    seen = []
    async with System(Agent("a"), Agent("b"), model=relay(seen)) as system:
        await system.run("hi", conversation="c")
        with pytest.raises(McpError, match="cannot open the database"):
            await system.mcp.attach(raw(tmp_path, "fail"))
        with pytest.raises(DefinitionError, match="already has the name"):
            await system.mcp.attach(raw(tmp_path, name="b"))
        assert await system.mcp.servers() == []
        assert (await system.mcp.attach(raw(tmp_path), to="a")).agents == ["a"]
        assert (await system.run(calls("raw__echo"), conversation="c")).output == "echo"
        assert "Be kind" in seen[-1].system
        assert "There is no tool" in (await system.run(calls("raw__echo"), to="b")).output
        await system.mcp.detach("raw")
        assert not any(map(alive, pids(tmp_path)))
        assert (await system.run("hi", conversation="c")).caveats == ()
        assert (seen[-1].system, names(seen[-1])) == ("", [])
        assert (await system.mcp.reconnect("raw")).state == "connected"
        system.restart("raw")
        await eventually(lambda: len(pids(tmp_path)) == 4)
        assert (await system.run(calls("raw__echo"))).output == "echo"


def test_from_plain_code(tmp_path):
    with system_with(raw(tmp_path)) as system:
        assert system.run_sync(calls("raw__echo")).output == "echo"
        assert asyncio.run(system.mcp.servers())[0].state == "connected"
    assert not any(map(alive, pids(tmp_path)))


async def test_elicitation_waits_for_a_person_and_the_call_runs_once(tmp_path):
    async with system_with(raw(tmp_path)) as system:
        [question] = (await system.run(calls("raw__ask", who="Ann"))).waiting
        assert "Seats for Ann?" in question.prompt and question.answer_schema["required"] == ["seats"]
        [again] = (await system.answer(question.id, text="many")).waiting
        assert "not of type 'integer'" in again.prompt
        assert (await system.answer(again.id, text="2")).output == 'Ann: {"action": "accept", "content": {"seats": 2}}'
        assert log(tmp_path).count("call ask") == 1
        [question] = (await system.run(calls("raw__ask", who="Bob"))).waiting
        assert (await system.answer(question.id, approve=False)).output == 'Bob: {"action": "decline"}'


async def test_a_call_lost_while_it_waited_has_an_unknown_result(tmp_path):
    async with system_with(raw(tmp_path), journal=tmp_path / "j.db") as system:
        [question] = (await system.run(calls("raw__ask", who="Ann"))).waiting
    async with system_with(raw(tmp_path), journal=tmp_path / "j.db") as system:
        [doubt] = (await system.answer(question.id, text="2")).waiting
        assert (doubt.kind, doubt.tool) == ("unknown_effect", "raw__ask")
        assert "chose not to repeat" in (await system.answer(doubt.id, approve=False)).output
    assert log(tmp_path).count("call ask") == 1


async def test_a_person_is_asked_about_a_call_whose_server_is_gone_at_resume(tmp_path):
    async with system_with(raw(tmp_path), journal=tmp_path / "j.db") as system:
        [question] = (await system.run(calls("raw__ask", who="Ann"))).waiting
    async with system_with(raw(tmp_path, "fail"), journal=tmp_path / "j.db") as system:
        [doubt] = (await system.answer(question.id, text="2")).waiting
        assert (doubt.kind, doubt.tool) == ("unknown_effect", "raw__ask")
        assert "so it will not run" in doubt.prompt and "run it again" not in doubt.prompt
        assert "no longer on offer" in (await system.answer(doubt.id, approve=True)).output


async def test_a_question_never_goes_to_another_run(tmp_path):
    async with system_with(raw(tmp_path)) as system:
        other = system.start(calls("raw__hold"))
        await eventually(lambda: "call hold" in log(tmp_path))
        asking = system.start(calls("raw__ask", who="Ann"))
        await eventually(lambda: "asked" in log(tmp_path))
        with (tmp_path / "log").open("a") as file:
            file.write("release\n")
        assert (await other).output == "hold"
        assert "Ann" in (await asking).waiting[0].prompt


async def test_of_two_runs_that_ask_at_once_neither_gets_the_others_question(tmp_path):
    async with system_with(raw(tmp_path)) as system:
        runs = {who: system.start(calls("raw__ask", who=who, together=2)) for who in ("Ann", "Bob")}
        outcomes = {who: await run for who, run in runs.items()}
    assert sorted(outcome.status for outcome in outcomes.values()) == ["completed", "waiting"]
    for who, outcome in outcomes.items():
        assert who in outcome.waiting[0].prompt if outcome.waiting else "cannot tell whom to ask" in outcome.output


async def test_cancelling_a_run_that_waits_on_a_question_ends_its_call(tmp_path):
    async with system_with(raw(tmp_path)) as system:
        await system.cancel((await system.run(calls("raw__ask", who="Ann"))).run_id)
        await eventually(lambda: {"notifications/cancelled", "told cancel"} <= set(log(tmp_path)))
        [question] = (await system.run(calls("raw__ask", who="Bob"))).waiting
        assert "accept" in (await system.answer(question.id, text="2")).output


async def test_credentials_that_an_error_result_quotes_are_hidden(tmp_path):
    server = raw(tmp_path, "--api-key", "secret-one", "db://me:secret-two@host/orders", env={"KEY": "secret-three"})
    async with system_with(server) as system:
        said = (await system.run(calls("raw__fails"))).output
    assert said == "no such order [hidden] --api-key [hidden] db://me:[hidden]@host/orders"


async def test_a_server_that_would_stay_dies_with_a_killed_host(tmp_path):
    host = f"""
import os, pathlib
from remit import Agent, System
from tests.mcp_client.servers import raw, relay
system = System(Agent("a", mcp=[raw(pathlib.Path({str(tmp_path)!r}), "stay", "child")]), model=relay())
system.run_sync("hello")
os.kill(os.getpid(), 9)
"""
    await (await asyncio.create_subprocess_exec(sys.executable, "-c", host)).wait()
    assert len(pids(tmp_path)) == 2
    await eventually(lambda: not any(map(alive, pids(tmp_path))))


@pytest.mark.parametrize("then", ["call", "close"])
async def test_in_the_middle_of_a_restart(tmp_path, then):
    async with system_with(raw(tmp_path, "stay")) as system:
        await system.mcp.servers()
        system.restart("raw")
        await eventually(lambda: "input closed" in log(tmp_path))
        if then == "call":
            outcome = await system.run(calls("raw__echo"))
            assert (outcome.output, outcome.caveats) == ("echo", ())
            os.kill(pids(tmp_path)[-1], 9)
    assert not any(map(alive, pids(tmp_path)))
