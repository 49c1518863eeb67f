import asyncio
import json
import re

import pytest

from remit import System, Worker, workflow
from remit.cli import main
from remit.topologies import Parallel
from tests.durability.recorded import Desk
from tests.inspector.helpers import browser_page

HOSTILE = '</title><script>document.title="run"</script><img src=x> "\x1b[2J'


@pytest.fixture
def show(path, capsys):
    asyncio.run(Desk(pace=0.002).record(path, HOSTILE))

    def show(*arguments):
        status = main(["show", *map(str, arguments), "--journal", str(path)])
        return status, "".join(capsys.readouterr())

    return show


async def test_the_page_in_a_browser(show, tmp_path):
    file = tmp_path / "report.html"
    assert (await asyncio.to_thread(show, "done", "--html", file))[0] == 0
    async with browser_page() as page:
        await page.goto(file.as_uri())
        assert await page.title() == "Run done" and not await page.locator("script, img, link, a").count()
        assert await page.text_content("h1 bdi") == HOSTILE.replace("\x1b", "\\x1b")
        assert await page.locator(".badge").all_text_contents() == ["completed", "pass", "approved"]
        headings = await page.locator("h2").all_text_contents()
        assert headings == ["Outcome", "Ownership", "Topology", "Steps", "Cost by actor"]
        assert await page.locator(".owner title").all_text_contents() == ["triage", "billing"]
        triage, billing = [await each.bounding_box() for each in await page.locator(".owner rect").all()]
        assert triage["x"] + triage["width"] == pytest.approx(billing["x"], abs=3)
        assert await page.locator(".pause").count() == 1
        taken = ["desk → triage", "triage → billing", "billing → audit", "audit → policy", "audit → fraud"]
        assert await page.locator(".arrow title").all_text_contents() == taken
        await page.set_viewport_size({"width": 360, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        assert not page.faults and page.requested == [file.as_uri()]


def test_a_caveat_and_a_failed_branch_come_first(path, tmp_path, capsys):
    panel = Parallel("panel", [Worker("good", lambda c: "yes"), Worker("bad", lambda c: 1 / 0)], on_failure="collect")
    with System(panel, journal=path) as system:
        system.run_sync("Go", run_id="r")
    assert main(["show", "r", "--journal", str(path)]) == 0 and "Caveat: " in capsys.readouterr().out
    main(["show", "r", "--journal", str(path), "--html", str(page := tmp_path / "report.html")])
    assert re.search("Caveats.*without bad.*Failed branches.*<b>bad</b>.*division.*Ownership", page.read_text(), re.S)


def test_a_wait_for_a_signal_shows_that_it_came_early_or_late(path, capsys):
    @workflow
    async def funding(ctx, contract):
        await ctx.ask("Go on?")
        return [await ctx.wait_for("funded") for _ in range(3)]

    with System(funding, journal=path) as system:
        [question] = system.run_sync("Go", run_id="r").waiting
        system.wait(system.signal("r", "funded", "early"))
        system.wait(system.answer(question.id, text="Yes."))
        system.wait(system.signal("r", "funded", "late"))
        system.wait(system.resume("r"))
    main(["show", "r", "--journal", str(path)])
    assert re.findall(r"signal \[(\w+)\]", capsys.readouterr().out) == ["received", "received", "waiting"]


def test_text_and_json(show):
    status, text = show("done")
    assert status == 0 and "Owner: triage > billing" in text and "\x1b" not in text
    assert re.search(r"\n.* {6}audit .*\n.* {8}policy ", text) and "Refunded 4900 cents." in text
    assert "Waiting for open:" in show("open")[1]
    events = json.loads(show("done", "--json")[1])
    assert events[0]["goal"] == HOSTILE and events[-1]["outcome"]["output"]["turns"] == 7


def test_bad_usage(show, path, tmp_path):
    assert show("nobody") == (2, "remit: no run has the id 'nobody' in this journal\n")
    assert "cannot be written" in show("done", "--html", tmp_path / "missing" / "report.html")[1]
    assert show("done", "--html", path)[0] == 2 and show("done")[0] == 0


def test_the_page_grows_in_step_with_the_run(path, tmp_path):
    @workflow
    async def many(ctx, contract):
        for number in range(int(contract.goal)):
            ctx.publish("note", number)

    sizes = []
    with System(many, journal=path) as system:
        for steps in ("1000", "10000"):
            system.run_sync(steps, run_id=steps)
            main(["show", steps, "--journal", str(path), "--html", str(page := tmp_path / "report.html")])
            sizes.append(page.stat().st_size)
    assert page.read_text().count('<details id="s-') == 10_001 and sizes[1] < 10.5 * sizes[0]
