"""Actors for the tests to name as TARGET. Effects are lines in `effects.txt`, in the current folder."""

import asyncio
import os
import signal
from pathlib import Path

from pydantic import BaseModel

from remit import Agent, Reply, Worker, ask_human, tool
from remit.testing import FunctionModel, ToolCall

HOSTILE = "a\x1b[2Jb \x1b]0;title\x07 \x9b31m [bold red]c[/] [/nothing] <b>d</b> &#13; <http://x/%1b[2J> \u202e"


def note(line):
    with open("effects.txt", "a") as file:
        print(line, file=file)


@tool(approval=True)
def pay(cents: int) -> str:
    """Pay."""
    note(f"paid {cents}")
    return f"paid {cents}"


def die_once() -> str:
    """Kill the process the first time."""
    note("tried")
    if not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def hostile(text: str) -> str:
    """Return control codes."""
    return HOSTILE


CALLS = {
    "pay": ToolCall("pay", {"cents": 250}),
    "ask": ToolCall("ask_human", {"question": "Which colour?"}),
    "die": ToolCall("die_once"),
    "add": ToolCall("sums__add", {"a": 20, "b": 22}),
    "hostile": ToolCall("hostile", {"text": HOSTILE}),
}


async def reply(request):
    text, last = request.last_text, request.messages[-1]["content"][-1]
    if last["type"] == "tool_result":
        return f"Result: {text}"
    if text == "stream":
        request.on_text("The first half, ")
        while not Path("go").exists():
            await asyncio.sleep(0.01)
        request.on_text("and the **second**.")
        return Reply([{"type": "text", "text": "The first half, and the **second**."}], "end_turn")
    if text == "recall":
        said = [b["text"] for t in request.messages if t["role"] == "user" for b in t["content"] if "text" in b]
        return f"You said: {' | '.join(said)}"
    if text == "refuse":
        return Reply([], "refusal")
    return CALLS.get(text) or f"Heard {text!r}"


class Length(BaseModel):
    characters: int


def measure(contract):
    print("a stray print")
    return Length(characters=len(contract.goal))


clerk = Agent("clerk", model=FunctionModel(reply), tools=[pay, ask_human, die_once, hostile])
ruler = Worker("ruler", measure)
plain = Agent("plain", model="haiku")
not_an_actor = 3
