"""Show a recorded run: its task tree, who owned it, and what it cost."""

import argparse
import asyncio
import json
import os
from collections.abc import Iterator

from remit.actors.journal.journal import Journal
from remit.actors.journal.run_log import RunLog
from remit.cli import ids, targets
from remit.cli.status import COMPLETED
from remit.console.answers import expiry
from remit.protocol.errors import DefinitionError
from remit.protocol.framing import as_text
from remit.protocol.plain import plain
from remit.report.timeline import ANSWERED_BY, EDITED, EXPIRES, SPEAKS_FOR, Timeline, dollars, duration
from remit.text import count, harmless, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run's id, or its start; default: the latest run")
    parser.add_argument("--html", metavar="FILE", help="write one self-contained page")
    parser.add_argument("--json", action="store_true", help="print the run's events as JSON")
    targets.add_journal_option(parser)


def run(args: argparse.Namespace) -> int:
    args.run = ids.latest_run(args) if args.run is None else ids.find(args, args.run, only_reads=True)
    log = asyncio.run(_read(args))
    if args.html:
        from remit.report.page import render

        _write(args.html, render(Timeline(log)))
    if args.json:
        print(json.dumps(plain(log.events), indent=2))
    else:
        print(f"Wrote {harmless(args.html)}" if args.html else "\n".join(_lines(Timeline(log))))
    return COMPLETED


async def _read(args: argparse.Namespace) -> RunLog:
    async with Journal(targets.existing_journal(args)) as journal:
        return await journal.log(args.run)


def _write(path: str, page: bytes) -> None:
    if not path.lower().endswith((".html", ".htm")):
        raise DefinitionError(f"--html takes a file name that ends in .html, not {path!r}.")
    try:
        # It holds what the journal does, so it is as private.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page)
    except OSError as error:
        raise DefinitionError(f"{path} cannot be written: {error.strerror}.") from error


def _lines(run: Timeline) -> Iterator[str]:
    totals = [duration(run.seconds), count(run.usage.model_calls, "model call"), dollars(run.usage.cost)]
    yield f"Run {run.submission.run_id}: {run.status}, {', '.join(filter(None, totals))}"
    if run.submission.principal is not None:
        yield f"Principal: {one_line(run.submission.principal, 200)}"
    yield f"Owner: {' > '.join(tenure.owner for tenure in run.tenures)}\n"
    for step in run.steps:
        status = "" if step.status in ("", "completed") else f" [{step.status}]"
        took = duration(step.end - step.start) if step.end is not None and step.end > step.start else ""
        label = f"{'  ' * step.depth}{one_line(step.name, 40)}{status}  {one_line(step.summary, 60)}"
        yield f"{took:>9} {dollars(step.cost):>8}  {label}".rstrip()
        for detail in (EXPIRES, ANSWERED_BY, SPEAKS_FOR, EDITED):
            if text := step.details.get(detail):
                yield f"{'':20}{'  ' * (step.depth + 1)}{detail}: {one_line(text, 500)}"
    if (outcome := run.outcome) is not None:
        yield ""
        yield from (f"Caveat: {one_line(caveat, 500)}" for caveat in outcome.caveats)
        for question in outcome.waiting:
            yield f"Waiting for {question.id}: {one_line(question.prompt)} {expiry(question)}".strip()
        if outcome.status != "waiting":
            yield harmless(outcome.error or as_text(outcome.output))
