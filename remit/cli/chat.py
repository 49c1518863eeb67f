"""Talk to a topology. With no TARGET, talk to a coding agent in the current folder."""

import argparse
import asyncio

from remit.actors.journal.memory import MemoryStore
from remit.cli import COMPLETED, targets
from remit.console.loop import Chat
from remit.console.render import terminal
from remit.console.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser, optional=True)
    targets.add_system_options(parser)
    parser.add_argument("--resume", metavar="ID", nargs="?", const="", help="go on with a conversation, or the last")


def run(args: argparse.Namespace) -> int:
    asyncio.run(_chat(args))
    return COMPLETED


async def _chat(args: argparse.Namespace) -> None:
    path = targets.journal_path(args)
    # Reloading cards replaces the system, and conversations have to outlive that.
    journal = path or MemoryStore()
    session = Session(
        [args.target], lambda target: targets.build_system(args, target, journal=journal), to=args.to, model=args.model
    )
    async with session:
        if args.resume is not None:
            await session.resume(args.resume)
        await Chat(session, terminal(), path and path.with_name(f"{path.name}.history")).run()
