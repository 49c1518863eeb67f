"""Cards that a person wrote: they may name code, files, variables and the servers of a config file."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import create_model

from remit.actors.agent.agent import Agent
from remit.actors.core.hooks import Hook
from remit.actors.mcp.server import McpServer
from remit.actors.models import names
from remit.actors.models.base import Model
from remit.actors.tools.base import Tool, Toolset
from remit.actors.tools.documents import Document, DocumentError, read_document, read_text
from remit.actors.tools.function import tool
from remit.actors.tools.human import ask_human
from remit.actors.tools.skills import USUAL_PLACES, Skills
from remit.actors.tools.workspace import Files, Shell
from remit.card_format import dialects, wants
from remit.card_format.builder import Builder, Cards, Use
from remit.card_format.card import SUFFIXES, Card, Field, Sheet, card_files, is_card, read_all
from remit.card_format.history import read_history
from remit.card_format.hook_fields import FAST_AGENT_HOOKS
from remit.card_format.servers import NAMES, ConfigFile, ServerEntry, find_configs
from remit.card_format.values import CODE
from remit.cards.hook_contexts import context_types_importable, require_runnable
from remit.cards.hooks import as_hook
from remit.importing import import_source
from remit.protocol.errors import DefinitionError, suggest
from remit.protocol.framing import as_text
from remit.protocol.roles import Role
from remit.roles import load_role

Place = str | os.PathLike[str]


def load_cards(
    path: Place,
    *,
    model: str | Model | None = None,
    config: Place | None = None,
    agree: Callable[[str], bool] | None = None,
) -> Cards:
    """A folder of cards, or one card and those beside it that it names. This imports the code that they name.

    `model` replaces the models that cards name. Servers come from `config`, or else from the config file beside the
    cards. One in a file that is only in the current folder is used if `agree(question)` is true.
    """
    return _Loader(path, model, config, agree).load()


def preview_cards(path: Place, *, model: str | Model | None = None, config: Place | None = None) -> Cards:
    """The same cards to check or draw. No code is imported, so what they name of it is a stand-in that cannot run."""
    return _Preview(path, model, config, None).load()


class _Loader(Builder):
    def __init__(
        self, path: Place, model: str | Model | None, config: Place | None, agree: Callable[[str], bool] | None
    ) -> None:
        super().__init__()
        self._path, self._model, self._agree = _path(path), model, agree
        self._folder = self._path if self._path.is_dir() else self._path.parent
        self._configs = find_configs(self._folder, _path(config) if config else None, self.warnings)
        self._servers: dict[str, tuple[ServerEntry, McpServer]] = {}
        self._agreed: dict[str, bool] = {}
        self._hooks: dict[type, Hook] = {}
        self._renamed: list[tuple[ServerEntry, str]] = []
        # Each is slow to make, and the same for most cards.
        self._toolset: Callable[..., Any] = cache(lambda cls, *args, **options: cls(*args, **options))
        self._module: Callable[[str, Path], ModuleType] = cache(lambda source, at: import_source(source, source, at))

    def load(self) -> Cards:
        if isinstance(self._model, str) and not names.is_known(self._model):
            raise names.unknown_model(self._model)
        if self._path.is_dir():
            documents, unread = read_all(card_files(self._path))
            if not documents and not unread:
                raise DocumentError(self._path, None, "there are no cards here: YAML, or Markdown with front matter.")
        elif self._path.exists() and self._path.suffix.lower() not in SUFFIXES:
            raise DocumentError(self._path, None, f"a card's name ends in {', '.join(SUFFIXES)}.")
        else:
            documents, unread = [read_document(self._path)], []
            if not is_card(documents[0]):
                raise documents[0].error("this is no card. A card starts with its fields, between two lines of ---.")
        cards = self.build(documents, unread)
        if self._renamed and any(definition.role for definition in cards.definitions.values()):
            entry, name = self._renamed[0]
            raise entry.sheet.error(
                f"a card is named {name!r} too, so a role could mean either. Rename one.", *entry.field
            )
        return cards

    def find(self, name: str) -> Card | None:
        if name not in self.cards and not self._path.is_dir():
            documents, unread = self._neighbours
            for document in documents.get(name, ()):
                self.add(document)
            if name not in self.cards and unread:
                raise unread[0]
        return self.cards.get(name)

    def known(self) -> set[str]:
        return super().known() | (set() if self._path.is_dir() else set(self._neighbours[0]))

    @cached_property
    def _neighbours(self) -> tuple[dict[str, list[Document]], list[DocumentError]]:
        documents, unread = read_all(card_files(self._folder))
        by_name: dict[str, list[Document]] = {}
        for document in documents:
            by_name.setdefault(Card(document, []).name, []).append(document)
        return by_name, unread

    def code(self, card: Card, reference: str, field: Field, use: Use) -> Any:
        if not (match := CODE.fullmatch(reference)):
            raise card.error(f"write it as file.py:name or module:name, not {reference!r}.", *field)
        try:
            return self._imported(card, match[1], match[2], field, use)
        except DefinitionError as error:
            raise card.error(str(error), *field) from error

    def _imported(self, card: Card, source: str, name: str, field: Field, use: Use) -> Any:
        with context_types_importable() if _has_fast_agent_hooks(card) else nullcontext():
            defined = vars(self._module(source, card.path.parent))
        if name not in defined:
            raise DefinitionError(f"{source} has no {name!r}. {suggest(name, defined)}")
        if isinstance(found := defined[name], str):
            raise DefinitionError(f"{source}:{name} is text, not a {use}.")
        if use == "hook":
            return as_hook(found, f"{source}:{name}", self._hooks)
        if use == "fast-agent hook":
            require_runnable(found)
        return tool(found) if use == "tool" and callable(found) and not isinstance(found, Tool) else found

    def agent_class(self, card: Card, functions: Mapping[str, Any], arguments: dict[str, Any]) -> type:
        from remit.cards.lifecycle_hooks import agent_class_with
        from remit.cards.tool_hooks import ADAPTERS

        adapted = [ADAPTERS[event](card.name, event, fn) for event, fn in functions.items() if event in ADAPTERS]
        arguments["hooks"] = [*arguments.get("hooks", ()), *adapted]
        return Agent if len(adapted) == len(functions) else agent_class_with(functions)

    def role(self, card: Card, file: str, field: Field) -> Role:
        if not os.path.isfile(path := card.path.parent / file):
            raise card.error(f"expected a role's fields, or the name of its file. There is no {path}.", *field)
        return load_role(path)

    def history(self, card: Card, file: str, field: Field) -> list[dict[str, str]]:
        if not os.path.isfile(path := card.path.parent / _path(file)):
            raise card.error(f"there is no file {path}.", *field)
        return read_history(path, self.warnings)

    def tools(self, card: Card, wanted: wants.Wants) -> list[Any]:
        for word, place in wanted.others.items():
            card.warn(f"Remit has no tool {word!r}, so it is left out.{wants.nearest_tool(word)}", *place)
        return [
            *self._built_in(card, wanted),
            *(self.code(card, reference, place, "tool") for reference, place in wanted.code),
            *self._skills(card, wanted),
            *filter(None, (self._view(card, name, server) for name, server in wanted.servers.items())),
        ]

    def _built_in(self, card: Card, wanted: wants.Wants) -> list[Tool | Toolset]:
        asked, root = wanted.built_in.keys(), _path(wanted.cwd)
        toolsets: list[Toolset] = []
        if asked & {*wants.READERS, *wants.WRITERS, *wants.SHELL}:
            if self._main_config and self._main_config.fields.get("default_environment", "local") != "local":
                problem = "Remit's shell and files are on this machine, so a card that wants them is refused."
                raise self._main_config.error(problem, "default_environment")
            if not os.path.isdir(root):
                raise card.error(f"there is no folder {root}.", "cwd")
            toolsets += [self._toolset(Files, root, approval=wanted.approve_writes), self._toolset(Shell, root)]
        if asked & {*wants.SMART}:
            from remit.smart import Smart

            toolsets.append(self._toolset(Smart))
        chosen: list[Tool | Toolset] = [ask_human] if ask_human.name in asked else []
        for toolset in toolsets:
            some = [each for each in toolset.declared() if each.name in asked]
            chosen += [toolset] if len(some) == len(toolset.declared()) else some
        return chosen

    def _skills(self, card: Card, wanted: wants.Wants) -> list[Skills]:
        if wanted.usual_skills:
            return [self._toolset(Skills, shell=False)]
        paths = []
        for written, place in wanted.skills:
            folders = (card.path.parent, Path(), *(_path(usual) for usual in USUAL_PLACES))
            if found := next(filter(os.path.exists, (at / _path(written) for at in folders)), None):
                paths.append(found)
            else:
                card.warn(f"there is no skill or folder of skills {written!r}, so it is left out.", *place)
        return [self._toolset(Skills, *paths, shell=wanted.skills_may_run)] if paths else []

    def _view(self, card: Card, name: str, wanted: wants.Server) -> Toolset | None:
        if wanted.entry is not None:
            entry = ServerEntry(card, wanted.place, wanted.entry)
        elif config := next((config for config in self._configs if name in config.entries), None):
            entry = config.entries[name]
            if not config.named:
                self._require_consent(card, name, wanted.place, config)
        else:
            known = [known for config in self._configs for known in config.entries]
            advice = suggest(name, known) if known else f"List it in a {NAMES[0]} beside the cards, or pass --config."
            if wanted.required:
                raise card.error(f"there is no MCP server {name!r}. {advice}", *wanted.place)
            card.warn(f"there is no MCP server {name!r}, so its tools are left out. {advice}", *wanted.place)
            return None
        if name not in self._servers:
            # Servers and cards are all actors, with one set of names.
            if (actor := re.sub(r"[^a-zA-Z0-9_-]", "-", name)) in self.cards:
                self._renamed.append((entry, actor))
                entry.sheet.warn(f"a card has this name too, so its tools are named {actor}-mcp__TOOL.", *entry.field)
                actor += "-mcp"
            self._servers[name] = entry, entry.server(actor)
        first, server = self._servers[name]
        if first.written != entry.written:
            raise card.error(f"{first.sheet.path} has another server named {name!r}. Rename one.", *wanted.place)
        return server.filtered(**wanted.filters)

    def _require_consent(self, card: Card, name: str, field: Field, config: ConfigFile) -> None:
        if name not in self._agreed:
            written = as_text(config.entries[name].written)
            question = f"{config.path} is not beside the cards. Start its server {name}, {written}?"
            self._agreed[name] = self._agree is not None and self._agree(question)
        if not self._agreed[name]:
            raise card.error(_not_named(name, config), *field)

    @cached_property
    def _main_config(self) -> Sheet | None:
        return next((config.sheet for config in self._configs if not config.is_json), None)

    def settle(self, card: Card, arguments: dict[str, Any], takes: Iterable[str]) -> None:
        if "include_root" in arguments:
            arguments["include_root"] = card.path.parent / _path(arguments["include_root"])
        if "placeholders" in takes and "agentCard" in arguments.get("instruction", ""):
            own = {"agentCardPath": card.path.resolve(), "agentCardDir": card.path.resolve().parent}
            arguments["placeholders"] = own | arguments.get("placeholders", {})
        if "model" not in takes:
            return
        sheet: Sheet = card
        field = "model"
        if self._model is not None:
            arguments["model"] = self._model
        elif "model" not in arguments and (config := self._main_config) and "default_model" in config.fields:
            sheet, field = config, "default_model"
            arguments["model"], _ = dialects.model_and_effort(str(config.expanded(config.fields[field], field)))
        fallback = arguments.get("fallback") or ()
        chosen = [
            (sheet, field, arguments.get("model")),
            *((card, "fallback", m) for m in ([fallback] if isinstance(fallback, str) else fallback)),
        ]
        for sheet, field, model in chosen:
            if isinstance(model, str) and not names.is_known(model):
                sheet.warn(f"{names.unknown_model(model)} Change it, or run with --model.", field)


class _Preview(_Loader):
    _names_code = False

    def load(self) -> Cards:
        cards = super().load()
        return replace(cards, has_stand_ins=self._names_code)

    def settle(self, card: Card, arguments: dict[str, Any], takes: Iterable[str]) -> None:
        super().settle(card, arguments, takes)
        if self._names_code and "allow_effects" in takes:
            arguments["allow_effects"] = True  # Only the code can say whether it has any.

    def _imported(self, card: Card, source: str, name: str, field: Field, use: Use) -> Any:
        self._names_code = True
        if source.endswith(".py"):
            words = set(re.findall(r"\w+", read_text(card.path.parent / source)))
            if name not in words:
                raise DefinitionError(f"{source} has no {name!r}. {suggest(name, sorted(words))}")

        def stand_in(*_: Any) -> Any:
            raise DefinitionError(f"{source}:{name} was not imported. To run cards, use load_cards.")

        if use == "tool":
            return Toolset()  # It declares no tools, so a check assumes nothing about them.
        if use == "hook":
            return _StandInHook(stand_in)
        return create_model(name) if use == "type" else stand_in

    def _require_consent(self, card: Card, name: str, field: Field, config: ConfigFile) -> None:
        config.sheet.warn(_not_named(name, config), *config.entries[name].field)


class _StandInHook(Hook):
    """A previewed card that is run all the same must not run unguarded."""

    def __init__(self, refuse: Callable[[], Any]) -> None:
        self._refuse = refuse

    def before_contract(self, ctx: Any, contract: Any) -> Any:
        return self._refuse()


def _has_fast_agent_hooks(card: Card) -> bool:
    return any(key in card.document.fields for key in FAST_AGENT_HOOKS)


def _path(written: Place) -> Path:
    return Path(os.path.expanduser(written))


def _not_named(name: str, config: ConfigFile) -> str:
    advice = f"Agree to it at a terminal, or pass --config {config.path}."
    return f"the server {name!r} is in a file that is not beside the cards, so it does not start unasked. {advice}"
