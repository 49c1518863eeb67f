"""No framework: each message is encoded once, the SDK posts them, and its stream is read as bytes. It is no peer."""

import json

from anthropic import AsyncAnthropic, DefaultAioHttpClient
from httpx2 import Response

from benchmarks.compare.job import CLAUDE, Job, Run

TOOL = {"name": "lookup", "input_schema": {"type": "object", "properties": {"page": {"type": "integer"}}}}
SETTINGS = json.dumps({"model": CLAUDE, "max_tokens": 1_024, "stream": True, "tools": [TOOL]}).encode()


def message(role: str, content: str | list) -> bytes:
    return json.dumps({"role": role, "content": content}).encode()


async def streamed(job: Job) -> Run:
    client = AsyncAnthropic(api_key="unused", base_url=job.url, http_client=DefaultAioHttpClient())
    await job.stack.enter_async_context(client)

    async def call(history: list[bytes]) -> tuple[dict, str]:
        """The reply's one block, and its text or arguments."""
        body = b'%s, "messages": [%s]}' % (SETTINGS[:-1], b",".join(history))
        response = await client.post("/v1/messages", content=body, cast_to=Response, stream=True)
        frames = (await response.aread()).split(b"\n\n")[:-1]
        _, opened, *changes, _, _, _ = (json.loads(frame.partition(b"data: ")[2]) for frame in frames)
        pieces = (change["delta"].get("text") or change["delta"]["partial_json"] for change in changes)
        return opened["content_block"], "".join(pieces)

    async def run(prompt: str) -> str:
        history = [message("user", prompt)]
        while True:
            block, text = await call(history)
            if block["type"] == "text":
                return text
            block["input"] = json.loads(text)
            result = {"type": "tool_result", "tool_use_id": block["id"], "content": job.lookup(**block["input"])}
            history += message("assistant", [block]), message("user", [result])

    return run
