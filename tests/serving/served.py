"""What the tests serve. The message says what the model does: `TOOL {arguments}` calls that tool."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

from pydantic import BaseModel

from remit import Agent, Context, Files, LocalWorkspace, Shell, Worker, ask_human, tool, workflow
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Peers

print("noise on import")


@tool(approval=True)
def refund(cents: int) -> str:
    """Refund an order."""
    with open("refunds.txt", "a") as ledger:
        print(cents, file=ledger)
    return f"refunded {cents}"


def noisy() -> str:
    """Write to stdout in every way, and read stdin."""
    print("noise from print")
    os.write(1, b"noise from the descriptor")
    subprocess.run("echo noise from a child; cat", shell=True, check=True)
    return "quiet"


async def hang(ctx: Context) -> str:
    """Never end."""
    ctx.progress("hanging")
    try:
        await asyncio.Event().wait()
    finally:
        Path("unwound.txt").touch()


async def whoami(ctx: Context) -> str:
    """Say for whom the run is."""
    return f"{ctx.task.run.submission.principal} {os.environ.get('REMIT_TOKEN')}"


async def reply(request):
    said = [block for turn in request.messages if turn["role"] == "user" for block in turn["content"]]
    if said[-1]["type"] == "tool_result":
        return f"result: {request.last_text}"
    word, _, rest = request.last_text.rpartition("\n")[2].partition(" ")
    if word == "crash":
        raise RuntimeError("the model broke")
    if word == "recall":
        return " | ".join(block["text"] for block in said if block["type"] == "text")
    if word == "kinds":
        return " ".join(block["type"] for block in said)
    if word == "refund" and request.agent == "triage":
        return ToolCall("transfer_to_refunds", {"reason": "money"})
    if request.agent == "refunds":
        return ToolCall("refund", {"cents": 5})
    if rest.startswith("{"):
        return ["Working.", ToolCall(word, json.loads(rest))]
    return f"echo: {request.last_text}"


model = FunctionModel(reply)
helper = Agent("helper", model=model, description="Helps.", tools=[refund, noisy, hang, whoami, ask_human])
desk = Peers(
    "desk",
    [Agent("triage", model=model, tools=[hang]), Agent("refunds", model=model, tools=[refund])],
    allowed_handoffs={"triage": ["refunds"]},
)
coder = Agent("coder", model=model, tools=[Shell(".", approval=False, env={"ADDED": "a b"}), Files(".")])
brief = Agent("brief", model=model, tools=[whoami], max_turns=1)
odd = Worker("odd", lambda contract: b"caf\xe9".decode(errors="surrogateescape"))


class Sandbox(LocalWorkspace):
    pass


sandboxed = Agent("sandboxed", model=model, tools=[Shell(Sandbox("."), approval=False)])


class Both(BaseModel):
    parts: list[str]


@workflow(members=[helper])
async def twice(ctx, contract):
    parts = await ctx.gather(ctx.delegate(helper, f"{contract.goal} {n}") for n in (1, 2))
    ctx.caveat("only two were asked")
    return Both(parts=parts)
