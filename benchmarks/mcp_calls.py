"""What Remit adds to an MCP call, to a turn with many tools, and to the start of many servers.

    python -m benchmarks.mcp_calls [--calls 50] [--rounds 20]

A call's time in Remit is that of a whole agent turn, with a model that answers at once. So it includes the model step
and the journal in memory, which the bare client does not have.
"""

import argparse
import asyncio
import json
import sys
from statistics import median
from time import perf_counter

TOOLS, SERVERS = 25, 20


def serve_with_sdk() -> None:
    from mcp.server.mcpserver import MCPServer

    async def echo(text: str) -> str:
        return text

    server = MCPServer("echo", log_level=None)
    server.add_tool(echo)
    server.run("stdio")


def serve_many_tools() -> None:
    """By hand, since twenty imports of the SDK would be all that a start measures. It takes half a second to start."""
    import time

    time.sleep(0.5)
    tools = [{"name": f"t{n}", "description": "Do it.", "inputSchema": {"type": "object"}} for n in range(TOOLS)]
    about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": ""}}
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = about if message["method"] == "initialize" else {"tools": tools}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)


def caller(name: str, calls: int):
    from remit.testing import FunctionModel, ToolCall

    async def reply(request):
        assert not request.transcript[request.length - 1]["content"][0].get("is_error"), request.last_text
        return ToolCall(name, {"text": "hi"}) if request.length < 2 * calls else "done"

    return FunctionModel(reply)


async def per_turn(system, calls: int, **options) -> float:
    began = perf_counter()
    outcome = await system.run("go", **options)
    assert outcome.ok and not outcome.caveats, outcome
    return (perf_counter() - began) / calls * 1e6


async def call_overhead(protocol: str, calls: int, rounds: int) -> float:
    from mcp import Client, StdioServerParameters

    from remit import Agent, Budget, McpServer, System

    command = {"command": sys.executable, "args": [__file__, "--serve", "sdk"]}
    agent = Agent("a", mcp=[McpServer("s", **command, protocol=protocol)], max_turns=calls + 1)
    system = System(agent, model=caller("s__echo", calls), budget=Budget(model_calls=calls + 1))
    bare, ours = [], []
    async with system, Client(StdioServerParameters(**command), mode=protocol) as client:
        for _ in range(rounds + 1):
            began = perf_counter()
            for _ in range(calls):
                await client.call_tool("echo", {"text": "hi"})
            bare.append((perf_counter() - began) / calls * 1e6)
            ours.append(await per_turn(system, calls))
    return median(after / before - 1 for before, after in zip(bare[1:], ours[1:], strict=True))


async def many_tools(calls: int, rounds: int) -> None:
    from remit import Agent, Budget, McpServer, System

    async def echo(text: str) -> str:
        return text

    command = {"command": sys.executable, "args": [__file__, "--serve", "many"], "protocol": "legacy"}
    servers = [McpServer(f"s{n}", **command) for n in range(SERVERS)]
    few, many = (
        Agent(name, tools=[echo], mcp=mcp, max_turns=calls + 1) for name, mcp in (("few", []), ("many", servers))
    )
    began = perf_counter()
    async with System(few, many, model=caller("echo", calls), budget=Budget(model_calls=calls + 1)) as system:
        assert sum(len(status.tools) for status in await system.mcp.servers()) == TOOLS * SERVERS
        print(f"start of {SERVERS} servers that each sleep 0.5 s: {perf_counter() - began:.1f} s")
        times = [[await per_turn(system, calls, to=name) for name in ("few", "many")] for _ in range(rounds)]
    without, with_tools = map(median, zip(*times, strict=True))
    print(f"turn: {without:.0f} us with 1 tool, {with_tools:.0f} us with {TOOLS * SERVERS} more on {SERVERS} servers")


async def main(calls: int, rounds: int) -> None:
    for protocol in ("auto", "legacy"):
        # One server process can be a tenth faster than another, so each figure has a fresh pair.
        added = [await call_overhead(protocol, calls, rounds) for _ in range(9)]
        print(f"call, protocol={protocol}: {median(added):+.0%} ({min(added):+.0%} to {max(added):+.0%})")
    await many_tools(calls, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--serve", choices=["sdk", "many"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_with_sdk() if args.serve == "sdk" else serve_many_tools()
    else:
        asyncio.run(main(args.calls, args.rounds))
