import asyncio
import gc
import json
import os
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from remit import Agent, Busy, Journal, JournalError, Media, NotFound, Unavailable
from remit.actors.journal.nats.wire import Wire
from remit.actors.journal.sqlite.store import SqliteStore
from remit.actors.models.base import Reply
from remit.actors.runs.conversation import Conversation
from remit.testing import FunctionModel
from remit.topologies import Peers
from tests.journal.desks import exchange, once_free, pay, say, secret

on_disk = pytest.mark.parametrize("kind", ["sqlite", "nats", "postgres"])


def is_cached(text):
    cached = [each for each in gc.get_objects() if type(each) is Conversation]
    return any(text in repr([each._histories.saved, hasattr(each, "log") and each.log.records]) for each in cached)


async def prune_all(journal):
    while await journal.runs() or await journal.conversations():
        await journal.prune(0, conversations=True)


ERASURES = {
    "forget": lambda journal: journal.forget("acme"),
    "delete_run": lambda journal: journal.delete_run("r"),
    "delete_conversation": lambda journal: journal.delete_conversation("c"),
    "prune": lambda journal: prune_all(journal.as_principal("acme")),
}


@pytest.mark.parametrize("how", ERASURES)
async def test_erased_text_is_in_no_file_and_no_cache(desk, how):
    system, text, others = await desk.open(), secret(), secret()
    await say(system, others, conversation="other", principal="bolt")
    await say(system, f"{text} " * 200, run_id="r", principal="acme")
    await say(system, "later", principal="acme")
    assert is_cached(text) and desk.holds(text) == (desk.kind != "memory")
    await once_free(ERASURES[how], system.journal)
    assert not is_cached(text) and not desk.holds(text)
    assert desk.holds(others) == (desk.kind != "memory")
    assert await system.journal.messages("other") == exchange(others)
    assert (await say(system, "again", run_id="r", principal="acme"))[0].output == "re: again"
    assert text not in desk.sent[-1]


@on_disk
async def test_a_large_value_is_erased(desk):
    system = await desk.open()
    await say(system, "see", run_id="r", attachments=[Media(media_type="image/png", data=(data := os.urandom(2**21)))])

    def pieces_left():
        files = [path.read_bytes() for path in desk.files()]
        return sum(data[place : place + 24] in file for place in range(0, len(data), 50_000) for file in files)

    assert pieces_left()
    await once_free(system.journal.delete_run, "r")
    assert not pieces_left()


async def test_forget_takes_waiting_runs_and_refuses_while_one_is_live(desk):
    journal, text = (system := await desk.open()).journal, secret()
    [waiting] = await say(system, f"pay {text}", principal="acme")
    live = system.start("hold", principal="acme")
    await desk.entered.wait()
    with pytest.raises(Busy):
        await journal.forget("acme")
    assert (len(await journal.runs()), len(await journal.conversations())) == (2, 1)
    desk.gate.set()
    await live
    assert await once_free(journal.forget, "acme") == 3
    assert not desk.holds(text) and await journal.questions() == []
    with pytest.raises(NotFound):
        await system.answer(waiting.waiting[0].id, approve=True)


async def test_a_waiting_run_can_be_deleted_but_not_a_turn_before_it(desk):
    journal, text = (system := await desk.open()).journal, secret()
    first, waiting = await say(system, "A", f"pay {text}")
    with pytest.raises(Busy):
        await journal.delete_run(first.run_id)
    assert (await journal.outcome(first.run_id)).ok
    await once_free(journal.delete_run, waiting.run_id)
    await say(system, "B")
    assert not desk.holds(text) and await journal.messages("c") == exchange("A", "B")


async def test_summaries_and_thinking_that_followed_a_deleted_turn_go_with_it(desk):
    async def reply(request):
        thinking = {"type": "thinking", "thinking": json.dumps(request.messages)[:300], "signature": "s"}
        said = f"summary of {text}" if "summary" in request.system else await desk.reply(request)
        return Reply([thinking, {"type": "text", "text": said}], "end_turn", "function", 1, 1)

    text, opening = secret(), [{"role": "user", "content": "first"}, {"role": "assistant", "content": "second"}]
    system = await desk.open(Agent("clerk", messages=opening, model=FunctionModel(reply)))
    first, *_ = await say(system, text, *"BCDEFG")
    assert (await system.compact("c")).output == ["clerk"]
    await once_free(system.journal.delete_run, first.run_id)
    assert text not in repr(await system.journal.histories("c"))
    await say(system, "H")
    sent = [
        {"role": turn["role"], "content": block["text"]}
        for turn in json.loads(desk.sent[-1])
        for block in turn["content"]
    ]
    assert sent == [*opening, *exchange(*"BCDEFGH")[:-1]]


