"""Answer a question that a run is waiting for, and go on with the run."""

import argparse
import asyncio
import os
import re

from remit.actors.journal.journal import Journal
from remit.actors.runs.handle import Run
from remit.actors.system import System
from remit.actors.tools.documents import read_text
from remit.cli import ids, one_run, targets
from remit.console.answers import for_a_person, os_user, parse_arguments
from remit.protocol.errors import AlreadyAnswered, DefinitionError
from remit.protocol.messages import run_in
from remit.target import Target

_FLAGS = {"approve=True": "--approve", "approve=False": "--deny", "text=": "--text", "arguments=": "--arguments"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_target(parser)
    parser.add_argument("id", metavar="ID", help="a question's id from `remit runs`, or its run's")
    verdict = parser.add_mutually_exclusive_group()
    verdict.add_argument("--approve", action="store_const", const=True, help="let the call run")
    verdict.add_argument("--deny", action="store_const", const=False, dest="approve", help="refuse it, or decline")
    parser.add_argument("--text", help="the answer to a question, the reason for --deny, or a lost call's result")
    parser.add_argument("--arguments", metavar="JSON", help="with --approve: all arguments to run it with, or @FILE")
    parser.add_argument("--by", metavar="NAME", type=targets.name, help="who answers; default: your user name")
    targets.add_model_option(parser)
    targets.add_deps_option(parser)
    targets.add_journal_option(parser)
    one_run.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    by, arguments = args.by or os_user(), None
    if (given := args.arguments) is not None:
        arguments = parse_arguments(read_text(os.path.expanduser(given[1:])) if given.startswith("@") else given)

    async def start(system: System, _: Target) -> Run:
        try:
            return await system.start_answer(args.id, approve=args.approve, text=args.text, by=by, arguments=arguments)
        except AlreadyAnswered as error:
            advice = f"`remit resume TARGET {run_in(args.id)}` gives the run's outcome."
            raise AlreadyAnswered(f"{error} {advice}") from error
        except DefinitionError as error:
            raise DefinitionError(re.sub("|".join(_FLAGS), lambda found: _FLAGS[found[0]], str(error))) from error

    run_id, colon, step = args.id.rpartition(":")
    args.id = f"{ids.find(args, run_id)}:{step}" if colon else _only_question(args, ids.find(args, args.id))
    return one_run.see_through(args, start)


def _only_question(args: argparse.Namespace, run_id: str) -> str:
    async def open_questions() -> list[str]:
        async with Journal(targets.existing_journal(args)) as journal:
            outcome = await journal.outcome(run_id)
        return [question.id for question in for_a_person(outcome)] if outcome else []

    if len(found := asyncio.run(open_questions())) != 1:
        raise DefinitionError(f"run {run_id} has {len(found)} open questions. `remit questions` lists their ids.")
    return found[0]
