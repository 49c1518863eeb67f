"""`rerun`, and `Reruns` for many runs under one budget."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack, overload
from weakref import WeakValueDictionary

from remit import (
    Budget,
    Definition,
    DefinitionError,
    Hook,
    Journal,
    MemoryStore,
    Model,
    RemitError,
    RunLog,
    Settings,
    Submission,
    suggest,
)
from remit.extending import check_options
from remit.stores import Store
from remit.testing.reruns.calls import Cast
from remit.testing.reruns.comparison import Comparison, Course, Side
from remit.testing.reruns.playback import Playback
from remit.testing.reruns.recording import Recording
from remit.testing.reruns.stage import RerunStage
from remit.testing.reruns.traffic import Traffic, flaw_in, read_conversation, read_run
from remit.text import count

DEFAULT_BUDGET = Budget(tokens=1_000_000)
"""In tokens, since not every model has a known price."""
Source = str | os.PathLike[str] | Store | Journal


class RerunOptions(TypedDict, total=False):
    """`model` and `settings` replace those of every agent. `budget` is for all reruns together.

    `to` names the actor to start with, in place of the recorded one. `hooks` and `make_deps` are a `System`'s `hooks`
    and `deps`, and `deps` is one value for every run. `others` are further roots.
    """

    model: str | Model | None
    settings: Settings | None
    budget: Budget | None
    to: str | None
    hooks: Sequence[Hook]
    deps: Any
    make_deps: Callable[[str | None], Any] | None
    others: Sequence[Definition]


@overload
async def rerun(root: Definition, journal: Source, run_id: str, **options: Unpack[RerunOptions]) -> Comparison: ...
@overload
async def rerun(
    root: Definition, journal: Source, *, conversation: str, **options: Unpack[RerunOptions]
) -> list[Comparison]: ...
async def rerun(
    root: Definition,
    journal: Source,
    run_id: str | None = None,
    *,
    conversation: str | None = None,
    **options: Unpack[RerunOptions],
) -> Comparison | list[Comparison]:
    """Play a recorded run, or each turn of a conversation, against `root`. Models are called, and nothing else is.

    Tools, workers, steps and people give what they gave then. The journal is only read.
    """
    if (run_id is None) == (conversation is None):
        raise DefinitionError("rerun takes a run's id or conversation=, and not both.")
    async with Reruns(root, journal, **options) as reruns:
        return await (reruns.run(run_id) if run_id is not None else reruns.conversation(conversation or ""))


class Reruns:
    """Plays many recorded runs against new definitions.

    Use it in `async with`. Its calls may be made at the same time, and share one budget.
    """

    def __init__(self, root: Definition, journal: Source, **options: Unpack[RerunOptions]) -> None:
        check_options("rerun", RerunOptions, dict(options))
        self._options, self._owns_journal = options, not isinstance(journal, Journal)
        self.journal = journal if isinstance(journal, Journal) else Journal(journal, create=False)
        budget = options.get("budget") or Budget()
        limits_spending = (budget.model_calls, budget.tokens, budget.cost) != (None, None, None)
        self._budget = budget if limits_spending else budget.over(DEFAULT_BUDGET)
        self._scratch = MemoryStore()
        self._stage = RerunStage(
            root,
            *options.get("others", ()),
            total=self._budget,
            journal=self._scratch,
            hooks=[*options.get("hooks", ())],
            deps=options.get("make_deps"),
        )
        self._definitions = definitions = self._stage.definitions
        if (to := options.get("to")) is not None and to not in definitions:
            raise DefinitionError(f"no actor is named {to!r}. {suggest(to, definitions)}")
        self._cast = Cast(definitions)
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self._owns_journal:
                await stack.enter_async_context(self.journal)
            await stack.enter_async_context(self._stage)
            self._model = None if (model := self._options.get("model")) is None else self._stage.name_of(model)
            self._opened = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    def has_actor(self, name: str) -> bool:
        """Whether today's code has an actor that has, or had, this name."""
        return self._cast.name_of(name) in self._definitions

    async def run(self, run_id: str) -> Comparison:
        """If it is a turn of a conversation, it starts from the histories and the state of that time."""
        [comparison] = await self._play(await read_run(self.journal, run_id))
        return comparison

    async def conversation(self, id: str) -> list[Comparison]:
        """Each turn has its recorded message, and starts from what the new turns before it left."""
        return await self._play(await read_conversation(self.journal, id))

    async def _play(self, traffic: Traffic) -> list[Comparison]:
        recordings = [Recording(old, self._cast) for old in traffic.runs]
        comparisons: list[Comparison] = []
        async with AsyncExitStack() as stack:
            if (conversation := traffic.conversation) is not None:
                await stack.enter_async_context(self._lock_for("conversation", conversation))
                log = await self._scratch.claim("conversation", conversation)
                for record in traffic.turns_before:
                    log.append(record)
                await log.release()
                stack.push_async_callback(self._scratch.erase, {"conversation": [conversation]})
            why_not = None
            for place, old in enumerate(traffic.runs):
                nearest_first = [*recordings[place::-1], *recordings[place + 1 :]]
                async with self._lock_for("run", id := old.submission.run_id):
                    comparisons.append(last := await self._compare(old, traffic, nearest_first, why_not))
                if last.new.status in ("stopped", "waiting"):
                    why_not = why_not or f"the earlier turn {id} did not end"
        return comparisons

    def _lock_for(self, shelf: str, id: str) -> asyncio.Lock:
        """A rerun has the ids of the recording, since its code may use them."""
        return self._locks.setdefault((shelf, id), asyncio.Lock())

    async def _compare(
        self, old: RunLog, traffic: Traffic, recordings: list[Recording], why_not: str | None
    ) -> Comparison:
        sent = self._submission_for(old.submission, traffic.conversation)
        before = None if old.outcome is None else Side(old.outcome, old.records, recordings[0].index)
        course = before.course if before else Course("unfinished")
        untried = Comparison(sent.run_id, sent.conversation, sent.goal, course, Course("stopped"))
        if (why_not := why_not or flaw_in(old)) or before is None:
            return replace(untried, stopped=why_not)
        playback = self._stage.playbacks[sent.run_id] = Playback(self._stage, self._scratch, sent, recordings)
        try:
            outcome = await playback.play(self._options.get("deps"), course.status)
        except Exception as error:  # Such as a deps factory's. The other reruns have been paid for, and go on.
            why = str(error) if isinstance(error, RemitError) else f"{type(error).__name__}: {error}"
            return replace(untried, stopped=why)
        finally:
            del self._stage.playbacks[sent.run_id]
        after, stopped = Side(outcome, playback.records, playback.index), playback.stopped
        notes = (*(traffic.notes if old is traffic.runs[0] else ()), *self._notes_on(before, after))
        if stopped is None and outcome.failure is not None and outcome.failure.budget_of == RerunStage.TOTAL:
            stopped = f"the reruns have spent their budget: {outcome.failure.message}"
        if stopped is not None:
            new = replace(after.course, status="stopped", error=None)
            return replace(untried, new=new, stopped=stopped, notes=notes)
        return replace(untried, new=after.course, changes=before.changes_in(after), notes=notes)

    def _submission_for(self, old: Submission, conversation: str | None) -> Submission:
        options, to = self._options, self._cast.name_of(old.to)
        to = to if to in self._definitions else self._stage.root.name
        changes = {
            "to": to if old.origin else options.get("to") or to,
            "model": self._model or old.model,
            "settings": settings.stored() if (settings := options.get("settings")) else old.settings,
            "budget": old.budget.within(Budget(seconds=self._budget.seconds)),
            "conversation": conversation,
            # The turn that reports a spawned run is a recorded run of its own.
            "origin": old.origin and old.origin.model_copy(update={"conversation": None}),
        }
        return old.model_copy(update=changes | {"if_busy": "queue", "has_deps": False, "at": None, "trace": None})

    def _notes_on(self, old: Side, new: Side) -> list[str]:
        notes = ["The recorded run was cancelled, so it stops short."] if old.course.status == "cancelled" else []
        if inner := old.inner_model_calls:
            notes.append(f"The old cost includes {count(inner, 'model call')} inside tools, workers or steps.")
        if self._model is None and old.course.models and (others := set(new.course.models) - set(old.course.models)):
            notes.append(f"It used {', '.join(sorted(others))}, and the recording {', '.join(old.course.models)}.")
        return notes
