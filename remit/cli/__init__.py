"""The `remit` command. Only the chosen command's module is imported, so that `--help` is quick."""

import argparse
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from remit.cli.status import BAD_USAGE, COMPLETED, INTERRUPTED, NOT_COMPLETED
from remit.protocol.addresses import without_passwords
from remit.protocol.errors import DefinitionError, NotFound, RemitError, suggest

# Each is the module `remit.cli.NAME`, with `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "demo": "watch a support desk of peers at work; needs no key",
    "new": "write a small working project, with a test that needs no key",
    "run": "give a topology one message and print its answer",
    "chat": "talk to a topology, or to a coding agent in this folder",
    "check": "find faults in a topology, and the open runs that it would refuse",
    "graph": "draw a topology as a Mermaid diagram",
    "runs": "list the runs in the journal, and their open questions",
    "questions": "list the open questions of all waiting runs",
    "usage": "add up model calls, tokens and cost",
    "show": "show a run's task tree, owners and cost, as text or a page",
    "ui": "inspect runs, answer questions and chat in a browser",
    "rerun": "play recorded runs against new prompts or another model, and compare",
    "resume": "go on with a run whose process stopped",
    "retry": "go on with a failed run from the step that failed",
    "answer": "answer a question that a run is waiting for",
    "signal": "send a signal to a run",
    "cancel": "cancel a waiting or unfinished run",
    "prune": "delete old finished runs",
    "delete": "delete runs or conversations by id",
    "forget": "erase all of a principal's runs and conversations",
    "serve": "offer a topology to other programs, as MCP tools or to an editor",
    "worker": "work for a cluster",
}
_SERVERS = ("serve", "worker")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes what it did not understand, which may be a URL that has lost its flag."""
        super().error(without_passwords(message))


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale has every character.
    try:
        if name in ("-h", "--help", "--version"):
            print(_version() if name == "--version" else _overview())
            return COMPLETED
        if name not in COMMANDS:
            raise DefinitionError(f"there is no command {name!r}. {suggest(name, COMMANDS)}")
        from remit.cli.cut_off import telling_what_is_cut_off

        command = import_module(f"remit.cli.{name}")
        parser = _Parser(f"remit {name}", description=command.__doc__)
        command.add_arguments(parser)
        with _logging_failures(name in _SERVERS), telling_what_is_cut_off():
            status: int = command.run(parser.parse_intermixed_args(rest))
        sys.stdout.flush()
        return status
    except RemitError as error:
        from remit.text import for_the_command_line, harmless

        print(f"remit: {harmless(for_the_command_line(without_passwords(str(error))))}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, DefinitionError | NotFound) else NOT_COMPLETED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python flushes once more at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return NOT_COMPLETED


@contextmanager
def _logging_failures(is_wanted: bool) -> Iterator[None]:
    """A command that is no server shows a run's failure itself, so the line in the log would say it twice."""
    import logging

    logger = logging.getLogger("remit.failures")
    was_disabled, logger.disabled = logger.disabled, not is_wanted
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _overview() -> str:
    rows = "\n".join(f"  {name:<9} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: remit COMMAND ...\n\nAgents and workflows as supervised actors.\n\ncommands:\n{rows}\n\n"
        "TARGET is file.py:name, module:name, a card, or a folder of cards.\n"
        "`remit COMMAND --help` lists a command's options; `remit --version` gives the version."
    )


def _version() -> str:
    from importlib.metadata import version

    return f"remit {version('remit')}"
