"""Find faults in a topology, and the most model calls that it can make. No code that a card names is run."""

import argparse
from dataclasses import replace
from math import inf

from remit.checks import check
from remit.cli import targets
from remit.cli.status import BAD_USAGE, COMPLETED
from remit.text import harmless, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser)
    targets.add_model_option(parser)
    parser.add_argument("--to", metavar="NAME", help="check only this actor and those under it")


def run(args: argparse.Namespace) -> int:
    cards = targets.preview(args)
    if cards.default is not None:
        report = check(cards.default, *cards.roots)
    else:
        # A run may start at any root, so the bound is that of the dearest.
        dearest = max(map(check, cards.roots), key=lambda each: inf if each.most_calls is None else each.most_calls)
        report = replace(check(*cards.roots), most_calls=dearest.most_calls, with_compaction=dearest.with_compaction)
    print(harmless(str(replace(report, warnings=(*cards.warnings, *report.warnings)))))
    if cards.default is None:
        print(f"No root is the default, so a run needs --to: {one_line(', '.join(root.name for root in cards.roots))}")
    if cards.has_stand_ins:
        print("The code that the cards name was not imported, so what it may do was not checked.")
    return COMPLETED if report.ok else BAD_USAGE
