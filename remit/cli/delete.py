"""Delete a run, or a conversation with all its runs, from the journal for good."""

import argparse
import asyncio

from remit.actors.journal.journal import Journal
from remit.actors.journal.opening import store_for
from remit.actors.journal.records import TurnQueued
from remit.actors.journal.store import Shelf
from remit.cli import ids, targets
from remit.cli.status import COMPLETED
from remit.console import typed
from remit.protocol.errors import NotFound


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="+", help="ids from `remit runs`")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--conversation", action="store_true", help="the ids are those of conversations")
    what.add_argument(
        "--turn-of",
        metavar="CONVERSATION",
        help="delete the runs, even pruned ones, and also their turns in this conversation or fork",
    )
    targets.add_journal_option(parser)


def run(args: argparse.Namespace) -> int:
    # All are looked up first, so that a slip in one deletes none.
    found = dict(_look_up(args, given) for given in args.ids)
    for id, own in found.items():
        asyncio.run(_delete(own, id))
        print(f"Deleted {f'conversation {id} and its runs' if args.conversation else f'run {id}'}.")
    return COMPLETED


def _look_up(args: argparse.Namespace, given: str) -> tuple[str, argparse.Namespace]:
    """The whole id, and arguments that name its journal. Each id may be in another."""
    own = argparse.Namespace(**vars(args))
    if args.turn_of is None:
        id = ids.find(own, given, "conversation" if args.conversation else "run")
    else:
        id, own.turn_of = given, ids.find(own, args.turn_of, "conversation")
    asyncio.run(_require_there(own, id))
    return id, own


async def _require_there(args: argparse.Namespace, id: str) -> None:
    async with Journal(store := store_for(targets.existing_journal(args))) as journal:
        if args.turn_of is not None:
            records = await journal.conversation_records(args.turn_of)
            if not any(isinstance(record, TurnQueued) and record.step == id for record in records):
                raise NotFound(f"conversation {args.turn_of!r} has no turn of a run with the whole id {id!r}.")
            return
        shelf: Shelf = "conversation" if args.conversation else "run"
        if not (await store.entry(shelf, id) or await store.read_if_sound(id, shelf)):
            hint = (
                "" if args.conversation else " To erase the turn of a run that was pruned, add --turn-of CONVERSATION."
            )
            raise NotFound(f"no {shelf} has the id {id!r} in this journal, so nothing was deleted.{hint}")


async def _delete(args: argparse.Namespace, id: str) -> None:
    async with Journal(place := targets.existing_journal(args)) as journal:
        if not args.conversation:
            return await journal.delete_run(id, conversation=args.turn_of)
        async with typed.forgetting(journal, typed.file_beside(place), [id]):
            await journal.delete_conversation(id)
