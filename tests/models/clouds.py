"""The SDK's Bedrock and Vertex clients, with a transport that carries their wire formats to the stand-in."""

import base64
import json
import re
import struct
import zlib

import anthropic
import httpx2

from remit.actors.models.anthropic import AnthropicModel


class CloudFront(httpx2.AsyncHTTPTransport):
    def __init__(self, route):
        super().__init__(limits=httpx2.Limits(max_keepalive_connections=0))
        self.route = route

    async def handle_async_request(self, request):
        body = json.loads(request.content)
        assert body.pop("anthropic_version") and "model" not in body
        body |= {"model": re.fullmatch(self.route, request.url.path)[1], "stream": True}
        url = request.url.copy_with(path="/v1/messages")
        forwarded = httpx2.Request("POST", url, json=body, headers={"authorization": request.headers["authorization"]})
        return await super().handle_async_request(forwarded)


class BedrockFront(CloudFront):
    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        return httpx2.Response(200, content=frames(response)) if response.status_code == 200 else response


async def frames(response):
    async for line in response.aiter_lines():
        if line.startswith("data: "):
            headers = b"".join(
                struct.pack(f"!B{len(name)}sBH", len(name), name, 7, len(value)) + value
                for name, value in ((b":message-type", b"event"), (b":event-type", b"chunk"))
            )
            payload = json.dumps({"bytes": base64.b64encode(line[6:].encode()).decode()}).encode()
            prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
            frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
            yield frame + struct.pack("!I", zlib.crc32(frame))


def bedrock(api):
    http = httpx2.AsyncClient(transport=BedrockFront(r"/model/(.+)/invoke-with-response-stream"))
    client = anthropic.AsyncAnthropicBedrock(api_key="key", aws_region="us-east-1", base_url=api.url, http_client=http)
    return AnthropicModel("global.anthropic.claude-sonnet-5-6", client)


def vertex(api):
    http = httpx2.AsyncClient(transport=CloudFront(r"/projects/p/locations/global/.+/models/(.+):streamRawPredict"))
    client = anthropic.AsyncAnthropicVertex(
        access_token="key", region="global", project_id="p", base_url=api.url, http_client=http
    )
    return AnthropicModel("claude-sonnet-5-6", client)
