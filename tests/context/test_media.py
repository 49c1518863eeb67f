import io
import json
import re

import pytest
from pypdf import PdfWriter

from remit import Agent, AnthropicModel, Budget, Media, ModelError, Role, System, ToolResult, tool
from remit.testing import ApiFault, ApiStandIn, FunctionModel, ScriptedModel, ToolCall
from tests.core.helpers import model_of
from tests.models.helpers import claude, gpt

PNG = Media(media_type="image/png", data=b"png")
PDF = Media(media_type="application/pdf", data=b"%PDF", name="lease.pdf")
LOG = "".join(f"line {number}\n" for number in range(20_000))


def blind(seen):
    model = model_of(lambda request: "ok", seen)
    model.accepts = lambda media_type: False
    return model


def kinds(request):
    return [block["type"] for block in request.messages[0]["content"]]


async def test_a_change_of_model_hides_media_and_a_change_back_shows_it():
    seen = []
    async with System(Agent("a"), model=model_of(lambda request: "ok", seen)) as system:
        assert (await system.run("look", attachments=[PNG, PDF], conversation="c")).caveats == ()
        outcome = await system.run("again", conversation="c", model=blind(seen))
        assert [artifact.content for artifact in outcome.artifacts] == [PNG, PDF]
        assert "lease.pdf" in outcome.caveats[1] and outcome.artifacts[1].id in outcome.caveats[1]
        assert (await system.run("again", conversation="c", model=blind(seen))).artifacts == ()
        await system.run("again", conversation="c")
    shown, hidden = ["image", "document", "text"], ["text"] * 3
    assert [kinds(request) for request in seen] == [shown, hidden, hidden, shown]


async def test_a_fallback_gets_what_it_can_take_even_under_a_role():
    seen, role = [], Role(role_id="reader", may_read=["files"])
    agent = Agent("a", model=ScriptedModel(a=[ModelError("down")]), fallback=[blind(seen)], role=role)
    async with System(agent) as system:
        outcome = await system.run("look", attachments=[PNG])
    assert seen[0].messages[0]["content"][0]["text"] == "[image/png left out: this model cannot read it]"
    assert outcome.ok and len(outcome.caveats) == 2 and outcome.artifacts[0].content == PNG


