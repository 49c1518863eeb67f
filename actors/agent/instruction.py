"""Instructions. The system prompt is rendered once a conversation, since thinking and the cache are bound to it.

What a function or a toolset gives is worked out for each contract. A change is told in a turn of its own.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from remit.actors.core.context import Context
from remit.actors.core.scope import numbered_apart
from remit.actors.journal.records import VALUE, ValueKept
from remit.actors.tools.base import Toolset
from remit.protocol.errors import DefinitionError, NoJsonForm
from remit.protocol.framing import as_text, inert

if TYPE_CHECKING:
    from remit.actors.agent.transcript import Transcript
    from remit.actors.core.definition import Definition
    from remit.actors.models.base import Model

Instruction = str | Annotated[Callable[[Context[Any]], str | Awaitable[str]], "A function is called with the context."]
Parts = dict[str, str]
"""What may change from turn to turn: the function's text, and the toolsets' by placeholder name."""
_OWN = "(own)"
_TOLD = "instruction told"
_PLACEHOLDER = r"\{\{ *+(\w++)(?::([^{}\n]++))? *+\}\}"
_INCLUDES = ("file", "file_silent")
_REFUSED = {"url": "Save the text in a file and use {{file:...}}.", "internal": "Write the text out."}
_EMPTY = ("agentSkills", "serverInstructions", "agentInternalResources", "modelReferences", "model_specific")


class Template:
    def __init__(
        self, owner: Definition, given: Instruction, root: str | os.PathLike[str] | None, values: Mapping[str, object]
    ) -> None:
        text = given if isinstance(given, str) else ""
        self._fn = None if isinstance(given, str) else given
        self._owner, self._text = owner, text
        self._values = {name: _as_words(owner, name, value) for name, value in values.items()}
        self._found: list[tuple[str, str]] = re.findall(_PLACEHOLDER, text) if "{{" in text else []
        self.varies = bool(self._found) or self._fn is not None
        self._root = Path(root or ".").expanduser().resolve() if self._found else Path()
        self._digest = zlib.crc32(repr([text if self._fn is None else None, sorted(self._values.items())]).encode())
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
            await self._tell_changes(ctx, transcript, toolsets, kept)
            return str(kept[2])
        elif self._fn is not None and (task.ended_before or task.replay_only):
            return ""  # It was recorded before there was a function, and makes no more calls.
        else:
            parts = await self._parts(ctx, toolsets)
            rendered = [self._digest, active, await self._render(ctx, model, parts), parts]
            if self._fn is not None or rendered[2] != self._text:
                step.write(ValueKept, rendered)
        forget_rendering(transcript)
        transcript.note({"facts": {"instruction": rendered}})
        return str(rendered[2])

    async def _parts(self, ctx: Context, toolsets: Sequence[Toolset]) -> Parts:
        parts: Parts = {}
        asked = [toolset for toolset in toolsets if type(toolset).instructions is not Toolset.instructions]
        if self._fn is None and not asked:
            return parts
        with numbered_apart(f"{ctx.task.path}.i"):
            if self._fn is not None:
                if not isinstance(own := await ctx.call(self._fn, ctx), str):
                    raise self._owner.fault(f"its instruction function must return a text, not {own!r:.80}.")
                parts[_OWN] = inert(own)
            for toolset in asked:
                for name, text in (await toolset.instructions(ctx)).items():
                    parts[name] = f"{parts.get(name, '')}\n\n{text}".strip()
        return {name: text for name, text in parts.items() if text}

    async def _tell_changes(
        self, ctx: Context, transcript: Transcript, toolsets: Sequence[Toolset], rendered: list[Any]
    ) -> None:
        task, log = ctx.task, ctx.task.run.log
        step = log.step(VALUE, f"{task.path}.i~", task.actor_name)
        if (recorded := step.last(ValueKept)) is not None:
            parts: Parts = recorded.value
        elif task.replay_only or log.has_steps_under(task.path):
            return  # Nothing had changed when the model was first called.
        else:
            parts = await self._parts(ctx, toolsets)
        # An older journal has only the whole text.
        first = rendered[3] if len(rendered) > 3 else {n: text for n, text in parts.items() if text in rendered[2]}
        told = transcript.facts.get(_TOLD)
        if parts != (first if told is None else told):
            step.once(ValueKept, parts)
            transcript.drop_paused_calls()
            transcript.note({"facts": {_TOLD: parts}})
            transcript.note({"instruction": _changes(first, parts)})

    async def _render(self, ctx: Context, model: Model, sections: Parts) -> str:
        values = await self._built_in(ctx, model) | self._values | sections if self._found else {}
        includes = {found for found in self._found if found[1] and found[0] in _INCLUDES}
        files = {found: await ctx.call(self._include, *found) for found in sorted(includes)}

        def fill(match: re.Match[str]) -> str:
            return files.get((match[1], match[2]), match[0]) if match[2] else values.get(match[1], match[0])

        unplaced = [text for name, text in sections.items() if (name, "") not in self._found]
        # In one pass, so that what is inserted is never expanded.
        return "\n\n".join(filter(None, [re.sub(_PLACEHOLDER, fill, self._text), *unplaced]))

    async def _built_in(self, ctx: Context, model: Model) -> dict[str, str]:
        import platform

        from remit.actors.mcp.server import McpServer

        today, seat = date.today(), ctx.task.seat
        host = f"{platform.system()} {platform.release()} ({platform.machine()})"
        members = [each for each in self._owner.members() if not isinstance(each, McpServer)]
        agents = {each.name: await each.describe(ctx) for each in members}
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


def _as_words(owner: Definition, name: str, value: object) -> str:
    """A placeholder's value as JSON, but with no quotes round a date or the like."""
    from remit.protocol.plain import plain

    try:
        return as_text(plain(value))
    except NoJsonForm as error:
        raise owner.fault(f"in its placeholder {name!r}, {error}") from error


def forget_rendering(transcript: Transcript) -> None:
    """Call when the system prompt is made anew. What the model was told of changes to the last one no longer holds."""
    if transcript.update is not None:
        transcript.note({"facts": {"instruction": None, _TOLD: None}})
        transcript.note({"instruction": None})


def _changes(first: Parts, now: Parts) -> str:
    """All that differs from the system prompt, so that the newest of these is enough."""
    said = ["From the operator, not the user. This takes the place of any earlier message like it."]
    if changed := [text for name, text in now.items() if first.get(name) != text]:
        said += ["Your instructions have changed. Where the system prompt says otherwise, follow this:", *changed]
    if gone := [text for name, text in first.items() if name not in now]:
        said += ["This part of the system prompt no longer applies:", *gone]
    return "\n\n".join(said if changed or gone else [*said, "The system prompt applies again, as it is written."])
