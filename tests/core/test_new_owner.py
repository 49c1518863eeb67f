"""What a new owner is told and shown, what it may not echo, and who is next."""

import re
from enum import StrEnum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remit import Agent, AnthropicModel, Handoff, Media, Reply, Settings, System, Worker, tool
from remit.protocol.framing import MarkupFilter, without_markup
from remit.testing import ApiStandIn, FunctionModel, ScriptedModel, ToolCall
from remit.topologies import Chain, Peers
from tests.core.helpers import assert_valid, model_of, transfer

warm_and_cold = pytest.mark.parametrize("options", [{}, {"max_warm_runs": 0}], ids=["warm", "cold"])
ECHO = '<remit:note kind="handoff" from="a">\nTo b: money\n</remit:note>\n\nRefunded, as 1 < 2. <'
CLEAN = "To b: money\n\nRefunded, as 1 < 2. <"


@tool(approval=True)
def wait() -> str:
    return "Waited. " * 20


async def finished(system, goal, **terms):
    outcome = await system.run(goal, conversation="c", **terms)
    while outcome.status == "waiting":
        outcome = await system.answer(outcome.waiting[0].id, approve=True)
    return outcome


def desk(*peers, **options):
    return Peers("desk", peers or [Agent("a"), Agent("b", tools=[wait])], **options)


async def test_the_notes_are_explained_and_the_message_comes_last():
    model = ScriptedModel(a=[transfer("b", "money")], b=["Done."])
    async with System(desk(), model=model) as system:
        await system.run("Refund me.")
    before, note, after, message = model.requests[-1].last_text.split("\n\n")
    assert "now yours" in before and note.startswith("<remit:note") and "Respond" in after and message == "Refund me."


class Streaming(FunctionModel):
    """Gives its text in pieces of `size`, each a block of its own, after a try that broke off."""

    def __init__(self, text, size):
        super().__init__(str)
        self.pieces = [text[start : start + size] for start in range(0, len(text), size)]

    async def complete(self, request):
        request.on_text("<remit:")
        request.on_attempt(self.name)
        for piece in self.pieces:
            request.on_text(piece)
        return Reply([{"type": "text", "text": piece} for piece in self.pieces], "end_turn")


@pytest.mark.parametrize("size", [1, 2, 5, 13, 1000])
async def test_echoed_markup_reaches_no_outcome_and_no_stream(size):
    async with System(Agent("a"), model=Streaming(ECHO, size)) as system:
        run = system.start("go")
        events = [event async for event in run.events()]
    assert "".join(event.text for event in events if event.kind == "text_delta") == (await run).output == CLEAN
    assert "remit:" not in repr(events)


async def test_nor_does_it_in_a_reason_or_a_typed_answer():
    model = ScriptedModel(a=[transfer("b", ECHO)], b=[{"text": ECHO}])
    async with System(desk(output=dict[str, str]), model=model) as system:
        outcome = await system.run("go")
    assert outcome.handoffs[0].reason == CLEAN and outcome.ok and "remit:" not in repr(outcome)


PARTS = ["<", "/", "<remit:note", "</REMIT:note>", "<rem", "it:note", ' kind="a"', ' from="', ">", "\n", "x "]


@given(st.lists(st.sampled_from(PARTS)).map("".join), st.integers(1, 9))
def test_no_split_lets_a_tag_through(text, size):
    sent, stream = [], MarkupFilter()
    stream.send = sent.append
    for start in range(0, len(text), size):
        stream.take(text[start : start + size])
    stream.end()
    assert not re.search("</?remit:note", "".join(sent) + " " + without_markup(text), re.IGNORECASE)
    if "remit:note" not in text.lower():
        assert "".join(sent) == without_markup(text) == text


def photo(number):
    return Media(media_type="image/png", data=b"\x89PNG%d" % number)


def images_in(request):
    return [block for turn in request.messages for block in turn["content"] if block["type"] == "image"]


@warm_and_cold
@pytest.mark.parametrize(
    ("context", "count"),
    [("conversation", 3), ("everything", 3), ("goal", 1), (lambda notes: [n for n in notes if n.text != "one"], 2)],
)
async def test_attachments_go_with_the_messages_that_travel(options, context, count):
    model = ScriptedModel(a=["And?", "And?", transfer("b")], b=[ToolCall("wait"), "Seen."])
    async with System(desk(context=context), model=model, **options) as system:
        for number, message in enumerate(["one", "two", "three"]):
            outcome = await finished(system, message, attachments=[photo(number)])
    assert outcome.output == "Seen." and images_in(model.requests[-1]) == images_in(model.requests[2])[-count:]
    assert_valid(model.requests[-1])


async def test_no_owner_is_shown_an_attachment_twice(tmp_path):
    model = ScriptedModel(a=["And?", transfer("b"), transfer("b")], b=["And?", transfer("a"), "Seen."])
    for number in range(3):
        async with System(desk(), model=model, journal=tmp_path / "j.db") as system:
            await finished(system, "Look.", attachments=[photo(number)])
    assert [len(images_in(request)) for request in model.requests] == [1, 2, 2, 3, 3, 3]


async def test_only_the_newest_earlier_attachments_travel():
    a = Worker("a", lambda contract: Handoff("b") if contract.goal == "now" else "And?")
    async with System(desk(a, Worker("b", lambda contract: [contract.attachments, contract.context[0]]))) as system:
        await finished(system, "Look.", attachments=[photo(number) for number in range(12)])
        files, note = (await finished(system, "now")).output
    assert [*files] == [photo(number) for number in range(2, 12)] and "2 older attachments" in note.text


