"""What a model is told of a tool."""

import json
import re
from functools import partial, update_wrapper, wraps
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc

from remit import Agent, DefinitionError, System, ToolError, Worker, tool
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from remit.topologies import Edge, Peers

GOOGLE = """Close an account.

Args:
    number (str): The account's number,
        with its dashes.
    deps: The bank.

Never call this while a dispute is open.

Returns:
    The balance.

Raises:
    KeyError: If it is unknown.
"""
NUMPY = """Close an account.

Parameters
----------
number : str
    The account's number,
    with its dashes.
deps
    The bank.

Never call this while a dispute is open.

Returns
-------
number : int
    The balance.
"""
FIELDS = """Close an account.

:param number: The account's number,
    with its dashes.
:type number: str
:param deps: The bank.

Never call this while a dispute is open.

:returns: The balance.
"""
EPYDOC = re.sub(r"(?m)^:", "@", FIELDS)
HEADINGS = ("Args", "Parameters")


def documented(text):
    def close(number: str, deps=None):
        pass

    close.__doc__ = text
    return close


@pytest.mark.parametrize("text", [GOOGLE, NUMPY, FIELDS, EPYDOC, GOOGLE.replace("\n", "\r\n")], ids=range(5))
def test_entries_move_to_their_parameters_and_all_else_stays(text):
    made = tool(documented(text))
    assert made.parameters["properties"]["number"]["description"] == "The account's number,\nwith its dashes."
    assert made.description.startswith("Close an account.\n\nNever call this while a dispute is open.\n\n")
    assert made.description.endswith(text.split()[-1]) and "The balance." in made.description
    assert "bank" not in json.dumps(made.spec)


@pytest.mark.parametrize(
    "text",
    [
        "Args:\n    number: One.\n    other: Two.\nThree.",
        "Do.\n\nArgs:\n    number (IBAN): One.\n        deps: Two.\n\n    Three, indented.\n\nNote: Four.",
        "Do.\n\nParameters\n----------\nnumber : {'near', 'far'}, default 'near'\n    One.\nx, y : pair\n    Two.",
        "Do.\n\nArgs:\n    number - One, with no colon.\n\nExample:\n    number: Two\n    >>> close('Three')",
        "Do.\n:param: One.\n:raises Oops: Two.\n\n.. warning:: Three",
    ],
)
def test_no_word_of_an_odd_docstring_is_lost(text):
    told = json.dumps(tool(documented(text)).spec)
    assert [word for word in re.findall(r"\w+", text) if word not in told and word not in HEADINGS] == []


def test_all_that_is_said_of_a_parameter_is_joined():
    def pay(a: Annotated[int, "In cents."], b: Annotated[int, Doc("Days.")], c: int = Field(1, description="Tries.")):
        """Pay.

        Args:
            a: Above zero.
            c: At most three.
        """

    said = [each["description"] for each in tool(pay).parameters["properties"].values()]
    assert said == ["In cents.\nAbove zero.", "Days.", "Tries.\nAt most three."]


class Base:
    def close(self, number: str):
        pass

    def __call__(self, number: str):
        pass

    close.__doc__ = __call__.__doc__ = GOOGLE.replace("    deps: The bank.\n", "")


class Bank(Base):
    """Mind the fee."""

    def close(self, number: str):
        pass


def wrapped(fn):
    return wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


def redescribed():
    made = partial(documented("Other words."), deps=1)
    made.__doc__ = GOOGLE
    return made


CLOSE = documented(GOOGLE)
MADE = {
    "partial": partial(CLOSE, deps=1),
    "updated partial": update_wrapper(partial(CLOSE), CLOSE),
    "partial with its own words": redescribed(),
    "inherited method": Bank().close,
    "object": Bank(),
    "partial of an object": partial(Bank()),
    "wrapper": wrapped(wrapped(CLOSE)),
    "wrapper of a partial": wrapped(partial(CLOSE)),
}


@pytest.mark.parametrize("how", MADE)
def test_documentation_is_found_however_the_tool_was_made(how):
    made = tool(MADE[how], name="close")
    assert "dispute" in made.description and "dashes" in made.parameters["properties"]["number"]["description"]
    assert ("Mind the fee." in made.description) == ("object" in how)


@pytest.mark.parametrize("how", ["partial", "inherited method", "object", "wrapper"])
def test_a_worker_as_a_tool_has_its_functions_documentation(how):
    [made] = Agent("a", agents=[Worker("close", MADE[how])]).declared_tools()
    assert "dispute" in made.description and "dashes" in made.description


