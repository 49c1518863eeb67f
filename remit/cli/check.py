"""Find faults in a topology, and the most model calls that it can make. No code that a card names is run.

With --journal or --cluster, also load the code and try every open run against it. No model, tool or step is called,
and nothing is written. Since that runs the code, $REMIT_JOURNAL and $REMIT_CLUSTER do not stand in for these options.
"""

import argparse
import asyncio
import os
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from remit.actors.core.definition import Definition
from remit.checks import check
from remit.cli import equipment, targets
from remit.cli.status import BAD_USAGE, COMPLETED, NOT_COMPLETED
from remit.protocol.errors import DefinitionError
from remit.text import harmless, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser)
    targets.add_model_option(parser)
    parser.add_argument("--to", metavar="NAME", help="check only this actor and those under it")
    targets.add_journal_option(parser, has_default=False)
    targets.add_deps_option(parser)


def run(args: argparse.Namespace) -> int:
    if (has_runs := bool(args.journal or args.cluster)) and args.to is not None:
        raise DefinitionError("open runs are tried against all of the target. Leave out --to.")
    cards = targets.preview(args)
    if cards.default is not None:
        report = check(cards.default, *cards.roots)
    else:
        # A run may start at any root, so the bound is that of the dearest.
        dearest = max(map(check, cards.roots), key=lambda each: inf if each.most_calls is None else each.most_calls)
        report = replace(check(*cards.roots), most_calls=dearest.most_calls, with_compaction=dearest.with_compaction)
    warnings = [warning for warning in cards.warnings if warning not in cards.left_out]
    report = replace(report, faults=(*cards.left_out, *report.faults))
    print(harmless(str(replace(report, warnings=(*warnings, *report.warnings)))))
    for line in equipment.lines(cards.roots, args.model) if report.actors else ():
        print(line)
    if cards.default is None:
        print(f"No root is the default, so a run needs --to: {one_line(', '.join(root.name for root in cards.roots))}")
    if cards.has_stand_ins and not has_runs:
        print("The code that the cards name was not imported, so what it may do was not checked.")
    if not has_runs and (name := next(filter(os.environ.get, ("REMIT_CLUSTER", "REMIT_JOURNAL")), None)):
        print(f'No open run was checked. To check them, add --{name.removeprefix("REMIT_").lower()} "${name}".')
    can_go_on = _check_open_runs(args, cards.roots) if has_runs and report.actors else True
    return BAD_USAGE if not report.ok else COMPLETED if can_go_on else NOT_COMPLETED


def _check_open_runs(args: argparse.Namespace, roots: Sequence[Definition]) -> bool:
    from remit.run_checks import check_runs

    # Python code is loaded already. A second copy would have other classes than those that stored objects get.
    if targets.is_cards(args.target):
        roots = targets.load(args.target, model=args.model, config=args.config).roots
    cluster = targets.cluster_of(args)
    journal = None if cluster else targets.journal_of(args)
    deps = None if args.deps is None else targets.load_deps(args.deps)
    report = asyncio.run(check_runs(*roots, journal=journal, cluster=cluster, deps=deps))
    for line in report.lines():
        print(one_line(line, 2_000))
    return report.ok
