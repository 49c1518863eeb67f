"""The inspector over plain HTTP, and its commands."""

import asyncio
import html
import json
import re
import sys
from contextlib import asynccontextmanager

import httpx2 as httpx
import pytest

from remit import Agent, System, Worker, workflow
from remit.cli import main
from remit.inspector import listing
from remit.report.folding import Fold, outline
from remit.report.timeline import Timeline
from remit.testing import ScriptedModel
from tests.inspector import scenes
from tests.inspector.helpers import inspector, site_of
from tests.journal.conftest import desk, kind, nats_servers  # noqa: F401
from tests.journal.desks import say
from tests.web import shop


@asynccontextmanager
async def entered(url):
    async with httpx.AsyncClient(base_url=site_of(url), follow_redirects=True, trust_env=False) as client:
        assert (await client.get(url)).status_code == 200
        yield client


def goals(response):
    return re.findall(r'class="goal".*?<bdi>(.*?)</bdi>', response.text)


@asynccontextmanager
async def launched(*arguments):
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "remit", *arguments, stdout=-1)
    try:
        async for line in process.stdout:
            if found := re.search(r"http://127\.0\.0\.1:\S+", line.decode()):
                break
        async with entered(found[0]) as client:
            yield client
    finally:
        process.terminate()
        assert await process.wait() == 0


async def test_the_demo_needs_no_key_and_the_bare_command_only_reads_its_journal(tmp_path):
    journal = "--journal", str(tmp_path / "j.db")
    async with launched("demo", "--web", *journal) as client:
        assert "I was charged twice" in (await client.get("/chat")).text
        run = (await client.post("/api/runs?wait=60", json={"goal": "Refund order A-1001."})).json()
    before = (tmp_path / "j.db").read_bytes()
    async with launched("ui", *journal) as client:
        assert "issue_refund" in (await client.get("/inbox")).text
        answer = f"/api/questions/{run['waiting'][0]['id']}/answer"
        for path in (
            answer,
            f"/api/runs/{run['run_id']}/cancel",
            "/api/runs",
            "/api/fork",
            f"/api/runs/{run['run_id']}/retry",
        ):
            assert (await client.post(path, json={"approve": True})).status_code == 403
    assert (tmp_path / "j.db").read_bytes() == before
    async with launched("ui", "remit.demos.desk:offline", *journal) as client:
        assert "Refunded" in (await client.post(f"{answer}?wait=60", json={"approve": True})).json()["output"]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("ui --journal missing.db", "there is no journal"),
        ("ui --model sonnet", "--model needs a TARGET"),
        ("ui remit.demos.desk:offline --no-journal --port 70000", "a port is from"),
        ("demo --port 1", "go with --web"),
    ],
)
def test_bad_usage(arguments, told, capsys):
    assert main(arguments.split()) == 2 and told in capsys.readouterr().err


async def test_every_route_needs_the_token_and_no_other_site_may_call():
    async with inspector(system := scenes.crowd()) as url, inspector(scenes.crowd()) as other, entered(url) as client:
        await system.run("Pay", to="payer", run_id="r")
        paths = "/ /run?id=r /call?id=r&step=0.1 /call.json?id=r&step=0.1 /inbox /inbox/count /chat /api/runs"
        async with entered(other) as stranger:
            for path in [*paths.split(), "/fold?id=r&first=0&count=1", "/api/runs/r/events"]:
                assert (await stranger.get(site_of(url) + path)).status_code == 401
                assert (found := await client.get(path)).status_code == 200
                assert "default-src 'none'; script-src 'self';" in found.headers["content-security-policy"]
            assert (await stranger.get(f"{site_of(url)}/enter?{other.partition('?')[2]}")).status_code == 401
        assert (await client.get("/", headers={"Host": "rebound.test"})).status_code == 421
        assert (await client.post("/api/runs/r/cancel", headers={"Origin": site_of(other)})).status_code == 403
        assert (await system.journal.outcome("r")).status == "waiting"
        for path in ("/run?id=x", "/call?id=r&step=9", "/frame?id=r&step=0", "/fold?id=r&first=9&count=1", "/x"):
            assert (await client.get(path)).status_code == 404
        for path in ("/?status=odd", "/?until=soon", "/run", "/inbox?skip=-1"):
            assert (await client.get(path)).status_code == 422


async def test_the_address_that_a_browser_is_started_with_works_once(monkeypatch):
    loop, opened = asyncio.get_running_loop(), asyncio.Queue()
    monkeypatch.setattr("webbrowser.open", lambda url: loop.call_soon_threadsafe(opened.put_nowait, url))
    async with inspector(System(Worker("w", str)), opens_browser=True), entered(url := await opened.get()) as client:
        assert [(await client.get(each)).status_code for each in (url, "/")] == [401, 200]


async def test_on_every_store(desk):  # noqa: F811
    async with inspector(system := await desk.open()) as url, entered(url) as client:
        await say(system, "Hello", "pay now", principal="acme")
        [other] = await say(system, "Other", conversation="d")
        filters = {"status=waiting": ["pay now"], "principal=acme": ["pay now", "Hello"], "conversation=d": ["Other"]}
        for query, found in (filters | {"actor=clerk&status=completed": ["Other", "Hello"], "actor=x": []}).items():
            assert goals(await client.get(f"/?{query}")) == found
        assert "re: Hello" in (await client.get("/chat?id=c")).text and "Approve" in (await client.get("/inbox")).text
        sent = (await client.get("/call.json", params={"id": other.run_id, "step": "0.1"})).json()
        assert sent["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Other"}]}]
        await system.journal.prune(0)
        assert "re: Hello" in (await client.get("/chat?id=c")).text


