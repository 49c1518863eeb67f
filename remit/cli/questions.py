"""List the open questions of all waiting runs, oldest first."""

import argparse
import asyncio
import json
from typing import Any

from remit.actors.journal.journal import Journal
from remit.cli import listings, targets
from remit.cli.status import COMPLETED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listings.add_options(parser)


def run(args: argparse.Namespace) -> int:
    questions = [] if listings.is_unused(args) else asyncio.run(_read(args))
    print(json.dumps(questions, indent=2) if args.json else listings.question_table(questions) or "No open questions.")
    return COMPLETED


async def _read(args: argparse.Namespace) -> list[dict[str, Any]]:
    async with Journal(targets.existing_journal(args)) as journal:
        questions = await journal.questions(**listings.whose(args))
        principals = {run.id: run.principal for run in await journal.runs(status="waiting", **listings.whose(args))}
    # A run that was answered between the two reads is left out.
    return [
        each.model_dump(mode="json") | {"run_id": each.run_id, "principal": principals[each.run_id]}
        for each in questions
        if each.run_id in principals
    ]
