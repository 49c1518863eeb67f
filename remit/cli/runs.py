"""List the runs in the journal, newest first, and the questions that they wait for."""

import argparse
import asyncio
import json
from typing import Any, get_args

from remit.actors.journal.journal import Journal
from remit.cli import COMPLETED, targets
from remit.cli.text import one_line
from remit.console import words
from remit.protocol.errors import DefinitionError
from remit.protocol.messages import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--status", action="append", choices=["running", "queued", "dead_letter", *get_args(Status)], help="only these"
    )
    parser.add_argument("--conversation", metavar="ID", help="only the runs of this conversation")
    parser.add_argument("--limit", metavar="N", type=int, default=20, help="how many (default 20; 0 for all)")
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    targets.add_journal_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.limit < 0:
        raise DefinitionError(f"--limit must be 0 or more, not {args.limit}.")
    unused = not (args.journal or targets.cluster_of(args)) and not (
        (path := targets.journal_path(args)) and path.exists()
    )
    runs = [] if unused else asyncio.run(_read(args))
    print(json.dumps(runs, indent=2) if args.json else _table(runs, args.limit))
    return COMPLETED


async def _read(args: argparse.Namespace) -> list[dict[str, Any]]:
    runs = []
    async with Journal(targets.existing_journal(args)) as journal:
        for entry in await journal.runs(status=args.status, conversation=args.conversation, limit=args.limit or None):
            outcome = await journal.outcome(entry.id) if entry.status == "waiting" else None
            questions = [question.model_dump(mode="json") for question in outcome.waiting] if outcome else []
            runs.append(entry._asdict() | {"waiting": questions})
    return runs


def _table(runs: list[dict[str, Any]], limit: int) -> str:
    if not runs:
        return "No runs."
    rows = [("RUN", "STATUS", "STARTED", "ACTOR", "OWNER", "CONVERSATION", "MESSAGE")]
    for each in runs:
        where = each["actor"], each["owner"], each["conversation"] or "-"
        rows.append((each["id"], each["status"], words.when(each["created"]), *where, one_line(each["title"], 40)))
    parts = [words.columns(rows)]
    if asked := [(q["id"], q["kind"], q["actor"], q["prompt"]) for each in runs for q in each["waiting"]]:
        parts.append(words.columns([("QUESTION", "KIND", "FROM", "PROMPT"), *asked]))
    if len(runs) == limit:
        parts.append(f"These are the newest {limit}. --limit 0 lists all.")
    return "\n\n".join(parts)
