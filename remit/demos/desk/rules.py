"""A stand-in for a language model: keyword rules over what the customer typed and what the tools returned."""

import asyncio
import json
import re
from dataclasses import replace
from typing import Any

from remit import Reply, Request
from remit.demos.desk.tools import dollars
from remit.protocol.content import Block, ToolCall, text_of
from remit.testing.models import FunctionModel

_FAULTY = re.compile(r"broke|fault|crack|damag|defect|work|leak|turn on|replac", re.I)
_TOPICS = {
    "billing": re.compile(r"\b(?:(?:over)?charg|bill|invoice|pay|paid|twice|double|receipt|cost)\w*", re.I),
    "refunds": re.compile(r"\b(?:refund|money back|return|reimburs|cancel)\w*", re.I),
    "technical": re.compile(
        rf"\b(?:{_FAULTY.pattern}|crash|error|app\b|where|deliver|track|arriv|ship|status|late\b)\w*", re.I
    ),
}
_APP = re.compile(r"\b(app\b|crash|error)", re.I)
_THANKS = re.compile(r"\b(thank|cheers|bye)", re.I)
_ORDER = re.compile(r"(?:\b([a-z])-?|\b)(\d{4,6})\b", re.I)
_NOTE = re.compile(r"<remit:note .*?</remit:note>", re.S)


class RuleBasedModel(FunctionModel):
    """`pace` is the seconds that it takes over each word, so that a person can follow."""

    def __init__(self, pace: float = 0) -> None:
        super().__init__(_reply, name="rule-based")
        self._pace = pace

    async def complete(self, request: Request) -> Reply:
        reply = await super().complete(replace(request, on_text=lambda text: None))
        await asyncio.sleep(10 * self._pace)
        for word in re.findall(r"\S+\s*", text_of(reply.content)):
            request.on_text(word)
            await asyncio.sleep(self._pace)
        return reply


async def _reply(request: Request) -> str | ToolCall:
    blocks = [block for turn in request.messages if turn["role"] == "user" for block in turn["content"]]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    said = _NOTE.sub("", texts[-1])
    topics = {topic: found[0].lower() for topic, pattern in _TOPICS.items() if (found := pattern.search(said))}
    if (handoff := _route(request.agent, topics, said)) is not None:
        return handoff
    if request.agent == "triage" or not (topics or _ORDER.search(said)):
        if _THANKS.search(said):
            return "You are welcome."
        return "I can help with charges, refunds, deliveries and faulty items. What has happened, and to which order?"
    if request.agent == "technical" and _APP.search(said):
        return "Please update the app and try again. If that does not help, tell me what it shows."
    numbers = next(filter(None, map(_ORDER.findall, reversed(texts))), None)
    if numbers is None:
        return "Which order is this about? Its number looks like A-1001."
    order_id = f"{numbers[-1][0].upper() or 'A'}-{numbers[-1][1]}"
    if blocks[-1]["type"] == "text":
        return ToolCall("look_up_order", {"order_id": order_id})
    if blocks[-1].get("is_error") or blocks[-2]["type"] != "text":
        return _report(blocks[-1])
    # A bare order number answers the question before it, so that message says what is wanted.
    wanted = said if topics else " ".join(texts[-2:])
    return _act(request.agent, order_id, json.loads(request.last_text), wanted)


def _route(agent: str, topics: dict[str, str], said: str) -> ToolCall | None:
    if {"billing", "technical"} <= topics.keys() and _APP.search(said) and "refunds" not in topics:
        if agent == "billing":
            return _transfer("technical", "the app fails, so it is technical")
        if agent == "technical":
            return _transfer("billing", "it is a payment, so it is billing")
    # Billing sends on those who were overcharged, in words that name no refund.
    if not topics or agent in topics or (agent == "refunds" and _is_overcharge(said)):
        return None
    topic = "refunds" if "refunds" in topics else next(iter(topics))
    return _transfer("triage" if agent == "refunds" else topic, f'the customer says "{topics[topic]}"')


def _is_overcharge(said: str) -> bool:
    return bool(re.search(r"twice|double|overcharg|too much", said, re.I))


def _act(agent: str, order_id: str, order: dict[str, Any], wanted: str) -> str | ToolCall:
    item, paid = order["item"], order["charged"] - order["refunded"]
    excess = paid - order["price"]
    if agent == "technical":
        if _FAULTY.search(wanted):
            return ToolCall("send_replacement", {"order_id": order_id})
        return f"Order {order_id} ({item}) is {order['status']}."
    if agent == "billing" and excess > 0 and _is_overcharge(wanted):
        return _transfer("refunds", f"{order_id} was overcharged by {dollars(excess)}")
    if agent == "billing" or not paid or (excess <= 0 and _is_overcharge(wanted)):
        refunded = f", and {dollars(order['refunded'])} was refunded" if order["refunded"] else ""
        return f"Order {order_id} costs {dollars(order['price'])}. We charged {dollars(order['charged'])}{refunded}."
    return ToolCall("issue_refund", {"order_id": order_id, "cents": excess if _is_overcharge(wanted) else paid})


def _report(result: Block) -> str:
    text = text_of(result["content"])
    return f"I could not do that. {text}" if result.get("is_error") else f"Sorry about that. {text}"


def _transfer(target: str, reason: str) -> ToolCall:
    return ToolCall(f"transfer_to_{target}", {"reason": reason})
