"""Redraws demo.svg and console.svg from real runs on a pseudo-terminal: `python -m docs.images.terminals`."""

import io
import re
import tempfile
from itertools import groupby
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from tests.cli.shell import Terminal

# pyte keeps no faint attribute, so faint text is passed to it as blinking.
FAINT = re.compile(r"(?<=\x1b\[)2(?=m)")
PALETTE = [(40, 44, 52), (240, 113, 120), (152, 195, 121), (229, 192, 123), (97, 175, 239), (198, 120, 221)]
THEME = TerminalTheme((24, 26, 32), (220, 223, 228), [*PALETTE, (86, 182, 194), (220, 223, 228)])
TEMPLATE = re.sub(r" *@font-face \{\{.*?\}\}\n| *<!--.*?-->\n", "", CONSOLE_SVG_FORMAT, flags=re.S).replace(
    "Fira Code, monospace", "ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace"
)


def draw(terminal, name, title):
    screen = terminal.screen
    screen.write_process_input = lambda answer: None
    screen.reset()
    terminal.stream.feed(FAINT.sub("5", terminal.raw))
    console = Console(record=True, width=screen.columns, file=io.StringIO())
    for row in range(len(terminal.text.splitlines()) + (not screen.display[0].strip())):
        line = Text()
        cells = (screen.buffer[row][column] for column in range(screen.columns))
        for look, run in groupby(cells, lambda cell: cell._replace(data="")):
            colour = {"default": None, "brown": "yellow"}.get(look.fg, look.fg)
            style = Style(color=colour, bold=look.bold, italic=look.italics, dim=look.blink)
            line.append("".join(cell.data for cell in run), style)
        line.rstrip()
        console.print(line)
    svg = console.export_svg(title=title, theme=THEME, code_format=TEMPLATE, unique_id="t")
    Path(__file__).with_name(name).write_text(svg, encoding="utf-8")


with tempfile.TemporaryDirectory() as folder:
    with Terminal(Path(folder), "demo", "--offline", "--no-journal") as terminal:
        terminal.exit_status()
        draw(terminal, "demo.svg", "remit demo")
    with Terminal(Path(folder), "chat", "remit.demos.desk:offline") as terminal:
        terminal.enter("desk> ", "Where is order A-1003?")
        terminal.enter("desk/technical> ", "That is too slow. I want my money back.")
        terminal.enter("why not] ", "y")
        terminal.enter("desk/refunds> ", "/tree", then="└─")
        terminal.enter("desk/refunds> ", "/usage", then="(all)")
        terminal.at_prompt("desk/refunds> ")
        draw(terminal, "console.svg", "remit chat remit.demos.desk:offline")
