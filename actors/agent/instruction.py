"""Instruction templates. One is rendered once a conversation, since thinking is bound to the system prompt."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from remit.actors.journal.records import VALUE, ValueKept
from remit.protocol.errors import DefinitionError
from remit.protocol.framing import inert

if TYPE_CHECKING:
    from remit.actors.agent.transcript import Transcript
    from remit.actors.core.context import Context
    from remit.actors.core.definition import Definition
    from remit.actors.models.base import Model
    from remit.actors.tools.base import Toolset

_PLACEHOLDER = re.compile(r"\{\{ *+(\w++)(?::([^{}\n]++))? *+\}\}")
_INCLUDES = ("file", "file_silent")
_REFUSED = {"url": "Save the text in a file and use {{file:...}}.", "internal": "Write the text out."}
_EMPTY = ("agentSkills", "serverInstructions", "agentInternalResources", "modelReferences", "model_specific")


class Template:
    def __init__(
        self, owner: Definition, text: str, root: str | os.PathLike[str] | None, values: Mapping[str, object]
    ) -> None:
        self._owner, self._text = owner, text
        self._values = {name: str(value) for name, value in values.items()}
        self._found: list[tuple[str, str]] = _PLACEHOLDER.findall(text)
        self.has_placeholders = bool(self._found)
        self._root = Path(root or ".").expanduser().resolve() if self._found else Path()
        self._digest = zlib.crc32(repr([text, sorted(self._values.items())]).encode())
        for name, argument in self._found:
            if argument and name in _REFUSED:
                raise owner.fault(f"{{{{{name}:...}}}} is not supported in an instruction. {_REFUSED[name]}")
            if argument and name in _INCLUDES:
                self._locate(argument)

    async def text_for(
        self, ctx: Context, transcript: Transcript, model: Model, toolsets: Sequence[Toolset], active: list[bool]
    ) -> str:
        """`active` says which toolsets offer tools. When one comes or goes the transcript starts anew in any case."""
        task, kept = ctx.task, transcript.facts.get("instruction")
        step = task.run.log.step(VALUE, f"{task.path}.i{self._digest:x}", task.actor_name)
        if (recorded := step.last(ValueKept)) is not None:
            rendered = recorded.value
        elif kept is not None and kept[:2] == [self._digest, active]:
            return str(kept[2])
        else:
            rendered = [self._digest, active, await self._render(ctx, model, toolsets)]
            if rendered[2] != self._text:
                step.write(ValueKept, rendered)
        transcript.note({"facts": {"instruction": rendered}})
        return str(rendered[2])

    async def _render(self, ctx: Context, model: Model, toolsets: Sequence[Toolset]) -> str:
        sections: dict[str, str] = {}
        for toolset in toolsets:
            for name, text in (await toolset.instructions(ctx)).items():
                sections[name] = f"{sections.get(name, '')}\n\n{text}".strip()
        values = self._built_in(ctx, model) | self._values | sections if self._found else {}
        includes = {found for found in self._found if found[1] and found[0] in _INCLUDES}
        files = {found: await ctx.call(self._include, *found) for found in sorted(includes)}

        def fill(match: re.Match[str]) -> str:
            return files.get((match[1], match[2]), match[0]) if match[2] else values.get(match[1], match[0])

        unplaced = [text for name, text in sections.items() if (name, "") not in self._found]
        # In one pass, so that what is inserted is never expanded.
        return "\n\n".join(filter(None, [_PLACEHOLDER.sub(fill, self._text), *unplaced]))

    def _built_in(self, ctx: Context, model: Model) -> dict[str, str]:
        import platform

        from remit.actors.mcp.server import McpServer

        today, seat = date.today(), ctx.task.seat
        host = f"{platform.system()} {platform.release()} ({platform.machine()})"
        agents = {each.name: each.description for each in self._owner.members() if not isinstance(each, McpServer)}
        agents |= seat.targets if seat else {}
        listed = (f"- {name}: {' '.join(about.split())}".removesuffix(": ") for name, about in agents.items())
        return dict.fromkeys(_EMPTY, "") | {
            "currentDate": f"{today.day} {today:%B %Y}",
            "hostPlatform": host,
            "pythonVer": platform.python_version(),
            "workspaceRoot": os.getcwd(),
            "env": f"Environment:\n- Workspace root: {os.getcwd()}\n- Host platform: {host}",
            "agentName": self._owner.name,
            "agentType": "agent",
            "agentCardPath": "(none)",
            "agentCardDir": "(none)",
            "modelName": model.name,
            "modelProvider": getattr(model, "sdk", "custom"),
            "agents": inert("\n".join(listed)),
        }

    def _locate(self, name: str) -> Path:
        if not (path := Path(os.path.realpath(self._root / name.strip()))).is_relative_to(self._root):
            raise self._owner.fault(f"its instruction includes {name!r}, which is outside include_root, {self._root}.")
        return path

    def _include(self, kind: str, name: str) -> str:
        from remit.actors.tools.documents import read_text

        path = self._locate(name)
        try:
            return "" if kind == "file_silent" and not path.exists() else inert(read_text(path))
        except DefinitionError as error:
            raise self._owner.fault(f"its instruction includes {error}") from error
