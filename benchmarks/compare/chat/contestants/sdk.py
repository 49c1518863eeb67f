"""The floor, but with each request made by the vendor's SDK and its stream read as raw bytes. It is no peer."""

from functools import partial

from benchmarks.compare.chat.contestants import floor
from benchmarks.compare.chat.script import Chat, Turn


async def chunks_through(client, chat: Chat, _path: str, fields: dict):
    if chat.vendor == "anthropic":
        create = partial(client.messages.with_streaming_response.create, max_tokens=1_024)
    else:
        create = client.responses.with_streaming_response.create
    async with create(**fields) as response:
        async for chunk in response.iter_bytes():
            yield chunk


async def agent(chat: Chat, hands_off: bool = False) -> Turn:
    return floor.turns_on(partial(chunks_through, await chat.client(), chat), chat, hands_off)


async def handoff(chat: Chat) -> Turn:
    return await agent(chat, hands_off=True)


async def app(chat: Chat):
    return floor.serving(await agent(chat))
