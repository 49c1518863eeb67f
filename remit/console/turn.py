"""Following one run to its end: its events, its questions, and Ctrl-C."""

import asyncio
from collections.abc import Awaitable, Callable

from remit.actors.runs.handle import Run
from remit.actors.system import System
from remit.console.render import Renderer, say
from remit.protocol.messages import Answer, Outcome, Question

Ask = Callable[[str], Awaitable[str]]
"""Shows a prompt and gives the line typed. Raises `EOFError` when input has ended, and `Interrupted` on Ctrl-C."""

_HINTS = {
    "approval": "Approve? [y/n, or say why not] ",
    "review": "Approve? [y/n, or say why not] ",
    "question": "Your answer: ",
    "unknown_effect": "Run it again? [y/n, or give its result] ",
}


class Interrupted(Exception):
    """Ctrl-C at a prompt."""


async def follow(system: System, run: Run, renderer: Renderer, ask: Ask | None = None) -> Outcome:
    """Show `run` until it ends, or waits with nobody to `ask`. Cancelling this, as Ctrl-C does, cancels the run."""
    try:
        outcome = await _watch(run, renderer)
        while outcome.status == "waiting" and ask is not None:
            question = outcome.waiting[0]
            renderer.question(question)
            try:
                answer = await _answer(question, ask)
            except EOFError:
                say(renderer.console, "Input has ended, so the question stays open.", "dim", 2)
                break
            answered = await system.start_answer(question.id, approve=answer.approve, text=answer.text)
            outcome = await _watch(answered, renderer)
    except (asyncio.CancelledError, Interrupted):
        if (task := asyncio.current_task()) is not None and task.cancelling():
            task.uncancel()
        outcome = await system.cancel(run.id)
    renderer.outcome(outcome)
    return outcome


async def _watch(run: Run, renderer: Renderer) -> Outcome:
    async with renderer.live():
        async for event in run.events():
            renderer.show(event)
    return await run


async def _answer(question: Question, ask: Ask) -> Answer:
    while not (line := (await ask(f"  {_HINTS[question.kind]}")).strip()):
        pass
    if question.kind == "question":
        return Answer(text=line)
    if line.lower() in ("y", "yes", "n", "no"):
        return Answer(approve=line[0] in "yY")
    return Answer(text=line, approve=None if question.kind == "unknown_effect" else False)
