import asyncio
import re
import sys

import psutil
import pytest

from remit import Agent, Role, Shell, System, ask_human
from remit.actors.tools.workspace import process, shell
from remit.testing import ScriptedModel, ToolCall
from tests.tools.workbench import workbench

# Leaves a grandchild that ignores SIGTERM, and says which.
STUBBORN = "(trap '' TERM; echo $BASHPID > draft; mv draft pid; exec sleep 100) & wait"
CHAT = {"conversation": "c"}


@pytest.fixture
async def bench(tmp_path):
    async with workbench(Shell(tmp_path, approval=False)) as bench:
        yield bench


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def started(folder):
    await until((folder / "pid").exists)
    return int((folder / "pid").read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def background(bench, command, options=CHAT):
    return re.search(r"process_id (\w+)", await bench.ok("bash", options, command=command, run_in_background=True))[1]


async def test_output_and_status(bench, tmp_path):
    assert await bench.ok("bash", command="pwd; cat; echo err >&2") == f"{tmp_path}\nerr\n[exit status 0]"
    assert await bench.refused("bash", command=r"printf '\xff'; exit 3") == "\ufffd\n[exit status 3]"
    assert await bench.refused("bash", command="kill -9 $$") == "[exit status 137]"


async def test_approval_is_the_default(tmp_path):
    async with workbench(Shell(tmp_path)) as bench:
        for approve in (False, True):
            [question] = (await bench.start("bash", command="touch ran")).waiting
            assert question.arguments == {"command": "touch ran"} and not (tmp_path / "ran").exists()
            await bench.system.answer(question.id, approve=approve)
            assert (tmp_path / "ran").exists() == approve


async def test_a_role_can_withhold_the_shell(tmp_path):
    async with workbench(Shell(tmp_path), role=Role(role_id="editor", may_write=["files"])) as bench:
        assert "may not use" in await bench.refused("bash", command="true")


async def test_only_named_variables_are_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "made-up")
    async with workbench(Shell(tmp_path, approval=False, env={"GIVEN": "yes"})) as bench:
        assert await bench.ok("bash", command="echo ${SHOP_TOKEN-unset} $GIVEN") == "unset yes\n[exit status 0]"


async def test_long_output_keeps_both_ends_and_a_flood_keeps_its_end(bench):
    shown = await bench.ok("bash", command="seq 20000")
    assert shown.startswith("1\n2\n") and "\n20000\n" in shown and "[92,894 bytes left out]" in shown
    flood = await bench.ok("bash", command="yes | head -c 20000000; echo end")
    assert "[19,984,004 bytes left out]" in flood and "y\nend\n" in flood and len(flood) < 16_100


async def test_a_timeout_ends_the_group_and_leaves_the_result_unknown(tmp_path):
    async with workbench(Shell(tmp_path, approval=False, timeout=0.5)) as bench:
        command = f"echo so far; {STUBBORN}"
        assert "so far\n[stopped at the time limit of 0.5 s]" in await bench.refused("bash", CHAT, command=command)
        pid = await started(tmp_path)
        await until(lambda: is_gone(pid))
        assert (await bench.start("bash", CHAT, command=command)).status == "waiting"


@pytest.mark.parametrize("prefix", ["", "trap '' TERM; "])
async def test_cancel_ends_the_group(bench, tmp_path, prefix, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    run = bench.start("bash", command=prefix + STUBBORN)
    pid = await started(tmp_path)
    await run.cancel()
    await until(lambda: is_gone(pid))
    assert (await run).status == "cancelled"


async def test_what_a_command_leaves_running_is_stopped(bench):
    pid = int((await bench.ok("bash", command="sleep 100 & echo $!")).split()[0])
    await until(lambda: is_gone(pid))


async def test_background_processes_belong_to_their_conversation(bench, tmp_path):
    id = await background(bench, "echo first; echo $$ > pid; until [ -e go ]; do sleep 0.01; done; echo second")
    await until((tmp_path / "pid").exists)
    assert await bench.ok("process", CHAT, process_id=id, action="wait", wait_sec=0) == "first\n[still running]"
    for stranger in ({"conversation": "other"}, {"run_id": "c"}):
        assert "No background process" in await bench.refused("process", stranger, process_id=id, action="stop")
    assert await bench.ok("process", action="list") == "There are none."
    (tmp_path / "go").touch()
    assert await bench.ok("process", CHAT, process_id=id, action="wait") == "second\n[exit status 0]"
    assert f"{id} [exit status 0]" in await bench.ok("process", CHAT, action="list")
    read = {"process_id": id, "action": "read_output"}
    assert await bench.ok("process", CHAT, **read, offset=1, limit=3) == "irs\n[bytes 1 to 4 of 13; exit status 0]"
    assert (await bench.ok("process", CHAT, **read, query="sec")).startswith("second\n[7 of 7")


@pytest.mark.parametrize("ending", ["stop", "time limit", "shutdown"])
async def test_a_background_process_ends(tmp_path, ending):
    seconds = 0.5 if ending == "time limit" else 100
    tasks = asyncio.all_tasks()
    async with workbench(Shell(tmp_path, approval=False, background_timeout=seconds)) as bench:
        id = await background(bench, STUBBORN)
        pid = await started(tmp_path)
        if ending != "shutdown":
            report = await bench.ok("process", CHAT, process_id=id, action="stop" if ending == "stop" else "wait")
            assert ("exit status 143" if ending == "stop" else ending) in report
            await until(lambda: is_gone(pid))
    await until(lambda: is_gone(pid))
    assert asyncio.all_tasks() <= tasks


async def test_background_processes_are_limited(bench, monkeypatch):
    monkeypatch.setattr(shell, "MAX_BACKGROUND", 2)
    first, second = await background(bench, "sleep 100"), await background(bench, "sleep 101")
    assert "the limit" in await bench.refused("bash", CHAT, command="true", run_in_background=True)
    await bench.ok("process", CHAT, process_id=first, action="stop")
    third = await background(bench, "sleep 102")
    assert re.findall(r"^\w+", await bench.ok("process", CHAT, action="list"), re.MULTILINE) == [second, third]


async def test_commands_die_with_a_killed_host(tmp_path):
    host = f"""
from remit import Agent, Shell, System
from remit.testing import FunctionModel, ToolCall
model = FunctionModel(lambda request: ToolCall("bash", {{"command": {STUBBORN!r}}}))
System(Agent("worker", tools=[Shell(approval=False)]), model=model).run_sync("go")
"""
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", host, cwd=tmp_path)
    try:
        pid = await started(tmp_path)
    finally:
        child.kill()
        await child.wait()
    await until(lambda: is_gone(pid))


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
async def test_without_a_conversation_a_background_process_lasts_as_long_as_its_run(tmp_path, ending):
    start = ToolCall("bash", {"command": "echo $$ > draft; mv draft pid; exec sleep 100", "run_in_background": True})
    model = ScriptedModel(a=[start, ToolCall("ask_human", {"question": "Go on?"}), *["Done"] * (ending == "completed")])
    async with System(Agent("a", tools=[Shell(tmp_path, approval=False), ask_human]), model=model) as system:
        waiting = await system.run("Serve")
        assert not is_gone(pid := await started(tmp_path))
        end = system.cancel(waiting.run_id) if ending == "cancelled" else system.answer(waiting.waiting[0].id, text="y")
        assert (await end).status == ending and is_gone(pid)
