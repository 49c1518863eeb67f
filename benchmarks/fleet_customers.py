"""Customers and staff of the example service, whose every request lands on a process at random."""

import asyncio
import itertools
import json
import random
import re
import sys
from collections import Counter

import aiohttp

from benchmarks.service import UNDER_WAY

REQUESTS = {
    "refund": "was charged twice",
    "voucher": "was late",
    "return": "is one that I will send back",
    "reminder": "is on its way. Ask me in 2 seconds",
}
TURNS = 4


class Customers:
    def __init__(self, services, seed):
        self._services, self._chance, self._numbers = services, random.Random(seed), itertools.count()
        self.is_open = True
        self.orders: dict[str, str] = {}
        """What was asked for each order whose message was accepted."""
        self.conversations: list[str] = []
        self.counts, self.faults = Counter(), Counter()

    async def shop(self):
        """Each message is sent as soon as the one before is accepted, so several are often queued."""
        while self.is_open:
            self.conversations.append(conversation := f"c-{next(self._numbers)}")
            orders, turns = [f"A-{next(self._numbers)}" for _ in range(TURNS)], []
            for order in orders:
                kind = self._chance.choice(list(REQUESTS))
                await self._send(f"Order {order} {REQUESTS[kind]}", order, conversation)
                self.orders[order] = kind
                turns.append(asyncio.create_task(self._see_through(order)))
            await asyncio.gather(*turns)
            await self._send("What have I asked?", last := f"{conversation}-last", conversation)
            remembered = (await self._read(last))["output"].split()
            self.faults["histories lost"] += sorted(remembered) != sorted(orders)
            self.faults["conversations out of order"] += sorted(remembered) == sorted(orders) and remembered != orders

    async def _send(self, text, run_id, conversation):
        message = {"goal": text, "run_id": run_id, "conversation": conversation}
        while (reply := await self._request("POST", "/runs", json=message))[0] == 409:
            self.faults["refusals other than for a conversation that waits"] += "is waiting" not in reply[1]["error"]
            await asyncio.sleep(0.2)
        assert reply[0] == 202, reply

    async def _see_through(self, run_id):
        """Once accepted, a run is only watched and answered. Nothing but the service's own recovery can finish it."""
        while (outcome := await self._read(run_id))["status"] == "waiting":
            question = outcome["waiting"][0]
            if question["id"].startswith(f"{run_id}:") and question["kind"] != "timer":
                await self._answer(run_id, question)
            else:
                await asyncio.sleep(0.2)
        self.faults["runs that did not complete"] += outcome["status"] != "completed"
        if outcome["status"] != "completed":
            print(f"A customer was shown {outcome}", file=sys.stderr)
        if spawned := re.search(r"pending, as the background work (\w+)", outcome["output"] or ""):
            await self._see_through(spawned[1])
            await self._see_through(f"{spawned[1]}-result")

    async def _answer(self, run_id, question):
        self.counts[f"waits of the kind {question['kind']}"] += 1
        if question["kind"] == "signal":
            await self._request("POST", f"/runs/{run_id}/signal", json={"name": "parcel", "data": 500})
            return
        reply = {"approve": True}
        if question["kind"] == "unknown_effect":
            # A frozen process may still be about to pay.
            await self._services.nobody_frozen()
            if run_id in await asyncio.to_thread(self._services.payments):
                reply = {"text": "Paid."}
        status, body = await self._request("POST", f"/questions/{question['id']}/answer?wait=50", json=reply)
        self.faults["answers refused"] += status != 202 and "has been answered" not in body["error"]

    async def _read(self, run_id):
        """Follow a run's events until it ends or waits, hanging up now and then, and check that its text is whole."""
        seq, texts = 0, Counter()
        while True:
            outcome, headers = None, {"Last-Event-ID": str(seq)}
            try:
                async with self._services.any().get(f"/runs/{run_id}/events", headers=headers) as response:
                    response.raise_for_status()
                    async for line in response.content:
                        if line.startswith(b"data: "):
                            event = json.loads(line[6:])
                            if "seq" not in event:
                                self.counts[f"streams that ended with the status {event['status']}"] += 1
                                break
                            self._check(event, seq, texts)
                            seq, outcome = event["seq"], event.get("outcome")
                            if outcome is None and self._chance.random() < 0.08:
                                break
                    else:
                        if outcome is not None:
                            return outcome
                        status, rest = await self._request("GET", f"/runs/{run_id}")
                        if status == 200 and rest["status"] not in UNDER_WAY:
                            return rest
            except (aiohttp.ClientError, TimeoutError):
                pass
            self.counts["reconnections"] += 1
            await asyncio.sleep(0.02)

    def _check(self, event, last_seq, texts):
        call = event["task_id"]
        self.faults["events repeated"] += event["seq"] <= last_seq
        if event["kind"] == "model_started":
            texts[call] = ""
        elif event["kind"] == "text_delta":
            texts[call] = (texts[call] or "") + event["text"]
        elif event["kind"] == "model_finished":
            self.faults["texts that were not whole"] += (texts.pop(call, "") or "") != event["text"]

    async def _request(self, method, path, **options):
        while True:
            try:
                async with self._services.any().request(method, path, **options) as response:
                    if response.status < 500:
                        return response.status, None if response.status == 204 else await response.json()
                    self.counts[f"replies with the status {response.status}"] += 1
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(0.1)
