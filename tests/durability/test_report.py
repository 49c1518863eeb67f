import asyncio
import json
import os
import re
import shutil
import subprocess

import pytest

from remit import System, workflow
from remit.cli import main
from tests.durability.recorded import Desk

HOSTILE = '</title><script>document.title="run"</script><img src=x> "\x1b[2J'
# Runs in a page of the test's own, which frames the report.
MEASURE = """<iframe src="report.html" width="1200" height="800" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const box = bar => bar.getBoundingClientRect();
  document.body.textContent = JSON.stringify({
    title: page.title, heading: page.querySelector('h1 bdi').textContent, foreign: all('script, img, link').length,
    owners: all('.bar.owner').map(bar => [bar.textContent, box(bar).left, box(bar).right]),
    root: [box(all('.bar.task')[0]).left, box(all('.bar.task')[0]).right], pauses: all('.pause').length,
    badges: all('.badge').map(badge => badge.textContent), sideways: page.documentElement.scrollWidth > 1200,
  })"></iframe>"""


def chromium(folder, *arguments):
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("REMIT_REQUIRE_CHROMIUM") else pytest.skip)("chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [program, *flags.split(), f"--user-data-dir={folder / 'profile'}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout


@pytest.fixture
def show(path, capsys):
    asyncio.run(Desk(pace=0.002).record(path, HOSTILE))

    def show(*arguments):
        status = main(["show", *map(str, arguments), "--journal", str(path)])
        return status, "".join(capsys.readouterr())

    return show


def test_the_page_in_a_browser(show, tmp_path):
    assert show("done", "--html", tmp_path / "report.html")[0] == 0
    (tmp_path / "frame.html").write_text(MEASURE)
    dump = chromium(tmp_path, "--dump-dom", (tmp_path / "frame.html").as_uri())
    seen = json.loads(re.search("<body>(.*)</body>", dump, re.DOTALL)[1].replace("&lt;", "<").replace("&gt;", ">"))
    assert (seen["title"], seen["heading"], seen["foreign"], seen["sideways"]) == ("Run done", HOSTILE, 0, False)
    assert seen["badges"] == ["completed", "pass", "approved"] and seen["pauses"] == 1
    triage, billing = seen["owners"]
    assert (triage[0], billing[0]) == ("triage", "billing") and triage[2] == pytest.approx(billing[1], abs=1)
    assert triage[1] <= seen["root"][0] < triage[2] < seen["root"][1] <= billing[2] + 1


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
    assert page.read_text().count("<details>") == 10_001 and sizes[1] < 10.5 * sizes[0]
