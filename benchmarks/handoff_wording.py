"""How often a small model answers the customer after a handoff, where it might echo what it was told.

Run with `python -m benchmarks.handoff_wording URL`, against a server of the Anthropic Messages API. The handoff is
scripted, so only the new owner's reply is the model's. Exit status 1 means that the default did worse than "goal".

A reply is scored as the model wrote it, before markup is removed. It counts as an answer if all of these hold:

- it has no frame markup, and none of the words "notes", "triage" and "handoff";
- it does not begin with the first four words of the customer's message or of the handoff's reason;
- it speaks to someone: it has one of "I", "we", "you", "your" and "please".
"""

import argparse
import asyncio
import re
import sys
from dataclasses import replace

from remit import Agent, AnthropicModel, Handoff, Reply, Request, Settings, System, Worker
from remit.protocol.content import text_of
from remit.protocol.framing import AFTER_NOTES, BEFORE_NOTES
from remit.topologies import Peers

DUTIES = {"billing": "explain charges", "refunds": "settle refunds", "technical": "fix faults"}
# The wording was not tuned on these. Each has a message, the peer that gets it, and the reason that is given.
CASES = [
    ("Why is my invoice higher this month?", "billing", "A question about an invoice."),
    ("There is a $9 fee I don't recognise", "billing", "There is a $9 fee I don't recognise"),
    ("Can I pay by bank transfer?", "billing", "payment methods"),
    ("My card expired. How do I update it?", "billing", "The customer needs to update a card."),
    ("need a VAT receipt for March", "billing", "receipt"),
    ("When is my next payment due?", "billing", "When is my next payment due?"),
    ("The discount code was not applied.", "billing", "A discount is missing from the bill."),
    ("These shoes don't fit and I want my money back.", "refunds", "Wants to return shoes."),
    ("Cancel order 5521", "refunds", "Cancel order 5521"),
    ("It has been two weeks. Where is my refund?", "refunds", "A late refund."),
    ("You sent the wrong colour.", "refunds", "wrong item"),
    ("Can I return a gift without the receipt?", "refunds", "The customer asks about returning a gift."),
    ("The parcel never came, refund me", "refunds", "The parcel never came, refund me"),
    ("Half of the plates were chipped!", "refunds", "Damaged goods, a partial refund may be due."),
    ("The printer won't connect to wifi.", "technical", "A network fault."),
    ("Error 502 at checkout", "technical", "Error 502 at checkout"),
    ("How do I reset my password?", "technical", "password reset"),
    ("My headphones only play on the left side.", "technical", "The customer has faulty headphones."),
    ("screen goes black after the update", "technical", "screen goes black after the update"),
    ("The battery lasts only an hour. Is that normal?", "technical", "Battery life."),
]
ROWS = ("default", "goal", "bare")
"""`bare` is the default without the two sentences round the notes."""


def is_answer(reply: str, message: str, reason: str) -> bool:
    words = _words(reply)
    if "remit:" in reply.lower() or {"notes", "triage", "handoff"} & set(words):
        return False
    if any(words[: len(start)] == start for start in (_words(message)[:4], _words(reason)[:4])):
        return False
    return bool({"i", "we", "you", "your", "please"} & set(words))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


class Overheard(AnthropicModel):
    """Keeps the last reply as it was written."""

    is_bare, written = False, ""

    async def complete(self, request: Request) -> Reply:
        if self.is_bare:
            text = request.last_text.replace(f"{BEFORE_NOTES}\n\n", "").replace(f"{AFTER_NOTES}\n\n", "")
            request = replace(request, transcript=[{"role": "user", "content": [{"type": "text", "text": text}]}])
        reply = await super().complete(request)
        self.written = text_of(reply.content)
        # The start of a reply is enough to score it.
        return reply._replace(stop_reason="end_turn")


async def answered(row: str, url: str, name: str, max_tokens: int) -> int:
    handoffs = {message: Handoff(target, reason) for message, target, reason in CASES}
    peers = [
        Agent(peer, f"You work at a shop's support desk. You {duty}. Answer the customer in one or two sentences.")
        for peer, duty in DUTIES.items()
    ]
    desk = Peers(
        "desk",
        [Worker("triage", lambda contract: handoffs[contract.goal]), *peers],
        allowed_handoffs={"triage": list(DUTIES)},
        context="goal" if row == "goal" else "conversation",
    )
    model, count = Overheard(name, api_key="local", base_url=url), 0
    model.is_bare = row == "bare"
    async with System(desk, model=model, settings=Settings(max_tokens=max_tokens)) as system:
        for message, _, reason in CASES:
            if not (outcome := await system.run(message)).ok:
                sys.exit(f"No figure: {outcome.error}")
            count += (passed := is_answer(model.written, message, reason))
            print(f"{row:8}{'yes' if passed else 'no':4}{model.written!r}", file=sys.stderr, flush=True)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="such as http://127.0.0.1:8080")
    parser.add_argument("--model", default="local")
    parser.add_argument("--max-tokens", type=int, default=24)
    given, counts = parser.parse_args(), {}
    for row in ROWS:
        counts[row] = asyncio.run(answered(row, given.url, given.model, given.max_tokens))
        print(f"{row}: {counts[row]} of {len(CASES)} answered", flush=True)
    return int(counts["default"] < counts["goal"])


if __name__ == "__main__":
    sys.exit(main())
