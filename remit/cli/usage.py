"""Add up the model calls, tokens and cost of the runs in the journal."""

import argparse
import asyncio
from datetime import timedelta

from remit.actors.journal.journal import Journal
from remit.cli import listings, targets
from remit.cli.prune import age
from remit.cli.status import COMPLETED
from remit.console import words
from remit.protocol.budget import Usage

_LONGEST = 1e10  # Further back than any journal goes, and within what a timedelta holds.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="AGE", type=age, help="only runs that were active in the last 12h, 30d, ...")
    listings.add_options(parser)


def run(args: argparse.Namespace) -> int:
    usage = Usage() if listings.is_unused(args) else asyncio.run(_read(args))
    rows = [
        ("Model calls", f"{usage.model_calls:,}"),
        ("Tokens in", f"{usage.input_tokens:,} ({usage.cache_read_tokens:,} from the cache)"),
        ("Tokens out", f"{usage.output_tokens:,}"),
        ("Cost", words.cost(usage) or ("unknown" if usage.model_calls else "$0")),
    ]
    print(usage.model_dump_json(indent=2) if args.json else words.columns(rows))
    return COMPLETED


async def _read(args: argparse.Namespace) -> Usage:
    since = None if args.since is None else timedelta(seconds=min(args.since, _LONGEST))
    async with Journal(targets.existing_journal(args)) as journal:
        return await journal.usage(since=since, **listings.whose(args))
