"""One request's way into the system. Whatever a route does, it does through its `Visit`."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request

from remit import Closed, DefinitionError, Model, NotFound, Outcome, PrincipalView, Question, Run, System, suggest
from remit.serving.record import anyone_may_decline
from remit.serving.web.callers import Caller, may_resolve
from remit.serving.web.limits import Limits, OpenStreams
from remit.serving.web.shown import RunResult, shown_outcome

VISIT = "remit.visit"
"""Where the guard leaves the `Visit` in a request's scope."""


@dataclass(frozen=True)
class Served:
    """What one app serves. A message may be sent to any of `actors`, and goes to the first unless it says."""

    system: System
    actors: Sequence[str]
    model: str | Model | None
    shared_state: Collection[str]
    limits: Limits
    streams: OpenStreams


class Visit:
    """A web request's caller, and what that caller can reach.

    `system` is the caller's own view, in which no other principal's run exists.
    """

    def __init__(self, served: Served, caller: Caller) -> None:
        self._served, self.caller, self.limits, self.actors = served, caller, served.limits, served.actors
        whole, self.shared_state = served.system, served.shared_state
        self.system: System | PrincipalView = whole if caller.is_operator else whole.as_principal(caller.principal)
        self._has_stream = False

    def reserve_stream(self) -> None:
        """Count this request as an open stream until it ends. Call it first, so that a refusal starts nothing."""
        if not self._has_stream:
            self._served.streams.add(self.caller.principal)
            self._has_stream = True

    def end(self) -> None:
        if self._has_stream:
            self._served.streams.remove(self.caller.principal)
            self._has_stream = False

    def shown(self, outcome: Outcome) -> RunResult:
        """An outcome without what this caller is not told."""
        return RunResult.model_construct(**shown_outcome(outcome, self.caller))

    def actor_for(self, to: str | None) -> str:
        if to is not None and to not in self.actors:
            raise DefinitionError(f"no actor named {to!r:.80} is served. {suggest(to[:80], self.actors)}")
        return to or self.actors[0]

    async def start(self, goal: Any, *, to: str | None = None, **options: Any) -> Run:
        """Send a message to a served actor, and return once it is in the journal. `options` are those of a run."""
        if self.caller.is_operator and options.get("conversation") is not None:
            with suppress(NotFound):
                options["principal"] = await self.system.journal.principal_of(options["conversation"])
        options = {"principal": self.caller.principal, "model": self._served.model} | options
        run: Run = self.system.start(goal, to=self.actor_for(to), **options)
        await run.accepted()
        if not run.started and not await self._is_stored(run.id, self.actor_for(to), options.get("conversation")):
            outcome = await run  # A hook has stopped the message.
            raise HTTPException(
                500 if outcome.status == "failed" else 422, shown_outcome(outcome, self.caller)["error"]
            )
        return run

    async def _is_stored(self, run_id: str, to: str, conversation: str | None) -> bool:
        with suppress(NotFound):
            sent = await self.system.journal.submission(run_id)
            return (sent.to, sent.conversation) == (to, conversation)
        return False

    async def question(self, id: str) -> Question:
        """A question that one of the caller's runs has asked, whether or not it is still open."""
        for event in reversed(await self.system.journal.events(id.rpartition(":")[0])):
            if event.kind == "question_asked" and event.question.id == id:
                return event.question
        raise NotFound(f"no question has the id {id!r}.")

    def require_right(self, question: Question, approve: bool | None) -> None:
        """Anyone may answer in words, or decline what has not begun."""
        if not question.needs_person or may_resolve(self.caller, question):
            return
        if not anyone_may_decline(question):
            raise HTTPException(403, "Only a caller with the right to approve may say what became of this call.")
        if approve is not False:
            raise HTTPException(403, "You may decline this, but only a caller with the right to approve may allow it.")

    async def answer(
        self,
        question: Question,
        *,
        approve: bool | None = None,
        text: str | None = None,
        arguments: dict[str, Any] | None = None,
        key: str | None = None,
        on_behalf_of: str | None = None,
    ) -> Run:
        """Answer in the caller's name, and return once that is in the journal."""
        self.require_right(question, approve)
        by = self.caller.name or self.caller.principal
        return await self.system.start_answer(
            question.id, approve=approve, text=text, arguments=arguments, by=by, on_behalf_of=on_behalf_of, key=key
        )

    def require_right_to_signal(self) -> None:
        if not self.caller.may_signal:
            raise HTTPException(403, "You may not send signals.")

    async def signal(self, run_id: str, name: str, data: Any, *, key: str | None = None) -> None:
        self.require_right_to_signal()
        async with self.unless_ended(run_id):
            await self.system.signal(run_id, name, data, key=key)

    @asynccontextmanager
    async def unless_ended(self, run_id: str) -> AsyncIterator[None]:
        """`Closed` may mean that the run has ended or that the system has. Only the second is worth a retry."""
        try:
            yield
        except Closed:
            await self.system.journal.records(run_id)  # This raises if it is the system.
            raise HTTPException(409, f"The run {run_id!r} has ended.") from None


async def visit_of(request: Request) -> Visit:
    """The routes of a streamed turn await this themselves, since FastAPI is slow to solve a dependency."""
    visit: Visit = request.scope[VISIT]
    return visit


Visiting = Annotated[Visit, Depends(visit_of)]
"""Annotate a route's parameter with this, and it is given the request's `Visit`."""
