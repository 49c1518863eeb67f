"""What the web app adds to a streamed turn's CPU, and what open streams cost: `python -m benchmarks.web`.

The server is a process of its own, with a SQLite journal, and calls its model through the real SDK. This process plays
the model and the clients. A bare turn is one whose events are read inside the server. All times are the server's CPU.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
import uuid

import aiohttp
import psutil
from aiohttp import web

from remit import Agent, System, serving, workflow
from remit.serving.listening import HttpPort, allow_many_connections

AT_ONCE = 20
# The number of deltas in a reply, and the seconds between two of them.
REPLIES = [(20, 0.02), (150, 0.005), (200, 0.02), (200, 0.0), (2_000, 0.0)]


@workflow
async def waiter(ctx, contract):
    return await ctx.wait_for("go")


async def serve(folder: str) -> None:
    system = System(Agent("poet"), waiter, journal=f"{folder}/runs.db")
    app = serving.app(system, authenticate=lambda request: "acme", actors=["poet", "waiter"])

    @app.get("/cpu")
    async def cpu() -> float:
        return time.process_time()

    @app.get("/bare")
    async def bare(visit: serving.Visiting, goal: str) -> None:
        async def turn() -> None:
            async for event in visit.system.start(goal, conversation=uuid.uuid4().hex).events():
                last = event
            assert last.outcome.ok, last

        await asyncio.gather(*(turn() for _ in range(AT_ONCE)))

    with HttpPort("127.0.0.1", 0) as place:
        print(place.url, flush=True)
        await place.serve(app)


async def model(request: web.Request) -> web.StreamResponse:
    deltas, pause = (await request.json())["messages"][-1]["content"][-1]["text"].split()[-2:]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(kind: str, **fields: object) -> None:
        await response.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    usage = {"input_tokens": 10, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "content": []}
    await send("message_start", message=message | {"usage": usage})
    await send("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for _ in range(int(deltas)):
        await send("content_block_delta", index=0, delta={"type": "text_delta", "text": "a word "})
        await asyncio.sleep(float(pause))
    await send("content_block_stop", index=0)
    await send("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": int(deltas)})
    await send("message_stop")
    return response


async def cpu_of(http: aiohttp.ClientSession) -> float:
    return await (await http.get("/cpu")).json()


async def turns(http: aiohttp.ClientSession, way: str, goal: str) -> float:
    """Milliseconds for each turn."""

    async def turn() -> None:
        id = uuid.uuid4().hex
        chat = {"threadId": id, "runId": id, "messages": [{"id": id, "role": "user", "content": goal}]}
        body = chat if way == "/ag-ui" else {"goal": goal, "conversation": id}
        text = await (await http.post(way, json=body, headers={"Accept": "text/event-stream"})).text()
        assert "a word " * int(goal.split()[0]) in text.rstrip().rpartition("\n")[2], text[-500:]

    before = await cpu_of(http)
    await (
        http.get(way, params={"goal": goal}) if way == "/bare" else asyncio.gather(*(turn() for _ in range(AT_ONCE)))
    )
    return (await cpu_of(http) - before) / AT_ONCE * 1_000


async def open_streams(http: aiohttp.ClientSession, server: psutil.Process, count: int, seconds: float) -> None:
    async def for_all(request) -> list[aiohttp.ClientResponse]:
        responses = []
        for first in range(0, count, 100):
            responses += await asyncio.gather(*map(request, range(first, min(first + 100, count))))
        return responses

    await for_all(lambda n: http.post("/runs?wait=60", json={"goal": "Wait.", "to": "waiter", "run_id": f"w{n}"}))
    memory, start = server.memory_info().rss, await cpu_of(http)
    streams = await for_all(lambda n: http.get(f"/runs/w{n}/events?through_waits=true"))
    print(f"{count} streams on waiting runs: {(await cpu_of(http) - start) / count * 1_000:.1f} ms to open each")
    await asyncio.sleep(5)
    start = await cpu_of(http)
    await asyncio.sleep(seconds)
    share, kilobytes = (await cpu_of(http) - start) / seconds, (server.memory_info().rss - memory) / count / 1_024
    print(f"  held open: {share:.1%} of a core, {kilobytes:.0f} KB each")
    start = await cpu_of(http)
    await for_all(lambda n: http.post(f"/runs/w{n}/signal", json={"name": "go", "data": f"done {n}"}))
    for number, stream in enumerate(streams):
        assert f'"output":"done {number}"' in await stream.text()
    print(f"  to signal each run and stream its result: {(await cpu_of(http) - start) / count * 1_000:.1f} ms")


async def measure(options: argparse.Namespace, folder: str) -> None:
    api = web.Application()
    api.router.add_post("/v1/messages", model)
    await (runner := web.AppRunner(api)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    env = os.environ | {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{runner.addresses[0][1]}", "ANTHROPIC_API_KEY": "none"}
    command = [sys.executable, "-m", "benchmarks.web", "--serve", folder]
    server = await asyncio.create_subprocess_exec(*command, env=env, stdout=asyncio.subprocess.PIPE)
    try:
        url, unlimited = (await server.stdout.readline()).decode().strip(), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(url, connector=unlimited, raise_for_status=True) as http:
            ways = ["/bare", "/runs", "/ag-ui"]
            for way in ways:
                await turns(http, way, "5 0")
            for deltas, pause in REPLIES if options.rounds else ():
                rounds = [[await turns(http, way, f"{deltas} {pause}") for way in ways] for _ in range(options.rounds)]
                # The machine's speed drifts, so each way is compared with the bare turns of its own round.
                shares = [(bare, runs / bare - 1, ag_ui / bare - 1) for bare, runs, ag_ui in rounds]
                bare, runs, ag_ui = map(statistics.median, zip(*shares, strict=True))
                added = f"/runs {runs:+.0%}, /ag-ui {ag_ui:+.0%}"
                print(f"{deltas} deltas, {pause * 1_000:.0f} ms apart: bare {bare:.1f} ms, {added}", flush=True)
            if options.streams:
                await open_streams(http, psutil.Process(server.pid), options.streams, seconds=15)
    finally:
        server.terminate()
        await server.wait()
        await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=2_000)
    parser.add_argument("--serve", metavar="FOLDER", help=argparse.SUPPRESS)
    options = parser.parse_args()
    allow_many_connections()
    if options.serve:
        asyncio.run(serve(options.serve))
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(options, folder))
