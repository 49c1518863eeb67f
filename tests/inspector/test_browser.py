"""The inspector as a person uses it, in Chromium."""

import asyncio
import json
import select
import socket
from dataclasses import replace

import pytest
from playwright.async_api import expect

from remit import Agent, Media, ModelError, System, tool
from remit.demos.desk import build_desk, tools
from remit.demos.desk.play import SCENES
from remit.demos.desk.rules import RuleBasedModel
from remit.testing import FunctionModel, ScriptedModel, Thinking, ToolCall
from remit.topologies import Peers
from tests.inspector import scenes
from tests.inspector.helpers import inspector, site_of

MARKUP = (
    """</textarea></title></pre>'"><script>window.ran=1</script><img src=x onerror="window.ran=1"><u>{{7*7}}&amp;"""
)


class Hesitant(RuleBasedModel):
    """It stops after two words of a reply, until it is told to go on."""

    def __init__(self):
        super().__init__()
        self.go_on = asyncio.Event()

    async def complete(self, request):
        words = []
        reply = await super().complete(replace(request, on_text=words.append))
        for number, word in enumerate(words):
            if number == 2:
                await self.go_on.wait()
            request.on_text(word)
        return reply


@pytest.fixture
def orders():
    tools._database.cache_clear()
    yield tools.orders
    tools._database.cache_clear()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def tab_to(page, name):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await page.evaluate("document.activeElement.textContent") == name:
            return
    raise AssertionError(f"Tab never reaches {name}")


async def test_the_demo_by_keyboard_through_handoffs_an_approval_and_a_reload(page, orders, tmp_path):
    system = System(build_desk(model := Hesitant()), journal=tmp_path / "desk.db")
    async with inspector(system, suggestions=list(SCENES.values())) as url:
        await page.goto(url)
        await expect(page.get_by_label("Message")).to_be_focused()
        await page.keyboard.type("I was charged twice for order A-1001.\n")
        await expect(page.locator("p.handoff span")).to_have_text(["triage → billing", "billing → refunds"])
        await expect(page.locator(".ask > pre")).to_contain_text('"cents": 4900')
        await expect(page.locator("#asked")).to_have_text("1")
        assert orders()[0]["refunded"] == 0
        await tab_to(page, "Approve")
        await page.keyboard.press("Enter")
        said = page.locator(".said .text")
        await expect(said).to_have_text(["Sorry about "])
        await page.reload()
        await expect(said).to_have_text(["Sorry about "])
        await expect(page.locator("p.handoff")).to_have_count(2)
        model.go_on.set()
        await expect(button(page, "Fork from here")).to_be_visible()
        await expect(said).to_have_text(["Sorry about that. Refunded $49.00 on A-1001."])
        assert orders()[0]["refunded"] == 4900
        await tab_to(page, "what was sent")
        await page.keyboard.press("Enter")
        await expect(page.locator("#system pre")).to_contain_text("Settle refunds.")
        await expect(page.locator("#tools summary code")).to_have_text(
            ["look_up_order", "issue_refund", "transfer_to_triage"]
        )
        await expect(page.locator("#messages pre").last).to_have_text("Refunded $49.00 on A-1001.")
        await page.locator(".where a").click()
        await expect(page.locator(".tenure b")).to_have_text(["triage", "billing", "refunds"])
        await expect(page.locator(".arrow.handed title")).to_have_text(["triage → billing", "billing → refunds"])
        await expect(page.locator(".box.unused text")).to_have_text(["technical"])


async def test_a_handoff_shows_while_the_new_owner_is_at_work_and_the_run_can_be_cancelled(page):
    async def reply(request):
        return ToolCall("transfer_to_b", {"reason": "Theirs."}) if request.agent == "a" else await asyncio.Future()

    group = Peers("group", [Agent("a"), Agent("b")], allowed_handoffs={"a": ["b"]})
    async with inspector(System(group, model=FunctionModel(reply))) as url:
        await page.goto(url)
        await page.get_by_role("link", name="Start a chat").click()
        await say(page, "Hello")
        await expect(page.locator("p.handoff")).to_have_text("a → b Theirs.")
        await button(page, "Cancel run").click()
        await expect(page.locator("footer .badge")).to_have_text("cancelled")


