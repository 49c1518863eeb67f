"""No framework and no SDK: aiohttp and `json.loads`, with history in a list. It shows the scale, and is no peer."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import aiohttp

from benchmarks.compare.chat.script import FRONT_INSTRUCTION, INSTRUCTION, Chat, Turn, lookup

SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}


Write = Callable[[str], Awaitable[None]]


async def agent(chat: Chat, hands_off: bool = False) -> Turn:
    session = aiohttp.ClientSession(chat.url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
    http = await chat.stack.enter_async_context(session)

    async def chunks(path: str, fields: dict) -> AsyncIterator[bytes]:
        async with http.post(path, json=fields) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    return turns_on(chunks, chat, hands_off)


def turns_on(chunks: Callable[[str, dict], AsyncIterator[bytes]], chat: Chat, hands_off: bool) -> Turn:
    """A turn may also be given a function that takes each delta of Anthropic's."""
    histories = defaultdict(list)

    async def events(path: str, **fields) -> AsyncIterator[dict]:
        rest = b""
        async for chunk in chunks(path, {"model": chat.model, "stream": True, **fields}):
            *frames, rest = (rest + chunk).split(b"\n\n")
            for frame in frames:
                yield json.loads(frame.partition(b"data: ")[2].decode())

    async def call_messages(history: list, write: Write | None) -> str | None:
        pieces, tools = [], [{"name": "lookup", "input_schema": SCHEMA}]
        async for event in events("/v1/messages", system=INSTRUCTION, tools=tools, messages=history):
            if event["type"] == "content_block_delta":
                pieces.append(event["delta"].get("text") or event["delta"]["partial_json"])
                if write and "text" in event["delta"]:
                    await write(pieces[-1])
            elif event["type"] == "content_block_start":
                block = event["content_block"]
        if block["type"] == "text":
            history.append({"role": "assistant", "content": "".join(pieces)})
            return history[-1]["content"]
        block["input"] = json.loads("".join(pieces))
        result = {"type": "tool_result", "tool_use_id": block["id"], "content": await lookup(**block["input"])}
        history += {"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}

    async def call_responses(history: list) -> str | None:
        pieces, tools = [], [{"type": "function", "name": "lookup", "parameters": SCHEMA}]
        async for event in events("/responses", instructions=INSTRUCTION, tools=tools, input=history):
            if event["type"] == "response.output_text.delta":
                pieces.append(event["delta"])
            elif event["type"] == "response.output_item.done":
                item = event["item"]
        history.append(item)
        if pieces:
            return "".join(pieces)
        output = await lookup(**json.loads(item["arguments"]))
        history.append({"type": "function_call_output", "call_id": item["call_id"], "output": output})

    async def hand_off(history: list) -> None:
        tools = [{"type": "function", "name": "transfer_to_orders", "parameters": {"type": "object"}}]
        async for event in events("/responses", instructions=FRONT_INSTRUCTION, tools=tools, input=history):
            if event["type"] == "response.output_item.done":
                item = event["item"]
        history += item, {"type": "function_call_output", "call_id": item["call_id"], "output": "Passed on."}

    async def turn(conversation: str, question: str, write: Write | None = None) -> str:
        history = histories[conversation]
        call = partial(call_messages, write=write) if chat.vendor == "anthropic" else call_responses
        history.append({"role": "user", "content": question})
        if hands_off:
            await hand_off(history)
        while (answer := await call(history)) is None:
            pass
        return answer

    return turn


async def handoff(chat: Chat) -> Turn:
    """Both agents are sent the one history."""
    return await agent(chat, hands_off=True)


async def app(chat: Chat):
    return serving(await agent(chat))


def serving(turn: Turn):
    """A bare ASGI handler, which writes each delta as an event. What it adds to `agent` is uvicorn's share."""

    async def question_in(receive) -> tuple[str, str]:
        body, has_more = b"", True
        while has_more:
            message = await receive()
            body, has_more = body + message["body"], message["more_body"]
        given = json.loads(body)
        return given["threadId"], given["messages"][-1]["content"]

    async def serve(scope, receive, send) -> None:
        if scope["type"] != "http":
            return

        async def tell(kind: str, **fields) -> None:
            frame = f"data: {json.dumps({'type': kind, 'messageId': 'reply', **fields})}\n\n".encode()
            await send({"type": "http.response.body", "body": frame, "more_body": kind != "TEXT_MESSAGE_END"})

        conversation, question = await question_in(receive)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await tell("TEXT_MESSAGE_START")
        await turn(conversation, question, lambda text: tell("TEXT_MESSAGE_CONTENT", delta=text))
        await tell("TEXT_MESSAGE_END")

    return serve
