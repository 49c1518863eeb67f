"""From TARGET and the options that commands share to definitions, a journal and a `System`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remit.actors.cluster.settings import Cluster
from remit.actors.core.definition import Definition
from remit.actors.core.wiring import collect
from remit.actors.journal.opening import store_for
from remit.actors.journal.store import Store
from remit.actors.models import names
from remit.actors.runs.submissions import RunOptions
from remit.actors.system import System
from remit.cli import folders
from remit.importing import import_source, imported
from remit.protocol.addresses import is_address
from remit.protocol.errors import DefinitionError, NotFound, suggest
from remit.protocol.options import can_take
from remit.target import Target
from remit.text import harmless

if TYPE_CHECKING:
    from remit.cards import Cards

_NAMESPACE = "remit"


def add_target(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    meaning = "file.py:name, module:name, a card, or a folder of cards"
    parser.add_argument("target", metavar="TARGET", nargs="?" if optional else None, help=meaning)
    parser.add_argument(
        "--config", metavar="FILE", help="for cards: the fast-agent.yaml or .mcp.json with their servers"
    )


def add_system_options(parser: argparse.ArgumentParser) -> None:
    """--model, --deps, --to, --journal and --no-journal."""
    add_model_option(parser)
    add_deps_option(parser)
    parser.add_argument("--to", metavar="NAME", help="the actor to start with")
    add_journal_option(parser, optional=True)


def add_model_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--model", help="the model for every agent: sonnet, opus, haiku, a model's id or openai:NAME")


def add_deps_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--deps", metavar="FILE.py:NAME", help="a function that makes a run's deps from its principal")


def name(text: str) -> str:
    """For a principal or a person. An empty one is most often a shell variable that was not set."""
    if not text.strip() or re.search("[\ud800-\udfff]", text):
        raise argparse.ArgumentTypeError("expected a name, in UTF-8 and not empty")
    return text


def add_journal_option(parser: argparse.ArgumentParser, *, optional: bool = False, has_default: bool = True) -> None:
    group = parser.add_mutually_exclusive_group()
    default = "; default: $REMIT_JOURNAL, or the current folder's own" if has_default else ""
    group.add_argument("--journal", metavar="FILE|URL", help=f"a file, or a postgresql:// URL{default}")
    if optional:
        group.add_argument("--no-journal", action="store_true", help="keep nothing on disk")
    default = "; default: $REMIT_CLUSTER" if has_default else ""
    group.add_argument("--cluster", metavar="URL", help=f"a cluster's servers{default}")
    parser.add_argument("--namespace", default=_NAMESPACE, metavar="NAME", help="the application's name in the cluster")
    parser.add_argument("--nats", action="append", metavar="OPTION=TEXT", help="such as user_credentials=FILE")


def cluster_of(args: argparse.Namespace, **settings: Any) -> Cluster | None:
    """The cluster that the options name, or the environment if they name no journal."""
    local = getattr(args, "journal", None) or getattr(args, "no_journal", False)
    if local or not (url := getattr(args, "cluster", None) or os.environ.get("REMIT_CLUSTER")):
        return None
    cluster = Cluster(url, namespace=args.namespace, **settings)
    if args.nats:
        from remit.cli.nats_options import client_options

        cluster.client = client_options(args.nats)
    return cluster


def journal_of(args: argparse.Namespace) -> Path | str | None:
    """The journal's file or URL, or `None` with --no-journal."""
    if (getattr(args, "namespace", _NAMESPACE) != _NAMESPACE or getattr(args, "nats", None)) and not cluster_of(args):
        raise DefinitionError(
            "--namespace and --nats go with --cluster URL, and would be ignored here. "
            "For a journal in PostgreSQL, put ?schema=NAME in its URL."
        )
    if getattr(args, "no_journal", False):
        return None
    if given := args.journal or os.environ.get("REMIT_JOURNAL"):
        return str(given) if is_address(given) else Path(given).expanduser()
    return folders.own_journal()


def uses_default_journal(args: argparse.Namespace) -> bool:
    named = args.journal or os.environ.get("REMIT_JOURNAL") or getattr(args, "no_journal", False)
    return not (named or cluster_of(args))


def journals_to_erase_from(args: argparse.Namespace) -> list[Path | Store]:
    """The shared journal may hold this folder's earlier runs, so an erasure reaches it too."""
    if uses_default_journal(args) and (shared := folders.shared_journal()):
        return [place for place in (folders.own_journal(), shared) if place.exists()]
    return [existing_journal(args)]


