"""Tools that stay out of the prompt until the model has searched for them."""

from __future__ import annotations

import asyncio
import re
import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from remit.actors.agent.offer import LOADED, SEARCH, SearchWanted
from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.models.base import FOUND
from remit.actors.tools.base import Tool, ToolError, Toolset
from remit.protocol.content import Block, text_of
from remit.protocol.framing import as_json
from remit.protocol.options import PositiveCount, checked_except
from remit.protocol.roles import matches

MOST_LOADED = 50
_TOPICS, _QUERY_WORDS, _SUMMARY_CHARS = 60, 50, 200
_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "A few words for what the tool does, or tools' names."}},
    "required": ["query"],
}


class ToolSearch(Toolset):
    """In an agent's `tools`, it leaves the others out of the prompt and gives the model a tool that finds them.

    Tools whose names match a glob in `keep` are always shown. A search loads at most `results` tools.
    """

    @checked_except()
    def __init__(self, *, keep: Sequence[str] = (), results: PositiveCount = 5) -> None:
        limit = min(results, MOST_LOADED)
        self._wanted = (_Wanted(name=SEARCH, description="", parameters={}, run=_none, keep=tuple(keep), limit=limit),)

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        return self._wanted


@dataclass(frozen=True, eq=False, kw_only=True)
class _Wanted(SearchWanted):
    keep: tuple[str, ...]
    limit: int

    def catalogue_of(self, tools: Mapping[str, Tool]) -> _Catalogue | None:
        specs = {name: tool.spec for name, tool in tools.items() if not (tool.native or matches(name, self.keep))}
        return _Catalogue(specs, self.limit) if specs else None


class _Catalogue:
    def __init__(self, specs: dict[str, Block], limit: int) -> None:
        self.specs, self._limit = specs, limit
        words = Counter(word for name in specs for word in _words(name) if not word.isdigit())
        description = (
            f"Find and load tools. You have {len(specs)} more than you can see, so search before you decide that "
            f"something cannot be done. Words in their names: {', '.join(w for w, _ in words.most_common(_TOPICS))}."
        )
        self.tool = Tool(
            name=SEARCH, description=description, parameters=_PARAMETERS, run=self._search, idempotent=True, writes=()
        )

    async def _search(self, ctx: Context, arguments: dict[str, Any]) -> str:
        query = arguments.get("query")
        if not (isinstance(query, str) and _words(query)):
            raise ToolError("query must be a few words.")
        named = [word for word in re.findall(r"[\w-]+", query) if word in self.specs]
        found = list(dict.fromkeys([*named, *await asyncio.to_thread(self._ranked, query)]))[: self._limit]
        lines = [f"- {name}: {' '.join(self.specs[name]['description'].split())[:_SUMMARY_CHARS]}" for name in found]
        return "\n".join(["You can now call these:", *lines]) if found else "No tool matches. Try other words."

    def _ranked(self, query: str) -> list[str]:
        """By BM25 over word stems. A word of the name counts for more than one of the description or a parameter."""
        rows = [
            (name, " ".join(_words(name)), spec["description"], _parameters_in(spec))
            for name, spec in self.specs.items()
        ]
        any_word = " OR ".join(f'"{word}"' for word in _words(query)[:_QUERY_WORDS])
        with closing(sqlite3.connect(":memory:")) as index:
            index.execute("CREATE VIRTUAL TABLE tools USING fts5(id UNINDEXED, name, text, takes, tokenize=porter)")
            index.executemany("INSERT INTO tools VALUES (?, ?, ?, ?)", rows)
            best = "SELECT id FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 0, 4, 2, 1), rowid LIMIT ?"
            return [name for (name,) in index.execute(best, (any_word, self._limit))]

    def load(self, transcript: Transcript, calls: Sequence[Block], results: Sequence[Block]) -> bool:
        """Note what these calls found, and say whether they found anything. It is read from the recorded results."""
        found: list[str] = []
        for call, result in zip(calls, results, strict=False):
            if call["name"] == SEARCH and not result.get("is_error"):
                listed = re.findall(r"(?m)^- ([\w-]+):", text_of(result["content"]))
                if names := [name for name in listed if name in self.specs]:
                    result[FOUND] = names
                    found += names
        if found:
            earlier = [name for name in transcript.facts.get(LOADED, ()) if name not in found]
            transcript.note({"facts": {LOADED: [*earlier, *dict.fromkeys(found)][-MOST_LOADED:]}})
            if transcript.tokens:  # The model has not counted their definitions yet.
                transcript.tokens += len(as_json([self.specs[name] for name in found]))
        return bool(found)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _parameters_in(spec: Block) -> str:
    fields = spec["input_schema"].get("properties", {})
    described = (field.get("description", "") for field in fields.values() if isinstance(field, dict))
    return " ".join([*_words(" ".join(fields)), *map(str, described)])


async def _none(ctx: Context, arguments: Any) -> None:
    raise ToolError("There are no tools to search.")
