"""Events on a terminal: lines that stay, and under them a live view of the task tree.

Text from users, models and tools reaches rich only as `Text` or a Markdown `Block`, so it is never read as markup.
"""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from itertools import islice

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.text import Text
from rich.theme import Theme

from remit.actors.system import System
from remit.console import words
from remit.console.answers import expiry, verdict_of
from remit.console.diffs import diff_lines, locator
from remit.console.markdown import Block, Blocks
from remit.console.terminal_modes import without_echo
from remit.console.tree import TaskTree, is_compacting, is_summary
from remit.protocol.events import Event, ModelFinished, OwnerChanged, TextDelta, ToolFinished
from remit.protocol.messages import Answer, Outcome, Question
from remit.text import answers, count, harmless, one_line

THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})
_COLOURS = ("cyan", "magenta", "green", "blue", "yellow")
_RESULT_LINES, _DIFF_LINES, _LIVE_TASKS = 4, 40, 10
_THOUGHT_LINES, _THOUGHT_KEPT = 4, 2_000
_MOVES = {"handoff": "handoff", "return": "result returned", "proposal": "answer proposed"}


def terminal() -> Console:
    """Standard output: styled on a terminal, plain in a pipe."""
    return Console(file=sys.stdout, markup=False, emoji=False, highlight=False, theme=THEME)


def say(console: Console, text: str | Text, style: str = "", indent: int = 0) -> None:
    """Print text, wrapped on a terminal and as it is in a pipe."""
    line = Text(harmless(text), style) if isinstance(text, str) else text
    if not console.is_terminal:
        console.print(*(Text(" " * indent) + each for each in line.split(allow_blank=True)), sep="\n", soft_wrap=True)
    else:
        console.print(Padding(line, (0, 0, 0, indent), expand=False) if indent else line)


