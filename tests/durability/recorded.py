"""A desk whose runs hold most kinds of record. `python -m tests.durability.recorded` wrote format_1.sql from it.

That file stands for journals that users have on disk: when a test of it fails, change the code and not the file.
"""

import asyncio
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from remit import Agent, System, Verdict, tool, workflow
from remit.testing import FunctionModel, ToolCall
from remit.topologies import Peers

FORMAT_1 = Path(__file__).with_name("format_1.sql")


class Receipt(BaseModel):
    text: str
    turns: int


class Desk:
    def __init__(self, pace=0.0):
        self.effects, self.pace = [], pace

        async def look_up(order: str) -> str:
            await self.work("look_up", 2)
            return "Charged twice on 3 March."

        @tool(approval=True)
        async def refund(order: str, cents: int) -> str:
            await self.work("refund", 2)
            return f"Refunded {cents} cents."

        self.policy, self.fraud = Agent("policy"), Agent("fraud")

        @workflow(members=[self.policy, self.fraud])
        async def audit(ctx, contract):
            checks = [ctx.delegate(agent, f"Check {agent.name} for order A-17") for agent in (self.policy, self.fraud)]
            await ctx.gather(checks)
            ctx.publish("verdict", Verdict(verdict="pass", feedback="The refund is within policy."))
            return "Approved by audit."

        self.billing = Agent("billing", tools=[look_up, refund], agents=[audit], output=Receipt)
        self.root = Peers("desk", [Agent("triage"), self.billing], allowed_handoffs={"triage": ["billing"]})

    async def work(self, name, length):
        self.effects.append(name)
        await asyncio.sleep(self.pace * length)

    async def reply(self, request):
        await self.work(request.agent, len(request.agent))
        if request.agent == "triage":
            return ToolCall("transfer_to_billing", {"reason": "A double charge."})
        if request.agent != "billing":
            return "Nothing stands against it."
        if (text := request.last_text).startswith("Charged"):
            return ToolCall("agent__audit", {"message": "May order A-17 be refunded?"})
        if text.startswith("Approved"):
            return ToolCall("refund", {"order": "A-17", "cents": 4900})
        if text.startswith("Refunded"):
            return Receipt(text=text, turns=request.length)
        return ToolCall("look_up", {"order": "A-17"})

    def system(self, journal):
        return System(self.root, model=FunctionModel(self.reply, name="scripted", price=(2, 10)), journal=journal)

    async def record(self, journal, goal="I was charged twice for order A-17"):
        """One conversation: the run `done` has completed, and the run `open` waits for approval."""
        async with self.system(journal) as system:
            waiting = await system.run(goal, run_id="done", conversation="c-17")
            done = await system.answer(waiting.waiting[0].id, approve=True)
            return done, await system.run("And once more", run_id="open", conversation="c-17")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(Desk().record(path := Path(folder, "journal.db")))
        with closing(sqlite3.connect(path)) as sql:
            marks = ("application_id", "user_version")
            pragmas = [f"PRAGMA {mark} = {sql.execute(f'PRAGMA {mark}').fetchone()[0]};" for mark in marks]
            FORMAT_1.write_text("\n".join([*pragmas, *sql.iterdump(), ""]))
