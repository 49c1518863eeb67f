"""Reading and tidying a journal, with or without a system."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable, Collection, Coroutine
from datetime import datetime, timedelta
from math import inf
from time import time
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self, TypeVar, get_args

from pydantic import Field

from remit.actors.journal import forks
from remit.actors.journal.erasure import Eraser, scrub_unawaited
from remit.actors.journal.format_1.turns import with_messages
from remit.actors.journal.listings import completed
from remit.actors.journal.opening import existing_store, store_for
from remit.actors.journal.origins import principal_of, submission_of
from remit.actors.journal.records import Record, TurnEnded, TurnQueued
from remit.actors.journal.saved_state import SAVED, state_in
from remit.actors.journal.store import (
    ANYONE,
    PINNED,
    UNFINISHED,
    Anyone,
    FullEntry,
    LogEntry,
    Query,
    Shelf,
    Store,
    Whose,
)
from remit.actors.journal.summary import RunSummary, outcome_in, submission_in
from remit.actors.journal.turns import Draft, turns_in
from remit.actors.journal.usage import as_usage
from remit.protocol.budget import Usage
from remit.protocol.errors import Busy, DefinitionError, JournalError, NotFound
from remit.protocol.messages import Outcome, Question, Status, Submission
from remit.protocol.options import Count, Seconds, checked, require_choice

if TYPE_CHECKING:
    from remit.actors.journal.run_log import RunLog
    from remit.protocol.events import Event

T = TypeVar("T")
Age = Annotated[timedelta, Field(ge=timedelta(0))]


class StoreOwner(Protocol):
    """The open system whose store a `Journal` reads."""

    async def use_store(self, work: Coroutine[Any, Any, T]) -> T: ...

    def runs_deleted(self, ids: Collection[str]) -> None: ...

    async def forget(self, principal: str | None) -> None:
        """Erase what its actors keep of a principal."""

    def arriving(self) -> list[Submission]:
        """What has been submitted in this process, and may not be in the store yet."""


class Journal:
    """Reads, changes and erases the stored runs and conversations.

    `system.journal`, or on its own: `async with Journal("file.db") as journal`. With `create=False`, a journal
    that does not exist is an error, and is not made.

    Where a method takes `principal`, leaving it out means everyone, and `None` the runs that were given none.
    """

    _principal: Whose = ANYONE

    def __init__(
        self, journal: str | os.PathLike[str] | Store, owner: StoreOwner | None = None, *, create: bool = True
    ) -> None:
        self._store, self._owner = store_for(journal) if create else existing_store(journal), owner
        self._eraser = Eraser(self._store, owner.runs_deleted if owner else lambda ids: None)

    async def __aenter__(self) -> Self:
        forks.note_open(self._store)
        await self._store.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        if forks.loop_of(self._store) not in forks.inherited_loops:
            await self._store.close()
            forks.note_closed(self._store)

    @checked
    def as_principal(self, principal: str | None) -> Self:
        """The same journal, in which only this principal's runs and conversations exist."""
        if not self._may_see(principal):
            raise DefinitionError("as_principal: this journal is confined to another principal. Use the system's own.")
        confined = copy.copy(self)
        confined._principal = principal
        return confined

    # Listings.

    @checked
    async def runs(
        self,
        *,
        status: str | Collection[str] | None = None,
        conversation: str | None = None,
        principal: str | Anyone | None = ANYONE,
        limit: Count | None = None,
        until: Seconds | None = None,
    ) -> list[LogEntry]:
        """Newest first. With `until`, only those whose `created` is no later."""
        status = [status] if isinstance(status, str) else status
        for each in status or ():
            require_choice("runs", "status", each, (*UNFINISHED, *get_args(Status)))
        query = Query(status, conversation, principal, limit, created_by=inf if until is None else until)
        return list(map(LogEntry._make, await self._find("run", query)))

    @checked
    async def conversations(
        self, *, principal: str | Anyone | None = ANYONE, limit: Count | None = None
    ) -> list[LogEntry]:
        """Newest first."""
        return list(map(LogEntry._make, await self._find("conversation", Query(principal=principal, limit=limit))))

    @checked
    async def questions(self, *, principal: str | Anyone | None = ANYONE) -> list[Question]:
        """The open questions of all waiting runs, oldest first."""
        waiting = await self._find("run", Query(["waiting"], principal=principal, asking=True))
        asked = [each for entry in reversed(waiting) if isinstance(entry, FullEntry) for each in entry.asked]
        return [question for _, question in sorted(asked, key=lambda each: each[0])]

    @checked
    async def usage(
        self, *, principal: str | Anyone | None = ANYONE, since: Seconds | datetime | Age | None = None
    ) -> Usage:
        """The totals of all runs that were active at `since` or later. A `timedelta` counts back from now.

        A run counts whole. One that is live in another process counts as far as its last wait.
        """
        if not self._may_see(principal):
            return Usage()
        if isinstance(since, timedelta):
            since = time() - since.total_seconds()
        start = since.timestamp() if isinstance(since, datetime) else since or 0
        return as_usage(await self._do(self._store.spent(self._narrowed(principal), start)))

    # One run.

    async def log(self, run_id: str) -> RunLog:
        """A run's records and all that follows from them, from one reading."""
        from remit.actors.journal.run_log import RunLog

        return RunLog(await self.records(run_id))

    async def records(self, run_id: str) -> list[Record]:
        """All that is stored for a run."""
        return await self._do(self._read("run", run_id))

    async def submission(self, run_id: str) -> Submission:
        """The request that began a run."""
        return submission_in(await self.records(run_id))

    async def events(self, run_id: str) -> list[Event]:
        """All that a run has reported so far, except text deltas and progress."""
        return (await self.log(run_id)).events

    async def outcome(self, run_id: str) -> Outcome | None:
        """How a run ended or what it waits for; `None` if it is under way or its process died."""
        return outcome_in(await self.records(run_id))

    # One conversation.

    async def conversation_records(self, conversation: str) -> list[Record]:
        """All that is stored for a conversation."""
        return await self._do(self._read("conversation", conversation))

    async def log_of_turn(self, turn: TurnQueued) -> RunLog | None:
        """The log of that turn's run, or `None` if the run was pruned or deleted."""
        try:
            log = await self.log(turn.step)
        except NotFound:
            return None
        return log if log.is_run_of(turn) else None

    async def histories(self, conversation: str) -> dict[str, list[Any]]:
        """What each actor remembers of a conversation, by its place in the topology."""
        histories: dict[str, list[Any]] = {}
        for record in await self.conversation_records(conversation):
            for key, entries in record.added.items() if isinstance(record, TurnEnded) else ():
                histories.setdefault(key, []).extend(entries)
        return histories

    async def state(self, conversation: str) -> dict[str, Any]:
        """`ctx.state`, as the finished turns left it."""
        return copy.deepcopy(state_in((await self.histories(conversation)).get(SAVED, ())))

    async def turns(self, conversation: str) -> list[tuple[str, Outcome]]:
        """Each finished turn's message and outcome, oldest first. A pruned run's outcome has no artifacts."""
        turns = []
        for turn in turns_in(await self.conversation_records(conversation)):
            run = await self._do(self._store.read("run", turn.ended.step))
            if (sent := submission_of(turn.queued, run)) is not None:
                turns.append((sent.goal, RunSummary(run).with_artifacts(turn.outcome)))
            else:
                turns.append((turn.message, turn.outcome))
        return turns

    async def messages(self, conversation: str) -> list[dict[str, str]]:
        """The finished turns as a `role` and a `content` each. One that did not complete has no answer."""
        records = await self.conversation_records(conversation)
        turns = turns_in(await self._do(with_messages(self._store, records)))
        return [message for turn in turns for message in turn.as_messages()]

    @checked
    async def fork(self, conversation: str, new_id: str, *, turns: int | None = None) -> None:
        """Start a new conversation from the first `turns` finished turns of another, by default all."""
        if not (0 < len(new_id) <= 200 and new_id.isprintable()) or PINNED in new_id:
            raise DefinitionError(f"fork: new_id must be 1 to 200 printable characters, no '@@', not {new_id!r:.80}.")

        async def fork() -> None:
            await self._read("conversation", conversation)
            await (draft := Draft(self._store, conversation)).read()
            self._require_own(draft)
            draft.keep_first(turns, "fork")
            await draft.save_as(new_id)

        await self._do(fork())

    @checked
    async def rewind(self, conversation: str, *, turns: int) -> None:
        """Keep the first `turns` finished turns. A negative number drops that many from the end."""

        async def rewind() -> None:
            await self._read("conversation", conversation)
            async with Draft(self._store, conversation).claimed() as draft:
                self._require_own(draft)
                await draft.refuse_if_unfinished()
                draft.keep_first(turns, "rewind")
                await draft.save()

        await self._erasing(rewind())

    # Erasure.

    @checked
    async def delete_run(self, run_id: str, *, conversation: str | None = None) -> None:
        """Erase a run, and its turn from its conversation.

        Name a `conversation` to reach the turn of a run that was pruned, or its copy in a fork.
        """
        await self._erasing(self._delete_run(run_id, conversation))

    async def _delete_run(self, run_id: str, conversation: str | None) -> None:
        await self._refuse_if_arriving(lambda sent: sent.run_id == run_id)
        turns: dict[str, list[str]] = {}
        turn = None
        if conversation is not None:
            records = await self._read("conversation", conversation)
            turn = next((r for r in reversed(records) if isinstance(r, TurnQueued) and r.step == run_id), None)
            if turn is None:
                raise NotFound(f"conversation {conversation!r} has no turn of a run with the id {run_id!r}")
            turns[conversation] = [run_id]
            if submission_of(turn, await self._store.read("run", run_id)) is None:
                return await self._eraser.turns(turns, [])
        if run := await self._read_to_delete("run", run_id):
            own = submission_in(run).conversation
        else:
            own = entry.conversation if (entry := await self._own_entry("run", run_id)) else None
        await self._eraser.turns(turns if own is None else turns | {own: [run_id]}, [run_id])

    @checked
    async def delete_conversation(self, conversation: str) -> None:
        """Erase a conversation and its runs."""
        await self._do(self._refuse_if_arriving(lambda sent: sent.conversation == conversation))
        await self._do(self._read_to_delete("conversation", conversation))
        runs = [entry.id for entry in await self.runs(conversation=conversation)]
        await self._erasing(self._eraser.logs(runs, [conversation]))

    @checked
    async def forget(self, principal: str | None) -> int:
        """Erase all of a principal's runs and conversations, or none if one is live. Counts them."""
        await self._do(self._refuse_if_arriving(lambda sent: sent.principal == principal))
        if not self._may_see(principal):
            return 0
        return await self._erasing(self._forget(principal))

    async def _forget(self, principal: str | None) -> int:
        erased = await self._eraser.principal(principal)
        if self._owner is not None:
            try:
                await self._owner.forget(principal)
            except Exception:
                await self._store.scrub()  # The logs have gone all the same.
                raise
        return erased

    @checked
    async def prune(self, older_than: Seconds | Age, *, conversations: bool = False) -> int:
        """Erase finished runs, and if asked idle conversations, untouched for `older_than` seconds. Counts them.

        A conversation that stays keeps all of its turns.
        """
        from remit.actors.journal.pruning import Pruning

        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        pruning = Pruning(self._store, self._eraser, time() - seconds)
        return await self._erasing(pruning.run(self._principal, conversations))

    async def _erasing(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work that removes text from the journal, and then take that text out of the files."""
        try:
            result = await self._do(work)
            await self._do(self._store.scrub())
        except asyncio.CancelledError:
            # The logs may have gone already, and then the same call would find nothing.
            scrub_unawaited(self._do(self._store.scrub()))
            raise
        return result

    async def _refuse_if_arriving(self, is_meant: Callable[[Submission], bool]) -> None:
        """Such a run is live, though the store may not know it. It would be stored just after the erasure."""
        for sent in self._owner.arriving() if self._owner else ():
            if is_meant(sent) and self._may_see(sent.principal):
                raise Busy(f"run {sent.run_id!r} is in use. Let it finish, or cancel it first.")

    def _may_see(self, principal: Whose) -> bool:
        return self._principal is ANYONE or principal in (ANYONE, self._principal)

    def _narrowed(self, principal: Whose) -> Whose:
        return self._principal if principal is ANYONE else principal

    def _require_own(self, draft: Draft) -> None:
        if not (draft.exists and self._may_see(draft.principal)):
            raise _not_found("conversation", draft.id)

    async def _find(self, shelf: Shelf, query: Query) -> list[LogEntry]:
        if not self._may_see(query.principal):
            return []
        return await self._do(self._store.find(shelf, query._replace(principal=self._narrowed(query.principal))))

    async def principal_of(self, conversation: str) -> str | None:
        """Whose conversation this is."""
        return await self._do(self._principal_of(conversation))

    async def _principal_of(self, conversation: str) -> str | None:
        return await principal_of(await self._read("conversation", conversation), self._store)

    async def _read(self, shelf: Shelf, id: str) -> list[Record]:
        try:
            records = await self._store.read(shelf, id)
        except JournalError:
            if self._principal is ANYONE or await self._own_entry(shelf, id):
                raise
            records = []
        if records and self._principal is not ANYONE:
            whose = submission_in(records).principal if shelf == "run" else await principal_of(records, self._store)
            records = records if whose == self._principal else []
        if not records:
            raise _not_found(shelf, id)
        return records

    async def _read_to_delete(self, shelf: Shelf, id: str) -> list[Record]:
        """Empty for a log that is corrupt, or that a crash left half erased. Both can still be deleted."""
        try:
            return await self._read(shelf, id)
        except NotFound:
            if not await self._own_entry(shelf, id):
                raise
            return []
        except JournalError:
            return await self._store.read_if_sound(id, shelf)

    async def _own_entry(self, shelf: Shelf, id: str) -> LogEntry | None:
        entry = await self._store.entry(shelf, id)
        return entry if entry and self._may_see((await completed(self._store, shelf, entry)).principal) else None

    async def _do(self, work: Coroutine[Any, Any, T]) -> T:
        if forks.inherited_loops and (loop := forks.loop_of(self._store)) in forks.inherited_loops:
            work.close()
            forks.refuse_if_inherited(loop)
        return await (work if self._owner is None else self._owner.use_store(work))


def _not_found(shelf: Shelf, id: str) -> NotFound:
    return NotFound(f"no {shelf} has the id {id!r} in this journal")
