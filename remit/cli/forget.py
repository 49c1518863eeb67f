"""Erase all of a principal's runs and conversations from the journal for good."""

import argparse
import asyncio

from remit.actors.journal.journal import Journal
from remit.cli import targets
from remit.cli.status import COMPLETED
from remit.console import typed
from remit.protocol.errors import NotFound
from remit.text import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("principal", metavar="PRINCIPAL", type=targets.name, help="as `remit runs` lists it")
    targets.add_journal_option(parser)


def run(args: argparse.Namespace) -> int:
    async def forget() -> int:
        erased = 0
        for place in targets.journals_to_erase_from(args):
            async with Journal(place) as journal, typed.forgetting(journal, typed.file_beside(place)):
                erased += await journal.forget(args.principal)
        return erased

    # A misspelt name must not look like an erasure.
    if not (erased := asyncio.run(forget())):
        raise NotFound(
            f"the journal has nothing of {args.principal!r}. `remit runs` shows each run's principal. "
            "If an earlier erasure was cut short, this has completed it."
        )
    what = "1 run or conversation" if erased == 1 else f"{erased:,} runs and conversations"
    print(f"Erased {what} of {one_line(args.principal)}.")
    return COMPLETED