@pytest.mark.parametrize(("query", "every"), [("", 1), ("actor=b", 60)])
async def test_paging_gives_each_run_once(query, every, monkeypatch):
    monkeypatch.setattr(listing, "_PAGE", 7)
    monkeypatch.setattr(listing, "_MOST_SEARCHED", 80)
    async with inspector(system := System(Worker("a", str), Worker("b", str))) as url, entered(url) as client:
        for number in range(200):
            await system.run(str(number), to="a" if number % 60 else "b")
        path, found = f"/?{query}", []
        while path:
            found += goals(response := await client.get(path))
            path = (older := re.search('rel="next" href="(.*?)"', response.text)) and html.unescape(older[1])
        assert found == [str(number) for number in range(0, 200, every)][::-1]


async def test_a_fork_needs_a_turn_that_exists():
    async with inspector(system := System(Agent("a"), model=ScriptedModel(a="Hi"))) as url, entered(url) as client:
        await say(system, "Hello")
        refused = await client.post("/api/fork", json={"conversation": "c", "turns": 5})
        assert refused.status_code == 422 and "1 finished turns" in refused.json()["error"]


@pytest.mark.parametrize("widths", [[3], [25], [10_500], [14, 14, 14], [150, 30]], ids=str)
async def test_folding_shows_little_at_first_and_loses_nothing(widths):
    @workflow
    async def root(ctx, contract):
        for number in range(widths[0]):
            await ctx.delegate(levels[0], "go") if levels else ctx.publish("note", number)

    levels = []
    for depth, width in reversed(list(enumerate(widths[1:]))):

        async def level(ctx, contract, width=width, below=levels[:1]):
            for number in range(width):
                await ctx.delegate(below[0], "go") if below else ctx.publish("note", number)

        levels.insert(0, workflow(name=f"level{depth}", members=levels[:1])(level))

    def unfolded(items):
        assert len(items) <= 400
        return [row for item in items for row in (unfolded(item.opened()) if isinstance(item, Fold) else [item])]

    async with System(root, *levels) as system:
        assert (await system.run("go", run_id="r")).ok
        run = Timeline(await system.journal.log("r"))
    assert unfolded(outline(run.roots)) == run.steps


async def test_without_a_target_a_conversation_is_read_with_its_recorded_owner(tmp_path):
    async with System(Worker("clerk", lambda contract: "Done."), journal=tmp_path / "j.db") as system:
        await system.run("Go.", conversation="c")
    async with launched("ui", "--journal", str(tmp_path / "j.db")) as client:
        assert (await client.get("/api/conversations/c")).json()["next_owner"] == "clerk"


async def test_background_work_is_linked_and_its_report_is_not_shown_as_the_users():
    async with System(shop.clerk) as system, inspector(system) as url, entered(url) as client:
        await system.run("ship {}", conversation="c", run_id="asking")
        await system.until_idle()
        [question] = await system.journal.questions()
        await system.answer(question.id, approve=True)
        await system.until_idle()
        work = question.run_id
        for page, linked in [("asking", work), (work, "asking"), (work, f"{work}-result")]:
            assert f'href="/run?id={linked}"' in (await client.get("/run", params={"id": page})).text
        chat = (await client.get("/chat", params={"id": "c"})).text
        assert "It has shipped." in chat and "no message from the user" not in chat


async def test_whom_an_answer_is_claimed_for_is_shown_as_a_claim_and_as_text():
    async with inspector(system := System(shop.clerk)) as url, entered(url) as client:
        [question] = (await system.run('refund {"cents": 5}', conversation="c", run_id="r")).waiting
        await system.answer(question.id, approve=True, by="dana", on_behalf_of="<u>omar\x1b")
        for path in ("/run?id=r", "/chat?id=c"):
            assert "<dt>Claims to speak for</dt><dd>&lt;u&gt;omar\\x1b</dd>" in (await client.get(path)).text


@pytest.mark.parametrize(
    ("asked", "draft"),
    [
        ({"arguments": {"cents": 5}}, None),
        ({"arguments": {"cents": 5}, "parameters": {"type": "object"}}, {"cents": 5}),
        ({"parameters": {"properties": {"cents": {"type": "integer"}}}}, {}),
        ({"arguments": {}, "parameters": {"properties": {}}}, None),
    ],
)
async def test_the_inbox_offers_an_edit_only_where_one_can_be_made(asked, draft):
    @workflow
    async def gate(ctx, contract):
        await ctx.ask("Pay?", kind="approval", **asked)

    async with inspector(system := System(gate)) as url, entered(url) as client:
        await system.run("Go.")
        found = re.search(r'name="arguments".*?>(.*?)</textarea>', (await client.get("/inbox")).text, re.DOTALL)
    assert (found and json.loads(html.unescape(found[1]))) == draft
