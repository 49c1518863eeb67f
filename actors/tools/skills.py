"""Agent Skills: folders with a `SKILL.md`. Names and descriptions go in the prompt; the rest is read on demand."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from remit.actors.core.context import Context
from remit.actors.tools.base import Tool, ToolError, Toolset
from remit.actors.tools.documents import Document, DocumentError, read_document
from remit.actors.tools.function import tool
from remit.actors.tools.workspace import LocalWorkspace, Shell, text
from remit.actors.tools.workspace.files import Count, attachment
from remit.actors.tools.workspace.local import told_to_model
from remit.protocol.content import ToolResult
from remit.protocol.errors import DefinitionError, suggest

USUAL_PLACES = (".agents/skills", ".claude/skills", ".fast-agent/skills", "~/.agents/skills")
MAX_DESCRIPTION = 1024

_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts", ".rb")
_PREAMBLE = (
    "Skills are instructions for particular tasks. When a task fits a description below, first read that skill's "
    "location with read_skill, then follow it. Paths in a skill are relative to its folder."
)

logger = logging.getLogger("remit.skills")


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    path: Path
    has_scripts: bool


class Skills(Toolset):
    """The skills in these paths: each a skill's folder, its `SKILL.md`, or a folder of skills.

    With no path, `USUAL_PLACES` are searched. Of two skills with one name, the first wins. A skill that cannot be used
    is left out, with a logged warning that is also kept in `problems`. If a skill has scripts, the agent also gets a
    `Shell` in the current folder, under approval, unless `shell=False`.
    """

    def __init__(self, *paths: str | os.PathLike[str], shell: bool = True) -> None:
        self.skills: dict[str, Skill] = {}
        self.problems: list[str] = []
        places = [Path(path).expanduser() for path in paths or USUAL_PLACES]
        if paths and (missing := [place for place in places if not place.exists()]):
            raise DefinitionError(f"There are no skills at {missing[0]}: it does not exist. Check the path.")
        for file in dict.fromkeys(file for place in places if place.exists() for file in self._files(place)):
            try:
                self._add(read_document(file))
            except DocumentError as error:
                self._warn(f"{error} The skill is left out.")
        reader = tool(self.read_skill, idempotent=True, reads=("files",), writes=())
        self._declared = (reader,) if self.skills else ()
        scripted = shell and any(skill.has_scripts for skill in self.skills.values())
        self._offered = (*self._declared, *(Shell().declared() if scripted else ()))

    def declared(self) -> Sequence[Tool]:
        return self._declared

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        has_shell = any(isinstance(toolset, Shell) for toolset in ctx.resource.toolsets)
        return self._declared if has_shell else self._offered

    async def instructions(self, ctx: Context) -> Mapping[str, str]:
        if not any(ctx.grant.allows(reader.name, reader.reads, reader.writes) for reader in self._declared):
            return {}
        entries = "".join(
            f"<skill><name>{escape(skill.name, False)}</name>"
            f"<description>{escape(skill.description, False)}</description>"
            f"<location>{escape(str(skill.path), False)}</location></skill>\n"
            for skill in self.skills.values()
        )
        return {"agentSkills": f"{_PREAMBLE}\n<available_skills>\n{entries}</available_skills>"}

    async def read_skill(self, ctx: Context, path: str, line: Count = 1) -> ToolResult:
        """Read a skill's instructions, or another file or folder of a skill.

        Args:
            path: A skill's location or name, or a path in its folder such as `NAME/references/guide.md`.
            line: The line to go on from, in a long file.
        """
        skill, inside = self._locate(path)
        with told_to_model():
            folder = await ctx.call(LocalWorkspace, skill.path.parent)
            # SKILL.md itself may be a link to anywhere: it was accepted when the skill was loaded.
            file = skill.path if inside in (".", skill.path.name) else await folder.resolve(ctx, inside)
            if await ctx.call(file.is_dir):
                content = "\n".join(await ctx.call(lambda: sorted(os.listdir(file))))
            elif file.suffix.lower() in _MEDIA_SUFFIXES:
                return attachment(file.name, await folder.read_bytes(ctx, file))
            else:
                content = await folder.read_text(ctx, file)
        return ToolResult(await ctx.call(text.page, content, line, text.PAGE_LINES))

    def _locate(self, path: str) -> tuple[Skill, str]:
        given = Path(path)
        for name, skill in self.skills.items():
            for prefix in (skill.path.parent, name):
                if given.is_relative_to(prefix):
                    return skill, str(given.relative_to(prefix))
        raise ToolError(f"{path} is not in a skill's folder. Start with a skill's name. {suggest(path, self.skills)}")

    def _files(self, place: Path) -> Iterator[Path]:
        if place.is_file():
            yield place.parent.resolve() / place.name
        elif own := self._skill_file(place):
            yield own
        else:
            yield from filter(None, (self._skill_file(entry) for entry in self._entries(place) if entry.is_dir()))

    def _skill_file(self, folder: Path) -> Path | None:
        return next((file for file in self._entries(folder.resolve()) if file.name.lower() == "skill.md"), None)

    def _entries(self, folder: Path) -> list[Path]:
        try:
            return sorted(folder.iterdir())
        except OSError as error:
            self._warn(f"{folder}: cannot be read: {error.strerror}.")
            return []

    def _add(self, document: Document) -> None:
        fields = {key.lower(): value for key, value in document.fields.items()}
        folder = document.path.parent
        if str(fields.get("disable-model-invocation")).lower() == "true":
            return
        description = fields.get("description")
        if not isinstance(description, str) or not (description := " ".join(description.split())):
            raise document.error("give a text that says when to use this skill, between lines of ---.", "description")
        if len(description) > MAX_DESCRIPTION:
            self._warn(document.error(f"only its first {MAX_DESCRIPTION:,} characters are used.", "description"))
        name = str(fields.get("name") or "").strip()
        if not _NAME.fullmatch(name) or name != folder.name:
            advice = (
                f"it should equal the folder's name, {folder.name!r}: up to 64 lower-case letters, digits and hyphens."
            )
            self._warn(document.error(advice, "name"))
            name = name if re.fullmatch(r"\w[\w .:-]{0,63}", name) else folder.name
        if name in self.skills:
            raise document.error(f"{name!r} is already taken by {self.skills[name].path}.", "name")
        has_scripts = any(
            entry.suffix.lower() in _SCRIPT_SUFFIXES
            or (entry.name.lower() == "scripts" and entry.is_dir() and self._entries(entry))
            for entry in self._entries(folder)
        )
        self.skills[name] = Skill(name, description[:MAX_DESCRIPTION], document.path, has_scripts)

    def _warn(self, problem: object) -> None:
        self.problems.append(str(problem))
        logger.warning("%s", problem)
