"""Play a shipped demo. It uses Claude if ANTHROPIC_API_KEY is set, and otherwise needs no key or network."""

import argparse
import asyncio
from importlib import import_module

from remit.cli import COMPLETED, NOT_COMPLETED, targets
from remit.demos import DEMOS
from remit.protocol.errors import DefinitionError, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {demo.summary}" for name, demo in DEMOS.items())
    parser.add_argument("name", metavar="NAME", nargs="?", default=next(iter(DEMOS)), help=listed)
    parser.add_argument("--interactive", "-i", action="store_true", help="type the messages yourself")
    models = parser.add_mutually_exclusive_group()
    targets.add_model_option(models)
    models.add_argument("--offline", action="store_true", help="use the rule-based model even if a key is set")
    targets.add_journal_option(parser, optional=True)


def run(args: argparse.Namespace) -> int:
    if args.name not in DEMOS:
        raise DefinitionError(f"there is no demo {args.name!r}. {suggest(args.name, DEMOS)}")
    return COMPLETED if asyncio.run(import_module(DEMOS[args.name].module).play(args)) else NOT_COMPLETED