async def test_the_page_of_a_call_that_is_under_way_gains_its_reply_and_the_next_call(page, tmp_path):
    may_reply = asyncio.Event()

    async def reply(request):
        await may_reply.wait()
        return ToolCall("read_page", {"number": 7}) if request.length == 1 else "Read."

    system = System(Agent("a", tools=[scenes.read_page]), model=FunctionModel(reply), journal=tmp_path / "j.db")
    async with inspector(system) as url:
        await system.start("Read it.", run_id="r").accepted()
        await page.goto(url)
        await page.goto(site_of(url) + "/run?id=r")
        await page.locator("#steps summary", has_text="model").click()
        await page.locator("#steps a[href^='/call']").click()
        await expect(page.locator("#reply p")).to_have_text("None is recorded yet.")
        await page.locator("#tools summary").click()
        await page.evaluate("window.wasNotReloaded = true")
        may_reply.set()
        await expect(page.locator("#reply pre")).to_contain_text('"number": 7')
        await expect(page.get_by_role("link", name="Next")).to_be_visible()
        await expect(page.locator("main")).not_to_have_attribute("data-live", "")
        await expect(page.locator("#tools pre")).to_be_visible()
        assert await page.evaluate("window.wasNotReloaded")


async def test_fork_and_retry(page):
    model = ScriptedModel(a=["One.", "Two.", ModelError("it is down"), "Other two."])
    async with inspector(system := System(Agent("a"), model=model)) as url:
        await page.goto(url)
        await page.get_by_role("link", name="Chat", exact=True).click()
        for count, text in enumerate(("First", "Second"), 1):
            await say(page, text)
            await expect(button(page, "Fork from here")).to_have_count(count)
        original = page.url
        await button(page, "Fork from here").first.click()
        await expect(page.locator(".mine")).to_have_text(["First"])
        assert page.url != original
        await say(page, "Another")
        await expect(page.locator(".note.bad")).to_contain_text("it is down")
        await button(page, "Retry").click()
        await expect(page.locator(".said .text")).to_have_text(["One.", "Other two."])
        await page.get_by_role("link", name="Inspect").last.click()
        await expect(page.locator(".badge:visible")).to_have_text(["completed"])
        assert "Second" not in str(model.requests[-1].messages)
        assert len(await system.journal.messages(original.rpartition("=")[2])) == 4


async def test_the_inbox_edits_denies_and_answers_and_keeps_what_is_typed(page):
    async with inspector(system := scenes.crowd()) as url:
        for id in ("edited", "denied"):
            await system.run("Pay", to="payer", run_id=id)
        await page.goto(url)
        await page.get_by_role("link", name="Inbox").click()
        first = page.locator(".ask").first
        await first.get_by_text("Edit the arguments").click()
        arguments = first.get_by_label("Arguments, as JSON")
        for wrong, told in (("{", "not valid JSON"), ('{"to": "X", "cents": "lots"}', "cents")):
            await arguments.fill(wrong)
            await button(first, "Approve").click()
            await expect(page.get_by_role("alert")).to_contain_text(told)
        await arguments.fill(typed := '{"to": "X", "cents": 9007199254740993}')
        await system.run("Where to?", to="survey", run_id="asked/a b")
        await expect(page.locator(".ask")).to_have_count(3)
        await expect(arguments).to_be_focused()
        await expect(arguments).to_have_value(typed)
        await button(first, "Approve").click()
        await expect(page.locator(".ask")).to_have_count(2)
        await page.get_by_label("A note").fill("Too dear.")
        await button(page, "Deny").click()
        await page.get_by_label("Your answer").fill("North")
        await button(page, "Answer").click()
        await expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
        assert (await system.result("asked/a b")).output == "You said North"
        for id, result in (("edited", "Paid 9007199254740993 to X."), ("denied", "Too dear.")):
            [text] = [event.text async for event in system.watch(id) if event.kind == "tool_finished"]
            assert result in text


