"""A system that only makes dry runs, of the runs in a journal that it only reads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from remit.actors.core.actor import Actor
from remit.actors.core.definition import Definition
from remit.actors.core.worker import Worker
from remit.actors.journal import records as r
from remit.actors.journal.records import Record
from remit.actors.journal.store import Store
from remit.actors.journal.summary import submission_in
from remit.actors.mcp.link import Link
from remit.actors.mcp.server import McpServer
from remit.actors.mcp.sign_in import is_sign_in
from remit.actors.models.base import Model, Reply, Request
from remit.actors.runs.attempt import Attempt
from remit.actors.runs.dry_runs import ScratchLog, dry_attempt, dry_run
from remit.actors.system import System
from remit.protocol.messages import Outcome


def without_pykka_actor(worker: Worker) -> Worker:
    """A copy that starts none, for a system that never enters the worker."""
    vars(worker := copy.copy(worker)).update(_owns_actor=False, _asks=False)
    return worker


async def turns_before(store: Store, records: Sequence[Record]) -> list[Record]:
    """The records of a run's conversation, as they were when it had its turn."""
    sent = submission_in(records)
    log = await store.read("conversation", sent.conversation) if sent.conversation else []
    ends = (n for n, record in enumerate(log) if isinstance(record, r.TurnEnded) and record.step == sent.run_id)
    return log[: next(ends, len(log))]


class Rehearsal(System[Any]):
    """A system with no journal of its own and no models. It starts MCP servers only if it `lists_tools`."""

    lists_tools = False

    def _to_run(self, definition: Definition) -> Definition:
        if isinstance(definition, Worker):
            return without_pykka_actor(definition)
        if isinstance(definition, McpServer) and not self.lists_tools:
            vars(definition := copy.copy(definition))["start"] = _detached_link
        return definition

    def attempt_at(self, log: ScratchLog, turns: Sequence[Record]) -> Attempt:
        """Raises `ReplayError` for a run that would be refused before its handlers start."""
        runs, first = self._open().runs, copy.copy(log.records[0])
        assert isinstance(first, r.Submitted)
        first.submission, log.records[0] = first.submission.model_copy(update={"model": None}), first
        return dry_attempt(runs, log, turns)

    async def deps_for(self, attempt: Attempt, if_missing: Any) -> Any:
        source = self._open().runs.deps
        return (
            if_missing if attempt.submission.has_deps and not source.factory else await source.make(attempt.submission)
        )

    async def play(self, attempt: Attempt, deps: Any, on_caught_up: Callable[[], None]) -> Outcome:
        """Replay it. New steps are held back, until and unless `on_caught_up` has the attempt catch up."""
        runs = self._open().runs
        if not runs.services.models.switched:
            runs.hooks = self._hooks.above  # It is neither traced nor measured.
            runs.services.wake_at = lambda run_id, when: None
            runs.services.models.switched |= {each.definition: _Absent() for each in runs.tree.actors.values()}
        attempt.deps = deps
        try:
            outcome = await dry_run(runs, attempt, on_caught_up, lambda: self._pass_over_sign_ins(attempt))
        finally:
            runs.services.at_end.pop(attempt.id, None)
        if outcome is None:
            raise attempt.log.refusal("one of its actors crashed during the replay")
        return outcome

    def _pass_over_sign_ins(self, attempt: Attempt) -> None:
        """A server that is not started does not ask again, and that is no fault of the code."""
        for asked in attempt.log.questions_under(r.ROOT) if self._servers and not self.lists_tools else ():
            if any(is_sign_in(asked.question, name) for name in self._servers):
                attempt.log.step(r.QUESTION, asked.step, asked.actor)

    @cached_property
    def _servers(self) -> list[str]:
        return [name for name, each in self.definitions.items() if isinstance(each, McpServer)]


async def _detached_link(actor: Actor) -> Link:
    link = Link(actor.definition, actor)
    link.detached = True
    return link


class _Absent(Model):
    """Stands in for every agent's model, so that none needs a key."""

    async def complete(self, request: Request) -> Reply:
        raise AssertionError("a replay calls no model")

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float:
        return 0.0

    def accepts(self, media_type: str) -> bool:
        return True
