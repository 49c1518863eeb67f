"""A stateless MCP server on stdio, whose one tool asks a question.

It is written without the SDK, which signs its request state with a key that lasts for one process and ten minutes.
"""

import json
import sys

STATE = "seats-on-hold"
FORM = {"type": "object", "properties": {"seat": {"type": "string"}}, "required": ["seat"]}
UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


def book(params):
    if params.get("requestState") != STATE:
        question = {"method": "elicitation/create", "params": {"message": "Which seat?", "requestedSchema": FORM}}
        return {"resultType": "input_required", "inputRequests": {"seat": question}, "requestState": STATE}
    answer = params["inputResponses"]["seat"]
    text = f"#booked {answer['content']['seat']}" if answer["action"] == "accept" else "#not-booked"
    return {"content": [{"type": "text", "text": text}]}


def result_of(method, params):
    if method == "server/discover":
        return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **UNCACHED}
    if method == "tools/list":
        return {"tools": [{"name": "book", "inputSchema": {"type": "object"}}], **UNCACHED}
    return book(params) if method == "tools/call" else {}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            result = {"resultType": "complete"} | result_of(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
