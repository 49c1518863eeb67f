"""What real servers of chat completions send and refuse, through the real SDK."""

import json

import httpx2
import openai
import pytest
from pydantic import BaseModel

from remit import Agent, ModelError, OpenAIModel, Retries, Settings, System
from remit.actors.models.base import INVALID_JSON
from remit.actors.models.openai_demands import Demand, Demands
from remit.testing import ApiFault, ApiReply, ApiStandIn
from tests.models.helpers import ADD, IMAGE, Chat, call, gpt, results, serving, text

VENDORS = ["openai", "deepseek", "openrouter", "gemini", "mistral", "ollama", "snowflake"]


def other(api):
    return gpt(api, "some-model")


def add(a: int) -> int:
    """Add one."""
    return a + 1


async def from_chunks(*chunks, end="data: [DONE]\n\n", chat=None):
    """The reply to a stream of these deltas, or whole chunks."""
    whole = [chunk if "choices" in chunk else {"choices": [{"delta": chunk}]} for chunk in chunks]
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in whole) + end
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, text=stream))
    http = httpx2.AsyncClient(transport=transport)
    async with openai.AsyncOpenAI(api_key="key", base_url="http://127.0.0.1/v1", http_client=http) as client:
        return await (chat or Chat(tools=[ADD])).send(OpenAIModel("some-model", client), "Hi")


def piece(arguments, name=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


@pytest.mark.parametrize("vendor", VENDORS)
async def test_an_agent_uses_tools_over_two_runs_and_a_restart(vendor, tmp_path):
    script = [["Adding.", call("add", a=1), call("add", a=2)], call("add", a=3), "Done"] * 2
    with ApiStandIn(script, thinking=True, imitates=vendor) as api:
        for _ in range(2):
            async with System(Agent("a", tools=[add]), model=other(api), journal=tmp_path / "j.db") as system:
                outcome = await system.run("Go", conversation="c")
            assert outcome.output == "Done"
    answered = [request for request in api.requests if request.status == 200]
    assert [m["content"] for m in answered[-1].messages if m["role"] == "tool"] == ["2", "3", "4"] * 2
    assert outcome.usage.output_tokens == sum(request.usage["output_tokens"] for request in answered[3:])
    # Each new model object learns this once.
    assert ["stream_options" in reason for reason in api.refused] == ([True] * 2 if vendor == "mistral" else [])


@pytest.mark.parametrize(
    ("vendor", "given_back"),
    [
        ("deepseek", {"reasoning_content": "Let me think."}),
        ("openrouter", {"reasoning": "Let me think."}),
        ("ollama", {"reasoning": "Let me think."}),
        ("mistral", {"content": [{"type": "thinking", "thinking": [text("Let me think.")]}]}),
    ],
)
async def test_reasoning_and_ids_are_heard_and_given_back(vendor, given_back):
    asked = {"type": "tool_use", "id": "Abc123xyz", "name": "add", "input": {"a": 1}}
    async with serving(other, [asked, "Done"], thinking=True, imitates=vendor) as (api, model):
        chat = Chat(tools=[ADD])
        first = await chat.send(model, "Go")
        assert "".join(chat.heard.thoughts) == "Let me think." and not chat.streamed
        assert chat.heard.calls == {(first.content[-1]["id"], "add"): '{"a": 1}'}
        await chat.send(model, results(first, text("2")))
    message = api.requests[-1].messages[1]
    assert message.items() >= given_back.items() and message["tool_calls"][0]["id"] == "Abc123xyz"
    if vendor == "openrouter":
        (detail,) = message["reasoning_details"]
        assert detail["text"] == "Let me think." and detail["signature"]


@pytest.mark.parametrize("vendor", ["deepseek", "gemini", "mistral"])
async def test_a_call_that_another_server_made_costs_one_refusal_for_good(vendor):
    async with serving(other, imitates=vendor) as (api, model):
        asked = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "add", "input": {}}]}
        shown = [text("2"), IMAGE] if vendor == "mistral" else "2"
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": shown}]}
        for _ in range(2):
            await Chat(tools=[ADD]).send(model, "Go", asked, answer)
    assert [request.status for request in api.requests] == [*([422] if vendor == "mistral" else []), 400, 200, 200]