async def test_without_a_target_it_follows_another_system_and_offers_no_action(page, tmp_path):
    def payer():
        return System(Agent("payer", tools=[scenes.pay]), model=FunctionModel(scenes.reply), journal=tmp_path / "j.db")

    async with inspector(payer(), acts=False) as url, payer() as other:
        await page.goto(url)
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        await other.run("Pay one", principal="acme", conversation="c")
        waiting = await other.run("Pay two", principal="bolt")
        await expect(page.locator(".goal")).to_have_text(["Pay two", "Pay one"])
        await page.get_by_role("link", name="bolt").click()
        await expect(page.locator(".goal")).to_have_text(["Pay two"])
        await page.locator(".goal").click()
        await expect(page.locator(".ask")).to_be_visible()
        assert not await page.locator("button").count()
        await page.locator("#s-0 summary").click()
        await other.answer(waiting.waiting[0].id, approve=True)
        await expect(page.locator("h1 .badge")).to_have_text("completed")
        await expect(page.locator("#s-0 .fields")).to_be_visible()
        await page.get_by_role("link", name="Conversations").click()
        await expect(page.locator(".mine")).to_have_text("Pay one")
        assert not await page.locator("button, textarea").count()


async def test_markup_stays_text_everywhere(page):
    streaming = asyncio.Event()

    @tool(approval=True, description=MARKUP)
    async def act(what: str, ctx: scenes.Context) -> str:
        ctx.caveat(MARKUP)
        ctx.publish("mcp_ui", Media(media_type="text/html", data=b"page"), MARKUP)
        return (await ctx.ask(MARKUP)).text

    async def reply(request):
        if request.agent == "a":
            request.on_text(MARKUP)
            await streaming.wait()
            return [MARKUP, ToolCall("transfer_to_b", {"reason": MARKUP})]
        if request.length == 1:
            return [Thinking(MARKUP), ToolCall("act", {"what": MARKUP}, MARKUP)]
        raise ModelError(MARKUP)

    async def look(*paths):
        for path in paths:
            if path:
                await page.goto(site_of(url) + path)
            assert MARKUP[28:80] in await page.text_content("body"), path
            assert not await page.locator("main script, main img, u, [onerror]").count(), path
            assert await page.evaluate("window.ran") is None
            assert await page.evaluate("document.documentElement.scrollWidth") == 390, path

    group = Peers("group", [Agent("a", MARKUP), Agent("b", MARKUP, tools=[act])], allowed_handoffs={"a": ["b"]})
    async with inspector(system := System(group, model=FunctionModel(reply, name=MARKUP))) as url:
        run = system.start(MARKUP, conversation=MARKUP, principal=MARKUP, run_id=MARKUP)
        await page.set_viewport_size({"width": 390, "height": 800})
        await page.goto(url)
        await page.locator(".goal").click()
        of_run = page.url.removeprefix(site_of(url))
        await page.locator(".where a").click()
        of_chat = page.url.removeprefix(site_of(url))
        await expect(page.locator("#streamed .text")).to_have_text(MARKUP)
        await look("")
        streaming.set()
        outcome = await run
        await expect(page.locator(".ask")).to_be_visible()
        await look("")
        assert json.loads(await page.locator("[name=arguments]").input_value()) == {"what": MARKUP}
        for answer in ({"approve": True}, {"text": MARKUP}):
            await look("/", "/inbox", of_run, of_chat)
            outcome = await system.answer(outcome.waiting[0].id, by=MARKUP, **answer)
        assert outcome.status == "failed"
        await look(of_chat, of_run)
        calls = await page.locator("a[href^='/call']").evaluate_all("all => all.map(a => a.getAttribute('href'))")
        assert len(calls) == 3
        await look(*calls, of_run.replace("/run", "/fold") + "&first=0&count=1", of_run + "-gone")


