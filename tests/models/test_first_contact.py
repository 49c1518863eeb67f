"""What real servers do now and then, and what must never reach them."""

import asyncio
import json
import math
from contextlib import asynccontextmanager

import httpx2
import openai
import pytest

from remit import (
    Agent,
    AnthropicModel,
    Budget,
    HostedTool,
    ModelError,
    OpenAIModel,
    Retries,
    Settings,
    System,
    WebSearch,
)
from remit.actors.models import pool
from remit.testing import ApiFault, ApiReply, ApiStandIn
from tests.models.helpers import Chat, call, claude, gpt, responses, serving
from tests.models.test_mistakes import raw_call

every_format = pytest.mark.parametrize("make", [claude, gpt, responses])


@asynccontextmanager
async def streaming(*events, **options):
    """A model whose server answers every request with these events."""
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, text=stream)))
    async with openai.AsyncOpenAI(api_key="key", base_url="http://127.0.0.1/v1", http_client=http) as client:
        yield OpenAIModel("gpt-5", client, **options)


@every_format
@pytest.mark.parametrize(("number", "is_run"), [("NaN", False), ("-Infinity", False), ("1e999", True)])
async def test_no_request_holds_a_number_that_json_lacks(make, number, is_run):
    ran = []

    def cap(most: float = math.inf) -> str:
        ran.append(most)
        return "capped"

    with ApiStandIn([raw_call("cap", f'{{"most": {number}}}'), "Done"]) as api:
        async with System(Agent("a", tools=[cap]), model=make(api)) as system:
            assert (await system.run("Go")).output == "Done"
    assert bool(ran) == is_run
    assert all(json.dumps(request.body, allow_nan=False) for request in api.requests)


@pytest.mark.parametrize(
    ("kind", "code", "too_long", "transient"),
    [
        ("invalid_request_error", "context_length_exceeded", True, False),
        ("insufficient_quota", "insufficient_quota", False, False),
        ("invalid_request_error", "invalid_prompt", False, False),
        ("server_error", "server_error", False, True),
        ("invalid_request_error", "rate_limit_exceeded", False, True),
    ],
)
async def test_an_error_inside_a_stream_means_what_it_would_as_a_status(kind, code, too_long, transient):
    async with streaming(
        {"type": "error", "error": {"type": kind, "code": code, "message": "No."}}, api="responses"
    ) as m:
        with pytest.raises(ModelError) as raised:
            await Chat().send(m, "Hi")
    assert (raised.value.too_long, raised.value.transient) == (too_long, transient)


@pytest.mark.parametrize(("make", "field"), [(gpt, "max_completion_tokens"), (responses, "max_output_tokens")])
async def test_a_limit_in_extra_holds_unless_the_budget_is_smaller(make, field):
    with ApiStandIn(["Done"] * 2) as api:
        async with System(Agent("a"), model=make(api), settings=Settings(extra={field: 50_000})) as system:
            assert (await system.run("Go")).ok and (await system.run("Go", budget=Budget(tokens=2_000))).ok
    assert api.requests[0].body[field] == 50_000
    assert 1_000 < api.requests[1].body[field] < 2_000


async def test_a_budget_holds_on_a_server_that_reports_no_usage():
    piece = {"index": 0, "id": "c", "function": {"name": "again", "arguments": "{}"}}

    def again() -> str:
        return "x" * 500

    async with (
        streaming({"choices": [{"delta": {"tool_calls": [piece]}, "finish_reason": "tool_calls"}]}) as model,
        System(Agent("a", tools=[again]), model=model) as system,
    ):
        outcome = await system.run("Go", budget=Budget(tokens=3_000))
    assert outcome.failure.kind == "budget"
    assert 0 < outcome.usage.input_tokens + outcome.usage.output_tokens <= 3_000
    assert "reported no usage" in outcome.caveats[0]


