import asyncio

from remit import Agent, System
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from remit.topologies import Peers
from tests.core.helpers import Gate, transfer


async def test_one_stream_from_every_depth_for_any_number_of_readers():
    def look(ctx):
        ctx.progress("half way", 0.5)
        return "found"

    async def read(run):
        return [event async for event in run.events()]

    model = ScriptedModel(a=[transfer("b")], b=[ToolCall("look"), "done"])
    async with System(Peers("desk", [Agent("a"), Agent("b", tools=[look])]), model=model) as system:
        run = system.start("go")
        early = await read(run)
        late = await read(run)
    assert early[:-1] == late[:-1] and {event.run_id for event in early} == {run.id}
    assert [(event.kind, event.task_id) for event in early if event.actor == "b"] == [
        ("task_started", "0.2"),
        ("model_started", "0.2.1"),
        ("model_finished", "0.2.1"),
        ("tool_started", "0.2.2"),
        ("progress", "0.2.2"),
        ("tool_finished", "0.2.2"),
        ("model_started", "0.2.3"),
        ("text_delta", "0.2.3"),
        ("model_finished", "0.2.3"),
        ("task_finished", "0.2"),
        ("run_finished", "0"),
    ]
    assert [event.owner for event in early if event.kind == "owner_changed"] == ["a", "b"]


async def test_deltas_arrive_while_the_model_is_writing():
    gate = Gate()

    async def write(request):
        request.on_text("Hel")
        return await gate.hold("lo")

    async with System(Agent("a"), model=FunctionModel(write)) as system:
        deltas = []
        async for event in system.start("go").events():
            if event.kind == "text_delta":
                deltas.append(event.text)
                gate.opened.set()
    assert deltas == ["Hel", "lo"]


async def test_a_stalled_reader_stalls_nothing_and_loses_only_deltas():
    async def flood(request):
        await asyncio.sleep(0)
        for _ in range(50_000):
            request.on_text("x")
        return "end"

    async with System(Agent("a"), model=FunctionModel(flood)) as system:
        run = system.start("go")
        events = run.events()
        await anext(events)
        assert (await run).output == "end"
        rest = [event async for event in events]
    deltas = sum(event.kind == "text_delta" for event in rest)
    assert deltas <= 2_048 and deltas + sum(getattr(event, "count", 0) for event in rest) >= 50_001
    assert [event.kind for event in rest[-3:]] == ["model_finished", "task_finished", "run_finished"]