class Filter(BaseModel):
    top: int = Field(alias="$top")
    labels: dict[str, int] = {}


def property_names(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        yield from schema.get("required", ())
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from property_names(part)


def known_as(request, part):
    names = set(property_names(list(request.tools)))
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in names)
    [name] = [name for name in names if part in name]
    return name


async def test_refused_names_are_mapped_both_ways(tmp_path):
    @tool(approval=True)
    def find(größe: int, where: list[Filter]):
        return [größe, where[0].top, where[0].labels]

    def reply(request):
        if len(request.messages) > 1:
            return request.last_text
        where = {known_as(request, "top"): 3, "labels": {"$top": 1, "top": 2}}
        return ToolCall("find", {known_as(request, "gr_e"): 42, "where": [where]})

    async with System(Agent("a", tools=[find]), model=FunctionModel(reply), journal=tmp_path / "j.db") as system:
        [question] = (await system.run("go")).waiting
    assert question.arguments == {"größe": 42, "where": [{"$top": 3, "labels": {"$top": 1, "top": 2}}]}
    async with System(Agent("a", tools=[find]), model=FunctionModel(reply), journal=tmp_path / "j.db") as system:
        assert json.loads((await system.answer(question.id, approve=True)).output) == [42, 3, {"$top": 1, "top": 2}]


async def test_names_that_look_alike_stay_apart_and_references_follow():
    names = ["a b", "a/b", "a_b", "", "x" * 64 + "1", "x" * 64 + "2"]
    properties = {name: {"type": "integer"} for name in names} | {"a b": {"$ref": "#/properties/a~1b"}}
    schema = {"type": "object", "properties": properties, "required": names, "examples": [{"a b": 1}]}
    child, shown = Worker("w", lambda contract: contract.input, tool_input_schema=schema), []

    def reply(request):
        shown.append(request.tools[0]["input_schema"])
        arguments = {name: number for number, name in enumerate(shown[0]["required"])}
        return ToolCall("agent__w", arguments) if len(request.messages) == 1 else request.last_text

    async with System(Agent("a", agents=[child]), model=FunctionModel(reply)) as system:
        assert json.loads((await system.run("go")).output) == {name: number for number, name in enumerate(names)}
    first, second, *_ = sent = shown[0]["required"]
    assert sent == list(shown[0]["properties"]) and all(re.fullmatch(r"[\w.-]{1,64}", name) for name in sent)
    assert shown[0]["properties"][first] == {"$ref": f"#/properties/{second}", "description": "This is `a b`."}
    assert shown[0]["examples"] == [{first: 1}]


async def test_the_input_of_a_handoff_is_mapped():
    def reply(request):
        return ToolCall("transfer_to_b", {"reason": "", "input": {known_as(request, "top"): 3}})

    peers = [Agent("a", model=FunctionModel(reply)), Worker("b", lambda contract: contract.input.top)]
    desk = Peers("desk", peers, allowed_handoffs={"a": {"b": Edge("Search.", input=Filter)}})
    async with System(desk, model=ScriptedModel()) as system:
        assert (await system.run("go")).output == 3


def test_a_parameter_may_have_any_name_and_any_kind_of_default():
    @tool
    def search(
        model_config: str,
        _hidden: int = 1,
        tags: list[str] = [],  # noqa: B006
        limit: int = Field(default=5, gt=0),
        seen: list[int] = Field(default_factory=list),  # noqa: B008
        page: Annotated[int | None, Field(alias="other")] = None,
    ) -> str: ...

    defaults = {"model_config": "x", "_hidden": 1, "tags": [], "limit": 5, "seen": [], "page": None}
    search.parse({"model_config": "x"})["tags"].append("changed")
    assert search.parse({"model_config": "x"}) == defaults
    assert search.parse({"model_config": "x", "page": 2})["page"] == 2
    assert search.parameters["required"] == ["model_config"]
    with pytest.raises(ToolError, match=r"(?=.*limit: Input should be greater than 0)(?=.*extra: Extra inputs)"):
        search.parse({"model_config": "x", "limit": 0, "extra": 1})


@pytest.mark.parametrize("fn", [lambda a, /: a, lambda *a: a, lambda **a: a])
def test_a_parameter_that_has_no_name_to_be_passed_by_is_refused(fn):
    with pytest.raises(DefinitionError, match=r"tool 'odd' takes \**a, which cannot be passed by name\. A model"):
        tool(fn, name="odd")
