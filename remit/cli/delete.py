"""Delete a run, or a conversation with all its runs, from the journal for good."""

import argparse
import asyncio

from remit.actors.journal.journal import Journal
from remit.cli import targets
from remit.cli.status import COMPLETED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="+", help="ids from `remit runs`")
    parser.add_argument("--conversation", action="store_true", help="the ids are those of conversations")
    targets.add_journal_option(parser)


def run(args: argparse.Namespace) -> int:
    async def delete() -> None:
        async with Journal(targets.existing_journal(args)) as journal:
            for id in args.ids:
                await (journal.delete_conversation if args.conversation else journal.delete_run)(id)
                print(f"Deleted {f'conversation {id} and its runs' if args.conversation else f'run {id}'}.")

    asyncio.run(delete())
    return COMPLETED
