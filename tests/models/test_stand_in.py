"""The stand-in must refuse what the API refuses, or the tests that rest on it prove nothing."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import anthropic
import pytest

from remit import Agent, AnthropicModel, OpenAIModel, System
from remit.testing.api import ApiReply, ApiStandIn, InvalidRequest, check_request
from remit.testing.api.chat import ChatServer
from tests.models.helpers import ADD, DOCUMENT, IMAGE, call, text, user

MODEL = "claude-sonnet-5-6"
MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
USE = {"type": "tool_use", "id": "t1", "name": "add", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "3"}

OVERTHINKING = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 2000,
    "thinking": {"type": "enabled", "budget_tokens": 8000},
}


def assistant(*blocks):
    return user(*blocks) | {"role": "assistant"}


def answered(*blocks):
    return {"messages": [user("Hi"), assistant(USE), user(*blocks)]}


def formatted(**schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def create(api, messages, **fields):
    with anthropic.Anthropic(api_key="key", base_url=api.url, max_retries=0) as client:
        return client.messages.create(model=MODEL, max_tokens=100, messages=messages, **fields)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": [user()]}, "must not be empty"),
        ({"messages": [user(" ")]}, "non-empty"),
        ({"messages": [user("Hi"), assistant("Well,")]}, "prefill"),
        ({"messages": [user(RESULT)]}, "no matching"),
        ({"messages": [user("Hi"), {"role": "system", "content": "Now"}, user("Hi")]}, "system message"),
        ({"messages": [user("Hi"), assistant({"type": "document"}), user("Hi")]}, "not allowed"),
        ({"messages": [user(text("Hi") | {"citations": [{}]})]}, "citations"),
        ({"messages": [user(text("Hi") | {"author": "me"})]}, "Extra inputs"),
        ({"messages": [*answered(RESULT)["messages"], assistant(USE), user(RESULT)]}, "unique"),
        (answered("No result"), "no `tool_result`"),
        (answered("First", RESULT), "come first"),
        (answered(RESULT | {"is_error": True, "content": ""}), "error result"),
        (answered(RESULT | {"is_error": True, "content": [text("x"), IMAGE]}), "error result"),
        ({"messages": [user(*[text("Hi") | MARK] * 4)]} | MARK, "maximum of 4"),
        ({"messages": [user(text("Hi") | HOUR)]} | MARK, "differs"),
        ({"messages": [user(text("Hi") | MARK, text("Hi") | HOUR)]}, "1h must not"),
        ({"tools": [ADD | {"name": "a.b"}]}, "must match"),
        ({"tools": [ADD, ADD]}, "unique"),
        ({"tools": [ADD | {"input_schema": {"type": "object", "anyOf": []}}]}, "at the root"),
        ({"tools": [ADD | {"strict": True}]}, "additionalProperties"),
        ({"temperature": 0}, "temperature"),
        ({"tool_choice": {"type": "any"}}, "forced"),
        ({"thinking": {"type": "disabled"}}, "disabled"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "adaptive"),
        (OVERTHINKING, "must be greater than `thinking.budget_tokens`"),
        (formatted(type="integer", minimum=1), "minimum"),
        (formatted(**{"$ref": "#/$defs/A", "$defs": {"A": {"items": {"$ref": "#/$defs/A"}}}}), "recursive"),
    ],
)
def test_an_invalid_request_is_refused(fields, reason):
    valid = {"model": MODEL, "tools": [ADD]} | answered(RESULT, "After")
    check_request(valid)
    with pytest.raises(InvalidRequest, match=reason):
        check_request(valid | fields)


def test_an_invalid_chat_request_is_refused():
    asking = {"role": "assistant", "content": "", "tool_calls": [{"id": "t1"}]}
    for messages in ([asking, user("Hi")], [{"role": "tool", "tool_call_id": "t1", "content": ""}], [user(IMAGE)]):
        with pytest.raises(InvalidRequest):
            ChatServer("openai").check({"model": "gpt-5"} | {"messages": messages})


def test_thinking_is_bound_to_its_prefix():
    messages = [user("One")]
    with ApiStandIn(thinking=True) as api:
        for words in ("Two", "Three", "Four"):
            messages += [assistant(*create(api, messages, system="S").to_dict()["content"]), user(words)]
        with pytest.raises(anthropic.BadRequestError, match="different prefix"):
            create(api, messages, system="Changed")
        assert len(api.refused) == 1

    def without_thinking(*indexes):
        return [assistant("OK") if index in indexes else message for index, message in enumerate(messages)]

    body = {"model": MODEL, "system": [text("S") | MARK], "messages": messages}
    edited = assistant(messages[1]["content"][0] | {"thinking": "Other"}, "OK")
    for safe in (messages, without_thinking(1), without_thinking(1, 3, 5)):
        check_request(body | {"messages": safe})
    for broken in (without_thinking(3), [user("Edited"), *messages[1:]], [messages[0], edited, *messages[2:]]):
        with pytest.raises(InvalidRequest, match="thinking"):
            check_request(body | {"messages": broken})
    with pytest.raises(InvalidRequest, match="different prefix"):
        check_request(body | {"tools": [ADD]})


def test_the_cache_needs_a_breakpoint_a_long_prefix_and_a_hit_within_twenty_blocks():
    def read_and_written(*blocks, **fields):
        usage = create(api, [user(*blocks)], **fields).usage
        return usage.cache_read_input_tokens > 0, usage.cache_creation_input_tokens > 0

    with ApiStandIn() as api:
        assert read_and_written("Short", **MARK) == (False, False)
        assert read_and_written(DOCUMENT) == (False, False)
        assert read_and_written(DOCUMENT, **MARK) == (False, True)
        assert read_and_written(DOCUMENT, **MARK) == (True, False)
        assert read_and_written(DOCUMENT, *"a" * 19, **MARK) == (True, True)
        assert read_and_written(DOCUMENT, *"b" * 20, **MARK) == (False, True)
        assert read_and_written(DOCUMENT, system="New", **MARK) == (False, True)


def test_simultaneous_requests_all_miss_the_cache():
    together = Barrier(3)
    with ApiStandIn(lambda _: str(together.wait(10))) as api, ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda _: create(api, [user(DOCUMENT)], **MARK), range(3)))
    assert [reply.usage.cache_read_input_tokens for reply in replies] == [0, 0, 0]


def test_the_sdk_reads_its_streams():
    with ApiStandIn([["Adding", call("add", a=1)]], thinking=True) as api:
        client = anthropic.Anthropic(api_key="key", base_url=api.url)
        with client, client.messages.stream(model=MODEL, max_tokens=100, messages=[user("Hi")]) as stream:
            thinking, words, use = stream.get_final_message().content
    assert thinking.signature and (words.text, use.input) == ("Adding", {"a": 1})


def test_a_script_that_runs_out_fails_the_test():
    with (
        pytest.raises(AssertionError, match="no reply left for 'Hi'"),
        ApiStandIn([]) as api,
        pytest.raises(anthropic.BadRequestError),
    ):
        create(api, [user("Hi")])


@pytest.mark.parametrize("api_name", ["messages", "chat", "responses"])
async def test_a_stream_can_be_held_until_its_first_text_has_arrived(api_name):
    arrived, was_heard, text = Event(), [], "One two three. " * 20

    def before_event(event):
        if was_heard:
            was_heard.append(arrived.wait(20))
        elif "One" in str(event):
            was_heard.append(True)

    with ApiStandIn([ApiReply(text, before_event=before_event)]) as api:
        if api_name == "messages":
            model = AnthropicModel("sonnet", api_key="test", base_url=api.url)
        else:
            model = OpenAIModel("gpt-5", api_key="test", base_url=f"{api.url}/v1", api=api_name)
        async with System(Agent("clerk"), model=model) as system:
            async for event in system.start("Count.").events():
                if event.kind == "text_delta":
                    arrived.set()
    assert event.outcome.output == text and len(was_heard) > 1 and all(was_heard)
