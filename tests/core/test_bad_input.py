"""Wrong options are refused by name, and awkward values do not break a run."""

import asyncio
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from remit import (
    Agent,
    Budget,
    Closed,
    Context,
    DefinitionError,
    RemitError,
    Settings,
    Supervision,
    System,
    ToolResult,
    Worker,
    tool,
)
from remit.testing import ScriptedModel, ToolCall
from remit.topologies import Peers

ECHO = Worker("echo", lambda contract: contract.goal)


def numbers():
    yield 1


class Service:
    def look_up(self, key: str):
        return key


class Tree(BaseModel):
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: System(ECHO, budget={"tokens": 3}), "System: budget must be of type Budget"),
        (lambda: System(ECHO, supervision="one_for_all"), "supervision must be of type Supervision"),
        (lambda: System(ECHO, max_threads=0), "max_threads must be at least 1"),
        (lambda: System(ECHO, drain="5"), "drain must be of type int or float"),
        (lambda: Supervision(within=-1), "within must be at least 0"),
        (lambda: Settings(effort="hgh"), "Did you mean 'high'"),
        (lambda: Settings(max_tokens="5"), "max_tokens must be of type int"),
        (lambda: Agent("a", settings={"max_tokens": 5}), r"Agent\('a'\): settings must be of type Settings"),
        (lambda: Agent("a", tools=print), "tools must be a list"),
        (lambda: Agent("a", retries=1.5), "retries must be of type int"),
        (lambda: Peers("p", [ECHO], allowed_handoffs=["echo"]), "maps each peer's name"),
        (lambda: Peers("p", [ECHO], final_owner=ECHO), "final_owner has Worker"),
        (lambda: tool(Service().look_up, aproval=True), "Did you mean 'approval'"),
        (lambda: tool(Service().look_up, idempotent="no"), "idempotent must be of type bool"),
        (lambda: tool(Service().look_up, writes="db"), "writes must be of type tuple or list"),
        (lambda: tool(Service().look_up, timeout=0), "timeout must be more than 0"),
        (lambda: tool(Service.look_up), "method without its object"),
        (lambda: tool(numbers), "is a generator"),
        (lambda: tool("name"), "made of a function"),
    ],
)
def test_a_wrong_option_is_refused_by_name(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()


@pytest.mark.parametrize("options", [{"budget": 5}, {"settings": {}}, {"to": 3}])
async def test_a_wrong_option_of_a_run_is_refused(options):
    async with System(ECHO) as system:
        with pytest.raises(DefinitionError, match=r"must be of type|no actor is named"):
            system.start("x", **options)


def test_remits_definitions_are_immutable_and_a_subclass_is_not():
    class Mine(Agent):
        pass

    for definition, option in [(Agent("a"), "instruction"), (ECHO, "retries"), (Peers("p", [ECHO]), "entry")]:
        with pytest.raises(AttributeError, match="immutable"):
            setattr(definition, option, "changed")
    mine = Mine("mine")
    mine.max_turns = 3
    assert mine.max_turns == 3


async def test_leaving_the_last_block_closes_the_system():
    async with System(ECHO) as system:
        async with system:
            pass
        assert (await system.run("x")).ok
    with pytest.raises(Closed):
        system.start("x")


def test_blocking_for_a_loop_that_has_stopped_is_refused():
    system, loop = System(ECHO), asyncio.new_event_loop()
    loop.run_until_complete(system.run("x"))
    with pytest.raises(RemitError, match="not running now"):
        system.run_sync("x")
    loop.run_until_complete(system.aclose())
    loop.close()


async def test_half_a_surrogate_pair_passes_through_goals_tools_and_handoffs():
    name = b"caf\xe9".decode(errors="surrogateescape")

    def listing(context: Context | None = None):
        return ToolResult({"files": [name], "run": context.run_id})

    model = ScriptedModel(a=[ToolCall("listing"), ToolCall("transfer_to_b", {"reason": name})], b=["done"])
    async with System(Peers("p", [Agent("a", name, tools=[listing]), Agent("b")]), model=model) as system:
        assert (await system.run(name, run_id="r", budget=Budget(tokens=100_000))).output == "done"
    assert model.requests[1].last_text == r'{"files": ["caf\udce9"], "run": "r"}'


@pytest.mark.parametrize(
    ("output", "reply", "expected"),
    [
        (Literal["1", "2"], "1", "1"),
        (Annotated[str, Field(max_length=5)], "12", "12"),
        (Annotated[int, {"unit": "cents"}], "3", 3),
        (Tree, "```JSON\r\n{}\r\n```", Tree()),
        ({"type": "string", "enum": ["yes"]}, '"yes"', "yes"),
        ({"type": "string", "enum": ["yes"]}, "yes", "yes"),
    ],
)
async def test_typed_outputs_take_the_forms_that_models_give(output, reply, expected):
    async with System(Agent("a", output=output), model=ScriptedModel(a=[reply])) as system:
        assert (await system.run("x")).output == expected
