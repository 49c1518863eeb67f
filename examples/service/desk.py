"""The service's agents, and the bank that they pay through."""

import asyncio
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from remit import Agent, Context, Request, tool
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Peers

DATA = Path(os.environ.get("DESK_DATA", "."))
THINKING_SECONDS = float(os.environ.get("DESK_THINKING_SECONDS", "0.2"))


def pay(key: str, order_id: str, cents: int) -> str:
    """Stands in for a payment provider, which takes each idempotency key once."""
    with closing(sqlite3.connect(DATA / "bank.db", timeout=30)) as bank, bank:
        bank.execute("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, order_id TEXT, cents INTEGER)")
        bank.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", (key, order_id, cents))
    return f"Paid {cents} cents for {order_id}."


@tool(approval=True, idempotent=True)
def issue_refund(ctx: Context, order_id: str, cents: int) -> str:
    """Refund an order."""
    # The key is the same after a crash, so the call is safe to repeat.
    return pay(ctx.key, order_id, cents)


@tool
def send_voucher(order_id: str, cents: int) -> str:
    """Make up for a late order."""
    # This provider knows no idempotency key. After a crash in mid-call, the run asks a person what happened.
    return pay(os.urandom(8).hex(), order_id, cents)


desk = Peers(
    "desk",
    [
        Agent("triage", "Find out what the customer needs. Anything about an order goes to billing."),
        Agent(
            "billing", "Refund wrong charges, and send vouchers for late orders.", tools=[issue_refund, send_voucher]
        ),
    ],
    allowed_handoffs={"triage": ["billing"], "billing": ["triage"]},
)


async def scripted(request: Request) -> object:
    """Plays both agents, so that the service runs without a key."""
    await asyncio.sleep(THINKING_SECONDS)
    if request.messages[-1]["content"][-1]["type"] == "tool_result":
        return request.last_text
    said = " ".join(block.get("text", "") for block in request.messages[-1]["content"])
    if not (order := re.search(r"\b[A-Z]-\d+", said)):
        return "Which order is this about?"
    if request.agent == "triage":
        return ToolCall("transfer_to_billing", {"reason": "It is about an order."})
    return ToolCall("send_voucher" if "late" in said else "issue_refund", {"order_id": order[0], "cents": 500})


model = os.environ.get("DESK_MODEL") or FunctionModel(scripted, price=(2, 10))