async def test_a_budget_counts_a_reply_whose_usage_has_only_its_input():
    said = {"choices": [{"delta": {"content": "hi " * 200}, "finish_reason": "stop"}]}
    async with (
        streaming(said, {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": None}}) as model,
        System(Agent("a"), model=model) as system,
    ):
        outcome = await system.run("Go", budget=Budget(tokens=3_000))
    assert outcome.usage.input_tokens == 9 and outcome.usage.output_tokens >= 600
    assert "reported no usage" in outcome.caveats[0]


async def test_a_reply_of_one_token_is_believed_though_its_signature_is_long():
    delta = {"content": "Yes", "extra_content": {"google": {"thought_signature": "A" * 400}}}
    said = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
    async with (
        streaming(said, {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}) as model,
        System(Agent("a"), model=model) as system,
    ):
        outcome = await system.run("Go", budget=Budget(tokens=3_000))
    assert (outcome.usage.output_tokens, outcome.caveats) == (1, ())


async def test_a_budget_counts_a_reply_that_came_in_no_delta():
    item = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "hi " * 200}]}
    events = [{"type": f"response.output_item.{stage}", "output_index": 0, "item": item} for stage in ("added", "done")]
    response = {"status": "completed", "output": [item], "usage": {"input_tokens": 9, "output_tokens": 0}}
    async with (
        streaming(*events, {"type": "response.completed", "response": response}, api="responses") as model,
        System(Agent("a"), model=model) as system,
    ):
        outcome = await system.run("Go", budget=Budget(tokens=3_000))
    assert outcome.usage.output_tokens >= 600 and "reported no usage" in outcome.caveats[0]


async def test_cached_input_keeps_its_price_in_a_reply_that_broke_off(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.001)
    broken = ApiReply("x" * 900, breaks="drop", usage={"input_tokens": 10, "cache_read_input_tokens": 100_000})
    with ApiStandIn([broken, "Done"] * 2) as api:
        async with System(Agent("a"), model=(model := claude(api))) as system:
            reported, guessed = [(await system.run("Go", budget=b)).usage.cost for b in (None, Budget(cost=1))]
    assert guessed - reported == pytest.approx(model.worst_cost(0, 900), rel=0.02)


@every_format
@pytest.mark.parametrize("written", ["x" * 3_000, call("write", text="x" * 3_000)], ids=["text", "arguments"])
async def test_a_budget_counts_replies_that_broke_off(make, written, monkeypatch):
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.001)
    with ApiStandIn(lambda request: ApiReply(written, breaks="drop")) as api:
        async with System(Agent("a"), model=make(api)) as system:
            outcome = await system.run("Go", budget=Budget(tokens=1_000))
    assert outcome.failure.kind == "budget"
    assert 0 < sum(request.usage["output_tokens"] for request in api.requests) <= 1_000


async def test_to_ask_a_budget_for_room_again_gives_no_more_attempts(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.001)
    settings = Settings(retries=Retries(attempts=2))
    with ApiStandIn(lambda request: ApiReply("x" * 3_000, breaks="drop")) as broken, ApiStandIn(["Done"]) as spare:
        async with System(Agent("a"), model=claude(broken), fallback=[responses(spare)], settings=settings) as system:
            assert (await system.run("Go", budget=Budget(cost=0.05))).output == "Done"
    assert len(broken.requests) == 2


async def test_thinking_fits_in_the_limit_that_a_budget_leaves():
    thinking = {"type": "enabled", "budget_tokens": 8_000}
    interleaved = {"betas": ["interleaved-thinking-2025-05-14"]}
    with ApiStandIn(["Done"] * 3) as api:
        for cost, extra in ((0.1, None), (0.01, None), (0.1, interleaved)):
            settings = Settings(thinking=thinking, extra=extra)
            async with System(Agent("a"), model=claude(api, "claude-sonnet-4-5"), settings=settings) as system:
                assert (await system.run("Go", budget=Budget(cost=cost))).output == "Done"
    lowered, too_tight, unbounded = (request.body for request in api.requests)
    assert 1_024 <= lowered["thinking"]["budget_tokens"] < lowered["max_tokens"] < 8_000
    assert "thinking" not in too_tight and unbounded["thinking"] == thinking


async def test_a_fallback_is_not_sent_claudes_betas():
    settings = Settings(extra={"betas": ["some-beta"]}, retries=Retries(attempts=1))
    with ApiStandIn([ApiFault(529)]) as down, ApiStandIn(["Done"]) as spare:
        async with System(Agent("a"), model=claude(down), fallback=[responses(spare)], settings=settings) as system:
            assert (await system.run("Go")).output == "Done"
    assert "betas" not in spare.requests[0].body


