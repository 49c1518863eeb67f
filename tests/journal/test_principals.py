from datetime import UTC, datetime, timedelta
from time import time

import pytest

from remit import Conflict, DefinitionError, Journal, NotFound, Usage
from remit.actors.journal.memory import MemoryStore
from remit.actors.runs.conversation import Conversation
from remit.actors.runs.turns import refuse_if_foreign
from remit.protocol.budget import Budget
from remit.protocol.messages import Submission
from tests.format_1.stores import NatsNamespace, SqliteFile, load
from tests.journal.desks import once_free, say


def ids(entries):
    return [entry.id for entry in entries]


@pytest.fixture
async def system(desk):
    system = await desk.open()
    for principal in ("acme", "bolt", None):
        await system.run("hello", principal=principal, run_id=f"r-{principal}", conversation=f"c-{principal}")
    return system


async def test_listings_filter_by_principal_and_none_is_one(system):
    journal = system.journal
    assert [entry.principal for entry in await journal.runs()] == [None, "bolt", "acme"]
    assert [entry.principal for entry in await journal.conversations()] == [None, "bolt", "acme"]
    for principal in ("acme", None):
        assert ids(await journal.runs(principal=principal, limit=1)) == [f"r-{principal}"]
        assert ids(await journal.runs(principal=principal, status="completed")) == [f"r-{principal}"]
        assert ids(await journal.conversations(principal=principal)) == [f"c-{principal}"]
    assert await journal.runs(principal="acme", conversation="c-bolt") == await journal.runs(principal="") == []
    for call in (journal.runs, journal.conversations, journal.questions, journal.usage, journal.forget):
        with pytest.raises(DefinitionError, match="principal must be"):
            await call(principal=7)


async def test_the_inbox_has_open_questions_oldest_first_and_reads_no_log(system, monkeypatch):
    asked = [(await system.run(f"pay {n}", principal=p)).waiting[0] for n, p in enumerate(["acme", None, "acme"])]
    await system.answer(asked[1].id, approve=True)
    asked[1:] = [asked[2], (await system.run("pay " + "x" * 20_000)).waiting[0]]
    monkeypatch.setattr(type(system.journal._store), "read", None)
    assert await system.journal.questions() == asked
    assert await system.journal.questions(principal="acme") == asked[:2]
    assert await system.journal.as_principal(None).questions() == asked[2:]


async def test_a_question_of_any_size_is_in_the_inbox(system):
    waiting = await system.run("pay " + "x" * 50_000, principal="acme")
    assert await system.journal.questions(principal="acme") == [*waiting.waiting]
    assert (await system.journal.usage(principal="acme")).model_calls == 2


async def test_usage_counts_finished_waiting_and_live_runs_once(system, desk):
    journal, start = system.journal, time()
    done = await system.run("hello", principal="acme")
    assert await journal.usage(principal="acme", since=start) == done.usage.model_copy(update={"by_actor": {}})
    waiting = await system.run("pay a", principal="acme")
    live = system.start("hold", principal="acme")
    await desk.entered.wait()
    for since, calls in [(start, 3), (datetime.fromtimestamp(start, UTC), 3), (timedelta(days=1), 4), (None, 4)]:
        assert (await journal.usage(principal="acme", since=since)).model_calls == calls
    desk.gate.set()
    await live
    await system.answer(waiting.waiting[0].id, approve=True)
    totals = [await journal.usage(**whose) for whose in ({"principal": "acme"}, {"principal": None}, {})]
    assert [usage.model_calls for usage in totals] == [6, 1, 8]
    assert await journal.usage(principal="acme", since=time() + 1) == Usage()
    with pytest.raises(DefinitionError, match="since must be"):
        await journal.usage(since="today")


@pytest.mark.parametrize("kind", ["memory"])
async def test_usage_outlasts_the_runs_that_memory_lets_go(desk):
    system = await desk.open(journal=MemoryStore(finished_runs=2))
    await say(system, *"abcde", principal="acme")
    assert (await system.journal.usage(principal="acme", since=timedelta(days=1))).model_calls == 5
    await system.journal.forget("acme")
    assert await system.journal.usage() == Usage()


