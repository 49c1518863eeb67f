"""The colours that Chromium works out for each page, in light and in dark."""

import pytest

from remit.report.page import render
from remit.report.timeline import Timeline
from tests.inspector import scenes
from tests.inspector.helpers import inspector, site_of

LEAST_CONTRAST = 4.5
"""What WCAG 2 asks of ordinary text, at level AA."""
# A canvas turns a colour of any notation into numbers, and lays those that are translucent on top of each other.
COLOURS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function painted(colours) {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  }
  const behind = (each) => (each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : []);
  const textNodes = (element) => [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
  const ownText = (element) => textNodes(element).map((node) => node.data).join("").trim();
  const shown = [...document.body.querySelectorAll("*")].filter((each) => ownText(each) && each.checkVisibility());
  const texts = shown.map((element) => {
    const isDrawn = element instanceof SVGElement;
    const ink = getComputedStyle(element)[isDrawn ? "fill" : "color"];
    const shape = isDrawn && element.parentElement.querySelector(":scope > rect, :scope > circle");
    const ground = [...behind(element), ...(shape ? [getComputedStyle(shape).fill] : [])];
    return [ownText(element).slice(0, 40), painted([...ground, ink]), painted(ground)];
  });
  return { page: painted(behind(document.body)), texts };
}"""


def luminance(colour):
    parts = [part / 255 for part in colour]
    red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(one, other):
    darker, lighter = sorted(map(luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)


async def hard_to_read(page):
    texts = (await page.evaluate(COLOURS))["texts"]
    assert texts
    return {text: round(ratio, 2) for text, *colours in texts if (ratio := contrast(*colours)) < LEAST_CONTRAST}


async def require_scheme(page, where):
    """The choice changes while the page is open, as it does at dusk."""
    for scheme, darkest, lightest in (("light", 0.85, 1), ("dark", 0, 0.02)):
        await page.emulate_media(color_scheme=scheme)
        assert darkest <= luminance((await page.evaluate(COLOURS))["page"]) <= lightest, (where, scheme)
        assert await hard_to_read(page) == {}, (where, scheme)


async def test_every_page_and_the_report_are_light_or_dark_as_chosen_and_can_be_read(page, tmp_path):
    async with inspector(system := scenes.crowd()) as url:
        await page.goto(url)
        for is_empty in (True, False):
            for path in (scenes.EMPTY if is_empty else await scenes.fill(system)).values():
                await page.goto(site_of(url) + path)
                await require_scheme(page, path)
        (report := tmp_path / "run.html").write_bytes(render(Timeline(await system.journal.log("desk-2"))))
    await page.goto(report.as_uri())
    await require_scheme(page, "the report")


async def test_a_button_can_be_read_under_the_pointer(page):
    async with inspector(system := scenes.crowd()) as url:
        await page.goto(url)
        await scenes.fill(system)
        await page.goto(site_of(url) + "/inbox")
        for kind in ("button.primary", "button.danger"):
            await page.locator(kind).first.hover()
            await require_scheme(page, kind)


async def test_a_colour_that_suits_only_one_scheme_is_found(page):
    await page.set_content("<body style='background: #111; color: #eee'><p>Clear</p><p style='color: #333'>Dim</p>")
    assert await hard_to_read(page) == {"Dim": pytest.approx(1.49, abs=0.01)}
    with pytest.raises(AssertionError, match="light"):
        await require_scheme(page, "always dark")
