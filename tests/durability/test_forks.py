"""Forked children, and gevent. Each case is a program of its own, so that pytest is not forked or patched."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from benchmarks.nats_servers import NATS_SERVER, Servers
from tests.conftest import require

PRELUDE = """
import asyncio, multiprocessing, os, sys, threading
from remit import Agent, Closed, Journal, JournalError, RemitError, System
from remit.actors.journal.sqlite.store import SqliteStore
from remit.testing import FunctionModel, ToolCall

entered, go_on = threading.Event(), threading.Event()

def pay(goal: str) -> str:
    if goal == "slow":
        print("paying", flush=True)
        entered.set()
        go_on.wait()
    return f"paid {goal}"

async def reply(request):
    return ToolCall("pay", {"goal": request.last_text}) if request.length == 1 else request.last_text

def desk(journal="desk.db"):
    return System(Agent("a", tools=[pay]), model=FunctionModel(reply), journal=journal)

def refused(call, kind=Closed, word="fork"):
    try:
        call()
    except kind as error:
        assert word in str(error), error
    else:
        raise AssertionError("it was not refused")

async def awaited(work):
    return await work

def join(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
"""


@pytest.fixture
def program(tmp_path):
    def run(body, first=""):
        command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", first + PRELUDE + body]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


@pytest.mark.parametrize("journal", [None, "desk.db"])
def test_a_system_that_was_open_refuses_in_the_child_and_goes_on_in_the_parent(program, journal):
    body = f"""
with desk({journal!r}) as system:
    run, journal, ref = system.start("slow"), system.journal, system.ref("a")
    entered.wait()
    if (pid := os.fork()) == 0:
        refused(lambda: system.run_sync("child"))
        refused(lambda: asyncio.run(system.run("child")))
        refused(lambda: system.wait(system.cancel(run.id)))
        refused(lambda: asyncio.run(awaited(run)))
        refused(lambda: asyncio.run(journal.runs()))
        refused(lambda: ref.ask("child"))
        refused(system.__enter__)
        print(desk("other.db").run_sync("child").output, flush=True)
        sys.exit()
    join(pid)
    go_on.set()
    print(system.wait(run).output, system.run_sync("more").output)
"""
    assert program(body) == ["paying", "paid child", "paid slow paid more"]


def test_a_child_that_exits_through_the_parents_loop_disturbs_nothing(program):
    body = """
def files():
    return {name: os.stat(name).st_size for name in ("desk.db", "desk.db-wal")}, sorted(os.listdir("desk.db-locks"))

async def main():
    async with desk() as system, desk() as neighbour:
        run = system.start("slow", run_id="slow")
        await asyncio.to_thread(entered.wait)
        await neighbour.signal("slow", "by mail")
        before = files()
        assert sum(name.endswith(".mail") for name in before[1]) == 2
        if (pid := os.fork()) == 0:
            sys.exit()
        join(pid)
        assert files() == before
        await neighbour.signal("slow", "by mail")
        assert await neighbour.recover() == []
        go_on.set()
        print((await run).output, (await neighbour.result("slow")).output)

asyncio.run(main())
"""
    assert program(body) == ["paying", "paid slow paid slow"]


def test_a_journal_file_that_was_open_is_refused_in_the_child(program):
    body = """
def child():
    refused(lambda: desk().run_sync("child"), JournalError)
    refused(lambda: desk(store).run_sync("child"))
    refused(lambda: asyncio.run(journal.runs()))

async def main():
    global journal, store
    async with Journal(store := SqliteStore("desk.db")) as journal:
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        await asyncio.to_thread(process.join)
        print(process.exitcode, len(await journal.runs()))

with desk() as system:
    system.run_sync("first")
asyncio.run(main())
"""
    assert program(body) == ["0 1"]


def test_a_system_that_was_closed_works_in_a_pool_of_children(program):
    body = """
system = desk()

def work(goal):
    with system:
        return system.run_sync(goal).output

print(work("parent"))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(work, "abcd"))
with system:
    print(len(system.wait(system.journal.runs(status="completed"))))
"""
    assert program(body) == ["paid parent", "paid a paid b paid c paid d", "5"]


@pytest.fixture(params=["postgres", "nats"])
def on_a_server(request, tmp_path):
    """Source that defines `place`, the options of a system on a store with a server, and `served`, which makes one."""
    made = '\ndef served():\n    return System(Agent("a", tools=[pay]), model=FunctionModel(reply), **place)\n'
    if request.param == "postgres":
        yield f"place = dict(journal='{request.getfixturevalue('postgres').url}?schema=t{os.urandom(6).hex()}')" + made
        return
    require(NATS_SERVER, "nats-server")
    with Servers(tmp_path) as servers:
        yield f"from remit import Cluster\nplace = dict(cluster=Cluster({servers.url!r}, work=True))" + made


def test_with_a_server_the_parents_system_refuses_in_the_child_and_a_new_one_works(program, on_a_server):
    body = """