def existing_journal(args: argparse.Namespace) -> Path | Store:
    """For commands that look into a journal, and so must not make one."""
    if cluster := cluster_of(args):
        return cluster.store(create=False)
    if isinstance(place := journal_of(args), str):
        return store_for(place, create=False)
    if place is None or not place.exists():
        if uses_default_journal(args):
            raise NotFound("nothing has been run in this folder. Name another journal with --journal FILE.")
        raise NotFound(f"there is no journal at {place}. Name one with --journal FILE.")
    return place


def wants_journal(args: argparse.Namespace, target: Target) -> bool:
    """A config file can turn off the default journal, but not one that the command names."""
    return target.keeps_history or bool(getattr(args, "journal", None))


def build_system(args: argparse.Namespace, target: Target | None = None, **options: Any) -> System:
    """A system, not yet started, of `target` or else `args.target`. `options` go to `System`."""
    model = getattr(args, "model", None)
    target = target or load(args.target, model=model, config=args.config)
    first = target.default or target.roots[0]
    cluster = options.pop("cluster", None) or cluster_of(args)
    given: dict[str, Any] = {"cluster": cluster} if cluster else {"journal": journal_of(args)}
    if not (cluster or wants_journal(args, target)):
        given = {"journal": None}
    given |= {"model": model} if model else {}
    given |= {"deps": load_deps(args.deps)} if getattr(args, "deps", None) is not None else {}
    return System(first, *(root for root in target.roots if root is not first), **given | options)


def run_options(args: argparse.Namespace, target: Target) -> RunOptions:
    """What --to and --model mean for each run."""
    return {"to": target.entry(args.to), "model": args.model}


def load(target: str, *, model: str | None = None, config: str | None = None) -> Target:
    """The definitions that TARGET names. `model` replaces the models that cards name; `config` lists their servers."""
    if is_cards(target):
        return _load_cards(target, model, config)
    source, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    module = import_source(source, target)
    found = {key: value for key, value in vars(module).items() if isinstance(value, Definition)}
    if not name:
        held = {member for definition in found.values() for member in definition.members()}
        if not (roots := tuple(dict.fromkeys(each for each in found.values() if each not in held))):
            raise DefinitionError(f"{source} has no Agent, Worker or Workflow at its top level.")
        return Target(roots, roots[0] if len(roots) == 1 else None)
    if name in found:
        return Target((found[name],), found[name])
    if name in vars(module):
        kind = type(getattr(module, name)).__name__
        raise DefinitionError(f"{target} is a {kind}, not an Agent, Worker or Workflow. {suggest(name, found)}")
    raise DefinitionError(f"{source} has no actor named {name!r}. {suggest(name, found)}")


def load_deps(target: str) -> Any:
    """The function that --deps names. Its file may be the target's, whose classes must not be made a second time."""
    source, _, name = target.rpartition(":")
    if not source or not callable(found := getattr(imported(source) or import_source(source, target), name, None)):
        raise DefinitionError(f"{target} is not a function. Write it as file.py:name or module:name.")
    if not can_take(found, 1):
        raise DefinitionError(f"{target} must take one argument, the run's principal.")
    return found


def is_cards(target: str) -> bool:
    return os.path.exists(target) and not target.endswith(".py")


def preview(args: argparse.Namespace) -> Cards:
    """The target to look at and not to run: no code that a card names is imported."""
    from remit.cards import Cards, preview_cards

    if is_cards(args.target):
        cards = preview_cards(args.target, model=getattr(args, "model", None), config=args.config)
    else:
        target = load(args.target)
        chosen = [(name, getattr(actor, "model", None)) for name, actor in collect(target.roots).items()]
        unknown = [(name, model) for name, model in chosen if isinstance(model, str) and not names.is_known(model)]
        cards = Cards({}, target.roots, target.default, tuple(f"{n}: {names.unknown_model(m)}" for n, m in unknown))
    if args.to is None:
        return cards
    entry = Target(cards.roots, None).entry(args.to)
    return replace(cards, roots=(entry,), default=entry)


def _load_cards(path: str, model: str | None, config: str | None) -> Target:
    from remit.cards import load_cards

    cards = load_cards(path, model=model, config=config, agree=_agree)
    warn(cards.warnings)
    return Target(cards.roots, cards.default, cards.keeps_history)


def warn(warnings: tuple[str, ...]) -> None:
    for warning in warnings:
        print(f"warning: {harmless(warning)}", file=sys.stderr)


def _agree(question: str) -> bool:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"{harmless(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
