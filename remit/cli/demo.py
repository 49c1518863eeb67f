"""Play a shipped demo. It uses Claude if ANTHROPIC_API_KEY is set, and otherwise needs no key or network."""

import argparse
import asyncio
from functools import partial
from importlib import import_module

from remit.cli import targets
from remit.cli.status import COMPLETED, NOT_COMPLETED
from remit.demos import DEMOS
from remit.protocol.errors import DefinitionError, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {summary}" for name, summary in DEMOS.items())
    parser.add_argument("name", metavar="NAME", nargs="?", default=next(iter(DEMOS)), help=listed)
    parser.add_argument("--interactive", "-i", action="store_true", help="type the messages yourself")
    models = parser.add_mutually_exclusive_group()
    targets.add_model_option(models)
    models.add_argument("--offline", action="store_true", help="use the rule-based model even if a key is set")
    targets.add_journal_option(parser, optional=True)


def run(args: argparse.Namespace) -> int:
    if args.name not in DEMOS:
        raise DefinitionError(f"there is no demo {args.name!r}. {suggest(args.name, DEMOS)}")
    demo = import_module(f"remit.demos.{args.name}.play")
    return COMPLETED if asyncio.run(demo.play(args, partial(targets.build_system, args))) else NOT_COMPLETED
