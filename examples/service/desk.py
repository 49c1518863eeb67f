"""The service's agents, the two shops that they serve, and the bank that they pay through."""

import asyncio
import logging
import os
import re
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from remit import Agent, AgentTool, Blocked, Context, Handoff, Hook, Request, Revise, Role, System, tool
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Edge, Peers

DATA = Path(os.environ.get("DESK_DATA", "."))
THINKING_SECONDS = float(os.environ.get("DESK_THINKING_SECONDS", "0.2"))
CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){12,18}\d\b")


@dataclass(frozen=True)
class Shop:
    """A tenant. It is a run's `deps`, and its key is the run's principal."""

    name: str
    approval_from_cents: int
    dollars_a_day: float
    has_billing: bool = True
    has_lawyer: bool = False


SHOPS = {
    "acme": Shop("Acme", approval_from_cents=100, dollars_a_day=1_000, has_lawyer=True),
    "bolt": Shop("Bolt", approval_from_cents=10_000, dollars_a_day=0.01),
}


class Claim(BaseModel):
    order_id: str


class Summary(BaseModel):
    orders: list[str]
    is_settled: bool


class Policy(Hook):
    def __init__(self) -> None:
        self._spent: dict[str | None, tuple[float, float]] = {}

    def on_submit(self, goal: str, principal: str | None) -> str:
        return CARD_NUMBER.sub("[card]", goal)

    async def before_contract(self, ctx: Context[Shop], contract) -> None:
        if contract.parent_id is None and await self._spent_today(ctx) >= ctx.deps.dollars_a_day:
            raise Blocked("The desk is closed for today.")

    async def _spent_today(self, ctx: Context[Shop]) -> float:
        """Adding up takes longer the more runs a tenant has, so a busy one's runs share a sum for a second."""
        until, dollars = self._spent.get(ctx.principal, (0.0, 0.0))
        if time.monotonic() >= until:
            self._spent[ctx.principal] = time.monotonic() + 1, dollars
            dollars = (await ctx.find(System).journal.usage(principal=ctx.principal, since=timedelta(days=1))).cost
            self._spent[ctx.principal] = time.monotonic() + 1, dollars
        return dollars

    def before_tool(self, ctx: Context[Shop], call: ToolCall) -> None:
        logging.getLogger("audit").info("%s: %s(%s)", ctx.principal, call.name, call.arguments)

    def before_handoff(self, ctx: Context[Shop], handoff: Handoff) -> None:
        if handoff.input is not None and handoff.input.order_id.startswith("X-"):
            raise Blocked("That order is with the fraud team. Tell the customer that they will be written to.")

    def after_model(self, ctx: Context[Shop], reply) -> None:
        if "guarantee" in reply.text:
            raise Revise("Promise nothing.")


def pay(key: str, order_id: str, cents: int) -> str:
    """Stands in for a payment provider, which takes each idempotency key once."""
    with closing(sqlite3.connect(DATA / "bank.db", timeout=30)) as bank, bank:
        bank.execute("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, order_id TEXT, cents INTEGER)")
        bank.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", (key, order_id, cents))
    return f"Paid {cents} cents for {order_id}."


def is_large(call: ToolCall, ctx: Context[Shop]) -> bool:
    return call.arguments["cents"] >= ctx.deps.approval_from_cents


@tool(approval=is_large, expires=timedelta(days=1), idempotent=True)
def issue_refund(ctx: Context[Shop], order_id: str, cents: int) -> str:
    """Refund an order."""
    # The key is the same after a crash, so the call is safe to repeat.
    receipt = pay(ctx.key, order_id, cents)
    ctx.state["refunded"] = [*ctx.state.get("refunded", []), order_id]
    return receipt


@tool(final=True)
def send_voucher(order_id: str, cents: int) -> str:
    """Make up for a late order. The receipt is all that the customer is told."""
    # This provider knows no idempotency key. After a crash in mid-call, the run asks a person what happened.
    return pay(os.urandom(8).hex(), order_id, cents)


def billing_instruction(ctx: Context[Shop]) -> str:
    refunded = ", ".join(ctx.state.get("refunded", [])) or "none"
    return (
        f"You work for {ctx.deps.name}. Refund wrong charges, and send vouchers for late orders. Refunded: {refunded}."
    )


ask_lawyer = AgentTool(
    Agent("lawyer", "Say what the terms of sale allow.", role=Role(role_id="adviser", must_not=["issue_refund"])),
    name="ask_lawyer",
    when=lambda ctx: ctx.deps.has_lawyer,
)
desk = Peers(
    "desk",
    [
        Agent("triage", "Find out what the customer needs. Anything about an order goes to billing."),
        Agent("billing", billing_instruction, tools=[issue_refund, send_voucher], agents=[ask_lawyer]),
    ],
    allowed_handoffs={
        "triage": {"billing": Edge("It is about an order.", input=Claim, when=lambda ctx: ctx.deps.has_billing)},
        "billing": ["triage"],
    },
    hooks=[policy := Policy()],
)
summariser = Agent("summariser", "Sum up a conversation for the shop's staff.", hooks=[policy])


async def scripted(request: Request) -> object:
    """Plays the agents, so that the service runs without a key."""
    await asyncio.sleep(THINKING_SECONDS)
    if request.agent == "summariser":
        return Summary(orders=sorted(set(re.findall(r"\b[A-Z]-\d+", str(request.messages)))), is_settled=True)
    if request.messages[-1]["content"][-1]["type"] == "tool_result":
        return request.last_text
    said = " ".join(block.get("text", "") for block in request.messages[-1]["content"])
    if not (order := re.search(r"\b[A-Z]-\d+", said)):
        return "Which order is this about?"
    if request.agent == "triage":
        return ToolCall("transfer_to_billing", {"reason": "It is about an order.", "input": {"order_id": order[0]}})
    if re.search(rf"Refunded: .*\b{order[0]}\b", f"{request.system} {said}"):
        return "That order has been refunded already."
    return ToolCall("send_voucher" if "late" in said else "issue_refund", {"order_id": order[0], "cents": 500})


model = os.environ.get("DESK_MODEL") or FunctionModel(scripted, price=(2, 10))
