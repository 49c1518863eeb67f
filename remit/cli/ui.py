"""Look into the journal in a browser. With a TARGET you can also chat, answer, retry and cancel."""

import argparse
import asyncio
import sys
from collections.abc import Sequence

from remit import DefinitionError, System, Worker
from remit.cli import targets
from remit.cli.status import COMPLETED

_NEED_A_TARGET = ("model", "deps", "to", "config", "no_journal")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser, optional=True)
    targets.add_system_options(parser)
    add_browser_options(parser)


def add_browser_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--port", type=int, help="the inspector's port on 127.0.0.1; default: a free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the inspector's address")


def run(args: argparse.Namespace) -> int:
    if args.target is not None:
        target = targets.load(args.target, model=args.model, config=args.config)
        actors = target.served(args.to)
        return serve(args, targets.build_system(args, target), [actor.name for actor in actors], model=args.model)
    for option in _NEED_A_TARGET:
        if getattr(args, option):
            raise DefinitionError(f"--{option.replace('_', '-')} needs a TARGET. Without one the inspector only reads.")
    # Following a run takes a system, and a system takes an actor. Nothing is ever sent to this one.
    return serve(args, System(Worker("inspector", str.strip), journal=targets.existing_journal(args)), [])


def serve(
    args: argparse.Namespace,
    system: System,
    actors: Sequence[str],
    *,
    model: str | None = None,
    suggestions: Sequence[str] = (),
) -> int:
    from remit.cli.serve import until_terminated
    from remit.inspector.application import inspect
    from remit.serving.access import check_access

    check_access("127.0.0.1", port := args.port or 0, None)

    async def work() -> None:
        async with system:
            await inspect(
                system,
                actors=actors,
                model=model,
                suggestions=suggestions,
                port=port,
                opens_browser=sys.stdout.isatty() and not args.no_browser,
                on_ready=lambda url: print(f"The inspector is at {url}\nCtrl-C stops it.", flush=True),
            )

    asyncio.run(until_terminated(work()))
    return COMPLETED
