import asyncio
import json
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter, create_model

from remit.protocol.content import text_of
from remit.testing.api import ApiFault, ApiReply
from tests.models.helpers import ADD, DOCUMENT, IMAGE, Chat, call, claude, results, serving, text, user


class Line(BaseModel):
    kind: Literal["part", "labour"]
    cents: int = Field(ge=0)


class Bill(BaseModel):
    lines: list[Line] = Field(min_length=2)
    note: str | None = Field(None, max_length=20)


class Tree(BaseModel):
    children: list["Tree"]


def with_field(annotation):
    return create_model("Holder", field=(annotation, ...))


async def test_a_schema_is_enforced_only_where_the_api_can_express_it():
    wide = create_model("Wide", **{f"f{number}": (int, 0) for number in range(25)})
    fields = [dict[str, int], dict, Tree, Any, list, tuple[int, str]]
    async with serving(claude) as (api, model):
        for kind in [Bill, Tree, list[Line], int, wide, *map(with_field, fields)]:
            await Chat(schema=TypeAdapter(kind).json_schema()).send(model, "Hi")
    enforced, *others = [request.body.get("output_config") for request in api.requests]
    assert enforced["format"]["schema"]["required"] == ["lines"]
    assert others == [None] * 10


async def test_settings_reach_the_request():
    extra = {"betas": ["b-1"], "service_tier": "auto", "output_config": {"other": 1}}
    async with serving(claude) as (api, model):
        await Chat(effort="high", thinking={"type": "adaptive"}, cache="off", extra=extra).send(model, "Hi")
    assert api.requests[0].headers["anthropic-beta"] == "b-1"
    assert api.requests[0].body == {
        "model": "claude-sonnet-5-6",
        "max_tokens": 1000,
        "stream": True,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high", "other": 1},
        "service_tier": "auto",
        "system": [text("Be brief.")],
        "messages": [user("Hi")],
    }


async def test_thinking_and_paused_turns_go_back_unchanged():
    blocks = [{"type": "thinking", "thinking": ""}, {"type": "redacted_thinking"}, "Searching"]
    details = {"category": "cyber", "explanation": "No."}
    script = [ApiReply(blocks, stop_reason="pause_turn"), ApiReply(stop_reason="refusal", stop_details=details)]
    async with serving(claude, script) as (api, model):
        chat = Chat()
        paused, refused = await chat.send(model, "Hi"), await chat.send(model)
    assert [block["type"] for block in paused.content] == ["thinking", "redacted_thinking", "text", "server_tool_use"]
    assert api.requests[1].messages[-1]["content"] == paused.content
    assert refused.detail == "cyber: No."


@pytest.mark.parametrize("cache", [None, "1h"])
async def test_each_turn_reads_all_of_the_last_from_cache_even_past_the_look_back(cache):
    async with serving(claude, lambda _: [call("add", a=a) for a in range(25)], thinking=True) as (_, model):
        chat = Chat(DOCUMENT, [ADD], cache=cache)
        reply = await chat.send(model, "Go")
        per_token = {None: 2.5e-6, "1h": 4e-6}[cache]
        assert reply.cost == pytest.approx(reply.input_tokens * per_token + reply.output_tokens * 10e-6)
        for _ in range(3):
            before, reply = reply, await chat.send(model, results(reply, text("ok")), "Go on")
            assert reply.cache_read_tokens == before.input_tokens
        assert (await Chat(DOCUMENT, [ADD], cache=cache).send(model, "Another")).cache_read_tokens > 5000


SIBLINGS = {
    "system": lambda n: (DOCUMENT, user(f"Question {n}")),
    "vote": lambda n: ("Vote.", user(DOCUMENT)),
    "text": lambda n: ("Read.", user(f"{DOCUMENT}Question {n}")),
    "block": lambda n: ("Read.", user(IMAGE, DOCUMENT, f"{n}?")),
    "no spaces": lambda n: ("Read.", user("字" * 20000 + str(n))),
}


@pytest.mark.parametrize("shape", SIBLINGS)
async def test_siblings_write_a_shared_prefix_once(shape):
    async with serving(claude, latency=0.03) as (_, model):
        asked = [SIBLINGS[shape](n) for n in range(7)]
        replies = await asyncio.gather(*(Chat(system).send(model, turn) for system, turn in asked[:-1]))
        replies.append(await Chat(asked[-1][0]).send(model, asked[-1][1]))
    assert sum(reply.cache_write_tokens for reply in replies) < 1.1 * replies[0].input_tokens
    assert sum(reply.cache_read_tokens > 0.95 * reply.input_tokens for reply in replies) == 6


async def test_a_split_text_is_split_again_after_a_restart():
    async with serving(claude, thinking=True) as (api, model):
        chats = [Chat(), Chat()]
        await asyncio.gather(*(chat.send(model, f"{DOCUMENT}Question {n}") for n, chat in enumerate(chats)))
        await chats[1].send(model, "More")
        restored, restarted = Chat(), claude(api)
        await restored.send(restarted, *json.loads(json.dumps(chats[1].transcript)), "Still more")
        await restarted.aclose()
    assert chats[1].transcript[0] == user(f"{DOCUMENT}Question 1")
    for request in api.requests[2:]:
        assert [block["text"] for block in request.messages[0]["content"]] == [DOCUMENT, "Question 1"]


async def test_siblings_go_on_when_the_first_fails_or_is_cancelled():
    async with serving(claude, [ApiFault(400), "A", "B", "C", "D"]) as (_, model):
        await model.prepare()
        calls = [asyncio.create_task(Chat().send(model, DOCUMENT)) for _ in range(5)]
        await asyncio.sleep(0)
        calls[0].cancel()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["CancelledError", "ModelError", *["Reply"] * 3]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([DOCUMENT, " " * 5000 + "a", "a" * 5000]),
    st.lists(st.text(" \nab", max_size=4), min_size=2, max_size=4),
)
def test_splitting_loses_no_text_and_leaves_no_blank_block(start, endings):
    async def fan_out():
        async with serving(claude, lambda request: text_of(request.messages[0]["content"])) as (_, model):
            together = await asyncio.gather(*(Chat().send(model, start + ending) for ending in endings[1:]))
            return [await Chat().send(model, start + endings[0]), *together]

    assert [text_of(reply.content) for reply in asyncio.run(fan_out())] == [start + ending for ending in endings]
