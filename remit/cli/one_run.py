"""What the commands that go on with one run share: follow it, print its outcome, give the exit status."""

import argparse
import asyncio
import json
import os
import shlex
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stdout
from typing import TextIO

from remit.actors.runs.handle import Run
from remit.actors.system import System
from remit.cli import targets
from remit.cli.status import COMPLETED, NOT_COMPLETED
from remit.console.leaving import finish_background
from remit.console.render import Renderer, say, terminal
from remit.console.terminal_modes import restoring_terminal
from remit.console.turn import follow
from remit.protocol.messages import Outcome, Question
from remit.protocol.plain import plain
from remit.target import Target
from remit.text import harmless, readable

Start = Callable[[System, Target], Awaitable[Run]]

_ANSWERS = {
    "call": "--approve [--arguments JSON] | --deny [--text WHY]",
    "approval": "--approve | --deny [--text WHY]",
    "review": "--approve | --deny [--text WHY]",
    "question": "--text ANSWER | --deny",
    "unknown_effect": "--approve | --text RESULT | --deny",
    "signal": "[--data JSON | --text TEXT]",
}


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the whole outcome as JSON")
    parser.add_argument("--quiet", "-q", action="store_true", help="print the answer alone, and ask nothing")


def see_through(args: argparse.Namespace, start: Start) -> int:
    """On a terminal the run is shown as it happens. Otherwise stdout gets the result alone, and stderr the rest."""
    watched = sys.stdout.isatty() and not (args.json or args.quiet)
    # What the target's own code prints must not get mixed into the result.
    stdout = sys.stdout
    with restoring_terminal(), redirect_stdout(sys.stdout if watched else sys.stderr):
        target = targets.load(args.target, model=args.model, config=args.config)
        outcome = asyncio.run(_follow(args, target, start, watched, stdout))
    return COMPLETED if outcome.ok else NOT_COMPLETED


async def _follow(args: argparse.Namespace, target: Target, start: Start, watched: bool, stdout: TextIO) -> Outcome:
    console, ask = terminal(), None
    if watched and os.isatty(0):
        from remit.console.keyboard import Keyboard

        ask = Keyboard().answer
    async with targets.build_system(args, target) as system:
        renderer = Renderer(console, show_text=watched, system=system)
        console.quiet = args.quiet or args.json
        outcome = await follow(system, await start(system, target), renderer, ask, ask)
        if args.quiet and not outcome.ok:
            console.quiet = False
            renderer.outcome(outcome)
        _show_waits(args, renderer, outcome.waiting)
        if args.json:
            print(json.dumps(plain(outcome), indent=2), file=stdout, flush=True)
        elif outcome.ok and outcome.output is not None and not watched:
            print(harmless(readable(outcome.output)), file=stdout, flush=True)
        await see_background_through(args, system, [outcome.run_id])
    return outcome


async def see_background_through(args: argparse.Namespace, system: System, run_ids: Sequence[str]) -> None:
    """What came from these runs, and all that is live. It is shown even with --quiet or --json, which leave it out."""
    console = terminal()
    waiting = await finish_background(system, console, run_ids, told=run_ids)
    _show_waits(args, Renderer(console, system=system), waiting)


def _show_waits(args: argparse.Namespace, renderer: Renderer, questions: Sequence[Question]) -> None:
    console = renderer.console
    for question in questions:
        renderer.question(question)
        if getattr(args, "no_journal", False):
            say(console, "With --no-journal nothing is kept, so this cannot be answered later.", "dim", 2)
        else:
            say(console, _way_on(args, question), indent=2)


def _way_on(args: argparse.Namespace, question: Question) -> str:
    """The command that goes on with the run."""
    options = ["--journal", _shown(args.journal)] if args.journal else []
    options += ["--cluster", _shown(args.cluster), "--namespace", args.namespace] if args.cluster else []
    options += ["--config", args.config] if args.config else []
    options += ["--deps", args.deps] if args.deps else []
    if question.kind == "timer":
        return f"After that time: {shlex.join(['remit', 'resume', args.target, question.run_id, *options])}"
    words = (
        ["signal", args.target, question.run_id, question.signal]
        if question.signal
        else ["answer", args.target, question.id]
    )
    ways = _ANSWERS["call" if question.takes_edits else question.kind]
    return f"{shlex.join(['remit', *words, *options])} {ways}"


def _shown(place: str) -> str:
    """A URL may hold a password."""
    return "URL" if "://" in place and ("@" in place or "?" in place) else place
