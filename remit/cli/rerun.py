"""Play recorded runs against today's prompts or another model, and compare. Models are called; no tool runs."""

import argparse
import asyncio
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from time import time
from typing import get_args

from remit import Budget, DefinitionError, Journal, JournalError, NotFound, Status, Usage
from remit.cli import ids, listings, targets
from remit.cli.prune import age
from remit.cli.status import COMPLETED, NOT_COMPARED, NOT_COMPLETED
from remit.console import words
from remit.stores import LogEntry
from remit.testing.reruns.comparison import Comparison, Course
from remit.testing.reruns.running import DEFAULT_BUDGET, Reruns
from remit.text import count, one_line

_LONGEST_ID = 24
_NEWEST = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser)
    parser.add_argument("runs", metavar="RUN", nargs="*", help="ids of runs; default: the target's newest")
    parser.add_argument("--whole", action="store_true", help="play each run's whole conversation, turn after turn")
    parser.add_argument("--status", action="append", choices=get_args(Status), help="only runs that ended so")
    parser.add_argument("--conversation", metavar="ID", help="only the runs of this conversation")
    parser.add_argument("--since", metavar="AGE", type=age, help="only runs that began in the last 12h, 30d, ...")
    parser.add_argument("--limit", metavar="N", type=int, help=f"how many (default {_NEWEST}; 0 for all)")
    parser.add_argument("--jobs", metavar="N", type=int, default=4, help="how many at a time (default 4)")
    parser.add_argument("--max-cost", metavar="USD", type=float, help="for all reruns together")
    tokens = f"the same (default {DEFAULT_BUDGET.tokens:,}, unless --max-cost is given)"
    parser.add_argument("--max-tokens", metavar="N", type=int, help=tokens)
    parser.add_argument("--to", metavar="NAME", help="the actor to start with; default: the recorded one")
    targets.add_model_option(parser)
    targets.add_deps_option(parser)
    listings.add_options(parser)


def run(args: argparse.Namespace) -> int:
    for option, least in (("limit", 0), ("jobs", 1), ("max_cost", 0), ("max_tokens", 0)):
        if (value := getattr(args, option)) is not None and not value >= least:
            raise DefinitionError(f"--{option.replace('_', '-')} must be {least} or more, not {value}.")
    filters = args.status, args.conversation, args.since, args.limit, args.principal
    if args.runs and any(each is not None for each in filters):
        raise DefinitionError("choose runs by their ids or by filters, and not both.")
    args.runs = [ids.find(args, typed) for typed in args.runs]
    target = targets.load(args.target, model=args.model, config=args.config)
    root = target.default or target.roots[0]
    has_limit = args.max_cost is not None or args.max_tokens is not None
    reruns = Reruns(
        root,
        targets.existing_journal(args),
        others=[each for each in target.roots if each is not root],
        model=args.model,
        to=args.to,
        budget=Budget(cost=args.max_cost, tokens=args.max_tokens) if has_limit else None,
        make_deps=None if args.deps is None else targets.load_deps(args.deps),
    )
    comparisons = asyncio.run(_compare(reruns, args))
    print(json.dumps([each.as_data() for each in comparisons], indent=2) if args.json else _report(comparisons))
    verdicts = {each.verdict for each in comparisons}
    return NOT_COMPLETED if "changed" in verdicts else NOT_COMPARED if "stopped" in verdicts else COMPLETED


async def _compare(reruns: Reruns, args: argparse.Namespace) -> list[Comparison]:
    async with reruns:
        chosen = await _named(reruns.journal, args.runs) if args.runs else await _filtered(reruns, args)
        cases = dict.fromkeys((None, of) if args.whole and of else (id, None) for id, of in chosen)
        room, done = asyncio.Semaphore(args.jobs), list[None]()

        async def compare(run_id: str | None, conversation: str | None) -> list[Comparison]:
            async with room:
                try:
                    found = [await reruns.run(run_id)] if run_id else await reruns.conversation(conversation or "")
                except (NotFound, JournalError) as error:  # One damaged or deleted log must not lose the others.
                    sides = Course("unreadable"), Course("stopped")
                    found = [Comparison(run_id or "-", conversation, "", *sides, stopped=str(error))]
            done.append(None)
            if sys.stderr.isatty():
                print(f"{len(done)} of {len(cases)}", end="\r" if len(done) < len(cases) else "\n", file=sys.stderr)
            return found

        return [each for some in await asyncio.gather(*(compare(*case) for case in cases)) for each in some]


async def _named(journal: Journal, run_ids: Sequence[str]) -> list[tuple[str, str | None]]:
    """All are looked up before anything is spent."""
    return [(id, (await journal.submission(id)).conversation) for id in run_ids]


async def _filtered(reruns: Reruns, args: argparse.Namespace) -> list[tuple[str, str | None]]:
    status, start = args.status or get_args(Status), time() - args.since if args.since is not None else 0
    listed = await reruns.journal.runs(status=status, conversation=args.conversation, **listings.whose(args))

    def is_wanted(entry: LogEntry) -> bool:
        return entry.created >= start and reruns.has_actor(entry.actor)

    if not (wanted := list(filter(is_wanted, listed))[: _NEWEST if args.limit is None else args.limit or None]):
        raise NotFound("no run of the target's actors fits. `remit runs` lists them; name others by their ids.")
    return [(entry.id, entry.conversation) for entry in reversed(wanted)]


def _report(comparisons: Sequence[Comparison]) -> str:
    heads = "RUN", "VERDICT", "", "STATUS", "FINAL OWNER", "HANDOFF PATH", "TOOL CALLS", "COST"
    rows = [heads]
    for each in comparisons:
        # The ids of runs that came over the web are long, and differ at their ends.
        id = each.run_id if len(each.run_id) <= _LONGEST_ID else f"…{each.run_id[1 - _LONGEST_ID :]}"
        rows += [(id, each.verdict, "old", *_cells(each.old)), ("", "", "new", *_cells(each.new))]
    tally = Counter(each.verdict for each in comparisons)
    old, new = (_cost(words.total(getattr(each, side).usage for each in comparisons)) for side in ("old", "new"))
    verdicts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in ("same", "changed", "stopped"))
    details = "\n".join(one_line(f"{each.run_id}: {line}", 500) for each in comparisons for line in _details(each))
    total = f"{count(len(comparisons), 'run')}: {verdicts}. Cost then: {old}. Cost now: {new}."
    return "\n\n".join(filter(None, [words.columns(rows), details, total]))


def _cells(course: Course) -> tuple[str, str, str, str, str]:
    names = Counter(call.name for call in course.tool_calls)
    calls = ", ".join(name if times == 1 else f"{name} x{times}" for name, times in names.items())
    path = one_line(" > ".join(course.handoff_path), 50)
    return course.status, course.final_owner or "-", path or "-", one_line(calls, 50) or "-", _cost(course.usage)


def _cost(usage: Usage) -> str:
    return words.cost(usage) or (count(usage.tokens, "token") if usage.tokens else "-")


def _details(each: Comparison) -> Iterator[str]:
    if each.stopped:
        yield f"stopped: {each.stopped.replace('budget=Budget(...)', '--max-cost or --max-tokens')}"
    if each.new.error and "status" in each.changes:
        yield f"now {each.new.status}: {each.new.error}"
    if "tool_calls" in each.changes:
        old, new = (Counter(words.call_line(c.name, c.arguments) for c in it.tool_calls) for it in (each.old, each.new))
        yield from (f"no longer calls {line}" for line in old - new)
        yield from (f"now calls {line}" for line in new - old)
    yield from each.notes
