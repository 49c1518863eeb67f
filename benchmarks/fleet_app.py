"""The example service as one of many releases. `DESK_RELEASE` seeds changes that contradict no recorded step.

Its model streams slowly, lists a conversation's orders when asked to, and is down while the file `outage` exists.
"""

import asyncio
import os
import random
import re
import runpy
import sys
from pathlib import Path

from benchmarks.fleet_takeovers import note_claims
from remit import Agent, Hook, ModelError, tool
from remit.testing import FunctionModel
from remit.topologies import Peers

SERVICE = Path(__file__).parent.parent / "examples" / "service"
sys.path.insert(0, str(SERVICE))

import desk  # noqa: E402
import script  # noqa: E402
import shops  # noqa: E402


class SlowModel(FunctionModel):
    async def complete(self, request):
        if (shops.DATA / "outage").exists():
            raise ModelError("529", overloaded=True)
        send, request.on_text = request.on_text, lambda text: None
        reply = await super().complete(request)
        for piece in re.findall(r"\S*\s*", reply.text):
            send(piece)
            await asyncio.sleep(0.005)
        return reply


async def play(request):
    if "What have I asked" not in request.last_text:
        return await script.play(request)
    said = [block.get("text", "") for turn in request.messages if turn["role"] == "user" for block in turn["content"]]
    return " ".join(re.findall(r"Order (A-\d+)", " ".join(said)))


class Counting(Hook):
    def before_tool(self, ctx, call):
        return None


def release(chance: random.Random) -> Peers:
    triage, billing = desk.desk.members()
    extra = [tool(lambda: "See the manual.", name=f"faq_{number}") for number in range(chance.randrange(3))]
    billing = billing.replace(tools=[*billing.tools, *extra], **({"agents": []} if chance.random() < 0.5 else {}))
    triage = triage.replace(instruction=chance.choice(["Find out what is needed.", "Be brief.", "Be kind."]))
    others = [Agent(f"expert_{number}") for number in range(4) if chance.random() < 0.4]
    edges = {"billing": [each.name for each in (triage, *others) if chance.random() < 0.7]}
    edges["triage"] = {"billing": desk.TO_BILLING}
    for hook in desk.POLICY:
        hook.holds_stream = False
    hooks = [*desk.POLICY, *([Counting()] if chance.random() < 0.5 else [])]
    depth = chance.randrange(2, 9)
    return Peers("desk", [triage, billing, *others], allowed_handoffs=edges, hooks=hooks, max_handoff_depth=depth)


if __name__ == "__main__":
    note_claims(shops.DATA)
    desk.desk = release(random.Random(os.environ["DESK_RELEASE"]))
    script.scripted_model = SlowModel(play, price=(2, 10))
    runpy.run_path(str(SERVICE / "app.py"), run_name="__main__")