@pytest.mark.parametrize(
    ("media_type", "data", "why"),
    [
        ("audio/wav", b"RIFF", "cannot read it"),
        ("image/png", b"", "it is empty"),
        ("image/png", bytes(8 * 2**20), "limit of 7.5 MB"),
        ("image/png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + (9).to_bytes(4) + (9_000).to_bytes(4), "8,000 pixels"),
    ],
    ids=["type", "empty", "bytes", "pixels"],
)
@pytest.mark.parametrize("is_error", [False, True])
async def test_what_the_api_would_refuse_in_a_tool_result_is_left_out(media_type, data, why, is_error):
    async def shoot():
        return ToolResult("here", is_error, (Media(media_type=media_type, data=data), PNG))

    seen = []
    model = model_of(lambda request: ToolCall("shoot") if request.length < 4 else "ok", seen)
    async with System(Agent("a", tools=[shoot]), model=model) as system:
        outcome = await system.run("go")
    sent = json.dumps(seen[-1].messages[-1])
    assert why in sent and "cG5n" in sent
    assert [why in caveat for caveat in outcome.caveats] == [True] and outcome.artifacts[0].content.data == data


def refusing_corrupt(otherwise):
    def reply(request):
        return ApiFault(400, "Could not process image") if "YmFk" in json.dumps(request.body) else otherwise(request)

    return reply


@pytest.mark.parametrize("make", [claude, gpt])
async def test_only_the_file_that_the_provider_refuses_is_left_out_and_only_tried_once(tmp_path, make):
    bad = Media(media_type="image/png", data=b"bad")
    pay = tool(lambda: "paid", name="pay", approval=True)
    reply = refusing_corrupt(lambda request: ToolCall("pay") if request.last_text == "look" else "ok")
    with ApiStandIn(reply, thinking=True) as api:

        def system():
            return System(Agent("a", tools=[pay]), model=make(api), journal=tmp_path / "j.db")

        async with system() as first:
            [question] = (await first.run("look", attachments=[PNG, bad], conversation="c")).waiting
        async with system() as second:
            outcome = await second.answer(question.id, approve=True)
        async with system() as third:
            assert (await third.run("again", conversation="c")).caveats == ()
    assert outcome.ok and [artifact.content for artifact in outcome.artifacts] == [bad]
    assert len(outcome.caveats) == 1 and "Could not process image" in outcome.caveats[0]
    assert [request.status for request in api.requests] == [400, 400, 200, 200, 200] and api.refused == []
    assert "cG5n" in json.dumps(api.requests[-1].body)


async def test_media_is_not_given_up_for_a_refusal_that_it_did_not_cause():
    with ApiStandIn([ApiFault(400, "Bad image setting")] * 2 + ["ok"]) as api:
        async with System(Agent("a"), model=claude(api)) as system:
            failed = await system.run("look", attachments=[PNG], conversation="c")
            assert "Bad image setting" in str(failed.error) and failed.artifacts == ()
            assert (await system.run("again", conversation="c")).ok
    assert "cG5n" in json.dumps(api.requests[-1].body)


async def test_an_old_file_that_a_new_vendor_refuses_is_left_out_for_that_vendor():
    with ApiStandIn() as lenient, ApiStandIn(refusing_corrupt(lambda request: "ok")) as strict:
        async with System(Agent("a"), model=claude(lenient)) as system:
            await system.run("look", attachments=[Media(media_type="image/png", data=b"bad")], conversation="c")
            assert (await system.run("again", conversation="c", model=gpt(strict))).ok
            await system.run("again", conversation="c")
    assert "YmFk" in json.dumps(lenient.requests[-1].body)


async def test_an_image_is_not_budgeted_by_its_bytes():
    async with System(Agent("a"), model=FunctionModel(lambda request: "ok"), budget=Budget(tokens=30_000)) as system:
        assert (await system.run("look", attachments=[Media(media_type="image/JPG", data=bytes(2**20))])).ok


async def dump():
    return LOG


async def test_a_huge_result_is_paged_to_its_end():
    pages = []

    def reply(request):
        if request.length == 1:
            return ToolCall("dump")
        if request.length == 3:
            assert len(request.last_text) < 4_200 and request.last_text.endswith("line 19999\n")
        pages.append(request.last_text.rpartition("\n[")[0])
        offset = re.search(r"offset=(\d+)", request.last_text)
        return ToolCall("read_long_result", {"id": 1, "offset": int(offset[1])}) if offset else "read"

    agent = Agent("a", tools=[dump], role=Role(role_id="narrow", may_read=["dump"]))
    async with System(agent, model=model_of(reply)) as system:
        outcome = await system.run("go")
    assert "".join(pages) == LOG
    assert [artifact.content for artifact in outcome.artifacts] == [LOG]


async def test_it_can_be_read_in_a_later_turn_and_process_with_thinking_on(tmp_path):
    find = ToolCall("read_long_result", {"id": 1, "find": "line 15000\n"})
    with ApiStandIn([ToolCall("dump"), "dumped", find, "found", find, "no"], thinking=True) as api:
        for conversation in "ccd":
            model = AnthropicModel("sonnet", api_key="key", base_url=api.url)
            async with System(Agent("a", tools=[dump]), model=model, journal=tmp_path / "j.db") as system:
                assert (await system.run("go", conversation=conversation)).ok
    assert api.refused == [] and "line 15000\n" in api.requests[3].last_text
    assert api.requests[1].body["tools"] == api.requests[3].body["tools"]
    assert "There is no tool" in api.requests[5].last_text


def pdf_of(pages, padding=0):
    writer, file = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(600, 800)
    writer.add_attachment("scan", bytes(padding))
    writer.write(file)
    return Media(media_type="application/pdf", data=file.getvalue())


async def test_a_budget_reserves_for_a_pdf_by_its_pages():
    model = model_of(lambda request: "ok")
    model.accepts = lambda media_type: media_type == "application/pdf"
    damaged = Media(media_type="application/pdf", data=bytes(100_000))
    unsent = Media(media_type="audio/wav", data=bytes(100_000))
    async with System(Agent("a"), model=model, budget=Budget(tokens=50_000)) as system:
        files = pdf_of(3, padding=1_000_000), pdf_of(30), damaged, unsent
        statuses = [(await system.run("read", attachments=[file])).status for file in files]
    assert statuses == ["completed", "escalated", "escalated", "completed"]
