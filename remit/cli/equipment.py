"""For `remit check`: the model, address, tools and servers that each agent will have. No secret is shown."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from remit.actors.agent.agent import Agent
from remit.actors.core.definition import Definition
from remit.actors.mcp.toolset import EVERY, McpTools
from remit.actors.models.base import Model
from remit.actors.models.names import is_known
from remit.actors.models.pool import ModelPool
from remit.actors.tools.base import Tool
from remit.actors.tools.skills import Skills
from remit.actors.tools.workspace import Shell
from remit.checks import own_grants
from remit.diagram import pathways_of
from remit.protocol.content import TRANSFER
from remit.protocol.roles import Grant
from remit.text import one_line

HIDDEN = "***"
_SECRET_NAME = r"[\w.-]*(?:key|token|secret|pass|pwd|auth|cred|bearer|cookie|header|dsn)[\w.-]*"
_SECRET_FLAG = re.compile(rf"-+{_SECRET_NAME}|-H|-p|--pat|bearer", re.IGNORECASE)
_ASSIGNED = re.compile(rf"""((?i:{_SECRET_NAME})["']?\s*[=:]\s*|(?i:-{_SECRET_NAME}|bearer)\s+|\b[A-Z][A-Z\d_]+=).+""")
_TOKEN = re.compile(r"(?<![\w+=-])(?=[\w+=-]*\d)(?=[\w+=-]*[A-Za-z])[\w+=-]{20,}")
_URL = re.compile(r"(://)([^/\s]*@)?([^\s?#]*)([?#]\S*)?")
_WIDTH = 2_000


def lines(roots: Sequence[Definition], model: str | None) -> Iterator[str]:
    """`model` is what --model names."""
    pool, reached = ModelPool(), own_grants(roots)
    handoffs = [(way.source, way.target) for each in reached for way in pathways_of(each) if way.kind == "handoff"]
    for actor, grants in reached.items():
        if isinstance(actor, Agent):
            yield f"{actor.name}:"
            transfers = [*dict.fromkeys(TRANSFER + target for source, target in handoffs if source == actor.name)]
            for label, text in (*_models(actor, model, pool), *_tools(actor, grants, transfers)):
                yield f"  {label}: {one_line(text, _WIDTH)}"


def _models(agent: Agent, chosen: str | None, pool: ModelPool) -> Iterator[tuple[str, str]]:
    def described(spec: str | Model) -> str:
        if isinstance(spec, str) and not is_known(spec):
            return f"{spec}, which is unknown"
        model = pool.resolve(spec, agent.model)
        address = getattr(model, "address", None)
        return f"{model.name} at {_without_secrets(address)}" if address else model.name

    # A card's own model is the chosen one already, in whatever way the config file reaches it.
    own = agent.model if getattr(agent.model, "sibling", None) else chosen or agent.model
    yield "model", described(own) if own else f"{described('sonnet')}, unless the system is given another"
    for spec in agent.fallback or ():
        yield "fallback", described(spec)


def _tools(agent: Agent, grants: Sequence[Grant], transfers: Sequence[str]) -> Iterator[tuple[str, str]]:
    tools = agent.declared_tools()
    skills = [each for each in agent.toolsets if isinstance(each, Skills)]
    if not any(isinstance(each, Shell) for each in agent.toolsets):
        tools += [tool for each in skills for tool in each.offered if tool not in tools]
    allowed = [tool for tool in tools if any(grant.allows(tool.name, tool.reads, tool.writes) for grant in grants)]
    unlisted = sum(not (each.declared() or isinstance(each, McpTools | Skills)) for each in agent.toolsets)
    names = [*map(_marked, allowed), *transfers, *[f"{unlisted} more from code"] * bool(unlisted)]
    yield "tools", ", ".join(names) or "none"
    for each in skills:
        yield "skills", ", ".join(each.skills) or "none"
    for view in agent.toolsets:
        if isinstance(view, McpTools):
            yield from _server(view, grants)


def _marked(tool: Tool) -> str:
    return tool.name + (" (may ask)" if callable(tool.approval) else " (asks)" if tool.approval else "")


def _server(view: McpTools, grants: Sequence[Grant]) -> Iterator[tuple[str, str]]:
    server = view.server
    reached = _without_secrets(server.url) if server.url else _command([str(server.command), *server.args])
    given = [*server.env, *(() if callable(server.headers) else server.headers)]
    yield f"server {server.name}", reached + (f" (with {', '.join(given)})" if given else "")
    limits = [_in_words(globs) for globs in (server.tool_globs, view.tool_globs) if globs != EVERY]
    bound = "" if all(grant.allows(f"{server.name}__?", (server.name,)) for grant in grants) else ", if its role allows"
    yield "  its tools", (", and of those ".join(limits) or "all") + bound
    yield "  approval for", _in_words(server.approval)


def _in_words(globs: Sequence[str]) -> str:
    chosen = [glob for glob in globs if not glob.startswith("!")]
    exceptions = ", ".join(glob[1:] for glob in globs if glob.startswith("!"))
    return ("all" if "*" in chosen else ", ".join(chosen) or "none") + (f" but {exceptions}" if exceptions else "")


def _command(words: list[str]) -> str:
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        if _SECRET_FLAG.fullmatch(before) and not word.startswith("--"):
            word = HIDDEN
        if not os.path.exists(word):
            word = _ASSIGNED.sub(rf"\1{HIDDEN}", _without_secrets(word[:_WIDTH]))
        shown.append(shlex.quote(word) if " " in word or not word else word)
    return " ".join(shown)


def _without_secrets(text: str) -> str:
    text = _URL.sub(lambda url: f"://{f'{HIDDEN}@' * bool(url[2])}{url[3]}{f'?{HIDDEN}' * bool(url[4])}", text)
    # What came from the environment is shown by its variable's name, unless it is a path or an address.
    for name, value in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
        is_secret = re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)
        if len(value) >= (4 if is_secret else 8) and not value.startswith(("/", "http://", "https://")):
            text = text.replace(value, f"${name}")
    return _TOKEN.sub(lambda found: found[0] if _is_words(found[0]) else HIDDEN, text)


def _is_words(text: str) -> bool:
    """As in `mcp-server-sqlite3-tools`, which is long and has a digit but is no token."""
    return all(re.fullmatch(r"[a-z]{0,14}\d{0,4}", part) for part in re.split("[-_=]", text))