async def test_a_model_that_refuses_tools_here_is_called_through_the_responses_api():
    async with serving(lambda api: gpt(api, "gpt-5.6-sol"), [call("add", a=1), "Done"], thinking=True) as (api, model):
        async with System(Agent("a", tools=[add]), model=model) as system:
            assert (await system.run("Go")).output == "Done"
        told_to_stay = OpenAIModel("gpt-5.6-sol", api_key="key", base_url=f"{api.url}/v1", api="chat")
        with pytest.raises(ModelError, match="use /v1/responses"):
            await Chat(tools=[ADD]).send(told_to_stay, "Go")
        await told_to_stay.aclose()
    paths = [request.path.rpartition("/")[2] for request in api.requests]
    assert paths == ["completions", "responses", "responses", "completions"]


@pytest.mark.parametrize("format", ["chat", "responses"])
async def test_every_array_has_items(format):
    class Span(BaseModel):
        ends: tuple[int, str]

    def draw(point: tuple[int, int], spans: dict[str, list[Span]] | None = None) -> str:
        """Draw."""
        return "drawn"

    with ApiStandIn([call("draw", point=[1, 2]), "Done", Span(ends=(1, "b"))]) as api:
        model = OpenAIModel("gpt-5", api_key="key", base_url=f"{api.url}/v1", api=format)
        for agent, output in ((Agent("a", tools=[draw]), "Done"), (Agent("b", output=Span), Span(ends=(1, "b")))):
            async with System(agent, model=model) as system:
                assert (await system.run("Go")).output == output
    assert api.refused == [] and api.requests[1].last_text == "drawn"


@pytest.mark.parametrize(
    ("name", "asked", "sent"),
    [
        ("gpt-4-turbo", None, {"max_tokens": 4096}),
        ("gpt-4o", 50_000, {"max_tokens": 16_384}),
        ("gpt-5", None, {"max_completion_tokens": 32_000}),
        ("home-grown", None, {"max_tokens": 16_000}),
    ],
)
async def test_max_tokens_follows_the_model(name, asked, sent):
    with ApiStandIn() as api:
        async with System(Agent("a"), model=gpt(api, name), settings=Settings(max_tokens=asked)) as system:
            assert (await system.run("Go")).output == "OK"
    assert [{key: value for key, value in r.body.items() if key.startswith("max_")} for r in api.requests] == [sent]
    assert OpenAIModel("home-grown", context_window=8000).max_tokens == 2000


@pytest.mark.parametrize(
    ("refusal", "demands"),
    [
        (
            "max_tokens is too large: 16000. This model supports at most 4096 completion tokens.",
            Demands(output_limit=4096),
        ),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", Demands(output_limit=8192)),
        ("`max_tokens` must be less than or equal to `8192` for llama-3-9000", Demands(output_limit=8192)),
        (
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            Demands({Demand.MAX_COMPLETION_TOKENS}),
        ),
        ("[{'type': 'extra_forbidden', 'loc': ['body', 'max_completion_tokens']}]", Demands({Demand.MAX_TOKENS})),
        ("Unsupported value: 'temperature' does not support 0.2 with this model.", Demands({Demand.NO_TEMPERATURE})),
        ("Unrecognized request argument supplied: reasoning_effort", Demands({Demand.NO_EFFORT})),
        ("'messages.2': property 'reasoning_content' is unsupported", Demands({Demand.NO_REASONING})),
        ("temperature must be at most 1.5", Demands()),
        ("Unsupported value: 'reasoning_effort' does not support 'max' with this model.", Demands()),
    ],
)
def test_a_refusal_is_read_for_what_it_demands(refusal, demands):
    assert Demands().after(refusal, 16_000) == demands


async def test_a_change_is_kept_only_if_it_worked():
    too_large = ApiFault(400, "the valid range of max_tokens is [1, 512]")
    async with serving(other, [too_large, ApiFault(400, "No."), too_large, "OK", "OK"]) as (api, model):
        with pytest.raises(ModelError, match="No"):
            await Chat().send(model, "Hi")
        for _ in range(2):
            await Chat().send(model, "Hi")
    assert [request.body["max_tokens"] for request in api.requests] == [1000, 512, 1000, 512, 512]