with served() as system:
    run, journal = system.start("slow", run_id="slow"), system.journal
    entered.wait()
    if (pid := os.fork()) == 0:
        refused(lambda: system.run_sync("child"))
        refused(lambda: system.wait(system.cancel(run.id)))
        refused(lambda: asyncio.run(journal.runs()))
        with served() as own:
            own.wait(own.signal("slow", "from the child"))
            print(own.run_sync("child").output, flush=True)
        sys.exit()
    join(pid)
    go_on.set()
    print(system.wait(run).output, system.run_sync("more").output)
"""
    assert program(on_a_server + body) == ["paying", "paid child", "paid slow paid more"]


def test_with_a_server_a_child_that_exits_through_the_parents_loop_leaves_its_claims(program, on_a_server):
    body = """
async def main():
    async with served() as system:
        run = system.start("slow", run_id="slow")
        await asyncio.to_thread(entered.wait)
        if (pid := os.fork()) == 0:
            sys.exit()
        join(pid)
        go_on.set()
        print((await run).output, (await system.run("more")).output)
        assert "resumed" not in [record.kind for record in await system.journal.records("slow")]

asyncio.run(main())
"""
    assert program(on_a_server + body) == ["paying", "paid slow paid more"]


def test_with_a_server_a_system_that_was_closed_works_in_a_pool_of_children(program, on_a_server):
    body = """
system = served()

def work(goal):
    with system:
        return system.run_sync(goal).output

print(work("parent"))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(work, "ab"))
"""
    assert program(on_a_server + body) == ["paid parent", "paid a paid b"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", ["def", "async def"], ids=["a tool's thread", "the loop's thread"])
def test_a_fork_waits_for_the_libraries_that_clean_up_after_a_closed_systems_thread(program, kind):
    """OpenSSL does so under a lock, on which a child that was forked meanwhile would hang at its first connection."""
    body = f"""
import ctypes
libc, key = ctypes.CDLL(None), ctypes.c_uint()
libc.pthread_key_create(ctypes.byref(key), libc.usleep)

{kind} pay(goal: str) -> str:
    libc.pthread_setspecific(key, ctypes.c_void_p(200_000))  # So this thread's clean-up takes 0.2 s.
    return str(threading.get_native_id())

with desk() as system:
    thread = system.run_sync("parent").output
if (pid := os.fork()) == 0:
    sys.exit()
print(thread.isdigit(), thread in os.listdir("/proc/self/task"))
join(pid)
"""
    assert program(body) == ["True False"]


def test_a_tool_may_fork(program):
    body = """
def pay(goal: str) -> str:
    if (pid := os.fork()) == 0:
        sys.exit()
    join(pid)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(str.upper, [goal])

print(desk().run_sync("shout").output)
"""
    assert program(body) == ["SHOUT"]


def test_a_system_that_gunicorn_preloads_works_in_each_worker(tmp_path):
    app = """
system = desk()

def app(environ, start_response):
    output = system.run_sync(environ["PATH_INFO"]).output
    start_response("200 OK", [("worker", str(os.getpid()))])
    return [output.encode()]
"""
    (tmp_path / "site_app.py").write_text(PRELUDE + app)

    def get(number):
        (connection := HTTPConnection(*listener.getsockname(), timeout=30)).request("GET", f"/{number}")
        with connection.getresponse() as response:
            assert response.read().decode() == f"paid /{number}"
            return response.headers["worker"]

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(4) as clients:
        options = ["--preload", "--workers=2", "--no-control-socket", f"--bind=fd://{listener.fileno()}"]
        command = [sys.executable, "-m", "gunicorn", *options, "site_app:app"]
        with subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                workers = set()
                while len(workers) < 2:
                    workers.update(clients.map(get, range(4)))
            finally:
                server.terminate()
    assert server.returncode == 0


GEVENT = "from gevent import monkey; monkey.patch_all()\n"


def test_under_gevent_a_system_says_that_it_cannot_have_a_thread(program):
    body = """
refused(lambda: desk().run_sync("go"), RemitError, "gevent")
refused(desk().__enter__, RemitError, "gevent")
"""
    program(body, GEVENT)


def test_under_gevent_a_system_works_on_the_programs_loop(program):
    body = """
def pay(goal: str, ctx) -> str:
    import time
    time.sleep(0.01)
    ctx.state["paid"] = goal
    ctx.caveat("late")
    return f"paid {ctx.state['paid']}"

async def main():
    async with desk() as system, desk() as neighbour:
        outcomes = await asyncio.gather(system.run("a"), neighbour.run("b"))
        print(*(each.output for each in outcomes), *outcomes[0].caveats)

asyncio.run(main())
"""
    assert program(body, GEVENT) == ["paid a paid b a: late"]