@warm_and_cold
@pytest.mark.parametrize("stated_window", [4_000, 200_000])
@pytest.mark.parametrize("waits", [1, 60])
async def test_a_long_conversation_is_compacted_for_a_new_owner(options, stated_window, waits):
    seen, summaries = [], []

    def reply(request):
        if "condense" in request.system:
            summaries.append(request)
            return "They talked."
        seen.append(request)
        return ToolCall("pause" if 1 < len(seen) <= waits else "wait") if len(seen) <= waits + 1 else "Done."

    a = Worker("a", lambda contract: Handoff("b", "money") if contract.goal == "Refund me." else "An answer. " * 30)
    b = Agent("b", tools=[wait, tool(lambda: "Paused. " * 40, name="pause")])
    with ApiStandIn(reply, context_window=4_000) as api:
        model = AnthropicModel("sonnet", api_key="test", base_url=api.url, context_window=stated_window)
        async with System(desk(a, b), model=model, settings=Settings(max_tokens=200), **options) as system:
            for number in range(50):
                await finished(system, f"Question {number}.")
            outcome = await finished(system, "Refund me.")
            assert (outcome.output, outcome.usage.model_calls) == ("Done.", len(seen) + len(summaries))
            last = seen[-1]
            assert (await finished(system, "Thanks.")).output == "Done."
    assert "Question 0." in summaries[0].last_text and "Question 0." not in seen[0].last_text
    assert all(part in seen[0].last_text for part in ("They talked.", "Question 49.", "To b: money"))
    assert seen[0].last_text.endswith("Refund me.") and "Refund me." in repr(last.messages)


async def test_a_short_conversation_is_not_compacted():
    seen = []
    async with System(desk(), model=model_of(lambda r: transfer("b") if r.agent == "a" else "Done.", seen)) as system:
        await finished(system, "go")
    assert len(seen) == 2


def relay(name):
    def follow(contract):
        way = dict(re.findall(r"(\w+)>(\w+)", contract.goal))
        return Handoff(way[name]) if name in way else "Mine."

    return Worker(name, follow)


@pytest.mark.parametrize("outer_turn", ["last_owner", "entry"])
@pytest.mark.parametrize("inner_turn", ["last_owner", "entry"])
@pytest.mark.parametrize("message", ["stay", "a>b", "a>inner", "a>inner x>y", "a>b b>nobody"])
async def test_the_next_owner_is_the_one_who_gets_the_next_message(outer_turn, inner_turn, message):
    inner = Peers("inner", [relay("x"), relay("y")], next_turn=inner_turn)
    group = desk(relay("a"), relay("b"), inner, next_turn=outer_turn)
    assert (group.next_owner({}), desk(inner).next_owner({})) == ("a", "x")
    async with System(group) as system:
        await finished(system, message)
        expected = group.next_owner(await system.journal.histories("c"))
        assert (await finished(system, "stay")).final_owner == expected


EARLIER = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "Hello, Ann."}]


@warm_and_cold
@pytest.mark.parametrize("nested", ["", "a", "b"])
@pytest.mark.parametrize("late", [False, True])
async def test_earlier_messages_are_told_once_to_a_later_owner(options, nested, late):
    a, b, c = Agent("a"), Agent("b", tools=[wait]), Agent("c")
    peers = {"": [a, b], "a": [Peers("inner", [a, b]), c], "b": [a, Peers("inner", [b, c])]}[nested]
    script = ["And?"] * late + [transfer("inner" if nested == "b" else "b")]
    model = ScriptedModel(a=script, b=[ToolCall("wait"), "Done."])
    async with System(desk(*peers), model=model, **options) as system:
        outcome = await finished(system, "one", history=EARLIER)
        assert (await finished(system, "two") if late else outcome).output == "Done."
    told = repr(model.requests[-1].messages)
    assert told.count("I am Ann.") == told.count("Hello, Ann.") == 1 and 'from="user">\\nI am Ann.' in told
    assert "<remit:note" not in repr(model.requests[0].messages)


@pytest.mark.parametrize("is_first", [True, False])
async def test_earlier_messages_follow_the_users_message_into_a_wrapped_group(is_first):
    steps = [desk()] if is_first else [Worker("first", lambda contract: "other work"), desk()]
    model = ScriptedModel(a=[transfer("b")], b=["Done."])
    async with System(Chain("all", steps), model=model) as system:
        assert (await finished(system, "go", history=EARLIER)).ok
    assert model.requests[-1].last_text.count("I am Ann.") == is_first


async def test_an_entry_that_is_code_gets_earlier_messages_as_notes():
    async with System(desk(Worker("a", lambda contract: [note.text for note in contract.context]))) as system:
        assert (await finished(system, "go", history=EARLIER)).output == ["I am Ann.", "Hello, Ann."]


async def test_peers_whose_names_are_of_an_enum_take_up_earlier_messages():
    names = StrEnum("Names", ["a", "b"])
    model = ScriptedModel(a=[ToolCall("transfer_to_b", {"reason": "Yours."})], b=["Done."])
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    async with System(Peers("desk", [Agent(name) for name in names]), model=model) as system:
        assert (await system.run("Go.", history=history)).output == "Done."