async def test_a_peer_forgets_what_it_was_told_of_a_deleted_turn(desk):
    system, text = await desk.open(Peers("desk", [Agent("triage"), Agent("refunds")])), secret()
    first, *_ = await say(system, text, "kept", "to refunds")
    assert text in desk.sent[-1]
    await once_free(system.journal.delete_run, first.run_id)
    assert (await say(system, "more"))[0].final_owner == "refunds"
    assert text not in desk.sent[-1] and "re: kept" in desk.sent[-1] and not desk.holds(text)


async def test_a_pruned_runs_turn_and_its_copy_stay_until_they_are_named(desk):
    journal, text = (system := await desk.open()).journal, secret()
    await say(system, text, run_id="r")
    await journal.fork("c", "copy")
    while await journal.runs():
        await journal.prune(0)
    assert await journal.messages("c") == exchange(text)
    with pytest.raises(NotFound, match="has no turn"):
        await journal.delete_run("other", conversation="c")
    for conversation in ("c", "copy"):
        await once_free(journal.delete_run, "r", conversation=conversation)
    assert not desk.holds(text) and await journal.messages("copy") == []


@pytest.mark.parametrize("kind", ["nats"])
@pytest.mark.parametrize("how", ERASURES)
async def test_a_pinned_actors_logs_are_erased_too(desk, how):
    system, text = await desk.open(Agent("clerk", tools=[pay], pool="default")), secret()
    await say(system, text, run_id="r", principal="acme")
    [waiting] = await say(system, "pay a", principal="acme")
    assert await system.journal.questions(principal="acme") == [*waiting.waiting]
    await system.answer(waiting.waiting[0].id, approve=True)
    assert (await system.journal.usage(principal="acme")).model_calls == 3
    await once_free(ERASURES[how], system.journal)
    assert not desk.holds(text) and not is_cached(text)


@pytest.mark.parametrize("kind", ["nats"])
@pytest.mark.parametrize("cut_at", [1, 2, 3])
async def test_an_erasure_that_was_cut_short_can_be_made_again(desk, monkeypatch, cut_at):
    system, text, calls, erase = await desk.open(), secret(), count(1), Wire.erase
    await say(system, text, run_id="r", principal="acme")

    async def failing(*args, **kwargs):
        if next(calls) == cut_at:
            raise Unavailable("cut off")
        await erase(*args, **kwargs)

    monkeypatch.setattr(Wire, "erase", failing)
    with pytest.raises(Unavailable):
        await once_free(system.journal.delete_run, "r")
    await once_free(system.journal.delete_run, "r")
    assert not desk.holds(text) and await system.journal.runs() == []


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_corrupt_run_can_be_deleted_by_its_principal_alone(desk):
    system, text = await desk.open(), secret()
    await say(system, text, run_id="r", principal="acme")
    with closing(sqlite3.connect(desk.options["journal"])) as sql, sql:
        sql.execute("UPDATE blocks SET data = zeroblob(9) WHERE log IN (SELECT number FROM logs WHERE shelf = 'run')")
    bolt, acme = map(system.journal.as_principal, ("bolt", "acme"))
    for call in (bolt.outcome, bolt.delete_run):
        with pytest.raises(NotFound):
            await call("r")
    with pytest.raises(JournalError, match="corrupt"):
        await acme.outcome("r")
    await acme.delete_run("r")
    assert not desk.holds(text)


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_reader_that_keeps_old_pages_alive_is_reported(desk):
    system, text, path = await desk.open(), secret(), desk.options["journal"]
    await asyncio.gather(*(system.run(f"{text} {n}", principal="ab"[n % 2]) for n in range(300)))
    async with Journal(SqliteStore(path, lock_timeout=0.05)) as journal:
        await journal.forget("a")
        with closing(sqlite3.connect(path)) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM logs;")
            with pytest.raises(JournalError, match="still in its files"):
                await journal.forget("b")
        assert await journal.forget("b") == 0
    assert not desk.holds(text)
