"""The templates that draw a run, and a run as one HTML file that has no script and loads nothing."""

from __future__ import annotations

import hashlib
import json
from base64 import b64encode
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from remit import Definition, pathways
from remit.console.answers import expiry, moment
from remit.extending import plain
from remit.report.folding import outline
from remit.report.timeline import Timeline, dollars, duration
from remit.report.topology import HEIGHT, WIDTH, TopologyMap
from remit.text import count, harmless, readable

LONGEST_TEXT = 10_000
_COLOURS = 8


class Palette(dict[str, str]):
    """A class for each actor's colour, given out in the order in which they are asked for."""

    def __missing__(self, actor: str) -> str:
        return self.setdefault(actor, f"c{len(self) % _COLOURS}")

    def learn(self, run: Timeline, root: Definition | None = None) -> Palette:
        """The actors of a known topology have the same colours in all of its runs. Else the owners come first."""
        declared = [*dict.fromkeys(way.target for way in pathways(root))][: _COLOURS - 1] if root else []
        for actor in (run.submission.to, *declared, *(tenure.owner for tenure in run.tenures)):
            self[actor]
        return self


class _HarmlessTemplate(Template):
    def render(self, *values: Any, **named: Any) -> str:
        """What is spelt out has no character that means anything in HTML, so the page is gone over once, as a whole."""
        return harmless(super().render(*values, **named))


def environment(*packages: str) -> Environment:
    """It finds the report's templates, and those of `packages`. Every value is escaped and has no control character."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "remit.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.template_class = _HarmlessTemplate
    filters = (duration, dollars, moment, expiry, readable, cut, indented, share_of)
    templates.filters |= {each.__name__: each for each in filters} | {"of": count, "commas": "{:,}".format}
    templates.globals |= {"outline": outline, "BOX_WIDTH": WIDTH, "BOX_HEIGHT": HEIGHT}
    return templates


def style_sheet() -> str:
    return files("remit.report").joinpath("page.css").read_text(encoding="utf-8")


@cache
def _report_template() -> Template:
    return environment().get_template("report.html")


def render(run: Timeline) -> bytes:
    style, page = style_sheet(), _report_template()
    digest = b64encode(hashlib.sha256(style.encode()).digest()).decode()
    drawn = {"run": run, "map": TopologyMap(run), "colours": Palette().learn(run), "links": None}
    return page.render(drawn, style=Markup(style), digest=digest).encode()


def cut(text: str, longest: int = LONGEST_TEXT) -> str:
    return text if len(text) <= longest else f"{text[: longest - 40]}… ({len(text):,} characters in all)"


def share_of(part: float, whole: float) -> str:
    return f"{100 * part / (whole or 1):.2f}%"


def indented(value: Any) -> str:
    """As JSON that reads back as the same value, however it is shown."""
    text = json.dumps(data := plain(value), indent=2, ensure_ascii=False)
    return text if harmless(text) == text else json.dumps(data, indent=2)