async def test_a_refused_response_format_is_named_as_a_bad_schema():
    async with serving(other, imitates="deepseek") as (_, model):
        with pytest.raises(ModelError) as caught:
            await Chat(schema={"type": "object", "properties": {}}).send(model, "Hi")
    assert caught.value.bad_schema


@pytest.mark.parametrize(
    "deltas",
    [
        [piece('{"a":1}', "add", index=0, id="x"), piece('{"a":2}', "add", index=0, id="y")],
        [piece('{"a":1}', "add"), piece('{"a":2}', "add")],
        [piece({"a": 1}, "add", id="x"), piece({"a": 2}, "add", id="y")],
        [piece("", "add", id="x"), piece('{"a":1}'), piece('{"a"', "add", id="y"), piece(":2}", id="")],
        [piece('{"a"', "add", index=0), piece('{"a"', "add", index=1), piece(":1}", index=0), piece(":2}", index=1)],
        [piece('{"a"', "add", index=0, id="x"), piece(":1}", "add", index=0, id="x"), piece('{"a":2}', "add", index=1)],
        [piece('{"a"', "add", index=0, id="x"), piece(":1}", index=0, id="z"), piece('{"a":2}', "add", index=1)],
    ],
)
async def test_parallel_calls_are_told_apart_however_they_are_numbered(deltas):
    reply = await from_chunks(*deltas)
    assert [(block["name"], block["input"]) for block in reply.content] == [("add", {"a": 1}), ("add", {"a": 2})]
    assert reply.stop_reason == "tool_use"


async def test_arguments_that_are_not_json_are_kept_for_the_agent_to_refuse():
    reply = await from_chunks(piece("{a: 1", "add", index=0))
    assert (reply.stop_reason, reply.content[0]["input"]) == ("tool_use", {INVALID_JSON: "{a: 1"})


async def test_without_a_finish_reason_only_done_shows_that_a_stream_is_whole():
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}
    assert (await from_chunks({"content": "Hi"}, usage)).stop_reason == "end_turn"
    full = {"choices": [], "usage": {"completion_tokens": 1000}}
    assert (await from_chunks({"content": "Hi"}, full)).stop_reason == "max_tokens"
    for chunks, end in (([{"content": "Hi"}, usage], ""), ([], "data: [DONE]\n\n")):
        with pytest.raises(ModelError, match="ended before"):
            await from_chunks(*chunks, end=end)


@pytest.mark.parametrize("vendor", VENDORS)
async def test_a_stream_that_ends_early_is_never_an_answer(vendor):
    async with serving(other, [ApiReply("Half", breaks="early_end")], imitates=vendor) as (_, model):
        with pytest.raises(ModelError, match="ended before"):
            await Chat().send(model, "Hi")


@pytest.mark.parametrize(
    "error",
    [
        {"choices": [{"delta": {}, "error": {"code": 502, "message": "upstream"}}]},
        {"choices": None, "object": "error", "message": "engine dead", "code": 500},
    ],
)
async def test_a_reply_that_ends_in_an_error_is_not_taken_for_whole(error):
    with pytest.raises(ModelError):
        await from_chunks({"content": "The dose is 1"}, error, chat=Chat(retries=Retries(attempts=1)))


@pytest.mark.parametrize(("first", "kept"), [("length", "max_tokens"), ("abort", "abort"), ("null", "end_turn")])
async def test_only_a_reply_that_was_cut_off_stays_so_after_a_later_stop(first, kept):
    ends = [{"choices": [{"delta": {}, "finish_reason": reason}]} for reason in (first, "stop")]
    assert (await from_chunks({"content": "The dose is 1"}, *ends)).stop_reason == kept


async def test_a_whole_call_that_is_sent_twice_is_one_call():
    whole = piece('{"a": 1}', "add", id="c1", index=0)
    assert [block["input"] for block in (await from_chunks(whole, whole)).content] == [{"a": 1}]