async def test_a_fallback_for_which_no_budget_can_hold_is_skipped():
    agent, settings = Agent("a", tools=[WebSearch()]), Settings(retries=Retries(attempts=1))
    with ApiStandIn([ApiFault(529)]) as down, ApiStandIn(["Done"]) as spare:
        fallback = [gpt(spare), responses(spare)]
        async with System(agent, model=claude(down), fallback=fallback, settings=settings) as system:
            outcome = await system.run("Go", budget=Budget(cost=1))
    assert outcome.output == "Done" and "cannot cap" in outcome.caveats[-1]


@pytest.mark.parametrize(
    "said", [{"commentary": "Let me look.", "final_answer": '{"n": 42}'}, {"commentary": '{"n": 42}'}]
)
async def test_commentary_is_a_typed_answer_only_if_nothing_else_was_said(said):
    items = [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"}] + [
        {"type": "message", "id": phase, "phase": phase, "content": [{"type": "output_text", "text": words}]}
        for phase, words in said.items()
    ]
    events = [
        {"type": f"response.output_item.{stage}", "output_index": place, "item": item}
        for place, item in enumerate(items)
        for stage in ("added", "done")
    ]
    whole = {"type": "response.completed", "response": {"status": "completed", "output": items}}
    async with (
        streaming(*events, whole, api="responses") as model,
        System(Agent("a", output=dict[str, int]), model=model) as system,
    ):
        outcome = await system.run("Go")
    assert (outcome.output, outcome.usage.model_calls) == ({"n": 42}, 1)


async def test_an_agents_offer_keeps_nothing_for_each_conversations_container():
    spec = HostedTool({"type": "code_interpreter"}).spec
    async with serving(responses, lambda request: "Done") as (api, model):
        offer, sizes = Chat(tools=[spec]).offer, []
        for number in range(3):
            chat = Chat()
            chat.offer, chat.container = offer, {"provider": "openai", "id": f"cntr_{number}", "expires": math.inf}
            await chat.send(model, "Hi")
            sizes.append(len(offer.memo))
    assert [request.body["tools"][0]["container"] for request in api.requests] == ["cntr_0", "cntr_1", "cntr_2"]
    assert len(set(sizes)) == 1


async def test_gemini_is_not_sent_openais_admin_key(monkeypatch):
    with ApiStandIn([call("none"), "Done"]) as api:
        for name, value in {"GEMINI_BASE_URL": f"{api.url}/v1", "GEMINI_API_KEY": "g", "OPENAI_ADMIN_KEY": "a"}.items():
            monkeypatch.setenv(name, value)
        async with System(Agent("a"), model="gemini:gemini-3-pro") as system:
            assert (await system.run("Go")).ok
    assert {request.headers["authorization"] for request in api.requests} == {"Bearer g"}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_stream_is_read_however_its_lines_end_and_its_bytes_are_cut(end, size):
    lines = [": busy", "", 'data:{"choices":[{"delta":', 'data: {"content":"é\u2028"}}]}', "", "id: 2", "event: chunk"]
    lines += [r'data: {"choices":[{"delta":{"content":"\ud83d"}}]}', "", "data: [DONE]", "", ""]
    stream = end.join(lines).encode()

    async def chunks():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, content=chunks())))
    async with openai.AsyncOpenAI(api_key="key", base_url="http://127.0.0.1/v1", http_client=http) as client:
        assert (await Chat().send(OpenAIModel("some-model", client), "Hi")).text == "é\u2028\ud83d"


async def test_a_server_is_given_up_on_only_once_its_pings_stop(monkeypatch):
    monkeypatch.setattr("remit.actors.models.hosted.IDLE_SECONDS", 0.3)
    pings = []

    async def serve(reader, writer):
        await reader.readuntil(b"]}]}")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        while len(pings) < 20:
            pings.append(writer.write(b"event: ping\ndata: {}\n\n"))
            await asyncio.sleep(0.03)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        model = AnthropicModel(
            "sonnet", api_key="key", base_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        )
        with pytest.raises(ModelError, match="nothing came") as raised:
            await Chat().send(model, "Hi")
        await model.aclose()
    assert raised.value.transient and len(pings) == 20
