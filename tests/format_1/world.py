"""The model and the tools that the scenarios share, and a tally of what they were asked to do.

Goals, answers and tool results carry marks such as `#first`. An answer lists every mark that its agent was sent, so an
output shows what reached the agent without depending on how Remit words its prompts.
"""

import asyncio
import json
import re
from collections import defaultdict

from remit import Agent, ModelError, Reply, tool
from remit.testing import FunctionModel, ToolCall

FIRST, SECOND, LATER = "first", "second", "later"
"""Run ids: a finished turn, the turn that is left waiting, and one that the tests add, in which no tool is called."""

NOTE, PAY = ToolCall("note"), ToolCall("pay", {"cents": 4900})


def turn_of(run_id):
    """A pinned contract is a run of its own, whose id begins with the outer run's."""
    return run_id.partition("@@")[0]


def marks_in(request):
    return sorted(set(re.findall(r"#[a-z][\w-]*", request.system + json.dumps(request.messages))))


class World:
    """What one process has done. `writing` is true in the process that leaves the journal behind."""

    def __init__(self, folder, *, writing=False):
        self.folder, self.writing = folder, writing
        self.effects, self.model_calls = [], []
        self.model = FunctionModel(self.reply, name="scripted", price=(2, 10))
        self.system_options = {"model": self.model}
        self.before_reply = {}
        self.called = defaultdict(asyncio.Event)
        self.at_gate, self.gate = asyncio.Event(), asyncio.Event()
        self.gate.set()
        self._scripts = {}

        async def note(ctx) -> str:
            """Make a note."""
            return self.did("note", ctx)

        @tool(approval=True)
        async def pay(cents: int, ctx) -> str:
            """Pay."""
            return self.did(f"pay-{cents}", ctx)

        self.note, self.pay = note, pay

    def did(self, what, ctx=None):
        """Count an effect, and give its mark."""
        effect = f"{what}-{ctx.contract.receiver}-{turn_of(ctx.run_id)}" if ctx else what
        self.effects.append(effect)
        return f"#{effect}"

    def counted(self, name, fn):
        """`fn`, with each call counted as an effect."""

        async def counting(*arguments):
            self.did(name)
            return fn(*arguments)

        return counting

    async def pass_gate(self):
        """Stays here for as long as a scenario keeps the gate shut."""
        self.at_gate.set()
        await self.gate.wait()

    def shut_gate(self):
        self.at_gate.clear()
        self.gate.clear()

    def agent(self, name, *script, instruction="Serve.", tools=(), once_told=None, **options):
        """An agent that makes the calls in `script`, a reply for each item, once in each run, and then answers.

        With `once_told`, it makes them only when it has been sent that mark for this run. An argument of `...`
        becomes a text with the run's mark.
        """
        self._scripts[name] = script, once_told
        return Agent(name, instruction, tools=[self.note, self.pay, *tools], **options)

    async def reply(self, request):
        agent, turn, marks = request.agent, turn_of(request.run_id), marks_in(request)
        replies = sum(message["role"] == "assistant" for message in request.messages)
        self.model_calls.append(f"{agent} in {turn}, after {replies} replies: {' '.join(marks)}")
        self.called[agent, turn].set()
        if agent in self.before_reply:
            await self.before_reply[agent](turn)
        if turn == "failed":
            raise ModelError("the model is down")
        if calls := self._next_calls(request, turn, marks):
            return Reply(calls, "tool_use", "scripted", len(json.dumps(request.messages)) // 4, 10, cost=0.001)
        answer = " ".join([f"#{agent}-{turn}", *marks])
        if request.output_schema:
            return decide(request.output_schema["title"], agent.rpartition("-")[0], turn, marks, answer)
        return answer

    def _next_calls(self, request, turn, marks):
        script, once_told = self._scripts.get(request.agent, ((), None))
        # A request for a summary offers no tools.
        if turn == LATER or not request.tools or (once_told and f"{once_told}-{turn}" not in marks):
            return []
        # The ids of the calls that it has made say how far the agent has got.
        prefix = f"call_{turn}_{request.agent}"
        made = re.findall(rf'"{prefix}_(\d+)_\d+"', json.dumps(request.messages))
        position = max(map(int, made), default=-1) + 1
        if position == len(script):
            return []
        calls = script[position] if isinstance(script[position], list) else [script[position]]
        blocks = []
        for number, call in enumerate(calls):
            arguments = {key: f"Help with #{turn}" if value is ... else value for key, value in call.arguments.items()}
            id = f"{prefix}_{position}_{number}"
            blocks.append({"type": "tool_use", "id": id, "name": call.name, "input": arguments})
        return blocks


def decide(schema, topology, turn, marks, answer):
    """A structured reply. Judges send the first try back, so that the prompts for a second one are stored too."""
    a, b, revise = f"{topology}-a", f"{topology}-b", f"#revise-{turn}"
    match schema:
        case "Route":
            return {"agent": b, "confidence": 0.9}
        case "Decision" if f"#{a}-{turn}" not in marks:
            return {"steps": [[{"worker": a, "objective": f"Begin #{turn}", "acceptance": ["in full"]}]]}
        case "Decision" if revise in marks and f"#{b}-{turn}" not in marks:
            return {"steps": [[{"worker": b, "objective": f"Settle #{turn}"}]]}
        case "Decision":
            return {"is_complete": True}
        case "Plan":
            start = "redo" if "#rejected" in marks else "draft"
            settle = {"id": "settle", "executor": b, "objective": "Settle.", "depends_on": [start]}
            return {"steps": [{"id": start, "executor": a, "objective": "Begin."}, settle]}
        case "StepReport":
            return {"observations": answer}
        case "Evaluation":
            return {"rating": "GOOD"} if revise in marks else {"rating": "FAIR", "feedback": revise}
        case "Verdict":
            return {"verdict": "pass"} if revise in marks else {"verdict": "fail", "feedback": revise}
        case "PaidOrder":
            return {"text": answer, "currency": "EUR"}
    raise AssertionError(f"no reply is known for the schema {schema!r}")
