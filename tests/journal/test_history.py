import subprocess
import sys

import pytest
from pydantic import BaseModel

from remit import Agent, Busy, Conflict, DefinitionError, NotFound, workflow
from tests.journal.desks import exchange, once_free, say


async def test_messages_begin_with_the_given_history_and_outlast_their_runs(desk):
    system, long = await desk.open(), "long " * 50 + "end"
    await say(system, long, history=exchange("before"))
    await say(system, "two")
    await system.compact("c")
    while await system.journal.runs():
        await system.journal.prune(0)
    assert await system.journal.messages("c") == exchange("before", long, "two")


async def test_a_turn_that_did_not_complete_has_no_answer(desk):
    system = await desk.open()
    [waiting] = await say(system, "pay a")
    assert await system.journal.messages("c") == []
    await system.cancel(waiting.run_id)
    assert await system.journal.messages("c") == exchange("pay a")[:1]


@pytest.mark.parametrize(("turns", "kept"), [(None, "ABC"), (3, "ABC"), (1, "A"), (-1, "AB"), (0, ""), (-3, "")])
async def test_a_fork_has_the_first_turns(desk, turns, kept):
    system = await desk.open()
    await say(system, *"ABC")
    await system.journal.fork("c", "copy", turns=turns)
    await say(system, "D", conversation="copy")
    assert "".join(goal for goal in "ABC" if f"re: {goal}" in desk.sent[-1]) == kept
    assert await system.journal.messages("copy") == exchange(*kept, "D")
    assert await system.journal.messages("c") == exchange(*"ABC")


async def test_another_systems_cache_notices_each_rewind(desk, monkeypatch):
    monkeypatch.setattr("remit.actors.journal.caches.drop", lambda ids: None)  # As if it were in another process.
    system, other = await desk.open(), await desk.open()
    await say(system, *"ABC")
    [before] = await other.journal.conversations()
    for turns, kept in [(-1, "AB"), (3, "ABD"), (1, "A"), (0, "")]:
        await once_free(other.journal.rewind, "c", turns=turns)
        await say(system, "D")
        assert "".join(goal for goal in "ABCD" if f"re: {goal}" in desk.sent[-1]) == kept
    assert [entry.created for entry in await other.journal.conversations()] == [before.created]


async def test_a_refused_fork_or_rewind_changes_nothing(desk):
    journal = (system := await desk.open()).journal
    await say(system, "A")
    for call, error, words in [
        (lambda: journal.rewind("c", turns=2), DefinitionError, "from -1 to 1, not 2"),
        (lambda: journal.rewind("c", turns="1"), DefinitionError, "turns must be"),
        (lambda: journal.rewind("d", turns=0), NotFound, "no conversation"),
        (lambda: journal.fork("c", "d", turns=-2), DefinitionError, "from -1 to 1"),
        (lambda: journal.fork("c", ""), DefinitionError, "1 to 200"),
        (lambda: journal.fork("c", "c"), Conflict, "is taken"),
    ]:
        with pytest.raises(error, match=words):
            await once_free(call)
    await say(system, "pay a")
    with pytest.raises(Busy):
        await journal.rewind("c", turns=0)
    assert (len(await journal.conversations()), await journal.messages("c")) == (1, exchange("A"))


class Order(BaseModel):
    item: str


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_objects_keep_their_class_when_a_process_without_it_changes_the_log(desk):
    @workflow
    async def clerk(ctx, contract):
        ctx.history.entries.append(order := Order(item=contract.goal))
        return order

    system = await desk.open(clerk)
    first, _ = await say(system, "tea", "jam")
    command = ["delete", first.run_id, "--journal", desk.options["journal"]]
    subprocess.run([sys.executable, "-m", "remit", *command], check=True)
    assert await system.journal.histories("c") == {"clerk": [Order(item="jam")]}
    assert [outcome.output for _, outcome in await system.journal.turns("c")] == [Order(item="jam")]


@pytest.mark.parametrize("kind", ["nats"])
async def test_a_pinned_actors_history_follows_a_fork_and_a_rewind(desk):
    system = await desk.open(Agent("clerk", pool="default"))
    await say(system, *"ABC")
    await system.journal.fork("c", "copy", turns=2)
    await once_free(system.journal.rewind, "c", turns=1)
    for conversation, kept in [("copy", "AB"), ("c", "A")]:
        await say(system, "D", conversation=conversation)
        assert "".join(goal for goal in "ABC" if f"re: {goal}" in desk.sent[-1]) == kept
    assert (await system.journal.usage()).model_calls == 5
