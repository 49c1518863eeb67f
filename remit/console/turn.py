"""Following one run to its end: its events, its questions, and Ctrl-C."""

import asyncio
import json
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from remit.actors.runs.handle import Run
from remit.actors.system import System
from remit.console.answers import events_after, for_a_person, os_user, parse_arguments
from remit.console.diffs import locator
from remit.console.render import Renderer, say
from remit.console.standing import StandingApproval, command_of, may_stand, standing_for, usual_prefix
from remit.protocol.errors import AlreadyAnswered, DefinitionError, NotFound
from remit.protocol.events import Event, RunFinished
from remit.protocol.messages import Answer, Outcome, Question
from remit.text import harmless

Ask = Callable[[str], Awaitable[str]]
"""Shows a prompt and gives the line typed. Raises `EOFError` when input has ended, and `Interrupted` on Ctrl-C."""
Edit = Callable[[str, str], Awaitable[str]]
"""The same, for a line that starts as a draft."""

_HINTS = {
    "approval": "Approve? [y/n, or say why not] ",
    "review": "Approve? [y/n, or say why not] ",
    "question": "Your answer: ",
    "unknown_effect": "Run it again? [y/n, or give its result] ",
}
_HINT_WITH_EDIT = "Approve? [y/n, e to edit, or say why not] "
_HINT_WITH_ALWAYS = "Approve? [y/n, a always, e edit, or say why not] "


class Interrupted(Exception):
    """Ctrl-C at a prompt."""


async def follow(
    system: System, run: Run, renderer: Renderer, ask: Ask | None = None, edit: Edit | None = None
) -> Outcome:
    return await Conductor(system, renderer, ask, edit).follow(run.id, run.events())


@dataclass
class Conductor:
    """Shows runs and asks their questions.

    With a list in `standing`, the person may also approve calls in advance, and those approvals are kept there.
    """

    system: System
    renderer: Renderer
    ask: Ask | None = None
    edit: Edit | None = None
    standing: list[StandingApproval] | None = None

    async def follow(self, run_id: str, events: AsyncIterator[Event]) -> Outcome:
        """Show a run until it ends, or waits with nobody to ask. Cancelling this, as Ctrl-C does, cancels the run."""
        system, renderer = self.system, self.renderer
        try:
            last = await _watch(events, renderer)
            while (outcome := last.outcome).status == "waiting" and self.ask is not None:
                renderer.question(question := (for_a_person(outcome) or outcome.waiting)[0])
                if question.signal:
                    self._say(
                        f"Send it with: {shlex.join(['remit', 'signal', 'TARGET', run_id, question.signal])}", "dim"
                    )
                try:
                    run = await self.settle(question) if question.needs_person else None
                except EOFError:
                    break
                last = await _watch(run.events() if run else events_after(system, run_id, last.seq), renderer)
        except (asyncio.CancelledError, Interrupted):
            if (task := asyncio.current_task()) is not None and task.cancelling():
                task.uncancel()
            outcome = await system.cancel(run_id)
        renderer.outcome(outcome)
        return outcome

    async def settle(self, question: Question) -> Run | None:
        """Ask until the run takes an answer. Gives `None` if it has gone on without one."""
        try:
            return await self._answered(question)
        except EOFError:
            self._say("Input has ended, so the question stays open.", "dim")
            raise
        except (AlreadyAnswered, NotFound) as error:
            # It expired, or another process dealt with it, while the person thought.
            self._say(f"Your answer came too late: {error}", "yellow")
            return None

    async def _answered(self, question: Question) -> Run:
        assert self.ask is not None
        answer = partial(self.system.start_answer, question.id, by=os_user())
        edit = self.edit if question.takes_edits else None
        can_stand = self.standing is not None and may_stand(question, locator(self.system, question.actor))
        if can_stand and (given := next((each for each in self.standing or () if each.covers(question)), None)):
            self._say(f"You have approved {given}.", "dim")
            return await answer(approve=True)
        hint = _HINT_WITH_ALWAYS if can_stand else _HINT_WITH_EDIT if edit else _HINTS[question.kind]
        draft = _as_draft(question)
        while True:
            if not (line := (await self.ask(f"  {hint}")).strip()):
                continue
            if question.kind != "question" and line.lower() in ("a", "always"):
                if not can_stand:
                    self._say("This cannot be approved in advance. Type y or n.", "yellow")
                elif await self._let_stand(question):
                    return await answer(approve=True)
                continue
            if edit is None or line.lower() not in ("e", "edit"):
                typed = _answer(question, line)
                return await answer(approve=typed.approve, text=typed.text)
            while edited := (await edit("  Approve with (empty to go back): ", draft)).strip():
                try:
                    return await answer(approve=True, arguments=parse_arguments(draft := edited))
                except DefinitionError as error:
                    self._say(f"Not approved: {str(error).removeprefix(f'{question.id}: ')}", "red")

    async def _let_stand(self, question: Question) -> bool:
        assert self.standing is not None and self.edit is not None
        prefix = None
        if (command := command_of(question)) is not None:
            prefix = (await self.edit("  Always, if it starts with: ", usual_prefix(command))).strip()
        if prefix == "":
            return False
        try:
            self.standing.append(approval := standing_for(question, prefix))
        except DefinitionError as error:
            self._say(f"Not approved: {error}", "red")
            return False
        self._say(f"For the rest of this conversation you approve {approval}. /approvals clear undoes it.", "dim")
        return True

    def _say(self, text: str, style: str) -> None:
        say(self.renderer.console, text, style, 2)


async def _watch(events: AsyncIterator[Event], renderer: Renderer) -> RunFinished:
    async with renderer.live():
        async for event in events:
            renderer.show(event)
    assert event.kind == "run_finished"
    return event


def _as_draft(question: Question) -> str:
    """What a terminal would obey is escaped as JSON does it, so that an untouched value stays the same."""
    text = json.dumps(question.arguments or {}, ensure_ascii=False)
    return "".join(each if harmless(each) == each else json.dumps(each)[1:-1] for each in text)


def _answer(question: Question, line: str) -> Answer:
    if question.kind == "question":
        return Answer(text=line)
    if line.lower() in ("y", "yes", "n", "no"):
        return Answer(approve=line[0] in "yY")
    return Answer(text=line, approve=None if question.kind == "unknown_effect" else False)