async def test_a_tools_page_runs_in_its_frame_and_reaches_nothing_of_the_inspector(page):
    probe = """<body><script>(async () => {
      const tries = {parent: () => parent.document.title, cookie: () => document.cookie, storage: () => localStorage.x,
        inbox: () => fetch("/api/questions"), top: () => { top.location = "/inbox" }};
      const reached = [];
      for (const name in tries) try { await tries[name](); reached.push(name) } catch {}
      document.body.textContent = `It ran, and reached [${reached}].`;
    })()</script>"""
    model = ScriptedModel(a=[ToolCall("draw", {"html": probe}), "There."])
    async with inspector(system := System(Agent("a", tools=[scenes.draw]), model=model)) as url:
        await system.run("Draw", run_id="r", conversation="c")
        await page.goto(url)
        for path in ("/chat?id=c", "/run?id=r"):
            await page.goto(site_of(url) + path)
            await page.locator("iframe").scroll_into_view_if_needed()
            await expect(page.frame_locator("iframe").locator("body")).to_have_text("It ran, and reached [].")
        assert (await page.goto(site_of(url) + await page.get_attribute("iframe", "src"))).status == 403
        assert all("/api/questions" in fault for fault in page.faults)
        page.faults.clear()


async def test_a_tools_page_sends_nothing_by_webrtc(page):
    probe = """<body><script>(async () => {
      try {
        const peer = new RTCPeerConnection({iceServers: [{urls: "stun:127.0.0.1:PORT"}]});
        peer.createDataChannel("out");
        const ended = new Promise((end) => (peer.onicecandidate = peer.oniceconnectionstatechange = end));
        await peer.setLocalDescription();
        document.body.textContent = (await ended).candidate ? "It found a way out." : "It found no way out.";
      } catch { document.body.textContent = "It found no way out." }
    })()</script>"""
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        html = probe.replace("PORT", str(listener.getsockname()[1]))
        model = ScriptedModel(a=[ToolCall("draw", {"html": html}), "There."])
        async with inspector(system := System(Agent("a", tools=[scenes.draw]), model=model)) as url:
            await system.run("Draw", run_id="r")
            await page.goto(url)
            await page.goto(site_of(url) + "/run?id=r")
            await page.locator("iframe").scroll_into_view_if_needed()
            await expect(page.frame_locator("iframe").locator("body")).to_have_text("It found no way out.")
        assert not select.select([listener], [], [], 0)[0]


async def test_folds_open_and_no_crowded_page_is_wider_than_a_phone(page):
    async with inspector(system := scenes.crowd()) as url:
        paths = await scenes.fill(system)
        await page.goto(url)
        await page.goto(site_of(url) + paths["audit"])
        await expect(page.locator("#outcome .note.bad b")).to_have_text(["reviewer-17", "reviewer-212"])
        await expect(page.locator("#steps b.task", has_text="reviewer-212")).to_be_visible()
        assert await page.locator("#steps .row").count() < 60
        await page.get_by_text("147 model calls, 147 tool calls").click()
        await page.get_by_text("50 model calls, 50 tool calls").last.click()
        await expect(page.locator("summary", has_text='{"number":100}')).to_be_visible()
        await page.set_viewport_size({"width": 360, "height": 700})
        for path in paths.values():
            assert (await page.goto(site_of(url) + path)).ok
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, path


async def test_an_unknown_effect_takes_its_result_and_a_picture_is_shown_as_sent(page, tmp_path):
    entered = asyncio.Event()

    async def wire() -> str:
        """Wire the money."""
        entered.set()
        await asyncio.Future()

    def opened(*replies):
        return System(Agent("a", tools=[wire]), model=ScriptedModel(a=replies), journal=tmp_path / "j.db", drain=0)

    picture = Media(media_type="image/png", data=await page.screenshot())
    async with opened(ToolCall("wire", {})) as first:
        first.start("\nWire it", run_id="r", attachments=[picture])
        await entered.wait()
    async with inspector(system := opened("Sent.")) as url:
        await system.resume("r")
        await page.goto(url)
        await page.locator(".goal").click()
        await page.get_by_label("Its result").fill("It went through.")
        await button(page, "Give this result").click()
        await expect(page.locator(".output")).to_have_text("Sent.")
        await page.locator("summary", has_text="Sent.").click()
        await page.get_by_role("link", name="What was sent").click()
        await expect(page.locator("#messages pre").last).to_contain_text("It went through.")
        assert await page.locator("#messages pre").first.text_content() == "\nWire it"
        await expect(page.locator("#messages img")).to_have_js_property("naturalWidth", 1280)
