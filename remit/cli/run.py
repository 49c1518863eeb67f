"""Give a topology one message and print its answer."""

import argparse

from remit.cli import COMPLETED, NOT_COMPLETED, targets
from remit.cli.text import harmless
from remit.protocol.framing import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser)
    parser.add_argument("message", metavar="MESSAGE")
    targets.add_system_options(parser)


def run(args: argparse.Namespace) -> int:
    target = targets.load(args.target, model=args.model)
    with targets.build_system(args, target) as system:
        outcome = system.run_sync(args.message, **targets.run_options(args, target))
    print(harmless(outcome.error or as_text(outcome.output)))
    return COMPLETED if outcome.ok else NOT_COMPLETED
