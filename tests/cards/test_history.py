import json
from pathlib import Path

import pytest

from remit import Agent, DefinitionError, System, load_cards
from remit.testing import FunctionModel, ScriptedModel, ToolCall
from remit.topologies import Peers
from tests.cards.helpers import card, write

EXAMPLE = [{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "four"}]


def heard(request):
    return " | ".join(f"{turn['role']}: {block['text']}" for turn in request.messages for block in turn["content"])


async def opening(cards):
    async with System(cards.default, model=FunctionModel(heard)) as system:
        return (await system.run("Go")).output


async def test_history_files_begin_the_conversation():
    saved = [
        {"role": "user", "content": [{"type": "text", "text": "Time?"}]},
        {"role": "assistant", "content": [], "tool_calls": {"1": {"params": {"name": "clock"}}}},
        {"role": "user", "content": [], "tool_results": {"1": {}}},
        {"role": "assistant", "content": {"type": "text", "text": "Noon"}},
    ]
    write({"a.md": card("messages: [one.md, two.json]"), "two.json": json.dumps({"messages": saved}), "r.txt": "Rules"})
    Path("team/one.md").write_bytes(
        b"\xef\xbb\xbf---USER\r\nHi\r\n---RESOURCE\r\nr.txt\r\n\r\n---ASSISTANT \r\nYes\r\n"
    )
    cards = load_cards("team")
    assert await opening(cards) == "user: Hi | user: Rules | assistant: Yes | user: Time? | assistant: Noon | user: Go"
    assert [warning.partition(".")[0] for warning in cards.warnings] == ["team/two"]


async def test_turns_may_be_written_in_the_card():
    cards = load_cards(write({"a.md": card(f"messages: {json.dumps(EXAMPLE)}")}))
    assert await opening(cards) == "user: 2 + 2 | assistant: four | user: Go"


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("other.txt", "", "a.md:2: messages: there is no file"),
        ("h.json", "{", "h.json: this is not a saved conversation"),
        ("h.json", '{"messages": [{"role": "assistant", "content": "Hi"}]}', "a.md:2: messages: .* from the user"),
        ("h.json", '{"messages": [{"role": "system", "content": "Hi"}]}', "a.md:2: messages: .* user or assistant"),
    ],
)
def test_a_wrong_history_is_named(file, text, problem):
    with pytest.raises(DefinitionError, match=problem):
        load_cards(write({"a.md": card("messages: h.json"), file: text}))


async def test_they_are_sent_once_after_a_restart_and_never_to_a_peer():
    desk = Peers("desk", [Agent("a", messages=EXAMPLE), Agent("b")], allowed_handoffs={"a": ["b"]})
    model = ScriptedModel(a=["six", ToolCall("transfer_to_b", {"reason": "hard"})], b=["No idea"])
    for goal in ("3 + 3", "1 / 0"):
        async with System(desk, model=model, journal="runs.db") as system:
            assert (await system.run(goal, conversation="c")).ok
    assert [str(request.messages).count("four") for request in model.requests] == [1, 1, 0]
