"""Draw a topology as a Mermaid diagram. No code that a card names is run."""

import argparse

from remit import graph
from remit.cli import targets
from remit.cli.status import COMPLETED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser)
    parser.add_argument("--to", metavar="NAME", help="draw only this actor and those under it")


def run(args: argparse.Namespace) -> int:
    cards = targets.preview(args)
    targets.warn(cards.warnings)
    print(graph(*cards.roots), end="")
    return COMPLETED
