"""A stream of events, between a source of frames and a client that the test controls."""

import asyncio

import pytest

from remit import Agent, DefinitionError, Reply, System
from remit.serving.web.streams import EventStream
from remit.testing import FunctionModel


class Client:
    def __init__(self, room=0):
        self.bodies, self.left = asyncio.Queue(room), asyncio.Event()

    async def send(self, message):
        if "body" in message:
            await self.bodies.put((message["body"], message["more_body"]))

    async def receive(self):
        await self.left.wait()
        return {"type": "http.disconnect"}

    def open(self, frames):
        return asyncio.create_task(EventStream(frames, keep_alive=15)({}, self.receive, self.send))


async def test_frames_that_come_together_share_a_write_and_only_silence_is_broken(clock):
    async def frames():
        for pause in (0, 0, 10, 10, 40):
            if pause:
                await asyncio.sleep(pause)
            yield b"x"

    client, written = Client(), []
    serving = client.open(frames())
    while not written or written[-1][2]:
        body, has_more = await client.bodies.get()
        written.append((clock(), body.strip(), has_more))
    await serving
    ping = b": keep-alive"
    assert [each[:2] for each in written] == [(0, b"xx"), (10, b"x"), (20, b"x"), (35, ping), (50, ping), (60, b"x")]


async def test_a_client_that_does_not_read_holds_the_source_back_and_misses_nothing(clock):
    made = []

    async def frames():
        for number in range(1_000):
            made.append(b"%1000d" % number)
            yield made[-1]

    client, text, has_more = Client(room=1), b"", True
    serving = client.open(frames())
    await asyncio.sleep(100)
    assert len(made) < 200
    while has_more:
        body, has_more = await client.bodies.get()
        text += body
    await serving
    assert len(made) == 1_000 and text == b"".join(made)


async def test_the_source_is_ended_when_the_client_leaves(clock):
    ended = asyncio.Event()

    async def frames():
        try:
            yield b"x"
            await asyncio.Future()
        finally:
            ended.set()

    serving = (client := Client()).open(frames())
    await client.bodies.get()
    client.left.set()
    await serving
    assert ended.is_set() and client.bodies.empty() and clock() <= 1


async def test_an_error_of_the_source_is_raised_after_what_came_before_it():
    async def frames():
        yield b"x"
        raise KeyError("broken")

    client = Client()
    with pytest.raises(KeyError, match="broken"):
        await client.open(frames())
    assert client.bodies.get_nowait() == (b"x", False)


@pytest.mark.parametrize("way", ["events", "watch"])
async def test_a_reader_with_a_pace_is_given_the_text_of_each_period_as_one_delta(clock, way):
    async def write(request):
        for _ in range(100):
            await asyncio.sleep(0.1)
            request.on_text("word ")
        return Reply([{"type": "text", "text": "word " * 100}], "end_turn")

    async with System(Agent("a"), model=FunctionModel(write)) as system:
        run = system.start("go")
        await run.accepted()
        events = run.events(every=1) if way == "events" else system.watch(run.id, every=1)
        heard = [(clock(), event) async for event in events]
        ended = clock()
    deltas = [event.text for _, event in heard if event.kind == "text_delta"]
    assert "".join(deltas) == "word " * 100 and 10 <= len(deltas) <= 11
    assert heard[-1][1].outcome.ok and heard[-1][0] == ended <= 11


async def test_a_pace_of_over_an_hour_is_refused_and_a_tiny_one_works():
    async with System(Agent("a"), model=FunctionModel(lambda request: "Hello.")) as system:
        run = system.start("go")
        with pytest.raises(DefinitionError, match="every"):
            run.events(every=float("inf"))
        assert [event async for event in run.events(every=1e-320)][-1].outcome.ok