async def test_a_confined_journal_knows_nothing_of_others(system):
    acme = system.journal.as_principal("acme")
    for call in (acme.records, acme.events, acme.outcome, acme.delete_run):
        with pytest.raises(NotFound, match="no run has the id 'r-bolt'"):
            await call("r-bolt")
    for call in (
        *(acme.histories, acme.turns, acme.messages, acme.delete_conversation),
        lambda id: acme.fork(id, "mine"),
        lambda id: acme.rewind(id, turns=0),
        lambda id: acme.delete_run("r-None", conversation=id),
    ):
        with pytest.raises(NotFound, match="no conversation has the id 'c-None'"):
            await call("c-None")
    with pytest.raises(Conflict, match="is taken"):
        await acme.fork("c-acme", "c-bolt")
    with pytest.raises(DefinitionError, match="confined"):
        acme.as_principal("bolt")
    assert (await acme.runs(principal="bolt"), await acme.usage(principal="bolt")) == ([], Usage())
    assert (ids(await acme.runs()), (await acme.usage()).model_calls, await acme.forget("bolt")) == (["r-acme"], 1, 0)
    await acme.fork("c-acme", "copy", turns=0)
    assert ids(await acme.conversations()) == ["copy", "c-acme"]
    while await acme.conversations() or await acme.runs():
        await acme.prune(0, conversations=True)
    assert ids(await system.journal.runs()) == ["r-None", "r-bolt"]
    assert ids(await system.journal.conversations()) == ["c-None", "c-bolt"]


async def test_a_turn_is_not_read_from_a_later_run_with_its_id(system):
    while await system.journal.runs():
        await system.journal.prune(0)
    await system.run("private", principal="bolt", run_id="r-acme")
    acme = system.journal.as_principal("acme")
    assert [goal for goal, _ in await acme.turns("c-acme")] == ["hello"]
    await once_free(acme.delete_run, "r-acme", conversation="c-acme")
    assert (await system.journal.outcome("r-acme")).output == "re: private"


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_foreign_message_and_a_late_history_are_refused(system):
    async def send(**fields):
        await (conversation := Conversation("c-acme")).claim(system.journal._store)
        await conversation.log.release()
        await refuse_if_foreign(None, conversation, Submission(run_id="r", to="a", goal="g", budget=Budget(), **fields))

    history = ({"role": "user", "content": "hi"},)
    await send(principal="acme")
    with pytest.raises(DefinitionError, match="has turns already"):
        await send(principal="acme", history=history)
    await system.journal.rewind("c-acme", turns=0)
    await send(principal="acme", history=history)
    for principal in ("bolt", None):
        with pytest.raises(Conflict, match=r"^the conversation id 'c-acme' is taken\. Choose another id\.$"):
            await send(principal=principal, history=history)


@pytest.mark.parametrize("store", ["sqlite", "nats"])
async def test_journals_of_format_1_give_the_same_answers_before_and_after_a_write(request, store, tmp_path):
    principals = set()
    for name, dump in load(store).items():
        if store == "nats" and not name.startswith(("pinned", "deps")):
            continue
        place = NatsNamespace(request.getfixturevalue("nats_servers").url) if store == "nats" else SqliteFile(tmp_path)
        await place.restore(dump)
        async with Journal(place.store()) as journal:
            principals |= await check_against_logs(journal)
            if store == "sqlite":
                assert "PRAGMA user_version = 1;" in await place.dump()
            for entry in [entry for entry in await journal.conversations() if "@@" not in entry.id]:
                await journal.fork(entry.id, "copy")
                await check_against_logs(journal)
                said = await journal.messages(entry.id)
                await journal.prune(0)
                own = journal.as_principal(entry.principal)
                assert await own.messages(entry.id) == await own.messages("copy") == said
                await own.delete_conversation("copy")
            for principal in principals:
                await journal.forget(principal)
            assert await journal.runs() == await journal.conversations() == []
    assert principals - {None}


async def check_against_logs(journal):
    logs = {entry.id: await journal.records(entry.id) for entry in await journal.runs()}
    sent = {id: records[0].submission for id, records in logs.items()}
    for principal in (principals := {each.principal for each in sent.values()}):
        own = [id for id in logs if sent[id].principal == principal]
        assert ids(await journal.runs(principal=principal)) == own
        conversations = set(ids(await journal.conversations(principal=principal)))
        assert conversations >= {sent[id].conversation for id in own} - {None}
        outer = [id for id in own if "@@" not in id]
        calls = sum(record.kind == "model" for id in outer for record in logs[id])
        assert (await journal.usage(principal=principal)).model_calls == calls
        waiting = [id for id in ids(await journal.runs(status="waiting")) if id in outer]
        asked = {question.id for id in waiting for question in (await journal.outcome(id)).waiting}
        assert set(ids(await journal.questions(principal=principal))) == asked
    return principals