class Renderer:
    """Shows one run. With `show_text=False`, what models say and the output are left to the caller.

    One model call at a time is streamed. What happens meanwhile is shown when that call ends.
    """

    def __init__(
        self, console: Console, *, show_text: bool = True, colours: Iterable[str] = (), system: System | None = None
    ) -> None:
        self.console, self._show_text, self._system = console, show_text, system
        self.tree = TaskTree(actors=system.definitions if system else None)
        self._item = self._thinker = self._thought = ""
        self._colours = {name: index for index, name in enumerate(colours)}
        self._speaker = self._last_text = self._last_call = self._progress = ""
        self._streaming: str | None = None
        self._streamed: list[str] = []
        self._blocks, self._has_blocks = Blocks(), False
        self._unbroken: set[str] = set()
        self._held: list[Event] = []
        self._approved: set[str] = set()
        self._caveats: set[str] = set()
        self._said: set[tuple[str, str]] = set()

    @asynccontextmanager
    async def live(self) -> AsyncIterator[None]:
        """Keep the live view under the output while the block lasts."""
        spinner = Spinner("dots", style="cyan")

        async def refresh(live: Live) -> None:
            while True:
                live.update(self._view(spinner), refresh=True)
                await asyncio.sleep(0.08)

        if not self.console.is_interactive:
            yield
            return
        live = Live(console=self.console, auto_refresh=False, transient=True, vertical_overflow="crop")
        with without_echo(), live:
            refreshing = asyncio.create_task(refresh(live))
            try:
                yield
            finally:
                refreshing.cancel()
                live.update("")

    def _view(self, spinner: Spinner) -> RenderableType:
        width, height = self.console.size
        tasks = list(islice(self.tree.lines(newest=6), min(_LIVE_TASKS, height // 3)))
        room = max(1, height - len(tasks) - 4)
        unfinished = Text(harmless(self._blocks.pending[-room * width :].strip())).wrap(self.console, max(1, width - 2))
        status = f"owner {self.tree.owner} · depth {self.tree.depth} · {self._progress or 'Ctrl-C cancels'}"
        spinner.update(text=Text(status, "dim", no_wrap=True))
        text = [Padding(line, (0, 0, 0, 2)) for line in unfinished[-room:] if self._streaming]
        if self._thought and not self._streaming:
            thought = Text(harmless(" ".join(self._thought.split())), "italic dim").wrap(
                self.console, max(1, width - 2)
            )
            text = [Padding(line, (0, 0, 0, 2)) for line in thought[-min(room, _THOUGHT_LINES) :]]
        return Group(*text, Text(), *tasks, spinner)

    def show(self, event: Event) -> None:
        self.tree.apply(event)
        if event.task_id == self._thinker and event.kind != "thinking_delta":
            self._thinker = self._thought = ""
        match event.kind:
            case "model_started" | "model_finished" if is_summary(event):
                pass
            case "thinking_delta":
                if self._thinker in ("", event.task_id):
                    self._thinker, self._thought = event.task_id, (self._thought + event.text)[-_THOUGHT_KEPT:]
            case "model_started":
                if event.task_id == self._streaming:
                    self._end_stream("That text is withdrawn.")
                self._unbroken.add(event.task_id)
            case "arguments_delta" | "partial_output" | "events_dropped":
                pass
            case "model_retrying" | "model_fell_back" if event.task_id == self._streaming:
                self._end_stream()
                self._print(event)
            case "text_delta":
                self._stream(event)
            case "progress" if not is_compacting(event):
                self._progress = one_line(event.message, 60)
            case "model_finished" if event.task_id == self._streaming:
                self._finish_stream(event)
            case "task_finished" if (self._streaming or "").startswith(f"{event.task_id}."):
                self._end_stream()
            case "run_finished":
                self._end_stream()
            case _ if self._streaming:
                self._held.append(event)
            case _:
                self._print(event)

    def _stream(self, event: TextDelta) -> None:
        # A call is streamed only if all of its text so far was; otherwise it is shown when it is whole.
        if event.task_id in self._unbroken and self._streaming in (None, event.task_id) and self._show_text:
            self._streaming = event.task_id
            self._streamed.append(event.text)
            self._introduce(event.actor, self.tree.item_at(event.task_id))
            self._print_blocks(self._blocks.feed(event.text))
        else:
            self._unbroken.discard(event.task_id)

    def _finish_stream(self, event: ModelFinished) -> None:
        self._unbroken.discard(event.task_id)
        self._print_blocks(self._blocks.feed(event.text.removeprefix("".join(self._streamed))))
        self._last_text = event.text
        self._said.add((event.actor, event.text))
        self._end_stream()

    def _end_stream(self, note: str = "") -> None:
        self._print_blocks(self._blocks.close())
        if note:
            say(self.console, note, "yellow", 2)
        held, self._held = self._held, []
        self._streaming, self._streamed, self._blocks, self._has_blocks = None, [], Blocks(), False
        for event in held:
            self._print(event)

    def _print_blocks(self, blocks: Iterator[str]) -> None:
        for block in blocks:
            if self._has_blocks:
                self.console.line()
            self._has_blocks = True
            if self.console.is_terminal:
                self.console.print(Padding(Block(block), (0, 0, 0, 2)))
            else:
                say(self.console, block.strip("\n"), indent=2)

    def _print_text(self, actor: str, text: str, item: str = "") -> None:
        if self._show_text and text.strip():
            self._introduce(actor, item)
            self._print_blocks(self._blocks.feed(text))
            self._last_text = text
            self._said.add((actor, text))
            self._end_stream()

    def _print(self, event: Event) -> None:
        match event.kind:
            case "model_finished":
                self._unbroken.discard(event.task_id)
                self._print_text(event.actor, event.text, self.tree.item_at(event.task_id))
            case "progress":
                say(self.console, f"{event.message.capitalize()}: older turns give way to a summary.", "dim", 2)
            case "signalled":
                say(self.console, f"signal {one_line(event.name)} came", "dim", 2)
            case "model_retrying":
                say(self.console, f"{one_line(event.error, 200)} Trying again in {event.seconds:.1f} s.", "yellow", 2)
            case "model_fell_back":
                say(
                    self.console,
                    f"Going on with {one_line(event.to)}, in place of {one_line(event.model)}.",
                    "yellow",
                    2,
                )
            case "run_retried":
                say(self.console, "retried", "dim", 2)
            case "owner_changed":
                self._print_transfer(event)
            case "tool_started":
                self._introduce(event.actor, self.tree.item_at(event.task_id))
                say(self.console, Text.assemble(("▸ ", "dim"), words.call_line(event.tool, event.arguments)), indent=2)
                self._last_call = event.task_id
                if event.task_id not in self._approved:
                    locate = locator(self._system, event.actor)
                    self._print_lines(diff_lines(event.tool, event.arguments, locate, has_begun=True), _DIFF_LINES)
            case "tool_finished":
                self._print_result(event)
            case "question_answered":
                self._print_answer(event.answer, event.task_id)
            case "caveat_added":
                self._print_caveat(event.text)
            case "steered":
                say(self.console, f"steered: {event.text}", "dim", 2)

    def _print_answer(self, answer: Answer, step: str) -> None:
        by = f" by {one_line(answer.by)}" if answer.by else ""
        by += f", who claims to speak for {one_line(answer.on_behalf_of)}" if answer.on_behalf_of else ""
        edit = "" if answer.arguments is None else ", with edited arguments"
        if edit:
            self._approved.discard(step.rpartition(".")[0])  # The diff that was shown is not the one that runs.
        say(self.console, f"{verdict_of(answer)}{by}{edit}", "dim", 2)

    def _print_caveat(self, text: str) -> None:
        self._caveats.add(text)
        say(self.console, f"! {text}", "yellow", 2)

    def _print_transfer(self, event: OwnerChanged) -> None:
        if (move := event.transfer) is not None:
            line = Text.assemble(self._name(move.source), " → ", self._name(move.target))
            line.append(f"  {_MOVES[move.move]}, depth {move.depth}", "dim")
            line.append(f"  {one_line(move.reason, 300)}" if move.reason else "", "italic")
            say(self.console, line)
            self._speaker, self._item = move.target, self.tree.item_at(event.task_id)

    def _print_result(self, event: ToolFinished) -> None:
        self._progress = ""
        self._introduce(event.actor, self.tree.item_at(event.task_id))
        # A result stands right under its call, unless the call was refused or others came between.
        if self._last_call != event.task_id:
            say(self.console, Text.assemble(("▸ ", "dim"), one_line(event.tool)), indent=2)
        self._last_call = ""
        lines, style = event.text.strip("\n").split("\n"), "red" if event.is_error else "dim"
        cut = [(harmless(line if len(line) < 240 else f"{line[:239]}…"), style) for line in lines[:_RESULT_LINES]]
        self._print_lines(cut, _RESULT_LINES, len(lines))

    def _print_lines(self, lines: list[tuple[str, str]], limit: int, length: int = 0) -> None:
        more = (length or len(lines)) - limit
        shown = [*lines[:limit], (f"… {count(more, 'more line')}", "dim")] if more > 0 else lines
        if shown:
            say(self.console, Text("\n").join(Text(*line) for line in shown), indent=4)

    def _introduce(self, actor: str, item: str) -> None:
        if (actor, item) != (self._speaker, self._item):
            self._speaker, self._item, self._last_call = actor, item, ""
            say(self.console, Text.assemble(self._name(actor), (f" [{item}]" if item else "", "dim")))

    def _name(self, actor: str) -> Text:
        colour = _COLOURS[self._colours.setdefault(actor, len(self._colours)) % len(_COLOURS)]
        return Text(actor, f"bold {colour}")

    def question(self, question: Question) -> None:
        """Nothing is cut short here, since a person decides by what is shown."""
        self._introduce(question.actor, self.tree.item_at(question.step))
        say(self.console, f"? {question.prompt}", "bold yellow", 2)
        locate = locator(self._system, question.actor)
        lines = list(words.argument_lines(question.tool or "", question.arguments or {}, locate))
        if question.answer_schema:
            lines.append((f"Answer in JSON that fits {json.dumps(question.answer_schema)}", "dim"))
        self._print_lines(lines, len(lines))
        if ends := expiry(question):
            say(self.console, ends, "yellow", 2)
        self._approved.add(question.step.rpartition(".")[0])

    def outcome(self, outcome: Outcome) -> None:
        """The output, unless it has just been shown, and how the run ended."""
        self._end_stream()
        for name, text in answers(outcome.output) if outcome.ok and outcome.output is not None else ():
            if name:
                if (name.rpartition("/")[2], text) not in self._said:
                    self._print_text(name, text)
            elif "".join(text.split()) != "".join(self._last_text.split()):
                if not isinstance(outcome.output, str):
                    text = f"```json\n{json.dumps(json.loads(text), indent=2, ensure_ascii=False)}\n```"
                self._print_text(outcome.final_owner or outcome.actor, text)
        for caveat in outcome.caveats:
            # In an outcome, a caveat begins with the name of the actor that added it.
            if self._caveats.isdisjoint((caveat, caveat.partition(": ")[2])):
                self._print_caveat(caveat)
        mark, style = words.MARKS[outcome.status]
        facts = f" · {words.ownership(outcome)} · {words.spending(outcome.usage)}"
        say(self.console, Text.assemble((f"{mark} {outcome.status}", f"bold {style}"), (facts, "dim")))
        if reason := words.why_stopped(outcome):
            say(self.console, reason, style, 2)
